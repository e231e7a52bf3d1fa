"""A checkpoint's own KV-cache settings, and the keys with which an export carries a recipe's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_mixedq.documents.cache_values import CacheChoice, LayerRange, cache_setting, read_cache_choice
from vllm_mixedq.documents.values import Value
from vllm_mixedq.errors import quoted
from vllm_mixedq.schemes.kv_cache import CACHE_TYPES, FP8, NONE, NVFP4

EXPORT_KEY = "mixedq_kv_cache"
_MODELOPT_LAYERS = "kv_cache_quantized_layers"
_KINDS_WITH_NO_CACHE = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")


@dataclass(frozen=True)
class StoredCache:
    """The cache types that a checkpoint asks for."""

    for_all: str = NONE
    """What stock vLLM reads: one type, which is also the one that stored scales are for."""
    by_layer: CacheChoice = field(default_factory=CacheChoice)
    """What only mixedq reads, and puts first."""
    has_head_scales: bool = False
    has_layer_scales: bool = False
    """Whether each layer's scales are for its type in `by_layer`."""

    def type_of(self, layer: int) -> str:
        name = self.by_layer.type_of(layer) or self.for_all
        return name if name in CACHE_TYPES else NONE

    def warnings(self, asked: CacheChoice) -> list[str]:
        """Return a warning for each stored type that vLLM lacks, in layers to which `asked` gives no other."""
        unread = (one for one in self.by_layer.ranges if one.type not in CACHE_TYPES and not asked.type_of(one.first))
        return [
            f"the checkpoint's KV-cache type {quoted(name)} is not one of vLLM's, so its layers' cache has 16 bits. "
            "Choose another with `kv_cache` in a recipe."
            for name in dict.fromkeys(one.type for one in unread)
        ]

    def takes_scales(self, layer: int, name: str) -> bool:
        """Say whether a layer's stored static scales, if it has any, suit a cache of this type.

        FP8's suit NVFP4, whose group scales are FP8. NVFP4's can be six times too small for FP8.
        """
        calibrated = self.by_layer.type_of(layer) if self.has_layer_scales else self.for_all
        # Sparse MLA turns fp8 into a layout of its own.
        return name == NVFP4 or (name in (FP8, "fp8_ds_mla") and calibrated != NVFP4)


def layer_kinds(text_config: Mapping[str, Any]) -> list[str]:
    """Return each decoder layer's kind, such as `sliding_attention`, or nothing if the config lists none."""
    return list(text_config.get("layer_types") or text_config.get("layers_block_type") or ())


def cached_layers(text_config: Mapping[str, Any], num_layers: int) -> list[int]:
    """Return the decoder layers that have attention and a KV cache of their own."""
    without = {layer for layer, kind in enumerate(layer_kinds(text_config)) if kind in _KINDS_WITH_NO_CACHE}
    num_owners = num_layers - (text_config.get("num_kv_shared_layers") or 0)
    return [layer for layer in range(num_owners) if layer not in without]


def layer_number(name: str) -> int | None:
    """Return the number of the decoder layer that a module is in."""
    number = re.search(r"(?:^|\.)(\d{1,6})(?:\.|$)", name, re.ASCII)
    return int(number[1]) if number else None


def cache_config(types: Mapping[int, str]) -> dict[str, Any]:
    """Return the keys to merge into an export's `quantization_config`. Stock vLLM and Transformers ignore them."""
    return {EXPORT_KEY: cache_setting(types)}


def read_stored_cache(config: Value, method: str) -> StoredCache:
    """Return the cache settings of a quantization config. A type for all that stock vLLM would not use is 16 bits."""
    exported = read_cache_choice(config[EXPORT_KEY])
    if method == "modelopt":
        holders = config["quantization"] or config, config
        settings = [holder[key] for key in ("kv_cache_scheme", "kv_cache_quant_algo") for holder in holders]
        for_all = next((_modelopt_type(setting.data) for setting in settings if setting.data), NONE)
        listed = _read_modelopt_layers(holders[0][_MODELOPT_LAYERS] or config[_MODELOPT_LAYERS])
        return StoredCache(for_all, exported or listed, has_layer_scales=bool(listed) and not exported)
    scheme = config["kv_cache_scheme"].data
    if method == "compressed-tensors" and isinstance(scheme, dict) and _is_fp8_scheme(scheme):
        return StoredCache(FP8, exported, has_head_scales=scheme["strategy"] == "attn_head")
    return StoredCache(NONE, exported)


def _is_fp8_scheme(scheme: dict[str, Any]) -> bool:
    is_fp8 = (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return is_fp8 and scheme.get("strategy") in ("tensor", "attn_head") and bool(scheme.get("symmetric"))


def _modelopt_type(setting: object) -> str:
    if isinstance(setting, dict) and setting.get("type") == "float":
        is_static = setting.get("dynamic") is False
        return NVFP4 if setting.get("num_bits") == 4 else FP8 if setting.get("num_bits") == 8 and is_static else NONE
    return setting.lower() if isinstance(setting, str) and setting.lower() in (FP8, NVFP4) else NONE


def _read_modelopt_layers(listed: Value) -> CacheChoice:
    """Read a mapping such as `{"model.layers.0.self_attn": {"quant_algo": "FP8"}}`. Other layers have 16 bits."""
    ranges = []
    for name, settings in listed.pairs():
        if (number := layer_number(name)) is None:
            raise settings.error("this names no decoder layer. Restore the model's own config.")
        # An MTP layer counts from 0 again, and follows the target's cache.
        if "mtp" not in name.split("."):
            ranges.append(LayerRange(number, number, settings["quant_algo"].word(), settings.where))
    return CacheChoice(NONE, tuple(ranges), listed.where) if ranges else CacheChoice()
