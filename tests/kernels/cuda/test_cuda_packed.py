"""Dense GEMMs by integer and FP4 weights: in the emulator, and on a GPU where there is one."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.cuda.emulation import cards
from tests.kernels.cuda.packed import (
    SCHEMES,
    SIDE_BY_SIDE,
    SLABS,
    STREAMING,
    check,
    check_every_launch,
    check_every_scheme,
    dense_layer,
    expected,
    multiply,
    prepared,
    random_weight,
    tiled,
)
from tests.kernels.cuda.problems import dtypes_of
from tests.support.closeness import assert_within_rounding
from vllm_mixedq.kernels.autotune.trial import why_wrong
from vllm_mixedq.kernels.base import Operands
from vllm_mixedq.kernels.cuda import layout
from vllm_mixedq.kernels.cuda.launches import LaunchConfig
from vllm_mixedq.kernels.reference import ReferenceKernel
from vllm_mixedq.numerics import packing
from vllm_mixedq.numerics.stacks import map_tensors
from vllm_mixedq.numerics.weights import dequantize, pack_zeros


def as_dense(operands):
    (part,) = operands.parts
    return Operands(operands.x, part.weight, operands.bias, None, None, operands.target, operands.batch_invariant)


def with_weight(operands, **changes):
    (part,) = operands.parts
    return operands._replace(parts=(part._replace(weight=replace(part.weight, **changes)),))


@cards(75, 90)
def test_every_scheme(card):
    for dtype in dtypes_of(card.sm)[:1]:
        check_every_scheme(card, dtype)


@cards(75, 86)
def test_every_launch(card):
    check_every_launch(card, dtypes_of(card.sm)[0])


@cards(90)
@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_any_type_of_scale_with_any_type_of_input(card, scale_dtype):
    for dtype in dtypes_of(card.sm):
        operands = dense_layer(2, 272, [("int4_g32_zp", 33), ("int8_g64", 9)], dtype, scale_dtype=scale_dtype)
        for config in (STREAMING, tiled(card.sm), SLABS):
            check(card, operands, config)


@cards(75, 80, 90)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (1, 50, 1035), (13, 7, 2064), (20, 130, 1168), (300, 33, 48)])
def test_the_default_launch_passes_the_check_at_a_start(card, m, n, k):
    operands = dense_layer(m, k, [("int5_g64_zp", n)], dtypes_of(card.sm)[0], bias=m != 20)
    on_card = as_dense(prepared(card, operands))
    # The second call is the bound one.
    first, second = (card.kernel.multiply(on_card).cpu() for _ in range(2))
    assert why_wrong(first, ReferenceKernel().multiply(as_dense(operands))) is None
    assert torch.equal(first, second)


@cards(90)
@pytest.mark.parametrize("name", [f"int{bits}_g32_zp" for bits in range(2, 9)])
def test_every_integer_less_every_zero_point_is_exact(card, name):
    bits = random_weight(name, 1, 1).scheme.element.bits
    values, k = torch.arange(1 << bits, dtype=torch.uint8), max(32, 1 << bits)
    codes, zeros = values.repeat(len(values), k >> bits), values[:, None].repeat(1, k // 32)
    for dtype in dtypes_of(card.sm):
        operands = dense_layer(k, k, [(name, len(values))], dtype, bias=False)._replace(x=torch.eye(k, dtype=dtype))
        scheme, ones = operands.parts[0].weight.scheme, torch.ones(zeros.shape, dtype=dtype)
        operands = with_weight(operands, codes=packing.pack(codes, bits), zeros=pack_zeros(zeros, scheme), scales=ones)
        assert torch.equal(multiply(card, operands, tiled(card.sm, 64)).T.int(), codes.int() - values[:, None])


@cards(90)
@pytest.mark.parametrize(("name", "first", "last"), [("nvfp4", 0, 126), ("mxfp4", 127 - 23, 127 + 13)])
def test_every_fp4_code_under_every_scale_is_exact(card, name, first, last):
    """MXFP4's scales are all those whose weights fp16 can hold."""
    scales = torch.arange(first, last + 1, dtype=torch.uint8)[:, None]
    codes = packing.pack(torch.arange(16, dtype=torch.uint8).repeat(len(scales), 1), 4)
    for dtype in dtypes_of(card.sm):
        operands = dense_layer(16, 16, [(name, len(scales))], dtype, bias=False)._replace(x=torch.eye(16, dtype=dtype))
        operands = with_weight(
            operands, codes=codes, scales=scales, global_scales=torch.ones(1) if first == 0 else None
        )
        assert torch.equal(multiply(card, operands, SIDE_BY_SIDE).T.float(), dequantize(operands.parts[0].weight))


