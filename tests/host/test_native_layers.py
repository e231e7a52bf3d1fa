"""The native layers against the PyTorch forms that they stand in for."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import ir

from tests.support.closeness import assert_within_rounding
from vllm_mixedq.host import native_layers
from vllm_mixedq.host.attention.plan import AttentionPlan
from vllm_mixedq.kernels.cpu.library import Library

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True, params=["portable", "avx2"])
def _each_form(request, monkeypatch):
    if request.param not in Library().isas:
        pytest.skip("this CPU lacks the form")
    forced = Library(request.param)
    monkeypatch.setattr(native_layers, "built_library", lambda: forced)
    torch.manual_seed(0)


def norm_layer(weight):
    return SimpleNamespace(weight=weight, has_weight=True, variance_size_override=None, variance_epsilon=0.01)


@DTYPES
@pytest.mark.parametrize(("num_tokens", "size"), [(1, 8), (300, 136), (2, 16384)])
def test_the_norm_matches(dtype, num_tokens, size):
    heads = torch.randn(num_tokens, 5, size, dtype=dtype)[:, 1:4]
    layer, residual = norm_layer(torch.randn(size, dtype=dtype)), torch.randn(heads.shape, dtype=dtype)
    # The order of the sum can tip each of the two roundings.
    close = {"rtol": max(2 * torch.finfo(dtype).eps, 1e-5), "atol": 1e-6}
    expected = ir.ops.rms_norm(heads, layer.weight, 0.01)
    torch.testing.assert_close(native_layers.normalize(layer, heads), expected, **close)
    expected = ir.ops.fused_add_rms_norm(heads.clone(), residual.clone(), layer.weight, 0.01)
    torch.testing.assert_close(native_layers.normalize(layer, heads.contiguous(), residual), expected, **close)


@pytest.mark.parametrize(
    "x",
    [torch.ones(2, 12), torch.ones(1, 16392), torch.ones(8, 2).T, torch.ones(2, 8).half(), torch.ones(2, 8).double()],
)
def test_the_norm_declines_what_it_cannot_read(x):
    assert native_layers.normalize(norm_layer(torch.ones(x.shape[1])), x) is None


@DTYPES
@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(("head_size", "rotary_size"), [(22, 22), (256, 256), (64, 16)])
def test_the_rotation_is_exact(dtype, is_neox, head_size, rotary_size):
    table, positions = torch.randn(50, rotary_size, dtype=dtype), torch.randint(50, (200,))
    query, key, _ = torch.randn(200, 6 * head_size, dtype=dtype).tensor_split((4 * head_size, 5 * head_size), dim=1)
    layer = SimpleNamespace(cos_sin_cache=table, head_size=head_size, is_neox_style=is_neox)
    expected = ir.ops.rotary_embedding(positions, query.clone(), key.clone(), head_size, table, is_neox)
    torch.testing.assert_close(native_layers.rotate(layer, positions, query, key), expected, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="cpu kernel failed"):
        native_layers.rotate(layer, positions + 50, query, key)


@DTYPES
@pytest.mark.parametrize(("num_tokens", "size"), [(1, 8), (40, 1096)])
def test_the_gate_matches(dtype, num_tokens, size):
    x = (torch.randn(num_tokens, 2 * size) * 8).to(dtype)
    x[0, :7] = torch.tensor([0, -100, 100, 80, -80, torch.inf, torch.nan])
    expected = torch.nn.functional.silu(x[:, :size]) * x[:, size:]
    # The last bit of the exponential can tip each of the two roundings.
    close = {"rtol": max(2 * torch.finfo(dtype).eps, 1e-6), "atol": 16 * torch.finfo(dtype).tiny, "equal_nan": True}
    torch.testing.assert_close(native_layers.silu_and_mul(x), expected, **close)
    assert native_layers.silu_and_mul(x[:, :-2].contiguous()) is None


@DTYPES
@pytest.mark.parametrize(("group", "size", "window"), [(1, 8, None), (3, 72, 33), (32, 256, None)])
def test_decoding_stores_its_token_and_attends(dtype, group, size, window):
    lengths, table = np.array([100, 1, 33], dtype=np.int32), torch.randperm(21).view(3, 7).int()
    entries = torch.randn(21, 16, 2, 2 * size, dtype=dtype)
    query, key, value = torch.randn(3, 2 * group + 4, size, dtype=dtype).tensor_split((-4, -2), dim=1)
    attention = SimpleNamespace(
        head_size=size, num_kv_heads=2, num_heads=2 * group, owns_cache=True, window=window, scale=0.2
    )
    plan = AttentionPlan(torch.zeros(3), np.arange(4), lengths, table.numpy(), 16)
    cache, output = entries.clone(), torch.empty(3, 2 * group, size, dtype=dtype)
    assert native_layers.decode(attention, query, key, value, cache.transpose(1, 2), plan, output)

    for request, length in enumerate(lengths):
        entries[table[request, (length - 1) // 16], (length - 1) % 16] = torch.cat((key[request], value[request]), 1)
        seen = entries[table[request]].flatten(0, 1)[:length][-(window or length) :].double()
        keys, values = seen.repeat_interleave(group, dim=1).chunk(2, dim=2)
        weights = (0.2 * torch.einsum("hd,khd->hk", query[request].double(), keys)).softmax(1)
        assert_within_rounding(output[request], torch.einsum("hk,khd->hd", weights, values))
    assert torch.equal(cache, entries)
