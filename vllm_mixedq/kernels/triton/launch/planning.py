"""What the dense and the grouped launch plans have in common."""

from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vllm_mixedq.kernels.base import GroupedOperands, Operands
from vllm_mixedq.kernels.triton.device import gemm
from vllm_mixedq.kernels.triton.launch import devices, inputs
from vllm_mixedq.kernels.triton.launch.inputs import GemmInput
from vllm_mixedq.kernels.triton.launch.problem import GemmProblem
from vllm_mixedq.kernels.triton.launch.runner import TritonLaunch
from vllm_mixedq.kernels.triton.launch.tiles import MAX_SPLITS, Tiles
from vllm_mixedq.kernels.triton.launch.variants import variant_for
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.schema import ActivationScheme, ceil_div

# With no GPU as its target, the interpreter follows the oldest SM on which Triton uses tensor cores.
INTERPRETER_SM = 80
# Left to itself, ptxas aims at a round number of registers, and spills a few to reach it.
_MAX_REGISTERS = 255
_SUM_BLOCK = 512


def problem_of(operands: Operands | GroupedOperands) -> GemmProblem:
    weight = operands.weight
    return GemmProblem(
        weight=weight.scheme,
        input=operands.input,
        rows=weight.rows,
        cols=weight.cols,
        block=weight.block,
        dtype=operands.x.dtype,
        scale_dtype=weight.scales.dtype,
        has_input_scale=usable_scale(operands.input, operands.input_scale) is not None,
        sm=operands.target.sm or INTERPRETER_SM,
    )


def usable_scale(scheme: ActivationScheme | None, scale: Tensor | None) -> Tensor | None:
    """Return a checkpoint's activation scale, or None if the scheme has no use for one."""
    return scale if scheme is not None and (scheme.static or scheme.global_scale) else None


def plan_input(
    operands: Operands | GroupedOperands, problem: GemmProblem, tiles: Tiles
) -> tuple[GemmInput, list[TritonLaunch]]:
    """Return the GEMM's input, and the launch that quantizes it if one is needed."""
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
    operands: Operands | GroupedOperands, problem: GemmProblem, tiles: Tiles, x: GemmInput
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
    is_aligned = all(devices.starts_on(tensor, 4) for tensor in (scales, weight.zeros) if tensor is not None)
    code_bytes = tiles.block_k * problem.weight.element.bits // 8
    x_tile = [tiles.block_m, code_bytes if problem.is_block_scaled else tiles.block_k]
    return {
        **weight_arguments(weight),
        "X": TensorDescriptor.from_tensor(x.values, x_tile) if tma and not is_gathered else x.values,
        "GroupScales": x.group_scales,
        "TokenScales": x.token_scales,
        "Codes": TensorDescriptor.from_tensor(codes, [tiles.block_n, code_bytes]) if tma else codes,
        "Scales": scales,
        "M": operands.x.shape[0],
        "stride_x": x.values.stride(0),
        "VARIANT": variant_for(problem, tiles, tma, is_aligned),
        **tile_arguments(tiles),
    }


def weight_arguments(weight: QuantizedWeight) -> dict[str, Any]:
    """Return the arguments by which a kernel reads a weight, or a stack of them."""
    return {
        "Codes": weight.codes,
        "Scales": weight.scales,
        "Zeros": weight.zeros,
        "GlobalScales": weight.global_scales,
        "N": weight.rows,
        "K": weight.cols,
        "stride_codes": weight.codes.shape[-1],
        "stride_scales": weight.scales.shape[-1],
        "stride_zeros": 0 if weight.zeros is None else weight.zeros.shape[-1],
        "block_height": weight.block[0],
        "global_rows": 0 if weight.global_scales is None else weight.rows // weight.global_scales.shape[-1],
    }


def dependence_arguments(is_dependent: bool) -> dict[str, Any]:
    """Return the kernel's constant and the launch's option for programmatic dependent launch, which go together."""
    return {"IS_DEPENDENT": is_dependent, "launch_pdl": is_dependent}


def tile_arguments(tiles: Tiles) -> dict[str, Any]:
    return {"TILES": tiles, "num_warps": tiles.num_warps, "num_stages": tiles.num_stages, "maxnreg": _MAX_REGISTERS}


def plan_sum(
    partials: Tensor, operands: Operands | GroupedOperands, out: Tensor, is_dependent: bool = False
) -> TritonLaunch:
    """Return the launch that adds up the partial results of a split K."""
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
        "MAX_SPLITS": MAX_SPLITS,
        **dependence_arguments(is_dependent),
    }
    return TritonLaunch(gemm.sum_splits, (num_rows, ceil_div(width, _SUM_BLOCK)), arguments)
