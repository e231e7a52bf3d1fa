"""Experts, and layers whose shards or experts differ in scheme."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.cuda.emulation import cards, emulated
from tests.kernels.cuda.packed import (
    SCHEMES,
    SIDE_BY_SIDE,
    STREAMING,
    UNWRITTEN,
    check,
    dense_layer,
    expected,
    experts_layer,
    multiply,
    prepared,
    tiled,
)
from tests.kernels.cuda.problems import FP8_INPUTS, dtypes_of
from tests.support.closeness import assert_within_rounding
from vllm_mixedq.kernels.base import GroupedOperands, Routing
from vllm_mixedq.kernels.cuda.launches import EARLY_DEFAULT, LaunchConfig
from vllm_mixedq.kernels.cuda.library import address
from vllm_mixedq.numerics.stacks import map_tensors
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import FP8_G128, FP8_STATIC, FP8_TOKEN

QKV = [("int4_g128", 64), ("int6_g64_zp", 16), ("int8_channel", 16)]
EXPERTS = ["int3_g64_zp", "nvfp4", "int3_g64_zp", None, "int8_channel", "nvfp4", "int5_g32"]


def routes(pairs, experts):
    """Expert 0 is busy, the last one is idle, and some pairs have none."""
    ids = torch.randint(-1, experts - 1, (pairs,), generator=torch.Generator().manual_seed(pairs))
    return ids.index_fill(0, torch.arange(0, pairs, 2), 0)


def launches_of(card, call):
    before = card.library.emulator_launch_count()
    call()
    return card.library.emulator_launch_count() - before


def as_grouped(operands):
    (part,) = operands.parts
    shared = ("x", "bias", "routing", "pair_scales", "out", "target", "config")
    fields = {name: getattr(operands, name) for name in shared}
    return GroupedOperands(weight=part.weight, input=part.input, input_scale=part.input_scale, **fields)


@emulated(90)
@pytest.mark.parametrize("m", [1, 16, 64])
def test_shards_of_three_widths_take_one_launch(card, m):
    assert launches_of(card, lambda: check(card, dense_layer(m, 256, QKV))) == 1


@cards(75, 90)
def test_ragged_shards_and_gaps(card):
    shards = [(None, 2), ("int5_g64_zp", 33), ("mxfp4", 1), (None, 5), ("fp8_block", 19), ("int2_g32", 130), (None, 1)]
    for config in (None, SIDE_BY_SIDE, STREAMING._replace(splits=2), tiled(card.sm)._replace(splits=2)):
        check(card, dense_layer(9, 400, shards), config)


@cards(89)
@pytest.mark.parametrize("input", FP8_INPUTS, ids=name_of)
def test_fp8_shards_keep_their_own_activations(card, input):
    shards = [("fp8_block", 20), ("fp8_channel", 12), ("int4_g32", 8), ("fp8_tensor", 7)]
    for m in (2, 40):
        check(card, dense_layer(m, 400, shards, torch.bfloat16, input))


@cards(90)
def test_more_parts_than_a_launch_holds(card):
    check(card, dense_layer(2, 300, [(name, 4) for name in SCHEMES]), STREAMING._replace(splits=2))
    check(card, experts_layer(list(range(len(SCHEMES))), 5, 300, SCHEMES))


@cards(90)
def test_a_shard_gets_the_same_bits_as_it_would_alone(card):
    operands = dense_layer(5, 640, QKV, bias=False)
    for config in (STREAMING, tiled(card.sm)):
        alone = [multiply(card, dense_layer(5, 640, [shard], bias=False), config) for shard in QKV]
        assert torch.equal(multiply(card, operands, config), torch.cat(alone, 1))


@cards(75, 90)
@pytest.mark.parametrize(("pairs", "top_k"), [(1, 1), (8, 4), (30, 2), (150, 1)])
def test_experts_of_mixed_widths(card, pairs, top_k):
    operands = experts_layer(routes(pairs, len(EXPERTS)), 37, 300, EXPERTS, dtypes_of(card.sm)[0], top_k=top_k)
    for config in (None, SIDE_BY_SIDE, tiled(card.sm)):
        check(card, operands, config)


@cards(89)
@pytest.mark.parametrize("input", [None, *FP8_INPUTS], ids=name_of)
def test_fp8_experts(card, input):
    fused = [STREAMING._replace(fused=1), SIDE_BY_SIDE._replace(fused=1)] if input else []
    for pairs in (4, 70):
        operands = experts_layer(routes(pairs, 4), 137, 272, ["fp8_block"] * 4, torch.bfloat16, input, top_k=2)
        for config in (None, STREAMING, *fused, tiled(card.sm), tiled(card.sm, 64)):
            check(card, operands, config)


@cards(90)
def test_gate_and_up_of_different_widths_in_a_wider_output(card):
    ids = routes(24, 3)
    gate, up = (experts_layer(ids, 34, 200, names, top_k=2) for names in (["int4_g32"] * 3, EXPERTS[:3]))
    operands = gate._replace(
        parts=(*gate.parts, *(part._replace(first_row=34) for part in up.parts)),
        bias=torch.cat([gate.bias, up.bias.flip(0)], 1),
        out=torch.cat([gate.out, up.out], 1),
    )
    wide = torch.full((24, 75), UNWRITTEN, dtype=torch.float16, device=card.device)
    card.kernel.multiply_mixed(prepared(card, operands)._replace(out=wide[:, 3:71]))
    assert (wide[:, :3] == UNWRITTEN).all() and (wide[:, 71:] == UNWRITTEN).all()
    assert_within_rounding(wide[:, 3:71].cpu()[ids >= 0], expected(operands)[ids >= 0])


@cards(90)
@pytest.mark.parametrize("pairs", [4, 40])
def test_pairs_with_no_expert_here_are_not_written(card, pairs):
    for number in (-1, 3, 7, 1 << 30):
        assert (multiply(card, experts_layer([number] * pairs, 5, 64, EXPERTS)) == UNWRITTEN).all()


@cards(90)
def test_no_tokens_and_no_pairs(card):
    assert multiply(card, dense_layer(0, 256, QKV)).shape == (0, 96)
    assert multiply(card, experts_layer([], 5, 64, EXPERTS)).shape == (0, 5)


@cards(90)
def test_the_order_of_pairs_changes_no_bit(card):
    """On a GPU, the sort places them differently from run to run."""
    operands = experts_layer(routes(50, 7), 33, 300, EXPERTS)
    backwards = operands._replace(
        x=operands.x.flip(0),
        routing=Routing(operands.routing.expert_ids.flip(0), 7),
        pair_scales=operands.pair_scales.flip(0),
    )
    for config in (STREAMING, tiled(card.sm)):
        assert torch.equal(multiply(card, operands, config), multiply(card, backwards, config).flip(0))


@emulated(90)
def test_one_token_needs_no_sort_and_a_batch_shares_one(card):
    for pairs, first in ((8, 1), (40, 2)):
        operands = prepared(card, experts_layer(routes(pairs, 7), 8, 128, EXPERTS))
        assert [launches_of(card, lambda: card.kernel.multiply_mixed(operands)) for _ in "ab"] == [first, 1]  # noqa: B023


@cards(90)
def test_bound_calls_follow_new_addresses(card):
    first, second = (experts_layer(routes(20, 3).roll(seed), 9, 128, ["nvfp4"] * 3, top_k=2) for seed in (0, 1))
    bound = card.kernel.bind_mixed(prepared(card, first))
    mixed, grouped = prepared(card, second), prepared(card, second)
    bound(mixed.x, mixed.bias, mixed.out, mixed.routing, list(map(address, mixed.tensors)))
    for operands in (prepared(card, first), grouped):
        card.kernel.multiply_grouped(as_grouped(operands))
    assert torch.equal(mixed.out.cpu(), multiply(card, second)) and torch.equal(grouped.out, mixed.out)
    for config in card.kernel.grouped_configs(as_grouped(grouped)):
        check(card, second, LaunchConfig(*config))


@cards(90)
@pytest.mark.parametrize("name", ["int8_g32_zp", "fp8_block"])
def test_the_last_expert_of_a_stack_past_32_bits(card, name):
    n, k, count = 256, 2304, 8192
    small = experts_layer([0], n, k, [name])._replace(bias=None)
    (part,) = (operands := prepared(card, small)).parts

    def at_the_end(tensor):
        whole = tensor.new_empty(count, *tensor.shape[1:])
        whole[-1:] = tensor
        return whole

    weight = map_tensors(part.weight, at_the_end)
    assert weight.codes.nbytes > 1 << 32
    huge = operands._replace(
        parts=(part._replace(weight=weight),), routing=Routing(operands.routing.expert_ids + count - 1, count)
    )
    for config in (STREAMING, tiled(card.sm)):
        card.kernel.multiply_mixed(huge._replace(out=huge.out.zero_(), config=tuple(config)))
        assert_within_rounding(huge.out.cpu(), expected(small))


EARLY_LAYERS = {
    "packed": lambda: dense_layer(3, 300, QKV),
    "fp8": lambda: dense_layer(3, 272, [("fp8_block", 20)], input=FP8_G128),
    "fp8 by token": lambda: dense_layer(1, 272, [("fp8_channel", 20)], input=FP8_TOKEN),
    "experts": lambda: experts_layer(routes(4, 7), 8, 128, EXPERTS),
}


@cards(90)
@pytest.mark.parametrize("layer", EARLY_LAYERS)
def test_an_early_launch_waits_for_its_input(card, layer):
    operands = EARLY_LAYERS[layer]()
    for config, plain in ((EARLY_DEFAULT, None), (tiled(90)._replace(early=1), tiled(90))):
        for tensor in (operands.x, *([operands.routing.expert_ids] if operands.routing else [])):
            with card.unfinished(tensor):
                early = multiply(card, operands, config)
            assert card.device != "cpu" or card.library.emulator_last_was_early()
            assert torch.equal(early, multiply(card, operands, plain))


def with_part(operands, **changes):
    return operands._replace(parts=(operands.parts[0]._replace(**changes),))


def with_weight(operands, **changes):
    return with_part(operands, weight=replace(operands.parts[0].weight, **changes))


REFUSED = {
    "only for fp8_e4m3 weights": lambda good: with_part(good, input=FP8_STATIC),
    "do not fit in 8": lambda good: with_part(good, first_row=1),
    "the expert indices must be": lambda good: with_part(good, expert_indices=torch.zeros(7)),
    "the codes must be": lambda good: with_part(good, expert_indices=None),
    "the zero points must be": lambda good: with_weight(good, zeros=None),
    "has no global scales": lambda good: with_weight(good, global_scales=torch.ones(2, 1)),
    r"in blocks of \[1, 16\]": lambda good: with_weight(good, block=(1, 16)),
    "the bias must be": lambda good: good._replace(bias=good.bias[0]),
    "the output must be": lambda good: good._replace(out=good.out[:1].expand(4, 8)),
    "the pair scales must be": lambda good: good._replace(pair_scales=good.pair_scales.half()),
    "cannot share 3 rows": lambda good: good._replace(x=good.x[:3]),
    "the expert ids must be": lambda good: good._replace(routing=Routing(good.routing.expert_ids.long(), 7)),
    "1 to 8192 experts": lambda good: good._replace(routing=Routing(good.routing.expert_ids, 9000)),
    r"no config \(8, 4, 2\)": lambda good: good._replace(config=(8, 4, 2)),
    r"no config \(128, 2\)": lambda good: good._replace(config=(128, 2)),
    r"no config \(0, 0, 1, 0, 1, 0, 8\)": lambda good: good._replace(config=LaunchConfig(0, 0, slab_mib=8)[:]),
    r"no config \(0, 0, 1, 0, 1, 1, 0\)": lambda good: good._replace(config=EARLY_DEFAULT[:]),
}


@emulated(89)
@pytest.mark.parametrize("message", REFUSED)
def test_bad_operands_raise_before_any_launch(card, message):
    operands = REFUSED[message](prepared(card, experts_layer(routes(4, 7), 8, 128, EXPERTS)))

    def refused():
        with pytest.raises(ValueError, match=message):
            card.kernel.multiply_mixed(operands)

    assert not launches_of(card, refused)
