"""A solved problem as a `Plan`: the recipe's text, and what is said about it."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from vllm_mixedq.errors import MixedqError
from vllm_mixedq.planner.model.outline import UnitOutline
from vllm_mixedq.planner.scoring.scores import KL, ScoreRequests
from vllm_mixedq.planner.search import recipe_text
from vllm_mixedq.planner.search.budgets import Budget
from vllm_mixedq.planner.search.deployment import CacheTypes, DeploymentSolver
from vllm_mixedq.planner.search.menu import CandidateFinder, SchemeCandidate
from vllm_mixedq.planner.search.problem import AllocationProblem, Picks
from vllm_mixedq.planner.search.speed import LatencyModel
from vllm_mixedq.planner.search.splits import SplitCandidate
from vllm_mixedq.recipes.kv_cache import cache_setting
from vllm_mixedq.schemes.targets import OTHER
from vllm_mixedq.utils import output
from vllm_mixedq.utils.formatting import counted, format_speedups
from vllm_mixedq.utils.messages import Messages
from vllm_mixedq.utils.sizes import size_text

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Plan:
    """The result of `plan`."""

    text: str
    """The recipe, as commented YAML."""
    schemes: dict[str, str]
    """Each unit's weight scheme."""
    bits: float
    total_bytes: int
    predicted_kl: float | None
    """Against the checkpoint as stored, on the calibration text. Data-free strategies predict none."""
    speedup: float | None
    measured_share: float | None
    """The part of the predicted time that comes from measurements. Only a plan for `speedup` has these two."""
    summary: list[str]
    warnings: list[str]
    kv_cache: dict[int, str]
    """The cache type of each decoder layer that has a cache. Only a plan for a deployment chooses them."""
    _reporter: "Reporter | None" = field(repr=False, compare=False)
    """Only a plan for a deployment keeps it, since it holds vLLM's model and cannot be pickled."""
    _budget: Budget = field(repr=False, compare=False)
    _problem: AllocationProblem = field(repr=False, compare=False)
    _picks: Picks = field(repr=False, compare=False)
    measured_kl: float | None = None
    """On held-out text, if the plan was measured."""
    uniform_scheme: str | None = None
    """The best single scheme within the budget, if there is one and the plan was measured beside it."""
    uniform_kl: float | None = None
    measured_ratio: float | None = None
    """`measured_kl` over `uniform_kl`."""
    measured_ratio_se: float | None = None
    """Its standard error, paired over samples."""

    @property
    def recipe(self) -> dict[str, Any]:
        """The recipe as a mapping, for `hf_overrides`, `evaluate` or `quantize`."""
        return yaml.safe_load(self.text)

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """Write the recipe. A path that ends in .json gets JSON, which has no comments."""
        path = Path(path).expanduser()
        output.require_writable(path, force)
        with output.replacing(path) as partial:
            is_json = path.suffix.lower() == ".json"
            partial.write_text(json.dumps(self.recipe, indent=1) + "\n" if is_json else self.text, "utf-8")

    def serve_command(self, path: StrPath) -> str:
        """Return the shell command that serves a plan for a deployment, once it is saved as `path`."""
        if self._reporter is None or (solver := self._reporter.solver) is None:
            raise MixedqError("only a plan for a deployment has a serve command. Give `gpu` and `context`.")
        is_gptq = self._reporter.finder.is_gptq
        return solver.serve_command(self._problem.scores.model, os.fspath(path), self.kv_cache, is_exported=is_gptq)

    def plot(self, path: StrPath, *, force: bool = False) -> None:
        """Draw predicted KL against size, and a map of the layers' precision, as PNG, SVG or PDF."""
        from vllm_mixedq.planner.search import plot

        path = Path(path).expanduser()
        plot.require_drawable(path, force)
        solver = None
        if self._reporter is not None and (solver := self._reporter.solver) is not None:
            self._reporter.score(plot.requests_by_length(self._problem, solver, self.kv_cache))
        plot.draw(self._problem, self._picks, path, budget=self._budget, solver=solver, types=self.kv_cache)


