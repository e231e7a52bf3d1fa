"""From a model and a budget to a recipe. With saved scores this imports neither torch nor Transformers."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, overload

import yaml

from vllm_mixedq.errors import MixedqError, did_you_mean, quoted
from vllm_mixedq.kernels.machine import detect_target
from vllm_mixedq.planner.data.sample_size import PLAN_SAMPLES
from vllm_mixedq.planner.data.sources import data_digest
from vllm_mixedq.planner.model.costs.estimate import RunEstimate
from vllm_mixedq.planner.model.files import ModelFiles
from vllm_mixedq.planner.model.outline import UnitOutline, rule_warnings
from vllm_mixedq.planner.scoring.scores import (
    KL,
    STRATEGIES,
    Scores,
    ScoringSettings,
)
from vllm_mixedq.planner.search import recipe_text
from vllm_mixedq.planner.search.budgets import Budget, read_budget, size_text
from vllm_mixedq.planner.search.menu import CandidateFinder, is_wholly_quantized, read_menu
from vllm_mixedq.planner.search.problem import AllocationProblem, Picks
from vllm_mixedq.planner.search.saved_scores import Scorer
from vllm_mixedq.planner.search.speed import Candidates, LatencyModel
from vllm_mixedq.recipes import parsing
from vllm_mixedq.recipes.parsing import RecipeSource, load_recipe
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.kernel_support import Machine
from vllm_mixedq.schemes.targets import OTHER, parse_target
from vllm_mixedq.utils import output
from vllm_mixedq.utils.formatting import format_speedups
from vllm_mixedq.utils.messages import Messages
from vllm_mixedq.utils.spellings import tp_size

ROUNDINGS = ("rtn", "clip", "gptq")
MEMORY_MODES = ("auto", "full", "multi_gpu", "low_memory", "offload")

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
    _problem: AllocationProblem = field(repr=False, compare=False)
    _picks: Picks = field(repr=False, compare=False)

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

    def plot(self, path: StrPath, *, force: bool = False) -> None:
        """Draw predicted KL against size, and a map of the layers' precision, as PNG, SVG or PDF."""
        from vllm_mixedq.planner.search import plot

        path = Path(path).expanduser()
        plot.require_drawable(path, force)
        plot.draw(self._problem, self._picks, path)


