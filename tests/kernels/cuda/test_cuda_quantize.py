"""The input quantization against numerics/inputs.py, value for value."""

import pytest
import torch

from tests.kernels.cuda.emulation import cards
from tests.kernels.cuda.problems import FP8_INPUTS, random_input
from vllm_mixedq.numerics.inputs import quantize_input
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import FP8_G128, FP8_STATIC, FP8_TOKEN

pytestmark = [cards(89), pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)]


def check(card, x, scheme, stored=0.013):
    stored = torch.tensor([stored])
    codes, scales = card.kernel.quantize_input(x.to(card.device), scheme, stored.to(card.device))
    values = codes.cpu().view(torch.float8_e4m3fn).float()
    expected_values, expected_scales = quantize_input(x, scheme, stored)
    assert torch.equal(values, expected_values.flatten(1)[:, : x.shape[1]])
    assert torch.equal(scales.cpu(), stored if scheme.static else expected_scales[..., 0])
    return values


def every_finite_value(dtype):
    values = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)
    return values.where(values.isfinite(), 0)


@pytest.mark.parametrize("scheme", FP8_INPUTS, ids=name_of)
@pytest.mark.parametrize(("m", "k"), [(1, 16), (37, 400), (2, 4112), (2, 12560)])
def test_ragged_shapes(card, dtype, scheme, m, k):
    x = random_input(m, k, dtype, torch.Generator().manual_seed(0))
    x[-1, -1] = 30
    check(card, x, scheme)


@pytest.mark.parametrize("scale", [1.0, 0.013, 3 / 448, 7e-6, 1e-30, 1e30, 0.0])
def test_every_value_under_a_static_scale(card, dtype, scale):
    check(card, every_finite_value(dtype).view(4, -1), FP8_STATIC, scale)


@pytest.mark.parametrize("scheme", [FP8_G128, FP8_TOKEN], ids=name_of)
def test_every_value_under_a_dynamic_scale(card, dtype, scheme):
    values = every_finite_value(dtype)
    check(card, values.view(-1, 1024), scheme)
    check(card, values[torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0))].view(-1, 1024), scheme)


def test_ties_round_as_a_true_division_does(card, dtype):
    """Every mantissa meets every largest value of eight bits."""
    mantissas = torch.arange(128, 256.0)
    x = (mantissas / 2).repeat(128, 1)
    x[:, 0] = mantissas
    check(card, x.to(dtype), FP8_G128)


@pytest.mark.parametrize("scheme", FP8_INPUTS, ids=name_of)
def test_zeros_stay_zeros(card, dtype, scheme):
    assert not check(card, torch.zeros(2, 256, dtype=dtype), scheme).any()


def test_values_beyond_a_static_scale_are_clamped(card, dtype):
    x = torch.tensor([[1e4, -1e4, torch.inf, -torch.inf] * 4], dtype=dtype)
    assert check(card, x, FP8_STATIC, 1.0).tolist() == [[448, -448] * 8]
