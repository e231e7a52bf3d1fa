"""Calibrate a model on text, a decoder layer at a time: GPTQ, and static scales for activations and the KV cache.

The text runs through the model twice, unquantized and quantized. Each matrix is first refitted so that its inputs in
the quantized model give its outputs in the unquantized one, which undoes part of every earlier error. That objective is
the asymmetric calibration of Li et al., "GPTAQ", arXiv:2504.02692. Here it is one least-squares step before GPTQ.
"""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vllm_mixedq.errors import UnsupportedError, quoted
from vllm_mixedq.numerics import codes, gptq
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.planner.export.rounding import (
    InputGroup,
    RoundedLayer,
    groups_of,
    round_group,
    round_plainly,
    to_round,
)
from vllm_mixedq.planner.export.tracing import LayerTrace, can_fold, trace_layer, watching_stream
from vllm_mixedq.planner.model.calls import SampleBatch
from vllm_mixedq.planner.model.forward import require_finite_states
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.modules import InputRounding, Matrix
from vllm_mixedq.planner.model.units import MatrixPlans, Unit
from vllm_mixedq.recipes.plans import ShardPlan
from vllm_mixedq.schemes.elements import E4M3, Element, Scale

_PROBE_TOKENS = 8
# Other text may go beyond what calibration saw, and a floating type loses nothing by leaving room.
_HEADROOM = 2.0


def needs_input_scale(plan: ShardPlan) -> bool:
    """Return whether a shard needs an activation scale that the checkpoint does not store."""
    return bool(plan.input and (plan.input.static or plan.input.global_scale)) and not plan.uses_stored_input_scale


def attention_of(model: Model, layer_idx: int) -> str | None:
    """Return the name of the layer's attention, if it has plain keys and values."""
    names = (matrix.name.rpartition(".") for unit in model.units_in(layer_idx) for matrix in unit.matrices)
    return next((parent for parent, _, leaf in names if leaf in ("k_proj", "qkv_proj")), None)


def _scale_for(largest: Tensor, element: Element) -> Tensor:
    """Return the static scale for values whose largest magnitude is `largest`."""
    room = 1.0 if element.is_integer else _HEADROOM
    return codes.encode_scales(Scale.FP32, largest.reshape(1) * room / element.largest)


