"""A decoder layer's run in the unquantized model: what the quantized one is refitted to, and its largest values."""

import enum
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.planner.export.calibration.statistics import stream_shares
from vllm_mixedq.planner.export.calibration.tracing import LayerTrace, trace_layer
from vllm_mixedq.planner.model.calls import SampleBatch
from vllm_mixedq.planner.model.forward import require_finite_states
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.units import Unit


class Aim(enum.Enum):
    """What of the unquantized model a unit is refitted to give."""

    STREAM = "the residual stream once the unit's output is added, which also repairs its drift"
    OUTPUT = "the unit's output"
    INPUT = "the same, known by the unit's input where that is the smaller"


class Wanted(NamedTuple):
    """The output that a unit should give for a batch, and how much each token's error counts, if that is known."""

    output: Tensor
    shares: Tensor | None


class Reference:
    """Runs a loaded layer, and replaces each of `batches` with what comes out. Only `fitted` units get targets."""

    def __init__(
        self, model: Model, layer_idx: int, batches: list[SampleBatch], fitted: Collection[Unit], *, with_kv: bool
    ) -> None:
        self.aims: dict[Unit, Aim] = {}
        self.targets: dict[Unit, list[Tensor]] = {}
        """For each batch, `[tokens, width]`."""
        self.largest_inputs: dict[Unit, Tensor] = {}
        self.largest_kv = torch.zeros(2, device=model.device)
        for number, batch in enumerate(batches):
            trace, batches[number] = trace_layer(model, layer_idx, batch, with_kv)
            require_finite_states(model, batches[number].hidden, f"decoder layer {layer_idx}")
            if not number:
                self.order, self.norms, self._additions = list(trace.order), trace.norms, trace.additions
                self.aims = {unit: aim for unit in fitted if (aim := _aim_of(unit, trace))}
            for unit in self.aims:
                self.targets.setdefault(unit, []).append(self._target_of(unit, trace).to(model.matmul_dtype))
            for unit, largest in trace.largest_inputs.items():
                self.largest_inputs[unit] = largest.maximum(self.largest_inputs.get(unit, largest))
            if trace.largest_kv is not None:
                self.largest_kv = self.largest_kv.maximum(torch.stack(trace.largest_kv))

    def _target_of(self, unit: Unit, trace: LayerTrace) -> Tensor:
        if self.aims[unit] is Aim.STREAM:
            return trace.states[self._additions[unit][0] + 1]
        return (trace.outputs if self.aims[unit] is Aim.OUTPUT else trace.inputs)[unit]

    def wanted(self, unit: Unit, batch_idx: int, states: list[Tensor]) -> Wanted:
        """Return what a unit that does not aim at its input should put out, given the quantized stream so far."""
        target = self.targets[unit][batch_idx].float()
        if self.aims[unit] is Aim.OUTPUT:
            return Wanted(target, None)
        state, multiplier = self._additions[unit]
        return Wanted((target - states[state]).div_(multiplier), stream_shares(target))


def _aim_of(unit: Unit, trace: LayerTrace) -> Aim | None:
    if unit in trace.additions:
        return Aim.STREAM
    if unit in trace.outputs and (unit.num_experts or unit.rows < unit.cols):
        return Aim.OUTPUT
    return Aim.INPUT if unit in trace.inputs else None
