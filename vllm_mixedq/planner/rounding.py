"""Round a block's matrices for export, where that needs no text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vllm_mixedq.errors import quoted
from vllm_mixedq.kernels.cpu_quantizer import quantize
from vllm_mixedq.numerics import sharding
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.planner import weights
from vllm_mixedq.planner.model import Model
from vllm_mixedq.planner.modules import Matrix
from vllm_mixedq.planner.units import Plans, Unit
from vllm_mixedq.schemes.schema import Rounding, WeightScheme

Group = tuple[Matrix, ...]
"""Matrices that read the same input."""


@dataclass
class Rounded:
    """What one block adds to the checkpoint, or changes in it."""

    weights: dict[Matrix, QuantizedWeight] = field(default_factory=dict)
    input_scales: dict[Matrix, Tensor] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Norms with scales folded in, and KV scales."""


def groups_of(unit: Unit) -> Iterator[Group]:
    size = len(unit.matrices) // (unit.num_experts or 1)
    return (unit.matrices[first : first + size] for first in range(0, len(unit.matrices), size))


def to_round(group: Group, plans: Plans) -> Group:
    return tuple(matrix for matrix in group if plans[matrix][0].weight and not plans[matrix][0].is_as_stored)


def round_group(
    group: Group, values: Sequence[Tensor], plans: Plans, method: Callable[[Tensor, WeightScheme], QuantizedWeight]
) -> dict[Matrix, QuantizedWeight]:
    """Matrices of one scheme are rounded as one where blocks lie within rows.

    That is faster, and gives them the one global scale that stock vLLM needs in a fused layer.
    """
    schemes = [scheme for matrix in group if (scheme := plans[matrix][0].weight)]
    if len(set(schemes)) > 1 or schemes[0].block[0] != 1:
        return {matrix: method(value, scheme) for matrix, value, scheme in zip(group, values, schemes, strict=True)}
    whole, first, parts = method(torch.cat(list(values)), schemes[0]), 0, {}
    for matrix in group:
        parts[matrix] = sharding.take_rows(whole, first, first + matrix.rows)
        first += matrix.rows
    return parts


def round_the_rest(model: Model, block: int | None, plans: Plans, rounding: Rounding | None, done: Rounded) -> None:
    """Add what needs no text: weights that stay as stored, and any that `done` lacks. No `rounding` is the recipe's."""
    for unit in model.units_in(block):
        for matrix in unit.matrices:
            plan = plans[matrix][0]
            if plan.storage and (plan.is_as_stored or plan.uses_stored_input_scale):
                stored = weights.stored_module(model.files, matrix, plan.storage, model.device)
                if plan.is_as_stored:
                    done.weights[matrix] = stored.weight()
                if plan.uses_stored_input_scale:
                    done.input_scales[matrix] = stored.input_scale()
        for group in groups_of(unit):
            left = [matrix for matrix in to_round(group, plans) if matrix not in done.weights]
            for how in dict.fromkeys(rounding or plans[matrix][0].rounding for matrix in left):
                alike = tuple(matrix for matrix in left if (rounding or plans[matrix][0].rounding) == how)
                done.weights |= _round_plainly(model, alike, plans, how)


def _round_plainly(model: Model, group: Group, plans: Plans, rounding: Rounding) -> dict[Matrix, QuantizedWeight]:
    values, name = [model.read(matrix) for matrix in group], quoted(group[0].name)
    return round_group(group, values, plans, lambda value, scheme: quantize(value, scheme, rounding, name=name))
