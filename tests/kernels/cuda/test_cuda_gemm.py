"""The GEMMs against the reference kernel: in the emulator, and on a GPU where there is one."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.cuda.emulation import cards
from tests.kernels.cuda.problems import (
    FINITE_CODES,
    FP8_INPUTS,
    check,
    check_every_launch,
    dtypes_of,
    inputs_of,
    moved,
    multiply,
    problem,
    reference,
)
from tests.support.closeness import assert_within_rounding
from vllm_mixedq.kernels.cuda.launches import Weights, unsplit_launches
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import FP8_G128, FP8_STATIC


def one_of_each_kernel(card, input):
    """Return a launch of the streaming kernel, the same with fusing if that applies, and one of the tiled kernel."""
    launches = unsplit_launches(card.sm, Weights(input=input))
    return [launch[:4] for launch in launches if launch[:2] in ((8, 4), (32, 1), (32, 2)) and launch.row_warps == 1]


@cards(75, 80)
def test_every_launch_with_16_bit_inputs(card):
    for dtype in dtypes_of(card.sm):
        check_every_launch(card, dtype, None)


@cards(89, pytest.param(90, marks=pytest.mark.slow))
@pytest.mark.parametrize("input", FP8_INPUTS, ids=name_of)
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str)
def test_every_launch_with_fp8_inputs(card, dtype, input):
    check_every_launch(card, dtype, input)


@cards(75, 80, 86, 89, 90, 100, 120, 121)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 16), (1, 50, 1040), (13, 7, 2064), (20, 130, 1168), (70, 33, 48)])
def test_the_default_launch(card, m, n, k):
    for input in inputs_of(card.sm)[:2]:
        check(card, problem(m, n, k, dtypes_of(card.sm)[0], input, bias=bool(m % 2)))


@cards(89)
@pytest.mark.parametrize("block", [(1, 128), (3, 128), (64, 128), (1000, 128), (1, 272), (7, 300), (70, 272)], ids=str)
def test_any_height_of_block(card, block):
    for input in (None, FP8_G128):
        for config in one_of_each_kernel(card, input):
            check(card, problem(3, 70, 272, input=input, block=block), config)


@cards(75, 89)
def test_every_offered_config_is_right_at_another_batch_size(card):
    input = inputs_of(card.sm)[-1]
    offered = {
        each for m in (1, 40) for each in card.kernel.configs(moved(problem(m, 20, 1040, input=input), card.device))
    }
    assert len(offered) > 4
    for config in offered:
        check(card, problem(19, 20, 1040, input=input), config)


@cards(75, 89)
def test_tiles_are_visited_once_across_bands(card):
    check(card, problem(32 * 11 - 5, 300, 16), one_of_each_kernel(card, None)[-1])


@cards(75, 89)
def test_a_split_with_no_steps_adds_nothing(card):
    for tokens, depth, _, fused in one_of_each_kernel(card, None):
        check(card, problem(2, 9, 144), (tokens, depth, 5, fused))


@cards(75, 89)
def test_every_code_is_decoded_exactly(card):
    codes = FINITE_CODES[:, None].repeat(1, 16)
    for dtype in dtypes_of(card.sm):
        operands = problem(16, len(codes), 16, dtype, bias=False)
        weight = replace(operands.weight, codes=codes, scales=torch.ones(2, 1))
        operands = operands._replace(x=torch.eye(16, dtype=dtype), weight=weight)
        for config in one_of_each_kernel(card, None):
            assert torch.equal(multiply(card, operands, config), codes.view(torch.float8_e4m3fn).to(dtype).T)


@cards(89)
def test_a_long_sum_of_one_sign_keeps_its_precision(card):
    for input in (None, FP8_G128):
        operands = problem(1, 4, 32768, input=input)
        operands = operands._replace(
            x=operands.x.abs(), weight=replace(operands.weight, codes=operands.weight.codes & 0x7F)
        )
        for config in one_of_each_kernel(card, input):
            check(card, operands, config)


@cards(75, 89)
def test_fp16_does_not_overflow_before_the_scale(card):
    operands = problem(1, 4, 1024, bias=False)
    weight = replace(
        operands.weight, codes=torch.full_like(operands.weight.codes, 0x7E), scales=torch.full((1, 8), 1e-6)
    )
    for config in one_of_each_kernel(card, None):
        check(card, operands._replace(x=torch.full_like(operands.x, 6e4), weight=weight), config)


@cards(89)
@pytest.mark.parametrize("input", [None, *FP8_INPUTS], ids=name_of)
def test_zeros_stay_exact_and_a_nan_stays_in_its_token(card, input):
    operands = problem(4, 16, 256, torch.bfloat16, input, block=(8, 128), bias=False)
    operands.x[0], operands.x[1, :128], operands.x[3, 200] = 0, 0, torch.nan
    operands.weight.codes[:8] = 0
    for config in one_of_each_kernel(card, input):
        out = multiply(card, operands, config)
        assert not out[0].any() and not out[:3, :8].any() and out[3].isnan().all()
        assert_within_rounding(out[:3], reference(operands)[:3])


@cards(89)
@pytest.mark.parametrize("input", FP8_INPUTS, ids=name_of)
def test_fusing_changes_no_bit(card, input):
    operands = problem(11, 20, 1424, input=input)
    for tokens in (8, 16):
        assert torch.equal(multiply(card, operands, (tokens, 4, 2, 1)), multiply(card, operands, (tokens, 4, 2, 0)))


@cards(75, 89)
def test_a_batch_invariant_token_ignores_its_batch_and_the_config(card):
    for input in inputs_of(card.sm)[:2]:
        operands = problem(140, 64, 1040, input=input, bias=False)._replace(batch_invariant=True)
        whole = multiply(card, operands)
        for m in (1, 17, 40):
            assert torch.equal(multiply(card, operands._replace(x=operands.x[-m:])), whole[-m:])
        some = operands._replace(x=operands.x[:40])
        for config in card.kernel.configs(moved(some, card.device)):
            assert config[0] >= 32 and config[2] == 1
            assert torch.equal(multiply(card, some, config), whole[:40])


VIEWS = {
    "sliced": lambda wide: wide[:, :128],
    "offset": lambda wide: wide[:, 3:131],
    "odd stride": lambda wide: wide.flatten()[: 5 * 131].view(5, 131)[:, :128],
    "transposed": lambda wide: wide[:, :128].T.contiguous().T,
    "repeated": lambda wide: wide[:1, :128].expand(5, 128),
}


@cards(89)
@pytest.mark.parametrize("view", VIEWS)
def test_a_strided_input_equals_its_copy(card, view):
    x = VIEWS[view](problem(5, 1, 192).x.to(card.device))
    for input in (None, FP8_G128):
        operands = problem(5, 12, 128, input=input)
        for config in one_of_each_kernel(card, input):
            strided, copied = (multiply(card, operands._replace(x=each), config) for each in (x, x.contiguous()))
            assert torch.equal(strided, copied)


@cards(89)
@pytest.mark.parametrize("input", [None, FP8_STATIC], ids=name_of)
def test_input_offsets_past_32_bits(card, input):
    operands = problem(3, 8, 32, input=input)
    stride = (1 << 30) + 16
    x = torch.empty(2 * stride + 32, dtype=torch.float16, device=card.device).as_strided((3, 32), (stride, 1))
    for config in one_of_each_kernel(card, input):
        check(card, operands._replace(x=x.copy_(operands.x)), config)


@cards(89)
def test_weight_offsets_past_32_bits(card, last_blocks_only):
    n, k = (1 << 22) + 16, 1024
    last = problem(2, 16, k, block=(n, k), bias=False)
    codes = torch.empty(n, k, dtype=torch.uint8, device=card.device)
    codes[-16:] = last.weight.codes
    operands = last._replace(weight=replace(last.weight, rows=n, codes=codes))
    for config in one_of_each_kernel(card, None):
        assert_within_rounding(multiply(card, operands, config)[:, -16:], reference(last))


@cards(89)
def test_output_offsets_past_32_bits(card, last_blocks_only):
    operands = problem(32769, 65536, 16)
    expected = reference(operands._replace(x=operands.x[-1:]))
    for config in one_of_each_kernel(card, None):
        out = card.kernel.multiply(moved(operands, card.device)._replace(config=config))
        assert_within_rounding(out[-1:, -16:].cpu(), expected[:, -16:])
        del out
