"""The Triton kernel as a candidate, and the dense GEMM's launch plan."""

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import Config, GroupedOperands, Kernel, Operands
from vllm_mixedq.kernels.triton import devices, gemm, grouped_launch, inputs
from vllm_mixedq.kernels.triton.plain_experts import multiply_plain_experts
from vllm_mixedq.kernels.triton.planning import main_loop_arguments, plan_input, plan_sum, problem_of, usable_scale
from vllm_mixedq.kernels.triton.runner import Launch, run
from vllm_mixedq.kernels.triton.tiles import MOST_SPLIT_TOKENS, choose, configs_for, parse_config
from vllm_mixedq.schemes.schema import InputScheme, ceil_div

__all__ = [
    "Launch",
    "TritonKernel",
    "multiply_plain_experts",
    "plan_input_quantization",
    "plan_launches",
    "problem_of",
    "run",
]


class TritonKernel(Kernel):
    def configs(self, operands: Operands) -> list[Config]:
        problem = problem_of(operands)
        multiprocessors = devices.num_multiprocessors(operands.x, problem.sm)
        return configs_for(problem, len(operands.x), multiprocessors, operands.batch_invariant)

    def grouped_configs(self, operands: GroupedOperands) -> list[Config]:
        return grouped_launch.configs(operands)

    def multiply(self, operands: Operands) -> Tensor:
        out, launches = plan_launches(operands)
        for launch in launches:
            run(launch, out.device)
        return out

    def multiply_grouped(self, operands: GroupedOperands) -> None:
        grouped_launch.plan_grouped(operands).run()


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

    x, launches = plan_input(operands, problem, tiles)
    out = operands.x.new_empty(num_tokens, problem.rows)
    num_tiles = ceil_div(num_tokens, tiles.block_m) * ceil_div(problem.rows, tiles.block_n)
    grid = min(num_tiles, multiprocessors) if tiles.persistent else num_tiles, splits
    arguments = main_loop_arguments(operands, problem, tiles, x)
    if splits == 1:
        return out, [*launches, Launch(gemm.gemm, grid, {**arguments, "Bias": operands.bias, "Out": out})]
    partials = out.new_empty(splits, *out.shape, dtype=torch.float32)
    launches.append(Launch(gemm.gemm, grid, {**arguments, "Bias": None, "Out": partials}))
    return out, [*launches, plan_sum(partials, operands, out)]


def plan_input_quantization(
    x: Tensor, scheme: InputScheme, stored_scale: Tensor | None
) -> tuple[Tensor, Tensor, Launch]:
    """Return `[M, K]` codes and `[groups, M]` scales, and the launch that fills them."""
    (codes, group_scales, token_scales), launch = inputs.plan_codes(x, scheme, usable_scale(scheme, stored_scale))
    scales = group_scales if token_scales is None else token_scales.expand(1, len(x))
    assert scales is not None
    return codes, scales, launch
