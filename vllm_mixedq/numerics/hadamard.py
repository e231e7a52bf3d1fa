"""A blockwise Walsh-Hadamard rotation along the last axis. It is orthonormal, and its own inverse.

Rotating both a weight and its activations leaves their product unchanged and spreads outliers over a block. See
Ashkboos et al., "QuaRot: Outlier-Free 4-Bit Inference in Rotated LLMs", arXiv:2404.00456.
"""

import torch
from torch import Tensor


def rotate(values: Tensor, block: int) -> Tensor:
    """Return `values` rotated in blocks of `block`, in float32."""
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


def rotate_input(x: Tensor, block: int) -> tuple[Tensor, Tensor | None]:
    """Return a rotated `[M, K]` input in its own dtype, and the float32 `[M, 1]` gains that `restore_output` needs.

    A rotation can grow a value by the square root of `block`, for which float16 has no room. A token that would
    overflow is divided by its gain, a power of two. Every other token's gain is 1, and other dtypes have none.
    """
    if block == 1:
        return x, None
    rotated = rotate(x, block)
    if x.dtype != torch.float16:
        return rotated.to(x.dtype), None
    overflows = rotated.abs().amax(1, keepdim=True) > torch.finfo(x.dtype).max
    gains = torch.ones_like(overflows, dtype=torch.float32).masked_fill(overflows, 1 << (block.bit_length() // 2))
    return (rotated / gains).to(x.dtype), gains


def restore_output(out: Tensor, gains: Tensor | None, bias: Tensor | None) -> Tensor:
    """Return a layer's result for an input that was not divided. `bias` is what `out` already includes.

    The bias stays in the kernel, so that a token with a gain of 1 is rounded once, as without a rotation.
    """
    if gains is None:
        return out
    return (out * gains if bias is None else out * gains - bias * (gains - 1)).to(out.dtype)
