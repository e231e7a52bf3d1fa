"""The model runner's GPU ops, in plain PyTorch."""
