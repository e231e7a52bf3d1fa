"""The Triton kernel's `Kernel` class, and the dense GEMM's launch plan."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import Bound, BoundGrouped, Config, GroupedOperands, Kernel, Operands
from vllm_mixedq.kernels.bound_calls import BoundCalls, setting_of
from vllm_mixedq.kernels.triton.device import gemm
from vllm_mixedq.kernels.triton.launch import devices, grouped_launch, inputs, runner
from vllm_mixedq.kernels.triton.launch.dequantization import plan_look_up, plan_slabs
from vllm_mixedq.kernels.triton.launch.plain_experts import multiply_plain_experts
from vllm_mixedq.kernels.triton.launch.planning import (
    dependence_arguments,
    main_loop_arguments,
    plan_input,
    plan_sum,
    problem_of,
    usable_scale,
)
from vllm_mixedq.kernels.triton.launch.replay import Replay, are_distinct
from vllm_mixedq.kernels.triton.launch.runner import TritonLaunch, run
from vllm_mixedq.kernels.triton.launch.tiles import (
    MAX_DECODE_TOKENS,
    MAX_SPLIT_TOKENS,
    choose,
    configs_for,
    parse_config,
)
from vllm_mixedq.numerics.codes import FLOAT8_DTYPES
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.kernel_support import GemmSpec
from vllm_mixedq.schemes.schema import ActivationScheme, WeightScheme, ceil_div
from vllm_mixedq.schemes.targets import Target

__all__ = [
    "TritonKernel",
    "TritonLaunch",
    "multiply_plain_experts",
    "plan_input_quantization",
    "plan_launches",
    "problem_of",
    "run",
]

DEPENDENT_LAUNCH: Config = (1,)
"""The default tiles, which in decode start while the kernel ahead of them still runs."""
SLABS: Config = (2,)
"""The default tiles up to `MAX_FUSED_DEQUANTIZATION_TOKENS`, and beyond it dequantized slabs on cuBLAS."""
# A slab is written and read again in 16 bits, which only a large batch has enough arithmetic to pay for.
MAX_FUSED_DEQUANTIZATION_TOKENS = 256

BoundLookUp = Callable[[Tensor, list[int]], Tensor]


class TritonKernel(Kernel):
    """The dense and grouped GEMMs, and the lookup, in Triton. On a CPU they run in its interpreter."""

    binds = True

    def __init__(self) -> None:
        self._dense_calls: BoundCalls[Bound] = BoundCalls()
        self._grouped_calls: BoundCalls[BoundGrouped] = BoundCalls()
        self._look_ups: BoundCalls[BoundLookUp] = BoundCalls()

    def startup_configs(self, dtype: torch.dtype) -> list[Config]:
        return [DEPENDENT_LAUNCH, SLABS] if dtype.itemsize == 2 else [DEPENDENT_LAUNCH]

    def suits(self, config: Config, layer: GemmSpec, target: Target) -> bool:
        if layer.is_grouped or not target.sm:
            return False
        if config == SLABS:
            return layer.input is None
        return _can_launch_dependently(layer.weight, target.sm)

    def configs(self, operands: Operands) -> list[Config]:
        problem = problem_of(operands)
        multiprocessors = devices.num_multiprocessors(operands.x, problem.sm)
        return configs_for(problem, len(operands.x), multiprocessors, operands.batch_invariant)

    def grouped_configs(self, operands: GroupedOperands) -> list[Config]:
        return grouped_launch.configs(operands)

    def multiply(self, operands: Operands) -> Tensor:
        bound, addresses = self._dense_calls.find(setting_of(operands), operands.tensors, self.bind, operands)
        if bound is not None:
            return bound(operands.x, operands.bias, addresses)
        if _takes_slabs(operands):
            return plan_slabs(operands).run(operands.x, operands.bias)
        out, launches = plan_launches(operands)
        for launch in launches:
            run(launch, out.device)
        return out

    def multiply_grouped(self, operands: GroupedOperands) -> None:
        bound, addresses = self._grouped_calls.find(setting_of(operands), operands.tensors, self.bind_grouped, operands)
        if bound is None:
            grouped_launch.plan_grouped(operands).run()
        else:
            bound(operands.x, operands.routing, addresses)

    def bind(self, operands: Operands) -> Bound | None:
        if runner.is_interpreted(operands.x.device) or not are_distinct(operands.tensors):
            return None
        if _takes_slabs(operands):
            return plan_slabs(operands).bind(operands)
        out, launches = plan_launches(operands)
        replay, (num_tokens, rows) = Replay(launches, (*operands.tensors, out)), out.shape

        def multiply(x: Tensor, bias: Tensor | None, addresses: list[int]) -> Tensor:
            out = x.new_empty(num_tokens, rows)
            replay(x, [*addresses, out.data_ptr()])
            return out

        return multiply

    def bind_grouped(self, operands: GroupedOperands) -> BoundGrouped | None:
        if runner.is_interpreted(operands.x.device):
            return None
        plan = grouped_launch.plan_grouped(operands._replace(routing=operands.routing.unsorted()))
        return plan.bind(operands.tensors)

    def look_up(self, weight: QuantizedWeight, row_numbers: Tensor) -> Tensor:
        """Return the rows in one launch. A number that is no row gives NaN: to raise, the host would have to wait."""
        tensors = row_numbers, weight.codes, weight.scales, weight.zeros, weight.global_scales
        setting = weight.scheme, weight.rows, weight.cols, weight.block
        bound, addresses = self._look_ups.find(setting, tensors, _bind_look_up, weight, tensors)
        if bound is not None:
            return bound(row_numbers, addresses)
        out, launch = plan_look_up(weight, row_numbers)
        if len(out):
            run(launch, out.device)
        return out


def _bind_look_up(weight: QuantizedWeight, tensors: tuple[Any, ...]) -> BoundLookUp | None:
    ids = tensors[0]
    if runner.is_interpreted(ids.device) or not (ids.numel() and ids.is_contiguous() and are_distinct(tensors)):
        return None
    out, launch = plan_look_up(weight, ids)
    replay, shape = Replay([launch], (*tensors, out)), out.shape

    def look_up(row_numbers: Tensor, addresses: list[int]) -> Tensor:
        out = row_numbers.new_empty(shape, dtype=torch.float32)
        replay(row_numbers, [*addresses, out.data_ptr()])
        return out

    return look_up


def _can_launch_dependently(weight: WeightScheme, sm: int) -> bool:
    return weight.element in FLOAT8_DTYPES and sm >= devices.FIRST_DEPENDENT_LAUNCH_SM


def _takes_slabs(operands: Operands) -> bool:
    if operands.config != SLABS:
        return False
    if operands.input is not None or operands.x.itemsize != 2:
        raise ValueError(f"{SLABS} is not a config of the Triton kernel for this layer: it needs 16-bit activations")
    # cuBLAS picks its kernel, and so its order of summing, by the batch size.
    return len(operands.x) > MAX_FUSED_DEQUANTIZATION_TOKENS and not operands.batch_invariant


def plan_launches(operands: Operands) -> tuple[Tensor, list[TritonLaunch]]:
    """Return the output, and the launches that fill it, in order."""
    problem, num_tokens = problem_of(operands), operands.x.shape[0]
    multiprocessors = devices.num_multiprocessors(operands.x, problem.sm)
    is_dependent = operands.config == DEPENDENT_LAUNCH
    if is_dependent and not _can_launch_dependently(problem.weight, problem.sm):
        raise ValueError(f"{DEPENDENT_LAUNCH} is not a config of the Triton kernel here: it needs FP8 weights and SM90")
    if operands.config is None or operands.config in (DEPENDENT_LAUNCH, SLABS):
        tiles, splits = choose(problem, num_tokens, multiprocessors, operands.batch_invariant)
    else:
        tiles, splits = parse_config(problem, operands.config)
    if num_tokens > MAX_SPLIT_TOKENS and not operands.batch_invariant:
        splits = 1

    x, launches = plan_input(operands, problem, tiles)
    out = operands.x.new_empty(num_tokens, problem.rows)
    num_tiles = ceil_div(num_tokens, tiles.block_m) * ceil_div(problem.rows, tiles.block_n)
    grid = min(num_tiles, multiprocessors) if tiles.persistent else num_tiles, splits
    is_dependent &= tiles.block_m <= MAX_DECODE_TOKENS
    arguments = main_loop_arguments(operands, problem, tiles, x) | dependence_arguments(is_dependent)
    if splits == 1:
        return out, [*launches, TritonLaunch(gemm.gemm, grid, {**arguments, "Bias": operands.bias, "Out": out})]
    partials = out.new_empty(splits, *out.shape, dtype=torch.float32)
    launches.append(TritonLaunch(gemm.gemm, grid, {**arguments, "Bias": None, "Out": partials}))
    return out, [*launches, plan_sum(partials, operands, out, is_dependent)]


def plan_input_quantization(
    x: Tensor, scheme: ActivationScheme, stored_scale: Tensor | None
) -> tuple[Tensor, Tensor, TritonLaunch]:
    """Return `[M, K]` codes and `[groups, M]` scales, and the launch that fills them."""
    (codes, group_scales, token_scales), launch = inputs.plan_codes(x, scheme, usable_scale(scheme, stored_scale))
    scales = group_scales if token_scales is None else token_scales.expand(1, len(x))
    assert scales is not None
    return codes, scales, launch
