"""What the allocator asks of a target's attention backends, whose own classes answer only for this machine's card."""

import functools
from dataclasses import replace
from typing import Any, ClassVar, NoReturn

from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.kv_cache_interface import DS_MLA_STATE_CONTENT_BYTES, AttentionSpec, KVCacheLayout, KVQuantMode

from vllm_mixedq.schemes import kv_cache
from vllm_mixedq.schemes.targets import CPU, Target

_TYPES_WITH_SCALES = {KVQuantMode[name.upper()]: name for name in (*kv_cache.PER_TOKEN_TYPES, kv_cache.NVFP4)}


class _TargetBackend(AttentionBackend):
    """A backend that only sizes pages."""

    smallest_block: ClassVar[int]
    row_bytes: ClassVar[int | None]
    layouts: ClassVar[tuple[KVCacheLayout, ...] | None]

    @classmethod
    def get_name(cls) -> str:
        return cls.__name__

    @staticmethod
    def get_impl_cls() -> NoReturn:
        raise TypeError("this backend only sizes pages")

    @staticmethod
    def get_builder_cls() -> NoReturn:
        raise TypeError("this backend only sizes pages")

    @classmethod
    def get_supported_kernel_block_sizes(cls, kv_cache_spec: Any = None) -> list[int | MultipleOf]:
        return [MultipleOf(cls.smallest_block)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...] | None:
        return cls.layouts

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        # vLLM also asks about the engine's own type, which is not the layer's where types are mixed.
        name = _TYPES_WITH_SCALES.get(spec.kv_quant_mode)
        if name is None:
            return replace(spec, state_content_bytes=cls.row_bytes or spec.state_content_bytes)
        sizes = spec.head_size, spec.head_size_v
        return replace(spec, state_content_bytes=sum(kv_cache.cache_bytes(name, size) for size in sizes))


@functools.cache
def backend_for(
    target: Target, cache_type: str, *, is_mla: bool = False, is_sparse: bool = False
) -> type[AttentionBackend]:
    """Return a stand-in for the backend that vLLM would give a layer on the target."""
    family, is_quantized = target.sm // 10, cache_type != kv_cache.NONE
    row_bytes = None
    if target == CPU:
        smallest_block = 1
    elif is_sparse:
        smallest_block = 64
        # FlashMLA keeps scales and 16-bit rotary values in each row, and SM120's one backend always does.
        if family == 12 or (is_quantized and family != 10):
            row_bytes = DS_MLA_STATE_CONTENT_BYTES["fp8_ds_mla"]
    elif is_mla and family == 10:
        smallest_block = 32  # FlashInfer
    elif is_mla and family == 9 and is_quantized:
        smallest_block = 64  # FlashMLA
    else:
        smallest_block = 16
    layouts = (KVCacheLayout.LBNHC,) if target == CPU else None
    members = {"smallest_block": smallest_block, "row_bytes": row_bytes, "layouts": layouts}
    return type(f"{target.name}_{cache_type}_{smallest_block}", (_TargetBackend,), members)
