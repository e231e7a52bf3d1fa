"""Load a quantized layer that the model runs in 16 bits, into the plain weight that the model has made for it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase

from vllm_mixedq.engine.compat import private
from vllm_mixedq.engine.loading.geometry import geometry_of
from vllm_mixedq.engine.loading.linear import LayerLoader, LoadDevices
from vllm_mixedq.engine.methods.base import Placeholder, our_loader, placeholder_dtypes
from vllm_mixedq.engine.methods.build import ModelBuild
from vllm_mixedq.engine.methods.handover import with_plans
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan

_REASON = "the model reads its weight itself, so it is held in 16 bits"


def plan_in_16_bits(build: ModelBuild, plan: LayerPlan) -> LayerPlan:
    """Return, and record, the plan of a layer that stays in 16 bits whatever the recipe asks."""
    name = plan.layer.name
    for shard in plan.shards:
        if shard.stock_only or (shard.storage and shard.storage.role_of("weight") is None):
            raise UnsupportedError(
                f"vLLM builds {name} as a 16-bit layer, and the checkpoint stores it packed, as "
                f"{shard.scheme_names[0]}. Use a checkpoint that leaves that layer in 16 bits or in FP8."
            )
    if any(shard.rule and not shard.is_as_stored for shard in plan.shards):
        build.notes.append(f"no rule applies to {name.rpartition('.')[2]}: {_REASON}.")
    shards = (
        ShardPlan(shard=shard.shard, storage=shard.storage, rule=None, reasons=(*shard.reasons, _REASON))
        for shard in (plan.own or plan).shards
    )
    plan = LayerPlan(plan.layer, tuple(shards))
    build.record([plan])
    return plan


def dequantize_on_load(build: ModelBuild, layer: LinearBase, plan: LayerPlan) -> None:
    """Have a layer with vLLM's 16-bit method dequantize into its weight, in place, since models keep views of it."""
    method, geometry = layer.quant_method, geometry_of(layer, build.tp_size)
    with_plans(method, (plan,))
    if plan.is_untouched_16_bit or build.device.type == "meta":
        return
    loader = LayerLoader(plan, geometry, layer.params_dtype, LoadDevices(build.device, build.device))
    process_weights, is_loaded = method.process_weights_after_loading, build.is_dummy

    def receiver(leaf: str) -> Callable[..., None]:
        @our_loader
        def weight_loader(
            param: Tensor, loaded_weight: Tensor, loaded_shard_id: str | int | tuple[int, ...] | None = None
        ) -> None:
            nonlocal is_loaded
            loader.receive(leaf, loaded_weight, loaded_shard_id)
            if is_loaded := loader.is_complete:
                values = torch.cat([shard.weight for shard in loader.finish()])  # type: ignore[misc]
                layer.get_parameter("weight").data[: len(values)].copy_(values)

        return weight_loader

    def check_then_process(layer: nn.Module) -> None:
        if not is_loaded:
            loader.finish()
        process_weights(layer)

    for leaf, dtype in placeholder_dtypes(plan, build.tensors, layer.params_dtype).items():
        if leaf != "weight":
            layer.register_parameter(
                leaf, Placeholder(torch.empty(0, dtype=dtype, device=build.device), requires_grad=False)
            )
        getattr(layer, leaf).weight_loader = receiver(leaf)
    # vLLM's own reload counts the values copied into each parameter, and none is copied into a slot.
    private.skip_layerwise_reload(layer)
    vars(method)["process_weights_after_loading"] = check_then_process
