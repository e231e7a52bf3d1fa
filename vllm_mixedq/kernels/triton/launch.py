"""The host side of the Triton kernels: turn operands into launches."""

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vllm_mixedq.kernels.base import Config, Kernel, Operands
from vllm_mixedq.kernels.triton import devices, gemm, inputs
from vllm_mixedq.kernels.triton.forms import form_for
from vllm_mixedq.kernels.triton.inputs import GemmInput
from vllm_mixedq.kernels.triton.problem import Problem
from vllm_mixedq.kernels.triton.runner import Launch, run
from vllm_mixedq.kernels.triton.tiles import MOST_SPLIT_TOKENS, MOST_SPLITS, Tiles, choose, configs_for, parse_config
from vllm_mixedq.schemes.schema import InputScheme, ceil_div

__all__ = ["Launch", "TritonKernel", "plan_input_quantization", "plan_launches", "run"]

# The interpreter, when it stands in for no GPU, follows the oldest that has tensor cores.
_SM_OF_A_CPU = 80
# Left to itself, ptxas aims at a round number of registers, and spills a few to reach it.
_MOST_REGISTERS = 255
_SUM_BLOCK = 512


class TritonKernel(Kernel):
    def configs(self, operands: Operands) -> list[Config]:
        problem = problem_of(operands)
        multiprocessors = devices.num_multiprocessors(operands.x, problem.sm)
        return configs_for(problem, len(operands.x), multiprocessors, operands.batch_invariant)

    def multiply(self, operands: Operands) -> Tensor:
        out, launches = plan_launches(operands)
        for launch in launches:
            run(launch, out.device)
        return out


def problem_of(operands: Operands) -> Problem:
    weight = operands.weight
    return Problem(
        weight.scheme,
        operands.input,
        weight.rows,
        weight.cols,
        weight.block,
        operands.x.dtype,
        weight.scales.dtype,
        _stored_scale(operands.input, operands.input_scale) is not None,
        operands.target.sm or _SM_OF_A_CPU,
    )


def plan_launches(operands: Operands) -> tuple[Tensor, list[Launch]]:
    """Return the output, and the launches that fill it, in order."""
    problem, num_tokens = problem_of(operands), operands.x.shape[0]
    multiprocessors = devices.num_multiprocessors(operands.x, problem.sm)
    if operands.config is None:
        tiles, splits = choose(problem, num_tokens, multiprocessors, operands.batch_invariant)
    else:
        tiles, splits = parse_config(problem, operands.config)
    if num_tokens > MOST_SPLIT_TOKENS and not operands.batch_invariant:
        splits = 1

    x, launches = _plan_input(operands, problem, tiles)
    out = operands.x.new_empty(num_tokens, problem.rows)
    num_tiles = ceil_div(num_tokens, tiles.block_m) * ceil_div(problem.rows, tiles.block_n)
    grid = min(num_tiles, multiprocessors) if tiles.persistent else num_tiles, splits
    if splits == 1:
        return out, [*launches, _plan_gemm(operands, problem, tiles, grid, x, operands.bias, out)]
    partials = out.new_empty(splits, *out.shape, dtype=torch.float32)
    launches.append(_plan_gemm(operands, problem, tiles, grid, x, None, partials))
    return out, [*launches, _plan_sum(partials, operands.bias, out)]


def plan_input_quantization(
    x: Tensor, scheme: InputScheme, stored_scale: Tensor | None
) -> tuple[Tensor, Tensor, Launch]:
    """Return `[M, K]` codes and `[groups, M]` scales, and the launch that fills them."""
    (codes, group_scales, token_scales), launch = inputs.plan_codes(x, scheme, _stored_scale(scheme, stored_scale))
    scales = group_scales if token_scales is None else token_scales.expand(1, len(x))
    assert scales is not None
    return codes, scales, launch


def _stored_scale(scheme: InputScheme | None, scale: Tensor | None) -> Tensor | None:
    """A scheme that has no place for a checkpoint's scale ignores it."""
    return scale if scheme is not None and (scheme.static or scheme.global_scale) else None


def _plan_input(operands: Operands, problem: Problem, tiles: Tiles) -> tuple[GemmInput, list[Launch]]:
    if operands.input is None:
        return GemmInput(operands.x), []
    stored_scale = _stored_scale(operands.input, operands.input_scale)
    if tiles.quantizes:
        return GemmInput(operands.x, None, stored_scale), []
    if problem.is_block_scaled:
        plan = inputs.plan_block_scaled
    else:
        plan = inputs.plan_codes if problem.operand(tiles.block_k).itemsize == 1 else inputs.plan_rounded
    x, launch = plan(operands.x, operands.input, stored_scale)
    return x, [launch]


def _plan_gemm(
    operands: Operands,
    problem: Problem,
    tiles: Tiles,
    grid: tuple[int, int],
    x: GemmInput,
    bias: Tensor | None,
    out: Tensor,
) -> Launch:
    weight, bits = operands.weight, problem.weight.element.bits
    operand = problem.operand(tiles.block_k)
    codes = weight.codes.view(problem.stored_type(operand))
    scales = weight.scales
    if problem.is_block_scaled and problem.weight.global_scale:
        scales = scales.view(torch.float8_e4m3fn)
    tma = (
        problem.sm >= devices.FIRST_TMA_SM
        and tiles.block_m >= 64
        and problem.reads_whole_vectors
        and devices.suits_tma(x.values)
        and devices.suits_tma(codes)
    )
    code_bytes = tiles.block_k * bits // 8
    x_cols = code_bytes if problem.is_block_scaled else tiles.block_k
    arguments = {
        "X": TensorDescriptor.from_tensor(x.values, [tiles.block_m, x_cols]) if tma else x.values,
        "GroupScales": x.group_scales,
        "TokenScales": x.token_scales,
        "Codes": TensorDescriptor.from_tensor(codes, [tiles.block_n, code_bytes]) if tma else codes,
        "Scales": scales,
        "Zeros": weight.zeros,
        "GlobalScales": weight.global_scales,
        "Bias": bias,
        "Out": out,
        "M": operands.x.shape[0],
        "N": weight.rows,
        "K": weight.cols,
        "stride_x": x.values.stride(0),
        "stride_codes": codes.shape[1],
        "stride_scales": scales.shape[1],
        "stride_zeros": 0 if weight.zeros is None else weight.zeros.shape[1],
        "block_height": weight.block[0],
        "global_rows": 0 if weight.global_scales is None else weight.rows // weight.global_scales.shape[0],
        "FORM": form_for(problem, tiles, tma),
        "TILES": tiles,
        "num_warps": tiles.num_warps,
        "num_stages": tiles.num_stages,
        "maxnreg": _MOST_REGISTERS,
    }
    return Launch(gemm.gemm, grid, arguments)


def _plan_sum(partials: Tensor, bias: Tensor | None, out: Tensor) -> Launch:
    splits, num_tokens, rows = partials.shape
    arguments = {
        "Partials": partials,
        "Bias": bias,
        "Out": out,
        "M": num_tokens,
        "N": rows,
        "num_splits": splits,
        "BLOCK": _SUM_BLOCK,
        "MOST_SPLITS": MOST_SPLITS,
    }
    return Launch(gemm.sum_splits, (num_tokens, ceil_div(rows, _SUM_BLOCK)), arguments)
