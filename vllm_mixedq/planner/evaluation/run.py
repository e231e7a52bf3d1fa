"""`evaluate` and `compare`: from the user's models, recipes and texts to their rows."""

import itertools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from vllm_mixedq.errors import MixedqError, RecipeError, printable, quoted
from vllm_mixedq.kernels.machine import detect_target
from vllm_mixedq.planner.data.sample_size import EVAL_SAMPLES
from vllm_mixedq.planner.data.sources import DataSource
from vllm_mixedq.planner.evaluation.by_layer import damage_by_layer, require_same_layers
from vllm_mixedq.planner.evaluation.divergence import Divergence, measure
from vllm_mixedq.planner.evaluation.results import Comparison, Evaluation, LayerDamage
from vllm_mixedq.planner.evaluation.text import EvaluationText
from vllm_mixedq.planner.model import sizes
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.outline import rule_warnings
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.recipes.kv_cache import cache_setting
from vllm_mixedq.recipes.parsing import RecipeSource, load_recipe
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.schemes.deployment import read_target
from vllm_mixedq.schemes.kv_cache import NONE
from vllm_mixedq.schemes.targets import Target
from vllm_mixedq.utils import extras
from vllm_mixedq.utils.messages import Messages

StrPath = str | os.PathLike[str]

DEFAULT_BASELINE = "int4_g128"
_MAX_INLINE_NAME = 48
# The layers' estimates are not to be trusted if their sum is further than this factor from the measured KL.
_MAX_MISMATCH = 2


@dataclass
class _Row:
    """A model with a recipe applied, which is still to be run."""

    name: str
    model: Model
    target: Target
    warnings: list[str] = field(default_factory=list)

    @staticmethod
    def of(name: str, files: ModelFiles, recipe: Recipe, target: Target) -> "_Row":
        model = Model(files)
        resolver = model.resolver(recipe, target)
        model.plans, model.cache_types = model.resolve(resolver), model.resolve_cache(resolver)
        return _Row(name, model, target, [*rule_warnings(resolver), *resolver.warnings(), *model.warnings()])


def evaluate(
    model: StrPath,
    recipe: RecipeSource = None,
    *,
    base: StrPath | None = None,
    target: str | None = None,
    gpu: str | None = None,
    data: DataSource | Sequence[DataSource] | None = None,
    by_layer: bool = False,
    num_calibration_samples: int | None = None,
    max_seq_length: int | None = None,
    windows: int | None = None,
    length: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    say: Callable[[str], None] | None = None,
) -> Evaluation:
    """Compare `model`, as the engine would serve it on `target`, with `base`: by default, `model` as stored.

    `revision` is that of `model`. Notes and warnings go to `say`, or the log.
    `windows` and `length` are other names for `num_calibration_samples` and `max_seq_length`.
    """
    return compare(
        [model],
        [recipe],
        base=base,
        target=target,
        gpu=gpu,
        data=data,
        by_layer=by_layer,
        num_calibration_samples=num_calibration_samples,
        max_seq_length=max_seq_length,
        windows=windows,
        length=length,
        revision=revision,
        trust_remote_code=trust_remote_code,
        say=say,
    ).rows[0]


def compare(
    models: StrPath | Sequence[StrPath],
    recipes: RecipeSource | Sequence[RecipeSource] = None,
    *,
    base: StrPath | None = None,
    baseline: RecipeSource = "auto",
    target: str | None = None,
    gpu: str | None = None,
    data: DataSource | Sequence[DataSource] | None = None,
    by_layer: bool = False,
    num_calibration_samples: int | None = None,
    max_seq_length: int | None = None,
    windows: int | None = None,
    length: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    say: Callable[[str], None] | None = None,
) -> Comparison:
    """Evaluate each of `models` under each of `recipes`, on the same samples, against one pass of `base`.

    With a `base` and no recipes, each model is taken as it is stored, even in 16 bits.
    `baseline` is a recipe for the base, which gets the last row. "auto" is int4_g128 if there are several rows, and
    None or "none" leaves it out. The other arguments are those of `evaluate`.
    """
    size = EVAL_SAMPLES.overridden(
        num_calibration_samples=num_calibration_samples, max_seq_length=max_seq_length, windows=windows, length=length
    )
    sources, written, messages = _listed(models), _listed(recipes) or [None], Messages(say)
    _require_one_base(sources, base, revision)
    is_as_stored = base is not None and not _listed(recipes)
    loaded = [load_recipe("stored" if is_as_stored else recipe) for recipe in written]
    asked = read_target(gpu=gpu, target=target)
    extras.require("accelerate")
    files = [ModelFiles(source, revision=revision, trust_remote_code=trust_remote_code) for source in sources]
    rows = [
        _Row.of(_name(own, source, len(files)), own, recipe, asked or recipe.target or detect_target())
        for own, (source, recipe) in itertools.product(files, zip(written, loaded, strict=True))
    ]
    if base is not None and written == [None] and not (is_as_stored or files[0].checkpoint.is_quantized):
        messages.say(
            "with no recipe, a 16-bit model is served in fp8_block. To measure it as it is, add --recipe stored."
        )
    reference = Model(files[0] if base is None else ModelFiles(base, trust_remote_code=trust_remote_code))
    if baseline == "auto" and len(rows) > 1 and (base is not None or DEFAULT_BASELINE not in written):
        try:
            rows.append(_baseline(DEFAULT_BASELINE, reference.files, asked, rows[0].target))
        except RecipeError as failure:
            messages.warn(f"there is no baseline, since the base cannot be served in {DEFAULT_BASELINE}: {failure}")
    elif baseline not in ("auto", "none", None):
        rows.append(_baseline(baseline, reference.files, asked, rows[0].target))
    for row in rows:
        messages.warn(*(f"{row.name}: {text}" if rows[1:] else text for text in row.warnings))
        _require_comparable(reference, row.model, by_layer=by_layer)
    if base is None and any(plans[0].storage for plans in reference.stored.values()):
        if written == [None]:
            raise MixedqError(
                f"{quoted(sources[0])} is already quantized, so it cannot be its own base. "
                "Give the 16-bit model as --base, or the one that it was made from, or give a --recipe to measure."
            )
        warning = "the base is the quantized checkpoint as stored. Give the 16-bit model as --base, if there is one."
        messages.warn(warning)
        for row in rows:
            row.warnings.append(warning)
    text = EvaluationText.load(reference, _listed(data), size, messages.say)
    results = _run(reference, rows, text, messages, by_layer=by_layer)
    return Comparison(reference.files.source, results, messages.warnings)


