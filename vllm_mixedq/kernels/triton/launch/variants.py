"""Which arithmetic the GEMM uses for a pair of schemes: the operand type, and where the scales are applied."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from vllm_mixedq.kernels.triton.device import decoders, main_loop
from vllm_mixedq.kernels.triton.launch.devices import WGMMA_SM, has_async_mma
from vllm_mixedq.kernels.triton.launch.problem import GemmProblem
from vllm_mixedq.kernels.triton.launch.tiles import Tiles
from vllm_mixedq.schemes.elements import E2M1, E4M3, Scale
from vllm_mixedq.schemes.schema import WeightScheme, ceil_div

SCALE_RESULT: int = main_loop.SCALE_RESULT.value
SCALE_SUMS: int = main_loop.SCALE_SUMS.value
SCALE_WEIGHTS: int = main_loop.SCALE_WEIGHTS.value
SCALE_IN_MMA: int = main_loop.SCALE_IN_MMA.value

_TRITON_TYPES = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.int8: tl.int8,
}
_SCALE_KINDS = {Scale.UE8M0: decoders.UE8M0_SCALES, Scale.E4M3: decoders.E4M3_SCALES}
# Their tensor cores keep only about 14 bits of a sum of FP8 products.
_SHORT_FP8_SUM_SMS = (89, 90)
# Fewer products of two int8 values than this cannot overflow int32.
_MAX_INT32_SUM_LENGTH = 2**17
# A taller tile has enough arithmetic to hide a scale's load behind, and no registers to spare.
_MAX_SCALE_PREFETCH_TOKENS = 32


class GemmVariant(NamedTuple):
    """The compile-time constants that select the GEMM's arithmetic. The types are Triton's."""

    method: int
    operand: Any
    bits: int
    exponent_bits: int = 0
    """0 for integers."""
    half: Any = None
    """The 16-bit type that codes are decoded to."""
    lift: float = 1.0
    """The power of two that corrects the exponent bias of a small float whose bits were copied into `half`."""
    gain: float = 1.0
    """The rest of that correction, which is applied to the result."""
    scale_kind: int = 0
    scaling_type: Any = None
    """The type in which SCALE_WEIGHTS multiplies."""
    weight_group: int = 0
    """Columns; 0 stands for all of K."""
    run_width: int = 0
    """How many of a step's columns are sure to share a scale."""
    weight_steps: int = 0
    input_steps: int = 0
    """The steps in a group, for SCALE_SUMS; 0 stands for all of them."""
    one_row_blocks: bool = True
    one_block_row: bool = False
    """All of a tile's rows have the same scales."""
    even_k: bool = False
    input_max_code: float = 0.0
    input_scale_kind: int = 0
    """These two describe the input where the GEMM quantizes it."""
    stored_input_scale: bool = False
    tma: bool = False
    waits_each_step: bool = False
    """No `wgmma` runs on into the next step. SCALE_SUMS waits anyway, since it reads each step's sums."""
    uses_mma_sync: bool = False
    """Each warp multiplies on its own, so a lane can decode just the codes that it passes to the tensor cores."""
    orders_by_lane: bool = False
    """A step's columns are multiplied in the order of `loaders.order_by_lane`."""
    zeros_in_words: bool = False
    scales_per_word: int = 0
    """With these two, zero points and scales are read in 4-byte words, and so prefetched. 0 reads scales singly."""


def scale_kind(scale: Scale) -> int:
    return _SCALE_KINDS.get(scale, decoders.FLOAT_SCALES).value


@functools.lru_cache(maxsize=4096)
def variant_for(problem: GemmProblem, tiles: Tiles, tma: bool, is_aligned: bool) -> GemmVariant:
    """Return the variant that runs a problem with these tiles. `is_aligned`: scales and zero points start on words."""
    element, input, step = problem.weight.element, problem.input, tiles.block_k
    operand = problem.operand(step)
    takes_codes = operand.itemsize == 1
    scales_exactly = _holds_scales(operand, problem)
    method = _method(problem, operand, step, prefers_weights=scales_exactly and tiles.block_m >= 64)
    # bf16 is a mantissa bit short of an 8-bit integer.
    is_bf16 = operand == torch.bfloat16 and not (element.is_integer and element.bits == 8)
    gain = _gain(problem, operand, method)
    uses_mma_sync = operand != torch.float32 and (not has_async_mma(problem.sm) or tiles.num_warps < 4)
    lift = 1.0
    if not element.is_integer and problem.stored_type(operand) == torch.uint8:
        lift = 2.0 ** ((127 if is_bf16 else 15) - element.exponent_bias)
    return GemmVariant(
        method=method,
        operand=_TRITON_TYPES.get(operand, tl.uint8),
        bits=element.bits,
        exponent_bits=element.exponent_bits,
        half=tl.bfloat16 if is_bf16 else tl.float16,
        lift=lift / gain,
        gain=gain,
        scale_kind=scale_kind(problem.weight.scale),
        scaling_type=_TRITON_TYPES[operand] if scales_exactly else tl.float32,
        weight_group=problem.weight_group,
        run_width=problem.block[1] if method == SCALE_IN_MMA else math.gcd(step, problem.weight_group),
        weight_steps=problem.weight_group // step,
        input_steps=problem.input_group // step if takes_codes else 0,
        one_row_blocks=problem.block[0] == 1,
        one_block_row=problem.has_one_block_row(tiles.block_n),
        even_k=problem.cols % step == 0,
        input_max_code=input.element.largest if input and tiles.quantizes else 0.0,
        input_scale_kind=scale_kind(input.scale) if input and tiles.quantizes else 0,
        stored_input_scale=takes_codes and problem.has_input_scale,
        tma=tma,
        waits_each_step=problem.sm == WGMMA_SM and method != SCALE_SUMS,
        uses_mma_sync=uses_mma_sync,
        orders_by_lane=element.bits < 8 and operand.itemsize == 2 and uses_mma_sync and not tma,
        zeros_in_words=is_aligned and problem.weight.zero_point and _zero_planes_fill_words(problem),
        scales_per_word=_scales_per_word(problem, tiles, method) if is_aligned else 0,
    )


