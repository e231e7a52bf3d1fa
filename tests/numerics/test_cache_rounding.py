"""Each cache type stores what vLLM's own kernels, run in Triton's interpreter, or its torch reference store."""

import functools
from unittest import mock

import pytest
import torch
from triton.runtime.jit import JITFunction

from vllm_mixedq.kernels.triton.emulation.interpreter import interpret
from vllm_mixedq.numerics.kv_cache import encode_cache, rounded_cache
from vllm_mixedq.schemes.kv_cache import CACHE_TYPES, cache_bytes

TOKENS, HEADS = 4, 2
STORED_AS = {"fp8_per_token_head": torch.float8_e4m3fn, "int8_per_token_head": torch.int8}
# Only the order of float32 operations differs, which can move the last of the 19 bits that INT4 keeps of a scale.
TOLERANCE = 1e-5


def heads(size, seed=0):
    """Values with an outlier channel, a head of zeros and a head with no negative value."""
    values = torch.randn(TOKENS, HEADS, size, generator=torch.Generator().manual_seed(seed))
    values[..., 3] *= 20
    values[0, 0], values[1, 0] = 0, values[1, 0].abs()
    return values


def gap(ours, theirs):
    return ((ours - theirs).abs().amax(-1) / theirs.abs().amax(-1).clamp(min=1e-3)).max()


@functools.cache
def vllm_ops(name):
    """vLLM has a placeholder for Triton where there is no GPU, so its module is run again with the real one."""
    import importlib.util

    import triton
    from vllm import triton_utils

    spec = importlib.util.find_spec(f"vllm.v1.attention.ops.{name}")
    module = importlib.util.module_from_spec(spec)
    importlib.import_module(spec.name)
    with mock.patch.multiple(triton_utils, triton=triton, tl=triton.language):
        spec.loader.exec_module(module)
    return module


def interpreting():
    def run(kernel, *arguments, grid, warmup, **keywords):
        bound = kernel.signature.bind(
            *arguments, **{name: keywords[name] for name in keywords.keys() & kernel.arg_names}
        )
        bound.apply_defaults()
        interpret(kernel, grid(bound.arguments) if callable(grid) else grid, bound.arguments)

    return mock.patch.object(JITFunction, "run", run)


def by_vllm(keys, values, name, scale):
    """Return the keys and the values that attention reads back from vLLM's cache."""
    from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import ref_nvfp4_quant_dequant
    from vllm.v1.kv_cache_interface import get_kv_quant_mode

    size, slots = keys.shape[-1], torch.arange(TOKENS)
    if name == "nvfp4":
        return [
            ref_nvfp4_quant_dequant(x.flatten(0, 1), torch.tensor(1 / scale), 16).view_as(x) for x in (keys, values)
        ]
    ops, scales = vllm_ops("triton_reshape_and_cache_flash"), torch.zeros(2, 1, TOKENS, HEADS)
    if name in STORED_AS:
        caches = [torch.zeros(1, TOKENS, HEADS, size, dtype=STORED_AS[name]) for _ in range(2)]
        with interpreting():
            ops.triton_reshape_and_cache_flash_per_token_head_quant(
                keys, values, *caches, *scales, slots, get_kv_quant_mode(name)
            )
        return [cache[0].float() * one[0, ..., None] for cache, one in zip(caches, scales, strict=True)]
    int4, caches = vllm_ops("int4_per_token_head"), torch.zeros(2, 1, TOKENS, HEADS, size // 2, dtype=torch.uint8)
    with interpreting():
        int4.reshape_and_cache_int4(keys, values, *caches, slots, k_scale_cache=scales[0], v_scale_cache=scales[1])
    codes = torch.stack((caches & 15, caches >> 4), dim=-1).flatten(-2).float()
    words = scales.view(torch.int32)[..., None]
    rotated = (codes - (words & 15)) * (words & -16).view(torch.float32)
    return list(int4.single_rht(rotated[:, 0], inverse=True) / (size & -size))


@pytest.mark.parametrize("size", [64, 96])
@pytest.mark.parametrize("name", [*STORED_AS, "int4_per_token_head", "nvfp4"])
def test_a_type_matches_vllm_and_no_other_type_does(name, size):
    keys, values, scale = heads(size), heads(size, seed=1), 0.25
    for ours, theirs, is_key in zip((keys, values), by_vllm(keys, values, name, scale), (True, False), strict=True):
        gaps = {other: gap(rounded_cache(ours, other, is_key=is_key, scale=scale), theirs) for other in CACHE_TYPES}
        assert gaps.pop(name) < TOLERANCE
        assert min(gaps.values()) > 100 * TOLERANCE


def test_the_tolerance_fails_on_int4_with_other_signs_and_on_nvfp4_with_another_scale():
    keys = heads(64)
    flipped = torch.ones(64).index_fill_(0, torch.tensor(5), -1)
    other_signs = rounded_cache(keys * flipped, "int4_per_token_head", is_key=True) * flipped
    assert gap(other_signs, by_vllm(keys, keys, "int4_per_token_head", 1.0)[0]) > 100 * TOLERANCE
    assert gap(rounded_cache(keys, "nvfp4", is_key=True), by_vllm(keys, keys, "nvfp4", 0.3)[0]) > 100 * TOLERANCE


@pytest.mark.parametrize(("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_static_fp8_matches_vllms_kernel_and_saturates(name, dtype):
    keys, scale = heads(64), torch.tensor(0.03)
    caches = [torch.zeros(1, TOKENS, HEADS, 64, dtype=dtype) for _ in range(2)]
    ops = vllm_ops("triton_reshape_and_cache_flash")
    with interpreting(), mock.patch.object(ops, "current_platform", mock.Mock(fp8_dtype=lambda: dtype)):
        ops.triton_reshape_and_cache_flash(keys, keys, *caches, torch.arange(TOKENS), name, scale, scale)
    theirs = caches[0][0].float() * scale
    assert keys.abs().max() > 448 * scale
    assert gap(rounded_cache(keys, name, is_key=True, scale=scale), theirs) < TOLERANCE
    assert gap(rounded_cache(keys, name, is_key=True), theirs) > 100 * TOLERANCE


@pytest.mark.parametrize("name", CACHE_TYPES[1:])
def test_any_leading_shape_and_layout_keeps_its_dtype_and_takes_the_stated_bytes(name):
    values = torch.randn(2, 3, 5, 48, generator=torch.Generator().manual_seed(0)).bfloat16().transpose(1, 2)
    scales = torch.tensor([0.5, 0.01, 3.0])
    rounded = rounded_cache(values, name, is_key=False, scale=scales)
    assert rounded.dtype == torch.bfloat16
    assert torch.equal(rounded[1, 2, 1], rounded_cache(values[1, 2, 1:2], name, is_key=False, scale=0.01)[0])
    assert encode_cache(values, name).shape == (2, 5, 3, cache_bytes(name, 48))
