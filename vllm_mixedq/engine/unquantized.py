"""The methods of layers that stay in 16 bits: vLLM's own, with the checks that they lack."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod, register_weight_loader_v2_supported_method

from vllm_mixedq.engine.build import ModelBuild
from vllm_mixedq.engine.geometry import Geometry
from vllm_mixedq.engine.lifecycle import Slot, is_left_out
from vllm_mixedq.engine.loading import require_16_bit
from vllm_mixedq.errors import CheckpointError, UnsupportedError
from vllm_mixedq.numerics.quantizer import require_finite
from vllm_mixedq.recipes.checkpoint import DAMAGED
from vllm_mixedq.recipes.headers import TensorIndex
from vllm_mixedq.recipes.plans import LayerPlan
from vllm_mixedq.recipes.storage import describe


class Checked:
    """vLLM's loader casts any dtype quietly, and lets NaN through."""

    def __init__(self, build: ModelBuild, plan: LayerPlan, geometry: Geometry) -> None:
        super().__init__()
        self.plan = plan
        self.plans = (plan,)
        self._build = build
        self._geometry = geometry

    def create_weights(
        self: Any, layer: Any, *arguments: Any, weight_loader: Callable[..., Any], **keywords: Any
    ) -> None:
        @functools.wraps(weight_loader)
        def checking_loader(param: Tensor, loaded_weight: Tensor, *rest: Any, **more: Any) -> Any:
            self._build.updates.note_16_bit_tensor()
            require_16_bit(layer.quant_method.plan.layer.name, loaded_weight)
            return weight_loader(param, loaded_weight, *rest, **more)

        super().create_weights(layer, *arguments, weight_loader=checking_loader, **keywords)  # type: ignore[misc]

    def process_weights_after_loading(self, layer: Any) -> None:
        if is_left_out(layer):
            return
        self._build.after_last_tensor()
        if isinstance(layer.weight, Slot):
            raise UnsupportedError(
                f"the model ties {self.plan.layer.name} to its embedding in a way of its own, so mixedq cannot "
                "quantize that embedding. Remove the rule that names it."
            )
        first = 0
        for shard, rows in zip(self.plan.layer.shards, self._geometry.rows, strict=True):
            name = describe(self.plan.layer.names_on_disk(shard)[0], "weight")
            require_finite(layer.weight.data[first : first + len(rows)], name)
            first += len(rows)
        super().process_weights_after_loading(layer)  # type: ignore[misc]


@register_weight_loader_v2_supported_method
class Mixedq16BitLinearMethod(Checked, UnquantizedLinearMethod):
    pass


class Mixedq16BitMoEMethod(UnquantizedFusedMoEMethod):
    def __init__(self, build: ModelBuild, plans: tuple[LayerPlan, ...], moe: Any) -> None:
        super().__init__(moe)
        self.plans = plans
        self._build = build
        for plan in plans:
            require_every_expert(plan, build.tensors)

    def create_weights(self, layer: Any, *arguments: Any, weight_loader: Callable[..., Any], **keywords: Any) -> None:
        @functools.wraps(weight_loader)
        def checking_loader(param: Tensor, loaded_weight: Tensor, *rest: Any, **more: Any) -> Any:
            self._build.updates.note_16_bit_tensor()
            require_16_bit(layer.layer_name, loaded_weight)
            require_finite(loaded_weight, f"an expert of {layer.layer_name}")
            return weight_loader(param, loaded_weight, *rest, **more)

        super().create_weights(layer, *arguments, weight_loader=checking_loader, **keywords)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._build.after_last_tensor()
        super().process_weights_after_loading(layer)


def require_every_expert(plan: LayerPlan, tensors: TensorIndex) -> None:
    """vLLM counts a stack as loaded once any one expert has come."""
    names = [plan.layer.names_on_disk(shard)[0] for shard in plan.layer.shards]
    missing = [name for name in names if not tensors.tensors_of(name)]
    if 0 < len(missing) < len(names):
        raise CheckpointError(f"the tensor {describe(missing[0], 'weight')} is missing. {DAMAGED}")
