"""Give each of vLLM's layers the method that its plan calls for."""

import re
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from vllm_mixedq.engine.build import ModelBuild
from vllm_mixedq.engine.linear import MixedqLinearMethod
from vllm_mixedq.engine.unquantized import Mixedq16BitEmbeddingMethod, Mixedq16BitLinearMethod
from vllm_mixedq.errors import UnsupportedError, printable


def method_for(config: Any, build: ModelBuild, layer: Any, name: str) -> Any:
    """None leaves the layer to vLLM."""
    if isinstance(layer, RoutedExperts):
        build.require_16_bit_experts(name)
        return None
    if not isinstance(layer, LinearBase | VocabParallelEmbedding):
        # With this method, stored cache scales reach attention. vLLM refuses it beside an e5m2 cache.
        has_fp8_cache = re.match("fp8(?!_e5m2)", str(getattr(layer, "kv_cache_dtype", "")))
        return BaseKVCacheMethod(config) if has_fp8_cache and build.resolver.checkpoint.is_quantized else None
    is_linear = isinstance(layer, LinearBase)
    build.kernels.config = get_current_vllm_config()
    if not name:
        name = "unnamed" if is_linear else "lm_head" if isinstance(layer, ParallelLMHead) else "model.embed_tokens"
    plan, geometry = build.plan(layer, name, config.packed_modules_mapping)
    if plan.is_untouched_16_bit:
        return (Mixedq16BitLinearMethod if is_linear else Mixedq16BitEmbeddingMethod)(build, plan, geometry)
    if not is_linear and not isinstance(layer, ParallelLMHead):
        fix = "Use a checkpoint that keeps it in 16 bits" if plan.shards[0].storage else "Remove the rule that names it"
        raise UnsupportedError(f"mixedq does not quantize embeddings, and {printable(name)} is one. {fix}.")
    build.methods.append(MixedqLinearMethod(build, plan, geometry))
    return build.methods[-1]