@cards(90)
def test_the_tolerance_fails_on_one_wrong_zero_point(card):
    operands = dense_layer(4, 256, [("int4_g64_zp", 32)], torch.bfloat16)
    zeros = operands.parts[0].weight.zeros.clone()
    zeros[2, 5] ^= 1
    with pytest.raises(AssertionError):
        assert_within_rounding(multiply(card, with_weight(operands, zeros=zeros)), expected(operands))


@cards(90)
def test_a_nan_stays_in_its_token(card):
    operands = dense_layer(4, 250, [(name, 8) for name in SCHEMES[:3]], torch.bfloat16, bias=False)
    operands.x[0], operands.x[3, 200] = 0, torch.nan
    for config in (STREAMING, tiled(card.sm), SLABS):
        out = multiply(card, operands, config)
        assert not out[0].any() and out[1:3].isfinite().all() and out[3].isnan().all()


@cards(75, 90)
def test_a_batch_invariant_token_ignores_its_batch(card):
    operands = dense_layer(270, 384, [("int3_g64_zp", 32)], bias=False)._replace(batch_invariant=True)
    whole = multiply(card, operands)
    for m in (1, 17, 40):
        assert torch.equal(multiply(card, operands._replace(x=operands.x[-m:], out=operands.out[-m:])), whole[-m:])


@cards(90)
def test_every_offered_config_is_right_at_another_batch_size(card):
    layers = [dense_layer(m, 528, [("int6_g64_zp", 20)]) for m in (1, 16, 40, 300)]
    offered = {each for layer in layers for each in card.kernel.configs(as_dense(prepared(card, layer)))}
    assert any(LaunchConfig(*each).slab_mib for each in offered)
    for config in offered:
        check(card, dense_layer(19, 528, [("int6_g64_zp", 20)]), LaunchConfig(*config))


@cards(90)
def test_slabs_cut_across_parts(card):
    """A mebibyte holds 128 of these rows. The parts after the gap are another run."""
    shards = [("int5_g64_zp", 150), ("mxfp4", 120), (None, 3), ("int2_g32", 5), ("fp8_block", 130)]
    for bias in (False, True):
        check(card, dense_layer(3, 4000, shards, bias=bias), SLABS)


@cards(90)
def test_weight_offsets_past_32_bits(card, last_blocks_only):
    """The codes are over 4 GiB, and their scales 2 GiB, of which only the last tile is touched."""
    k, tiles = 128, (1 << 22) + 1
    operands = dense_layer(2, k, [("int2_g32_zp", 32)], bias=False, scale_dtype=torch.float32)
    last = prepared(card, operands).parts[0].weight

    def at_the_end(tensor):
        whole = tensor.new_empty(tiles, *tensor.shape[1:])
        whole[-1:] = tensor
        return whole

    weight = replace(map_tensors(last, at_the_end), rows=tiles * layout.TILE_ROWS)
    huge = as_dense(operands)._replace(x=operands.x.to(card.device), weight=weight)
    for config in (STREAMING, tiled(card.sm)):
        out = card.kernel.multiply(huge._replace(config=tuple(config)))
        assert_within_rounding(out[:, -32:].cpu(), expected(operands))
    row = card.kernel.look_up(weight, torch.tensor([weight.rows - 1], device=card.device))
    assert torch.equal(row.cpu(), dequantize(operands.parts[0].weight)[-1:])