@dataclass(kw_only=True)
class Reporter:
    """Solves a scored problem, and words the result. `start` is the user's recipe, as it was written."""

    problem: AllocationProblem
    budget: Budget
    start: Mapping[str, Any]
    finder: CandidateFinder
    latency: LatencyModel
    unrestricted: AllocationProblem | None
    """For a portable plan, the problem that it would be otherwise."""
    messages: Messages
    solver: DeploymentSolver | None
    score: Callable[[ScoreRequests], None]
    """Computes the scores that only a plot needs."""
    rescore: Callable[[Picks], bool]
    """Computes the scores that these picks call for, and says whether that changed the problem."""

    def _solve(self) -> tuple[Picks, dict[int, str], int]:
        """Return the picks, and for a deployment the cache types and the bytes of a rank's weights."""
        if self.solver is None:
            return self.problem.solve(self.budget), {}, 0
        return self.solver.solve_exactly(self.problem, lambda *one: yaml.safe_load(self.text([], *one)))

    def plan(self) -> Plan:
        problem, outline, solver = self.problem, self.problem.outline, self.solver
        picks, types, rank_bytes = self._solve()
        if self.rescore(picks):
            picks, types, rank_bytes = self._solve()
        chosen = {unit: problem.candidates[unit.name][picks[unit.name]] for unit in outline.units}
        resolved = problem.resolved(picks)
        bits, total_bytes = outline.bits(resolved), outline.total_bytes(resolved)
        summary = [
            f"{problem.scores.model}, planned for {self._flags()}",
            f"{bits:.3f} bits a weight, and {size_text(total_bytes)} in all",
            f"scored by {problem.scores}",
        ]
        kl = None
        if problem.scores.settings.strategy == KL:
            of_cache = solver.cache_damage(problem, types) if solver else 0
            kl, rounding = problem.sensitivity(picks) + of_cache, self.finder.start.recipe.defaults.rounding_name
            part = f"; {of_cache / kl:.0%} of it from the KV cache" if of_cache else ""
            summary.append(f"predicted KL on that text: {kl:.3g}, with {rounding} rounding{part}")
            if self.unrestricted is not None:
                summary.append(self._cost_of_portable(self.unrestricted, kl, bits))
        if split := [unit for unit, candidate in chosen.items() if isinstance(candidate, SplitCandidate)]:
            summary.append(_split_line(split))
        speedup = share = None
        if self.budget.kind == "speedup":
            speedup, share = problem.spent(self.budget, picks), problem.measured_share(picks)
            basis = f"{share:.0%} of the time measured" + (" and the rest estimated" if share < 1 else "")
            basis = basis if share else "all of it estimated"
            summary.append(f"predicted decode speedup of the linear layers: {speedup:.2f}x, {basis}")
        if not self.latency.is_from_this_machine and self.finder.start.machine.target != OTHER:
            speedups = format_speedups(*self.latency.estimated_speedups(chosen))
            launches = ", with a launch for each part of a split layer" if split else ""
            summary.append(f"linear layers: {speedups} (estimate for {self.latency.costs.rates.name}{launches})")
        if self.finder.is_gptq:
            summary.append("planned for `mixedq quantize`, which runs GPTQ: rounded at load, it does worse")
        if drafts := [unit for unit in outline.units if unit.is_draft]:
            size = size_text(sum(chosen[unit].size for unit in drafts))
            summary.append(f"the size includes {size} of MTP layers, which vLLM loads only for speculative decoding")
        text = self.text(summary, picks, types)
        if solver is not None:
            from vllm_mixedq.engine.tools.report import format_parts

            counts = ", ".join(f"{name} in {counted(n, 'layer')}" for name, n in Counter(types.values()).most_common())
            summary += [f"KV cache: {counts or 'none'}", *format_parts(solver.memory.breakdown(rank_bytes, types))]
        left_out = self.finder.left_out.items()
        self.messages.warn(*self.latency.warnings(chosen))
        self.messages.warn(*(f"left out for some layers: {', '.join(names)} ({why})" for why, names in left_out))
        return Plan(
            text=text,
            schemes={unit.name: candidate.label for unit, candidate in chosen.items()},
            bits=bits,
            total_bytes=total_bytes,
            predicted_kl=kl,
            speedup=speedup,
            measured_share=share,
            summary=summary,
            warnings=self.messages.warnings,
            kv_cache=types,
            _problem=problem,
            _picks=picks,
            _reporter=self if solver else None,
            _budget=self.budget,
        )

    def _cost_of_portable(self, unrestricted: AllocationProblem, kl: float, bits: float) -> str:
        if self.solver is None:
            picks, of_cache = unrestricted.solve(self.budget), 0.0
        else:
            picks, types = self.solver.solve(unrestricted)
            of_cache = self.solver.cache_damage(unrestricted, types)
        if self.budget.kind == "max-kl":
            least = unrestricted.spent(Budget("bits", 0), picks)
            if least < bits:
                return f"--portable costs {bits - least:.3f} bits a weight: without it, the plan has {least:.3f}"
        elif 0 < (least := unrestricted.sensitivity(picks) + of_cache) < kl:
            return f"--portable costs {kl / least - 1:.1%} more predicted KL: without it, the plan has {least:.3g}"
        return "--portable costs nothing here, by these scores"

    def _flags(self) -> str:
        finder = self.finder
        if self.solver is not None:
            return self.solver.memory.deployment.flags() + (" --portable" if finder.is_portable else "")
        portable = " --portable" + (f" --tp {finder.tp}" if finder.tp > 1 else "") if finder.is_portable else ""
        return f"{self.budget} --target {finder.start.machine.target.name}{portable}"

    def text(self, summary: list[str], picks: Picks, types: CacheTypes) -> str:
        """Return the recipe for these choices, with the summary as its first comments."""
        problem = self.problem
        chosen = {unit: problem.candidates[unit.name][picks[unit.name]] for unit in problem.outline.units}
        weights = {unit: rules for unit, candidate in chosen.items() if (rules := _rules(candidate))}
        has_locks = bool(self.finder.start.recipe.rules) or any(unit not in weights for unit in problem.outline.counted)
        start = {**self.start, "kv_cache": cache_setting(types)} if types else self.start
        return recipe_text.write_recipe(summary, start, weights, has_locks, _remarks(problem, picks, list(weights)))


