"""The native CPU kernel: its library, weight layout and quantizer."""
