"""Keys and values to the bytes of a quantized KV cache and back, with the arithmetic of vLLM's kernels.

A head's bytes are its codes and then its scales. They are as many as vLLM stores, though NVFP4's are in another order.
"""

import functools

import torch
from torch import Tensor

from vllm_mixedq.numerics import codes
from vllm_mixedq.numerics.hadamard import rotate
from vllm_mixedq.schemes import kv_cache
from vllm_mixedq.schemes.elements import E2M1, E4M3, E5M2, INT8

_STATIC_ELEMENTS = {kv_cache.FP8: E4M3, kv_cache.FP8_E5M2: E5M2}
_SMALLEST_SCALE = 1e-6
_INT4_TOP = 15
_SIGNS_SEED = 0x9E3779B9


def rounded_cache(values: Tensor, name: str, *, is_key: bool, scale: Tensor | float | None = None) -> Tensor:
    """Return `[..., heads, head size]` keys or values as attention reads them from a cache, in their own dtype.

    `scale` is the layer's static scale, or one for each head, and the per-token types ignore it. Every type so far
    treats keys and values alike.
    """
    name = kv_cache.parse_cache_type(name)
    if name == kv_cache.NONE:
        return values
    return decode_cache(encode_cache(values, name, scale), name, scale).to(values.dtype)


def encode_cache(values: Tensor, name: str, scale: Tensor | float | None = None) -> Tensor:
    """Return the uint8 `[..., heads, bytes]` that store `[..., heads, head size]` keys or values."""
    if name == kv_cache.INT4_PER_TOKEN:
        return _encode_int4(values)
    values = values.float()
    if name in _STATIC_ELEMENTS:
        return codes.encode(_STATIC_ELEMENTS[name], values / _by_head(scale, values))
    if name == kv_cache.NVFP4:
        return _encode_nvfp4(values, _by_head(scale, values))
    element = INT8 if name == kv_cache.INT8_PER_TOKEN else E4M3
    scales = (values.abs().amax(-1, keepdim=True) / element.largest).clamp(min=_SMALLEST_SCALE)
    scaled = values * scales.reciprocal()
    if element is INT8:
        # Ties round away from zero.
        stored = (scaled + scaled.sign() / 2).clamp(-128, 127).to(torch.int8).view(torch.uint8)
    else:
        stored = codes.encode(E4M3, scaled)
    return torch.cat((stored, _bytes_of(scales)), dim=-1)


def decode_cache(stored: Tensor, name: str, scale: Tensor | float | None = None) -> Tensor:
    """Return the float32 keys or values that `encode_cache` stored."""
    if name in _STATIC_ELEMENTS:
        return codes.decode(_STATIC_ELEMENTS[name], stored) * _by_head(scale, stored)
    if name == kv_cache.NVFP4:
        # A group takes 8 bytes of codes and one of scale.
        packed, scales = stored.tensor_split((stored.shape[-1] * 8 // 9,), dim=-1)
        groups = codes.decode(E2M1, _unpack_nibbles(packed)).unflatten(-1, (-1, kv_cache.NVFP4_GROUP))
        return (groups * (codes.decode(E4M3, scales) * _by_head(scale, stored)).unsqueeze(-1)).flatten(-2)
    data = stored[..., :-4]
    words = stored[..., -4:].flatten().clone().view(torch.int32).view(*stored.shape[:-1], 1)
    if name == kv_cache.INT4_PER_TOKEN:
        rotated = (_unpack_nibbles(data).float() - (words & _INT4_TOP)) * (words & ~_INT4_TOP).view(torch.float32)
        block, signs = _rotation(rotated.shape[-1], rotated.device)
        return rotate(rotated, block) * block**-0.5 * signs
    numbers = data.view(torch.int8).float() if name == kv_cache.INT8_PER_TOKEN else codes.decode(E4M3, data)
    return numbers * words.view(torch.float32)


def _encode_int4(values: Tensor) -> Tensor:
    """Rotate, then quantize with a zero point, which takes the place of the scale's four lowest bits."""
    block, signs = _rotation(values.shape[-1], values.device)
    # vLLM's rotation is not normalized, and its result is rounded to the model's type.
    rotated = (rotate(values * signs, block) * block**0.5).to(values.dtype).float()
    lowest, highest = rotated.amin(-1, keepdim=True).clamp(max=0), rotated.amax(-1, keepdim=True).clamp(min=0)
    scales = ((highest - lowest) / _INT4_TOP).clamp(min=_SMALLEST_SCALE)
    zeros = (0.5 - lowest / scales).floor().clamp(0, _INT4_TOP)
    stored = (rotated * scales.reciprocal() + zeros + 0.5).floor().clamp(0, _INT4_TOP).to(torch.uint8)
    words = (scales.view(torch.int32) & ~_INT4_TOP) | zeros.to(torch.int32)
    return torch.cat((_pack_nibbles(stored), _bytes_of(words)), dim=-1)


def _encode_nvfp4(values: Tensor, scale: Tensor) -> Tensor:
    groups = values.unflatten(-1, (-1, kv_cache.NVFP4_GROUP))
    scales = codes.encode(E4M3, groups.abs().amax(-1) / (E2M1.largest * scale))
    steps = codes.decode(E4M3, scales) * scale
    scaled = groups * torch.where(steps > 0, steps.reciprocal(), 0).unsqueeze(-1)
    return torch.cat((_pack_nibbles(codes.encode(E2M1, scaled).flatten(-2)), scales), dim=-1)


@functools.cache
def _rotation(head_size: int, device: torch.device) -> tuple[int, Tensor]:
    """Return the block size of INT4's Hadamard rotation, and the signs that vLLM draws to flip a head by."""
    block = head_size & -head_size
    odds = torch.full((block,), 0.5, dtype=torch.float32, device="cpu")
    signs = 2 * torch.bernoulli(odds, generator=torch.Generator().manual_seed(_SIGNS_SEED)) - 1
    return block, signs.repeat(head_size // block).to(device)


def _by_head(scale: Tensor | float | None, like: Tensor) -> Tensor:
    return torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float32, device=like.device).reshape(-1, 1)


def _bytes_of(words: Tensor) -> Tensor:
    return words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], 4)


def _pack_nibbles(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def _unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 0xF, packed >> 4), dim=-1).flatten(-2)