def _rules(candidate: SchemeCandidate) -> list[str]:
    """Return the weight that the recipe must name for each part, or for the whole unit. A locked unit has none."""
    parts = candidate.parts if isinstance(candidate, SplitCandidate) else [candidate]
    return [part.rule for part in parts if part.rule]


def _split_line(units: Sequence[UnitOutline]) -> str:
    num_qkv = sum(not unit.num_experts for unit in units)
    num_moe = len({unit.layer_idx for unit in units if unit.num_experts})
    counts = {"Q, K and V": num_qkv, "the experts": num_moe}
    what = ", and for ".join(f"{name} of {counted(count, 'layer')}" for name, count in counts.items() if count)
    needs = "this plugin, and no expert load balancing" if num_moe else "this plugin"
    return f"schemes differ for {what}, which needs {needs}; --portable avoids that"


def _remarks(problem: AllocationProblem, picks: Picks, units: Sequence[UnitOutline]) -> dict[str, str]:
    """Return the recipe's comment for each kind of unit."""
    kinds = defaultdict(list)
    for unit in (unit for unit in units if not unit.is_draft):
        kinds[recipe_text.kind_of(unit)].append(unit)
    remarks, total = {}, problem.sensitivity(picks) or 1.0
    for kind, members in kinds.items():
        own = {unit.name: picks[unit.name] for unit in members}
        size = sum(unit.bytes_of(problem.candidates[unit.name][own[unit.name]].plans) for unit in members)
        bits = 8 * size / sum(unit.num_weights for unit in members)
        remarks[kind] = f"{kind}: {bits:.2f} bits, and {problem.sensitivity(own) / total:.0%} of the sensitivity"
    return remarks
