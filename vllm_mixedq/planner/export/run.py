"""Quantize a model as a recipe says, and write it as a compressed-tensors checkpoint."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import yaml

from vllm_mixedq import __version__
from vllm_mixedq.documents.files import MAX_FILE_BYTES, read_text
from vllm_mixedq.errors import MixedqError, RecipeError, UnsupportedError, printable, quoted
from vllm_mixedq.planner.data.sample_size import QUANTIZE_SAMPLES
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.data.sources import data_name
from vllm_mixedq.planner.export import checks, verdicts
from vllm_mixedq.planner.export.calibration import Calibrator, attention_of, needs_input_scale
from vllm_mixedq.planner.export.output_folder import COMPANIONS, OutputFolder, check_output
from vllm_mixedq.planner.export.replacement import RECIPE_FILE
from vllm_mixedq.planner.export.rounding import RoundedLayer, round_the_rest
from vllm_mixedq.planner.export.writer import CheckpointWriter
from vllm_mixedq.planner.model import sizes
from vllm_mixedq.planner.model.files import ModelFiles
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.units import MatrixPlans
from vllm_mixedq.recipes.parsing import RecipeSource, load_recipe
from vllm_mixedq.schemes.fallback import FallbackKind
from vllm_mixedq.schemes.targets import gpu, parse_target
from vllm_mixedq.utils import extras
from vllm_mixedq.utils.progress import with_progress

ExportRounding = Literal["rtn", "clip", "gptq"]

# It has every type that compressed-tensors stores but INT4 inputs. An older GPU falls back when it loads.
_WIDEST_TARGET = gpu(100)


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


def quantize(
    model: str | os.PathLike[str],
    recipe: RecipeSource,
    output: str | os.PathLike[str],
    *,
    rounding: ExportRounding | None = None,
    data: str | os.PathLike[str] | None = None,
    num_calibration_samples: int | None = None,
    max_seq_length: int | None = None,
    windows: int | None = None,
    length: int | None = None,
    target: str | None = None,
    kv_scales: bool = False,
    fold: bool = False,
    force: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Export:
    """Write `model` to the folder `output`. With no `rounding`, each layer has the recipe's.

    `windows` and `length` are other names for `num_calibration_samples` and `max_seq_length`.
    """
    sample_size = QUANTIZE_SAMPLES.overridden(
        num_calibration_samples=num_calibration_samples, max_seq_length=max_seq_length, windows=windows, length=length
    )
    if rounding not in (None, *get_args(ExportRounding)):
        raise RecipeError(f"unknown rounding {quoted(rounding)}. Use rtn, clip or gptq.")
    loaded = load_recipe(recipe)
    chosen = parse_target(target) if target else loaded.target or _WIDEST_TARGET
    folder = Path(output).expanduser()
    extras.require("accelerate")
    source = Model(ModelFiles(model, revision=revision, trust_remote_code=trust_remote_code))
    check_output(folder, source.files.folder, force)
    resolver = source.resolver(loaded, chosen, for_export=True)
    plans = source.resolve(resolver)
    warnings = [*map(str, resolver.usage.unused()), *resolver.warnings(), *_fallbacks(plans)]
    checks.require_exportable(source, plans, loaded.source)
    if kv_scales and not any(attention_of(source, layer_idx) for layer_idx in range(len(source.layers))):
        raise UnsupportedError(f"{quoted(model)} has no attention with plain keys and values. Leave out --kv-scales.")
    is_gptq = rounding == "gptq"
    needs_text = is_gptq or kv_scales or any(needs_input_scale(shards[0]) for shards in plans.values())
    if data is not None and not needs_text:
        raise MixedqError("nothing here is calibrated, so --data would not be read. Add --rounding gptq, or drop it.")

    if fold and not is_gptq:
        raise MixedqError("--fold is a step of GPTQ. Add --rounding gptq, or drop it.")

    note = f"Written by mixedq {__version__} with rounding {rounding or 'as below'}"
    text_name = "the model's own text" if data is None else printable(data_name(data))
    if needs_text:
        note += f", calibrated on {sample_size} of {text_name}"
    with OutputFolder(folder, sizes.total_bytes(source, plans), force=force) as out:
        out.write(RECIPE_FILE, f"# {note}. The checkpoint serves with no recipe.\n{_recipe_text(recipe)}")
        for path in {path for pattern in COMPANIONS for path in source.files.folder.glob(pattern) if path.is_file()}:
            out.copy(path)
        calibrator = None
        if needs_text:
            tokens = load_samples(source, data, sample_size)
            calibrator = Calibrator(source, plans, tokens, fit=is_gptq, fold=fold, kv_scales=kv_scales)
        writer = CheckpointWriter(source, plans, out)
        for layer_idx in with_progress([*range(len(source.layers) + source.num_draft_layers), None], "Quantizing"):
            done = (
                calibrator.advance(layer_idx)
                if calibrator and layer_idx in range(len(source.layers))
                else RoundedLayer()
            )
            round_the_rest(source, layer_idx, plans, "clip" if rounding == "gptq" else rounding, done)
            writer.add(layer_idx, done)
        writer.finish(kv_scales)
    warnings += out.warnings
    if calibrator and calibrator.unreached:
        warnings.append(
            f"no token reached {len(calibrator.unreached)} matrices, such as {quoted(calibrator.unreached[0])}, "
            "so they were rounded with `clip`. A larger --num-calibration-samples may reach them."
        )
    return Export(
        folder=folder,
        bits=sizes.bits_per_weight(source, plans),
        total_bytes=out.total_bytes,
        stock_refuses=verdicts.stock_refusals(source, plans),
        transformers_refuses=verdicts.transformers_refusals(source, plans),
        warnings=warnings,
    )


def _fallbacks(plans: MatrixPlans) -> list[str]:
    """Return a warning for each fallback that changes what is stored."""
    first_names: dict[str, str] = {}
    for matrix, shards in plans.items():
        for step in shards[0].fallbacks:
            if step.kind is not FallbackKind.KERNEL:
                first_names.setdefault(str(step), matrix.name)
    return [f"{step} (as in {quoted(name)})" for step, name in first_names.items()]


def _recipe_text(recipe: RecipeSource) -> str:
    """Return the recipe as the user wrote it, for the copy that goes in the folder."""
    if recipe is None:
        return "{}\n"
    if isinstance(recipe, Mapping):
        return yaml.safe_dump(json.loads(json.dumps(dict(recipe), default=str)), sort_keys=False)
    path = os.path.expanduser(recipe)
    if os.path.isfile(path):
        return read_text(Path(path), MAX_FILE_BYTES, RecipeError)
    if os.path.exists(path) and not os.path.isdir(path):
        return "# The recipe came through a pipe. config.json has each layer's scheme.\n"
    return f"{recipe}\n" if path.lstrip().startswith("{") else f"weight: {recipe}\n"
