"""Attention within one tile, in float32."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_mixedq.host.attention.plan import Tile


@dataclass
class TileAttention:
    scale: float
    soft_cap: float | None = None
    slopes: Tensor | None = None
    sinks: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        return not self.soft_cap and self.slopes is None and self.sinks is None

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, tile: Tile) -> Tensor:
        """Return `[tokens, heads, size]`, as `queries` is. The rest are `[requests, KV heads, keys, size]`."""
        return (self._fused if self.is_plain else self._stepwise)(queries.float(), keys, values, tile)

    def _fused(self, queries: Tensor, keys: Tensor, values: Tensor, tile: Tile) -> Tensor:
        num_tokens, num_heads, head_size = queries.shape
        if num_tokens == len(keys):
            # With one token a request, the heads that share a key can pose as its queries: it is read once.
            grouped = queries.reshape(num_tokens, keys.shape[1], -1, head_size)
            result = F.scaled_dot_product_attention(grouped, keys, values, tile.visible, scale=self.scale)
            return result.reshape(num_tokens, num_heads, -1)
        result = F.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, tile.visible, scale=self.scale, enable_gqa=True
        )
        return result[0].transpose(0, 1)

    def _stepwise(self, queries: Tensor, keys: Tensor, values: Tensor, tile: Tile) -> Tensor:
        """Return attention from explicit scores, for the variants that change them."""
        num_requests, num_kv_heads, num_keys, head_size = keys.shape
        num_heads = queries.shape[1]
        by_head = queries.view(num_requests, -1, num_heads, head_size).transpose(1, 2)
        scores = by_head.reshape(num_requests, num_kv_heads, -1, head_size) @ keys.mT
        scores = scores.view(num_requests, num_heads, -1, num_keys) * self.scale
        if self.soft_cap:
            scores = torch.tanh(scores / self.soft_cap) * self.soft_cap
        if self.slopes is not None:
            scores -= self.slopes.view(-1, 1, 1) * tile.distances.unsqueeze(1)
        if tile.visible is not None:
            scores.masked_fill_(~tile.visible, -math.inf)
        weights = scores.softmax(dim=3)
        if self.sinks is not None:
            # A sink takes its share of the softmax and contributes no value.
            weights *= torch.sigmoid(scores.logsumexp(dim=3, keepdim=True) - self.sinks.view(-1, 1, 1))
        result = weights.view(num_requests, num_kv_heads, -1, num_keys) @ values
        return result.view(num_requests, num_heads, -1, values.shape[3]).transpose(1, 2).flatten(0, 1)
