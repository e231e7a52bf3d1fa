"""`rounding: mse`: never worse than `rtn` or `clip`, and near the best that any positive scale gives."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import quick, weight_schemes
from vllm_mixedq.numerics import codes
from vllm_mixedq.numerics.checks import Checks
from vllm_mixedq.numerics.quantizer import Blocks, quantize, quantize_blocks
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.schemes.elements import E2M1, E4M3
from vllm_mixedq.schemes.names import parse_weight

SCHEMES = ["nvfp4", "mxfp4", "fp8_block", "int8_channel", "int3_g64", "int4_g32_zp"]


def gaussian(rows, cols, seed=0):
    return torch.randn(rows, cols, generator=torch.Generator().manual_seed(seed))


def awkward(kind):
    values = gaussian(30, 140)
    values[3], values[:, 16:32] = 0, 0
    return {
        "gaussian": values,
        "outliers": values * gaussian(30, 140, seed=1).mul(1.5).exp(),
        "one sign": values.abs(),
        # Under a global scale, these rows reach e4m3's subnormals, and zero.
        "rows of every size": values * torch.logspace(0, -7, 30)[:, None],
        "on a grid": values.round().clamp(-1, 1),
    }[kind]


def block_errors(values, scheme, rounding):
    squares = (dequantize(quantize(values, scheme, rounding)).double() - values).square()
    height, width = scheme.block_shape(*values.shape)
    return torch.nn.functional.avg_pool2d(squares[None], (height, width), ceil_mode=True, divisor_override=1)[0]


@quick
@given(weight_schemes(), st.sampled_from(["gaussian", "outliers", "one sign", "rows of every size", "on a grid"]))
def test_no_block_is_worse_than_with_rtn_or_clip(scheme, kind):
    values = awkward(kind)
    least = torch.minimum(block_errors(values, scheme, "rtn"), block_errors(values, scheme, "clip"))
    # The search compares in float32, which also leaves a little error in a block that fits its grid.
    noise = 1e-11 if kind == "on a grid" else 0
    assert (block_errors(values, scheme, "mse") <= least * (1 + 1e-4) + noise).all()


@pytest.mark.parametrize("name", SCHEMES)
def test_zeros_stay_zeros_and_no_scale_is_negative(name):
    values, scheme = awkward("rows of every size"), parse_weight(name)
    weight = quantize(values, scheme, "mse")
    assert not dequantize(weight)[values == 0].any()
    assert (codes.decode_scales(scheme.scale, weight.scales) >= 0).all()


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("magnitude", [2.0**-100, 2.0**100])
def test_the_size_of_the_weights_changes_no_choice(name, magnitude):
    values, scheme = gaussian(8, 130), parse_weight(name)
    assert torch.equal(quantize(values * magnitude, scheme, "mse").codes, quantize(values, scheme, "mse").codes)


def test_nvfp4_takes_the_best_of_all_e4m3_scales():
    values, scheme = gaussian(32, 256), parse_weight("nvfp4")
    groups = values.view(-1, 1, 16)
    scales = codes.decode(E4M3, torch.arange(1, 127, dtype=torch.uint8))[:, None] * values.abs().max() / (6 * 448)
    best = (codes.round_to(E2M1, groups / scales) * scales - groups).square().sum(2).amin(1).sum()
    assert block_errors(values, scheme, "mse").sum().item() == pytest.approx(best.item(), rel=1e-3)
    assert block_errors(values, scheme, "clip").sum() > 1.1 * best


@pytest.mark.parametrize(
    ("name", "slack"), [("int2_g64_zp", 1.01), ("int4_g32_zp", 1.02), ("int4_g32", 1.02), ("int6_g32", 1.04)]
)
def test_integers_come_near_an_exhaustive_search_and_clip_does_not(name, slack):
    values, scheme = gaussian(16, 256), parse_weight(name)
    groups, top = values.view(-1, 1, scheme.block[1]), 2**scheme.element.bits - 1
    scales = (groups.abs().amax(2, keepdim=True) * 2 / top * torch.linspace(0.3, 1.4, 300)[:, None]).bfloat16().float()
    errors = [
        ((groups / scales).round().clamp(-zero, top - zero) * scales - groups).square().sum(2).amin(1)
        for zero in (range(top + 1) if scheme.zero_point else [scheme.element.midpoint])
    ]
    limit = slack * torch.stack(errors).amin(0).sum()
    assert block_errors(values, scheme, "mse").sum() < limit < block_errors(values, scheme, "clip").sum()


def test_fp8_gains_from_scales_above_the_range():
    values, scheme = gaussian(32, 256), parse_weight("fp8_channel")
    assert block_errors(values, scheme, "mse").sum() < 0.95 * block_errors(values, scheme, "clip").sum()


@pytest.mark.parametrize("name", SCHEMES)
def test_the_host_never_waits_for_a_value(name):
    # A meta tensor has no values, so reading one raises.
    values = torch.empty(8, 130, device="meta")
    blocks = Blocks(values, parse_weight(name), 1, values.device, "w", checks=Checks())
    assert quantize_blocks(blocks, "mse").codes.is_meta
