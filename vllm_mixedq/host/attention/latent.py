"""Multi-head latent attention (MLA), split as on a GPU: prompts go through `kv_b_proj`, and decoding absorbs it."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionLayer, MLAAttentionImpl

from vllm_mixedq.engine.compat import private
from vllm_mixedq.host.attention.arithmetic import TileAttention
from vllm_mixedq.host.attention.backend import HostAttentionBackend, check_cache_type
from vllm_mixedq.host.attention.paged_cache import PagedCache, Part
from vllm_mixedq.host.attention.plan import AttentionPlan
from vllm_mixedq.host.refusals import unsupported
from vllm_mixedq.schemes.kv_cache import AttentionTraits, known_type


class HostLatentAttention(MLAAttentionImpl):
    """MLA over a paged cache. An entry is the latent, then the rotary part of the key. All heads share it."""

    def __init__(
        self,
        num_heads: int,
        scale: float,
        sliding_window: int | None,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        kv_b_proj: torch.nn.Module,
        **_: Any,
    ) -> None:
        if get_current_vllm_config().load_config.device != "meta":
            if self.is_sparse:
                raise unsupported("sparse attention")
            if sliding_window is not None:
                raise unsupported("latent attention with a sliding window")
            check_cache_type(kv_cache_dtype, AttentionTraits(is_mla=True))
        self.num_heads = num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self._cache_type = known_type(kv_cache_dtype)
        self.kv_lora_rank = kv_lora_rank
        self.qk_nope_head_dim = qk_nope_head_dim
        self.kv_b_proj = kv_b_proj
        self._attend = TileAttention(scale)

    def do_kv_cache_update(
        self, latents: Tensor, rotary_keys: Tensor, kv_cache: Tensor, slots: Tensor, dtype: str, scale: Tensor, *_: Any
    ) -> None:
        self._cache(kv_cache, scale).write(slots, torch.cat((latents.unsqueeze(1), rotary_keys), dim=2))

    def forward_mha(
        self,
        query: Tensor,
        latents: Tensor,
        rotary_keys: Tensor,
        kv_cache: Tensor,
        plan: AttentionPlan,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        """Attend for the prompts. `query` and `output` hold the step's tokens after the decoding ones."""
        cache = self._cache(kv_cache, k_scale)
        for tile in plan.prefill_tiles(None):
            latents, rotary_keys = cache.read(tile)[0, 0].tensor_split((self.kv_lora_rank,), dim=1)
            expanded = self.kv_b_proj(latents.to(query.dtype).contiguous())[0].float()
            by_head = expanded.view(1, len(latents), self.num_heads, -1).transpose(1, 2)
            keys, values = by_head.tensor_split((self.qk_nope_head_dim,), dim=3)
            keys = torch.cat((keys, rotary_keys.expand(1, self.num_heads, -1, -1)), dim=3)
            assert isinstance(tile.tokens, slice)
            tokens = slice(tile.tokens.start - plan.num_decode_tokens, tile.tokens.stop - plan.num_decode_tokens)
            output[tokens] = self._attend(query[tokens], keys, values, tile).flatten(1)

    def forward_mqa(  # type: ignore[override]
        self, query_parts: tuple[Tensor, Tensor], kv_cache: Tensor, plan: AttentionPlan, layer: AttentionLayer
    ) -> tuple[Tensor, None]:
        key_scale, _ = private.kv_cache_scales(layer)
        cache, query = self._cache(kv_cache, key_scale), torch.cat(query_parts, dim=2)
        output = query.new_empty(len(query), self.num_heads, self.kv_lora_rank)
        for tile in plan.decode_tiles(None):
            entries = cache.read(tile)
            result = self._attend(query[tile.tokens], entries, entries[..., : self.kv_lora_rank], tile)
            output[tile.tokens] = result.to(output.dtype)
        return output, None

    def _cache(self, kv_cache: Tensor, scale: Tensor) -> PagedCache:
        size = kv_cache.shape[-1]
        return PagedCache(kv_cache.view(1, -1, 1, size), self._cache_type, (Part(size, scale),))


class HostLatentAttentionBackend(HostAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[HostLatentAttention]:
        return HostLatentAttention

    @classmethod
    def is_mla(cls) -> bool:
        return True


class UnrunSparseAttention(HostLatentAttention):
    """Lets a model with sparse attention be built on the meta device, to be explained. An engine refuses it."""

    is_sparse = True


class UnrunSparseAttentionBackend(HostLatentAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[HostLatentAttention]:
        return UnrunSparseAttention

    @classmethod
    def is_sparse(cls) -> bool:
        return True
