"""The KV cache's types, and which of them one model's layers can mix on each target.

The table follows the source of vLLM's attention backends. A mix that the source leaves in doubt is left out.
"""

from collections.abc import Iterable
from typing import NamedTuple

from vllm_mixedq.errors import RecipeError, did_you_mean, quoted
from vllm_mixedq.schemes.targets import CPU, Target

NONE = "none"
FP8, FP8_E5M2, NVFP4 = "fp8", "fp8_e5m2", "nvfp4"
FP8_PER_TOKEN, INT8_PER_TOKEN, INT4_PER_TOKEN = "fp8_per_token_head", "int8_per_token_head", "int4_per_token_head"
PER_TOKEN_TYPES = (FP8_PER_TOKEN, INT8_PER_TOKEN, INT4_PER_TOKEN)
CACHE_TYPES = (NONE, FP8, FP8_E5M2, *PER_TOKEN_TYPES, NVFP4)
ALIASES = {"fp8_e4m3": FP8, **dict.fromkeys(("auto", "float16", "bfloat16", "fp16", "bf16"), NONE)}

NVFP4_GROUP = 16
_FLASHINFER_HEAD_SIZES = (64, 128, 256, 512)
_SMALLEST_TRITON_HEAD = 32


class AttentionTraits(NamedTuple):
    """What the attention backends ask of a model before they take a cache type."""

    head_sizes: tuple[int, ...] = (128,)
    is_mla: bool = False
    has_sliding_window: bool = False
    has_chunked_attention: bool = False
    has_sinks: bool = False
    has_recurrent_layers: bool = False
    has_bidirectional_prefix: bool = False
    """An image's tokens attend to each other both ways, as in Gemma 3."""
    has_narrower_values: bool = False
    """Outside MLA, the values' head size is not the keys'."""
    has_head_scales: bool = False
    """The checkpoint stores a static scale for each head."""
    lacks_cache_hook: bool = False
    """vLLM builds the attention with no quantization config, which it would ask for a layer's type."""


def parse_cache_type(text: str) -> str:
    """Return a cache type's name, given that or one of vLLM's other names for it."""
    word = text.strip().lower()
    name = known_type(word)
    if name not in CACHE_TYPES:
        hint = did_you_mean(f"{word}_per_token_head" if word in ("int4", "int8") else word, CACHE_TYPES)
        raise RecipeError(f"unknown KV-cache type {quoted(text)}.{hint} The types are {', '.join(CACHE_TYPES)}.")
    return name


def known_type(cache_dtype: str) -> str:
    """Return our name for one of vLLM's types, or vLLM's own for a type that no recipe can name."""
    return ALIASES.get(cache_dtype, cache_dtype)


def vllm_name(name: str) -> str:
    """Return a type as `--kv-cache-dtype` spells it."""
    return "auto" if name == NONE else name


