"""Causal attention over vLLM's paged KV cache, in PyTorch and in float32."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, is_quantized_kv_cache

from vllm_mixedq.host.attention_plan import AttentionPlan, Tile
from vllm_mixedq.host.refusals import unsupported


class HostAttentionBuilder(AttentionMetadataBuilder):
    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> AttentionPlan:
        step = common_attn_metadata
        return AttentionPlan(
            slot_mapping=step.slot_mapping[: step.num_actual_tokens],
            query_starts=step.query_start_loc.numpy()[: step.num_reqs + 1],
            seq_lens=step.seq_lens.numpy()[: step.num_reqs],
            block_table=step.block_table_tensor.numpy(),
            block_size=self.kv_cache_spec.block_size,
        )


class HostAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **variants: Any,
    ) -> None:
        if get_current_vllm_config().load_config.device != "meta":
            _check_variant(attn_type, kv_cache_dtype, variants)
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.window = sliding_window
        self.soft_cap = logits_soft_cap
        self.slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.sinks = sinks
        self.owns_cache = kv_sharing_target_layer_name is None
        is_plain = not logits_soft_cap and alibi_slopes is None and sinks is None
        self._attend = self._attend_fused if is_plain else self._attend_stepwise

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: AttentionPlan | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """`query`, `key`, `value` and `output` are `[tokens, heads, head size]`."""
        if output_scale is not None or output_block_scale is not None:
            raise unsupported("quantizing attention's output in place", "Turn off the fuse_attn_quant pass")
        if attn_metadata is None:
            # The warm-up pass has no cache.
            return output.zero_()

        # [slots, KV heads, key then value]
        cache = kv_cache.transpose(1, 2).flatten(0, 1)
        if self.owns_cache:
            cache.index_copy_(0, attn_metadata.slot_mapping, torch.cat((key, value), dim=2))
        for tile in attn_metadata.tiles(self.window):
            num_requests = tile.key_positions.shape[0]
            entries = cache[tile.slots] if isinstance(tile.slots, slice) else cache.index_select(0, tile.slots)
            entries = entries.float().view(num_requests, -1, *cache.shape[1:]).transpose(1, 2)
            keys, values = entries.tensor_split((self.head_size,), dim=3)
            result = self._attend(query[tile.tokens].float(), keys, values, tile)
            output[tile.tokens] = result.to(output.dtype)
        return output

    def _attend_fused(self, queries: Tensor, keys: Tensor, values: Tensor, tile: Tile) -> Tensor:
        """`queries` and the result are `[tokens, heads, size]`; the rest `[requests, heads, keys, size]`."""
        num_tokens = queries.shape[0]
        if num_tokens == keys.shape[0]:
            # With one token a request, the heads that share a key can pose as its queries: it is read once.
            grouped = queries.view(num_tokens, self.num_kv_heads, -1, self.head_size)
            result = F.scaled_dot_product_attention(grouped, keys, values, tile.visible, scale=self.scale)
            return result.reshape(num_tokens, self.num_heads, -1)
        result = F.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, tile.visible, scale=self.scale, enable_gqa=True
        )
        return result[0].transpose(0, 1)

    def _attend_stepwise(self, queries: Tensor, keys: Tensor, values: Tensor, tile: Tile) -> Tensor:
        """As `_attend_fused`, for the variants that change the scores."""
        num_requests, num_kv_heads, num_keys, _ = keys.shape
        by_head = queries.view(num_requests, -1, self.num_heads, self.head_size).transpose(1, 2)
        scores = by_head.reshape(num_requests, num_kv_heads, -1, self.head_size) @ keys.mT
        scores = scores.view(num_requests, self.num_heads, -1, num_keys) * self.scale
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
        return result.view(num_requests, self.num_heads, -1, values.shape[3]).transpose(1, 2).flatten(0, 1)


class HostAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = True
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        # The member of vLLM's backend enum that is reserved for plugins.
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[HostAttention]:
        return HostAttention

    @staticmethod
    def get_builder_cls() -> type[HostAttentionBuilder]:
        return HostAttentionBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(1)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        # Tokens outside heads, so that one index picks a token's whole entry.
        return (KVCacheLayout.LBNHC,)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True


def _check_variant(attn_type: str, kv_cache_dtype: str, variants: dict[str, Any]) -> None:
    """Refuse what only the model's code or its checkpoint reveals, and the engine's config does not."""
    if attn_type != AttentionType.DECODER:
        raise unsupported(f"attention that is not causal ({attn_type})")
    if is_quantized_kv_cache(kv_cache_dtype):
        raise unsupported(f"a KV cache in {kv_cache_dtype}", "Set --kv-cache-dtype to the model's 16-bit type")
    if asked := [name for name, value in variants.items() if value is not None]:
        raise unsupported(f"attention with {', '.join(asked)}")
