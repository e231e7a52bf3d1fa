"""The time that each candidate takes, and the candidates that a wider scheme is expected to outrun."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_mixedq.kernels.machine import detect_target
from vllm_mixedq.planner.model.outline import Outline, UnitOutline
from vllm_mixedq.planner.search.menu import SchemeCandidate
from vllm_mixedq.recipes.costs import CostModel, Time, Workload
from vllm_mixedq.recipes.plans import LayerPlan
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.recipes.slowdowns import Slowdown, SlowdownFinder
from vllm_mixedq.utils.cache import cache_folder

if TYPE_CHECKING:
    from vllm_mixedq.planner.search.local_times import LocalTimes

Candidates = Mapping[str, Sequence[SchemeCandidate]]


class LatencyModel:
    """The cost model, applied to a model's units.

    Reading the timing table imports torch, so that is done only for a speed budget, or to check an estimate by which
    a candidate is slow.
    """

    def __init__(self, outline: Outline, resolver: Resolver, candidates: Candidates, *, is_speed_budget: bool) -> None:
        self._outline = outline
        self._tensors = resolver.checkpoint.tensors
        self._workloads: dict[tuple[int, bool], list[Workload]] = {}
        self._candidates = candidates
        machine, autotune = resolver.machine, resolver.recipe.autotune
        self.costs = CostModel(machine, autotune)
        self._finder = SlowdownFinder(self.costs)
        self._local: LocalTimes | None = None
        is_table_wanted = is_speed_budget or (cache_folder("timings").is_dir() and any(self._slow().values()))
        if is_table_wanted and machine.target == detect_target():
            from vllm_mixedq.planner.search import local_times

            self._local = local_times.LocalTimes(machine.target, outline.dtype)
            self.costs = CostModel(machine, autotune, measurements=self._local.measured)
            self._finder = SlowdownFinder(self.costs)
        self.is_from_this_machine = is_speed_budget and self._local is not None
        """Whether `decode_times` follows this machine, and not the typical device of the estimates."""

    def without_slow(self, ties: Sequence[Sequence[str]]) -> tuple[Candidates, dict[str, list[str]]]:
        """Return the candidates that no wider scheme outruns, and the schemes that some unit lost, by the evidence.

        Tied units lose the same ones. A unit that has no other candidate, such as a locked one, loses none.
        """
        slow = self._slow()
        for units in ties:
            in_any = {place: slowdown for unit in units for place, slowdown in slow[unit].items()}
            slow |= dict.fromkeys(units, in_any)
        kept, left_out = {}, defaultdict(set)
        for unit, candidates in self._candidates.items():
            places = slow[unit] if len(slow[unit]) < len(candidates) else {}
            kept[unit] = [candidate for place, candidate in enumerate(candidates) if place not in places]
            for place, slowdown in places.items():
                basis = "as measured" if slowdown.is_measured else f"by the estimate for {self.costs.rates.name}"
                left_out[basis].add(candidates[place].label)
        return kept, {basis: sorted(names) for basis, names in left_out.items()}

    def decode_times(self, candidates: Candidates) -> tuple[dict[str, list[Time]], float]:
        """Return each candidate's time for one token, and that of all the units in 16 bits."""
        times, unquantized = {}, 0.0
        for unit in self._outline.units:
            listed = [self._workloads_of(unit, candidate) for candidate in candidates[unit.name]]
            if not listed[0]:
                times[unit.name] = [Time(0.0, False)] * len(listed)  # an embedding is looked up, and MTP does not run
                continue
            whole = Workload.of(unit.layer, candidates[unit.name][0].plans, top_k=self._outline.experts_per_token)
            assert whole is not None
            by_workload = self._decode_times([whole.unquantized(), *(one for parts in listed for one in parts)])
            unquantized += by_workload[whole.unquantized()].microseconds
            times[unit.name] = [_total([by_workload[one] for one in parts]) for parts in listed]
        return times, unquantized

    def estimated_speedups(self, chosen: Mapping[UnitOutline, SchemeCandidate]) -> tuple[float, float]:
        return self.costs.estimated_speedups(workload for _, workload in self._named_workloads(chosen))

    def warnings(self, chosen: Mapping[UnitOutline, SchemeCandidate]) -> list[str]:
        return self._finder.warnings(self._named_workloads(chosen))

    def is_slow_only_on(self, kernel: str, unit: UnitOutline, candidate: SchemeCandidate) -> bool:
        """Say whether a wider scheme outruns the candidate on this kernel of ours, and not on its usual one."""
        return any(
            self._finder.slowdown(replace(workload, kernel=kernel)) and not self._finder.slowdown(workload)
            for workload in self._workloads_of(unit, candidate)
        )

    def _decode_times(self, workloads: Sequence[Workload]) -> dict[Workload, Time]:
        """Return the times of one unit's workloads. Those that this machine has not timed are estimated."""
        estimates = {workload: self.costs.estimate(workload, 1) for workload in workloads}
        known = {workload: time for workload in estimates if (time := self._known_time(workload))}
        # A scheme that was never timed must not win by that, so it misses its estimate as badly as any here did.
        factor = max((time.microseconds / estimates[workload] for workload, time in known.items()), default=1.0)
        return {workload: known.get(workload) or Time(factor * time, False) for workload, time in estimates.items()}

    def _known_time(self, workload: Workload) -> Time | None:
        if self._local is None:
            return None
        if workload.gemm is None:
            return self._local.unquantized(workload.shape)
        if (measured := self.costs.measured(workload, 1)) is not None:
            return Time(measured, True)
        scaled = None if workload.is_pinned else self._local.scaled(workload, 1)
        return None if scaled is None else Time(scaled, False)

    def _slow(self) -> dict[str, dict[int, Slowdown]]:
        """Return each unit's slow candidates, by place. One whose kernel the user pinned is theirs to judge."""
        return {
            unit.name: {
                place: slowdown
                for place, candidate in enumerate(self._candidates[unit.name])
                for workload in self._workloads_of(unit, candidate)
                if not workload.is_pinned and (slowdown := self._finder.slowdown(workload))
            }
            for unit in self._outline.units
        }

    def _named_workloads(self, chosen: Mapping[UnitOutline, SchemeCandidate]) -> Iterator[tuple[str, Workload]]:
        for unit, candidate in chosen.items():
            yield from ((unit.name, workload) for workload in self._workloads_of(unit, candidate))

    def _workloads_of(self, unit: UnitOutline, candidate: SchemeCandidate) -> list[Workload]:
        """Return a workload for each part of the unit. Units of one shape share their candidates, and so these."""
        if unit.is_draft:
            return []
        key = id(candidate), unit.name in self._biased
        if key not in self._workloads:
            parts = LayerPlan(unit.layer, tuple(candidate.plans)).parts()
            top_k = self._outline.experts_per_token
            found = (Workload.of(unit.layer, part, top_k=top_k, has_bias=key[1]) for part in parts)
            self._workloads[key] = list(filter(None, found))
        return self._workloads[key]

    @functools.cached_property
    def _biased(self) -> set[str]:
        """The units whose GEMM adds a bias, which the timing table keys on."""
        return {
            unit.name
            for unit in self._outline.units
            for shard in unit.layer.shards[:1]
            if "bias" in self._tensors.modules.get(unit.layer.names_on_disk(shard)[0], ())
        }


def _total(times: Sequence[Time]) -> Time:
    return Time(sum(time.microseconds for time in times), all(time.is_measured for time in times))
