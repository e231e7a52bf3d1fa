"""What `plan --dry-run` answers, from a model's config and headers alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vllm_mixedq.errors import MixedqError
from vllm_mixedq.planner.model.costs.estimate import RunEstimate
from vllm_mixedq.planner.search.budgets import Budget
from vllm_mixedq.planner.search.problem import AllocationProblem
from vllm_mixedq.utils.sizes import size_text

if TYPE_CHECKING:
    from vllm_mixedq.engine.tools.memory.model import MemoryModel


@dataclass(frozen=True, kw_only=True)
class DryRun:
    """Whether the budget can be met, and at about what size: a likely plan's, or else the smallest one's."""

    fits: bool
    bits: float | None
    """It and `weight_bytes` are None for a limit on KL, until there are scores."""
    weight_bytes: int | None
    kv_cache_bytes: int = 0
    run: RunEstimate | None = None
    """The time and memory that planning would take. It needs the weights' headers."""
    summary: Sequence[str] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    """For a deployment: where the memory goes, the room with each cache type, and what would fit."""

    def to_dict(self) -> dict[str, Any]:
        sizes = {"bits": self.bits, "weight_bytes": self.weight_bytes, "kv_cache_bytes": self.kv_cache_bytes}
        return {**self.details, "fits": self.fits, **sizes, "run": self.run and self.run.to_dict()}

    def lines(self) -> list[str]:
        return [*self.summary, *(self.run.lines() if self.run else ())]


def of_deployment(memory: "MemoryModel") -> DryRun:
    fit = memory.fit()
    sizes = {"bits": fit.bits, "weight_bytes": fit.weight_bytes, "kv_cache_bytes": fit.kv_cache_bytes}
    return DryRun(fits=fit.fits, **sizes, summary=fit.lines(), details=fit.to_dict())  # type: ignore[arg-type]


def of_problem(problem: AllocationProblem, budget: Budget) -> DryRun:
    is_scored = not problem.scores.missing(problem.requests())
    if budget.kind == "max-kl" and not is_scored:
        return DryRun(fits=True, bits=None, weight_bytes=None, summary=["The plan's size depends on the scores."])
    fits = problem.is_possible(budget)
    picks = problem.smallest() if not fits else problem.solve(budget) if is_scored else problem.solve_unscored(budget)
    resolved = problem.resolved(picks)
    return _answer(budget, fits, problem.outline.bits(resolved), problem.outline.total_bytes(resolved))


def of_config(memory: "MemoryModel", budget: Budget) -> DryRun:
    """Answer for a model that has only its config, as if the menu were the default one."""
    from vllm_mixedq.engine.tools.memory.weights import LEAST_BITS

    if budget.kind not in ("bits", "size"):
        raise MixedqError(f"--{budget.kind} needs the model's weights. With only its config, give --bits or --size.")
    weights = memory.weights
    size = weights.bytes_at(budget.amount) if budget.kind == "bits" else int(budget.amount)
    fits = budget.amount >= (LEAST_BITS if budget.kind == "bits" else weights.bytes_at(LEAST_BITS))
    size = min(max(size, weights.bytes_at(LEAST_BITS)), weights.bytes_at(16))
    return _answer(budget, fits, weights.bits_within(size), size)


def _answer(budget: Budget, fits: bool, bits: float, size: int) -> DryRun:
    verdict = f"{budget} can be met, with" if fits else f"No plan meets {budget}. The smallest has"
    line = f"{verdict} about {bits:.2f} bits a weight and {size_text(size)} in all."
    return DryRun(fits=fits, bits=bits, weight_bytes=size, summary=[line])
