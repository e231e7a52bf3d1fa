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
from vllm_mixedq.planner.model.modules import Experts
from vllm_mixedq.planner.model.units import Unit

_SAMPLE_TOKENS = 64


@dataclass
class LayerTrace:
    """What one run of a decoder layer showed. Tensors are `[tokens, width]`."""

    states: list[Tensor] = field(default_factory=list)
    """The residual stream: the layer's input, what each norm reads, and the layer's output."""
    order: dict[Unit, None] = field(default_factory=dict)
    """The units that ran, as they first did."""
    inputs: dict[Unit, Tensor] = field(default_factory=dict)
    outputs: dict[Unit, Tensor] = field(default_factory=dict)
    """Those of lone matrices. Experts count as one module: its input is gate and up's, and its output is down's."""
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


def experts_of(model: Model, layer_idx: int) -> dict[Experts, tuple[Unit, Unit]]:
    """Return a layer's modules of experts, each with its unit of gate and up, and that of down."""
    units = {unit.matrices[0]: unit for unit in model.units_in(layer_idx)}
    modules = (module for module in model.layers[layer_idx].modules() if isinstance(module, Experts))
    return {module: (units[module.matrices[0][0]], units[module.matrices[0][-1]]) for module in modules}


def trace_layer(model: Model, layer_idx: int, batch: SampleBatch, with_kv: bool) -> tuple[LayerTrace, SampleBatch]:
    """Run a loaded layer on the batch, and return its trace and the batch after it."""
    trace = LayerTrace()
    units = {matrix: unit for unit in model.units_in(layer_idx) for matrix in unit.matrices}
    normed: list[tuple[nn.Module, Tensor]] = []
    experts, states_before = experts_of(model, layer_idx), dict[Unit, int]()

    def note_output(unit: Unit, output: Tensor) -> None:
        # The model may change the output in place.
        trace.outputs[unit] = output.flatten(0, -2).clone()
        states_before[unit] = len(trace.states) - 1

    def note_experts(module: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        up, down = experts[module]
        trace.order |= {up: None, down: None}
        if module.has_a_row_for_each_token and arguments:
            trace.inputs[up] = arguments[0]
            if module.is_sum_of_down_projections:
                note_output(down, output)

    def note(matrix: Any, arguments: tuple[Tensor], output: Tensor) -> None:
        unit, x = units[matrix], arguments[0]
        largest = torch.stack(x.aminmax()).abs().amax()
        trace.largest_inputs[unit] = largest.maximum(trace.largest_inputs.get(unit, largest))
        if not unit.num_experts and unit not in trace.order:
            trace.order[unit], trace.inputs[unit] = None, x.flatten(0, -2)
            trace.norms[unit] = next((norm for norm, result in normed if result is x), None)
            if len(unit.matrices) == 1:
                note_output(unit, output)

    def note_kv(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        trace.largest_kv = keys.abs().amax(), values.abs().amax()
        return keys, values

    layer = model.layers[layer_idx]
    with contextlib.ExitStack() as hooks, watching_stream(layer, batch.hidden, trace.states):
        for matrix in units:
            hooks.enter_context(matrix.register_forward_hook(note))
        for module in experts:
            hooks.enter_context(module.register_forward_hook(note_experts))
        for norm in _norms(layer):
            hooks.enter_context(norm.register_forward_hook(lambda norm, _, result: normed.append((norm, result))))
        if with_kv:
            hooks.enter_context(model.intercepting_cache(layer_idx, note_kv))
        after = model.advance(layer_idx, batch)
    trace.states.append(after.hidden.flatten(0, -2))
    for unit, state in states_before.items():
        if trace.outputs[unit].shape != trace.states[state].shape:
            continue
        y = trace.outputs[unit][:_SAMPLE_TOKENS]
        change = trace.states[state + 1][:_SAMPLE_TOKENS] - trace.states[state][:_SAMPLE_TOKENS]
        multiplier = ((change * y).sum(1) / y.square().sum(1)).median()
        if ((change - multiplier * y).norm(dim=1) / change.norm(dim=1)).median() < 1e-3:
            trace.additions[unit] = state, multiplier.item()
    return trace, after
