"""A checkpoint's headers, how each layer is stored, and each format's reader. Nothing here imports torch."""
