"""Settle each layer's KV-cache type as the engine starts, from the recipe, the checkpoint and vLLM's own flags.

One type for all layers becomes the engine's `--kv-cache-dtype`, which MLA, hybrids and FlashAttention's scheduler
read. Only a mix goes through the hook `get_kv_cache_dtype`.
"""

from typing import Any

from vllm.config import CacheConfig, ModelConfig
from vllm.logger import init_logger
from vllm.utils.torch_utils import resolve_kv_cache_dtype_string

from vllm_mixedq.checkpoints.checkpoint import Checkpoint
from vllm_mixedq.checkpoints.kv_cache import cached_layers, layer_kinds
from vllm_mixedq.documents.cache_values import CacheChoice
from vllm_mixedq.engine.compat.cache_settings import CacheSettings, starting_cache_settings
from vllm_mixedq.engine.compat.differences import sliding_window_cache_dtype
from vllm_mixedq.engine.kernels.selector import local_target
from vllm_mixedq.errors import RecipeError, UnsupportedError, printable
from vllm_mixedq.recipes.kv_cache import resolve_cache_types
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.schemes.kv_cache import FP8, NONE, AttentionTraits, cache_menus, known_type, vllm_name, why_not_mixed

logger = init_logger("vllm.mixedq")

_SINK_TENSORS = ("sinks", "attention_sink_bias", "attn_sink")


def attention_traits(model: ModelConfig, checkpoint: Checkpoint) -> AttentionTraits:
    """Return what the attention backends will ask of this model."""
    config = model.hf_text_config.to_dict()
    kinds = layer_kinds(config)
    sizes = {model.get_head_size(), config.get("global_head_dim"), config.get("swa_head_dim")}
    sizes |= {model.model_arch_config[layer].head_size for layer in range(model.get_total_num_hidden_layers())}
    has_sink_tensors = any(leaf in _SINK_TENSORS for leaves in checkpoint.tensors.modules.values() for leaf in leaves)
    return AttentionTraits(
        head_sizes=tuple(sorted(filter(None, sizes))),
        is_mla=model.use_mla,
        has_sliding_window="sliding_attention" in kinds if kinds else bool(model.get_sliding_window()),
        has_chunked_attention=bool(config.get("attention_chunk_size")),
        has_sinks=has_sink_tensors or config.get("model_type") == "gpt_oss",
        has_recurrent_layers=model.is_hybrid,
        has_bidirectional_prefix=model.is_mm_prefix_lm,
        has_narrower_values=not model.use_mla and config.get("v_head_dim") not in (None, model.get_head_size()),
        has_head_scales=checkpoint.cache.has_head_scales,
    )


def settle_cache(
    model: ModelConfig | None, recipe: Recipe, checkpoint: Checkpoint, *, why_stock: str | None
) -> dict[int, str]:
    """Set the engine's cache type, and return each cached layer's, or nothing where vLLM's own settings stand.

    `why_stock` is the reason, if there is one, why stock vLLM's config serves the whole model.
    """
    asked, stored = recipe.kv_cache, checkpoint.cache
    # A draft follows the engine's type.
    if not (asked or stored.by_layer) or (model and model.runner_type == "draft"):
        return {}
    settings = starting_cache_settings(model) if model else None
    if model is None or settings is None:
        if asked and model is None:
            raise UnsupportedError(
                "this release of vLLM reads its quantization config in a way that mixedq does not know, so `kv_cache` "
                "cannot be applied. Pass --kv-cache-dtype instead."
            )
        # vLLM reads the config again for parts of a model, once the engine's cache is settled.
        return {}
    config, num_layers = model.hf_text_config.to_dict(), model.get_total_num_hidden_layers()
    layers = cached_layers(config, num_layers)
    resolved = resolve_cache_types(asked, stored, num_layers, layers)
    skipped = _skipped_layers(settings.config, config, layers)
    _refuse_contradiction(asked, settings, config, layers, skipped)
    if settings.flag != "auto":
        return {}
    types = {layer: NONE if layer in skipped else resolved[layer] for layer in layers}
    if refusal := _why_not_served(types, model, checkpoint, settings.config, why_stock):
        if asked:
            raise RecipeError(f"{asked.where}: {refusal}")
        logger.warning("mixedq: the checkpoint's KV-cache types are not used, since %s", refusal)
        return {}
    if recipe.target and (reason := why_not_mixed(types.values(), recipe.target, attention_traits(model, checkpoint))):
        logger.warning("mixedq: the recipe runs here, but not on its target: %s.", reason)
    if not _type_of_architecture(model, settings.config):
        settings.config.cache_dtype = _engine_type(set(types.values()), model, checkpoint)
    return types


