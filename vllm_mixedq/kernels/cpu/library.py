"""The C interface of `csrc/cpu`. The layouts here mirror its `problem.h`."""

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.kernels.machine import open_library
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.elements import Scale

ISAS = ("portable", "avx2", "avx2_zen", "avx512", "avx512_vnni", "avx512_bf16")
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
PROBLEM = struct.Struct("5P8q")
SOURCE = struct.Struct("P2qd")
OUT_OF_RANGE, NOT_FINITE = 4, 5

_OUT_OF_MEMORY = 1
_BYTE_SCALES = {Scale.UE8M0: 3, Scale.E4M3: 4}
_RUNTIME, _WEIGHT = struct.Struct("P2q"), struct.Struct("4P8q")
_ALLOCATED: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class Library:
    """The loaded library. `isa` forces an instruction set in place of this CPU's best, and tests pass a `build`."""

    def __init__(self, isa: str | None = None, build: ctypes.CDLL | None = None) -> None:
        opened = open_library("cpu") if build is None else build
        if isinstance(opened, str):
            raise UnsupportedError(f"the cpu kernel is missing: {opened}.")
        self.opened = opened
        self.isas = ISAS[: opened.mixedq_best_form() + 1]
        self.isa = isa or self.isas[-1]
        if self.isa not in self.isas:
            raise UnsupportedError(f"this CPU cannot run the {isa} kernels. It has {', '.join(self.isas)}.")
        self._isa_index = ISAS.index(self.isa)
        torch_library = next(Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"))
        self._parallel_for = ctypes.cast(ctypes.CDLL(str(torch_library)).torch_parallel_for, ctypes.c_void_p).value

        packed, pointer, size = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64
        self.multiply, self.quantize = opened.mixedq_multiply, opened.mixedq_quantize
        self.multiply.argtypes = self.quantize.argtypes = packed, packed, packed
        self.lay_out, self.read_rows = opened.mixedq_lay_out, opened.mixedq_read_rows
        self.lay_out.argtypes = packed, packed, pointer
        self.read_rows.argtypes = packed, packed, pointer, size, pointer
        self._prefer_huge_pages = opened.mixedq_prefer_huge_pages
        self._prefer_huge_pages.argtypes, self._prefer_huge_pages.restype = (pointer, size), None

    @functools.cached_property
    def look_up(self) -> Callable[..., int]:
        function = self.opened.mixedq_look_up
        function.argtypes = self.read_rows.argtypes
        return function

    def runtime(self, isa_index: int | None = None) -> bytes:
        """Return the C `Runtime`: the thread pool, its size and the instruction set."""
        isa_index = self._isa_index if isa_index is None else isa_index
        return _RUNTIME.pack(self._parallel_for, torch.get_num_threads(), isa_index)

    def empty_bytes(self, *shape: int) -> Tensor:
        """Return uninitialised memory, in huge pages where the system grants them."""
        tensor = torch.empty(shape, dtype=torch.uint8, device="cpu")
        self._prefer_huge_pages(tensor.data_ptr(), tensor.numel())
        _ALLOCATED[id(tensor)] = tensor
        return tensor


def was_allocated_here(tensor: Tensor) -> bool:
    """Return whether `empty_bytes` made this tensor. Others may be a checkpoint's or a trainer's, or in small pages."""
    return id(tensor) in _ALLOCATED


@functools.cache
def shared_library() -> Library:
    """Return the instance that eager layers call, whose calls the host platform can record."""
    return Library()


@functools.cache
def built_library() -> Library | None:
    """Return the library, or None if it was not built. The engine's log says why."""
    return None if isinstance(open_library("cpu"), str) else shared_library()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def describe(weight: QuantizedWeight) -> bytes:
    """Return the C `Weight`. It points into the tensors, which the caller keeps alive."""
    scheme, global_scales = weight.scheme, weight.global_scales
    return _WEIGHT.pack(
        weight.codes.data_ptr(),
        weight.scales.data_ptr(),
        address(weight.zeros),
        address(global_scales),
        0 if global_scales is None else global_scales.shape[-1],
        weight.rows,
        weight.cols,
        *weight.block,
        scheme.element.bits,
        scheme.element.exponent_bits,
        _BYTE_SCALES.get(scheme.scale) or DTYPES[weight.scales.dtype],
    )


def failure(status: int) -> Exception:
    """Return the exception for a status other than 0."""
    return MemoryError() if status == _OUT_OF_MEMORY else RuntimeError(f"the cpu kernel failed ({status})")
