"""What the CPU kernels' tests share, in any build of the library."""

import itertools

import torch

from tests.support.closeness import assert_within_rounding
from vllm_mixedq.kernels.base import GroupedOperands, Operands, Routing
from vllm_mixedq.kernels.cpu.quantizer import quantize_natively
from vllm_mixedq.kernels.reference import ReferenceKernel
from vllm_mixedq.numerics import codes, packing
from vllm_mixedq.numerics.inputs import rounded_input
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.stacks import stack, tensors_of
from vllm_mixedq.numerics.weights import QuantizedWeight, dequantize
from vllm_mixedq.schemes.elements import Scale
from vllm_mixedq.schemes.names import parse_weight
from vllm_mixedq.schemes.schema import INT8_TOKEN, WHOLE, WeightScheme
from vllm_mixedq.schemes.targets import CPU

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# Every element type and scale type, and blocks that fit no unit, segment or panel.
SCHEMES = [
    *("fp8_block", "fp8_channel", "fp8_tensor", "mxfp8", "fp8_24x48", "fp8_e5m2_64x256_ue8m0"),
    *("fp6_e2m3_g32_ue8m0", "fp6_e3m2_g7", "mxfp4", "nvfp4", "int8_channel", "int8_g32_zp", "int7_g64_zp"),
    *("int6_g48_zp_fp32", "int5_g16_zp", "int4_g128", "int4_g32_zp", "int4_24x40_zp", "int3_g32_zp", "int3_64x200_zp"),
    *("int2_g64_zp", "int2_3x5_e4m3"),
]
# Tokens, rows and columns. The tokens reach each path: fused, short tiles, and more than one batch.
SHAPES = [(1, 1, 1), (1, 100, 391), (2, 33, 130), (3, 32, 64), (4, 5, 47), (7, 33, 130), (21, 70, 257), (101, 40, 150)]


def uneven_values(rows, cols):
    return torch.randn(rows, cols) * torch.rand(rows, 1) * torch.linspace(0.1, 2, cols)


def uneven_weight(name, rows, cols):
    return quantize(uneven_values(rows, cols), parse_weight(name))


def multiply(kernel, x, weight, bias=None, input=None):
    return kernel.multiply(Operands(x, kernel.prepare(weight), bias, input, None, CPU))


def assert_same_weight(actual, expected):
    assert (actual.rows, actual.cols, actual.block) == (expected.rows, expected.cols, expected.block)
    torch.testing.assert_close(tensors_of(actual), tensors_of(expected), rtol=0, atol=0)


def check_product(kernel, weight, tokens, dtype, input=None):
    x, bias = torch.randn(tokens, weight.cols + 5).to(dtype)[:, : weight.cols], torch.randn(weight.rows).to(dtype)
    expected = rounded_input(x, input).double() @ dequantize(weight).double().T + bias.double()
    actual = multiply(kernel, x, weight, bias, input)
    if actual.numel() < 16:
        # So few outputs can all be far smaller than the terms that they sum.
        torch.testing.assert_close(actual, expected.to(dtype))
    else:
        assert_within_rounding(actual, expected)


def check_ragged_shapes(kernel, name):
    for tokens, rows, cols in SHAPES:
        weight = uneven_weight(name, rows, cols)
        for dtype in DTYPES:
            check_product(kernel, weight, tokens, dtype)
        check_product(kernel, weight, tokens, torch.float32, INT8_TOKEN)


def check_experts(kernel, name, input=None):
    experts = [uneven_weight(name, 70, 130) for _ in range(4)]
    # Expert 3 has no pair, and expert 0 more than one batch of them.
    ids = torch.tensor([2, 0, -1, 2, 1, 0] + [0] * 60, dtype=torch.int32)
    rest = torch.randn(4, 70), Routing(ids, 4), torch.rand(66)
    for x in (torch.randn(33, 130), torch.randn(66, 140)[:, :130]):
        outs = torch.ones(2, 66, 75)
        for runner, out in zip((kernel, ReferenceKernel()), outs, strict=True):
            weight = stack([runner.prepare(expert) for expert in experts])
            runner.multiply_grouped(GroupedOperands(x, weight, *rest, out[:, :70], input, None, CPU))
        assert_within_rounding(*outs)
        assert (outs[0, 2] == 1).all() and (outs[0, :, 70:] == 1).all()


