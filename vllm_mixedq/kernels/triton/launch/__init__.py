"""Host code that picks tiles for the Triton kernels, and launches them."""
