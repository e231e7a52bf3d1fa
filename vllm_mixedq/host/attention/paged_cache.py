"""One layer's KV cache, in the model's type or quantized."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.host.attention.plan import Tile
from vllm_mixedq.numerics.kv_cache import decode_cache, encode_cache
from vllm_mixedq.schemes.kv_cache import NONE, cache_bytes


class Part(NamedTuple):
    """The key or the value in an entry, or MLA's whole entry."""

    size: int
    scale: Tensor


class PagedCache:
    def __init__(self, pages: Tensor, cache_type: str = NONE, parts: tuple[Part, ...] = ()) -> None:
        """`pages` is `[blocks, tokens, KV heads, size]`. If it is quantized, each entry holds the bytes of `parts`."""
        # PyTorch cannot index FP8 on a CPU.
        pages = pages if cache_type == NONE else pages.view(torch.uint8)
        # vLLM pads a page that does not divide another layer's.
        self._is_padded = not pages.is_contiguous()
        self._entries = pages if self._is_padded else pages.flatten(0, 1)
        self._type = cache_type
        self._parts = parts

    def write(self, slots: Tensor, entries: Tensor) -> None:
        if self._type != NONE:
            pairs = zip(entries.split([part.size for part in self._parts], dim=2), self._parts, strict=True)
            entries = torch.cat([encode_cache(values, self._type, part.scale) for values, part in pairs], dim=2)
        if self._is_padded:
            self._entries[self._places(slots)] = entries
        else:
            self._entries.index_copy_(0, slots, entries)

    def read(self, tile: Tile) -> Tensor:
        """Return the tile's entries, as float32 `[requests, KV heads, keys, size]`."""
        slots = tile.slots
        if self._is_padded:
            entries = self._entries[self._places(slots)]
        else:
            entries = self._entries[slots] if isinstance(slots, slice) else self._entries.index_select(0, slots)
        values = entries.float() if self._type == NONE else self._decode(entries)
        return values.view(tile.num_requests, -1, *values.shape[1:]).transpose(1, 2)

    def _decode(self, entries: Tensor) -> Tensor:
        widths = [cache_bytes(self._type, part.size) for part in self._parts]
        pairs = zip(entries.split(widths, dim=2), self._parts, strict=True)
        return torch.cat([decode_cache(stored, self._type, part.scale) for stored, part in pairs], dim=2)

    def _places(self, slots: slice | Tensor) -> tuple[Tensor, Tensor]:
        """Return each slot's block, and its token in the block."""
        slots = torch.arange(slots.start, slots.stop) if isinstance(slots, slice) else slots
        block_size = self._entries.shape[1]
        return slots // block_size, slots % block_size
