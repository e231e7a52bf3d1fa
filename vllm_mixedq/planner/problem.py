"""A model's choices, their damage and their costs, as a knapsack for any budget."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm_mixedq.planner.budgets import Budget
from vllm_mixedq.planner.menu import Choice
from vllm_mixedq.planner.outline import Outline, Resolved
from vllm_mixedq.planner.scores import Requests, Scores
from vllm_mixedq.planner.solver import Option, solve

if TYPE_CHECKING:
    from vllm_mixedq.planner.speed import Time

Picks = Mapping[str, int]
"""Each unit's choice, by its place in the unit's list."""


@dataclass
class Problem:
    choices: Mapping[str, Sequence[Choice]]
    scores: Scores
    ties: Sequence[Sequence[str]] = ()
    """Units that list the same schemes in the same order, and must all pick the same."""
    times: Mapping[str, Sequence["Time"]] = field(default_factory=dict)
    unquantized_time: float = 0.0

    @property
    def outline(self) -> Outline:
        return self.scores.outline

    def requests(self) -> Requests:
        return {
            unit: list(dict.fromkeys(change for choice in choices for change in choice.changes))
            for unit, choices in self.choices.items()
        }

    def require_possible(self, budget: Budget) -> None:
        """A limit on KL can be checked only once there are scores."""
        by_unit, limit = self._costs(budget)
        costs = self._summed(by_unit)
        if sum(map(min, costs)) > limit:
            raise budget.impossible(self.spent(budget, self._picks([values.index(min(values)) for values in costs])))

    def solve(self, budget: Budget) -> Picks:
        self.require_possible(budget)
        costs, limit = self._costs(budget)
        losses = self._sizes() if budget.kind == "max-kl" else self._damages()
        pairs = zip(self._summed(costs), self._summed(losses), strict=True)
        picks = solve([list(map(Option, *pair)) for pair in pairs], limit)
        assert picks is not None
        return self._picks(picks)

    @functools.cached_property
    def _groups(self) -> list[Sequence[str]]:
        tied = {unit for units in self.ties for unit in units}
        return [*self.ties, *([unit] for unit in self.choices if unit not in tied)]

    def _summed(self, values: Mapping[str, Sequence[float]]) -> list[list[float]]:
        return [list(map(sum, zip(*(values[unit] for unit in units), strict=True))) for units in self._groups]

    def _picks(self, by_group: Sequence[int]) -> Picks:
        return {unit: pick for units, pick in zip(self._groups, by_group, strict=True) for unit in units}

    def resolved(self, picks: Picks) -> Resolved:
        return {unit: self.choices[unit][pick].plans for unit, pick in picks.items()}

    def damage(self, picks: Picks) -> float:
        return sum(self.scores.of(unit, self.choices[unit][pick].changes) for unit, pick in picks.items())

    def spent(self, budget: Budget, picks: Picks) -> float:
        if budget.kind == "bits":
            return self.outline.bits(self.resolved(picks))
        if budget.kind == "size":
            return self.outline.total_bytes(self.resolved(picks))
        if budget.kind == "max-kl":
            return self.damage(picks)
        return self.unquantized_time / sum(self.times[unit][pick].amount for unit, pick in picks.items())

    def measured_share(self, picks: Picks) -> float:
        times = [self.times[unit][pick] for unit, pick in picks.items()]
        return sum(time.amount for time in times if time.is_measured) / sum(time.amount for time in times)

    def _sizes(self) -> dict[str, list[float]]:
        return {unit: [choice.size for choice in choices] for unit, choices in self.choices.items()}

    def _damages(self) -> dict[str, list[float]]:
        return {unit: [self.scores.of(unit, c.changes) for c in choices] for unit, choices in self.choices.items()}

    def _costs(self, budget: Budget) -> tuple[dict[str, list[float]], float]:
        if budget.kind == "max-kl":
            return self._damages(), budget.amount
        if budget.kind == "speedup":
            times = {unit: [time.amount for time in times] for unit, times in self.times.items()}
            return times, self.unquantized_time / budget.amount
        sizes = self._sizes()
        if budget.kind == "size":
            first = dict.fromkeys(self.choices, 0)
            return sizes, budget.amount - self.spent(budget, first) + sum(values[0] for values in sizes.values())
        uncounted = sum(sizes[unit.name][0] for unit in self.outline.units if unit.is_protected)
        return sizes, uncounted + budget.amount * sum(unit.num_weights for unit in self.outline.counted) / 8
