"""Give each of vLLM's layers the method that its plan calls for."""

from typing import TYPE_CHECKING

from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from vllm_mixedq.engine.loading.expert_geometry import refuse_unusual_layout
from vllm_mixedq.engine.methods.build import ModelBuild
from vllm_mixedq.engine.methods.direct_loading import are_misread_by_the_model, is_misread_by_the_model
from vllm_mixedq.engine.methods.embedding import MixedqEmbeddingMethod, own_plan, unquantized_embedding_method
from vllm_mixedq.engine.methods.kv_cache import attention_method
from vllm_mixedq.engine.methods.linear import MixedqLinearMethod
from vllm_mixedq.engine.methods.moe import MixedqMoEMethod
from vllm_mixedq.engine.methods.unquantized import Mixedq16BitMoEMethod, add_checks

if TYPE_CHECKING:
    from vllm_mixedq.engine.config import MixedqConfig

UNNAMED = "unnamed."


def method_for(config: "MixedqConfig", build: ModelBuild, layer: nn.Module, name: str) -> QuantizeMethodBase | None:
    """Return a layer's method, or None to leave the layer to vLLM."""
    if not isinstance(layer, LinearBase | VocabParallelEmbedding | RoutedExperts):
        if config.posing_as is not None and not hasattr(layer, "kv_cache_dtype"):
            return config.posing_as.get_quant_method(layer, name)  # a kind of layer that only stock knows
        return attention_method(config, build, layer, name)
    build.kernels.config = get_current_vllm_config()
    name = name or _name_for(build, layer)
    if isinstance(layer, RoutedExperts):
        return _experts_method(build, layer, name)
    build.fusions = config.packed_modules_mapping
    if isinstance(layer, LinearBase):
        return linear_method(build, layer, name)
    if build.is_draft and not build.resolver.checkpoint.is_quantized:
        return None  # vLLM will put the target's in its place
    return embedding_method(build, layer, name)


def embedding_method(build: ModelBuild, layer: VocabParallelEmbedding, name: str) -> QuantizeMethodBase:
    plan, geometry = build.plan(layer, name)
    if plan.is_untouched_16_bit:
        return unquantized_embedding_method(build, plan, geometry)
    is_tied = getattr(build.kernels.config.model_config.hf_text_config, "tie_word_embeddings", False)
    if is_tied and not plan.shards[0].stock_only:
        return MixedqEmbeddingMethod(build, own_plan(build, plan), geometry)
    return build.handover.method_for(layer, (plan,), lambda plans: MixedqEmbeddingMethod(build, plans[0], geometry))


def linear_method(build: ModelBuild, layer: LinearBase, name: str) -> QuantizeMethodBase:
    plan, geometry = build.plan(layer, name)
    if plan.is_untouched_16_bit:
        return add_checks(UnquantizedLinearMethod(), build, plan, geometry)
    if is_misread_by_the_model(build, plan):
        return MixedqLinearMethod(build, own_plan(build, plan), geometry)
    return build.handover.method_for(layer, (plan,), lambda plans: MixedqLinearMethod(build, plans[0], geometry))


def _experts_method(build: ModelBuild, layer: RoutedExperts, name: str) -> QuantizeMethodBase:
    plans, geometry = build.plan_experts(layer, name)
    is_misread = are_misread_by_the_model(build, plans, geometry)
    if all(plan.is_untouched_16_bit for plan in plans) and not is_misread:
        return Mixedq16BitMoEMethod(build, plans, layer.moe_config)
    build.kernels.moe = layer.moe_config
    if is_misread:
        return MixedqMoEMethod(build, tuple(own_plan(build, plan) for plan in plans), geometry, layer.moe_config)
    method = build.handover.method_for(
        layer, plans, lambda own: MixedqMoEMethod(build, own, geometry, layer.moe_config)
    )
    if isinstance(method, MixedqMoEMethod):
        refuse_unusual_layout(layer)
    return method


def _name_for(build: ModelBuild, layer: nn.Module) -> str:
    if isinstance(layer, VocabParallelEmbedding):
        return "lm_head" if isinstance(layer, ParallelLMHead) else "model.embed_tokens"
    return f"{UNNAMED}{sum(known.startswith(UNNAMED) for known in build.plans)}"
