"""Load one projection of a layer's experts. Each loads as a linear layer does, and those of one layout are stacked."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.checkpoints.checkpoint import DAMAGED
from vllm_mixedq.engine.loading.geometry import Geometry, Span
from vllm_mixedq.engine.loading.linear import LayerLoader, LoadDevices
from vllm_mixedq.engine.loading.parts import JoinedShards, assemble, expected_cases
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.numerics import stacks
from vllm_mixedq.numerics.checks import Checks, refuse_if
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.schemes.targets import Target


class StackCase(NamedTuple):
    """What the choice of a stack's kernel depends on."""

    first_shard: ShardPlan
    case: GemmCase | None
    """One expert's, or None for a 16-bit stack."""
    first_row: int
    members: tuple[int, ...]
    is_reordered: bool = False
    """Whether it has act-order, which only its tensors show."""


class LoadedStack(NamedTuple):
    """A stack before it is packed: the outputs from `first_row` on, for the experts in `members`, by local number."""

    shards: JoinedShards
    first_row: int
    members: tuple[int, ...]

    @property
    def stack_case(self) -> StackCase:
        return StackCase(self.shards.plans[0], self.shards.case, self.first_row, self.members, self.shards.is_reordered)


class ExpertLoader:
    """Receives the tensors of one projection, and fills `stacks` once every expert of this rank is complete.

    `geometry` is one expert's. `experts` has the checkpoint's number for each expert of this rank.
    """

    def __init__(
        self,
        plan: LayerPlan,
        geometry: Geometry,
        experts: Sequence[int],
        dtype: torch.dtype,
        target: Target,
        devices: LoadDevices,
    ) -> None:
        self._plan, self._geometry, self._experts = plan, geometry, experts
        self._dtype, self._target, self._devices = dtype, target, devices
        self._shards: dict[int | None, list[ShardPlan]] = defaultdict(list)
        for shard in plan.shards:
            self._shards[shard.shard.expert].append(shard)
        self._loaders: dict[int, LayerLoader] = {}
        self._halves: dict[tuple[int, str], dict[str, Tensor]] = defaultdict(dict)
        self._complete: dict[int, list[JoinedShards]] = {}
        self._checks = Checks()
        self._other_ranks_scale: Tensor | None = None
        self.stacks: list[LoadedStack] = []

    def receive(
        self, number: int, leaf: str, tensor: Tensor, shard_id: str | None, *, is_tp_slice: bool = False
    ) -> None:
        """Take a tensor of the expert `number`.

        With no `shard_id` it has gate and up together. With `is_tp_slice` it is only this rank's part.
        """
        first = self._shards[self._experts[number]][0]
        is_one_tensor = (first.shard.stored_in and first.storage) or len(self._geometry.rows) == 1
        if shard_id in ("w1", "w3") and is_one_tensor and len(self._shards[first.shard.expert]) > 1:
            # vLLM halves a fused tensor, even where a block of scales lies across the middle.
            halves = self._halves[number, leaf]
            halves[shard_id] = tensor if tensor.is_cpu else tensor.clone()
            if len(halves) < 2:
                return
            tensor, shard_id = _rejoined(**self._halves.pop((number, leaf))), None
        loader = self._loader(number, is_tp_slice)
        loader.receive(leaf, tensor, shard_id)
        if loader.is_complete:
            self._finish(number, self._assembled(loader))

    def note_absent_expert(self, leaf: str, tensor: Tensor) -> None:
        """Take a tensor of an expert that another rank holds.

        Ranks send each other quantized inputs and swap experts, so all must use the same static input scale.
        """
        storage = self._plan.shards[0].storage
        if storage is not None and storage.input is not None and storage.role_of(leaf) == "input_scale":
            scale = tensor.float().cpu()
            scale = (1 / scale if storage.inverse_globals and not storage.input.static else scale).max()
            self._other_ranks_scale = (
                scale if self._other_ranks_scale is None else scale.maximum(self._other_ranks_scale)
            )

    def take_stack(self) -> LoadedStack:
        """Remove and return the next stack. One of all the experts takes the largest input scale of any rank."""
        stack = self.stacks.pop(0)
        scale, others = stack.shards.input_scale, self._other_ranks_scale
        if scale is None or others is None or len(stack.members) < len(self._experts):
            return stack
        return stack._replace(shards=stack.shards._replace(input_scale=scale.maximum(others.to(scale.device))))

    def fill_with_dummy_weights(self) -> None:
        made: dict[object, list[JoinedShards]] = {}
        for number, schemes in self._schemes():
            if schemes not in made:
                loader = self._loader(number)
                loader.fill_with_dummy_weights()
                made[schemes] = self._assembled(loader)
            self._finish(number, made[schemes])

    def refuse_missing_tensor(self) -> None:
        for number in range(len(self._experts)):
            if not self.stacks and number not in self._complete:
                self._loader(number).finish()

    def expected_cases(self) -> list[StackCase]:
        """Return the case of each quantized stack, from the plan alone."""
        planned: dict[object, list[tuple[ShardPlan, GemmCase, int]]] = {}
        found: dict[object, StackCase] = {}
        for number, schemes in self._schemes():
            if schemes not in planned:
                planned[schemes] = expected_cases(self._plan_of(number), self._geometry, self._dtype, self._target)
            # Experts that differ in up still share a stack for gate.
            for shard, case, first_row in planned[schemes]:
                key = first_row, case, shard.pinned_kernel, shard.hadamard_block
                stack = found.get(key) or StackCase(shard, case, first_row, ())
                found[key] = stack._replace(members=(*stack.members, number))
        return list(found.values())

    def _schemes(self) -> Iterator[tuple[int, object]]:
        for number, expert in enumerate(self._experts):
            yield number, tuple(shard.likeness for shard in self._shards[expert])

    def _plan_of(self, number: int) -> LayerPlan:
        """Return the plan of one expert, as that of a linear layer."""
        shards = self._shards[self._experts[number]]
        if len(self._geometry.rows) < len(shards) and shards[0].likeness != shards[1].likeness:
            raise UnsupportedError(
                f"{self._plan.layer.name} interleaves the rows of gate and up, so they cannot be split. "
                "Give them one scheme, or set `fused: promote`."
            )
        plans = tuple(replace(plan, shard=replace(plan.shard, expert=None)) for plan in shards)
        plans = plans[: len(self._geometry.rows)]
        return LayerPlan(replace(self._plan.layer, shards=tuple(plan.shard for plan in plans)), plans)

    def _loader(self, number: int, is_tp_slice: bool = False) -> LayerLoader:
        if number not in self._loaders:
            geometry = self._geometry
            if is_tp_slice:
                cols, *rows = (Span(len(span), 0, len(span)) for span in (geometry.cols, *geometry.rows))
                geometry = replace(geometry, rows=tuple(rows), cols=cols)
            self._loaders[number] = LayerLoader(
                self._plan_of(number), geometry, self._dtype, self._devices, stack_checks=self._checks
            )
        return self._loaders[number]

    def _assembled(self, loader: LayerLoader) -> list[JoinedShards]:
        return assemble(self._plan, loader.finish(), self._dtype, self._target)

    def _finish(self, number: int, parts: list[JoinedShards]) -> None:
        self._complete[number] = parts
        # Stacking at once lets the next layer's experts reuse the memory of these.
        if len(self._complete) == len(self._experts):
            stacked = _stacked([self._complete.pop(expert) for expert in range(len(self._experts))])
            problem = f"no expert of {self._plan.layer.name} has a positive input scale. {DAMAGED}"
            for scale in (stack.shards.input_scale for stack in stacked if stack.shards.input_scale is not None):
                refuse_if(scale.min() <= 0, problem, self._checks)
            self._checks.raise_first()
            self.stacks = stacked


