"""`quantize_linear`, and the op beneath it."""

import copy
import itertools
import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.closeness import assert_within_rounding
from vllm_mixedq import MixedqError, quantize_linear
from vllm_mixedq.kernels import ops
from vllm_mixedq.schemes.names import COMMON_WEIGHTS

KERNELS = ["cpu", "triton", "reference"]


@pytest.fixture
def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(200, 72, dtype=torch.bfloat16).requires_grad_(False)


def op_arguments(layer, x):
    return [x, layer.weight, layer.weight_scale, None, None, None, layer.bias, str(layer.spec)]


@pytest.mark.parametrize("weight", [*COMMON_WEIGHTS[1:], {"dtype": "fp8_e5m2", "block": [64, 128], "scale": "ue8m0"}])
def test_it_multiplies_by_the_weight_that_it_reports(linear, weight):
    layer, x = quantize_linear(linear, weight), torch.randn(5, 200).bfloat16()
    values = layer.dequantize()
    assert values.dtype == torch.float32
    assert 0 < (values - linear.weight).norm() / linear.weight.norm() < 0.15
    assert_within_rounding(layer(x), x.double() @ values.double().T + linear.bias.double())


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_input_is_quantized_as_asked(linear, kernel):
    layer, x = quantize_linear(linear, "fp8_channel", "fp8_token", kernel), torch.randn(5, 200).bfloat16()
    scales = x.float().abs().amax(1, keepdim=True) / 448
    rounded = (x / scales).to(torch.float8_e4m3fn).float() * scales
    assert_within_rounding(layer(x), rounded @ layer.dequantize().T + linear.bias)
    with pytest.raises(AssertionError):
        assert_within_rounding(layer(x), x.float() @ layer.dequantize().T + linear.bias)


@pytest.mark.parametrize("kernel", KERNELS)
def test_strided_3d_and_empty_inputs(linear, kernel):
    layer = quantize_linear(linear, "fp8_block", "auto", kernel)
    wide = torch.randn(200, 6, 256).bfloat16()
    for x in (
        wide[0, :, :200],
        wide[:, :, 0].T,
        wide[:2, ::2, 3:203],
        wide[0, 0, :200],
        wide[0, :1, :200].expand(3, -1),
    ):
        assert torch.equal(layer(x), layer(x.contiguous().clone()))
        assert layer(x).shape == (*x.shape[:-1], 72)
    assert layer(wide[:0, :, :200]).shape == (0, 6, 72)


@pytest.mark.parametrize("kernel", KERNELS)
def test_zero_rows_and_blocks_give_exact_zeros(kernel):
    linear, x = torch.nn.Linear(256, 256, bias=False).requires_grad_(False), torch.randn(3, 256)
    linear.weight[:128], x[0], x[1, :128] = 0, 0, 0
    out = quantize_linear(linear, "fp8_block", "auto", kernel)(x.bfloat16())
    assert not out[0].any() and not out[:, :128].any() and out[1:, 128:].abs().min() > 0


@pytest.mark.parametrize("kernel", KERNELS)
def test_nvfp4_does_not_overflow_in_float16(kernel):
    linear = torch.nn.Linear(4096, 2, bias=False).requires_grad_(False)
    linear.weight.fill_(6e-3)
    out = quantize_linear(linear, "nvfp4", kernel=kernel)(torch.full((1, 4096), 100, dtype=torch.float16))
    assert out.tolist() == [[2458, 2458]]


@pytest.mark.parametrize("kernel", ["cpu", "reference"])
def test_no_path_expands_scales_or_copies_the_weight_in_float(kernel):
    linear = torch.nn.Linear(2048, 2048, bias=False, dtype=torch.bfloat16)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        quantize_linear(linear, kernel=kernel)(torch.ones(1, 2048).bfloat16())
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    assert max(event.nbytes() for event in events) <= linear.weight.numel()
    assert max(itertools.accumulate(event.nbytes() for event in events)) < 2 * linear.weight.numel() + (4 << 20)


@pytest.mark.parametrize("weight", ["fp8_block", "int4_g32_zp_hadamard"])
def test_one_graph_serves_every_batch_size(linear, weight):
    layer, graphs = quantize_linear(linear, weight, "auto"), []

    def count(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(layer, backend=count, fullgraph=True, dynamic=True)
    for tokens in (3, 40):
        x = torch.randn(tokens, 200).bfloat16()
        assert torch.equal(compiled(x), layer(x))
    assert len(graphs) == 1


def test_the_op_passes_torchs_checks(linear):
    results = torch.library.opcheck(ops.linear, op_arguments(quantize_linear(linear), torch.randn(4, 200).bfloat16()))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda x: x[:, 1:], r"\[M, 200\]"),
        (0, torch.Tensor.double, "must be bf16, fp16 or fp32"),
        (1, lambda codes: codes[1:], "the codes must be"),
        (2, torch.Tensor.bfloat16, "the scales must be"),
        (2, torch.t, "the scales must be"),
        (6, torch.Tensor.float, "the bias must be"),
    ],
)
def test_what_does_not_fit_never_reaches_a_kernel(linear, position, change, message):
    arguments = op_arguments(quantize_linear(linear), torch.randn(4, 200).bfloat16())
    arguments[position] = change(arguments[position])
    with pytest.raises(ValueError, match=message):
        ops.linear(*arguments)


@pytest.mark.parametrize("input", ["none", "int8_token"])
def test_later_calls_skip_the_op_until_a_tensor_changes(linear, input):
    layer, x = quantize_linear(linear, "int4_g32_zp", input), torch.randn(3, 200).bfloat16()
    first = layer(x)
    with torch.autograd.profiler.profile() as profile:
        assert torch.equal(layer(x), first) and torch.equal(layer(x[1:]), first[1:])
    assert "mixedq::linear" not in [event.name for event in profile.function_events]
    assert "mixedq.linear" in make_fx(layer)(x).code
    layer.weight_scale.data = layer.weight_scale * 0
    assert torch.equal(layer(x), linear.bias.expand(3, -1))
    layer.weight.data = layer.weight[1:]
    with pytest.raises(ValueError, match="the codes must be"):
        layer(x)


def test_it_behaves_as_a_module(linear):
    layer, x = quantize_linear(linear), torch.randn(2, 200).bfloat16()
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    assert torch.equal(copy.deepcopy(layer).half().dequantize(), layer.dequantize())
    assert "weight=fp8_block, input=none, kernel=cpu" in repr(layer)


def test_its_tensors_and_attributes_keep_their_released_names(linear):
    layer = quantize_linear(linear, "int4_g32_zp")
    assert list(layer.state_dict()) == ["bias", "weight", "weight_scale", "weight_zeros"]
    assert (layer.in_features, layer.out_features, layer.kernel, layer.fallbacks) == (200, 72, "cpu", ())
    assert layer.weight_global_scale is layer.input_scale is layer.column_order is None
    other = quantize_linear(torch.nn.Linear(200, 72, dtype=torch.bfloat16), "int4_g32_zp")
    other.load_state_dict(layer.state_dict())
    x = torch.randn(2, 200).bfloat16()
    assert torch.equal(other(x), layer(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": "fp8_blok"}, "Did you mean 'fp8_block'"),
        ({"weight": "none"}, "needs a quantized weight"),
        ({"input": "fp8_static"}, "needs calibrated input scales"),
        ({"weight": "int4_g32", "kernel": "cuda"}, "needs an NVIDIA GPU"),
    ],
)
def test_bad_arguments(linear, arguments, message):
    with pytest.raises(MixedqError, match=message):
        quantize_linear(linear, **arguments)
