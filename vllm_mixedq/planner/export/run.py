"""Quantize a model as a recipe says, and write it as a compressed-tensors checkpoint."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import torch
from torch import Tensor

from vllm_mixedq import __version__
from vllm_mixedq.checkpoints.kv_cache import cache_config
from vllm_mixedq.errors import MixedqError, RecipeError, UnsupportedError, printable, quoted
from vllm_mixedq.planner.data.sample_size import QUANTIZE_SAMPLES, SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.data.sources import DataSource, calibration_data, data_name
from vllm_mixedq.planner.export import checks, verdicts
from vllm_mixedq.planner.export.calibration.calibrator import CalibrationSettings
from vllm_mixedq.planner.export.calibration.static_scales import attention_of, needs_input_scale
from vllm_mixedq.planner.export.config import export_config
from vllm_mixedq.planner.export.effort import read_effort
from vllm_mixedq.planner.export.estimate import estimate_quantize
from vllm_mixedq.planner.export.folder import model_card, recipe_copy
from vllm_mixedq.planner.export.folder.companions import companion_files
from vllm_mixedq.planner.export.folder.output_folder import OutputFolder, check_output
from vllm_mixedq.planner.export.folder.replacement import RECIPE_FILE
from vllm_mixedq.planner.export.layers import write_layers
from vllm_mixedq.planner.model import sizes
from vllm_mixedq.planner.model.costs.estimate import RunEstimate
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.planner.model.source.fingerprint import content_fingerprint
from vllm_mixedq.planner.model.units import MatrixPlans
from vllm_mixedq.recipes.parsing import RecipeSource, load_recipe
from vllm_mixedq.schemes.deployment import read_target
from vllm_mixedq.schemes.kv_cache import NONE
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.targets import parse_target
from vllm_mixedq.utils import extras
from vllm_mixedq.utils.cache import json_digest
from vllm_mixedq.utils.messages import Messages
from vllm_mixedq.utils.spellings import tp_size

ExportRounding = Literal["rtn", "clip", "mse", "gptq"]

# It has every type that compressed-tensors stores but INT4 inputs. An older GPU falls back when it loads.
_WIDEST_TARGET = parse_target("sm100")


@dataclass(frozen=True)
class Export:
    """The result of `quantize`."""

    folder: Path
    bits: float
    total_bytes: int
    stock_refuses: dict[str, str]
    """The layers that vLLM does not load without this plugin, each with the reason."""
    transformers_refuses: dict[str, str]
    warnings: list[str]
    estimate: RunEstimate | None = None
    """The time and memory that the run was expected to take."""


# GPTQ needs gradients, whatever mode the caller is in.
@torch.inference_mode(False)
def quantize(
    model: str | os.PathLike[str],
    recipe: RecipeSource,
    output: str | os.PathLike[str],
    *,
    rounding: ExportRounding | None = None,
    data: DataSource | None = None,
    blend: float | None = None,
    effort: str | None = None,
    num_calibration_samples: int | None = None,
    max_seq_length: int | None = None,
    windows: int | None = None,
    length: int | None = None,
    target: str | None = None,
    gpu: str | None = None,
    tensor_parallel_size: int | None = None,
    tp: int | None = None,
    kv_scales: bool = False,
    fold: bool = False,
    force: bool = False,
    dry_run: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    say: Callable[[str], None] | None = None,
) -> Export:
    """Write `model` to the folder `output`. With no `rounding`, each layer has the recipe's.

    With `dry_run`, nothing is written, and the result says what would be. Notes and warnings go to `say`, or the log.
    `windows`, `length` and `tp` are other names for the three arguments before them.
    """
    settings = CalibrationSettings(read_effort(effort), fold=fold, kv_scales=kv_scales)
    data, is_default_count = calibration_data(data, blend), num_calibration_samples is None and windows is None
    tp = tp_size(tensor_parallel_size=tensor_parallel_size, tp=tp)
    if rounding not in (None, *get_args(ExportRounding)):
        raise RecipeError(f"unknown rounding {quoted(rounding)}. Use rtn, clip, mse or gptq.")
    loaded, recipe_text, messages = load_recipe(recipe), recipe_copy.recipe_text(recipe), Messages(say)
    chosen = read_target(gpu=gpu, target=target or None) or loaded.target or _WIDEST_TARGET
    folder = Path(output).expanduser()
    extras.require("accelerate")
    source = Model(ModelFiles(model, revision=revision, trust_remote_code=trust_remote_code, headers_only=dry_run))
    if not dry_run:
        check_output(folder, source.files.folder, force)
    resolver = source.resolver(loaded, chosen, for_export=True)
    plans, cache_types = checks.export_plans(source, resolver, rounding, messages), source.resolve_cache(resolver)
    fitted = {matrix for matrix, shards in plans.items() if shards[0].is_gptq}
    if not fitted and rounding is None and recipe_copy.was_planned_for_gptq(recipe_text):
        messages.warn(f"{loaded.source} was planned for GPTQ, and does not ask for it. Add `rounding: gptq` to it.")
    needs_text = bool(fitted) or kv_scales or any(needs_input_scale(shards[0]) for shards in plans.values())
    if kv_scales and not any(attention_of(source, layer_idx) for layer_idx in range(len(source.layers))):
        raise UnsupportedError(f"{quoted(model)} has no attention with plain keys and values. Leave out --kv-scales.")
    if data is not None and not needs_text and rounding != "gptq":
        raise MixedqError("nothing here is calibrated, so --data would not be read. Add --rounding gptq, or drop it.")
    if fold and not fitted and rounding != "gptq":
        raise MixedqError("--fold is a step of GPTQ. Add --rounding gptq, or drop it.")
    if effort is not None and not fitted and rounding != "gptq":
        raise MixedqError("--effort is that of GPTQ. Add --rounding gptq, or drop it.")
    sample_size = (settings.effort.samples if fitted else QUANTIZE_SAMPLES).overridden(
        num_calibration_samples=num_calibration_samples, max_seq_length=max_seq_length, windows=windows, length=length
    )
    estimate = estimate_quantize(
        source, plans, sample_size, effort=settings.effort, is_calibrated=needs_text, data=data
    )
    export = Export(
        folder=folder,
        bits=sizes.bits_per_weight(source, plans),
        total_bytes=sizes.total_bytes(source, plans),
        stock_refuses=verdicts.stock_refusals(source, plans, tp),
        transformers_refuses=verdicts.transformers_refusals(source, plans),
        warnings=messages.warnings,
        estimate=estimate,
    )
    if dry_run:
        return export

    companions, base = companion_files(source.files), model_card.describe_base(source.files)
    messages.warn(*companions.warnings, *base.warnings)
    for line in estimate.lines():
        messages.say(line)
    tokens = None
    if needs_text:
        tokens = load_samples(source, data, sample_size, at_most=is_default_count, say=messages.say, warn=messages.warn)
    facts = model_card.CardFacts(
        base=base,
        weights_by_scheme=_weights_by_scheme(plans),
        bits=export.bits,
        total_bytes=export.total_bytes,
        rounding=_roundings(plans) + (f" with {settings.flags}" if fitted else ""),
        text=None if tokens is None else "the model's own text" if data is None else data_name(data),
        samples=None if tokens is None else str(SampleSize(*tokens.shape)),
        stock_refuses=export.stock_refuses,
        transformers_refuses=export.transformers_refuses,
        tensor_parallel_size=tp,
        licence_files=companions.licence_files,
        serve_flags=["--trust-remote-code"] if trust_remote_code else [],
    )
    key = _run_key(source, plans, tokens, settings)
    with OutputFolder(folder, export.total_bytes, key=key, force=force, messages=messages) as out:
        for name, path in companions.paths.items():
            out.copy(name, path)
        write_layers(source, plans, tokens, settings, out, messages)
        out.write(RECIPE_FILE, f"# {_how_written(facts)}\n{recipe_copy.without_predictions(recipe_text)}")
        out.write(model_card.README, model_card.render(replace(facts, total_bytes=out.progress.total_bytes)))
        config = export_config(source, plans, has_kv_scales=kv_scales)
        if cache_types and (loaded.kv_cache or set(cache_types.values()) != {NONE}):
            config["quantization_config"] |= cache_config(cache_types)
        out.finish(config)
    return replace(export, total_bytes=out.progress.total_bytes, warnings=messages.warnings)


def _run_key(model: Model, plans: MatrixPlans, tokens: Tensor | None, settings: CalibrationSettings) -> str:
    """Return a hash of everything that an export's tensors depend on."""
    schemes = [
        (matrix.name, plan.scheme_names, plan.rounding, plan.is_gptq)
        for matrix, shards in plans.items()
        for plan in shards
    ]
    text = None if tokens is None else [tokens.shape, hashlib.sha256(tokens.numpy().tobytes()).hexdigest()]
    return json_digest([__version__, content_fingerprint(model.files), schemes, text, settings])


def _weights_by_scheme(plans: MatrixPlans) -> Counter[str]:
    counts: Counter[str] = Counter()
    for matrix, (plan, *_) in plans.items():
        name = name_of(plan.weight) if plan.weight else "16-bit"
        counts[name + (f" with {name_of(plan.input)} activations" if plan.input else "")] += matrix.rows * matrix.cols
    return counts


def _roundings(plans: MatrixPlans) -> str:
    """Return the roundings that are really used."""
    rounded = (plan for plan, *_ in plans.values() if plan.weight and not plan.is_as_stored)
    return (
        " and ".join(
            sorted(
                {"gptq" if plan.is_gptq else plan.rounding for plan in rounded}, key=lambda name: (name != "gptq", name)
            )
        )
        or "none"
    )


def _how_written(facts: model_card.CardFacts) -> str:
    note = f"Written by mixedq {__version__} with rounding {facts.rounding}"
    note += f", calibrated on {facts.samples} of {printable(facts.text)}" if facts.text else ""
    return f"{note}. The checkpoint serves with no recipe."
