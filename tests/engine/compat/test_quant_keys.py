import pickle

import pytest
from hypothesis import given
from vllm.model_executor.layers.quantization.utils import quant_utils

from tests.support.strategies import input_schemes, quick, weight_schemes
from vllm_mixedq import UnsupportedError
from vllm_mixedq.engine.compat.quant_keys import input_from_key, input_key, weight_from_key, weight_key
from vllm_mixedq.schemes.names import parse_input, parse_weight

WEIGHTS = {
    "fp8_tensor": "kFp8StaticTensorSym",
    "fp8_channel": "kFp8StaticChannelSym",
    "fp8_block": "kFp8Static128BlockSym",
    "fp8_block_ue8m0": "kFp8Static128BlockE8M0Sym",
    "int8_channel": "kInt8Static",
    "int8_channel_fp32": "kInt8StaticChannelSym",
    "int4_g32": "kInt4Static32",
    "int4_g32_zp": "kInt4Static32Asym",
    "mxfp8": "kMxfp8Static",
    "mxfp4": "kMxfp4Static",
    "nvfp4": "kNvfp4Static",
    "fp6_e3m2_g32_ue8m0": "kMxfp6E3M2Static",
}
INPUTS = {
    "fp8_static": "kFp8StaticTensorSym",
    "fp8_token": "kFp8DynamicTokenSym",
    "fp8_g128": "kFp8Dynamic128Sym",
    "int8_token": "kInt8DynamicTokenSym",
    "mxfp8": "kMxfp8Dynamic",
    "mxfp4": "kMxfp4Dynamic",
    "nvfp4": "kNvfp4Dynamic",
}


@pytest.mark.parametrize(("name", "key"), WEIGHTS.items())
def test_weights_are_vllms_own_keys(name, key):
    assert weight_key(parse_weight(name)) == getattr(quant_utils, key)
    assert weight_from_key(getattr(quant_utils, key)) == parse_weight(name)


@pytest.mark.parametrize(("name", "key"), INPUTS.items())
def test_inputs_are_vllms_own_keys(name, key):
    assert input_key(parse_input(name)) == getattr(quant_utils, key)
    assert input_from_key(getattr(quant_utils, key)) == parse_input(name)


@quick
@given(weight_schemes(), input_schemes())
def test_every_scheme_survives_the_round_trip(weight, input):
    assert weight_from_key(pickle.loads(pickle.dumps(weight_key(weight)))) == weight
    assert input_from_key(pickle.loads(pickle.dumps(input_key(input)))) == input


def test_what_has_no_counterpart_says_so():
    with pytest.raises(UnsupportedError, match="mxfp4_hadamard has no QuantKey"):
        weight_key(parse_weight("mxfp4_hadamard"))
    with pytest.raises(UnsupportedError, match="no weight scheme"):
        weight_from_key(quant_utils.kLutBStatic)
    with pytest.raises(UnsupportedError, match="no input scheme"):
        input_from_key(quant_utils.kInt8DynamicTokenAsym)
