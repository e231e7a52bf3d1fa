"""The norm, the rotary embedding, SwiGLU and decoding's attention, each as one call to `csrc/host`.

A function returns None or False for operands that its kernel does not take, and the caller then uses PyTorch.
"""

import struct
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.host.attention.plan import AttentionPlan
from vllm_mixedq.kernels.cpu.library import DTYPES, built_library, failure

# These mirror `layers.h`.
_NORM, _ROTATION, _DECODING = struct.Struct("5P5qd"), struct.Struct("6P10q"), struct.Struct("7P11qd")
_GATING = struct.Struct("2P3q")
ENTRY_POINTS = "mixedq_normalize", "mixedq_rotate", "mixedq_gate", "mixedq_decode"
LANES, MAX_ROW_SIZE, MAX_HEAD_SIZE, MAX_GROUP_SIZE = 8, 16384, 256, 8192


def normalize(layer: Any, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor] | None:
    """vLLM's `RMSNorm`. `x` is `[tokens, size]` or `[tokens, heads, size]`, or any shape if it is contiguous."""
    if not _is_plain(x) or not layer.has_weight or layer.variance_size_override is not None:
        return None
    weight, size = layer.weight, x.shape[-1]
    if weight.dtype != x.dtype or weight.shape != (size,) or size % LANES or size > MAX_ROW_SIZE:
        return None
    rows: tuple[int, ...]
    if x.is_contiguous():
        rows = x.numel() // size, 1, size, size
    elif x.ndim == 3 and x.stride()[1:] == (size, 1):
        rows = *x.shape, x.stride(0)
    else:
        return None
    out = x.new_empty(x.shape)
    if residual is None:
        pointers = x.data_ptr(), 0, weight.data_ptr(), out.data_ptr(), 0
    elif residual.shape == x.shape and residual.dtype == x.dtype and residual.is_contiguous():
        total = x.new_empty(x.shape)
        pointers = x.data_ptr(), residual.data_ptr(), weight.data_ptr(), out.data_ptr(), total.data_ptr()
    else:
        return None
    _call("mixedq_normalize", _NORM.pack(*pointers, *rows, DTYPES[x.dtype], layer.variance_epsilon))
    return out if residual is None else (out, total)


def rotate(layer: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> tuple[Tensor, Tensor] | None:
    """vLLM's `RotaryEmbedding`, for a query and a key of `[tokens, heads * head size]`."""
    if not _is_plain(query) or key is None or query.ndim != 2 or key.ndim != 2:
        return None
    table, head_size = layer.cos_sin_cache, layer.head_size
    (num_tokens, query_size), (num_keys, key_size) = query.shape, key.shape
    (query_stride, query_step), (key_stride, key_step) = query.stride(), key.stride()
    if not (
        table.dtype == key.dtype == query.dtype
        and positions.dtype == torch.int64
        and positions.shape == (num_tokens,) == (num_keys,)
        and positions.stride(0) == query_step == key_step == 1
        and table.is_contiguous()
        and table.shape[1] <= head_size <= MAX_HEAD_SIZE
        and query_size % head_size == key_size % head_size == 0
    ):
        return None
    rotated = query.new_empty(num_tokens, query_size), key.new_empty(num_tokens, key_size)
    pointers = [tensor.data_ptr() for tensor in (positions, table, query, key, *rotated)]
    sizes = num_tokens, query_size, key_size, query_stride, key_stride, head_size, table.shape[1], table.shape[0]
    _call("mixedq_rotate", _ROTATION.pack(*pointers, *sizes, layer.is_neox_style, DTYPES[query.dtype]))
    return rotated


def silu_and_mul(x: Tensor) -> Tensor | None:
    """vLLM's `SiluAndMul`, for `[tokens, 2 * size]`."""
    if not _is_plain(x) or x.ndim != 2 or not x.is_contiguous() or x.shape[1] % (2 * LANES):
        return None
    out = x.new_empty(x.shape[0], x.shape[1] // 2)
    _call("mixedq_gate", _GATING.pack(x.data_ptr(), out.data_ptr(), *out.shape, DTYPES[x.dtype]))
    return out


def decode(
    attention: Any, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, plan: AttentionPlan, output: Tensor
) -> bool:
    """Plain attention, as `HostAttention.forward` is given it, for a step in which each request has one token."""
    size, num_kv_heads = attention.head_size, attention.num_kv_heads
    group_size = attention.num_heads // num_kv_heads
    if plan.num_prefills or size % LANES or size > MAX_HEAD_SIZE or group_size * size > MAX_GROUP_SIZE:
        return False
    operands = (query, key, value) if attention.owns_cache else (query,) * 3
    strides = [operand.stride() for operand in operands]
    if not (
        _is_plain(query)
        and all(operand.dtype == cache.dtype for operand in (*operands, output))
        and all(stride[1:] == (size, 1) for stride in strides)
        and cache.shape[3] == 2 * size
        and output.is_contiguous()
    ):
        return False
    new_entries = (key.data_ptr(), value.data_ptr()) if attention.owns_cache else (0, 0)
    table, lengths, table_stride = plan.addresses
    pointers = query.data_ptr(), *new_entries, output.data_ptr(), cache.data_ptr(), table, lengths
    sizes = plan.num_decodes, num_kv_heads, group_size, size, *(stride[0] for stride in strides), table_stride
    settings = plan.block_size, attention.window or 0, DTYPES[query.dtype], attention.scale
    _call("mixedq_decode", _DECODING.pack(*pointers, *sizes, *settings))
    return True


def _is_plain(x: Tensor) -> bool:
    """Say whether nothing is tracing `x`, and there is a library to give it to."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.is_cpu
        and x.dtype in DTYPES
        and bool(built_library())
    )


def _call(name: str, operands: bytes) -> None:
    native = built_library()
    assert native is not None
    # ctypes passes bytes as pointers, and expects an int back.
    if status := getattr(native.opened, name)(native.runtime(), operands):
        raise failure(status)
