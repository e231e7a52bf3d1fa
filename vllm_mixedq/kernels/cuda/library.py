"""The C interface of `csrc/cuda`: its structures as bytes, and its functions on torch's current stream."""

import ctypes
import struct
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.kernels.cuda import layout
from vllm_mixedq.kernels.cuda.launches import GpuProperties
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.elements import E4M3
from vllm_mixedq.schemes.schema import FP8_G128, FP8_STATIC, FP8_TOKEN, ActivationScheme

# These mirror csrc/cuda/problem.h. Pointers change from call to call, so they are packed apart from sizes.
MAX_PARTS = 16
DTYPES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
TWO_POINTERS, THREE_POINTERS, FIVE_POINTERS = (struct.Struct(f"{count}P") for count in (2, 3, 5))
ROUTING_SIZES, PROBLEM_SIZES = struct.Struct("2i"), struct.Struct("2q10i")
SORTING, DECODING_TAIL = struct.Struct("3P4i"), struct.Struct("2P4i")
_INPUT_SIZES, _PART_SIZES = struct.Struct("q5i4x"), struct.Struct("9i4x")
PART_BYTES = FIVE_POINTERS.size + _PART_SIZES.size
_SCALINGS = {None: 0, FP8_STATIC: 1, FP8_TOKEN: 2, FP8_G128: 3}
_MXFP4, _NVFP4, _E4M3 = 9, 10, 11
_WHOLE_ROW = 31


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def input_sizes(x: Tensor, scheme: ActivationScheme | None, is_quantized: bool) -> bytes:
    """Return what follows an `Input`'s two pointers, for `x` or for its codes."""
    row_bytes = x.shape[1] if is_quantized else x.stride(0) * x.itemsize
    return _INPUT_SIZES.pack(row_bytes, *x.shape, DTYPES[x.dtype], _SCALINGS[scheme], is_quantized)


def part_sizes(weight: QuantizedWeight, first_row: int = 0, first_block: int = 0) -> bytes:
    """Return what follows a `Part`'s five pointers."""
    scheme, (height, width) = weight.scheme, weight.block
    element = scheme.element
    fp4 = _NVFP4 if scheme.global_scale else _MXFP4
    number = element.bits if element.is_integer else _E4M3 if element == E4M3 else fp4
    return _PART_SIZES.pack(
        first_row,
        weight.rows,
        first_block,
        number,
        DTYPES.get(weight.scales.dtype, 0),
        min(height, weight.rows),
        layout.num_groups(weight),
        0 if weight.global_scales is None else weight.rows // weight.global_scales.shape[-1],
        width.bit_length() - 1 if layout.has_groups(weight) else _WHOLE_ROW,
    )


class TorchCuda:
    """What `Library` uses of `torch.cuda`."""

    def __init__(self) -> None:
        self.get_device_properties = torch.cuda.get_device_properties
        self.current_device, self.device = torch.cuda.current_device, torch.cuda.device

    def current_raw_stream(self, device: int) -> int:
        """Return the handle as Triton and Inductor get it. Building a `torch.cuda.Stream` takes microseconds."""
        return torch._C._cuda_getCurrentRawStream(device)


class Library:
    """The loaded library. `cuda` is a `TorchCuda`, and `device_type` that of the tensors which it can read."""

    def __init__(self, loaded: ctypes.CDLL, cuda: Any, device_type: str) -> None:
        self.code_sm = loaded.mixedq_cuda_runs_on
        self.quantize, self.multiply = loaded.mixedq_cuda_quantize, loaded.mixedq_cuda_multiply
        self.decode, self.sort = loaded.mixedq_cuda_decode, loaded.mixedq_cuda_sort
        for function in (self.quantize, self.multiply, self.decode, self.sort):
            function.argtypes = ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p
            function.restype = ctypes.c_char_p
        self.cuda, self._device_type = cuda, device_type
        self._gpus: dict[torch.device, GpuProperties] = {}

    def launch(self, function: Any, arguments: bytes, device: int) -> None:
        cuda = self.cuda
        if cuda.current_device() == device:
            error = function(arguments, device, cuda.current_raw_stream(device))
        else:
            # The library makes the device current, and does not change it back.
            with cuda.device(device):
                error = function(arguments, device, cuda.current_raw_stream(device))
        if error:
            raise RuntimeError(f"the cuda kernel did not launch: {error.decode()}")

    def gpu_of(self, device: torch.device) -> GpuProperties:
        if device not in self._gpus:
            if device.type != self._device_type:
                raise ValueError(f"the cuda kernel cannot run on {device}")
            properties = self.cuda.get_device_properties(device)
            sm = 10 * properties.major + properties.minor
            if not (code_sm := self.code_sm(sm)):
                raise ValueError(
                    f"the cuda kernel was not built for SM{sm}; "
                    f"reinstall vllm_mixedq with TORCH_CUDA_ARCH_LIST={properties.major}.{properties.minor}"
                )
            self._gpus[device] = GpuProperties(sm, properties.multi_processor_count, code_sm)
        return self._gpus[device]
