"""The attention backend: causal over vLLM's paged KV cache, or both ways in an encoder."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionImplBase,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, KVQuantMode

from vllm_mixedq.engine.compat import private
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.host import native_layers
from vllm_mixedq.host.attention.arithmetic import TileAttention
from vllm_mixedq.host.attention.paged_cache import PagedCache, Part
from vllm_mixedq.host.attention.plan import AttentionPlan
from vllm_mixedq.host.refusals import unsupported
from vllm_mixedq.schemes.kv_cache import (
    CACHE_TYPES,
    NONE,
    NVFP4,
    PER_TOKEN_TYPES,
    AttentionTraits,
    cache_bytes,
    known_type,
    why_not_mixed,
)
from vllm_mixedq.schemes.targets import CPU

_TYPES_WITH_SCALES = {KVQuantMode[name.upper()]: name for name in (*PER_TOKEN_TYPES, NVFP4)}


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
        config = get_current_vllm_config()
        if config.load_config.device != "meta":
            _check_variant(config, attn_type, variants)
            check_cache_type(kv_cache_dtype, AttentionTraits(head_sizes=(head_size,)))
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self._cache_type = known_type(kv_cache_dtype)
        self.window = sliding_window
        self.attn_type = attn_type
        self.owns_cache = kv_sharing_target_layer_name is None
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self._attend = TileAttention(scale, logits_soft_cap, slopes, sinks)
        self._has_native_form = self._attend.is_plain and attn_type == AttentionType.DECODER

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: AttentionPlan | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """Write attention to `output`. `query`, `key`, `value` and `output` are `[tokens, heads, head size]`.

        A layer that reads another's cache may be given None as `key` and `value`.
        """
        if output_scale is not None or output_block_scale is not None:
            raise unsupported("quantizing attention's output in place", "Turn off the fuse_attn_quant pass")
        if attn_metadata is None:
            # The warm-up pass has no cache.
            return output.zero_()
        if self._has_native_form and native_layers.decode(self, query, key, value, kv_cache, attn_metadata, output):
            return output

        if self.attn_type == AttentionType.ENCODER_ONLY:
            cache, tiles = PagedCache(torch.cat((key, value), dim=2)[None]), attn_metadata.encoder_tiles(self.window)
        else:
            cache = self._cache(layer, kv_cache)
            tiles = attn_metadata.decode_tiles(self.window) + attn_metadata.prefill_tiles(self.window)
            if self.owns_cache:
                cache.write(attn_metadata.slot_mapping, torch.cat((key, value), dim=2))
        for tile in tiles:
            keys, values = cache.read(tile).tensor_split((self.head_size,), dim=3)
            output[tile.tokens] = self._attend(query[tile.tokens], keys, values, tile).to(output.dtype)
        return output

    def note_pages(self, kv_cache: Tensor) -> None:
        """Look at the cache once it is allocated. The native kernel cannot step over padding between pages."""
        self._has_native_form &= kv_cache.transpose(1, 2).is_contiguous()

    def _cache(self, layer: AttentionLayer, kv_cache: Tensor) -> PagedCache:
        """Return the cache as one entry for each token and head: its key, then its value."""
        pages = kv_cache.transpose(1, 2)
        if self._cache_type == NONE:
            return PagedCache(pages)
        sizes = self.head_size, layer.head_size_v  # type: ignore[attr-defined]
        return PagedCache(pages, self._cache_type, tuple(map(Part, sizes, private.kv_cache_scales(layer))))


class HostAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = True
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        # The member of vLLM's backend enum that is reserved for plugins.
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[AttentionImplBase]:
        return HostAttention

    @staticmethod
    def get_builder_cls() -> type[HostAttentionBuilder]:
        return HostAttentionBuilder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Size an entry that holds its own scales as the GPUs' backends do, so that a page is as large as there."""
        name = _TYPES_WITH_SCALES.get(spec.kv_quant_mode)
        if name is None or spec.state_content_bytes is not None:
            return spec
        return replace(
            spec, state_content_bytes=cache_bytes(name, spec.head_size) + cache_bytes(name, spec.head_size_v)
        )

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[int | MultipleOf]:
        return [MultipleOf(1)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        # Tokens outside heads, so that one index picks a token's whole entry.
        return (KVCacheLayout.LBNHC,)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_sink(cls) -> bool:
        return True


def check_cache_type(cache_dtype: str, traits: AttentionTraits) -> None:
    if known_type(cache_dtype) not in CACHE_TYPES:
        raise unsupported(f"a KV cache in {cache_dtype}", "Set --kv-cache-dtype to fp8 or the model's type")
    if reason := why_not_mixed([cache_dtype], CPU, traits):
        raise UnsupportedError(f"{reason}. Set --kv-cache-dtype to fp8 or the model's type.")


def _check_variant(config: VllmConfig, attn_type: str, variants: dict[str, Any]) -> None:
    """Refuse what only the model's code or its checkpoint reveals, and the engine's config does not."""
    is_encoder = attn_type == AttentionType.ENCODER_ONLY and config.model_config.runner_type == "pooling"
    if attn_type != AttentionType.DECODER and not is_encoder:
        raise unsupported(f"attention that is not causal ({attn_type}) outside a pooling encoder")
    if asked := [name for name, value in variants.items() if value is not None]:
        raise unsupported(f"attention with {', '.join(asked)}")
