"""Attention's KV cache: each layer's type, and a checkpoint's scales, which it takes as it does in stock vLLM."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from vllm_mixedq.checkpoints.kv_cache import layer_number
from vllm_mixedq.engine.compat.cache_settings import owner_of_cache
from vllm_mixedq.errors import UnsupportedError, printable
from vllm_mixedq.schemes.kv_cache import FP8, NONE, known_type
from vllm_mixedq.utils.formatting import cause_of

if TYPE_CHECKING:
    from torch import nn
    from vllm.config.cache import CacheDType
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.model_executor.models.utils import WeightsMapper

    from vllm_mixedq.engine.config import MixedqConfig
    from vllm_mixedq.engine.methods.build import ModelBuild


class KVCacheHooks:
    """The part of a `QuantizationConfig` that attention reads. What no one has chosen, stock's config answers."""

    stock: QuantizationConfig | None
    cache_types: dict[int, str]
    """The type of each layer that has a cache of its own, or nothing where vLLM's own settings stand."""

    def _current_build(self) -> ModelBuild:
        raise NotImplementedError

    @property
    def kv_cache_scheme(self) -> dict[str, Any] | None:
        """The scheme of a compressed-tensors checkpoint. It turns the FP8 cache on, and can give each head a scale."""
        if self.cache_types and set(self.cache_types.values()) != {FP8}:
            return None
        return None if _why_scheme_is_unread(self.stock) else getattr(self.stock, "kv_cache_scheme", None)

    def get_kv_cache_dtype(self, prefix: str) -> CacheDType | None:
        is_draft = self._current_build().is_draft
        if not self.cache_types:
            return None if self.stock is None else self.stock.get_kv_cache_dtype(prefix)
        # One type for all is the engine's own setting.
        if is_draft or len(set(self.cache_types.values())) == 1:
            return None
        name = _planned_type(self.cache_types, owner_of_cache(prefix))
        return None if name == NONE else cast("CacheDType", name)

    def get_cache_scale_mapper(self) -> WeightsMapper:
        return (self.stock or QuantizationConfig).get_cache_scale_mapper()


def _planned_type(types: dict[int, str], owner: str | None) -> str:
    number = None if owner is None else layer_number(owner)
    return NONE if number is None else types.get(number, NONE)


def built_cache_types(model: nn.Module, planned: dict[int, str]) -> dict[int, str]:
    """Return the type of each layer's own cache in a model that is built. One that is not as planned is an error."""
    built = {}
    for module in model.modules():
        name, cache_dtype = getattr(module, "layer_name", None), getattr(module, "kv_cache_dtype", None)
        if not (isinstance(name, str) and isinstance(cache_dtype, str)):
            continue
        is_reader = getattr(module, "kv_sharing_target_layer_name", None)
        if is_reader or getattr(module, "attn_type", "decoder") != "decoder" or (number := layer_number(name)) is None:
            continue
        built[number] = known_type(cache_dtype)
        wanted = planned.get(number, NONE)
        if len(set(planned.values())) > 1 and built[number] != wanted:
            raise UnsupportedError(
                f"vLLM builds {printable(name)} without asking mixedq for its KV-cache type, so this model's cache "
                "cannot differ by layer. Give `kv_cache` one type in a recipe."
            )
        if built[number] == NONE != wanted:
            raise UnsupportedError(
                f"vLLM builds {printable(name)} with a 16-bit KV cache whatever is asked. Write `kv_cache: none`."
            )
    return built


def attention_method(config: MixedqConfig, build: ModelBuild, layer: nn.Module, name: str) -> QuantizeMethodBase | None:
    """Return the method that loads a layer's cache scales, or None if it takes none."""
    from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
    from vllm.v1.kv_cache_interface import is_quantized_kv_cache

    cache_dtype = getattr(layer, "kv_cache_dtype", None)
    # Stored scales are for e4m3, and vLLM refuses the method beside an e5m2 cache.
    if not isinstance(cache_dtype, str) or cache_dtype == "fp8_e5m2":
        return None
    stock, checkpoint = config.stock, build.resolver.checkpoint
    number = layer_number(getattr(layer, "kv_sharing_target_layer_name", None) or name) if config.cache_types else None
    if number is not None and not checkpoint.cache.takes_scales(number, known_type(cache_dtype)):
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
    has_scales = is_quantized_kv_cache(cache_dtype) and checkpoint.is_quantized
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
