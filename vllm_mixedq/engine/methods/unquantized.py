"""The methods of layers that stay in 16 bits: vLLM's own, with the checks that they lack."""

import functools
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from vllm_mixedq.checkpoints.checkpoint import DAMAGED
from vllm_mixedq.checkpoints.headers import TensorIndex
from vllm_mixedq.checkpoints.storage import describe
from vllm_mixedq.engine.loading.geometry import Geometry
from vllm_mixedq.engine.loading.linear import require_16_bit
from vllm_mixedq.engine.methods.base import Placeholder, is_left_out, our_loader
from vllm_mixedq.engine.methods.build import ModelBuild
from vllm_mixedq.engine.methods.handover import AnyMethod, plans_of, with_plans
from vllm_mixedq.errors import CheckpointError, UnsupportedError
from vllm_mixedq.numerics.quantizer import require_finite
from vllm_mixedq.recipes.plans import LayerPlan


def add_checks(method: AnyMethod, build: ModelBuild, plan: LayerPlan, geometry: Geometry) -> AnyMethod:
    """Return vLLM's 16-bit method for a linear layer or an embedding, made to refuse a wrong dtype and NaN.

    The checks go on the object, since models give their fastest kernels only to a method of exactly vLLM's class.
    """
    create_weights, process_weights = method.create_weights, method.process_weights_after_loading

    def create_checked_weights(
        layer: nn.Module, *arguments: Any, weight_loader: Callable[..., Any], **keywords: Any
    ) -> None:
        @our_loader
        @functools.wraps(weight_loader)
        def checking_loader(param: Tensor, loaded_weight: Tensor, *rest: Any, **more: Any) -> Any:
            build.reloads.note_16_bit_tensor()
            require_16_bit((plans_of(layer) or (plan,))[0].layer.name, loaded_weight)
            return weight_loader(param, loaded_weight, *rest, **more)

        create_weights(layer, *arguments, weight_loader=checking_loader, **keywords)

    def check_then_process(layer: nn.Module) -> None:
        if not is_left_out(layer):
            build.after_last_tensor()
            _require_finite_shards(cast(Tensor, layer.weight), plan, geometry)
            process_weights(layer)

    vars(method).update(create_weights=create_checked_weights, process_weights_after_loading=check_then_process)
    return with_plans(method, (plan,))


def _require_finite_shards(weight: Tensor, plan: LayerPlan, geometry: Geometry) -> None:
    if isinstance(weight, Placeholder):
        raise UnsupportedError(
            f"the model ties {plan.layer.name} to its embedding in a way of its own, so mixedq cannot "
            "quantize that embedding. Remove the rule that names it."
        )
    first = 0
    for shard, rows in zip(plan.layer.shards, geometry.rows, strict=True):
        require_finite(weight.data[first : first + len(rows)], describe(plan.layer.names_on_disk(shard)[0], "weight"))
        first += len(rows)


class Mixedq16BitMoEMethod(UnquantizedFusedMoEMethod):
    """vLLM's 16-bit method for experts, made to refuse a wrong dtype, NaN and a missing expert."""

    def __init__(self, build: ModelBuild, plans: tuple[LayerPlan, ...], moe: FusedMoEConfig) -> None:
        super().__init__(moe)
        self.plans = plans
        self._build = build
        for plan in plans:
            require_every_expert(plan, build.tensors)

    def create_weights(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        weight_loader = keywords.pop("weight_loader")

        @our_loader
        @functools.wraps(weight_loader)
        def checking_loader(param: Tensor, loaded_weight: Tensor, *rest: Any, **more: Any) -> Any:
            self._build.reloads.note_16_bit_tensor()
            require_16_bit(layer.layer_name, loaded_weight)
            require_finite(loaded_weight, f"an expert of {layer.layer_name}")
            return weight_loader(param, loaded_weight, *rest, **more)

        super().create_weights(layer, *arguments, weight_loader=checking_loader, **keywords)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:  # type: ignore[override]
        self._build.after_last_tensor()
        super().process_weights_after_loading(layer)


def require_every_expert(plan: LayerPlan, tensors: TensorIndex) -> None:
    """Refuse a checkpoint that lacks some experts. vLLM counts a stack as loaded once any one expert has come."""
    names = [plan.layer.names_on_disk(shard)[0] for shard in plan.layer.shards]
    missing = [name for name in names if not tensors.tensors_of(name)]
    if 0 < len(missing) < len(names):
        raise CheckpointError(f"the tensor {describe(missing[0], 'weight')} is missing. {DAMAGED}")
