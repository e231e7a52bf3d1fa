"""GPTQ for a layer's experts, each on the tokens that the quantized model routes to it.

The experts all read one input, so the gate and up projections share one refit, learnt from every token. Their outputs
add up, so each down projection is refitted to the error that is left, which has that of the experts before it.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.numerics.gptq.hessian import FactoredHessian, damped, token_weights
from vllm_mixedq.planner.export.calibration.group_rounding import GroupRounder
from vllm_mixedq.planner.export.calibration.reference import Reference
from vllm_mixedq.planner.export.calibration.statistics import InputSums
from vllm_mixedq.planner.export.rounding import InputGroup, to_round
from vllm_mixedq.planner.model.modules import Experts, Routing
from vllm_mixedq.planner.model.precision import padded_tokens
from vllm_mixedq.planner.model.units import Unit

# An expert's Hessian is given the layer's as if from this many tokens for each column, which steadies a rare one's.
_PRIOR_TOKENS = 0.5
TOKENS_AT_ONCE = 8192


class ExpertFit:
    """Give it each batch with `add`, and then `run` it. `sides` are the units of gate and up, and of down."""

    def __init__(self, rounder: GroupRounder, reference: Reference, module: Experts, sides: tuple[Unit, Unit]) -> None:
        self._rounder, self._reference, self._module = rounder, reference, module
        self._up, self._down = sides
        self._shared = InputSums(self._up.cols, rounder.model.device)
        self._routings: list[Routing] = []
        self._wanted: list[Tensor] = []
        self._input_shares: list[Tensor] = []
        self._output_shares: list[Tensor] = []

    def add(self, number: int, states: list[Tensor], _: Experts, *args: Any, **kwargs: Any) -> None:
        """Take a batch's arguments to the experts."""
        routing, reference = self._module.route(*args, **kwargs), self._reference
        x = routing.x.float()
        self._input_shares.append(token_weights(x))
        drift = reference.targets[self._up][number] - x if self._up in reference.aims else None
        self._shared.add(x, self._input_shares[-1], drift)
        self._routings.append(routing._replace(x=x.to(self._rounder.model.matmul_dtype)))
        if self._down in reference.aims:
            wanted, shares = reference.wanted(self._down, number, states)
            self._wanted.append(wanted)
            self._output_shares.append(token_weights(wanted) if shares is None else shares)

    def run(self) -> list[Tensor]:
        """Round the experts that tokens reach. Return their output for each batch, where that is known."""
        for unit in (self._up, self._down):
            self._reference.targets.pop(unit, None)
        sizes, routing = [len(routing.x) for routing in self._routings], _joined(self._routings)
        wanted = torch.cat(self._wanted) if self._wanted else None
        self._routings, self._wanted = [], []
        error = None if wanted is None else wanted.clone()
        activations = self._fit_up(routing, error)
        self._fit_down(routing._replace(x=routing.x[:0].clone()), activations, error)
        return [] if wanted is None or error is None else list(wanted.sub_(error).split(sizes))

    def _pending(self, matrices: InputGroup) -> InputGroup:
        return tuple(m for m in to_round(matrices, self._rounder.plans) if m not in self._rounder.done.weights)

    def _fit_up(self, routing: Routing, error: Tensor | None) -> dict[int, list[Tensor]]:
        """Round the gate and up projections, take the experts' output off `error`, and return what down reads."""
        rounder, module, shared, shares = self._rounder, self._module, self._shared, torch.cat(self._input_shares)
        change = shared.refit(FactoredHessian(shared.damped())) if shared.is_finite else None
        prior, activations = _PRIOR_TOKENS * self._up.cols, dict[int, list[Tensor]]()
        for number, (rows, weights) in enumerate(zip(routing.rows, routing.weights, strict=True)):
            if not len(rows):
                continue
            if group := self._pending(tuple(module.matrices[number][:-1])):
                sums = InputSums(self._up.cols, rows.device)
                for part, its_shares in _in_parts(rows, shares[rows] * _normalized(weights)):
                    sums.add(group[0].inputs[0].apply(routing.x[part].float()), its_shares)
                sums.hessian.add_(shared.hessian, alpha=prior / shared.num_tokens)
                if rounder.accepts(group, sums):
                    weight = rounder.read(group)
                    weight = weight if change is None else weight.addmm(weight, change)
                    rounder.round(group, weight, damped(sums.hessian, round(sums.num_tokens + prior)), turns=())
            activations[number] = []
            for part, its_weights in _in_parts(rows, weights):
                inner = module.activations(number, routing.x[part].float())
                if error is not None:
                    error.index_add_(0, part, module.output(number, inner).mul_(its_weights), alpha=-1)
                activations[number].append(module.matrices[number][-1].inputs[0].apply(inner).to(routing.x.dtype))
        return activations

    def _fit_down(self, routing: Routing, activations: dict[int, list[Tensor]], error: Tensor | None) -> None:
        """Round the down projections, and keep `error` up to date."""
        rounder = self._rounder
        shares = torch.cat(self._output_shares) if self._output_shares else None
        turns = rounder.turns([self._down.name], self._down.matrices)
        for number in list(activations):
            matrix, inputs = self._module.matrices[number][-1], activations.pop(number)
            if not self._pending((matrix,)):
                continue
            parts = list(zip(_in_parts(routing.rows[number], routing.weights[number]), inputs, strict=True))
            sums, before = InputSums(matrix.cols, routing.x.device), matrix.weight
            for (rows, weights), inner in parts:
                x = inner.float() * weights
                sums.add(
                    x, token_weights(x) if shares is None else shares[rows], None if error is None else error[rows]
                )
            if rounder.accepts((matrix,), sums):
                factored, weight = FactoredHessian(hessian := sums.damped()), rounder.read((matrix,))
                change = sums.refit(factored)
                weight = weight if change is None else weight.add_(change)
                rounder.round((matrix,), weight, hessian, factored=factored, turns=turns)
            if error is not None:
                loss = (before.float() - matrix.weight.float()).T
                for (rows, weights), inner in parts:
                    error.index_add_(0, rows, (padded_tokens(inner.float() * weights) @ loss)[: len(rows)])


def _in_parts(rows: Tensor, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield an expert's tokens a few at a time, since a busy one may have nearly all."""
    return zip(rows.split(TOKENS_AT_ONCE), weights.split(TOKENS_AT_ONCE), strict=True)


def _normalized(weights: Tensor) -> Tensor:
    """Return a router's weights with a mean square of one."""
    return weights / weights.square().mean().sqrt().clamp(min=1e-30)


def _joined(routings: list[Routing]) -> Routing:
    """Return the batches' routings as one."""
    offsets = list(itertools.accumulate((len(routing.x) for routing in routings), initial=0))
    rows = ([own + offset for own in routing.rows] for routing, offset in zip(routings, offsets, strict=False))
    return Routing(
        x=torch.cat([routing.x for routing in routings]),
        rows=[torch.cat(parts) for parts in zip(*rows, strict=True)],
        weights=[torch.cat(parts) for parts in zip(*(routing.weights for routing in routings), strict=True)],
    )