def check_layout(kernel, weight):
    prepared, rows = kernel.prepare(weight), torch.tensor([weight.rows - 1, 0, weight.rows // 2, 0])
    assert_same_weight(kernel.restore(prepared), weight)
    assert torch.equal(kernel.look_up(prepared, rows), dequantize(weight)[rows])


def check_layout_in_place(kernel, name):
    """Whole panels of whole units take their rows' place. A ragged edge needs more room."""
    for rows, cols, fits in [(96, 96, True), (33, 96, False), (64, 100, False)]:
        weight = quantize_natively(kernel.library, uneven_values(rows, cols), parse_weight(name), "w")
        expected, actual = kernel.prepare(weight), kernel.prepare_in_place(weight)
        assert_same_weight(actual, expected)
        assert (actual.codes.data_ptr() == weight.codes.data_ptr()) == fits


def check_layout_of_whole_panels(kernel, name):
    """Whole panels are rearranged in vectors, and read back code by code. Their rows span several stretches."""
    check_layout(kernel, uneven_weight(name, 33, 544))


def check_quantizer(kernel, values, scheme):
    assert_same_weight(quantize_natively(kernel.library, values, scheme, "w"), quantize(values, scheme))


def check_quantizer_on_hard_values(kernel, scheme):
    """Ties, zeros of both signs, rows of one sign, and rows so small or large that their scales saturate."""
    values = uneven_values(70, 391)
    values[:8] = torch.randint(-30, 31, (8, 391)) / 4
    values[8], values[9], values[10], values[11] = 0.0, -0.0, values[10].abs(), -values[11].abs()
    values[12:20] *= torch.logspace(-42, -3, 8)[:, None]
    for dtype in DTYPES:
        check_quantizer(kernel, values.to(dtype), scheme)
    for size in (0, 1e-38, 3e38 / 10):
        check_quantizer(kernel, (values * size).T, scheme)


def check_every_code(kernel, element):
    finite = [code for code in range(1 << element.bits) if not codes.has_non_finite(element, torch.tensor([code]))]
    # Each code stands in each of a unit's columns.
    grid = torch.stack([torch.tensor(finite, dtype=torch.uint8).roll(col) for col in range(32)], dim=1)
    scheme = WeightScheme(element, (WHOLE, WHOLE), Scale.FP32)
    weight = QuantizedWeight(scheme, *grid.shape, tuple(grid.shape), packing.pack(grid, element.bits), torch.ones(1, 1))
    for dtype in DTYPES:
        assert torch.equal(multiply(kernel, torch.eye(32, dtype=dtype), weight).float(), codes.decode(element, grid).T)


def check_one_token(kernel, name, input=None):
    """One token gets the bits that it gets in a batch, with enough panels to be paired and an odd one over."""
    weight = kernel.prepare(uneven_weight(name, 17 * 32 - 5, 176))
    for dtype in (torch.bfloat16, torch.float16):
        x = torch.randn(3, 176).to(dtype)
        # The largest mantissas, of both signs.
        x[0, ::50], x[0, 1::50] = 8 - 4 * torch.finfo(dtype).eps, 4 * torch.finfo(dtype).eps - 8
        alone, together = (kernel.multiply(Operands(rows, weight, None, input, None, CPU)) for rows in (x[:1], x))
        assert torch.equal(alone, together[:1])


def check_largest_sums(kernel, name):
    weight = quantize(torch.tensor([[1.0], [-1.0]]).repeat(8, 2048), parse_weight(name))
    for input, sign, tokens in itertools.product([None, INT8_TOKEN], [1, -1], [1, 9]):
        x = torch.full((tokens, 2048), sign * (2 - 2**-23))
        assert_within_rounding(multiply(kernel, x, weight, input=input), x.double() @ dequantize(weight).double().T)
    # One token can be split into bytes. These values make both of them as large as they get.
    for value in (255 / 128, -255 / 128, 2 - 2**-10):
        x = torch.full((1, 2048), value).half()
        assert_within_rounding(multiply(kernel, x, weight), x.double() @ dequantize(weight).double().T)
