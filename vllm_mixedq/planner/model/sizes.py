"""The size of a model under a recipe's plans."""

from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.outline import UnitPlans
from vllm_mixedq.planner.model.units import MatrixPlans


def bits_per_weight(model: Model, plans: MatrixPlans) -> float:
    """Return the bits per weight of the layers that a catch-all rule would take, scales and zero points included."""
    return model.outline().bits(_by_unit(model, plans))


def total_bytes(model: Model, plans: MatrixPlans) -> int:
    return model.outline().total_bytes(_by_unit(model, plans))


def _by_unit(model: Model, plans: MatrixPlans) -> UnitPlans:
    return {unit.name: [plan for matrix in unit.matrices for plan in plans[matrix]] for unit in model.units}
