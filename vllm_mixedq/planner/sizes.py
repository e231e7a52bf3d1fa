"""What a resolved model takes."""

from vllm_mixedq.planner.model import Model
from vllm_mixedq.planner.outline import Resolved
from vllm_mixedq.planner.units import Plans


def bits_per_weight(model: Model, plans: Plans) -> float:
    """Scales and zero points included, over the layers that a catch-all rule would take."""
    return model.outline().bits(_by_unit(model, plans))


def total_bytes(model: Model, plans: Plans) -> int:
    return model.outline().total_bytes(_by_unit(model, plans))


def _by_unit(model: Model, plans: Plans) -> Resolved:
    return {unit.name: [plan for matrix in unit.matrices for plan in plans[matrix]] for unit in model.units}
