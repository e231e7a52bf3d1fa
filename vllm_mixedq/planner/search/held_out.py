"""Run recipes on text that their scores did not see, a decoder layer at a time, and estimate what that takes."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.data.sources import CalibrationData, DataError, DataSource, data_name
from vllm_mixedq.planner.data.text_cost import run_estimate, text_cost
from vllm_mixedq.planner.evaluation.divergence import at_the_head
from vllm_mixedq.planner.export.effort import FAST
from vllm_mixedq.planner.export.estimate import estimate_quantize
from vllm_mixedq.planner.export.preview import rounded_by_gptq
from vllm_mixedq.planner.model.costs.estimate import RunEstimate
from vllm_mixedq.planner.model.costs.shapes import ModelShape
from vllm_mixedq.planner.model.costs.work import Step, Work
from vllm_mixedq.planner.model.forward import MAX_LOGITS_AT_ONCE, TOKENS_PER_BATCH, last_hidden_states
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.memory import return_freed_memory
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.schemes.targets import Target

MAX_SAMPLES = 16
# So many times the samples are cut from the data, since those that overlap the calibration's are dropped.
_SPARE = 4
_MIN_OVERLAP = 4
_NUM_RECIPES = 2


class HeldOutRun:
    """`data` and `size` are those of the calibration."""

    def __init__(self, base: Model, data: CalibrationData | None, size: SampleSize, target: Target) -> None:
        self._base, self._data, self._target = base, data, target
        self._source = data.source if data else None
        self._calibration_size, self._size = size, size._replace(num_samples=min(size.num_samples, MAX_SAMPLES))

    def kl_windows(self, recipes: Mapping[str, Recipe], say: Callable[[str], None]) -> list[list[float]]:
        """Return each named recipe's KL on each held-out sample."""
        base, calibration = self._base, None
        if self._source is not None or any(recipe.defaults.is_gptq for recipe in recipes.values()):
            calibration = load_samples(base, self._data, self._calibration_size, say=_ignore, warn=_ignore)
        if self._source is None or calibration is None:
            tokens = load_samples(base, None, self._size, held_out=True, say=say)
        else:
            tokens = self._unused_samples(self._source, calibration)
        return_freed_memory()
        base_hidden, model, found = last_hidden_states(base, tokens, "Measuring the base model"), Model(base.files), []
        for name, recipe in recipes.items():
            resolver = model.resolver(recipe, self._target)
            model.plans, model.cache_types = model.resolve(resolver), model.resolve_cache(resolver)
            with contextlib.ExitStack() as stack:
                if calibration is not None and recipe.defaults.is_gptq:
                    stack.enter_context(rounded_by_gptq(model, model.plans, calibration))
                hidden = last_hidden_states(model, tokens, f"Measuring {name}")
                divergence = at_the_head(base, model, tokens=tokens, base_hidden=base_hidden, hidden=hidden)
            found.append(divergence.kl_windows())
        return found

    def _unused_samples(self, source: DataSource, calibration: Tensor) -> Tensor:
        """Return evenly spaced samples of the data that overlap none of the calibration's."""
        count, length = self._size
        size = SampleSize(_SPARE * len(calibration), length)
        spare = load_samples(self._base, source, size, at_most=True, say=_ignore, warn=_ignore)
        # The first token of each may have been put there.
        used = calibration[:, 1:].tolist()
        unused = spare[[not any(overlap(own, other) for other in used) for own in spare[:, 1:].tolist()]]
        if len(unused) < min(2, count):
            raise DataError(f"{data_name(source)} is too short to hold any text out. Give three times as much")
        return unused[torch.linspace(0, len(unused) - 1, min(count, len(unused))).round().long()]

    def estimate(self, start: Recipe) -> RunEstimate:
        """Return what `kl_windows` takes for two recipes that round as `start` does."""
        model, (count, length) = self._base, self._size
        shape, work, num_tokens = ModelShape(model), Work(), count * length
        passes, rounding = 1 + _NUM_RECIPES, Step.RTN if start.defaults.rounding == "rtn" else Step.CLIP
        work.add_loading(shape.outside, times=passes + 2 * _NUM_RECIPES, from_disk=passes + 2 * _NUM_RECIPES)
        work[Step.MATMUL] += _NUM_RECIPES * 4 * num_tokens * shape.vocab_size * shape.hidden_size
        work[Step.ELEMENTWISE] += _NUM_RECIPES * 4 * num_tokens * shape.vocab_size
        for layer in shape.layers:
            work.add_loading(layer, times=passes, from_disk=passes)
            work.add_passes(layer, length, num_tokens, -(-num_tokens // TOKENS_PER_BATCH), passes)
            if not start.defaults.is_gptq:
                work[rounding] += _NUM_RECIPES * layer.num_weights
            work[Step.DEQUANTIZE] += _NUM_RECIPES * layer.num_weights
        batch = min(num_tokens, max(1, TOKENS_PER_BATCH // length) * length)
        logits = min(length, max(32, MAX_LOGITS_AT_ONCE // shape.vocab_size)) * shape.vocab_size
        steps = [2 * shape.outside.loaded_bytes(4) + max(shape.outside.loading_bytes(), 4 * 3 * logits)]
        steps += [
            one.loaded_bytes(4) + max(one.loading_bytes(), 2 * batch * one.graph_values(length)) for one in shape.layers
        ]
        peak = max(steps) + 4 * 3 * num_tokens * shape.hidden_size
        loading = 2 * max(layer.loading_bytes() for layer in (shape.outside, *shape.layers))
        text = text_cost(model, shape, self._size, has_data=self._source is not None, data=self._source, held_out=True)
        own = run_estimate(model, text, work, (peak, None) if model.device.type == "cpu" else (loading, peak))
        if not start.defaults.is_gptq:
            return own
        gptq = self._estimate_gptq(shape)
        return own.with_optional(gptq, "GPTQ") if gptq.fits else gptq

    def _estimate_gptq(self, shape: ModelShape) -> RunEstimate:
        """Return what GPTQ takes for both recipes, which hardly depends on their schemes."""
        model, size, data = self._base, self._calibration_size, self._data
        plans = model.resolve(model.resolver(load_recipe({"weight": "int4_g128", "rounding": "gptq"}), self._target))
        once = estimate_quantize(model, plans, size, effort=FAST, is_calibrated=True, data=data)
        # Scoring has paid for the text.
        text = text_cost(model, shape, size, has_data=data is not None, data=data)
        return replace(once, seconds=_NUM_RECIPES * (once.seconds - text.seconds))


def overlap(first: list[int], second: list[int]) -> bool:
    """Say whether two samples may be cut from one passage: the end of either is the start of the other."""
    starts = range(max(1, len(first) - _MIN_OVERLAP + 1))
    return any(
        left[start] == right[0] and left[start:] == right[: len(left) - start]
        for left, right in ((first, second), (second, first))
        for start in starts
    )


def _ignore(_: str) -> None:
    """Drop a note about the data, which scoring has given already."""
