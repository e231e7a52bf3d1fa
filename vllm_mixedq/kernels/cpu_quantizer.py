"""`numerics.quantizer.quantize`, with the CPU library doing the common case. The result is the same, bit for bit."""

from dataclasses import replace

import torch
from torch import Tensor

from vllm_mixedq.kernels.cpu_library import DTYPES, NOT_FINITE, SOURCE, Library, built_library, describe, failure
from vllm_mixedq.numerics import quantizer
from vllm_mixedq.numerics.packing import packed_length
from vllm_mixedq.numerics.weights import QuantizedWeight, pack_zeros
from vllm_mixedq.schemes.elements import Scale
from vllm_mixedq.schemes.schema import Rounding, WeightScheme, ceil_div

_SCALE_DTYPES = {Scale.FP32: torch.float32, Scale.HALF: torch.bfloat16}


def quantize(
    weight: Tensor,
    scheme: WeightScheme,
    rounding: Rounding = "rtn",
    hadamard_block: int = 1,
    device: torch.device | None = None,
    name: str = "the weight",
) -> QuantizedWeight:
    is_common = rounding == "rtn" and hadamard_block == 1 and weight.dtype in DTYPES and weight.numel()
    if is_common and weight.is_cpu and (device is None or device.type == "cpu") and (library := built_library()):
        return quantize_natively(library, weight, scheme, name)
    return quantizer.quantize(weight, scheme, rounding, hadamard_block, device, name)


@torch.no_grad()
def quantize_natively(library: Library, weight: Tensor, scheme: WeightScheme, name: str) -> QuantizedWeight:
    weight = weight if weight.stride(1) == 1 else weight.contiguous()
    rows, cols = weight.shape
    block, top = scheme.block_shape(rows, cols), quantizer.top_of(scheme)
    grid = ceil_div(rows, block[0]), ceil_div(cols, block[1])
    global_scale = None
    if scheme.global_scale:
        bounds = torch.stack(torch.aminmax(weight)).float()
        quantizer.require_finite(bounds, name)
        global_scale = quantizer.global_scale_of(bounds.abs().max(), scheme)
    packed = library.empty_bytes(rows, packed_length(cols, scheme.element.bits))
    scales = packed.new_empty(grid, dtype=_SCALE_DTYPES.get(scheme.scale, torch.uint8))
    zeros = packed.new_empty(grid) if scheme.zero_point else None
    result = QuantizedWeight(scheme, rows, cols, block, packed, scales, zeros, global_scale)
    source = SOURCE.pack(weight.data_ptr(), weight.stride(0), DTYPES[weight.dtype], top)
    status = library.quantize(library.runtime(), describe(result), source)
    if status == NOT_FINITE:
        quantizer.require_finite(weight, name)
    if status:
        raise failure(status)
    return replace(result, zeros=pack_zeros(zeros, scheme))
