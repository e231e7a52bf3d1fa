"""Attention's KV cache, which takes a checkpoint's settings and scales as it does in stock vLLM."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from vllm_mixedq.utils.formatting import cause_of

if TYPE_CHECKING:
    from torch import nn
    from vllm.config.cache import CacheDType
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.model_executor.models.utils import WeightsMapper

    from vllm_mixedq.engine.methods.build import ModelBuild


class StockKVCache:
    """The part of a `QuantizationConfig` that attention reads, answered by the config that stock would have built."""

    stock: QuantizationConfig | None

    @property
    def kv_cache_scheme(self) -> dict[str, Any] | None:
        """The scheme of a compressed-tensors checkpoint. It turns the FP8 cache on, and can give each head a scale."""
        return None if _why_scheme_is_unread(self.stock) else getattr(self.stock, "kv_cache_scheme", None)

    def get_kv_cache_dtype(self, prefix: str) -> CacheDType | None:
        return None if self.stock is None else self.stock.get_kv_cache_dtype(prefix)

    def get_cache_scale_mapper(self) -> WeightsMapper:
        return (self.stock or QuantizationConfig).get_cache_scale_mapper()


def attention_method(
    config: QuantizationConfig, stock: QuantizationConfig | None, build: ModelBuild, layer: nn.Module, name: str
) -> QuantizeMethodBase | None:
    """Return the method that loads a layer's cache scales, or None if it takes none."""
    from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
    from vllm.v1.kv_cache_interface import is_quantized_kv_cache

    cache_dtype = getattr(layer, "kv_cache_dtype", None)
    # Stored scales are for e4m3, and vLLM refuses the method beside an e5m2 cache.
    if not isinstance(cache_dtype, str) or cache_dtype == "fp8_e5m2":
        return None
    if reason := _why_scheme_is_unread(stock):
        note = f"the checkpoint's kv_cache_scheme and cache scales are not used, since vLLM refuses them: {reason}."
        if note not in build.notes:
            build.notes.append(note)
        return None
    method = stock and stock.get_quant_method(layer, name)
    if isinstance(method, BaseKVCacheMethod):
        return method
    # Stock drops the scales of a GPTQ or AWQ checkpoint that has some.
    has_scales = is_quantized_kv_cache(cache_dtype) and build.resolver.checkpoint.is_quantized
    return BaseKVCacheMethod(config) if has_scales else None


def _why_scheme_is_unread(stock: QuantizationConfig | None) -> str | None:
    scheme = getattr(stock, "kv_cache_scheme", None)
    if scheme is None:
        return None
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
        CompressedTensorsKVCacheMethod,
    )

    try:
        CompressedTensorsKVCacheMethod.validate_kv_cache_scheme(scheme)
    except (NotImplementedError, ValueError) as refusal:
        return cause_of(refusal, all_lines=True)
    return None
