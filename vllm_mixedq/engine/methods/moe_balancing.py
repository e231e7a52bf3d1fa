"""Support for `--enable-eplb`, under which vLLM moves experts between ranks as rows of their layer's parameters."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from vllm_mixedq.errors import RecipeError, printable


def require_like_layers(layers: Sequence[Any]) -> None:
    """Refuse balancing over layers of experts that differ, since vLLM moves them all through one set of buffers."""
    if not any(layer.moe_config.moe_parallel_config.enable_eplb for layer in layers):
        return
    kinds: dict[object, Any] = {}
    for layer in layers:
        plans = layer.quant_method.plans
        served = [(plan.shards[0].scheme_names[1:], plan.shards[0].pinned_kernel, plan.why_stock) for plan in plans]
        kinds.setdefault(tuple(served), layer)
    if len(kinds) > 1:
        first, second, *_ = map(_described, kinds.values())
        raise RecipeError(
            f"--enable-eplb needs all layers of experts to be alike, but {first}, and {second}. "
            "Give them one rule, or drop the flag."
        )


def keep_shared_scales_out_of_balancing(layer: nn.Module, num_experts: int) -> None:
    """Turn each input scale that the experts share into a buffer, since it has no row for each of them."""
    for module in layer.modules():
        for name, scale in list(module.named_parameters(recurse=False)):
            has_rows = scale.shape[:1] == (num_experts,) and scale.is_contiguous()
            if "input_scale" in name and scale.numel() and not has_rows:
                delattr(module, name)
                module.register_buffer(name, scale.data)


def _described(layer: Any) -> str:
    schemes = dict.fromkeys(" with input ".join(plan.shards[0].scheme_names[1:]) for plan in layer.quant_method.plans)
    return f"{printable(layer.layer_name)} is {' and '.join(schemes)} on {layer.quant_method.plans[0].shards[0].kernel}"
