"""The precision of float32 matrix multiplication, for a block of code."""

import contextlib
from collections.abc import Iterator
from typing import Literal

import torch


@contextlib.contextmanager
def matmul_precision(name: Literal["highest", "medium"]) -> Iterator[None]:
    # torch.get_float32_matmul_precision raises once a program has set a backend's own.
    on_gpu, on_cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = on_gpu.fp32_precision, on_cpu.fp32_precision
    on_gpu.fp32_precision, on_cpu.fp32_precision = ("tf32", "bf16") if name == "medium" else ("ieee", "ieee")
    try:
        yield
    finally:
        on_gpu.fp32_precision, on_cpu.fp32_precision = before
