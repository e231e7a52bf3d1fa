"""GPTQ for one decoder layer of the quantized model, a unit at a time in the order in which they run.

Each matrix is first refitted so that its inputs in the quantized model give its outputs in the unquantized one, which
undoes part of every earlier error. That objective is the asymmetric calibration of Li et al., "GPTAQ",
arXiv:2504.02692. Here it is one least-squares step before GPTQ.

For each unit the batches run as far as that unit and no further, so only one batch's activations are ever held.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vllm_mixedq.numerics.gptq.fisher import token_shares
from vllm_mixedq.numerics.gptq.hessian import FactoredHessian, smoothing_factors, token_weights
from vllm_mixedq.planner.export.calibration.expert_fit import ExpertFit
from vllm_mixedq.planner.export.calibration.folding import fold_into
from vllm_mixedq.planner.export.calibration.group_rounding import GroupRounder
from vllm_mixedq.planner.export.calibration.reference import Aim, Reference
from vllm_mixedq.planner.export.calibration.replay import Replay
from vllm_mixedq.planner.export.calibration.statistics import InputSums
from vllm_mixedq.planner.export.calibration.tracing import experts_of, watching_stream
from vllm_mixedq.planner.export.rounding import InputGroup, groups_of, to_round
from vllm_mixedq.planner.model.calls import SampleBatch
from vllm_mixedq.planner.model.forward import require_finite_states
from vllm_mixedq.planner.model.modules import Experts, InputRounding, Matrix
from vllm_mixedq.planner.model.units import Unit


class _Reached(Exception):
    """Ends a batch's run at the module that is being calibrated."""


class LayerFit:
    """Rounds a loaded layer, and replaces each of `batches` with what the rounded layer makes of it.

    The running layer keeps its norms, and gets weights that have the folded factors divided out again.
    """

    def __init__(
        self,
        rounder: GroupRounder,
        layer_idx: int,
        batches: list[SampleBatch],
        reference: Reference,
        fold_sources: Mapping[Unit, nn.Module],
    ) -> None:
        self._rounder, self._model, self._plans = rounder, rounder.model, rounder.plans
        self._layer_idx, self._batches, self._reference, self._sources = layer_idx, batches, reference, fold_sources
        self._replay = Replay(self._model.layers[layer_idx], layer_idx, batches)
        self._pending: set[Matrix] = set()

    def run(self) -> None:
        fitted = self._prepare()
        experts = experts_of(self._model, self._layer_idx)
        order = [unit for unit in self._reference.order if unit in fitted]
        self._pending = {matrix for unit in order for matrix in unit.matrices}
        for unit in order:
            if not unit.num_experts:
                self._fit_linear(unit)
            elif module := next((module for module, sides in experts.items() if unit in sides), None):
                self._fit_experts(module, experts.pop(module))
            self._pending.difference_update(unit.matrices)
        for number, batch in enumerate(self._batches):
            with self._replay.running(number, (), []):
                self._batches[number] = after = self._model.advance(self._layer_idx, batch)
            require_finite_states(self._model, after.hidden, f"the quantized decoder layer {self._layer_idx}")

    def _prepare(self) -> set[Unit]:
        """Quantize the activations, and the weights that need no GPTQ. Return the units that do."""
        fitted, done = set(), self._rounder.done
        for unit in self._model.units_in(self._layer_idx):
            for matrix in unit.matrices:
                # A scale that the checkpoint stores is not at hand, and that input is left unrounded here.
                plan, scale = self._plans[matrix][0], done.input_scales.get(matrix)
                scheme = None if plan.uses_stored_input_scale else plan.input
                matrix.inputs = (InputRounding(matrix.rows, scheme, scale),)
            for group in filter(None, (to_round(group, self._plans) for group in groups_of(unit))):
                if any(self._plans[matrix][0].is_gptq for matrix in group):
                    fitted.add(unit)
                else:
                    self._rounder.round_plainly(group)
        return fitted

    def _run_until(self, modules: Sequence[nn.Module], visit: Callable[..., None]) -> None:
        """Run each batch to the first of these modules, and call `visit(batch number, stream, module, *its input)`."""
        layer = self._model.layers[self._layer_idx]
        for number, batch in enumerate(self._batches):
            states, calls = list[Tensor](), list[Any]()

            def stop(*call: Any, calls: list[Any] = calls) -> None:
                calls.extend(call)
                raise _Reached

            with contextlib.ExitStack() as hooks, watching_stream(layer, batch.hidden, states):
                for module in modules:
                    hooks.enter_context(module.register_forward_pre_hook(stop, with_kwargs=True))
                with self._replay.running(number, self._pending, states), contextlib.suppress(_Reached):
                    self._model.advance(self._layer_idx, batch)
            if calls:
                visit(number, states, calls[0], *calls[1], **calls[2])

    def _fit_experts(self, module: Experts, sides: tuple[Unit, Unit]) -> None:
        fit = ExpertFit(self._rounder, self._reference, module, sides)
        self._run_until([module], fit.add)
        if outputs := fit.run():
            self._replay.expert_outputs[module] = outputs

    def _fit_linear(self, unit: Unit) -> None:
        rounder, group = self._rounder, to_round(unit.matrices, self._plans)
        sums = self._sums(unit, group)
        self._reference.targets.pop(unit, None)
        if not sums.num_tokens or not rounder.accepts(group, sums):
            return
        weight, hessian, factors = rounder.read(group), sums.damped(), None
        factored = FactoredHessian(hessian)
        if (change := sums.refit(factored)) is not None:
            weight += weight @ change if self._reference.aims[unit] is Aim.INPUT else change
        del sums, change
        if unit in self._sources:
            factors = fold_into(self._model, self._sources[unit], smoothing_factors(weight, factored), rounder.done)
            del factored
            weight, factored = weight.mul_(factors), FactoredHessian(hessian.div_(factors).div_(factors[:, None]))
        rounder.round(group, weight, hessian, factored=factored, factors=factors)

    def _sums(self, unit: Unit, group: InputGroup) -> InputSums:
        reference, sums = self._reference, InputSums(unit.cols, self._model.device)
        importance, aim = self._importance(unit), reference.aims.get(unit)

        def add(number: int, states: list[Tensor], matrix: Matrix, raw: Tensor) -> None:
            raw = raw.flatten(0, -2).float()
            x, error, shares = matrix.inputs[0].apply(raw), None, None
            if aim is not None and len(reference.targets[unit][number]) == len(x):
                if aim is Aim.INPUT:
                    error = reference.targets[unit][number] - x
                else:
                    wanted, shares = reference.wanted(unit, number, states)
                    error = wanted - matrix.forward(raw)
            shares = token_weights(x) if shares is None else shares
            if importance and len(importance[number]) == len(x):
                shares = token_shares(shares, importance[number])
            sums.add(x, shares, error)

        self._run_until(group, add)
        return sums

    def _importance(self, unit: Unit) -> list[Tensor]:
        """Return each batch's `[tokens, 1]` weights. A token with no gradient has the mean of its position."""
        known = self._rounder.gradients.importance.get(unit.name)
        if known is None or not known.isfinite().all() or not known.any():
            return []
        sizes = [len(batch.tokens) for batch in self._batches]
        weights = torch.cat([known, known.mean(0).expand(sum(sizes) - len(known), -1)])
        return [part.reshape(-1, 1) for part in weights.split(sizes)]
