"""From a model and a budget to a recipe. With saved scores this imports neither torch nor Transformers."""

import contextlib
import functools
import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from vllm_mixedq.errors import MixedqError, did_you_mean, printable, quoted
from vllm_mixedq.kernels.machine import local_device
from vllm_mixedq.planner import extras, output, recipe_text
from vllm_mixedq.planner.budgets import Budget, read_budget, size_text
from vllm_mixedq.planner.files import Files
from vllm_mixedq.planner.menu import Offer, read_menu
from vllm_mixedq.planner.outline import UnitOutline
from vllm_mixedq.planner.problem import Picks, Problem
from vllm_mixedq.planner.scores import KL, STRATEGIES, Method, Scores, cached_path, data_digest, load_scores
from vllm_mixedq.recipes import parsing
from vllm_mixedq.recipes.parsing import RecipeSource, load_recipe
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.kernels import Machine
from vllm_mixedq.schemes.targets import parse_target

if TYPE_CHECKING:
    from vllm_mixedq.planner.model import Model

WINDOWS, LENGTH = 8, 256
ROUNDINGS = ("rtn", "clip", "gptq")
MEMORY_MODES = ("auto", "full", "multi_gpu", "low_memory", "offload")

StrPath = str | os.PathLike[str]

_logger = logging.getLogger("vllm.mixedq")


@dataclass(frozen=True)
class Plan:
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
    _problem: Problem = field(repr=False, compare=False)
    _picks: Picks = field(repr=False, compare=False)

    @property
    def recipe(self) -> dict[str, Any]:
        """The recipe as a mapping, for `hf_overrides`, `evaluate` or `quantize`."""
        return yaml.safe_load(self.text)

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """A path that ends in .json gets JSON, which has no comments."""
        path = Path(path).expanduser()
        output.require_writable(path, force)
        with output.replacing(path) as partial:
            is_json = path.suffix.lower() == ".json"
            partial.write_text(json.dumps(self.recipe, indent=1) + "\n" if is_json else self.text, "utf-8")

    def plot(self, path: StrPath, *, force: bool = False) -> None:
        """Draw damage against size, and a map of the layers' precision, as PNG, SVG or PDF."""
        from vllm_mixedq.planner import plot

        path = Path(path).expanduser()
        plot.require_drawable(path, force)
        plot.draw(self._problem, self._picks, path)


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
    strategy: str = KL,
    data: StrPath | None = None,
    windows: int = WINDOWS,
    length: int = LENGTH,
    memory: str = "auto",
    scores: StrPath | None = None,
    force: bool = False,
    trust_remote_code: bool = False,
    say: Callable[[str], None] = _logger.info,
) -> Plan:
    """Find the recipe with the least damage for one budget. The arguments are those of `mixedq plan`."""
    budget = read_budget(bits, size, max_kl, speedup)
    _require_one_of("rounding", rounding or "rtn", ROUNDINGS)
    _require_one_of("strategy", strategy, STRATEGIES)
    _require_one_of("memory", memory, MEMORY_MODES)
    if strategy != KL and (budget.kind == "max-kl" or data is not None):
        flag = "--max-kl" if data is None else "--data"
        raise MixedqError(f"--strategy {strategy} reads no text and predicts no KL. Leave out it, or {flag}.")
    schemes = read_menu(menu, is_for_export=portable or rounding == "gptq")
    start, loaded = _starting_recipe(recipe, rounding)
    chosen = parse_target(target) if target is not None else loaded.target or local_device()
    text_path = None if data is None else Path(data).expanduser()
    method = (
        Method(KL, data_digest(text_path) if text_path else None, windows, length)
        if strategy == KL
        else Method(strategy)
    )

    scorer = _Scorer(Files(model), method, text_path, trust_remote_code, say)
    saved = scorer.open(None if scores is None else Path(scores).expanduser(), force)
    machine = Machine(chosen, chosen, {}, True)
    resolver = Resolver(loaded, scorer.files.checkpoint, machine)
    offer = Offer(resolver, schemes, menu is None, rounding == "gptq", portable)
    problem = Problem(offer.choices(saved.outline), saved, offer.ties(saved.outline))
    if not any(choice.rule for choices in problem.choices.values() for choice in choices):
        raise MixedqError(
            f"every layer of {quoted(model)} is locked, by a rule of the recipe or by being quantized on disk, "
            "so there is nothing to plan. Start from the 16-bit model, or from fewer rules."
        )
    if budget.kind == "speedup":
        from vllm_mixedq.planner.speed import Clock

        problem.times, problem.unquantized_time = Clock(saved.outline, chosen).times(problem.choices)
    if budget.kind != "max-kl":
        problem.require_possible(budget)
    scorer.complete(problem, memory)
    return _finished(problem, budget, start, offer, rounding or loaded.defaults.rounding)


