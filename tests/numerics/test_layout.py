"""Packing, cutting and joining never change a value."""

import itertools

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import quick, weight_schemes
from vllm_mixedq.checkpoints.checkpoint import read_quantization
from vllm_mixedq.numerics import packing, sharding
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.stored import StoredModule
from vllm_mixedq.numerics.weights import decoded_slabs, dequantize, lay_out_input
from vllm_mixedq.schemes.names import parse_weight


def random_weight(scheme, rows, cols, seed=0):
    generator = torch.Generator().manual_seed(seed)
    spread = torch.rand(rows, 1, generator=generator) * torch.rand(1, cols, generator=generator) * (seed + 1)
    return quantize(torch.randn(rows, cols, generator=generator) * spread, scheme)


def as_multiplied(weight):
    """The matrix that a kernel applies, padding and column order included."""
    identity = lay_out_input(torch.eye(weight.input_cols), weight.left_pad, weight.column_order)
    return torch.cat([values for _, values in decoded_slabs(weight)]) @ identity.T


@quick
@given(st.integers(2, 8), st.integers(1, 70), st.integers(0, 99))
def test_codes_pack_to_their_true_width_and_back(bits, count, seed):
    codes = torch.randint(1 << bits, (3, count), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    packed = packing.pack(codes, bits)
    assert packed.shape[1] == packing.packed_length(count, bits) < (count + 8) * bits / 8
    assert torch.equal(packing.unpack(packed, bits, count), codes)
    words = pack_to_int32((codes.int() - (1 << (bits - 1))).to(torch.int8), bits)
    assert torch.equal(packing.unpack_stream(words, bits, count), codes)


@quick
@given(weight_schemes(), st.data())
def test_any_cut_is_a_slice_of_the_whole(scheme, data):
    weight = random_weight(scheme, 150, 300)
    (top, bottom), (left, right) = (
        sorted(data.draw(st.sets(st.integers(0, size), min_size=2, max_size=2))) for size in (150, 300)
    )
    part = sharding.take_columns(sharding.take_rows(weight, top, bottom), left, right)
    expected = dequantize(weight)[top:bottom, left:right]
    assert torch.equal(dequantize(part), expected) and torch.equal(as_multiplied(part), expected)


@quick
@given(weight_schemes(), st.lists(st.sampled_from([1, 24, 64, 128, 192, 200]), min_size=1, max_size=3))
def test_joined_shards_keep_their_own_scales(scheme, sizes):
    shards = [random_weight(scheme, rows, 80, seed) for seed, rows in enumerate(sizes)]
    assert torch.equal(dequantize(sharding.join_rows(shards)), torch.cat([dequantize(shard) for shard in shards]))


@pytest.mark.parametrize(("size", "ranks"), [(1536, 8), (768, 4), (18432, 32), (320, 4)])
def test_shards_that_cut_a_block(size, ranks):
    tall, wide = (random_weight(parse_weight("fp8_block"), *shape) for shape in ((size, 16), (16, size)))
    cuts = list(itertools.pairwise(range(0, size + 1, size // ranks)))
    assert torch.equal(torch.cat([dequantize(sharding.take_rows(tall, *cut)) for cut in cuts]), dequantize(tall))
    assert torch.equal(torch.cat([dequantize(sharding.take_columns(wide, *cut)) for cut in cuts], 1), dequantize(wide))


@pytest.mark.parametrize("cut", [(0, 200), (0, 100), (100, 200), (3, 5)])
def test_act_order_columns_keep_their_groups_through_a_cut(cut):
    weight = random_weight(parse_weight("int4_g64_zp"), 8, 200)
    groups = torch.randperm(200, generator=torch.Generator().manual_seed(0)) // 64
    values = weight.unpacked_codes().float() - weight.unpacked_zeros()[:, groups]
    expected = (values * weight.scales.float()[:, groups])[:, slice(*cut)]
    part = sharding.take_columns(sharding.group_columns(weight, groups), *cut)
    assert torch.equal(dequantize(part), expected) and torch.equal(as_multiplied(part), expected)


def test_a_zero_point_of_zero_in_gptqs_first_version():
    """GPTQModel subtracts 0x11111111 from each word, so that a zero borrows from its neighbour."""
    config = {"quant_method": "gptq", "bits": 4, "group_size": 8, "sym": False}
    storage = read_quantization({"quantization_config": config}).claim(("fc",)).storage
    zeros = torch.tensor([[0x70F30105 - 0x11111111]], dtype=torch.int32)
    tensors = {"qweight": torch.zeros(1, 8, dtype=torch.int32), "scales": torch.ones(1, 8).half(), "qzeros": zeros}
    weight = StoredModule(storage, "fc", tensors, (8, 8), torch.device("cpu")).weight()
    assert dequantize(weight)[:, 0].tolist() == [-5, 0, -1, 0, -3, -15, 0, -7]
