"""From a model and a budget to a recipe. With saved scores this imports neither torch nor Transformers."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from vllm_mixedq.errors import MixedqError, did_you_mean, quoted
from vllm_mixedq.kernels.machine import detect_target
from vllm_mixedq.planner.data.sample_size import GPTQ_PLAN_SAMPLES, PLAN_SAMPLES, SampleSize, deployment_samples
from vllm_mixedq.planner.data.sources import calibration_data, data_digest
from vllm_mixedq.planner.model.outline import rule_warnings
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.planner.scoring.scores import (
    KL,
    STRATEGIES,
    ScoreRequests,
    Scores,
    ScoringSettings,
)
from vllm_mixedq.planner.search import dry_run as dry_runs
from vllm_mixedq.planner.search.budgets import read_budget
from vllm_mixedq.planner.search.deployment import DeploymentSolver
from vllm_mixedq.planner.search.dry_run import DryRun
from vllm_mixedq.planner.search.measurement import Measurer, unmeasured
from vllm_mixedq.planner.search.menu import CandidateFinder, is_wholly_quantized, read_menu
from vllm_mixedq.planner.search.posing import Search, merged
from vllm_mixedq.planner.search.report import Plan, Reporter, StrPath
from vllm_mixedq.planner.search.saved_scores import Scorer
from vllm_mixedq.planner.search.speed import Candidates
from vllm_mixedq.recipes import parsing
from vllm_mixedq.recipes.parsing import RecipeSource, load_recipe
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.deployment import Deployment, read_deployment, read_target
from vllm_mixedq.schemes.kernel_support import Machine
from vllm_mixedq.schemes.schema import ROUNDINGS
from vllm_mixedq.schemes.targets import Target
from vllm_mixedq.utils import extras
from vllm_mixedq.utils.messages import Messages
from vllm_mixedq.utils.spellings import tp_size

if TYPE_CHECKING:
    from vllm_mixedq.engine.tools.memory.model import MemoryModel

MEMORY_MODES = ("auto", "full", "multi_gpu", "low_memory", "offload")


@overload
def plan(model: StrPath, *, dry_run: Literal[True], **options: Any) -> DryRun: ...
@overload
def plan(model: StrPath, *, dry_run: Literal[False] = False, **options: Any) -> Plan: ...
def plan(  # type: ignore[misc]
    model: StrPath,
    *,
    bits: float | None = None,
    size: int | str | None = None,
    max_kl: float | None = None,
    speedup: float | None = None,
    gpu: str | None = None,
    context: int | None = None,
    max_model_len: int | None = None,
    users: int | None = None,
    expert_parallel: bool = False,
    gpu_memory_utilization: float | None = None,
    overhead: int | str | None = None,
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
    blend: float | None = None,
    num_calibration_samples: int | None = None,
    max_seq_length: int | None = None,
    windows: int | None = None,
    length: int | None = None,
    memory: str = "auto",
    measure: bool | None = None,
    scores: StrPath | None = None,
    force: bool = False,
    dry_run: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    say: Callable[[str], None] | None = None,
) -> Plan | DryRun:
    """Find the recipe with the least predicted KL for one budget. The arguments are those of `mixedq plan`.

    With `dry_run`, only say whether the budget can be met, and what planning would take.
    By default the plan is measured on held-out text if the model had to be scored. `measure` decides it either way.
    Notes and warnings go to `say`, or the log.
    `windows`, `length` and `tp` are other names for `num_calibration_samples`, `max_seq_length` and
    `tensor_parallel_size`.
    """
    tp, messages = tp_size(tensor_parallel_size=tensor_parallel_size, tp=tp), Messages(say)
    deployment = read_deployment(
        gpu=gpu,
        context=context,
        max_model_len=max_model_len,
        users=users,
        tp=tp,
        expert_parallel=expert_parallel,
        gpu_memory_utilization=gpu_memory_utilization,
        overhead=overhead,
    )
    sample_sizes = [
        default.overridden(
            num_calibration_samples=num_calibration_samples,
            max_seq_length=max_seq_length,
            windows=windows,
            length=length,
        )
        for default in _default_samples(deployment)
    ]
    data = calibration_data(data, blend)
    budget = read_budget(bits=bits, size=size, max_kl=max_kl, speedup=speedup, has_deployment=deployment is not None)
    _require_one_of("rounding", rounding or "rtn", ROUNDINGS)
    _require_one_of("strategy", strategy, STRATEGIES)
    _require_one_of("memory", memory, MEMORY_MODES)
    if strategy != KL and (budget.kind in ("max-kl", "rank") or data is not None):
        flag = "--data" if data is not None else "--context" if deployment else "--max-kl"
        raise MixedqError(f"--strategy {strategy} reads no text and predicts no KL. Leave out it, or {flag}.")
    if tp > 1 and not (portable or deployment):
        messages.warn("--tp changes only a --portable plan or one for --context, since the plugin shards every scheme.")
    start, loaded = _starting_recipe(recipe, rounding, default_rounding="mse" if deployment else "rtn")
    schemes, names_stored = read_menu(menu, is_for_export=portable or loaded.defaults.is_gptq)
    chosen = read_target(gpu=gpu, target=target) or loaded.target or detect_target()
    has_only_config = os.path.isdir(folder := os.path.expanduser(model)) and not any(Path(folder).glob("*.safetensors"))
    if dry_run and has_only_config and deployment is None:
        return dry_runs.of_config(_memory_model(model, None, chosen, loaded, revision, trust_remote_code), budget)
    card = answer = None
    if deployment is not None:
        card = _memory_model(model, deployment, chosen, loaded, revision, trust_remote_code)
        # This answer needs no weights. It assumes the default menu, so it cannot refuse a run that has another.
        answer = dry_runs.of_deployment(card) if dry_run or menu is None else None
    if answer is not None and dry_run and (has_only_config or not answer.fits):
        return answer
    if answer is not None and not answer.fits:
        raise MixedqError("\n".join(answer.summary))
    accepted = [ScoringSettings(strategy)]
    if strategy == KL:
        digest = None if data is None else data_digest(data)
        accepted = [ScoringSettings(KL, digest, *sample_size) for sample_size in sample_sizes]
    settings = accepted[-1 if loaded.defaults.is_gptq else 0]

    files = ModelFiles(model, revision=revision, trust_remote_code=trust_remote_code, headers_only=dry_run)
    scorer = Scorer(files=files, settings=settings, data=data, mode=memory, say=messages.say, also_accepted=accepted)
    path = None if scores is None else Path(scores).expanduser()
    saved = scorer.peek(path) if dry_run else scorer.open(path, force)
    resolver = Resolver(loaded, files.checkpoint, Machine(chosen, chosen, has_stock_kernels=True))
    finder = CandidateFinder(
        start=resolver,
        menu=schemes,
        is_default_menu=menu is None,
        is_portable=portable,
        tp=tp,
        head_size=saved.outline.head_size,
        requantizes=requantize or names_stored or is_wholly_quantized(saved.outline, files.checkpoint),
        # Stock vLLM builds many models' embeddings and heads with no quantization config.
        plans_vocabulary=budget.is_in_bytes and not portable,
        plans_drafts=budget.kind == "size",
    )
    offered = _candidates(finder, saved, messages, may_be_locked=deployment is not None)
    solver = None if card is None else DeploymentSolver(card, saved.outline, resolver)
    if solver is not None:
        budget = solver.weight_budget()
        if solver.memory.traits.is_mla:
            messages.say("latent attention (MLA) takes one cache type for all its layers, so the plan chooses one.")
    may_split = start.get("fused") is None or loaded.fused == "split"
    search = Search(finder, offered, saved, budget, solver, may_split=may_split)
    problem, requests = search.problem, search.requests()
    unrestricted = None
    if portable and strategy == KL:
        unrestricted = search.unrestricted(read_menu(menu, is_for_export=loaded.defaults.is_gptq)[0])
        # Telling what --portable costs is worth a few more schemes in a run of the model, but not a run of its own.
        if saved.missing(requests):
            requests = merged(requests, unrestricted.requests())
    measurer = None
    if measure or (measure is None and strategy == KL and saved.missing(requests)):
        measurer = Measurer(files, data, saved, sample_sizes[0], start=loaded, target=chosen)
    if dry_run:
        if not saved.missing(requests):
            search.add_splits()
        run = scorer.estimate(saved, requests, measurer.estimate() if measurer else None)
        return replace(answer or dry_runs.of_problem(problem, budget), run=run)
    if solver is not None:
        solver.require_possible(problem)
    elif budget.kind != "max-kl":
        problem.require_possible(budget)
    messages.warn(*finder.warnings)
    scorer.complete(saved, requests, measurer.estimate() if measurer else None)
    if strategy == KL and (unreached := problem.spare_unreached(budget)):
        messages.warn(
            f"no gradient reaches {len(unreached)} layers, such as {quoted(unreached[0])}, so their damage cannot be "
            "predicted. They get the most bits that the budget allows."
        )
    search.add_splits()
    for note in search.notes:
        messages.say(note)

    def score_inside(inside: ScoreRequests) -> None:
        messages.say("the plan has layers at 2 bits, so those schemes are scored again, inside a quantized model")
        scorer.complete(saved, inside)

    reporter = Reporter(
        problem=problem,
        budget=budget,
        start=start,
        finder=finder,
        latency=search.latency,
        unrestricted=search.compared_with(unrestricted) if unrestricted else None,
        messages=messages,
        solver=solver,
        score=functools.partial(scorer.complete, saved),
        rescore=functools.partial(search.rescore_2_bits, score=score_inside),
    )
    return measurer.measured(reporter.plan(), reporter) if measurer else unmeasured(reporter.plan())


def _memory_model(
    model: StrPath,
    deployment: Deployment | None,
    target: Target,
    recipe: Recipe,
    revision: str | None,
    trust_remote_code: bool,
) -> "MemoryModel":
    """Return vLLM's view of the model's memory. With no deployment, only its weights mean anything."""
    extras.require("vllm")
    from vllm_mixedq.engine.tools.memory.model import MemoryModel

    deployment = deployment or Deployment(card=target.name, target=target, memory_bytes=0, context=1)
    return MemoryModel(model, deployment, recipe, revision=revision, trust_remote_code=trust_remote_code)


def _candidates(finder: CandidateFinder, scores: Scores, messages: Messages, *, may_be_locked: bool) -> Candidates:
    """Return each unit's candidates, with the warnings about the user's rules."""
    outline, offered = scores.outline, finder.candidates(scores.outline)
    messages.warn(*rule_warnings(finder.start), *outline.warnings)
    if not finder.requantizes and any(offered[unit.name][0].plans[0].storage for unit in outline.counted):
        messages.say("the layers that are quantized on disk stay so. With --requantize, they can get fewer bits.")
    if not may_be_locked and not any(candidate.rule for unit in outline.counted for candidate in offered[unit.name]):
        raise MixedqError(
            f"every layer of {quoted(scores.model)} is locked, by a rule of the recipe or by being quantized on disk, "
            "so there is nothing to plan. Start from fewer rules, or pass --requantize."
        )
    return offered


def _default_samples(deployment: Deployment | None) -> tuple[SampleSize, SampleSize]:
    """Return the default for rounding at load, and that for GPTQ, whose scores need more tokens."""
    usual = deployment_samples(deployment.context) if deployment else PLAN_SAMPLES
    is_short = usual.num_samples == PLAN_SAMPLES.num_samples
    return usual, usual._replace(num_samples=GPTQ_PLAN_SAMPLES.num_samples) if is_short else usual


def _starting_recipe(
    source: RecipeSource, rounding: str | None, *, default_rounding: str
) -> tuple[dict[str, Any], Recipe]:
    """Return the starting recipe as written and as parsed, with the rounding that was asked for."""
    if source is None:
        start, loaded = dict[str, Any](), Recipe()
    else:
        document = parsing.open_document(source, "the inline recipe")
        loaded = load_recipe(source)
        start = {str(key).strip().lower(): value for key, value in document.data.items()}
    rounding = rounding or (None if "rounding" in start else default_rounding)
    if rounding not in (None, loaded.defaults.rounding_name):
        start = {**start, "rounding": rounding}
        loaded = load_recipe(start, loaded.source)
    return start, loaded


def _require_one_of(flag: str, value: str, known: Sequence[str]) -> None:
    if value not in known:
        raise MixedqError(f"unknown --{flag} {quoted(value)}.{did_you_mean(value, known)} Use {', '.join(known)}.")