def cache_bytes(name: str, head_size: int) -> int:
    """Return the bytes of one token's key, or value, in one head, with its scales."""
    name = parse_cache_type(name)
    if name == NVFP4:
        return head_size // 2 + head_size // NVFP4_GROUP
    codes = {NONE: 2 * head_size, INT4_PER_TOKEN: head_size // 2}.get(name, head_size)
    return codes + (4 if name in PER_TOKEN_TYPES else 0)


def cache_bits(name: str, head_size: int) -> float:
    """Return the bits that one cached number takes, with its share of the scales."""
    return 8 * cache_bytes(name, head_size) / head_size


def cache_menus(target: Target, traits: AttentionTraits) -> list[tuple[str, ...]]:
    """Return the largest sets of types that one model's layers can mix, the largest first."""
    menus: list[tuple[str, ...]] = [()]
    for name in CACHE_TYPES:
        menus += [(*menu, name) for menu in menus if why_not_mixed((*menu, name), target, traits) is None]
    largest = [menu for menu in menus if not any(set(menu) < set(other) for other in menus)]
    return sorted(largest, key=len, reverse=True)


def why_not_mixed(types: Iterable[str], target: Target, traits: AttentionTraits) -> str | None:
    """Return why one model's layers cannot have these types, as a clause that names them, or None if they can."""
    asked = set(map(parse_cache_type, types))
    names = [name for name in CACHE_TYPES if name in asked]
    for name in names:
        if reason := _why_not_run(name, target, traits):
            return f"{target.label} cannot run this model with its KV cache in {name}: {reason}"
    if len(names) > 1 and (reason := _why_not_together(asked, target, traits)):
        return f"{target.label} cannot mix {', '.join(names[:-1])} and {names[-1]} in this model's KV cache: {reason}"
    return None


def _why_not_run(name: str, target: Target, traits: AttentionTraits) -> str | None:
    if name == NONE:
        return None
    if traits.is_mla:
        if name != FP8 and (name, target) != (FP8_E5M2, CPU):
            return "latent attention (MLA) takes only none and fp8"
        return None if target == CPU or target.sm >= 89 else "latent attention (MLA) needs SM89 or later for FP8"
    multiple = {NVFP4: NVFP4_GROUP, INT4_PER_TOKEN: 8}.get(name, 4 if name in PER_TOKEN_TYPES else 1)
    if any(size % multiple for size in traits.head_sizes):
        return f"the type needs a head size that is a multiple of {multiple}"
    if traits.has_narrower_values and (target != CPU or name == NVFP4):
        return "the model's keys and values differ in size"
    if target == CPU:
        return None
    if not target.sm:
        return None if name == FP8 else "mixedq knows the attention backends only of NVIDIA's cards"
    if len(set(traits.head_sizes)) > 1 and (name != FP8 or target.sm < 89):
        return "vLLM fixes the backend where head sizes differ, and mixedq counts only on fp8 there, from SM89 on"
    if name in PER_TOKEN_TYPES:
        return _why_not_triton(name, target, traits)
    if name == FP8:
        if traits.has_head_scales and target.sm != 90:
            return "the checkpoint has a scale for each head, which only FlashAttention on SM90 reads"
        by_flashinfer, by_triton = _why_not_flashinfer(target, traits), _why_not_triton(name, target, traits)
        return by_flashinfer and by_triton and f"{by_flashinfer}, and {by_triton}"
    return _why_not_flashinfer(target, traits) or _why_not_flashinfer_type(name, target, traits)


def _why_not_triton(name: str, target: Target, traits: AttentionTraits) -> str | None:
    if name.startswith("fp8") and target.sm < 89:
        return "Triton's attention needs SM89 or later for FP8"
    if min(traits.head_sizes) < _SMALLEST_TRITON_HEAD:
        return f"Triton's attention needs a head size of at least {_SMALLEST_TRITON_HEAD}"
    return None


def _why_not_flashinfer(target: Target, traits: AttentionTraits) -> str | None:
    if target.sm < 80:
        return "FlashInfer needs SM80 or later"
    if not set(traits.head_sizes) <= set(_FLASHINFER_HEAD_SIZES):
        return "FlashInfer needs a head size of 64, 128, 256 or 512"
    # These depend on kernels that FlashInfer downloads, and on the engine's other flags.
    if traits.has_sinks:
        return "FlashInfer may not take attention sinks"
    if traits.has_bidirectional_prefix:
        return "FlashInfer may not take images that attend both ways"
    return None


def _why_not_flashinfer_type(name: str, target: Target, traits: AttentionTraits) -> str | None:
    family = target.sm // 10
    if name == FP8_E5M2:
        return "queries are quantized there, and only beside e4m3 keys" if family in (9, 10) else None
    if family == 11:
        return "FlashInfer has no NVFP4 attention for it"
    if family != 10 and 64 in traits.head_sizes:
        return "FlashInfer reads NVFP4 at a head size of 64 only on SM100 and SM103"
    return "the checkpoint has a scale for each head, and NVFP4 takes one a layer" if traits.has_head_scales else None


def _why_not_together(types: set[str], target: Target, traits: AttentionTraits) -> str | None:
    if traits.is_mla:
        return "latent attention (MLA) has one cache type for all its layers"
    if traits.lacks_cache_hook:
        return "vLLM does not ask mixedq for the types of this model's layers"
    if target == CPU:
        return None
    if not target.sm:
        return "mixedq knows the attention backends only of NVIDIA's cards"
    if traits.has_recurrent_layers:
        return "vLLM sizes the recurrent layers' pages by one cache type"
    if traits.has_chunked_attention or traits.has_bidirectional_prefix or len(set(traits.head_sizes)) > 1:
        return "vLLM chooses this model's attention backend by one cache type"
    if traits.has_sliding_window and types != {NONE, FP8}:
        return "beside sliding windows vLLM pads pages to one size, which only none and fp8 divide"
    if {FP8, FP8_E5M2} <= types:
        return "FlashInfer cannot tell the two FP8 types' pages apart"
    if FP8 in types and target.sm == 90:
        return "FlashAttention 3 schedules every layer by one cache type, so fp8 runs only alone"
    return None