def _starting_recipe(source: RecipeSource, rounding: str | None) -> tuple[dict[str, Any], Recipe]:
    """Return it as written and as read, with the rounding that was asked for."""
    if source is None:
        start, loaded = dict[str, Any](), Recipe()
    else:
        document = parsing.open_document(source, "the inline recipe")
        loaded = load_recipe(source)
        start = {str(key).strip().lower(): value for key, value in document.data.items()}
    if rounding in ("rtn", "clip") and rounding != loaded.defaults.rounding:
        start = {**start, "rounding": rounding}
        loaded = load_recipe(start, loaded.source)
    return start, loaded


def _require_one_of(flag: str, value: str, known: Sequence[str]) -> None:
    if value not in known:
        raise MixedqError(f"unknown --{flag} {quoted(value)}.{did_you_mean(value, known)} Use {', '.join(known)}.")


@dataclass
class _Scorer:
    """Finds saved scores, and opens the model only for those that are lacking."""

    files: Files
    method: Method
    data: Path | None
    trust_remote_code: bool
    say: Callable[[str], None]
    _path: Path | None = None

    @functools.cached_property
    def _model(self) -> "Model":
        extras.require("accelerate")
        from vllm_mixedq.planner.scoring import open_model

        return open_model(self.files.source, self.trust_remote_code)

    def open(self, path: Path | None, force: bool) -> Scores:
        """A file that the user names is refused if it does not fit. Our own cache is just written again."""
        source, fingerprint = self.files.source, self.files.fingerprint()
        self._path = path or cached_path(fingerprint, self.method)
        try:
            if os.path.exists(self._path):
                return self._fitting(load_scores(self._path, source, fingerprint))
        except MixedqError:
            if path is not None and not force:
                raise
        if path is not None:
            output.require_writable(path, force)
        else:
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
        text = self.data.name if self.data else "the model's own text"
        return Scores(source, fingerprint, self.method, text, self._model.outline())

    def _fitting(self, saved: Scores) -> Scores:
        if saved.method != self.method:
            raise MixedqError(
                f"{printable(str(self._path))} was scored another way: by {printable(str(saved))}. Give the same "
                "--data, --windows, --length and --strategy, or another --scores, or --force to score again."
            )
        saved.model = self.files.source
        return saved

    def complete(self, problem: Problem, memory: str) -> None:
        lacking = problem.scores.lacking(problem.requests())
        if not lacking:
            self.say(f"using the scores in {printable(str(self._path))}")
            return
        from vllm_mixedq.planner.scoring import score

        score(self._model, problem.scores, lacking, self.data, memory, self._path, self.say)


def _finished(problem: Problem, budget: Budget, start: dict[str, Any], offer: Offer, rounding: str) -> Plan:
    picks, outline, scores = problem.solve(budget), problem.outline, problem.scores
    chosen = {unit: problem.choices[unit.name][picks[unit.name]] for unit in outline.units}
    resolved = problem.resolved(picks)
    bits, total_bytes = outline.bits(resolved), outline.total_bytes(resolved)
    kl = problem.damage(picks) if scores.method.strategy == KL else None
    flags = f"{budget} --target {offer.start.machine.target.name}" + " --portable" * offer.is_portable
    summary = [
        f"{scores.model}, planned for {flags}",
        f"{bits:.3f} bits a weight, and {size_text(total_bytes)} in all",
        f"scored by {scores}",
    ]
    if kl is not None:
        summary.append(f"predicted KL on that text: {kl:.3g}, with {rounding} rounding")
    speedup = share = None
    if budget.kind == "speedup":
        speedup, share = problem.spent(budget, picks), problem.measured_share(picks)
        summary.append(
            f"predicted decode speedup of the linear layers: {speedup:.2f}x, {share:.0%} of the time measured"
        )
    if offer.is_gptq:
        summary.append("planned for `mixedq quantize --rounding gptq`: rounded at load, it does worse")
    weights = {unit: choice.rule for unit, choice in chosen.items() if choice.rule}
    has_locks = bool(offer.start.recipe.rules) or len(weights) < len(outline.counted)
    text = recipe_text.write_recipe(summary, start, weights, has_locks, _remarks(problem, picks, list(weights)))
    warnings = [*map(str, offer.start.usage.unused()), *offer.warnings]
    warnings += [f"left out for some layers: {', '.join(names)} ({why})" for why, names in offer.left_out.items()]
    labels = {unit.name: choice.label for unit, choice in chosen.items()}
    return Plan(text, labels, bits, total_bytes, kl, speedup, share, summary, warnings, problem, picks)


def _remarks(problem: Problem, picks: Picks, units: Sequence[UnitOutline]) -> dict[str, str]:
    kinds = defaultdict(list)
    for unit in units:
        kinds[recipe_text.kind_of(unit)].append(unit)
    remarks, total = {}, problem.damage(picks) or 1.0
    for kind, members in kinds.items():
        own = {unit.name: picks[unit.name] for unit in members}
        size = sum(problem.choices[name][pick].size for name, pick in own.items())
        bits = 8 * size / sum(unit.num_weights for unit in members)
        remarks[kind] = f"{kind}: {bits:.2f} bits, and {problem.damage(own) / total:.0%} of the damage"
    return remarks