@overload
def plan(model: StrPath, *, dry_run: Literal[True], **options: Any) -> RunEstimate: ...
@overload
def plan(model: StrPath, *, dry_run: Literal[False] = False, **options: Any) -> Plan: ...
def plan(
    model: StrPath,
    *,
    bits: float | None = None,
    size: int | str | None = None,
    max_kl: float | None = None,
    speedup: float | None = None,
    recipe: RecipeSource = None,
    menu: str | Sequence[str] | None = None,
    rounding: str | None = None,
    target: str | None = None,
    portable: bool = False,
    tensor_parallel_size: int | None = None,
    tp: int | None = None,
    requantize: bool = False,
    strategy: str = KL,
    data: StrPath | None = None,
    num_calibration_samples: int | None = None,
    max_seq_length: int | None = None,
    windows: int | None = None,
    length: int | None = None,
    memory: str = "auto",
    scores: StrPath | None = None,
    force: bool = False,
    dry_run: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    say: Callable[[str], None] | None = None,
) -> Plan | RunEstimate:
    """Find the recipe with the least predicted KL for one budget. The arguments are those of `mixedq plan`.

    With `dry_run`, return only the time and memory that it would take. Notes and warnings go to `say`, or the log.
    `windows`, `length` and `tp` are other names for `num_calibration_samples`, `max_seq_length` and
    `tensor_parallel_size`.
    """
    sample_size = PLAN_SAMPLES.overridden(
        num_calibration_samples=num_calibration_samples, max_seq_length=max_seq_length, windows=windows, length=length
    )
    budget = read_budget(bits=bits, size=size, max_kl=max_kl, speedup=speedup)
    _require_one_of("rounding", rounding or "rtn", ROUNDINGS)
    _require_one_of("strategy", strategy, STRATEGIES)
    _require_one_of("memory", memory, MEMORY_MODES)
    if strategy != KL and (budget.kind == "max-kl" or data is not None):
        flag = "--max-kl" if data is None else "--data"
        raise MixedqError(f"--strategy {strategy} reads no text and predicts no KL. Leave out it, or {flag}.")
    tp, messages = tp_size(tensor_parallel_size=tensor_parallel_size, tp=tp), Messages(say)
    if tp > 1 and not portable:
        messages.warn("--tp changes only a --portable plan, since the plugin shards every scheme.")
    start, loaded = _starting_recipe(recipe, rounding)
    schemes, names_stored = read_menu(menu, is_for_export=portable or loaded.defaults.is_gptq)
    chosen = parse_target(target) if target is not None else loaded.target or detect_target()
    settings = ScoringSettings(strategy)
    if strategy == KL:
        settings = ScoringSettings(
            strategy=KL,
            data=None if data is None else data_digest(data),
            num_samples=sample_size.num_samples,
            seq_length=sample_size.seq_length,
        )

    files = ModelFiles(model, revision=revision, trust_remote_code=trust_remote_code, headers_only=dry_run)
    scorer = Scorer(files=files, settings=settings, data=data, say=messages.say)
    path = None if scores is None else Path(scores).expanduser()
    saved = scorer.peek(path) if dry_run else scorer.open(path, force)
    machine = Machine(chosen, chosen, has_stock_kernels=True)
    resolver = Resolver(loaded, files.checkpoint, machine)
    finder = CandidateFinder(
        start=resolver,
        menu=schemes,
        is_default_menu=menu is None,
        is_portable=portable,
        tp=tp,
        requantizes=requantize or names_stored or is_wholly_quantized(saved.outline, files.checkpoint),
        # Stock vLLM builds many models' embeddings and heads with no quantization config.
        plans_vocabulary=budget.kind == "size" and not portable,
        plans_drafts=budget.kind == "size",
    )
    offered = finder.candidates(saved.outline)
    messages.warn(*rule_warnings(resolver), *saved.outline.warnings)
    if not finder.requantizes and any(offered[unit.name][0].plans[0].storage for unit in saved.outline.counted):
        messages.say("the layers that are quantized on disk stay so. With --requantize, they can get fewer bits.")
    if not any(candidate.rule for unit in saved.outline.counted for candidate in offered[unit.name]):
        raise MixedqError(
            f"every layer of {quoted(model)} is locked, by a rule of the recipe or by being quantized on disk, "
            "so there is nothing to plan. Start from fewer rules, or pass --requantize."
        )
    latency = LatencyModel(saved.outline, resolver, offered, is_speed_budget=budget.kind == "speedup")
    problem = _pose_problem(offered, saved, budget, finder, latency)
    messages.warn(*finder.warnings)
    if dry_run:
        return scorer.estimate(problem, memory)
    scorer.complete(problem, memory)
    if strategy == KL and (unreached := problem.spare_unreached(budget)):
        messages.warn(
            f"no gradient reaches {len(unreached)} layers, such as {quoted(unreached[0])}, so their damage cannot be "
            "predicted. They get the most bits that the budget allows."
        )
    return _solve_and_report(problem, budget, start, finder, latency, messages)


def _pose_problem(
    offered: Candidates, scores: Scores, budget: Budget, finder: CandidateFinder, latency: LatencyModel
) -> AllocationProblem:
    """Return the problem for a budget. A default menu loses its slow schemes, unless the budget needs them."""
    ties = finder.ties(scores.outline)

    def problem_of(candidates: Candidates) -> AllocationProblem:
        problem = AllocationProblem(candidates, scores, ties)
        if budget.kind == "speedup":
            problem.times, problem.unquantized_time = latency.decode_times(candidates)
        return problem

    fast, slow = latency.without_slow(ties) if finder.is_default_menu else (offered, {})
    problem = problem_of(fast)
    # A default menu keeps 16 bits, which meets any limit on KL.
    if budget.kind == "max-kl" or problem.is_possible(budget):
        for basis, names in slow.items():
            finder.left_out[f"slower than a wider scheme, {basis}; --menu can name them"] |= dict.fromkeys(names)
        return problem
    problem = problem_of(offered)
    problem.require_possible(budget)
    finder.warnings[f"{budget} needs schemes that the default menu would leave out as slow, so it keeps them."] = None
    return problem


