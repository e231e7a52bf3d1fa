"""Plan the launch that quantizes an input, into whichever layout the GEMM takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.kernels.triton.device import quantize
from vllm_mixedq.kernels.triton.launch.problem import code_dtype, group_of
from vllm_mixedq.kernels.triton.launch.runner import TritonLaunch
from vllm_mixedq.kernels.triton.launch.variants import scale_kind
from vllm_mixedq.numerics.packing import packed_length
from vllm_mixedq.schemes.elements import E2M1
from vllm_mixedq.schemes.schema import ActivationScheme, ceil_div

# Sixteen values for each thread, so that a thread stores its codes in one piece.
_VALUES_PER_WARP = 512


class GemmInput(NamedTuple):
    """The GEMM's `X`, `GroupScales` and `TokenScales`."""

    values: Tensor
    group_scales: Tensor | None = None
    token_scales: Tensor | None = None


def plan_codes(x: Tensor, scheme: ActivationScheme, stored_scale: Tensor | None) -> tuple[GemmInput, TritonLaunch]:
    """Plan 8-bit codes with float32 scales."""
    num_tokens, cols = x.shape
    codes = x.new_empty(x.shape, dtype=code_dtype(scheme))
    if scheme.static:
        return GemmInput(codes, None, stored_scale), _launch(x, GemmInput(codes), scheme, stored_scale)
    if group := group_of(scheme):
        result = GemmInput(codes, x.new_empty(ceil_div(cols, group), num_tokens, dtype=torch.float32))
    else:
        result = GemmInput(codes, None, x.new_empty(num_tokens, dtype=torch.float32))
    return result, _launch(x, result, scheme, stored_scale)


def plan_block_scaled(
    x: Tensor, scheme: ActivationScheme, stored_scale: Tensor | None
) -> tuple[GemmInput, TritonLaunch]:
    """Plan codes and 8-bit scales that are laid out as a weight's are."""
    num_tokens, cols = x.shape
    dtype = torch.uint8 if scheme.element == E2M1 else torch.float8_e4m3fn
    codes = x.new_empty(num_tokens, packed_length(cols, scheme.element.bits), dtype=dtype)
    scale_dtype = torch.float8_e4m3fn if scheme.global_scale else torch.uint8
    scales = x.new_empty(num_tokens, ceil_div(cols, scheme.group), dtype=scale_dtype)
    outer_scale = stored_scale
    if scheme.global_scale and outer_scale is None:
        outer_scale = x.new_empty(num_tokens, dtype=torch.float32)
    result = GemmInput(codes, scales, outer_scale)
    return result, _launch(x, result, scheme, stored_scale)


def plan_rounded(x: Tensor, scheme: ActivationScheme, stored_scale: Tensor | None) -> tuple[GemmInput, TritonLaunch]:
    """Plan the values that the codes stand for, in the input's own type."""
    result = GemmInput(x.new_empty(x.shape))
    return result, _launch(x, result, scheme, stored_scale)


def _launch(x: Tensor, result: GemmInput, scheme: ActivationScheme, stored_scale: Tensor | None) -> TritonLaunch:
    num_tokens, cols = x.shape
    group = group_of(scheme)
    needs_whole_token = stored_scale is None and (not group or scheme.global_scale)
    widest = 4096 if needs_whole_token else 2048
    block = max(group, min(1 << (cols - 1).bit_length(), widest))
    arguments = {
        "X": x,
        "Out": result.values,
        "GroupScales": result.group_scales,
        "TokenScales": result.token_scales,
        "StoredScale": stored_scale,
        "M": num_tokens,
        "K": cols,
        "stride_x": x.stride(0),
        "stride_out": result.values.shape[1],
        "MAX_CODE": scheme.element.largest,
        "IS_INTEGER": scheme.element.is_integer,
        "SCALE_KIND": scale_kind(scheme.scale),
        "GROUP": group,
        "BLOCK_K": block,
        "num_warps": max(1, block // _VALUES_PER_WARP),
    }
    return TritonLaunch(
        quantize.quantize_input, (num_tokens, 1 if needs_whole_token else ceil_div(cols, block)), arguments
    )
