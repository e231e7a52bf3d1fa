"""Calibrate a model on text, a decoder layer at a time. For GPTQ the text runs through it unquantized and quantized."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.planner.export.calibration.folding import fold_sources
from vllm_mixedq.planner.export.calibration.gradient_files import GradientFiles
from vllm_mixedq.planner.export.calibration.group_rounding import GroupRounder
from vllm_mixedq.planner.export.calibration.layer_fit import LayerFit
from vllm_mixedq.planner.export.calibration.reference import Reference
from vllm_mixedq.planner.export.calibration.static_scales import add_static_scales, attention_of
from vllm_mixedq.planner.export.effort import Effort
from vllm_mixedq.planner.export.rounding import RoundedLayer
from vllm_mixedq.planner.model import memory
from vllm_mixedq.planner.model.forward import start_batches
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.modules import PresortedExperts
from vllm_mixedq.planner.model.units import MatrixPlans, Unit
from vllm_mixedq.schemes.schema import ceil_div

_PROBE_TOKENS = 8


def tokens_per_batch(model: Model) -> int:
    """Return about how many tokens run together. A CPU gains from activations that fit its cache."""
    return max(1, (2048 if model.device.type == "cpu" else 8192) // ceil_div(copies_of_a_token(model), 4))


def copies_of_a_token(model: Model) -> int:
    """Return how many copies of the stream a layer makes for its experts."""
    return max((len(m.matrices) for m in model.layers.modules() if isinstance(m, PresortedExperts)), default=1)


def needs_gradients(unit: Unit, effort: Effort) -> bool:
    """Experts take nothing from the gradients but their down projections' Fisher matrix."""
    return not unit.num_experts or effort.num_row_blocks > 1


def num_gradient_samples(effort: Effort, num_samples: int, seq_length: int) -> int:
    return min(num_samples, max(1, effort.gradient_tokens // seq_length))


class CalibrationSettings(NamedTuple):
    effort: Effort
    fold: bool = False
    kv_scales: bool = False

    @property
    def flags(self) -> str:
        """Those of GPTQ, as they are typed."""
        return f"--effort {self.effort.name}" + (" --fold" if self.fold else "")


class Calibrator:
    """Runs the calibration samples through a model. Call `advance` for each decoder layer in order.

    It keeps files in the folder `scratch`.
    """

    def __init__(
        self, model: Model, plans: MatrixPlans, tokens: Tensor, scratch: Path, settings: CalibrationSettings
    ) -> None:
        self._model, self._plans = model, plans
        self._effort, self._fold, self._kv_scales = settings
        self._fitted = {unit for unit in model.units if any(plans[matrix][0].is_gptq for matrix in unit.matrices)}
        # The first samples are the ones with gradients, and must come from all over the text.
        tokens = tokens[torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))]
        with_gradients = tokens[: num_gradient_samples(self._effort, *tokens.shape)]
        units = {unit for unit in self._fitted if needs_gradients(unit, self._effort)}
        with_fisher = self._effort.num_row_blocks > 1
        self._gradients = GradientFiles(model, units, with_gradients, scratch, with_fisher=with_fisher)
        with model.loaded(None):
            reference = start_batches(model, tokens, tokens_per_batch(model))
            probe = [model.start(tokens[:1, :_PROBE_TOKENS])]
        self._batches = {"reference": reference, "probe": probe, "quantized": list(reference) if self._fitted else []}

    def state(self) -> dict[str, Any]:
        """Return all that `restore` needs to go on from the next layer."""
        batches = {name: [(batch.hidden, batch.state) for batch in own] for name, own in self._batches.items()}
        return {"batches": batches, "gradients": dict(self._gradients.digests)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._gradients.digests = state["gradients"]
        for name, saved in state["batches"].items():
            self._batches[name] = [
                replace(batch, hidden=hidden.to(self._model.device), state=handed_on)
                for batch, (hidden, handed_on) in zip(self._batches[name], saved, strict=True)
            ]

    @torch.no_grad()
    def advance(self, layer_idx: int, done: RoundedLayer) -> None:
        """Calibrate the next decoder layer, and add its weights and scales to `done`."""
        model, plans, (probe,) = self._model, self._plans, self._batches["probe"]
        fitted = [unit for unit in model.units_in(layer_idx) if unit in self._fitted]
        has_kv = self._kv_scales and attention_of(model, layer_idx) is not None
        with model.multiplying_quickly() if self._fitted else contextlib.nullcontext():
            self._gradients.discard_before(layer_idx)
            gradients = self._gradients.of(layer_idx)
            with model.loaded(layer_idx):
                reference = Reference(model, layer_idx, self._batches["reference"], fitted, with_kv=has_kv)
                add_static_scales(model, plans, layer_idx, reference, done, has_kv=has_kv)
                if self._fitted:
                    sources = fold_sources(model, plans, layer_idx, probe, reference) if self._fold else {}
                    self._batches["probe"] = [model.advance(layer_idx, probe) if self._fold else probe]
                    rounder = GroupRounder(model, plans, gradients, self._effort, done)
                    LayerFit(rounder, layer_idx, self._batches["quantized"], reference, sources).run()
        memory.return_freed_memory()
