"""Plan again the layers that a model names wrongly.

While a model is built, a layer is known only by the `prefix` that it is given. Some models give one that is not the
layer's place, as Granite 4 does `mixer` for `mamba`, or give none. Rules and checkpoints go by the place.
"""

from collections import defaultdict
from typing import Any

from torch import nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from vllm_mixedq.engine.build import ModelBuild
from vllm_mixedq.engine.lifecycle import is_our_loader, own_way_of_loading
from vllm_mixedq.engine.linear import MixedqLinearMethod
from vllm_mixedq.engine.methods import UNNAMED, linear_method
from vllm_mixedq.engine.unquantized import Mixedq16BitLinearMethod
from vllm_mixedq.recipes.plans import LayerPlan


def plan_by_place(build: ModelBuild, model: nn.Module) -> None:
    """Call it once the model is built, and before it is loaded."""
    places: dict[Any, list[str]] = defaultdict(list)
    for place, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, LinearBase | RoutedExperts) and hasattr(module.quant_method, "plans"):
            places[module].append(place.removesuffix(".routed_experts"))
    for layer, its_places in places.items():
        plan = layer.quant_method.plans[0]
        name = plan.layer.name.rpartition(".")[0] if plan.layer.is_experts else plan.layer.name
        # A draft's prefixes continue the target's, as the names in its checkpoint do.
        if name in its_places or _is_on_disk(build, plan) or (build.is_draft and not name.startswith(UNNAMED)):
            continue
        if isinstance(layer, LinearBase):
            _plan_again(build, layer, its_places[0])
        else:
            build.notes.append(f"the model calls {its_places[0]} '{name}', so only a rule for that name reaches it.")


def _is_on_disk(build: ModelBuild, plan: LayerPlan) -> bool:
    return plan.layer.names_on_disk(plan.layer.shards[0])[0] in build.tensors


def _plan_again(build: ModelBuild, layer: Any, place: str) -> None:
    old = layer.quant_method
    build.plans.pop(old.plan.layer.name, None)
    with set_current_vllm_config(build.kernels.config):
        new = layer.quant_method = linear_method(build, layer, place)
    if isinstance(old, Mixedq16BitLinearMethod) and isinstance(new, Mixedq16BitLinearMethod):
        return
    if isinstance(old, MixedqLinearMethod):
        build.methods.remove(old)
    for name in layer._parameters.keys() - {"bias"}:
        if not is_our_loader(getattr(layer, name).weight_loader):
            raise own_way_of_loading(place)
        delattr(layer, name)
    layer._skip_layerwise_reload = False
    cols = getattr(layer, "input_size_per_partition", layer.input_size)
    sizes = cols, layer.output_partition_sizes, layer.input_size, layer.output_size
    loader = getattr(layer, "weight_loader_v2", layer.weight_loader)
    with build.device:
        new.create_weights(layer, *sizes, layer.params_dtype, weight_loader=loader)
    layer.update_param_tp_status()
