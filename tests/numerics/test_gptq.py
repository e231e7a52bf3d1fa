import pytest
import torch

from vllm_mixedq.numerics import gptq
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.schemes.names import parse_weight

SCHEMES = ["int2_g32", "int4_g64", "int3_g32_zp", "int4_channel", "int8_channel", "fp8_block", "mxfp4", "nvfp4"]


def problem(tokens=4096, rows=40, cols=144):
    """Inputs that are correlated and of uneven power. No group size above 16 divides the columns."""
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(cols, cols, generator=generator) * torch.logspace(0, -2, cols)[:, None]
    mixing *= torch.randn(cols, generator=generator).mul(0.5).exp()
    x, held_out = (torch.randn(2, tokens, cols, generator=generator) @ mixing).unbind()
    return torch.randn(rows, cols, generator=generator), x, held_out


def factored_hessian_of(x):
    return gptq.FactoredHessian(gptq.damped(gptq.hessian_of(x * gptq.token_weights(x)), len(x)))


def error(x, weight, other):
    return (x @ (weight - other).T).square().mean()


def test_hessian():
    x = problem(100, cols=300)[1]
    torch.testing.assert_close(gptq.hessian_of(x), x.T @ x, atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize("name", SCHEMES)
def test_it_beats_clipping_on_held_out_inputs_in_the_same_layout(name):
    weight, x, held_out = problem()
    scheme = parse_weight(name)
    ours, plain = (
        gptq.gptq(weight, scheme, factored_hessian_of(x), signed_scales=True),
        quantize(weight, scheme, "clip"),
    )
    assert error(held_out, weight, dequantize(ours)) < 0.7 * error(held_out, weight, dequantize(plain))
    assert (ours.codes.shape, ours.scales.shape, ours.scales.dtype, ours.column_order) == (
        plain.codes.shape,
        plain.scales.shape,
        plain.scales.dtype,
        None,
    )


def test_it_matches_the_textbook_update_by_the_inverse():
    weight, x, _ = problem(rows=8)
    hessian = gptq.damped(x.T @ x, len(x))
    ours = gptq.gptq(weight, parse_weight("int4_g16"), gptq.FactoredHessian(hessian))
    steps, inverse, left = ours.scales.double().repeat_interleave(16, 1), hessian.double().inverse(), weight.double()
    for column in hessian.diagonal().argsort(descending=True):
        rounded = (left[:, column] / steps[:, column]).round().clamp(-8, 7) * steps[:, column]
        left = left - torch.outer(left[:, column] - rounded, inverse[column] / inverse[column, column])
        inverse = inverse - torch.outer(inverse[column], inverse[column]) / inverse[column, column]
    torch.testing.assert_close(dequantize(ours), left.float(), atol=1e-5, rtol=0)


def test_scales_are_signed_only_on_request_and_that_pays():
    weight, x, held_out = problem()
    signed, plain = (
        gptq.gptq(weight, parse_weight("int3_g16"), factored_hessian_of(x), signed_scales=s) for s in (1, 0)
    )
    assert (plain.scales > 0).all() and (signed.scales < 0).any()
    assert error(held_out, weight, dequantize(signed)) < 0.9 * error(held_out, weight, dequantize(plain))


@pytest.mark.parametrize("name", ["int4_g32", "int4_g32_zp", "nvfp4"])
@pytest.mark.parametrize("inputs", ["zero", "one token", "huge twins"])
def test_degenerate_inputs_and_zero_groups_do_no_harm(name, inputs):
    weight, x, _ = problem(64)
    weight[0], weight[:, :32] = 0, 0
    x[0, 40:44] = 1e6
    x = {"zero": x * 0, "one token": x[1:2], "huge twins": x}[inputs]
    result = dequantize(gptq.gptq(weight, parse_weight(name), factored_hessian_of(x), signed_scales=True))
    assert result[0].abs().max() < 1e-30 and (result - weight).norm() < 0.3 * weight.norm()


def test_the_refit_finds_a_real_change_and_ignores_noise():
    change, x, held_out = problem(1024)
    noise = torch.randn(len(x), len(change), generator=torch.Generator().manual_seed(1))

    def refit(errors):
        return factored_hessian_of(x).least_squares(
            *(e.T @ h for e, h in zip(errors.chunk(2), x.chunk(2), strict=True))
        )

    assert error(held_out, change, refit(x @ change.T)) < 0.05 * error(held_out, change, 0)
    assert error(held_out, refit(noise), 0) < 0.05 * error(held_out, torch.linalg.lstsq(x, noise).solution.T, 0)


def test_balancing_columns_pays_where_a_few_are_large():
    weight, x, held_out = problem()
    weight[:, ::16] *= 8
    scheme, factors = parse_weight("int4_g16"), gptq.smoothing_factors(weight, factored_hessian_of(x))
    balanced = dequantize(gptq.gptq(weight * factors, scheme, factored_hessian_of(x / factors))) / factors
    plain = dequantize(gptq.gptq(weight, scheme, factored_hessian_of(x)))
    assert error(held_out, weight, balanced) < 0.6 * error(held_out, weight, plain)