def _rejoined(w1: Tensor, w3: Tensor) -> Tensor:
    """Return the fused tensor that vLLM split into `w1` and `w3`."""
    is_one_scale = w1.numel() == w3.numel() == 1 and bool(w1 == w3)
    return w1 if is_one_scale and w1.ndim < 2 else torch.cat([w1.reshape(w1.shape or 1), w3.reshape(w3.shape or 1)])


def _stacked(experts: list[list[JoinedShards]]) -> list[LoadedStack]:
    """Return one stack for each set of experts' parts that have the same rows and layout."""
    alike: dict[Any, dict[int, JoinedShards]] = defaultdict(dict)
    for number, parts in enumerate(experts):
        first = 0
        for part in parts:
            alike[first, part.rows, _layout(part)][number] = part
            first += part.rows
    return [LoadedStack(_stack(list(parts.values())), key[0], tuple(parts)) for key, parts in alike.items()]


def _layout(part: JoinedShards) -> object:
    weight = part.weight
    if isinstance(weight, Tensor) or part.case is None:
        return None
    details = weight.scales.dtype, weight.hadamard_block, weight.left_pad, weight.column_order is None
    return replace(part.case, num_global_scales=0), part.plans[0].pinned_kernel, details


def _stack(parts: list[JoinedShards]) -> JoinedShards:
    weights: list[Any] = [part.weight for part in parts]
    plans, case = tuple(plan for part in parts for plan in part.plans), parts[0].case
    if case is None:
        return JoinedShards(plans, torch.stack(weights))
    if case.num_global_scales:
        # Gate and up share one global scale in some experts, and not in others.
        case = replace(case, num_global_scales=max(len(weight.global_scales) for weight in weights))
        weights = [replace(w, global_scales=w.global_scales.expand(case.num_global_scales)) for w in weights]
    # As in vLLM, the experts share the largest of their static scales, which clips nothing.
    scales = [part.input_scale for part in parts if part.input_scale is not None]
    return JoinedShards(plans, stacks.stack(weights), torch.stack(scales).amax(0) if scales else None, case)
