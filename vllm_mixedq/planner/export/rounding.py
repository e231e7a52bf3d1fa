"""Round a layer's matrices for export, where that needs no calibration."""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vllm_mixedq.errors import quoted
from vllm_mixedq.kernels.quantize import quantize
from vllm_mixedq.numerics import sharding
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.planner.model import weights
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.model.units import MatrixPlans, Unit
from vllm_mixedq.schemes.schema import WeightScheme

InputGroup = tuple[Matrix, ...]
"""Matrices that read the same input."""


class Trouble(enum.StrEnum):
    """Why some matrices got less than the whole of GPTQ. Each is a warning, with a place for their names."""

    UNREACHED = (
        "no token reached {}, so they were rounded with `clip`. A larger --num-calibration-samples may reach them."
    )
    HESSIAN_NOT_FINITE = "the Hessian of {}, is not finite, so they were rounded with `clip`. Their inputs overflow."
    HESSIAN_SINGULAR = (
        "the Hessian of {}, is singular: they saw fewer tokens than they have columns, or mostly zeros. "
        "So they gain little from GPTQ. More text may help."
    )
    NO_FISHER = "the Fisher matrix of {}, is singular or not finite, so GPTQ rounded them without it."

    def warning(self, names: Sequence[str]) -> str:
        return self.format(f"{len(names)} {'matrices' if names[1:] else 'matrix'}, such as {quoted(names[0])}")


@dataclass
class RoundedLayer:
    """What one decoder layer adds to the checkpoint, or changes in it."""

    weights: dict[Matrix, QuantizedWeight] = field(default_factory=dict)
    input_scales: dict[Matrix, Tensor] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Norms with scales folded in, and KV scales."""
    num_folds: int = 0
    troubles: dict[Trouble, list[str]] = field(default_factory=dict)
    on_rounded: Callable[[int], object] = lambda count: None
    """Is told how many more weights have been rounded."""

    def add(self, rounded: Mapping[Matrix, QuantizedWeight]) -> None:
        self.weights |= rounded
        self.on_rounded(sum(matrix.rows * matrix.cols for matrix in rounded))

    def note(self, trouble: Trouble, matrices: Iterable[Matrix]) -> None:
        self.troubles.setdefault(trouble, []).extend(matrix.name for matrix in matrices)


def groups_of(unit: Unit) -> Iterator[InputGroup]:
    """Yield a unit's matrices by the input that they read: all together, or one expert's at a time."""
    size = len(unit.matrices) // (unit.num_experts or 1)
    return (unit.matrices[first : first + size] for first in range(0, len(unit.matrices), size))


def to_round(group: InputGroup, plans: MatrixPlans) -> InputGroup:
    """Return the matrices that are to be quantized, and are not kept as stored."""
    return tuple(matrix for matrix in group if plans[matrix][0].weight and not plans[matrix][0].is_as_stored)


def round_group(
    group: InputGroup,
    values: Sequence[Tensor],
    plans: MatrixPlans,
    method: Callable[[InputGroup, Tensor, WeightScheme], QuantizedWeight],
) -> dict[Matrix, QuantizedWeight]:
    """Quantize a group's `values` with `method`. Matrices of one scheme go together where blocks lie within rows.

    That is faster, and gives them the one global scale that stock vLLM needs in a fused layer.
    """
    schemes = [scheme for matrix in group if (scheme := plans[matrix][0].weight)]
    if len(set(schemes)) > 1 or schemes[0].block[0] != 1:
        return {m: method((m,), value, scheme) for m, value, scheme in zip(group, values, schemes, strict=True)}
    whole, first, parts = method(group, torch.cat(list(values)), schemes[0]), 0, {}
    for matrix in group:
        parts[matrix] = sharding.take_rows(whole, first, first + matrix.rows)
        first += matrix.rows
    return parts


def round_the_rest(model: Model, layer_idx: int | None, plans: MatrixPlans, done: RoundedLayer) -> None:
    """Add to `done` the weights that stay as stored, and round any that it lacks."""
    for unit in model.units_in(layer_idx):
        for matrix in unit.matrices:
            plan = plans[matrix][0]
            if plan.storage and (plan.is_as_stored or plan.uses_stored_input_scale):
                stored = weights.stored_matrix(model.files, matrix, plan.storage, model.device)
                if plan.is_as_stored:
                    done.weights[matrix] = stored.weight()
                if plan.uses_stored_input_scale:
                    done.input_scales[matrix] = stored.input_scale()
        for group in groups_of(unit):
            round_plainly(model, tuple(m for m in to_round(group, plans) if m not in done.weights), plans, done)


def round_plainly(model: Model, group: InputGroup, plans: MatrixPlans, done: RoundedLayer) -> None:
    """Round each matrix as its plan says, with no calibration."""

    def method(members: InputGroup, values: Tensor, scheme: WeightScheme) -> QuantizedWeight:
        return quantize(values, scheme, plans[members[0]][0].rounding, name=quoted(members[0].name))

    for rounding in dict.fromkeys(plans[matrix][0].rounding for matrix in group):
        alike = tuple(matrix for matrix in group if plans[matrix][0].rounding == rounding)
        done.add(round_group(alike, [model.read(matrix) for matrix in alike], plans, method))
