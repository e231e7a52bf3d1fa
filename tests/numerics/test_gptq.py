import pytest
import torch

from vllm_mixedq.numerics.gptq import fisher
from vllm_mixedq.numerics.gptq.columns import group_order
from vllm_mixedq.numerics.gptq.hessian import FactoredHessian, damped, hessian_of, smoothing_factors, token_weights
from vllm_mixedq.numerics.gptq.solver import Search, gptq
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.schemes.names import parse_weight

THOROUGH = Search(num_candidates=12, descent_rounds=2)
SCHEMES = ["int2_g32", "int4_g64", "int3_g32_zp", "int4_channel", "int8_channel", "fp8_block", "mxfp4", "nvfp4"]


def problem(tokens=4096, rows=40, cols=144):
    """Inputs that are correlated and of uneven power. No group size above 16 divides the columns."""
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(cols, cols, generator=generator) * torch.logspace(0, -2, cols)[:, None]
    mixing *= torch.randn(cols, generator=generator).mul(0.5).exp()
    x, held_out = (torch.randn(2, tokens, cols, generator=generator) @ mixing).unbind()
    return torch.randn(rows, cols, generator=generator), x, held_out


def damped_hessian_of(x):
    return damped(hessian_of(x * token_weights(x)), len(x))


def turns_for(gradient, num_blocks):
    return fisher.row_blocks([fisher.FisherBand(g, len(gradient)) for g in fisher.band_grams(gradient)], num_blocks)


def error(x, weight, other):
    return (x @ (weight - other).T).square().mean()


