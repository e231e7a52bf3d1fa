"""A recipe's `fused` setting: what happens to a fused layer whose shards ask for different schemes."""

from dataclasses import replace

from vllm_mixedq.checkpoints.layers import Layer
from vllm_mixedq.errors import RecipeError, printable
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.schemes.fallback import Fallback, FallbackKind
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import precision


def reconcile_shards(recipe: Recipe, layer: Layer, plans: list[ShardPlan]) -> list[ShardPlan]:
    """Return the shards' plans, promoted to the most precise among them unless the layer is to be split."""
    if len(plans) == 1 or len({(plan.weight, plan.input, plan.pinned_kernel) for plan in plans}) == 1:
        return plans
    is_stored_quantized = any(plan.storage for plan in plans)
    only_the_disk_differs = len({plan.stored for plan in plans}) > 1 and all(plan.is_as_stored for plan in plans)
    if recipe.fused == "error" and not only_the_disk_differs:
        shards = "; ".join(
            f"{printable(plan.shard.name)} gets {name_of(plan.weight)} with input {name_of(plan.input)} "
            f"on kernel {plan.kernel}, from {_origin(plan)}"
            for plan in _one_of_each(layer, plans)
        )
        raise RecipeError(
            f"{recipe.source}: vLLM fuses {printable(layer.name)}, but {shards}. "
            "Give them one scheme, or set `fused: promote` or `fused: split`."
        )
    if recipe.fused != "promote" or is_stored_quantized:
        return plans
    best = max(plans, key=lambda plan: (precision(plan.weight), precision(plan.input)))
    return [_promoted(plan, best) for plan in plans]


def _one_of_each(layer: Layer, plans: list[ShardPlan]) -> list[ShardPlan]:
    return [part[0] for part in LayerPlan(layer, tuple(plans)).parts()] if layer.is_experts else plans


def _origin(plan: ShardPlan) -> str:
    return f"'{plan.rule.text}'" if plan.rule else "the defaults"


def _promoted(plan: ShardPlan, best: ShardPlan) -> ShardPlan:
    for asked, given in (
        (plan.weight, best.weight),
        (plan.input, best.input),
        (plan.pinned_kernel or "auto", best.pinned_kernel or "auto"),
    ):
        if asked != given:
            old, new = (value if isinstance(value, str) else name_of(value) for value in (asked, given))
            leader = printable(best.shard.name.rpartition(".")[2])
            leader += "" if best.shard.expert is None else f" of expert {best.shard.expert}"
            step = Fallback(
                FallbackKind.PROMOTION, old, f"promoted to {new}, to match {leader} in the same fused layer"
            )
            steps = (step, *best.fallbacks)
            return replace(best, shard=plan.shard, rule=plan.rule, reasons=plan.reasons, fallbacks=steps)
    return plan
