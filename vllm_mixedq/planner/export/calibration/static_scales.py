"""Static scales for activations and the KV cache, from the largest values that calibration saw."""

from torch import Tensor

from vllm_mixedq.errors import UnsupportedError, quoted
from vllm_mixedq.numerics import codes
from vllm_mixedq.planner.export.calibration.reference import Reference
from vllm_mixedq.planner.export.rounding import RoundedLayer
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.units import MatrixPlans
from vllm_mixedq.recipes.plans import ShardPlan
from vllm_mixedq.schemes.elements import E4M3, Element, Scale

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


def add_static_scales(
    model: Model, plans: MatrixPlans, layer_idx: int, reference: Reference, done: RoundedLayer, *, has_kv: bool
) -> None:
    """Add activation and KV cache scales to `done`. A unit has one activation scale, as the kernels need."""
    for unit in model.units_in(layer_idx):
        for matrix in unit.matrices:
            plan = plans[matrix][0]
            if plan.input and needs_input_scale(plan):
                if unit not in reference.largest_inputs:
                    raise UnsupportedError(
                        f"no text passes through {quoted(unit.name)}, so its input scale cannot be calibrated. "
                        "Give it `input: auto`."
                    )
                below = plan.input.element.largest if plan.input.global_scale else 1.0
                element = E4M3 if plan.input.global_scale else plan.input.element
                done.input_scales[matrix] = _scale_for(reference.largest_inputs[unit] / below, element)
    if has_kv:
        attention = attention_of(model, layer_idx)
        for leaf, largest in zip(("k_scale", "v_scale"), reference.largest_kv, strict=True):
            done.tensors[f"{attention}.{leaf}"] = _scale_for(largest, E4M3)
