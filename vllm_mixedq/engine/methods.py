"""Give each of vLLM's layers the method that its plan calls for."""

import re
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from vllm_mixedq.engine.build import ModelBuild
from vllm_mixedq.engine.embedding import Mixedq16BitEmbeddingMethod, MixedqEmbeddingMethod
from vllm_mixedq.engine.expert_geometry import refuse_unusual_layout
from vllm_mixedq.engine.linear import MixedqLinearMethod
from vllm_mixedq.engine.moe import MixedqMoEMethod
from vllm_mixedq.engine.unquantized import Mixedq16BitLinearMethod, Mixedq16BitMoEMethod

UNNAMED = "unnamed."


def method_for(config: Any, build: ModelBuild, layer: Any, name: str) -> Any:
    """None leaves the layer to vLLM."""
    if not isinstance(layer, LinearBase | VocabParallelEmbedding | RoutedExperts):
        # With this method, stored cache scales reach attention. vLLM refuses it beside an e5m2 cache.
        has_fp8_cache = re.match("fp8(?!_e5m2)", str(getattr(layer, "kv_cache_dtype", "")))
        return BaseKVCacheMethod(config) if has_fp8_cache and build.resolver.checkpoint.is_quantized else None
    build.kernels.config = get_current_vllm_config()
    name = name or _name_for(build, layer)
    if isinstance(layer, RoutedExperts):
        return _experts_method(build, layer, name)
    build.fusions = config.packed_modules_mapping
    if isinstance(layer, LinearBase):
        return linear_method(build, layer, name)
    if build.is_draft and not build.resolver.checkpoint.is_quantized:
        return None  # vLLM will put the target's in its place
    plan, geometry = build.plan(layer, name)
    return (Mixedq16BitEmbeddingMethod if plan.is_untouched_16_bit else MixedqEmbeddingMethod)(build, plan, geometry)


def linear_method(build: ModelBuild, layer: Any, name: str) -> Any:
    plan, geometry = build.plan(layer, name)
    return (Mixedq16BitLinearMethod if plan.is_untouched_16_bit else MixedqLinearMethod)(build, plan, geometry)


def _experts_method(build: ModelBuild, layer: Any, name: str) -> Any:
    plans, geometry = build.plan_experts(layer, name)
    if all(plan.is_untouched_16_bit for plan in plans):
        return Mixedq16BitMoEMethod(build, plans, layer.moe_config)
    refuse_unusual_layout(layer)
    build.kernels.moe = layer.moe_config
    return MixedqMoEMethod(build, plans, geometry, layer.moe_config)


def _name_for(build: ModelBuild, layer: Any) -> str:
    if isinstance(layer, VocabParallelEmbedding):
        return "lm_head" if isinstance(layer, ParallelLMHead) else "model.embed_tokens"
    return f"{UNNAMED}{sum(known.startswith(UNNAMED) for known in build.plans)}"
