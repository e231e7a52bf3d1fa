"""Quicker matrix multiplication, for work that gathers statistics and does not measure."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mixedq.numerics.matmuls import matmul_precision


def fast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 where the device has instructions for it, and otherwise float32."""
    if device.type == "cuda":
        is_quick = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_quick = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if is_quick else torch.float32


def fast_matmuls() -> AbstractContextManager[None]:
    """Let float32 matmuls round their inputs, as tensor cores need. They still add up in float32.

    On a CPU this also takes them from MKL to oneDNN, which is twice as fast on AMD's.
    """
    return matmul_precision("medium")


def padded_tokens(x: Tensor) -> Tensor:
    """Return `[tokens, ...]` values with zeros after them, so that on a CPU few numbers of tokens occur.

    oneDNN compiles and keeps most of a megabyte for each shape, and each expert gets another number of tokens.
    """
    extra = -len(x) % (1 << max(4, len(x).bit_length() - 4))
    return pad(x, (0, 0, 0, extra)) if extra and x.is_cpu and x.ndim == 2 else x