class Calibrator:
    """Runs the calibration samples through a model. Call `advance` for each decoder layer in order."""

    def __init__(self, model: Model, plans: MatrixPlans, tokens: Tensor, *, fold: bool, kv_scales: bool) -> None:
        self._model, self._plans = model, plans
        self._fold, self._kv_scales = fold, kv_scales
        self._fit = any(shards[0].is_gptq for shards in plans.values())
        with model.loaded(None):
            self._reference, self._probe = model.start(tokens), model.start(tokens[:1, :_PROBE_TOKENS])
        self._quantized = self._reference if self._fit else self._probe

    def state(self) -> dict[str, Any]:
        """Return all that `restore` needs to go on from the next layer."""
        names = "_reference", "_probe", *(["_quantized"] if self._fit else [])
        return {name: (getattr(self, name).hidden, getattr(self, name).state) for name in names}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, (hidden, handed_on) in state.items():
            setattr(self, name, replace(getattr(self, name), hidden=hidden, state=handed_on))

    @torch.no_grad()
    def advance(self, layer_idx: int, done: RoundedLayer) -> None:
        """Calibrate the next decoder layer, and add its weights and scales to `done`."""
        model = self._model
        with model.loaded(layer_idx):
            has_kv = self._kv_scales and attention_of(model, layer_idx) is not None
            trace, output = trace_layer(model, layer_idx, self._reference, has_kv)
            require_finite_states(model, output.hidden, f"decoder layer {layer_idx}")
            self._add_static_scales(layer_idx, trace, done, has_kv)
            if self._fit:
                sources = self._fold_sources(layer_idx, trace) if self._fold else {}
                self._probe = model.advance(layer_idx, self._probe) if self._fold else self._probe
                self._quantized = _LayerFit(model, self._plans, trace, sources, done).run(layer_idx, self._quantized)
                require_finite_states(model, self._quantized.hidden, f"the quantized decoder layer {layer_idx}")
        self._reference = output

    def _add_static_scales(self, layer_idx: int, trace: LayerTrace, done: RoundedLayer, has_kv: bool) -> None:
        """Add activation and KV cache scales to `done`. A unit has one activation scale, as the kernels need."""
        for unit in self._model.units_in(layer_idx):
            for matrix in unit.matrices:
                plan = self._plans[matrix][0]
                if plan.input and needs_input_scale(plan):
                    if unit not in trace.largest_inputs:
                        raise UnsupportedError(
                            f"no text passes through {quoted(unit.name)}, so its input scale cannot be calibrated. "
                            "Give it `input: auto`."
                        )
                    below = plan.input.element.largest if plan.input.global_scale else 1.0
                    element = E4M3 if plan.input.global_scale else plan.input.element
                    done.input_scales[matrix] = _scale_for(trace.largest_inputs[unit] / below, element)
        if has_kv:
            attention = attention_of(self._model, layer_idx)
            assert trace.largest_kv is not None
            for leaf, largest in zip(("k_scale", "v_scale"), trace.largest_kv, strict=True):
                done.tensors[f"{attention}.{leaf}"] = _scale_for(largest, E4M3)

    def _fold_sources(self, layer_idx: int, trace: LayerTrace) -> dict[Unit, nn.Module]:
        """Return, for each WNA16 unit, the norm or up projection into which its smoothing factors can be folded."""
        plans, sources, previous = self._plans, {}, None
        for unit in trace.inputs:
            source = trace.norms.get(unit)
            # Another reader of the norm may leave the short probe's output alone, as a sparse attention's indexer does.
            if source is not None and list(trace.norms.values()).count(source) > 1:
                previous = unit
                continue
            if source is None and previous is not None and len(previous.matrices) == 2:
                up = plans[previous.matrices[1]][0]
                has_row_scales = up.weight and up.weight.block[0] == 1 and up.weight.scale in (Scale.HALF, Scale.FP32)
                source = previous.matrices[1] if has_row_scales and not up.is_as_stored else None
            previous = unit
            own = [plans[matrix][0] for matrix in unit.matrices]
            gains = all(p.weight and p.weight.element.is_integer and not p.input and not p.is_as_stored for p in own)
            if source is not None and gains and can_fold(self._model, layer_idx, self._probe, source, unit):
                sources[unit] = source
        return sources