def _engine_type(names: set[str], model: ModelConfig, checkpoint: Checkpoint) -> str:
    if len(names) != 1:
        return "auto"
    # Under `auto`, stock's config would turn the checkpoint's own type on again.
    if names == {NONE} and checkpoint.cache.for_all != NONE:
        return str(model.dtype).removeprefix("torch.")
    return vllm_name(*names)


def _type_of_architecture(model: ModelConfig, cache: CacheConfig) -> str | None:
    """Return the type that vLLM has put in place of `auto` for this architecture, if it has."""
    return None if cache.cache_dtype == resolve_kv_cache_dtype_string("auto", model) else cache.cache_dtype


def _why_not_served(
    types: dict[int, str], model: ModelConfig, checkpoint: Checkpoint, cache: CacheConfig, why_stock: str | None
) -> str | None:
    """Return the sentences that say why this engine cannot give its layers these types, and the fix."""
    names, target, traits = set(types.values()), local_target(), attention_traits(model, checkpoint)
    if own := _type_of_architecture(model, cache):
        is_same = names == {FP8} and own.startswith(FP8)
        return None if is_same else f"vLLM gives this architecture a KV cache in {own}. Leave `kv_cache` out."
    if reason := why_not_mixed(names, target, traits):
        menus = ", or ".join(f"({', '.join(menu)})" for menu in cache_menus(target, traits))
        return f"{reason}. The layers can take their types from {menus}."
    if len(names) > 1 and model.is_encoder_decoder:
        return "an encoder-decoder model has one KV-cache type for all its layers. Give `kv_cache` one type."
    if why_stock and len(names) > 1:
        return (
            f"stock vLLM serves this checkpoint whole, as {why_stock}, and it has one KV-cache type for all layers. "
            "Give `kv_cache` one type."
        )
    if why_stock and names == {FP8} and not all(checkpoint.cache.takes_scales(layer, FP8) for layer in types):
        return (
            f"stock vLLM serves this checkpoint whole, as {why_stock}, and would give an fp8 cache the scales that are "
            "stored for nvfp4. Choose another type."
        )
    return None


def _sliding_layers(config: dict[str, Any], layers: list[int]) -> set[int]:
    if kinds := layer_kinds(config):
        return {layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"}
    return set(layers) if config.get("sliding_window") else set()


def _skipped_layers(cache: CacheConfig, config: dict[str, Any], layers: list[int]) -> set[int]:
    listed = cache.kv_cache_dtype_skip_layers
    sliding = _sliding_layers(config, layers) if "sliding_window" in listed else set()
    return {layer for layer in layers if str(layer) in listed or layer in sliding}


def _refuse_contradiction(
    asked: CacheChoice, settings: CacheSettings, config: dict[str, Any], layers: list[int], skipped: set[int]
) -> None:
    """Refuse flags that give a layer another type than the recipe does, since vLLM would let them win in silence."""
    cache, sliding = settings.config, _sliding_layers(config, layers)
    for layer in layers:
        flag, given = f"--kv-cache-dtype {printable(settings.flag)}", settings.flag
        if layer in skipped:
            flag, given = "--kv-cache-dtype-skip-layers", NONE
        elif given == "auto":
            continue
        elif for_windows := sliding_window_cache_dtype(cache):
            given = for_windows if layer in sliding else cache.cache_dtype
        if (wanted := asked.type_of(layer)) and wanted != known_type(given):
            raise RecipeError(
                f"{asked.where}: layer {layer}'s KV cache is {wanted} in the recipe, and {given} by {flag}. "
                "Drop the flag, or `kv_cache`."
            )
