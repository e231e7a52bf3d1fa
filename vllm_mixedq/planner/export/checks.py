"""What cannot be exported."""

from vllm_mixedq.checkpoints.formats.compressed_tensors_writer import format_of, why_not_exportable
from vllm_mixedq.checkpoints.storage import why_not_16_bit
from vllm_mixedq.errors import RecipeError, UnsupportedError, quoted
from vllm_mixedq.planner.export import portability
from vllm_mixedq.planner.export.calibration import needs_input_scale
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.model.units import MatrixPlans, Unit
from vllm_mixedq.planner.model.weights import stored_matrix
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import ActivationScheme, WeightScheme


def schemes_of(matrix: Matrix, plans: MatrixPlans) -> portability.Schemes:
    return plans[matrix][0].weight, plans[matrix][0].input


def shares_one_table(model: Model, plans: MatrixPlans) -> bool:
    """Return whether a tied head is written as the embedding. One with a scheme of its own is written separately."""
    return model.is_tied and plans[model.head][0].weight in (None, plans[model.embedding][0].weight)


def why_not_transposed(weight: WeightScheme, input: ActivationScheme | None) -> str | None:
    """Return why a layer that the model stores transposed, as GPT-2 does, cannot be exported in this scheme."""
    if "pack-quantized" in format_of(weight, input):
        return None
    return "the model stores it transposed, and vLLM would transpose codes that are not packed"


def require_exportable(model: Model, plans: MatrixPlans, recipe_name: str) -> None:
    """Raise if compressed-tensors cannot hold the plans, or if they quantize nothing."""
    for unit in model.units:
        for matrix in unit.matrices:
            if reason := _why_not(model, unit, matrix, plans):
                plan = plans[matrix][0]
                raise RecipeError(
                    f"{plan.rule.where if plan.rule else recipe_name}: compressed-tensors cannot hold "
                    f"{quoted(matrix.name)} as {name_of(plan.weight)} with input {name_of(plan.input)}: {reason}. "
                    "Give it another scheme, or serve the recipe directly."
                )
    own = {matrix.source.module for matrix in plans}
    for module, tensors in model.files.checkpoint.tensors.modules.items():
        if module not in own and (reason := why_not_16_bit(module, tensors)):
            raise UnsupportedError(f"{reason}, outside the language model's layers. Start from the 16-bit model.")
    if not any(shards[0].weight for shards in plans.values()):
        raise RecipeError(f"{recipe_name} quantizes no layer, so there is nothing to write. Give it a `weight`.")


def _why_not(model: Model, unit: Unit, matrix: Matrix, plans: MatrixPlans) -> str | None:
    plan = plans[matrix][0]
    if len({(shard.weight, shard.input) for shard in plans[matrix]}) > 1:
        return "it is one tensor on disk, and `fused: split` gives its shards different schemes"
    if plan.weight is None:
        return None
    if unit.is_transposed and (reason := why_not_transposed(plan.weight, plan.input)):
        return reason
    if unit.layer_idx is None and needs_input_scale(plan):
        return "input scales are calibrated only inside the decoder layers"
    if plan.storage and plan.is_as_stored and any(slot.role == "column_groups" for slot in plan.storage.specs):
        stored = stored_matrix(model.files, matrix, plan.storage, model.device).weight()
        if stored.column_order is not None:
            return "its groups are stored out of order (act-order)"
    return why_not_exportable(plan.weight, plan.input)
