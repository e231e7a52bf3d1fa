"""Which arithmetic the GEMM uses for a pair of schemes: the operand type, and where the scales are applied."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from vllm_mixedq.kernels.triton import decoders, main_loop
from vllm_mixedq.kernels.triton.problem import Problem
from vllm_mixedq.kernels.triton.tiles import Tiles
from vllm_mixedq.schemes.elements import E2M1, E4M3, Scale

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
_LONGEST_INT32_SUM = 2**17


class Form(NamedTuple):
    """The GEMM's compile-time facts. The types are Triton's."""

    method: int
    operand: Any
    bits: int
    exponent_bits: int = 0
    """0 for integers."""
    half: Any = None
    """The 16-bit type that codes are decoded to."""
    lift: float = 1.0
    """The power of two that a small float lacks once it is laid into `half`."""
    gain: float = 1.0
    """What the result still lacks after `lift`."""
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
    input_top: float = 0.0
    input_scale_kind: int = 0
    """These two describe the input where the GEMM quantizes it."""
    stored_input_scale: bool = False
    tma: bool = False


def scale_kind(scale: Scale) -> int:
    return _SCALE_KINDS.get(scale, decoders.FLOAT_SCALES).value


@functools.lru_cache(maxsize=4096)
def form_for(problem: Problem, tiles: Tiles, tma: bool) -> Form:
    element, input, step = problem.weight.element, problem.input, tiles.block_k
    operand = problem.operand(step)
    takes_codes = operand.itemsize == 1
    scales_exactly = _holds_scales(operand, problem)
    method = _method(problem, operand, step, prefers_weights=scales_exactly and tiles.block_m >= 64)
    # bf16 is a mantissa bit short of an 8-bit integer.
    is_bf16 = operand == torch.bfloat16 and not (element.is_integer and element.bits == 8)
    gain = _gain(problem, operand, method)
    lift = 1.0
    if not element.is_integer and problem.stored_type(operand) == torch.uint8:
        lift = 2.0 ** ((127 if is_bf16 else 15) - element.exponent_bias)
    return Form(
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
        input_top=input.element.largest if input and tiles.quantizes else 0.0,
        input_scale_kind=scale_kind(input.scale) if input and tiles.quantizes else 0,
        stored_input_scale=takes_codes and problem.has_input_scale,
        tma=tma,
    )


def plain_form(dtype: torch.dtype, operand: torch.dtype, cols: int, step: int) -> Form:
    """Return the form for a weight that is not quantized."""
    return Form(SCALE_RESULT, _TRITON_TYPES[operand], 8 * dtype.itemsize, run_width=step, even_k=cols % step == 0)


def _method(problem: Problem, operand: torch.dtype, step: int, prefers_weights: bool) -> int:
    if problem.is_block_scaled:
        return SCALE_IN_MMA
    if operand.itemsize > 1:
        if not problem.weight_group:
            return SCALE_RESULT
        return SCALE_WEIGHTS if problem.weight_group % step or prefers_weights else SCALE_SUMS
    if operand == torch.int8:
        needs_steps = problem.has_late_zeros(step) or problem.cols >= _LONGEST_INT32_SUM
    else:
        needs_steps = problem.sm in _SHORT_FP8_SUM_SMS
    return SCALE_SUMS if needs_steps or problem.weight_group or problem.input_group else SCALE_RESULT


def _holds_scales(operand: torch.dtype, problem: Problem) -> bool:
    """Say whether the operand type is a 16-bit one in which every scale is exact."""
    if problem.weight.scale is Scale.UE8M0:
        return operand == torch.bfloat16
    return operand.itemsize == 2 and (problem.weight.scale is Scale.E4M3 or problem.scale_dtype == operand)


def _gain(problem: Problem, operand: torch.dtype, method: int) -> float:
    element = problem.weight.element
    if operand == torch.int8 and element == E2M1:
        return 0.5  # twice an FP4 value is a whole number
    if method == SCALE_WEIGHTS and operand == torch.float16 and problem.weight.global_scale:
        # Until the global scale is applied, a code times its e4m3 scale can be too large for float16.
        return 2.0 ** max(0, math.ceil(math.log2(element.largest * E4M3.largest / torch.finfo(operand).max)))
    return 1.0
