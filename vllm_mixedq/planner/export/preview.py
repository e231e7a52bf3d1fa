"""A model as `quantize` would round it at its least effort, with no export written."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.planner.export.calibration.calibrator import CalibrationSettings, Calibrator
from vllm_mixedq.planner.export.calibration.gradient_files import scratch_errors
from vllm_mixedq.planner.export.effort import FAST
from vllm_mixedq.planner.export.rounding import RoundedLayer
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.model.units import MatrixPlans
from vllm_mixedq.utils.cache import cache_folder
from vllm_mixedq.utils.progress import with_progress

_TENSOR_FIELDS = ("codes", "scales", "zeros", "global_scales")


@contextlib.contextmanager
def rounded_by_gptq(model: Model, plans: MatrixPlans, tokens: Tensor) -> Iterator[None]:
    """Have `model` load the weights that GPTQ gives it on `tokens`, until the block ends. They wait on disk."""
    scratch, before = cache_folder("scratch"), (model.plans, model.cache_types, model.rounded)
    with contextlib.ExitStack() as cleanup:
        with scratch_errors(scratch):
            scratch.mkdir(parents=True, exist_ok=True)
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
        try:
            model.plans, model.cache_types, model.rounded = model.stored, {}, {}
            calibrator = Calibrator(model, plans, tokens, folder, CalibrationSettings(FAST))
            rounded: dict[Matrix, QuantizedWeight] = {}
            for layer_idx in with_progress(range(len(model.layers)), "Trying GPTQ"):
                calibrator.advance(layer_idx, done := RoundedLayer())
                rounded |= _on_disk(done.weights, folder / f"weights-{layer_idx}.pt")
            del calibrator
            model.plans, model.cache_types, model.rounded = plans, before[1], rounded
            yield
        finally:
            model.plans, model.cache_types, model.rounded = before


def _on_disk(weights: Mapping[Matrix, QuantizedWeight], path: Path) -> dict[Matrix, QuantizedWeight]:
    """Return the weights, with their tensors mapped from a file."""
    with scratch_errors(path.parent):
        torch.save([{name: getattr(weight, name) for name in _TENSOR_FIELDS} for weight in weights.values()], path)
    saved = torch.load(path, map_location="cpu", mmap=True)
    return {
        matrix: replace(weight, **tensors) for (matrix, weight), tensors in zip(weights.items(), saved, strict=True)
    }
