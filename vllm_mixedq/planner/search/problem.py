"""A model's candidate schemes, their sensitivities and their costs, as a knapsack for any budget."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vllm_mixedq.planner.model.outline import Outline, UnitPlans
from vllm_mixedq.planner.scoring.scores import Change, ScoreRequests, Scores
from vllm_mixedq.planner.search.budgets import Budget
from vllm_mixedq.planner.search.menu import SchemeCandidate
from vllm_mixedq.planner.search.solver import KnapsackItem, solve
from vllm_mixedq.planner.search.splits import SplitCandidate
from vllm_mixedq.recipes.costs import Time

Picks = Mapping[str, int]
"""Each unit's candidate, by its place in the unit's list."""


@dataclass
class AllocationProblem:
    """The allocation of one candidate scheme to each unit."""

    candidates: Mapping[str, Sequence[SchemeCandidate]]
    scores: Scores
    ties: Sequence[Sequence[str]] = ()
    """Units that list the same schemes in the same order, and must all pick the same."""
    times: Mapping[str, Sequence[Time]] = field(default_factory=dict)
    unquantized_time: float = 0.0
    shares: Mapping[str, float] = field(default_factory=dict)
    """For a deployment: the part of each unit that one rank holds, where that is not all of it."""

    @property
    def outline(self) -> Outline:
        return self.scores.outline

    def requests(self) -> ScoreRequests:
        """Return every change that some candidate makes, by unit."""
        asked: dict[str, dict[Change, None]] = defaultdict(dict)
        for unit, candidates in self.candidates.items():
            asked[self._twins.get(unit, unit)] |= {change: None for c in candidates for change in c.changes}
        return {unit: list(changes) for unit, changes in asked.items()}

    @functools.cached_property
    def _twins(self) -> dict[str, str]:
        """No text runs through an MTP layer, so each of its units takes the scores of its twin."""
        return self.outline.twins()

    def is_scored(self, unit: str, candidate: SchemeCandidate) -> bool:
        return not self.scores.missing({self._twins.get(unit, unit): list(candidate.changes)})

    def _damage(self, unit: str, candidate: SchemeCandidate) -> float:
        if isinstance(candidate, SplitCandidate):
            return candidate.damage
        return self.scores.of(self._twins.get(unit, unit), candidate.changes)

    def is_possible(self, budget: Budget) -> bool:
        """Say whether some plan meets the budget. A limit on KL can be checked only once there are scores."""
        by_unit, limit = self._costs(budget)
        return sum(map(min, self._summed(by_unit))) <= limit

    def require_possible(self, budget: Budget) -> None:
        """Raise if no plan meets the budget."""
        if not self.is_possible(budget):
            costs = self._summed(self._costs(budget)[0])
            raise budget.impossible(self.spent(budget, self._picks([values.index(min(values)) for values in costs])))

    def spare_unreached(self, budget: Budget) -> list[str]:
        """Leave only its largest candidate to each unit that scores zero for all, and return those units.

        No gradient reaches them, as in an indexer that only picks tokens, so zero says nothing of their damage.
        """
        damage, offered = self._sensitivities(), self.candidates
        unreached = [
            units[0]
            for units in self._groups
            if len(units) == 1 and len(offered[units[0]]) > 1 and not any(damage[units[0]])
        ]
        times = self.times
        # Each round allows smaller candidates, until the budget can be met.
        for rank in range(max((len(offered[unit]) for unit in unreached), default=0)):
            by_size = {
                u: sorted(range(len(offered[u])), key=[-c.size for c in offered[u]].__getitem__) for u in unreached
            }
            picks = {unit: order[min(rank, len(order) - 1)] for unit, order in by_size.items()}
            self.candidates = {**offered, **{unit: [offered[unit][pick]] for unit, pick in picks.items()}}
            self.times = {**times, **{unit: [times[unit][pick]] for unit, pick in picks.items() if times}}
            if self.is_possible(budget):
                return unreached
        self.candidates, self.times = offered, times
        return unreached

    def solve(self, budget: Budget) -> Picks:
        """Return the picks with the least sensitivity within the budget, or the smallest within a limit on KL."""
        self.require_possible(budget)
        return self._solve(budget, self._sizes() if budget.kind == "max-kl" else self._sensitivities())

    def solve_unscored(self, budget: Budget) -> Picks:
        """Return likely picks with no scores, as if every weight mattered alike and each bit quartered its noise."""
        losses = {
            unit.name: [
                unit.num_weights * 4 ** (-8 * unit.bytes_of(c.plans) / unit.num_weights)
                for c in self.candidates[unit.name]
            ]
            for unit in self.outline.units
        }
        return self._solve(budget, losses)

    def smallest(self) -> Picks:
        return self._picks([sizes.index(min(sizes)) for sizes in self._summed(self._sizes())])

    def _solve(self, budget: Budget, losses: Mapping[str, Sequence[float]]) -> Picks:
        costs, limit = self._costs(budget)
        pairs = zip(self._summed(costs), self._summed(losses), strict=True)
        picks = solve([list(map(KnapsackItem, *pair)) for pair in pairs], limit)
        assert picks is not None
        return self._picks(picks)

    @functools.cached_property
    def _groups(self) -> list[Sequence[str]]:
        tied = {unit for units in self.ties for unit in units}
        return [*self.ties, *([unit] for unit in self.candidates if unit not in tied)]

    def _summed(self, values: Mapping[str, Sequence[float]]) -> list[list[float]]:
        return [list(map(sum, zip(*(values[unit] for unit in units), strict=True))) for units in self._groups]

    def _picks(self, by_group: Sequence[int]) -> Picks:
        return {unit: pick for units, pick in zip(self._groups, by_group, strict=True) for unit in units}

    def resolved(self, picks: Picks) -> UnitPlans:
        return {unit: self.candidates[unit][pick].plans for unit, pick in picks.items()}

    def sensitivity(self, picks: Picks) -> float:
        """Return the damage to the model's predictions, which MTP layers have no part in."""
        return sum(self._damage(u, self.candidates[u][pick]) for u, pick in picks.items() if u not in self._twins)

    def spent(self, budget: Budget, picks: Picks) -> float:
        """Return what the picks come to, in the budget's own unit."""
        if budget.kind == "bits":
            return self.outline.bits(self.resolved(picks))
        if budget.kind == "size":
            return self.outline.total_bytes(self.resolved(picks))
        if budget.kind == "max-kl":
            return self.sensitivity(picks)
        if budget.kind == "rank":
            return sum(sizes[picks[unit]] for unit, sizes in self._sizes().items())
        return self.unquantized_time / sum(self.times[unit][pick].microseconds for unit, pick in picks.items())

    def measured_share(self, picks: Picks) -> float:
        """Return the share of the predicted time that was measured."""
        times = [self.times[unit][pick] for unit, pick in picks.items()]
        return sum(time.microseconds for time in times if time.is_measured) / sum(time.microseconds for time in times)

    def _sizes(self) -> dict[str, list[float]]:
        return {
            unit: [c.size * self.shares.get(unit, 1) for c in candidates]
            for unit, candidates in self.candidates.items()
        }

    def _sensitivities(self) -> dict[str, list[float]]:
        return {unit: [self._damage(unit, c) for c in candidates] for unit, candidates in self.candidates.items()}

    def _costs(self, budget: Budget) -> tuple[dict[str, list[float]], float]:
        """Return each candidate's cost by unit, and the limit on their sum."""
        if budget.kind == "max-kl":
            return self._sensitivities(), budget.amount
        if budget.kind == "speedup":
            times = {unit: [time.microseconds for time in times] for unit, times in self.times.items()}
            return times, self.unquantized_time / budget.amount
        sizes = self._sizes()
        if budget.kind == "rank":
            return sizes, budget.amount
        if budget.kind == "size":
            first = dict.fromkeys(self.candidates, 0)
            return sizes, budget.amount - self.spent(budget, first) + sum(values[0] for values in sizes.values())
        uncounted = sum(sizes[unit.name][0] for unit in self.outline.units if unit.is_protected or unit.is_draft)
        return sizes, uncounted + budget.amount * sum(unit.num_weights for unit in self.outline.counted) / 8
