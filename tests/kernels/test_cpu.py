"""The native CPU kernel, in each form that this machine can run."""

import pytest
import torch

from tests.support.closeness import assert_within_rounding
from vllm_mixedq.kernels.base import GroupedOperands, Operands, Routing
from vllm_mixedq.kernels.cpu import FORMS, CpuKernel
from vllm_mixedq.kernels.reference import ReferenceKernel
from vllm_mixedq.numerics import sharding
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.stacks import stack
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.schemes.names import parse_weight
from vllm_mixedq.schemes.targets import CPU

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(params=FORMS)
def kernel(request):
    if request.param not in CpuKernel().forms:
        pytest.skip("this CPU lacks the instructions")
    torch.manual_seed(0)
    return CpuKernel(request.param)


def uneven_weight(name, rows, cols):
    return quantize(torch.randn(rows, cols) * torch.rand(rows, 1) * torch.linspace(0.1, 2, cols), parse_weight(name))


def multiply(kernel, x, weight, bias=None):
    return kernel.multiply(Operands(x, kernel.prepare(weight), bias, None, None, CPU))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["fp8_block", "fp8_channel", "fp8_tensor", "mxfp8", "fp8_24x48", "fp8_64x256"])
def test_ragged_shapes(kernel, name, dtype):
    for tokens, rows, cols in [(1, 1, 1), (1, 200, 391), (7, 33, 130), (19, 300, 257), (141, 70, 300)]:
        weight, bias = uneven_weight(name, rows, cols), torch.randn(rows).to(dtype)
        x = torch.randn(tokens, cols + 5).to(dtype)[:, :cols]
        expected = x.double() @ dequantize(weight).double().T + bias.double()
        assert_within_rounding(multiply(kernel, x, weight, bias), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_finite_code_is_decoded_exactly(kernel, dtype):
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8).view(127, 2)
    values = codes.view(torch.float8_e4m3fn).float()
    weight = quantize(values, parse_weight("fp8_tensor"))
    assert torch.equal(multiply(kernel, torch.eye(2, dtype=dtype), weight).float(), values.T)


def test_every_float16_value_passes_through(kernel):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)[:, None]
    weight = quantize(torch.tensor([[448.0], [1.0], [0.75]]), parse_weight("fp8_tensor"))
    expected = (x.float() * torch.tensor([448, 1, 0.75])).half()
    torch.testing.assert_close(multiply(kernel, x, weight), expected, rtol=0, atol=0, equal_nan=True)


def test_results_depend_on_neither_batch_nor_threads(kernel):
    weight = sharding.join_rows([uneven_weight("fp8_block", rows, 640) for rows in (576, 200)])
    x, threads = torch.randn(150, 640).bfloat16(), torch.get_num_threads()
    together = multiply(kernel, x, weight)
    assert_within_rounding(together, x.double() @ dequantize(weight).double().T)
    try:
        torch.set_num_threads(3)
        assert torch.equal(torch.cat([multiply(kernel, part, weight) for part in x.split([1, 9, 140])]), together)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("fault", ["one scale", "one code", "the last column"])
def test_the_tolerance_fails_on_a_wrong_kernel(fault):
    torch.manual_seed(0)
    weight, x = uneven_weight("fp8_block", 200, 391), torch.randn(8, 391).bfloat16()
    expected = x.double() @ dequantize(weight).double().T
    if fault == "one scale":
        weight.scales[1, 2] *= 1.03
    elif fault == "one code":
        weight.codes[5, 390] = 0x7E
    else:
        x[:, -1] = 0
    with pytest.raises(AssertionError):
        assert_within_rounding(multiply(CpuKernel(), x, weight), expected)


def test_experts(kernel):
    experts = [uneven_weight("fp8_block", 70, 130) for _ in range(3)]
    x, ids = torch.randn(3, 130), torch.tensor([2, 0, -1, 2, 1, 0], dtype=torch.int32)
    rest = torch.randn(3, 70), Routing(ids, 3), torch.rand(6)
    outs = torch.ones(2, 6, 70)
    for runner, out in zip((kernel, ReferenceKernel()), outs, strict=True):
        weight = stack([runner.prepare(expert) for expert in experts])
        runner.multiply_grouped(GroupedOperands(x, weight, *rest, out, None, None, CPU))
    assert_within_rounding(*outs)


def test_rows_are_looked_up(kernel):
    weight, rows = uneven_weight("fp8_block", 200, 131), torch.tensor([199, 0, 33, 0])
    assert torch.equal(kernel.look_up(kernel.prepare(weight), rows), dequantize(weight)[rows])
