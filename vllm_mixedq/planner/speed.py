"""The time that each choice takes to decode one token, and whether that was measured."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from vllm_mixedq.kernels.machine import local_device
from vllm_mixedq.kernels.race.case import Case
from vllm_mixedq.kernels.race.table import Measured, TimingTable
from vllm_mixedq.kernels.race.timing import Stopwatch, num_copies
from vllm_mixedq.numerics import sharding
from vllm_mixedq.planner.menu import Choice
from vllm_mixedq.planner.outline import Outline, UnitOutline
from vllm_mixedq.schemes.schema import WHOLE
from vllm_mixedq.schemes.targets import Target


class Time(NamedTuple):
    amount: float
    """Microseconds on this machine, or bytes read on another."""
    is_measured: bool


class Clock:
    """On this machine it reads the timing table. For any other target, time goes with the bytes that are read."""

    def __init__(self, outline: Outline, target: Target) -> None:
        self._outline = outline
        self._target = target
        self._dtype: torch.dtype = torch.float16 if 0 < target.sm < 80 else getattr(torch, outline.dtype)
        self._device = torch.device("cuda" if target.sm else "cpu")
        self._table = TimingTable(self._device) if target == local_device() else None
        self._from_table = functools.cache(self._table.best_time) if self._table else None
        self._time_16_bit = functools.cache(self._measure_16_bit)

    def times(self, choices: Mapping[str, Sequence[Choice]]) -> tuple[dict[str, list[Time]], float]:
        """Return each choice's time, and that of all the units in 16 bits. Looking up an embedding is free."""
        embedding, *units = self._outline.units
        times = {embedding.name: [Time(0.0, False)] * len(choices[embedding.name])}
        for unit in units:
            known = [self._known_time(unit, choice) for choice in choices[unit.name]]
            # A scheme that was never timed must not win by that, so it gets the worst rate that was seen.
            rates = [time.amount / choice.size for time, choice in zip(known, choices[unit.name], strict=True) if time]
            rate = max([*rates, self._unquantized(unit).amount / (2 * unit.num_weights)])
            pairs = zip(known, choices[unit.name], strict=True)
            times[unit.name] = [time or Time(rate * choice.size, False) for time, choice in pairs]
        return times, sum(self._unquantized(unit).amount for unit in units)

    def _shape(self, unit: UnitOutline) -> tuple[list[int], int]:
        """Return the rows of the shards of one multiplication, and how many such a token takes."""
        shards = unit.layer.shards[: len(unit.layer.shards) // max(1, unit.num_experts)]
        count = (self._outline.experts_per_token or unit.num_experts) if unit.num_experts else 1
        return [shard.rows or 0 for shard in shards], count

    def _unquantized(self, unit: UnitOutline) -> Time:
        rows, count = self._shape(unit)
        if self._table is None:
            return Time(2.0 * count * sum(rows) * unit.cols, False)
        return Time(count * self._time_16_bit(sum(rows), unit.cols), not unit.num_experts)

    def _known_time(self, unit: UnitOutline, choice: Choice) -> Time | None:
        plan = choice.plans[0]
        if any((other.weight, other.input) != (plan.weight, plan.input) for other in choice.plans):
            return None
        if plan.weight is None:
            return self._unquantized(unit)
        if self._from_table is None:
            return None
        rows, count = self._shape(unit)
        scheme = plan.weight
        height = sharding.height_after_join(
            [(n, sharding.height_after_cut(scheme, scheme.block[0], 0, n)) for n in rows]
        )
        block = height, unit.cols if scheme.block[1] == WHOLE else scheme.block[1]
        num_globals = scheme.global_scale * (1 if plan.is_as_stored else sum(rows) // math.gcd(*rows))
        shape = sum(rows), unit.cols, block
        case = Case(scheme, plan.input, self._target, self._dtype, *shape, plan.uses_stored_input_scale, num_globals)
        time = self._from_table(case, 1)
        if isinstance(time, Measured):
            return Time(count * time.microseconds, not unit.num_experts)
        return None if time is None else Time(count * time.roughly, False)

    @torch.no_grad()
    def _measure_16_bit(self, rows: int, cols: int) -> float:
        """The table holds only quantized layers."""
        x = torch.ones(1, cols, dtype=self._dtype, device=self._device)
        copies = [x.new_ones(rows, cols) for _ in range(num_copies(2 * rows * cols, self._device))]
        calls = [functools.partial(torch.nn.functional.linear, x, weight) for weight in copies]
        for call in calls:
            call()
        return Stopwatch(self._device).time(calls).microseconds
