"""What the launch plans need to know about a GPU generation."""

import functools

import torch
import triton
from torch import Tensor
from torch._subclasses import FakeTensor

# Triton multiplies with plain arithmetic on older cards.
FIRST_TENSOR_CORE_SM = 80
FIRST_FP8_SM = 89
FIRST_TMA_SM = 90
FIRST_DEPENDENT_LAUNCH_SM = 90
# Only here do the tensor cores read registers while the warp runs on.
WGMMA_SM = 90

_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_MIN_SHARED_KIB_SINCE_AMPERE = 99
_TYPICAL_MULTIPROCESSORS = {75: 40, 80: 108, 86: 82, 89: 128, 90: 132, 100: 148, 103: 148, 120: 170, 121: 48}
_ASYNC_MMA_SMS = (90, 100, 103, 110)
_HBM_SMS = (80, 90, 100, 103)
_TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
# Triton 3.6 only imitates the instruction on SM121.
_BLOCK_SCALED_SMS = (100, 103, 110, 120, 121) if _TRITON_VERSION >= (3, 8) else (100, 103, 120)


def shared_memory_limit(sm: int) -> int:
    """Return the bytes that one block may use."""
    return 1024 * _SHARED_KIB.get(sm, _MIN_SHARED_KIB_SINCE_AMPERE if sm >= 80 else 64)


def has_async_mma(sm: int) -> bool:
    """Return whether four warps multiply together, from shared memory. SM120 went back to one at a time."""
    return sm in _ASYNC_MMA_SMS


def has_hbm(sm: int) -> bool:
    """Return whether the generation's cards have HBM, and so several times the bandwidth for each multiprocessor."""
    return sm in _HBM_SMS


def has_block_scaled_mma(sm: int) -> bool:
    return sm in _BLOCK_SCALED_SMS


def num_multiprocessors(x: Tensor, sm: int) -> int:
    """Return the count of the card that holds `x`, or a usual one for the generation if there is no card."""
    if x.is_cuda and not isinstance(x, FakeTensor):
        return _count_on_card(x.device.index)
    return typical_multiprocessors(sm)


def typical_multiprocessors(sm: int) -> int:
    return _TYPICAL_MULTIPROCESSORS.get(sm, 64)


def starts_on(tensor: Tensor, alignment: int) -> bool:
    """Return whether the tensor's address is a multiple of `alignment`."""
    start = tensor.storage_offset() * tensor.itemsize if isinstance(tensor, FakeTensor) else tensor.data_ptr()
    return bool(start % alignment == 0)


def suits_tma(matrix: Tensor) -> bool:
    """Return whether every row starts on a 16-byte boundary, and none overlaps the next."""
    stride = matrix.stride(0)
    return bool(starts_on(matrix, 16) and stride * matrix.itemsize % 16 == 0 and stride >= matrix.shape[1])


@functools.cache
def _count_on_card(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count
