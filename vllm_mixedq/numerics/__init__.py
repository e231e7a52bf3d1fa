"""The one definition of the arithmetic: quantizing, packing and their inverses, in plain PyTorch."""
