"""Transformers with a rounded KV cache, and a look at an engine's caches."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.qwen3.modeling_qwen3 import eager_attention_forward

from vllm_mixedq.numerics.kv_cache import rounded_cache


def with_cache_types(model, types, scales=None):
    """`types` has each layer's cache type, and `scales` the (key, value) scales of the layers that have some."""

    def attend(module, query, key, value, *arguments, **keywords):
        name, pair = types[module.layer_idx], (scales or {}).get(module.layer_idx, (None, None))
        rounded = [
            rounded_cache(x.transpose(1, 2).half(), name, is_key=x is key, scale=scale).float().transpose(1, 2)
            for x, scale in zip((key, value), pair, strict=True)
        ]
        return eager_attention_forward(module, query, *rounded, *arguments, **keywords)

    AttentionInterface.register("typed_cache", attend)
    AttentionMaskInterface.register("typed_cache", eager_mask)
    model.set_attn_implementation("typed_cache")
    return model


def attention_layers(model):
    return [module for module in model.modules() if hasattr(module, "impl") and hasattr(module, "kv_cache_dtype")]


def served_cache_types(llm):
    """Each attention layer's type, as vLLM names it."""
    return llm.apply_model(lambda model: [layer.kv_cache_dtype for layer in attention_layers(model)])[0]
