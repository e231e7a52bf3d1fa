"""Each decoder layer's KV-cache type: the recipe's, else the checkpoint's own, else 16 bits."""

from collections.abc import Collection

from vllm_mixedq.checkpoints.kv_cache import StoredCache
from vllm_mixedq.documents.cache_values import CacheChoice, cache_setting
from vllm_mixedq.errors import RecipeError

__all__ = ["cache_setting", "resolve_cache_types"]


def resolve_cache_types(
    asked: CacheChoice, stored: StoredCache, num_layers: int, cached_layers: Collection[int] | None
) -> list[str]:
    """Return each layer's type. `cached_layers` are those that have a cache of their own, if that is known."""
    for one in asked.ranges:
        if one.last >= num_layers:
            raise RecipeError(
                f"{one.where}: the model has no layer {one.last}. Its decoder layers are 0 to {num_layers - 1}."
            )
        if cached_layers is not None and not any(layer in one for layer in cached_layers):
            raise RecipeError(
                f"{one.where}: there is no KV cache in layer {one}, which has no attention or reads another layer's "
                f"cache. The layers with a cache are {', '.join(map(str, sorted(cached_layers))) or 'none'}."
            )
    return [asked.type_of(layer) or stored.type_of(layer) for layer in range(num_layers)]
