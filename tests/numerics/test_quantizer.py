"""The arithmetic, against ml_dtypes and compressed-tensors."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from hypothesis import given

from tests.support.strategies import quick, weight_schemes
from vllm_mixedq import CheckpointError
from vllm_mixedq.numerics import codes, hadamard
from vllm_mixedq.numerics.inputs import quantize_input, rounded_input
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.schemes.elements import ELEMENTS, Scale
from vllm_mixedq.schemes.names import COMMON_INPUTS, COMMON_WEIGHTS, parse_input, parse_weight
from vllm_mixedq.schemes.schema import size_in_bytes

ML_DTYPES = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp6_e2m3": ml_dtypes.float6_e2m3fn,
    "fp6_e3m2": ml_dtypes.float6_e3m2fn,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
}


def gaussian(rows, cols):
    return torch.randn(rows, cols, generator=torch.Generator().manual_seed(0))


def error(values, original):
    return float((values - original).norm() / original.norm())


@pytest.mark.parametrize(("name", "dtype"), ML_DTYPES.items())
def test_every_float16_value_rounds_as_in_ml_dtypes(name, dtype):
    element = ELEMENTS[name]
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).float()
    values = values[~values.isnan()]
    expected = values.clamp(-element.largest, element.largest).numpy().astype(dtype)
    encoded = codes.encode(element, values)
    assert np.array_equal(encoded.numpy(), expected.view(np.uint8))
    assert np.array_equal(codes.decode(element, encoded).numpy(), expected.astype(np.float32))
    assert np.array_equal(codes.round_to(element, values).numpy(), expected.astype(np.float32))


def test_power_of_two_scales_are_rounded_up_and_coded_as_in_ml_dtypes():
    stored = codes.encode_scales(Scale.UE8M0, torch.tensor([1.0, 1.0001, 0.3, 1e-20, 0.0]))
    expected = [1.0, 2.0, 0.5, 2.0**-66, 2.0**-126]
    assert stored.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float32).tolist() == expected
    assert codes.decode_scales(Scale.UE8M0, stored).tolist() == expected


def their_rounding(values, width, **arguments):
    arguments = QuantizationArgs(**{"strategy": "group", "group_size": width} | arguments)
    lowest, highest = values.unflatten(1, (-1, width)).aminmax(dim=2)
    above = generate_gparam(values.min(), values.max()) if arguments.strategy == "tensor_group" else None
    return fake_quantize(values, *calculate_qparams(lowest, highest, arguments, above), arguments, global_scale=above)


NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "scale_dtype": torch.float8_e4m3fn}


@pytest.mark.parametrize(
    ("name", "width", "arguments"),
    [
        *((f"int{bits}_g32_fp32", 32, {"num_bits": bits}) for bits in range(2, 9)),
        *((f"int{bits}_g64_zp_fp32", 64, {"num_bits": bits, "symmetric": False}) for bits in range(2, 9)),
        ("fp8_channel", 256, {"type": "float"}),
        ("nvfp4", 16, NVFP4),
    ],
)
def test_weights_round_as_in_compressed_tensors(name, width, arguments):
    values = gaussian(64, 256)
    ours, theirs = dequantize(quantize(values, parse_weight(name))), their_rounding(values, width, **arguments)
    # A group's largest value lies exactly between two integer codes, where the last bit of a division decides.
    assert (~torch.isclose(ours, theirs, rtol=1e-5, atol=0)).float().mean() < 1 / width
    assert error(ours, values) == pytest.approx(error(theirs, values), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "element"), [("mxfp8", "fp8_e4m3"), ("mxfp4", "fp4_e2m1"), ("fp6_e3m2_g32_ue8m0", "fp6_e3m2")]
)
def test_microscaled_weights_and_inputs_round_as_in_ml_dtypes(name, element):
    values = gaussian(16, 128)
    groups, dtype = values.numpy().reshape(16, 4, 32), ML_DTYPES[element]
    scales = 2 ** np.ceil(np.log2(np.abs(groups).max(2, keepdims=True) / float(ml_dtypes.finfo(dtype).max)))
    expected = torch.from_numpy((groups / scales).astype(dtype).astype(np.float32) * scales).flatten(1)
    assert torch.equal(dequantize(quantize(values, parse_weight(name))), expected)
    assert torch.equal(rounded_input(values, parse_input(name)), expected)


@pytest.mark.parametrize(
    ("name", "width", "arguments"),
    [("fp8_token", 256, {"type": "float"}), ("fp8_g128", 128, {"type": "float"}), ("nvfp4", 16, NVFP4)],
)
def test_inputs_round_as_in_compressed_tensors(name, width, arguments):
    token = gaussian(1, 256)
    torch.testing.assert_close(rounded_input(token, parse_input(name)), their_rounding(token, width, **arguments))


@pytest.mark.parametrize(("name", "top"), [("int8_token", 127), ("int4_token", 7)])
def test_integer_tokens_round_as_in_torch(name, top):
    x = gaussian(8, 200)
    expected = torch.fake_quantize_per_channel_affine(x, x.abs().amax(1) / top, torch.zeros(8).int(), 0, -top, top)
    torch.testing.assert_close(rounded_input(x, parse_input(name)), expected)


def test_16_bit_scales_and_int8_channel():
    values = gaussian(8, 200)
    scales = (values.abs().amax(1) / 127).bfloat16().float()
    expected = torch.fake_quantize_per_channel_affine(values, scales, torch.zeros(8).int(), 0, -128, 127)
    torch.testing.assert_close(dequantize(quantize(values, parse_weight("int8_channel"))), expected)


@quick
@given(weight_schemes())
def test_a_weight_takes_its_exact_size_and_zeros_stay_zeros(scheme):
    values = gaussian(384, 384)
    values[:128, :128], values[200] = 0, 0
    weight = quantize(values, scheme)
    held = sum(t.nbytes for t in (weight.codes, weight.scales, weight.zeros, weight.global_scales) if t is not None)
    padding = 0 if weight.zeros is None else len(weight.zeros) * scheme.element.bits
    assert 0 <= held - size_in_bytes(scheme, 384, 384) <= padding
    result = dequantize(weight)
    assert result.isfinite().all() and not result[values == 0].any()


@pytest.mark.parametrize("name", COMMON_WEIGHTS[1:])
@pytest.mark.parametrize("magnitude", [0.0, 1e-30, 1e30])
def test_extreme_weights(name, magnitude):
    values = gaussian(8, 130)
    result = dequantize(quantize(values * magnitude, parse_weight(name)))
    assert error(result.double() / magnitude, values) < 0.2 if magnitude else not result.any()


@pytest.mark.parametrize("name", COMMON_INPUTS[2:])
def test_zero_tokens_and_groups_give_finite_scales_and_exact_zeros(name):
    x = gaussian(3, 300)
    x[0], x[1, :128] = 0, 0
    assert quantize_input(x, parse_input(name))[1].isfinite().all()
    assert not rounded_input(x, parse_input(name))[x == 0].any()


def test_a_static_scale_saturates():
    x = torch.tensor([[1e4, -1e4, 3.0]])
    assert rounded_input(x, parse_input("fp8_static"), torch.ones(1)).tolist() == [[448, -448, 3]]


@pytest.mark.parametrize("name", ["int3_g128", "int4_g64_zp", "mxfp4", "nvfp4"])
def test_clipping_lowers_the_error(name):
    values = gaussian(32, 256)
    plain, clipped = (error(dequantize(quantize(values, parse_weight(name), how)), values) for how in ("rtn", "clip"))
    assert clipped < 0.99 * plain


def test_a_rotation_is_sylvesters_and_spreads_outliers():
    matrix = torch.tensor([[1.0, 1], [1, -1]])
    for _ in range(4):
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1], [1, -1]]))
    torch.testing.assert_close(hadamard.rotate(torch.eye(64), 32), torch.block_diag(matrix, matrix) / 32**0.5)
    values, scheme = gaussian(32, 256), parse_weight("int4_g128")
    values[:, 7] *= 30
    rotated = quantize(values, replace(scheme, hadamard=True), hadamard_block=32)
    assert error(dequantize(rotated), values) < 0.7 * error(dequantize(quantize(values, scheme)), values)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_weight_is_refused(value):
    values = gaussian(4, 64)
    values[3, 63] = value
    with pytest.raises(CheckpointError, match="q_proj holds NaN or infinity"):
        quantize(values, parse_weight("fp8_block"), name="q_proj")