def _listed(values: Any) -> list[Any]:
    """Return an argument that takes one value or several as a list."""
    if values is None:
        return []
    return [values] if isinstance(values, str | os.PathLike | Mapping) else list(values)


def _require_one_base(models: Sequence[StrPath], base: StrPath | None, revision: str | None) -> None:
    if not models:
        raise MixedqError("there is nothing to evaluate. Give at least one model.")
    if len(models) > 1 and base is None:
        raise MixedqError("several models need one to be compared with. Give the model that they came from as --base.")
    if len(models) > 1 and revision is not None:
        raise MixedqError("--revision is that of a single model. Download each revision, and give the folders.")


def _require_comparable(base: Model, model: Model, *, by_layer: bool) -> None:
    if base.head.rows != model.head.rows:
        raise MixedqError(
            f"{quoted(base.files.source)} has {base.head.rows} tokens and {quoted(model.files.source)} has "
            f"{model.head.rows}, so their predictions cannot be compared. Give as --base the model that was quantized."
        )
    if by_layer:
        require_same_layers(base, model)


def _name(files: ModelFiles, recipe: RecipeSource, num_models: int) -> str:
    if recipe is None:
        return printable(files.source)
    name = json.dumps(dict(recipe), default=str) if isinstance(recipe, Mapping) else os.fspath(recipe)
    if name.lstrip().startswith("{") and len(name) > _MAX_INLINE_NAME:
        name = f"{name[:_MAX_INLINE_NAME]}..."
    return printable(name if num_models == 1 else f"{files.source} with {name}")


def _baseline(source: RecipeSource, base: ModelFiles, asked: Target | None, first: Target) -> _Row:
    recipe = load_recipe(source)
    return _Row.of(f"{_name(base, source, 1)} (baseline)", base, recipe, asked or recipe.target or first)


def _run(
    base: Model, rows: Sequence[_Row], text: EvaluationText, messages: Messages, *, by_layer: bool
) -> list[Evaluation]:
    try:
        found = measure(base, [(row.name, row.model) for row in rows], text.tokens)
        layers = damage_by_layer(base, [row.model for row in rows], text.tokens) if by_layer else None
    except torch.OutOfMemoryError:
        fix = "Use a smaller --max-seq-length" + (", or leave out --by-layer" if by_layer else "")
        raise MixedqError(f"the device ran out of memory. {fix}.") from None
    results = []
    for number, (row, own) in enumerate(zip(rows, found, strict=True)):
        if layers and (warning := _mismatch(layers[number], own.kl.mean().item())):
            messages.warn(f"{row.name}: {warning}" if rows[1:] else warning)
            row.warnings.append(warning)
        results.append(_result(row, text, own, found[0].kl if number else None, layers[number] if layers else None))
    return results


def _mismatch(layers: Sequence[LayerDamage], kl: float) -> str | None:
    total = sum(layer.kl for layer in layers)
    if kl / _MAX_MISMATCH <= total <= kl * _MAX_MISMATCH:
        return None
    return (
        f"the layers' estimates add up to {total:.3g}, and the measured KL is {kl:.3g}, so do not rely on them. That "
        "happens where the damage is large, where layers undo each other's errors, and in a rotated model."
    )


def _result(
    row: _Row, text: EvaluationText, own: Divergence, first: Tensor | None, layers: list[LayerDamage] | None
) -> Evaluation:
    model = row.model
    return Evaluation(
        **vars(text.overall(own.kl, first)),
        top1=own.agrees.double().mean().item(),
        ppl=own.loss.double().mean().exp().item(),
        base_ppl=own.base_loss.double().mean().exp().item(),
        bits=sizes.bits_per_weight(model, model.plans),
        total_bytes=sizes.total_bytes(model, model.plans),
        target=row.target.name,
        tokens=own.kl.numel(),
        warnings=list(dict.fromkeys(row.warnings)),
        kv_cache=cache_setting(model.cache_types) if model.cache_types else NONE,
        name=row.name,
        kl_p99=float(numpy.percentile(own.kl.numpy(), 99)),
        worst=text.worst(own.kl),
        kinds=text.by_kind(own.kl, first),
        positions=text.by_position(own.kl, first),
        by_layer=layers,
    )
