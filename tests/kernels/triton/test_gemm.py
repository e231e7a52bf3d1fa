"""The GEMM against the reference: in the interpreter, or on the card if there is one."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.triton.cases import DEVICE, check, gaussian, operands_of, problem, quantized
from tests.kernels.triton.schemes import HALVES, MAIN_PAIRS, ODD_WIDTHS, SMS, WEIGHTS, native_pairs
from vllm_mixedq.kernels.triton.launch.kernel import TritonKernel, plan_launches
from vllm_mixedq.numerics import codes, packing, sharding
from vllm_mixedq.numerics.weights import lay_out_input

RAGGED = (5, 70, 296)


@pytest.mark.parametrize(("sm", "dtype"), [(80, torch.bfloat16), (90, torch.float16)], ids=str)
@pytest.mark.parametrize("weight", WEIGHTS)
def test_every_weight_with_16_bit_input(weight, sm, dtype):
    check(problem(weight, "none", sm, RAGGED, dtype, bias=True))


@pytest.mark.parametrize(("weight", "input", "sm"), list(native_pairs()))
def test_every_native_pair(weight, input, sm):
    check(problem(weight, input, sm, (3, 20, 160), HALVES[len(weight) % 2]))


@pytest.mark.parametrize("sm", SMS)
@pytest.mark.parametrize("weight", ["fp8_block", "int4_g128"])
def test_every_sm(weight, sm):
    check(problem(weight, "none", sm, (3, 40, 256), torch.float16))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1, 1), (17, 130, 255), (40, 72, 256), (150, 144, 256)], ids=str)
@pytest.mark.parametrize(("weight", "input", "sm"), MAIN_PAIRS)
def test_shapes(weight, input, sm, shape):
    check(problem(weight, input, sm, shape, bias=True))


@pytest.mark.parametrize(("weight", "input", "sm"), MAIN_PAIRS)
def test_float32_input(weight, input, sm):
    check(problem(weight, input, sm, (3, 40, 160), torch.float32, bias=True))


@pytest.mark.parametrize("first_column", [0, 3])
@pytest.mark.parametrize("tokens", [4, 70])
@pytest.mark.parametrize(("weight", "input", "sm"), MAIN_PAIRS[:4])
def test_a_slice_of_a_wider_input_equals_its_copy(weight, input, sm, tokens, first_column):
    operands = problem(weight, input, sm, (tokens, 32, 128))
    wider = torch.full((tokens, 192), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    view = wider[:, first_column : first_column + 128].copy_(operands.x)
    assert torch.equal(check(operands._replace(x=view)), check(operands))


@pytest.mark.parametrize(
    ("weight", "input", "sm"), [*MAIN_PAIRS, ("fp8_tensor", "fp8_static", 90), ("int3_32x32_zp", "none", 80)]
)
def test_joined_shards_keep_their_own_scales(weight, input, sm):
    shards = [quantized(gaussian(rows, 256, seed=rows) * rows / 50, weight) for rows in (144, 24, 48)]
    check(operands_of(gaussian(3, 256).bfloat16(), sharding.join_rows(shards), input, sm))


@pytest.mark.parametrize(("weight", "input", "sm"), MAIN_PAIRS)
def test_a_shard_cut_inside_its_blocks(weight, input, sm):
    shard = sharding.take_columns(sharding.take_rows(quantized(gaussian(192, 400), weight), 96, 192), 200, 400)
    x = lay_out_input(gaussian(3, 200).bfloat16(), shard.left_pad, None)
    check(operands_of(x, shard, input, sm))


@pytest.mark.parametrize("stop", [256, 128])
def test_act_order(stop):
    groups = torch.randperm(256, generator=torch.Generator().manual_seed(0)).to(DEVICE) // 64
    shard = sharding.take_columns(sharding.group_columns(quantized(gaussian(40, 256), "int4_g64_zp"), groups), 0, stop)
    x = lay_out_input(gaussian(3, stop).bfloat16(), 0, shard.column_order)
    check(operands_of(x, shard, "none", 80))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("sm", [80, 89])
@pytest.mark.parametrize(
    ("name", "count"),
    [("fp8", 254), ("fp8_e5m2", 248), ("fp6_e2m3", 64), ("fp6_e3m2", 64), ("fp4", 16), ("int4", 16), ("int8", 256)],
)
def test_every_finite_code_decodes_exactly(name, count, sm, dtype):
    weight = quantized(gaussian(16, 16), f"{name}_channel")
    element = weight.scheme.element
    every = torch.arange(1 << element.bits, device=DEVICE).to(torch.uint8)
    finite = every[[not codes.has_non_finite(element, code) for code in every]]
    assert len(finite) == count
    table = finite[torch.arange(256) % count].view(16, 16)
    weight = replace(weight, codes=packing.pack(table, element.bits), scales=torch.ones_like(weight.scales))
    out = check(operands_of(torch.eye(16, dtype=dtype, device=DEVICE), weight, "none", sm))
    assert torch.equal(out.T.float(), codes.decode(element, table))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize(("weight", "input", "sm"), MAIN_PAIRS)
def test_zero_rows_groups_and_blocks_give_exact_zeros(weight, input, sm, tokens):
    x, values = gaussian(tokens, 256).bfloat16(), gaussian(144, 256)
    x[0], x[1, :128], values[:128, 128:], values[130] = 0, 0, 0, 0
    out = check(operands_of(x, quantized(values, weight), input, sm))
    assert not out[0].any()
    assert not out[1, :128].any()
    assert not out[:, 130].any()


@pytest.mark.parametrize("tokens", [1, 70])
def test_a_static_scale_saturates(tokens):
    x = torch.tensor([1e4, -1e4], device=DEVICE).repeat(tokens, 16).bfloat16()
    operands = operands_of(x, quantized(torch.eye(32, device=DEVICE), "fp8_tensor"), "fp8_static", 90)
    out = check(operands._replace(input_scale=torch.ones(1, device=DEVICE)))
    assert torch.equal(out, x.sign() * 448)


@pytest.mark.parametrize(("input", "sm"), [("none", 80), ("none", 120), ("nvfp4", 100)])
def test_nvfp4_does_not_overflow_float16(input, sm):
    weight = quantized(torch.full((8, 4096), 6e-3, device=DEVICE), "nvfp4")
    out = check(operands_of(torch.full((1, 4096), 100.0, device=DEVICE).half(), weight, input, sm))
    assert torch.allclose(out.float(), torch.tensor(2457.6), rtol=1e-3)


@pytest.mark.parametrize("tokens", [3, 40], ids=["short tile", "tall tile"])
@pytest.mark.parametrize(
    ("weight", "input", "sm"),
    [
        ("fp8_tensor", "fp8_static", 90),
        ("fp8_channel", "fp8_token", 89),
        ("fp8_block", "fp8_g128", 90),
        ("int4_g32", "fp8_g64_ue8m0", 90),
        ("int8_channel", "int8_token", 80),
        ("int8_g128", "int8_g128", 80),
        ("mxfp4", "mxfp4", 100),
        ("nvfp4", "nvfp4", 120),
    ],
)
def test_a_nan_reaches_its_own_token_and_no_other(weight, input, sm, tokens):
    operands = problem(weight, input, sm, (tokens, 16, 256), torch.float16)
    operands.x[1, 130] = torch.nan
    is_finite = TritonKernel().multiply(operands).isfinite()
    assert not is_finite[1].any()
    assert is_finite[0].all() and is_finite[2:].all()


@pytest.mark.parametrize(("cols", "dtype"), [(256, torch.bfloat16), (200, torch.float16)], ids=str)
@pytest.mark.parametrize("weight", ODD_WIDTHS)
def test_odd_widths_in_a_64_token_tile(weight, cols, dtype):
    operands = problem(weight, "none", 90, (70, 72, cols), dtype)
    assert plan_launches(operands)[1][0].arguments["TILES"].block_m == 64
    check(operands)


@pytest.mark.parametrize(
    "weight",
    ["int3_g32_zp", "int4_g64_zp", "int5_g128_zp", "int6_g256_zp", "int8_g64_zp", "mxfp4", "nvfp4", "fp8_g128"],
)
def test_scales_and_zero_points_read_in_words_equal_those_read_singly(weight):
    def misaligned(tensor):
        return None if tensor is None else tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)

    def reads_words(operands):
        variant = plan_launches(operands)[1][0].arguments["VARIANT"]
        return bool(variant.scales_per_word), variant.zeros_in_words

    operands = problem(weight, "none", 90, (3, 96, 512))
    stored = operands.weight
    moved = operands._replace(weight=replace(stored, scales=misaligned(stored.scales), zeros=misaligned(stored.zeros)))
    assert reads_words(operands) == (True, stored.scheme.zero_point)
    assert reads_words(moved) == (stored.scales.itemsize == 4, False)
    assert torch.equal(check(operands), check(moved))
