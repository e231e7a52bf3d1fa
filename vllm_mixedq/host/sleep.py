"""Gives a sleeping engine's memory back to the system."""

import ctypes
import mmap
from collections.abc import Iterable

from torch import Tensor


def release(tensors: Iterable[Tensor]) -> None:
    """Drop the tensors' values. Their addresses stay valid, and take memory again as they are written."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    storages = (tensor.untyped_storage() for tensor in tensors)
    for start, size in {storage.data_ptr(): storage.nbytes() for storage in storages}.items():
        head = min(-start % mmap.PAGESIZE, size)
        tail = (size - head) % mmap.PAGESIZE
        # The pages at the ends hold other allocations too.
        ctypes.memset(start, 0, head)
        ctypes.memset(start + size - tail, 0, tail)
        madvise(start + head, size - head - tail, mmap.MADV_DONTNEED)
