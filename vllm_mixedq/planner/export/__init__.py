"""`mixedq quantize`: rounds a model and writes it as compressed-tensors."""
