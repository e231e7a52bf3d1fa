"""The grouped GEMM's launch plan. It reads shapes only, so nothing waits for the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import BoundGrouped, Config, GroupedOperands, Routing
from vllm_mixedq.kernels.triton.device import grouped_gemm
from vllm_mixedq.kernels.triton.launch import devices, grouped_tiles
from vllm_mixedq.kernels.triton.launch.grouped_tiles import MAX_DECODE_PAIRS, PairBatch
from vllm_mixedq.kernels.triton.launch.planning import main_loop_arguments, plan_input, plan_sum, problem_of
from vllm_mixedq.kernels.triton.launch.replay import Replay, are_distinct
from vllm_mixedq.kernels.triton.launch.runner import TritonLaunch, run
from vllm_mixedq.numerics.stacks import tensors_of
from vllm_mixedq.schemes.schema import ceil_div

_SORT_BLOCK, _SORT_WARPS = 2048, 8


class Sorting(NamedTuple):
    """The pairs sorted by expert, for tiles of any height. The class is its key in `Routing.sortings`."""

    order: Tensor
    starts: Tensor


class GroupedPlan(NamedTuple):
    """The launches of one grouped GEMM."""

    launches: list[TritonLaunch]
    routing: Routing
    sorting: Sorting | None

    def run(self) -> None:
        for launch in self.launches:
            run(launch, self.routing.expert_ids.device)
        if self.sorting is not None:
            self.routing.sortings[Sorting] = self.sorting

    def bind(self, tensors: tuple[Tensor | None, ...]) -> BoundGrouped | None:
        """Return a replay of the plan, which must be of an unsorted routing. `tensors` are the operands'."""
        if not are_distinct(tensors):
            return None
        if self.sorting is None:
            replay = Replay(self.launches, tensors)
            return lambda x, routing, addresses: replay(x, addresses)
        given = *tensors, *self.sorting
        sorting_too = Replay(self.launches, given)
        already_sorted = sorting_too.without(grouped_gemm.sort_pairs)
        num_pairs, num_starts = self.sorting.order.shape[0], self.sorting.starts.shape[0]

        def multiply(x: Tensor, routing: Routing, addresses: list[int]) -> None:
            found, ids = routing.sortings.get(Sorting), routing.expert_ids
            sorting = found or Sorting(ids.new_empty(num_pairs), ids.new_empty(num_starts))
            replay = already_sorted if found else sorting_too
            replay(x, [*addresses, sorting.order.data_ptr(), sorting.starts.data_ptr()])
            routing.sortings[Sorting] = sorting

        return multiply


def configs(operands: GroupedOperands) -> list[Config]:
    problem = problem_of(operands)
    return grouped_tiles.configs_for(problem, _batch_of(operands), devices.num_multiprocessors(operands.x, problem.sm))


def plan_grouped(operands: GroupedOperands) -> GroupedPlan:
    check_stack(tensors_of(operands.weight), operands.routing)
    problem, batch, weight = problem_of(operands), _batch_of(operands), operands.weight
    if operands.config is None:
        tiles, splits = grouped_tiles.choose(problem, batch, devices.num_multiprocessors(operands.x, problem.sm))
    else:
        tiles, splits = grouped_tiles.parse_config(problem, batch, operands.config)

    x, before = plan_input(operands, problem, tiles)
    arguments = {
        **main_loop_arguments(operands, problem, tiles, x),
        "stride_expert_scales": weight.scales.stride(0),
        "stride_expert_zeros": 0 if weight.zeros is None else weight.zeros.stride(0),
    }
    after = []
    if splits == 1:
        arguments |= {"Bias": operands.bias, "PairScales": operands.pair_scales, "Out": operands.out}
    else:
        partials = operands.out.new_empty(splits, *operands.out.shape, dtype=torch.float32)
        arguments |= {"Bias": None, "PairScales": None, "Out": partials}
        after.append(plan_sum(partials, operands, operands.out))
    plan = plan_routed(arguments, operands.routing, batch, splits)
    return plan._replace(launches=[*before, *plan.launches, *after])


def plan_routed(arguments: dict[str, Any], routing: Routing, batch: PairBatch, splits: int) -> GroupedPlan:
    """Complete `grouped_gemm`'s arguments with the routing, which is sorted first if need be."""
    tiles, sorting, launches = arguments["TILES"], None, []
    if batch.needs_sort(tiles) and (sorting := routing.sortings.get(Sorting)) is None:
        sorting, launch = plan_sort(routing)
        launches.append(launch)
    arguments = arguments | {
        "ExpertIds": None if sorting else routing.expert_ids,
        "Order": sorting.order if sorting else None,
        "Starts": sorting.starts if sorting else None,
        "P": batch.num_pairs,
        "num_experts": batch.num_experts,
        "pairs_per_row": batch.num_pairs // arguments["M"],
        "stride_out": arguments["Out"].stride(-2),
        "SEARCH": 1 << (batch.num_experts - 1).bit_length() if sorting else MAX_DECODE_PAIRS,
    }
    tiles_down = batch.max_row_tiles(tiles) if sorting else batch.num_pairs
    grid = tiles_down * ceil_div(arguments["N"], tiles.block_n), splits
    return GroupedPlan([*launches, TritonLaunch(grouped_gemm.grouped_gemm, grid, arguments)], routing, sorting)


def plan_sort(routing: Routing) -> tuple[Sorting, TritonLaunch]:
    ids = routing.expert_ids
    sorting = Sorting(torch.empty_like(ids), ids.new_empty(routing.num_experts + 1))
    arguments = {
        "ExpertIds": ids,
        "Order": sorting.order,
        "Starts": sorting.starts,
        "P": len(ids),
        "BLOCK": _SORT_BLOCK,
        "num_warps": _SORT_WARPS,
    }
    return sorting, TritonLaunch(grouped_gemm.sort_pairs, (routing.num_experts,), arguments)


def check_stack(tensors: dict[str, Tensor], routing: Routing) -> None:
    """Raise unless each tensor is contiguous with one entry per expert. A GPU would silently read wrong memory."""
    for name, tensor in tensors.items():
        if len(tensor) != routing.num_experts:
            raise ValueError(
                f"the routing is for {routing.num_experts} experts, but there are {name} for {len(tensor)}"
            )
        if not tensor.is_contiguous():
            raise ValueError(f"the experts' {name} must be contiguous, but have strides {tensor.stride()}")


def _batch_of(operands: GroupedOperands) -> PairBatch:
    return PairBatch(len(operands.routing.expert_ids), operands.routing.num_experts, operands.batch_invariant)
