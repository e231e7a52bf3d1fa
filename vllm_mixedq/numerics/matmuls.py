"""The precision of float32 matrix multiplication, for a block of code."""

import contextlib
from collections.abc import Iterator
from typing import Literal

import torch


@contextlib.contextmanager
def matmul_precision(name: Literal["highest", "medium"]) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
