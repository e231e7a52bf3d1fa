"""The plan that gives one scheme to every layer, which a mix has to beat."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_mixedq.planner.model.outline import UnitOutline
from vllm_mixedq.planner.search.budgets import Budget
from vllm_mixedq.planner.search.deployment import CacheTypes, DeploymentSolver
from vllm_mixedq.planner.search.menu import STORED, SchemeCandidate
from vllm_mixedq.planner.search.problem import AllocationProblem, Picks
from vllm_mixedq.planner.search.splits import SplitCandidate


class Uniform(NamedTuple):
    name: str
    picks: Picks
    types: CacheTypes


def best_uniform(
    problem: AllocationProblem, budget: Budget, planned: Picks, solver: DeploymentSolver | None
) -> Uniform | None:
    """Return the scheme with the least predicted KL within the budget, or for a limit on KL within the plan's size."""
    if budget.kind == "max-kl":
        budget = Budget("size", problem.spent(Budget("size", 0), planned))
    budgets = [(types, solver.weight_budget(types)) for types in solver.uniform_choices()] if solver else [({}, budget)]
    found = []
    for name, picks in _uniform_picks(problem):
        spent = problem.spent(budget, picks)
        for types, own in budgets:
            if spent >= own.amount if own.kind == "speedup" else spent <= own.amount:
                cache = "+".join(dict.fromkeys(types.values()))
                found.append(Uniform(f"{name} with a KV cache in {cache}" if cache else name, picks, types))

    def damage(one: Uniform) -> float:
        return problem.sensitivity(one.picks) + (solver.cache_damage(problem, one.types) if solver else 0)

    return min(found, key=damage, default=None)


def _uniform_picks(problem: AllocationProblem) -> Iterator[tuple[str, Picks]]:
    """Yield each scheme's picks. If the embedding and the head are planned, it comes with them as stored and not."""
    offered = {
        unit: [c for c in problem.candidates[unit.name] if not isinstance(c, SplitCandidate)]
        for unit in problem.outline.units
    }
    free = {unit: own for unit, own in offered.items() if len(own) > 1 and not unit.is_vocabulary}
    tables = {unit: own for unit, own in offered.items() if len(own) > 1 and unit.is_vocabulary}
    schemes = {c.rule: _bits(unit, c) for unit, own in free.items() for c in own if c.rule}
    for name, bits in schemes.items():
        picks = dict.fromkeys(problem.candidates, 0)
        picks |= {unit.name: _place(problem, unit, _nearest(unit, own, name, bits)) for unit, own in free.items()}
        yield name, picks
        if tables and all(any(c.rule == name for c in own) for own in tables.values()):
            own = {unit.name: _place(problem, unit, _nearest(unit, own, name, bits)) for unit, own in tables.items()}
            yield f"{name} (the embedding and the head too)", picks | own


def _nearest(unit: UnitOutline, offered: Sequence[SchemeCandidate], name: str, bits: float) -> SchemeCandidate:
    """Return the unit's candidate of this name. If it has none, return the next larger one, or else its largest."""
    if found := next((candidate for candidate in offered if candidate.rule == name), None):
        return found
    by_size = sorted(offered, key=lambda candidate: candidate.size)
    return next((c for c in by_size if name != STORED and _bits(unit, c) >= bits), by_size[-1])


def _bits(unit: UnitOutline, candidate: SchemeCandidate) -> float:
    return 8 * candidate.size / unit.num_weights


def _place(problem: AllocationProblem, unit: UnitOutline, candidate: SchemeCandidate) -> int:
    return next(place for place, other in enumerate(problem.candidates[unit.name]) if other is candidate)
