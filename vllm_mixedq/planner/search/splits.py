"""Candidates that give the parts of a unit different schemes.

The knapsack keeps one choice for each unit. A unit that may be split gets more candidates: its best mix of a few
schemes at each of many prices for a byte, where that mix is clearly better than any one scheme.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vllm_mixedq.planner.model.outline import UnitOutline
from vllm_mixedq.planner.scoring.parts import num_parts, part_rows
from vllm_mixedq.planner.scoring.scores import Scores
from vllm_mixedq.planner.search.menu import SchemeCandidate
from vllm_mixedq.planner.search.speed import Candidates, LatencyModel
from vllm_mixedq.recipes.plans import ShardPlan
from vllm_mixedq.schemes.elements import E4M3
from vllm_mixedq.schemes.kernel_support import CUDA, NATIVE_CPU, Machine, why_not
from vllm_mixedq.schemes.schema import WHOLE, size_in_bytes
from vllm_mixedq.schemes.targets import CPU

MAX_SCHEMES = 4
"""In one unit. Each is a stack of experts to check at startup, and a launch wherever the stacks cannot share one."""
MIN_GAIN = 0.05
"""The share of a unit's damage that a split must save, since it gives up stock vLLM's kernel."""
_MIN_GAIN_OF_A_SCHEME = 0.01
# A bit quarters the damage, so neighbouring prices are a sixth of a bit apart.
_PRICES_PER_DOUBLING = 3
_MAX_PRICES = 128


@dataclass(frozen=True)
class SplitCandidate(SchemeCandidate):
    """A way to run a unit in several schemes. `parts` has, for each part, the candidate whose scheme it takes."""

    parts: Sequence[SchemeCandidate]
    damage: float


class _SplitPlans(Sequence[ShardPlan]):
    """The plans of a split unit's shards. They are looked up on demand, since few candidates are ever picked."""

    def __init__(self, parts: Sequence[SchemeCandidate]) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return len(self._parts[0].plans)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __iter__(self) -> Iterator[ShardPlan]:
        each = len(self) // len(self._parts)
        return (self._parts[number // each].plans[number] for number in range(len(self)))


class Splitter:
    """Adds split candidates to the units whose parts have scores."""

    def __init__(self, scores: Scores, machine: Machine, latency: LatencyModel, *, tp: int, splits_experts: bool):
        self._scores, self._machine, self._latency = scores, machine, latency
        self._tp, self._splits_experts = tp, splits_experts
        self._kernel = NATIVE_CPU if machine.device == CPU else CUDA
        self._as_parts: dict[int, SchemeCandidate | None] = {}
        self.lacks_scores = False
        """Whether some unit stayed whole because its saved scores are only for all of it."""

    def with_splits(self, candidates: Candidates) -> Candidates:
        """Return the candidates, with each unit's splits after its own."""
        units = (unit for unit in self._scores.outline.units if self._splits_experts or not unit.num_experts)
        splits = {unit.name: self._splits(unit, candidates[unit.name]) for unit in units if num_parts(unit) > 1}
        return {unit: [*own, *splits.get(unit, ())] for unit, own in candidates.items()}

    def _splits(self, unit: UnitOutline, candidates: Sequence[SchemeCandidate]) -> list[SplitCandidate]:
        pool = self._pool(unit, candidates) if len(candidates) > 1 else []
        if len(pool) < 2:
            return []
        by_part = [self._scores.of_parts(unit.name, c.changes, num_parts(unit)) for c in pool]
        if any(scores is None for scores in by_part):
            self.lacks_scores = True
            return []
        damage = np.array(by_part)
        # No gradient reaches such a part, so its zeros say nothing.
        if not damage.any(0).all():
            return []
        heights, places = np.unique(part_rows(unit), return_inverse=True)
        each = len(unit.layer.shards) // len(places)
        sizes = np.array(
            [[each * size_in_bytes(c.plans[0].weight, int(rows) // each, unit.cols) for rows in heights] for c in pool]
        )[:, places]
        wholes = np.array([(c.size, self._scores.of(unit.name, c.changes)) for c in candidates])
        splits, numbers = [], np.arange(len(places))
        for mix in best_mixes(damage, sizes, wholes):
            parts = [pool[place] for place in mix.tolist()]
            size, total = int(sizes[mix, numbers].sum()), float(damage[mix, numbers].sum())
            splits.append(SplitCandidate(None, _SplitPlans(parts), size, {}, parts, total))
        return splits

    def _pool(self, unit: UnitOutline, candidates: Sequence[SchemeCandidate]) -> list[SchemeCandidate]:
        """Return the most candidates that can share a launch, for which they need the same rotation."""
        by_rotation = defaultdict(list)
        for candidate in candidates:
            # Units of one shape share their candidates.
            if id(candidate) not in self._as_parts:
                self._as_parts[id(candidate)] = self._as_part(unit, candidate)
            if part := self._as_parts[id(candidate)]:
                by_rotation[part.plans[0].hadamard_block].append(part)
        return max(by_rotation.values(), key=len, default=[])

    def _as_part(self, unit: UnitOutline, candidate: SchemeCandidate) -> SchemeCandidate | None:
        """Return the candidate as it would run in a split layer, or None if it would need a launch of its own."""
        plan = candidate.plans[0]
        if plan.gemm is None or plan.input or plan.gemm.weight.element == E4M3:
            return None
        if plan.pinned_kernel not in (None, self._kernel) or why_not(self._kernel, plan.gemm, self._machine):
            return None
        if any(other.likeness != plan.likeness for other in candidate.plans):
            return None
        if plan.is_as_stored and plan.storage and any(slot.role == "column_groups" for slot in plan.storage.specs):
            return None
        if not unit.num_experts:
            return candidate
        # A rank whose columns start inside a group pads its input, by another amount for each scheme.
        group = plan.gemm.weight.block[1]
        if self._tp > 1 and unit.name.endswith(".down_proj") and group != WHOLE and unit.cols // self._tp % group:
            return None
        if self._latency.is_slow_only_on(self._kernel, unit, candidate):
            return None
        return replace(candidate, plans=[replace(one, kernel=self._kernel) for one in candidate.plans])


def best_mixes(damage: np.ndarray, sizes: np.ndarray, wholes: np.ndarray) -> list[np.ndarray]:
    """Return the mixes that are worth a split, each as the scheme of every part.

    `damage` and `sizes` are `[schemes, parts]`. `wholes` has the size and the damage of each unsplit candidate.
    """
    per_byte = (damage / sizes)[damage > 0]
    # Near 2 bits, a step down the menu costs several times the damage that a part has for each of its bytes.
    low, high = per_byte.min(), 16 * per_byte.max()
    prices = np.geomspace(low, high, min(_MAX_PRICES, math.ceil(_PRICES_PER_DOUBLING * math.log2(high / low))))
    each_price = np.arange(len(prices))
    priced = damage + prices[:, None, None] * sizes
    priced_wholes = wholes[:, 1] + prices[:, None] * wholes[:, 0]
    whole_damage = wholes[priced_wholes.argmin(1), 1]

    # Schemes are added one at a time, each time the one that saves the most, and every part takes its best so far.
    first = priced.sum(2).argmin(1)
    mixes, best = first[:, None].repeat(damage.shape[1], 1), priced[each_price, first]
    for _ in range(MAX_SCHEMES - 1):
        gains = best.sum(1, keepdims=True) - np.minimum(priced, best[:, None]).sum(2)
        added = gains.argmax(1)
        is_worth_it = gains[each_price, added] > _MIN_GAIN_OF_A_SCHEME * whole_damage
        moves = (priced[each_price, added] < best) & is_worth_it[:, None]
        mixes, best = np.where(moves, added[:, None], mixes), np.where(moves, priced[each_price, added], best)

    is_kept = (priced_wholes.min(1) - best.sum(1) > MIN_GAIN * whole_damage) & (mixes != mixes[:, :1]).any(1)
    return list({mix.tobytes(): mix for mix in mixes[is_kept]}.values())