def _starting_recipe(source: RecipeSource, rounding: str | None) -> tuple[dict[str, Any], Recipe]:
    """Return the starting recipe as written and as parsed, with the rounding that was asked for."""
    if source is None:
        start, loaded = dict[str, Any](), Recipe()
    else:
        document = parsing.open_document(source, "the inline recipe")
        loaded = load_recipe(source)
        start = {str(key).strip().lower(): value for key, value in document.data.items()}
    if rounding not in (None, loaded.defaults.rounding_name):
        start = {**start, "rounding": rounding}
        loaded = load_recipe(start, loaded.source)
    return start, loaded


def _require_one_of(flag: str, value: str, known: Sequence[str]) -> None:
    if value not in known:
        raise MixedqError(f"unknown --{flag} {quoted(value)}.{did_you_mean(value, known)} Use {', '.join(known)}.")


def _solve_and_report(
    problem: AllocationProblem,
    budget: Budget,
    start: dict[str, Any],
    finder: CandidateFinder,
    latency: LatencyModel,
    messages: Messages,
) -> Plan:
    picks, outline, scores = problem.solve(budget), problem.outline, problem.scores
    chosen = {unit: problem.candidates[unit.name][picks[unit.name]] for unit in outline.units}
    resolved = problem.resolved(picks)
    bits, total_bytes = outline.bits(resolved), outline.total_bytes(resolved)
    kl = problem.sensitivity(picks) if scores.settings.strategy == KL else None
    flags = f"{budget} --target {finder.start.machine.target.name}"
    if finder.is_portable:
        flags += " --portable" + (f" --tp {finder.tp}" if finder.tp > 1 else "")
    summary = [
        f"{scores.model}, planned for {flags}",
        f"{bits:.3f} bits a weight, and {size_text(total_bytes)} in all",
        f"scored by {scores}",
    ]
    if kl is not None:
        summary.append(
            f"predicted KL on that text: {kl:.3g}, with {finder.start.recipe.defaults.rounding_name} rounding"
        )
    speedup = share = None
    if budget.kind == "speedup":
        speedup, share = problem.spent(budget, picks), problem.measured_share(picks)
        basis = f"{share:.0%} of the time measured" + (" and the rest estimated" if share < 1 else "")
        basis = basis if share else "all of it estimated"
        summary.append(f"predicted decode speedup of the linear layers: {speedup:.2f}x, {basis}")
    if not latency.is_from_this_machine and finder.start.machine.target != OTHER:
        speedups = format_speedups(*latency.estimated_speedups(chosen))
        summary.append(f"linear layers: {speedups} (estimate for {latency.costs.rates.name})")
    if finder.is_gptq:
        summary.append("planned for `mixedq quantize`, which runs GPTQ: rounded at load, it does worse")
    if drafts := [unit for unit in outline.units if unit.is_draft]:
        size = size_text(sum(chosen[unit].size for unit in drafts))
        summary.append(f"the size includes {size} of MTP layers, which vLLM loads only for speculative decoding")
    weights = {unit: candidate.rule for unit, candidate in chosen.items() if candidate.rule}
    has_locks = bool(finder.start.recipe.rules) or any(unit not in weights for unit in outline.counted)
    text = recipe_text.write_recipe(summary, start, weights, has_locks, _remarks(problem, picks, list(weights)))
    messages.warn(*latency.warnings(chosen))
    messages.warn(*(f"left out for some layers: {', '.join(names)} ({why})" for why, names in finder.left_out.items()))
    labels = {unit.name: candidate.label for unit, candidate in chosen.items()}
    return Plan(
        text=text,
        schemes=labels,
        bits=bits,
        total_bytes=total_bytes,
        predicted_kl=kl,
        speedup=speedup,
        measured_share=share,
        summary=summary,
        warnings=messages.warnings,
        _problem=problem,
        _picks=picks,
    )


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
