"""A blockwise Walsh-Hadamard rotation along the last axis. It is orthonormal, and its own inverse."""

import torch
from torch import Tensor


def rotate(values: Tensor, block: int) -> Tensor:
    """Rotate in float32, and return float32."""
    values = values.float()
    if block == 1:
        return values
    shape = values.shape
    half = 1
    while half < block:
        first, second = values.unflatten(-1, (shape[-1] // (2 * half), 2, half)).unbind(-2)
        values = torch.stack((first + second, first - second), dim=-2).view(shape)
        half *= 2
    return values * block**-0.5
