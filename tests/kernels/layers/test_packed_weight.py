"""One module serves linear layers, embeddings and experts, quantized or in 16 bits."""

import pytest
import torch

from vllm_mixedq.kernels.base import Routing
from vllm_mixedq.kernels.layers.packed_weight import PackedWeight
from vllm_mixedq.kernels.ops import KernelRange, OpSpec
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.stacks import stack
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.schemes.names import parse_input, parse_weight
from vllm_mixedq.schemes.targets import CPU, gpu

ROWS, COLS = 40, 64
WEIGHTS = pytest.mark.parametrize("name", ["none", "int4_g32_zp", "nvfp4", "int8_g32_hadamard"])


def pack(name, num_experts=None):
    """Return a packed weight on the CPU kernel, and the values that it was given."""
    torch.manual_seed(0)
    values = torch.randn(num_experts or 1, ROWS, COLS)
    if name == "none":
        values = values if num_experts else values[0]
        return PackedWeight(values.clone()), values
    matrices = [quantize(one, parse_weight(name), "rtn", 32 if "hadamard" in name else 1) for one in values]
    values = torch.stack([dequantize(one) for one in matrices])
    weight = stack(matrices) if num_experts else matrices[0]
    spec = OpSpec.for_weight(weight, [KernelRange("cpu")], input=None, target=CPU)
    return PackedWeight(weight, spec), values if num_experts else values[0]


def one_graph(function):
    return torch.compile(function, backend="eager", fullgraph=True)


@WEIGHTS
def test_a_matrix_is_both_a_linear_layer_and_an_embedding(name):
    packed, values = pack(name)
    x, bias, ids = torch.randn(2, 3, COLS), torch.randn(ROWS), torch.tensor([[39, 0], [7, 7]])
    assert torch.equal(packed.dequantize(), values)

    def both():
        return packed.multiply(x, bias), packed.look_up(ids)

    for run in (both, one_graph(both)):
        torch.testing.assert_close(run(), (x @ values.T + bias, values[ids]), atol=1e-4, rtol=1e-4)


@WEIGHTS
def test_a_stack_multiplies_each_pair_by_its_expert(name):
    packed, values = pack(name, num_experts=3)
    x, ids = torch.randn(2, COLS), torch.tensor([2, 0, 1, 2], dtype=torch.int32)
    assert all(torch.equal(packed.dequantize(expert), values[expert]) for expert in range(3))

    def grouped():
        out = torch.zeros(4, ROWS)
        packed.multiply_grouped(x, Routing(ids, 3), top_k=2, bias=None, pair_scales=None, out=out)
        return out

    expected = torch.stack([values[expert] @ x[pair // 2] for pair, expert in enumerate(ids)])
    for run in (grouped, one_graph(grouped)):
        torch.testing.assert_close(run(), expected, atol=1e-4, rtol=1e-4)


def test_every_parameter_of_a_stack_has_a_row_for_each_expert():
    weight = stack([quantize(torch.randn(ROWS, COLS), parse_weight("fp8_channel")) for _ in range(3)])
    spec = OpSpec.for_weight(weight, [KernelRange("reference")], input=parse_input("fp8_static"), target=gpu(90))
    packed = PackedWeight(weight, spec, input_scale=torch.ones(1))
    assert {len(parameter) for parameter in packed.parameters()} == {3}
    assert list(dict(packed.named_buffers())) == ["input_scale"]


def test_a_quantized_weight_needs_a_spec():
    with pytest.raises(ValueError, match="needs a spec"):
        PackedWeight(quantize(torch.randn(ROWS, COLS), parse_weight("fp8_channel")))
