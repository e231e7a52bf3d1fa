"""Collect one projection of a layer's experts. Each expert loads as a linear layer does, and like ones are stacked."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.engine.geometry import Geometry, Span
from vllm_mixedq.engine.loading import LayerLoader, Places
from vllm_mixedq.engine.parts import Assembled, assemble, expected_cases
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.kernels.race.case import Case
from vllm_mixedq.numerics import stacks
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.schemes.targets import Target


class Stack(NamedTuple):
    """`part` holds the outputs from `first` on, for the experts in `members`, by their numbers on this rank."""

    part: Assembled
    first: int
    members: tuple[int, ...]


class ExpertLoader:
    """`geometry` is one expert's. `experts` has the checkpoint's number for each expert of this rank."""

    def __init__(
        self,
        plan: LayerPlan,
        geometry: Geometry,
        experts: Sequence[int],
        dtype: torch.dtype,
        target: Target,
        places: Places,
    ) -> None:
        self._plan, self._geometry, self._experts = plan, geometry, experts
        self._dtype, self._target, self._places = dtype, target, places
        self._shards: dict[int | None, list[ShardPlan]] = defaultdict(list)
        for shard in plan.shards:
            self._shards[shard.shard.expert].append(shard)
        self._loaders: dict[int, LayerLoader] = {}
        self._halves: dict[tuple[int, str], dict[str, Tensor]] = defaultdict(dict)
        self._whole: dict[int, list[Assembled]] = {}
        self.stacks: list[Stack] = []

    def receive(self, number: int, leaf: str, tensor: Tensor, shard_id: str | None, is_cut: bool = False) -> None:
        """With no `shard_id` the tensor has gate and up together. With `is_cut` it is only this rank's part."""
        first = self._shards[self._experts[number]][0]
        is_one_tensor = (first.shard.stored_in and first.storage) or len(self._geometry.rows) == 1
        if shard_id in ("w1", "w3") and is_one_tensor and len(self._shards[first.shard.expert]) > 1:
            # vLLM halves a fused tensor, even where a block of scales lies across the middle.
            halves = self._halves[number, leaf]
            halves[shard_id] = tensor if tensor.is_cpu else tensor.clone()
            if len(halves) < 2:
                return
            tensor, shard_id = _rejoined(**self._halves.pop((number, leaf))), None
        loader = self._loader(number, is_cut)
        loader.receive(leaf, tensor, shard_id)
        if loader.is_complete:
            self._finish(number, self._assembled(loader))

    def fill_with_dummy_weights(self) -> None:
        made: dict[object, list[Assembled]] = {}
        for number, schemes in self._schemes():
            if schemes not in made:
                loader = self._loader(number)
                loader.fill_with_dummy_weights()
                made[schemes] = self._assembled(loader)
            self._finish(number, made[schemes])

    def refuse_missing_tensor(self) -> None:
        for number in range(len(self._experts)):
            if not self.stacks and number not in self._whole:
                self._loader(number).finish()

    def expected_cases(self) -> list[tuple[ShardPlan, Case, int]]:
        """Return each stack's first shard, one expert's case, and the number of experts."""
        members: dict[object, list[int]] = defaultdict(list)
        for number, schemes in self._schemes():
            members[schemes].append(number)
        return [
            (shard, case, len(numbers))
            for numbers in members.values()
            for shard, case in expected_cases(self._plan_of(numbers[0]), self._geometry, self._dtype, self._target)
        ]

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

    def _loader(self, number: int, is_cut: bool = False) -> LayerLoader:
        if number not in self._loaders:
            geometry = self._geometry
            if is_cut:
                cols, *rows = (Span(len(span), 0, len(span)) for span in (geometry.cols, *geometry.rows))
                geometry = replace(geometry, rows=tuple(rows), cols=cols)
            self._loaders[number] = LayerLoader(self._plan_of(number), geometry, self._dtype, self._places)
        return self._loaders[number]

    def _assembled(self, loader: LayerLoader) -> list[Assembled]:
        return assemble(self._plan, loader.finish(), self._dtype, self._target)

    def _finish(self, number: int, parts: list[Assembled]) -> None:
        self._whole[number] = parts
        # Stacking at once lets the next layer's experts reuse the memory of these.
        if len(self._whole) == len(self._experts):
            self.stacks = _stacked([self._whole.pop(expert) for expert in range(len(self._experts))])


def _rejoined(w1: Tensor, w3: Tensor) -> Tensor:
    is_one_scale = w1.numel() == w3.numel() == 1 and bool(w1 == w3)
    return w1 if is_one_scale and w1.ndim < 2 else torch.cat([w1.reshape(w1.shape or 1), w3.reshape(w3.shape or 1)])


def _stacked(experts: list[list[Assembled]]) -> list[Stack]:
    alike: dict[Any, dict[int, Assembled]] = defaultdict(dict)
    for number, parts in enumerate(experts):
        first = 0
        for part in parts:
            alike[first, part.rows, _layout(part)][number] = part
            first += part.rows
    return [Stack(_stack(list(parts.values())), key[0], tuple(parts)) for key, parts in alike.items()]


def _layout(part: Assembled) -> object:
    weight = part.weight
    if isinstance(weight, Tensor) or part.case is None:
        return None
    details = weight.scales.dtype, weight.hadamard_block, weight.left_pad, weight.column_order is None
    return replace(part.case, num_global_scales=0), part.plans[0].pinned_kernel, details


def _stack(parts: list[Assembled]) -> Assembled:
    weights: list[Any] = [part.weight for part in parts]
    plans, case = tuple(plan for part in parts for plan in part.plans), parts[0].case
    if case is None:
        return Assembled(plans, torch.stack(weights))
    if case.num_global_scales:
        # Gate and up share one global scale in some experts, and not in others.
        case = replace(case, num_global_scales=max(len(weight.global_scales) for weight in weights))
        weights = [replace(w, global_scales=w.global_scales.expand(case.num_global_scales)) for w in weights]
    # As in vLLM, the experts share the largest of their static scales, which clips nothing.
    scales = [part.input_scale for part in parts if part.input_scale is not None]
    return Assembled(plans, stacks.stack(weights), torch.stack(scales).amax(0) if scales else None, case)
