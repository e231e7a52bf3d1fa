"""From a menu and a budget to the problem that is solved, and for `--portable` the one that it is compared with."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from vllm_mixedq.planner.scoring.scores import KL, ScoreRequests, Scores, WeightChange
from vllm_mixedq.planner.search.budgets import Budget
from vllm_mixedq.planner.search.deployment import DeploymentSolver
from vllm_mixedq.planner.search.menu import CandidateFinder, SchemeCandidate
from vllm_mixedq.planner.search.problem import AllocationProblem, Picks
from vllm_mixedq.planner.search.speed import Candidates, LatencyModel
from vllm_mixedq.planner.search.splits import SplitCandidate, Splitter
from vllm_mixedq.schemes.fallback import FallbackKind
from vllm_mixedq.schemes.schema import WeightScheme


class Search:
    """One finder's candidates as a problem for a budget. `may_split` is false if the starting recipe forbids it."""

    def __init__(
        self,
        finder: CandidateFinder,
        offered: Candidates,
        scores: Scores,
        budget: Budget,
        solver: DeploymentSolver | None,
        *,
        may_split: bool,
    ) -> None:
        self.finder, self._scores, self._budget, self._solver = finder, scores, budget, solver
        self._may_split = may_split
        self.latency = LatencyModel(scores.outline, finder.start, offered, is_speed_budget=budget.kind == "speedup")
        self._ties = finder.ties(scores.outline)
        self.problem = self._without_slow(offered)
        self.notes: list[str] = []
        """Why the plan is coarser than it could be."""
        if finder.is_default_menu and not scores.has_parts:
            self._leave_out_unscored_2_bits()

    def requests(self) -> ScoreRequests:
        return (self._solver.with_cache(self.problem) if self._solver else self.problem).requests()

    def add_splits(self) -> None:
        """Let Q, K and V, and each expert, take their own schemes. The problem must have its scores."""
        finder, problem = self.finder, self.problem
        # The times that a speed budget goes by are of whole layers, whose experts are taken to be equally busy.
        if finder.is_portable or not self._may_split or self._budget.kind == "speedup":
            return
        if self._scores.settings.strategy != KL:
            return
        if _is_any_promoted(problem.candidates):
            self.notes.append(
                "no layer is split, since `fused: split` would change the layers that the recipe's rules promote. "
                "Put it in the recipe to allow that."
            )
            return
        # Ranks that hold different experts would be unequally full, and load balancing takes no split experts.
        is_expert_parallel = self._solver is not None and self._solver.memory.deployment.expert_parallel
        splitter = Splitter(
            self._scores, finder.start.machine, self.latency, tp=finder.tp, splits_experts=not is_expert_parallel
        )
        problem.candidates = splitter.with_splits(problem.candidates)
        if splitter.lacks_scores:
            self.notes.append(
                "the saved scores are for whole layers, so Q, K and V, and a layer's experts, keep one scheme. "
                "To plan them apart, give --scores a new file."
            )

    def rescore_2_bits(self, picks: Picks, score: Callable[[ScoreRequests], None]) -> bool:
        """If the picks have 2 bits, see that those are scored inside a quantized model. Say if that was new."""
        problem = self.problem
        plans = (plan for u in problem.outline.counted for plan in problem.candidates[u.name][picks[u.name]].plans)
        if self._scores.settings.strategy != KL or not any(_is_2_bits(p.weight) and not p.is_as_stored for p in plans):
            return False
        requests = problem.requests()
        inside = {
            unit.name: [
                change._replace(is_inside=True)
                for change in requests.get(unit.name, ())
                if isinstance(change, WeightChange) and _is_2_bits(change.scheme)
            ]
            for unit in problem.outline.counted
        }
        if not (missing := self._scores.missing(inside)):
            return False
        score(missing)
        problem.candidates = {
            unit: [c for c in own if not isinstance(c, SplitCandidate)] for unit, own in problem.candidates.items()
        }
        self.add_splits()
        return True

    def unrestricted(self, menu: Sequence[WeightScheme | None]) -> "Search":
        """Return the search that the same command makes without --portable, with this menu."""
        finder = replace(self.finder, menu=menu, is_portable=False, plans_vocabulary=self._budget.is_in_bytes)
        offered = finder.candidates(self._scores.outline)
        return Search(finder, offered, self._scores, self._budget, self._solver, may_split=self._may_split)

    def compared_with(self, unrestricted: "Search") -> AllocationProblem | None:
        """Return the problem without --portable, as far as there are scores for it, or None if they cannot pose it."""
        if self._scores.missing(unrestricted.requests()):
            unrestricted = self.unrestricted(list(dict.fromkeys([*self.finder.menu, *unrestricted.finder.menu])))
            if not unrestricted._keep_scored():
                return None
        unrestricted.problem.spare_unreached(self._budget)
        unrestricted.add_splits()
        return unrestricted.problem if unrestricted.problem.is_possible(self._budget) else None

    def _keep_scored(self) -> bool:
        """Drop the candidates that have no scores, unless the budget needs them. Say whether they were dropped."""
        is_scored = self.problem.is_scored
        kept = {unit: [c for c in own if is_scored(unit, c)] for unit, own in self.problem.candidates.items()}
        for units in self._ties:
            shared = set.intersection(*({c.schemes for c in kept[unit]} for unit in units))
            kept |= {unit: [c for c in kept[unit] if c.schemes in shared] for unit in units}
        if not all(kept.values()) or not self._is_possible(problem := self._problem_of(kept)):
            return False
        self.problem = problem
        return True

    def _leave_out_unscored_2_bits(self) -> None:
        """Keep to the menu that release 0.1.0 scored, where its scores answer the budget with no new ones."""
        unscored = list(_unscored(self.problem))
        if not unscored or not all(map(_has_2_bits, unscored)):
            return
        if self._keep_scored():
            self.notes.append("the saved scores have none for 2 bits, which this plan leaves out.")

    def _without_slow(self, offered: Candidates) -> AllocationProblem:
        """Return the problem. A default menu loses its slow schemes, unless the budget needs them."""
        finder = self.finder
        fast, slow = self.latency.without_slow(self._ties) if finder.is_default_menu else (offered, {})
        # Two bits are often fast where three are not, and a mix of two and four does far more damage than three.
        wide = {unit: [c for c in own if not _has_2_bits(c)] or own for unit, own in fast.items()}
        if not slow or self._is_possible(self._problem_of(wide)):
            for basis, names in slow.items():
                finder.left_out[f"slower than a wider scheme, {basis}; --menu can name them"] |= dict.fromkeys(names)
            return self._problem_of(fast)
        warning = f"{self._budget} needs schemes that the default menu would leave out as slow, so it keeps them."
        finder.warnings[warning] = None
        return self._problem_of(offered)

    def _is_possible(self, problem: AllocationProblem) -> bool:
        # A default menu keeps 16 bits, which meets any limit on KL.
        return self._budget.kind == "max-kl" or problem.is_possible(self._budget)

    def _problem_of(self, candidates: Candidates) -> AllocationProblem:
        shares = self._solver.shares if self._solver else {}
        problem = AllocationProblem(candidates, self._scores, self._ties, shares=shares)
        if self._budget.kind == "speedup":
            problem.times, problem.unquantized_time = self.latency.decode_times(candidates)
        return problem


def merged(first: ScoreRequests, second: ScoreRequests) -> ScoreRequests:
    return {unit: list(dict.fromkeys([*first.get(unit, ()), *second.get(unit, ())])) for unit in {**first, **second}}


def _unscored(problem: AllocationProblem) -> Iterator[SchemeCandidate]:
    return (c for unit, own in problem.candidates.items() for c in own if not problem.is_scored(unit, c))


def _has_2_bits(candidate: SchemeCandidate) -> bool:
    return _is_2_bits(candidate.plans[0].weight)


def _is_2_bits(weight: WeightScheme | None) -> bool:
    return weight is not None and weight.element.bits == 2


def _is_any_promoted(candidates: Candidates) -> bool:
    steps = (step for own in candidates.values() for plan in own[0].plans for step in plan.fallbacks)
    return any(step.kind is FallbackKind.PROMOTION for step in steps)
