"""Watch one decoder layer run, to learn what feeds each matrix and what its output is added to.

Nothing here goes by an architecture's names: each relation is checked on the layer's own numbers.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from vllm_mixedq.planner.model.calls import SampleBatch
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.model.units import Unit

_SAMPLE_TOKENS = 64


@dataclass
class LayerTrace:
    """What one run of a decoder layer showed. Tensors are `[tokens, width]`."""

    states: list[Tensor] = field(default_factory=list)
    """The residual stream: the layer's input, what each norm reads, and the layer's output."""
    inputs: dict[Unit, Tensor] = field(default_factory=dict)
    """Experts have none, since their tokens depend on the routing."""
    largest_inputs: dict[Unit, Tensor] = field(default_factory=dict)
    norms: dict[Unit, Any] = field(default_factory=dict)
    """The norm whose output a unit reads, if it reads one."""
    additions: dict[Unit, tuple[int, float]] = field(default_factory=dict)
    """For a unit whose output is added to the stream: the state that it is added to, and its multiplier."""
    largest_kv: tuple[Tensor, Tensor] | None = None


def _norms(layer: nn.Module) -> list[nn.Module]:
    return [module for module in layer.modules() if "Norm" in type(module).__name__]


@contextlib.contextmanager
def watching_stream(layer: nn.Module, hidden: Tensor, states: list[Tensor]) -> Iterator[None]:
    """Append to `states` the residual stream: the layer's input, and then what each norm reads."""

    def note(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        if arguments and arguments[0].shape == hidden.shape:
            states.append(arguments[0].flatten(0, -2))

    states.append(hidden.flatten(0, -2))
    with contextlib.ExitStack() as hooks:
        for norm in _norms(layer):
            hooks.enter_context(norm.register_forward_pre_hook(note))
        yield


def trace_layer(model: Model, layer_idx: int, batch: SampleBatch, with_kv: bool) -> tuple[LayerTrace, SampleBatch]:
    """Run a loaded layer on the batch, and return its trace and the batch after it."""
    trace = LayerTrace()
    units = {matrix: unit for unit in model.units_in(layer_idx) for matrix in unit.matrices}
    normed: list[tuple[nn.Module, Tensor]] = []
    samples: dict[Unit, tuple[int, Tensor]] = {}

    def note(matrix: Any, arguments: tuple[Tensor], output: Tensor) -> None:
        unit, x = units[matrix], arguments[0]
        largest = torch.stack(x.aminmax()).abs().amax()
        trace.largest_inputs[unit] = largest.maximum(trace.largest_inputs.get(unit, largest))
        if not unit.num_experts:
            trace.inputs[unit] = x.flatten(0, -2)
            trace.norms[unit] = next((norm for norm, result in normed if result is x), None)
            if len(unit.matrices) == 1 and output.shape == batch.hidden.shape:
                samples[unit] = len(trace.states) - 1, output.flatten(0, -2)[:_SAMPLE_TOKENS].clone()

    def note_kv(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        trace.largest_kv = keys.abs().amax(), values.abs().amax()
        return keys, values

    layer = model.layers[layer_idx]
    with contextlib.ExitStack() as hooks, watching_stream(layer, batch.hidden, trace.states):
        for matrix in units:
            hooks.enter_context(matrix.register_forward_hook(note))
        for norm in _norms(layer):
            hooks.enter_context(norm.register_forward_hook(lambda norm, _, result: normed.append((norm, result))))
        if with_kv:
            hooks.enter_context(model.intercepting_cache(layer_idx, note_kv))
        after = model.advance(layer_idx, batch)
    trace.states.append(after.hidden.flatten(0, -2))
    for unit, (state, y) in samples.items():
        change = trace.states[state + 1][:_SAMPLE_TOKENS] - trace.states[state][:_SAMPLE_TOKENS]
        multiplier = ((change * y).sum(1) / y.square().sum(1)).median()
        if ((change - multiplier * y).norm(dim=1) / change.norm(dim=1)).median() < 1e-3:
            trace.additions[unit] = state, multiplier.item()
    return trace, after


def can_fold(model: Model, layer_idx: int, probe: SampleBatch, source: nn.Module, unit: Unit) -> bool:
    """Return whether the layer computes the same when factors move from the unit's columns to what feeds them.

    `source` is a norm or a matrix. It fails for a norm that adds one to its weight, or that a router reads too.
    """
    weight, cols = getattr(source, "weight", None), unit.matrices[0].cols
    if weight is None or len(weight) != cols or getattr(source, "bias", None) is not None:
        return False
    # Scaling by a power of two is exact, so the second step restores the weights.
    factors = 2.0 ** (torch.arange(cols, device=weight.device) % 3 - 1)
    outputs = []
    for step in (factors, 1 / factors):
        weight.div_(step[:, None] if isinstance(source, Matrix) else step)
        for matrix in unit.matrices:
            matrix.weight.mul_(step)
        outputs.append(model.advance(layer_idx, probe).hidden)
    return bool(((outputs[0] - outputs[1]).norm(dim=-1) <= 1e-6 * outputs[1].norm(dim=-1)).all())
