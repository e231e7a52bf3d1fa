"""Quicker matrix multiplication, for work that gathers statistics and does not measure."""

import contextlib
from collections.abc import Iterator

import torch


def fast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 where the device has instructions for it, and otherwise float32."""
    if device.type == "cuda":
        is_quick = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_quick = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if is_quick else torch.float32


@contextlib.contextmanager
def fast_matmuls() -> Iterator[None]:
    """Let float32 matmuls round their inputs, as tensor cores need. They still add up in float32.

    On a CPU this also takes them from MKL to oneDNN, which is twice as fast on AMD's.
    """
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