def test_hessian():
    x = problem(100, cols=300)[1]
    torch.testing.assert_close(hessian_of(x), x.T @ x, atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize("search", [Search(), THOROUGH], ids=["plain", "thorough"])
@pytest.mark.parametrize("name", SCHEMES)
def test_it_beats_clipping_on_held_out_inputs_in_the_same_layout(name, search):
    weight, x, held_out = problem()
    scheme = parse_weight(name)
    ours, plain = (
        gptq(
            weight,
            scheme,
            damped_hessian_of(x),
            search=search,
            turns=turns_for(torch.randn(512, 40, generator=torch.Generator().manual_seed(0)), 3),
            signed_scales=True,
        ),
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
    hessian = damped(x.T @ x, len(x))
    ours = gptq(weight, parse_weight("int4_g16"), hessian)
    steps, inverse, left = ours.scales.double().repeat_interleave(16, 1), hessian.double().inverse(), weight.double()
    for column in hessian.diagonal().argsort(descending=True):
        rounded = (left[:, column] / steps[:, column]).round().clamp(-8, 7) * steps[:, column]
        left = left - torch.outer(left[:, column] - rounded, inverse[column] / inverse[column, column])
        inverse = inverse - torch.outer(inverse[column], inverse[column]) / inverse[column, column]
    torch.testing.assert_close(dequantize(ours), left.float(), atol=1e-5, rtol=0)


def test_scales_are_signed_only_on_request_and_that_pays():
    weight, x, held_out = problem()
    signed, plain = (gptq(weight, parse_weight("int3_g16"), damped_hessian_of(x), signed_scales=s) for s in (1, 0))
    assert (plain.scales > 0).all() and (signed.scales < 0).any()
    assert error(held_out, weight, dequantize(signed)) < 0.9 * error(held_out, weight, dequantize(plain))


@pytest.mark.parametrize("name", ["int4_g32", "int4_g32_zp", "nvfp4"])
@pytest.mark.parametrize("inputs", ["zero", "one token", "huge twins"])
def test_degenerate_inputs_and_zero_groups_do_no_harm(name, inputs):
    weight, x, _ = problem(64)
    weight[0], weight[:, :32] = 0, 0
    x[0, 40:44] = 1e6
    x = {"zero": x * 0, "one token": x[1:2], "huge twins": x}[inputs]
    # The row of zeros goes first, so the others take up its error.
    turns = turns_for(torch.randn(512, 40, generator=torch.Generator().manual_seed(0)) * torch.linspace(9, 1, 40), 2)
    options = {"search": THOROUGH, "turns": turns, "signed_scales": True}
    result = dequantize(gptq(weight, parse_weight(name), damped_hessian_of(x) / 100, **options))
    assert result[0].abs().max() < 1e-30 and (result - weight).norm() < 0.3 * weight.norm()


def test_the_refit_finds_a_real_change_and_ignores_noise():
    change, x, held_out = problem(1024)
    noise = torch.randn(len(x), len(change), generator=torch.Generator().manual_seed(1))

    def refit(errors):
        return FactoredHessian(damped_hessian_of(x)).least_squares(
            *(e.T @ h for e, h in zip(errors.chunk(2), x.chunk(2), strict=True))
        )

    assert error(held_out, change, refit(x @ change.T)) < 0.05 * error(held_out, change, 0)
    assert error(held_out, refit(noise), 0) < 0.05 * error(held_out, torch.linalg.lstsq(x, noise).solution.T, 0)


def test_balancing_columns_pays_where_a_few_are_large():
    weight, x, held_out = problem()
    weight[:, ::16] *= 8
    scheme, factors = parse_weight("int4_g16"), smoothing_factors(weight, FactoredHessian(damped_hessian_of(x)))
    balanced = dequantize(gptq(weight * factors, scheme, damped_hessian_of(x / factors))) / factors
    plain = dequantize(gptq(weight, scheme, damped_hessian_of(x)))
    assert error(held_out, weight, balanced) < 0.6 * error(held_out, weight, plain)


def test_a_group_order_keeps_groups_whole():
    diagonal = torch.tensor([1.0, 2, 3, 9, 7, 8, 4])
    assert group_order(diagonal, 3).tolist() == [3, 5, 4, 6, 2, 1, 0]


@pytest.mark.parametrize("name", ["int3_g32", "int4_g32_zp", "nvfp4"])
@pytest.mark.parametrize("search", [Search(num_candidates=16), Search(descent_rounds=3)], ids=["scales", "descent"])
def test_each_search_pays(name, search):
    generator = torch.Generator().manual_seed(0)
    weight, mixing = torch.randn(256, 128, generator=generator), torch.randn(128, 128, generator=generator)
    hessian = mixing @ mixing.T / 128 + 0.05 * torch.eye(128)
    searched, plain = (
        dequantize(gptq(weight, parse_weight(name), hessian, search=one, signed_scales=True)) - weight
        for one in (search, Search())
    )
    assert (searched @ hessian * searched).sum() < 0.97 * (plain @ hessian * plain).sum()


@pytest.mark.parametrize("band_rows", [2048, 48])
def test_rows_cancel_errors_that_the_loss_adds_up(monkeypatch, band_rows):
    monkeypatch.setattr(fisher, "MAX_BAND_ROWS", band_rows)
    weight, x, held_out = problem(rows=96)
    generator = torch.Generator().manual_seed(1)
    directions = torch.randn(4, 96, generator=generator)
    gradient, other = torch.randn(2, 4096, 4, generator=generator) @ directions

    def loss(turns):
        rounded = dequantize(gptq(weight, parse_weight("int4_g16"), damped_hessian_of(x), turns=turns))
        return (held_out @ (rounded - weight).T * other).sum(1).square().mean()

    assert loss(turns_for(gradient, 8)) < 0.5 * loss(()) < 0.6 * loss(turns_for(gradient.flip(1), 8))


def test_a_token_with_a_large_gradient_is_rounded_for():
    weight, x, _ = problem(1024)
    generator = torch.Generator().manual_seed(1)
    x[0], gradient = torch.randn(144, generator=generator), torch.randn(1024, 40, generator=generator)
    gradient[0] *= 100
    weighted, plain = (
        dequantize(gptq(weight, parse_weight("int4_g16"), damped(hessian_of(x * shares), len(x))))
        for shares in (fisher.token_shares(token_weights(x), fisher.token_importance(gradient)), token_weights(x))
    )
    assert error(x[:1], weight, weighted) < 0.2 * error(x[:1], weight, plain)
