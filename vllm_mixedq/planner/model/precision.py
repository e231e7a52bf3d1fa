"""Quicker matrix multiplication, for work that gathers statistics and does not measure."""

from contextlib import AbstractContextManager

import torch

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
