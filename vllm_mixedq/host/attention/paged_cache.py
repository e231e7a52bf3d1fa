"""One layer's KV cache, in the model's type or in FP8."""

import torch
from torch import Tensor

from vllm_mixedq.host.attention.plan import Tile

FP8_TYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class PagedCache:
    def __init__(self, entries: Tensor, cache_dtype: str = "auto", scales: Tensor | float = 1.0) -> None:
        """`entries` is `[slots, KV heads, size]`. If it is FP8, it holds bytes, which `scales` multiplies."""
        self._entries = entries
        self._fp8 = FP8_TYPES.get(cache_dtype)
        self._scales = scales

    def write(self, slots: Tensor, entries: Tensor) -> None:
        if self._fp8 is not None:
            # vLLM's kernels saturate, where a cast would give NaN or infinity.
            largest = torch.finfo(self._fp8).max
            entries = (entries.float() / self._scales).clamp(-largest, largest).to(self._fp8).view(self._entries.dtype)
        self._entries.index_copy_(0, slots, entries)

    def read(self, tile: Tile) -> Tensor:
        """Return the tile's entries, as float32 `[requests, KV heads, keys, size]`."""
        slots = tile.slots
        entries = self._entries[slots] if isinstance(slots, slice) else self._entries.index_select(0, slots)
        values = entries.float() if self._fp8 is None else entries.view(self._fp8).float() * self._scales
        return values.view(tile.num_requests, -1, *values.shape[1:]).transpose(1, 2)
