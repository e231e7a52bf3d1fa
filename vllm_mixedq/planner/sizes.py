"""What a resolved model takes."""

import math
from collections.abc import Iterable

from vllm_mixedq.planner.model import Model
from vllm_mixedq.planner.units import Plans, Unit
from vllm_mixedq.schemes.schema import size_in_bytes


def bytes_of(units: Iterable[Unit], plans: Plans) -> int:
    return sum(
        size_in_bytes(plan.weight, plan.shard.rows or 0, matrix.cols)
        for unit in units
        for matrix in unit.matrices
        for plan in plans[matrix]
    )


def bits_per_weight(model: Model, plans: Plans) -> float:
    """Scales and zero points included, over the layers that a catch-all rule would take."""
    units = [unit for unit in model.units if not unit.is_protected]
    return 8 * bytes_of(units, plans) / sum(unit.num_weights for unit in units)


def total_bytes(model: Model, plans: Plans) -> int:
    """Count the embedding, norms and the like too, and a tied head only if it has a scheme of its own."""
    is_shared = model.is_tied and plans[model.head][0].weight in (None, plans[model.embedding][0].weight)
    units = [unit for unit in model.units if not (is_shared and model.head in unit.matrices)]
    others = sum(math.prod(parameter.shape) for parameter in model.network.parameters())
    return bytes_of(units, plans) + 2 * others
