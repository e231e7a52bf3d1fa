"""Quantization schemes, their names and sizes, targets and fallback chains. Nothing here needs torch or a device."""
