"""vLLM's private attributes of layers, behind public names. `private_kernels.py` has those of its kernel registries.

A name that is read raises if vLLM drops it. A name that is only written would not, so `checker/hooks.py` lists it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor, nn

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext
    from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
    from vllm.v1.attention.backend import AttentionLayer

RoutingTables = tuple[Tensor, Tensor, Tensor]
"""Maps between global, physical and local expert ids, which only round-robin expert placement has."""


def skip_layerwise_reload(module: nn.Module, skip: bool = True) -> None:
    """Exempt a module from vLLM's own reload, which counts the values copied into each parameter."""
    vars(module)["_skip_layerwise_reload"] = skip


def expert_routing_tables(layer: RoutedExperts) -> RoutingTables | None:
    return layer._expert_routing_tables()


def expert_map(layer: RoutedExperts) -> Tensor | None:
    """Return each expert's id on this rank, or -1. The public `expert_map` can be a mask in its place."""
    return layer._expert_map  # type: ignore[return-value]


def local_expert_id(layer: RoutedExperts, global_id: int) -> int:
    """Return an expert's id on this rank, or -1 if another rank holds it."""
    return layer._map_global_expert_id_to_local_expert_id(global_id)


def lora_context(experts: LoRAExpertsMixin) -> MoELoRAContext | None:
    return experts._lora_context


def kv_cache_scales(attention: AttentionLayer) -> tuple[Tensor, Tensor]:
    """Return the scales of an attention layer's keys and values."""
    return attention._k_scale, attention._v_scale


def rotary_embedding_cache() -> dict:
    """Return the rotary embeddings that vLLM shares between all the models of a process."""
    from vllm.model_executor.layers import rotary_embedding

    return rotary_embedding._ROPE_DICT


class SupportsEveryLayer:
    """Answers the abstract queries of a MoE kernel, which vLLM puts only to the kernels that it chooses among."""

    _supports_current_device = _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_quant_scheme = _supports_activation = _supports_parallel_config = staticmethod(lambda *_: True)
