"""A rank's part of a weight, cut on the host, is the same as that part of the whole."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.support.mixedq import CHECKPOINTS
from tests.support.strategies import quick, weight_schemes
from vllm_mixedq.checkpoints.model_files import open_checkpoint
from vllm_mixedq.errors import CheckpointError
from vllm_mixedq.numerics import parts, sharding
from vllm_mixedq.numerics.checks import Checks
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.stored import StoredModule
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.schemes.names import parse_weight

CPU = torch.device("cpu")
DOWN, SHAPE = "model.layers.0.mlp.down_proj", (128, 256)
NAMES = sorted(path.parents[1].name for path in CHECKPOINTS.glob("*/expected/facts.json"))
CUTS = [(slice(0, 128), slice(0, 256)), (slice(64, 128), slice(96, 192)), (slice(5, 43), slice(13, 251))]


def stored_module(name):
    storage = open_checkpoint(str(CHECKPOINTS / name), fetch_headers=False).storage_of((DOWN,), (), SHAPE)
    tensors = load_file(CHECKPOINTS / name / "model.safetensors")
    own = {key.rpartition(".")[2]: tensor for key, tensor in tensors.items() if key.startswith(DOWN)}
    return storage and StoredModule(storage, DOWN, own, SHAPE, CPU)


def assert_is_the_part(part, whole, rows, cols):
    expected = sharding.take_columns(sharding.take_rows(whole, rows.start, rows.stop), cols.start, cols.stop)
    assert torch.equal(dequantize(part), dequantize(whole)[rows, cols])
    if whole.column_order is None:
        assert (part.block, part.left_pad, part.codes.shape) == (
            expected.block,
            expected.left_pad,
            expected.codes.shape,
        )
    assert part.codes.is_contiguous() and part.scales.is_contiguous()


@pytest.mark.parametrize("name", NAMES)
def test_any_part_of_a_stored_weight(name):
    module = stored_module(name)
    for rows, cols in CUTS if module else ():
        with torch.device("meta"):  # a loader may have made the GPU the default device
            part = module.weight(rows, cols)
        assert_is_the_part(part, module.weight(), rows, cols)


@quick
@given(weight_schemes(), st.sampled_from(["rtn"] * 6 + ["clip", "mse"]), st.sampled_from([1, 1, 1, 4]), st.data())
def test_any_part_is_quantized_as_in_the_whole(scheme, rounding, rotation, data):
    generator = torch.Generator().manual_seed(0)
    weight = (torch.randn(150, 160, generator=generator) * torch.rand(160, generator=generator)).bfloat16()
    rows, cols = (
        slice(*sorted(step * end for end in data.draw(st.sets(st.integers(0, size // step), min_size=2, max_size=2))))
        for size, step in ((150, 1), (160, rotation))
    )
    with mock.patch.object(parts, "_MAX_VALUES_AT_ONCE", data.draw(st.sampled_from([4000, 1 << 26]))):
        matrix = parts.PlainMatrix(weight, CPU)
        part = parts.quantize_part(matrix, rows, cols, scheme, rounding=rounding, hadamard_block=rotation, name="w")
    assert_is_the_part(part, quantize(weight, scheme, rounding, rotation), rows, cols)


@pytest.mark.parametrize("name", ["fp8_block", "ct_mxfp8", "ct_int8_w8a8", "gptq_int4_act_order"])
@pytest.mark.parametrize("weight", ["nvfp4", "int4_channel_zp", "fp8_tensor", "int4_g128"])
def test_any_part_is_quantized_again_as_in_the_whole(name, weight):
    module, scheme = stored_module(name), parse_weight(weight)
    whole = quantize(dequantize(module.weight()), scheme)
    for rows, cols in CUTS:
        matrix = parts.StoredMatrix(module, 0, SHAPE[0])
        part = parts.quantize_part(matrix, rows, cols, scheme, rounding="rtn", hadamard_block=1, name="w")
        assert_is_the_part(part, whole, rows, cols)


def test_checks_that_wait_name_the_first_fault():
    checks = Checks()
    for is_wrong, problem in ((False, "one"), (True, "two"), (True, "three")):
        checks.add(torch.tensor(is_wrong), problem)
    with pytest.raises(CheckpointError, match="two"):
        checks.raise_first()