@functools.lru_cache(maxsize=1024)
def dequantizing_variant(scheme: WeightScheme, cols: int, block: tuple[int, int], step: int) -> GemmVariant:
    """Return the variant that gives a weight's float32 values, exactly as `numerics` defines them."""
    element, group = scheme.element, 0 if block[1] >= cols else block[1]
    return GemmVariant(
        method=SCALE_WEIGHTS,
        operand=tl.float32,
        bits=element.bits,
        exponent_bits=element.exponent_bits,
        half=tl.float16,
        lift=1.0 if element.is_integer else 2.0 ** (15 - element.exponent_bias),
        scale_kind=scale_kind(scheme.scale),
        weight_group=group,
        run_width=math.gcd(step, group),
        one_row_blocks=block[0] == 1,
        even_k=cols % step == 0,
    )


def plain_variant(dtype: torch.dtype, operand: torch.dtype, cols: int, step: int) -> GemmVariant:
    """Return the variant for a weight that is not quantized."""
    return GemmVariant(
        method=SCALE_RESULT,
        operand=_TRITON_TYPES[operand],
        bits=8 * dtype.itemsize,
        run_width=step,
        even_k=cols % step == 0,
    )


def _method(problem: GemmProblem, operand: torch.dtype, step: int, prefers_weights: bool) -> int:
    """Return the SCALE_ constant that says where the group scales are applied."""
    if problem.is_block_scaled:
        return SCALE_IN_MMA
    if operand.itemsize > 1:
        if not problem.weight_group:
            return SCALE_RESULT
        return SCALE_WEIGHTS if problem.weight_group % step or prefers_weights else SCALE_SUMS
    if operand == torch.int8:
        needs_steps = problem.has_late_zeros(step) or problem.cols >= _MAX_INT32_SUM_LENGTH
    else:
        needs_steps = problem.sm in _SHORT_FP8_SUM_SMS
    return SCALE_SUMS if needs_steps or problem.weight_group or problem.input_group else SCALE_RESULT


def _zero_planes_fill_words(problem: GemmProblem) -> bool:
    """Return whether each plane of a group's zero points is a whole number of 4-byte words."""
    bits, block_rows = problem.weight.element.bits, ceil_div(problem.rows, problem.block[0])
    narrowest_plane = bits & -bits
    return block_rows % max(8, 32 // narrowest_plane) == 0


def _scales_per_word(problem: GemmProblem, tiles: Tiles, method: int) -> int:
    """Return how many scales share a 4-byte word, or 0 if the main loop cannot read them so or has no need to."""
    group, per_word = problem.weight_group, 4 // problem.scale_dtype.itemsize
    if not group or problem.has_one_block_row(tiles.block_n) or tiles.block_m > _MAX_SCALE_PREFETCH_TOKENS:
        return 0
    fits = method == SCALE_SUMS or (method == SCALE_WEIGHTS and tiles.block_k % (group * per_word) == 0)
    return per_word if fits and ceil_div(problem.cols, group) % per_word == 0 else 0


def _holds_scales(operand: torch.dtype, problem: GemmProblem) -> bool:
    """Return whether the operand type is a 16-bit one in which every scale is exact."""
    if problem.weight.scale is Scale.UE8M0:
        return operand == torch.bfloat16
    return operand.itemsize == 2 and (problem.weight.scale is Scale.E4M3 or problem.scale_dtype == operand)


def _gain(problem: GemmProblem, operand: torch.dtype, method: int) -> float:
    """Return the factor that is left out of the decoded weights, and applied to the result."""
    element = problem.weight.element
    if operand == torch.int8 and element == E2M1:
        return 0.5  # twice an FP4 value is a whole number
    if method == SCALE_WEIGHTS and operand == torch.float16 and problem.weight.global_scale:
        # Until the global scale is applied, a code times its e4m3 scale can be too large for float16.
        return 2.0 ** max(0, math.ceil(math.log2(element.largest * E4M3.largest / torch.finfo(operand).max)))
    return 1.0
