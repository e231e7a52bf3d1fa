"""Cuts a step's attention into dense tiles, once for all the layers that share a window."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

# These bound a tile's temporaries: the scores of a prompt chunk, and the keys of a batch of decodes.
MAX_TILE_QUERIES = 256
MAX_TILE_KEYS = 8192
# Padding this short costs less than another tile.
FREE_PADDING = 64


@dataclass
class Tile:
    """Requests that attend in one call: either several with one query each, or one with several."""

    tokens: slice | Tensor
    """Which of the step's tokens are the queries."""
    slots: slice | Tensor
    """The cache slots of the keys, flattened from `[requests, keys]`."""
    query_positions: Tensor
    """`[requests, queries, 1]`"""
    key_positions: Tensor
    """`[requests, 1, keys]`. Those of padding are in the future, so causality hides it."""
    window: int | None
    is_causal: bool = True

    @property
    def num_requests(self) -> int:
        return len(self.key_positions)

    @property
    def distances(self) -> Tensor:
        """`[requests, queries, keys]`: how far each key lies behind each query, or in an encoder, from it."""
        distances = self.query_positions - self.key_positions
        return distances if self.is_causal else distances.abs()

    @cached_property
    def visible(self) -> Tensor | None:
        """`[requests, 1, queries, keys]`, or None if every query sees every key."""
        distances = self.distances
        visible = distances >= 0
        if self.window is not None:
            visible &= distances < self.window
        return None if visible.all() else visible.unsqueeze(1)


@dataclass
class AttentionPlan:
    """One step's attention metadata. The requests that have one token come first."""

    slot_mapping: Tensor
    query_starts: np.ndarray
    seq_lens: np.ndarray
    block_table: np.ndarray
    block_size: int
    _tiles: dict[tuple[str, int | None], list[Tile]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # vLLM's MLA layer splits the batch by these.
        self.num_actual_tokens = len(self.slot_mapping)
        self.num_decodes = self.num_decode_tokens = int(np.count_nonzero(np.diff(self.query_starts) == 1))
        self.num_prefills = len(self.seq_lens) - self.num_decodes
        self.decode = self.num_decodes > 0

    @cached_property
    def addresses(self) -> tuple[int, int, int]:
        """For native code: the block table, the lengths, and the table's stride, all of int32."""
        assert self.block_table.dtype == self.seq_lens.dtype == np.int32
        return self.block_table.ctypes.data, self.seq_lens.ctypes.data, self.block_table.strides[0] // 4

    def decode_tiles(self, window: int | None) -> list[Tile]:
        return self._once(self._decode_tiles, window)

    def prefill_tiles(self, window: int | None) -> list[Tile]:
        return self._once(self._prefill_tiles, window)

    def encoder_tiles(self, window: int | None) -> list[Tile]:
        """Return tiles whose slots are the step's own tokens, since an encoder has no cache."""
        return self._once(self._encoder_tiles, window)

    def decoding(self, requests: np.ndarray, positions: np.ndarray) -> "AttentionPlan":
        """Return the plan of a step in which some of these requests have one token each, at `positions`."""
        blocks, offsets = np.divmod(positions, self.block_size)
        slots = self.block_table[requests, blocks].astype(np.int64) * self.block_size + offsets
        starts, lengths = np.arange(len(requests) + 1), (positions + 1).astype(np.int32)
        return AttentionPlan(torch.from_numpy(slots), starts, lengths, self.block_table[requests], self.block_size)

    def _once(self, cut: Callable[[int | None], Iterator[Tile]], window: int | None) -> list[Tile]:
        key = cut.__name__, window
        if key not in self._tiles:
            self._tiles[key] = list(cut(window))
        return self._tiles[key]

    def _decode_tiles(self, window: int | None) -> Iterator[Tile]:
        requests = np.flatnonzero(np.diff(self.query_starts) == 1)
        num_keys = self.seq_lens if window is None else np.minimum(self.seq_lens, window)
        requests = requests[np.argsort(-num_keys[requests], kind="stable")]
        while len(requests):
            # The longest sets the tile's width, and takes along those that fill about half of it or more.
            longest = int(num_keys[requests[0]])
            similar = np.count_nonzero(2 * num_keys[requests] + FREE_PADDING >= longest)
            count = min(int(similar), max(1, MAX_TILE_KEYS // longest))
            batch, requests = np.sort(requests[:count]), requests[count:]
            yield self._tile(batch, self.query_starts[batch], self.seq_lens[batch, None] - 1, window)

    def _prefill_tiles(self, window: int | None) -> Iterator[Tile]:
        for request in np.flatnonzero(np.diff(self.query_starts) > 1):
            start, end = self.query_starts[request : request + 2]
            for first in range(start, end, MAX_TILE_QUERIES):
                tokens = np.arange(first, min(first + MAX_TILE_QUERIES, end))
                positions = tokens + (self.seq_lens[request] - end)
                yield self._tile(np.array([request]), tokens, positions[None], window)

    def _encoder_tiles(self, window: int | None) -> Iterator[Tile]:
        for start, end in pairwise(self.query_starts.tolist()):
            key_positions = torch.arange(start, end, dtype=torch.int32).view(1, 1, -1)
            for first in range(start, end, MAX_TILE_QUERIES):
                last = min(first + MAX_TILE_QUERIES, end)
                query_positions = key_positions.mT[:, first - start : last - start]
                yield Tile(slice(first, last), slice(start, end), query_positions, key_positions, window, False)

    def _tile(self, requests: np.ndarray, tokens: np.ndarray, positions: np.ndarray, window: int | None) -> Tile:
        newest = positions[:, -1:]
        oldest = np.zeros_like(newest) if window is None else np.maximum(positions[:, :1] - window + 1, 0)
        key_positions = oldest + np.arange((newest - oldest).max() + 1)
        # Padding repeats the request's own newest key. Another slot could hold a NaN, which no mask removes.
        blocks, offsets = np.divmod(np.minimum(key_positions, newest), self.block_size)
        slots = self.block_table[requests[:, None], blocks].astype(np.int64) * self.block_size + offsets
        return Tile(
            tokens=_as_index(tokens),
            slots=_as_index(slots.ravel()),
            query_positions=torch.from_numpy(positions).int().unsqueeze(2),
            key_positions=torch.from_numpy(key_positions).int().unsqueeze(1),
            window=window,
        )


def _as_index(indices: np.ndarray) -> slice | Tensor:
    """Return a slice where the indices are consecutive, since that selects without copying."""
    if (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return torch.from_numpy(indices).long()
