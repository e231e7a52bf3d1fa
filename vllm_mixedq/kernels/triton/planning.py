"""What the dense and the grouped launch plans have in common."""

from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vllm_mixedq.kernels.base import GroupedOperands, Operands
from vllm_mixedq.kernels.triton import devices, gemm, inputs
from vllm_mixedq.kernels.triton.forms import form_for
from vllm_mixedq.kernels.triton.inputs import GemmInput
from vllm_mixedq.kernels.triton.problem import Problem
from vllm_mixedq.kernels.triton.runner import Launch
from vllm_mixedq.kernels.triton.tiles import MOST_SPLITS, Tiles
from vllm_mixedq.schemes.schema import InputScheme, ceil_div

# The interpreter, when it stands in for no GPU, follows the oldest that has tensor cores.
SM_OF_A_CPU = 80
# Left to itself, ptxas aims at a round number of registers, and spills a few to reach it.
_MOST_REGISTERS = 255
_SUM_BLOCK = 512


def problem_of(operands: Operands | GroupedOperands) -> Problem:
    weight = operands.weight
    return Problem(
        weight.scheme,
        operands.input,
        weight.rows,
        weight.cols,
        weight.block,
        operands.x.dtype,
        weight.scales.dtype,
        usable_scale(operands.input, operands.input_scale) is not None,
        operands.target.sm or SM_OF_A_CPU,
    )


def usable_scale(scheme: InputScheme | None, scale: Tensor | None) -> Tensor | None:
    """A scheme that has no place for a checkpoint's scale ignores it."""
    return scale if scheme is not None and (scheme.static or scheme.global_scale) else None


def plan_input(operands: Operands | GroupedOperands, problem: Problem, tiles: Tiles) -> tuple[GemmInput, list[Launch]]:
    if operands.input is None:
        return GemmInput(operands.x), []
    stored_scale = usable_scale(operands.input, operands.input_scale)
    if tiles.quantizes:
        return GemmInput(operands.x, None, stored_scale), []
    if problem.is_block_scaled:
        plan = inputs.plan_block_scaled
    else:
        plan = inputs.plan_codes if problem.operand(tiles.block_k).itemsize == 1 else inputs.plan_rounded
    x, launch = plan(operands.x, operands.input, stored_scale)
    return x, [launch]


def main_loop_arguments(
    operands: Operands | GroupedOperands, problem: Problem, tiles: Tiles, x: GemmInput
) -> dict[str, Any]:
    """Return what a GEMM passes on to `multiply_tile`, and its compiler options."""
    weight, is_gathered = operands.weight, isinstance(operands, GroupedOperands)
    codes = weight.codes.flatten(0, -2).view(problem.stored_type(problem.operand(tiles.block_k)))
    scales = weight.scales
    if problem.is_block_scaled and problem.weight.global_scale:
        scales = scales.view(torch.float8_e4m3fn)
    tma = (
        problem.sm >= devices.FIRST_TMA_SM
        and tiles.block_m >= 64
        and problem.reads_whole_vectors
        and (is_gathered or devices.suits_tma(x.values))
        and devices.suits_tma(codes)
    )
    code_bytes = tiles.block_k * problem.weight.element.bits // 8
    x_tile = [tiles.block_m, code_bytes if problem.is_block_scaled else tiles.block_k]
    return {
        "X": TensorDescriptor.from_tensor(x.values, x_tile) if tma and not is_gathered else x.values,
        "GroupScales": x.group_scales,
        "TokenScales": x.token_scales,
        "Codes": TensorDescriptor.from_tensor(codes, [tiles.block_n, code_bytes]) if tma else codes,
        "Scales": scales,
        "Zeros": weight.zeros,
        "GlobalScales": weight.global_scales,
        "M": operands.x.shape[0],
        "N": weight.rows,
        "K": weight.cols,
        "stride_x": x.values.stride(0),
        "stride_codes": codes.shape[-1],
        "stride_scales": scales.shape[-1],
        "stride_zeros": 0 if weight.zeros is None else weight.zeros.shape[-1],
        "block_height": weight.block[0],
        "global_rows": 0 if weight.global_scales is None else weight.rows // weight.global_scales.shape[-1],
        "FORM": form_for(problem, tiles, tma),
        **tile_arguments(tiles),
    }


def tile_arguments(tiles: Tiles) -> dict[str, Any]:
    return {"TILES": tiles, "num_warps": tiles.num_warps, "num_stages": tiles.num_stages, "maxnreg": _MOST_REGISTERS}


def plan_sum(partials: Tensor, operands: Operands | GroupedOperands, out: Tensor) -> Launch:
    splits, num_rows, width = partials.shape
    grouped = operands if isinstance(operands, GroupedOperands) else None
    arguments = {
        "Partials": partials,
        "Bias": operands.bias,
        "Out": out,
        "M": num_rows,
        "N": width,
        "stride_out": out.stride(0),
        "num_splits": splits,
        "ExpertIds": grouped.routing.expert_ids if grouped else None,
        "PairScales": grouped.pair_scales if grouped else None,
        "num_experts": grouped.routing.num_experts if grouped else None,
        "BLOCK": _SUM_BLOCK,
        "MOST_SPLITS": MOST_SPLITS,
    }
    return Launch(gemm.sum_splits, (num_rows, ceil_div(width, _SUM_BLOCK)), arguments)