class _LayerFit:
    """GPTQ for one decoder layer. It rounds each group as the forward pass reaches it, so one pass serves them all.

    The running layer keeps its norms, and gets weights that have the folded factors divided out again.
    """

    def __init__(
        self, model: Model, plans: MatrixPlans, trace: LayerTrace, sources: dict[Unit, nn.Module], done: RoundedLayer
    ) -> None:
        self._model, self._plans, self._trace, self._sources, self._done = model, plans, trace, sources, done
        self._states: list[Tensor] = []

    def run(self, layer_idx: int, batch: SampleBatch) -> SampleBatch:
        model = self._model
        with contextlib.ExitStack() as hooks, watching_stream(model.layers[layer_idx], batch.hidden, self._states):
            for unit in model.units_in(layer_idx):
                for matrix in unit.matrices:
                    # A scale that the checkpoint stores is not at hand, and that input is left unrounded here.
                    plan, scale = self._plans[matrix][0], self._done.input_scales.get(matrix)
                    scheme = None if plan.uses_stored_input_scale else plan.input
                    matrix.inputs = (InputRounding(matrix.rows, scheme, scale),)
                for group in filter(None, (to_round(group, self._plans) for group in groups_of(unit))):
                    if not any(self._plans[matrix][0].is_gptq for matrix in group):
                        round_plainly(model, group, self._plans, self._done)
                        for matrix in group:
                            matrix.weight = dequantize(self._done.weights[matrix])
                        continue
                    hook = functools.partial(self._reached, unit, group)
                    for matrix in group:
                        hooks.enter_context(matrix.register_forward_pre_hook(hook))
            return model.advance(layer_idx, batch)

    def _reached(self, unit: Unit, group: InputGroup, first: Any, arguments: tuple[Tensor]) -> None:
        """Refit and round a group, as a forward pre-hook of its first matrix to run."""
        if first in self._done.weights:
            return
        x = first.inputs[0].apply(arguments[0]).flatten(0, -2)
        weight = torch.cat([matrix.weight for matrix in group])
        hessian, crosses = self._statistics(unit, first, weight, x)
        require_finite_states(self._model, hessian, f"the input of {quoted(first.name)}")
        hessian = gptq.damped(hessian, len(x))
        factored = gptq.FactoredHessian(hessian)
        if crosses:
            weight += factored.least_squares(first=crosses[0], second=crosses[1])
        factors = torch.ones_like(weight[0])
        if unit in self._sources:
            factors = self._fold_into(self._sources[unit], gptq.smoothing_factors(weight, factored))
            factored = gptq.FactoredHessian(hessian / factors / factors[:, None])
        # Kernels for 8-bit inputs may assume that scales are positive.
        signed = all(self._plans[matrix][0].input is None for matrix in group)
        method = functools.partial(gptq.gptq, factored=factored, signed_scales=signed)
        values = (weight * factors).split([matrix.rows for matrix in group])
        self._done.add(round_group(group, values, self._plans, method))
        for matrix in group:
            matrix.weight = dequantize(self._done.weights[matrix]).div_(factors)

    def _statistics(self, unit: Unit, matrix: Matrix, weight: Tensor, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the Hessian, and `error.T @ x` for each half of the tokens where the output has a target."""
        trace = self._trace
        reference = trace.inputs.pop(unit, None)
        if reference is None or reference.shape != x.shape:
            return gptq.hessian_of(x * gptq.token_weights(x)), []
        if unit not in trace.additions:
            shares = gptq.token_weights(x)
            x = x * shares
            pairs = zip((reference * shares).chunk(2), x.chunk(2), strict=True)
            return gptq.hessian_of(x), [weight @ ((wanted - half).T @ half) for wanted, half in pairs]
        # An output that is added to the residual stream is fitted to the unquantized stream, which repairs drift too.
        state, multiplier = trace.additions[unit]
        after = trace.states[state + 1]
        target = (after - self._states[state]).div_(multiplier)
        if matrix.bias is not None:
            target -= matrix.bias
        # The next norm divides a token's error by the token's size.
        sizes = after.norm(dim=1, keepdim=True)
        shares = (sizes.median() / sizes).nan_to_num_(1).clamp_(max=1)
        hessian, crosses = [], []
        for half, wanted, share in zip(x.chunk(2), target.mul_(shares).chunk(2), shares.chunk(2), strict=True):
            half = half * share
            hessian.append(gptq.hessian_of(half))
            crosses.append(torch.addmm(wanted.T @ half, weight, hessian[-1], alpha=-1))
        return hessian[0] + hessian[1], crosses

    def _fold_into(self, source: Any, factors: Tensor) -> Tensor:
        """Divide the source's outputs by the factors, and return the factors as its stored type has rounded them."""
        if isinstance(source, Matrix):
            rounded = self._done.weights[source]
            scales = (rounded.scales / factors[:, None]).to(rounded.scales.dtype)
            self._done.weights[source] = replace(rounded, scales=scales)
            self._done.num_folds += 1
            return factors
        if (name := self._model.weight_name(source)) is None:
            return torch.ones_like(factors)
        stored = self._model.files.read(name).to(factors.device)
        folded = (stored / factors).to(stored.dtype)
        self._done.tensors[name] = folded = folded.where(folded.isfinite() & (folded != 0), stored)
        self._done.num_folds += 1
        return (stored.float() / folded.float()).nan_to_num_(1)
