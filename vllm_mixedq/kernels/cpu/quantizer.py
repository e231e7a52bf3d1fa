"""Round-to-nearest quantization in the CPU library. It matches `numerics.quantizer.quantize` bit for bit."""

from dataclasses import replace

import torch
from torch import Tensor

from vllm_mixedq.kernels.cpu.library import DTYPES, NOT_FINITE, SOURCE, Library, describe, failure
from vllm_mixedq.numerics import quantizer
from vllm_mixedq.numerics.packing import packed_length
from vllm_mixedq.numerics.weights import QuantizedWeight, pack_zeros
from vllm_mixedq.schemes.elements import Scale
from vllm_mixedq.schemes.schema import WeightScheme, ceil_div

_SCALE_DTYPES = {Scale.FP32: torch.float32, Scale.HALF: torch.bfloat16}


@torch.no_grad()
def quantize_natively(library: Library, weight: Tensor, scheme: WeightScheme, name: str) -> QuantizedWeight:
    weight = weight if weight.stride(1) == 1 else weight.contiguous()
    rows, cols = weight.shape
    block, top = scheme.block_shape(rows, cols), quantizer.qmax_of(scheme)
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
