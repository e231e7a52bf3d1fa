"""What an export will hold, and what cannot be exported."""

from dataclasses import replace

from vllm_mixedq.checkpoints import vllm_models
from vllm_mixedq.checkpoints.formats.compressed_tensors_writer import why_not_exportable
from vllm_mixedq.checkpoints.storage import Storage, why_not_16_bit
from vllm_mixedq.errors import RecipeError, quoted
from vllm_mixedq.planner.export import portability
from vllm_mixedq.planner.export.calibration.static_scales import needs_input_scale
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.model.outline import rule_warnings, why_not_transposed
from vllm_mixedq.planner.model.units import MatrixPlans, Unit
from vllm_mixedq.planner.model.weights import matrix_on_disk, stored_matrix
from vllm_mixedq.recipes.plans import ShardPlan
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.fallback import FallbackKind
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import data_free
from vllm_mixedq.utils.formatting import counted
from vllm_mixedq.utils.messages import Messages


def schemes_of(matrix: Matrix, plans: MatrixPlans) -> portability.Schemes:
    return plans[matrix][0].weight, plans[matrix][0].input


def shares_one_table(model: Model, plans: MatrixPlans) -> bool:
    """Return whether a tied head is written as the embedding. One with a scheme of its own is written separately."""
    return model.is_tied and plans[model.head][0].weight in (None, plans[model.embedding][0].weight)


def _require_exportable(model: Model, plans: MatrixPlans, recipe_name: str) -> None:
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
    for module in quantized_outside_units(model):
        matrix_on_disk(model.files, module)
    if not any(shards[0].weight for shards in plans.values()):
        raise RecipeError(f"{recipe_name} quantizes no layer, so there is nothing to write. Give it a `weight`.")


def quantized_outside_units(model: Model) -> dict[str, Storage]:
    """Return how each quantized module that is in no unit is stored, such as a tower's."""
    own, checkpoint = {matrix.source.module for matrix in model.stored}, model.files.checkpoint
    modules = (name for name, tensors in checkpoint.tensors.modules.items() if why_not_16_bit(name, tensors))
    return {
        name: storage for name in modules if name not in own and (storage := checkpoint.storage_of((name,), (), None))
    }


def export_plans(model: Model, resolver: Resolver, rounding: str | None, messages: Messages) -> MatrixPlans:
    """Return what to write: the recipe's plans, with `rounding` if it is given. Raise if that cannot be written."""
    plans = model.resolve(resolver)
    messages.warn(*rule_warnings(resolver), *resolver.warnings(), *_fallbacks(plans), *model.unplanned_warnings())
    for unit in model.units:
        if unit.is_draft and any(needs_input_scale(plans[matrix][0]) for matrix in unit.matrices):
            messages.warn("no text passes through the MTP layers, so they get no input scales and stay as stored.")
            plans |= {matrix: model.stored[matrix] for matrix in unit.matrices}
        for matrix in unit.matrices:
            plans[matrix] = tuple(_with_rounding(plan, rounding) for plan in plans[matrix])
            if unit.layer_idx is None or unit.is_draft:
                if unit.is_draft and plans[matrix][0].is_gptq:
                    messages.warn("no text passes through the MTP layers, so they are rounded with `clip`.")
                plans[matrix] = tuple(replace(plan, is_gptq=False) for plan in plans[matrix])
    _require_exportable(model, plans, resolver.recipe.source)
    if others := list(quantized_outside_units(model)):
        messages.warn(
            f"{counted(len(others), 'quantized layer')} outside the decoder layers' linear layers and experts, "
            f"such as {quoted(others[0])}, will be written in 16 bits."
        )
    return plans


def _with_rounding(plan: ShardPlan, rounding: str | None) -> ShardPlan:
    if rounding is None or plan.is_as_stored or plan.weight is None:
        return plan
    return replace(plan, rounding=data_free(rounding), is_gptq=rounding == "gptq")


def _fallbacks(plans: MatrixPlans) -> list[str]:
    """Return a warning for each fallback that changes what is stored."""
    first_names: dict[str, str] = {}
    for matrix, shards in plans.items():
        for step in shards[0].fallbacks:
            if step.kind is not FallbackKind.KERNEL:
                first_names.setdefault(str(step), matrix.name)
    return [f"{step} (as in {quoted(name)})" for step, name in first_names.items()]


def _why_not(model: Model, unit: Unit, matrix: Matrix, plans: MatrixPlans) -> str | None:
    plan = plans[matrix][0]
    if len({(shard.weight, shard.input) for shard in plans[matrix]}) > 1:
        return "it is one tensor on disk, and `fused: split` gives its shards different schemes"
    if plan.weight is None:
        return None
    if unit.is_transposed and (reason := why_not_transposed(plan.weight, plan.input)):
        return reason
    if vllm_models.tears_blocks(vllm_models.row_order(model.config, matrix.name, matrix.rows), plan.weight):
        return "vLLM reorders its rows across the blocks"
    if unit.layer_idx is None and needs_input_scale(plan):
        return "input scales are calibrated only inside the decoder layers"
    if (
        model.files.has_weights
        and plan.storage
        and plan.is_as_stored
        and any(slot.role == "column_groups" for slot in plan.storage.specs)
    ):
        stored = stored_matrix(model.files, matrix, plan.storage, model.device).weight()
        if stored.column_order is not None:
            return "its groups are stored out of order (act-order)"
    return why_not_exportable(plan.weight, plan.input)
