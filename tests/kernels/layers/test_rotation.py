"""A rotated layer stays finite on float16 inputs for which the plain layer is."""

import pytest
import torch
from torch import nn

from vllm_mixedq import quantize_linear
from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.base import Routing
from vllm_mixedq.kernels.layers.packed_weight import PackedWeight
from vllm_mixedq.numerics import hadamard
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.stacks import stack
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.planner.model.modules import InputRounding
from vllm_mixedq.schemes.names import parse_input, parse_weight
from vllm_mixedq.schemes.targets import CPU, gpu

ROTATED = parse_weight("int8_g32_hadamard")
LARGEST = torch.finfo(torch.float16).max


def tokens(cols):
    """Return an ordinary token, one that gathers into a single rotated value, and a tiny one."""
    torch.manual_seed(0)
    x = torch.randn(3, cols)
    x[1], x[2] = LARGEST, x[2] * 1e-3
    return x.half()


def on_the_reference(weight):
    return PackedWeight(weight, ops.OpSpec.for_weight(weight, [ops.KernelRange("reference")], input=None, target=CPU))


def assert_close_by_row(out, expected, tolerance=2e-3):
    assert ((out - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


@pytest.mark.parametrize(("input", "tolerance"), [("none", 2e-3), ("fp8_token", 0.06)])
@pytest.mark.parametrize("kernel", ["cpu", "triton", "reference"])
def test_a_dense_layer(kernel, input, tolerance):
    x, linear = tokens(128), nn.Linear(128, 8, dtype=torch.float16).requires_grad_(False)
    linear.weight /= 8
    # As large as the large token's products, so that a bias which took the gain too would show.
    linear.bias *= 4e4
    layer = quantize_linear(linear, "int8_g32_hadamard", input, kernel)
    assert_close_by_row(layer(x), x.float() @ layer.dequantize().T + linear.bias, tolerance)


@pytest.mark.parametrize("block", [2, 4, 64, 512, 1024])
def test_any_block_that_a_checkpoint_may_store(block):
    x = tokens(1024)
    weight = quantize(torch.randn(8, 1024) / 256, ROTATED, "rtn", block)
    expected = x.float() @ dequantize(weight).T
    assert_close_by_row(on_the_reference(weight).multiply(x, None), expected)


def test_other_tokens_keep_their_bits():
    x = tokens(64)
    rotated, gains = hadamard.rotate_input(x, 32)
    assert gains.flatten().tolist() == [1, 8, 1]
    assert torch.equal(rotated[::2], hadamard.rotate(x[::2], 32).half())
    assert torch.equal(hadamard.restore_output(x, gains, x[0] * 100)[::2], x[::2])


def test_experts():
    x = tokens(64)
    experts = [quantize(torch.randn(8, 64) / 64, ROTATED, "rtn", 32) for _ in range(2)]
    ids = torch.tensor([0, 1, 1, -1, 0, 1], dtype=torch.int32)
    bias, pair_scales, out = (torch.randn(2, 8) * 2e3).half(), torch.rand(6) + 0.5, x.new_full((6, 8), 7)
    packed = on_the_reference(stack(experts))
    packed.multiply_grouped(x, Routing(ids, 2), top_k=2, bias=bias, pair_scales=pair_scales, out=out)
    products = [x[pair // 2].float() @ dequantize(experts[e]).T + bias[e] for pair, e in enumerate(ids.tolist())]
    assert_close_by_row(out[ids >= 0], (torch.stack(products) * pair_scales[:, None])[ids >= 0])
    assert (out[3] == 7).all()


@pytest.mark.parametrize("block", [1, 32])
def test_the_planners_rounding_of_an_input(block):
    x = tokens(64)
    assert_close_by_row(InputRounding(0, parse_input("mxfp8"), None, block).apply(x).float(), x.float(), 0.06)


def test_a_layer_on_one_of_vllms_kernels():
    from tests.engine.kernels.test_selector import torch_kernel
    from vllm_mixedq.engine.kernels.stock import linear as adapter

    x, scheme = tokens(128), parse_weight("fp8_channel_hadamard")
    weight, bias = quantize(torch.randn(16, 128) / 128, scheme, "rtn", 32), (torch.randn(16) * 2e3).half()
    expected = x.float() @ dequantize(weight).T + bias
    case = GemmCase(
        weight=scheme,
        input=parse_input("fp8_token"),
        target=gpu(90),
        dtype=torch.float16,
        rows=16,
        cols=128,
        block=weight.block,
    )
    with adapter.outside_a_graph(case):
        stock = adapter.StockLinearWeight(torch_kernel(), case, weight, None)
        assert_close_by_row(stock.multiply(x, bias), expected, 0.06)
