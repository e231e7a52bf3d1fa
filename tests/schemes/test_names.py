from dataclasses import replace

import pytest
from hypothesis import given

from tests.support.strategies import input_schemes, quick, weight_schemes
from vllm_mixedq import RecipeError
from vllm_mixedq.schemes import names
from vllm_mixedq.schemes.schema import hadamard_block, precision, size_in_bytes
from vllm_mixedq.schemes.targets import parse_target


@quick
@given(weight_schemes(), input_schemes())
def test_a_name_reads_back_as_its_scheme(weight, input):
    for scheme in (weight, replace(weight, hadamard=True)):
        assert names.parse_weight(names.name_of(scheme)) == scheme
    assert names.parse_input(names.name_of(input)) == input


def test_the_usual_names_are_the_canonical_ones():
    assert [names.name_of(names.parse_weight(name)) for name in names.COMMON_WEIGHTS] == list(names.COMMON_WEIGHTS)
    assert [names.name_of(names.parse_input(name)) for name in names.COMMON_INPUTS] == list(names.COMMON_INPUTS)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("none", 2 * 200 * 320),
        ("fp8_tensor", 200 * 320 + 4),
        ("fp8_channel", 200 * 320 + 200 * 4),
        ("fp8_block", 200 * 320 + 2 * 3 * 4),
        ("int8_channel", 200 * 320 + 200 * 2),
        ("int3_g128", 200 * 120 + 200 * 3 * 2),
        ("int4_g64_zp", 200 * 160 + 200 * 5 * 2.5),
        ("mxfp8", 200 * 320 + 200 * 10),
        ("mxfp4", 200 * 160 + 200 * 10),
        ("nvfp4", 200 * 160 + 200 * 20 + 4),
    ],
)
def test_exact_sizes(name, size):
    assert size_in_bytes(names.parse_weight(name), 200, 320) == size


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("int9_g32", "unknown dtype"),
        ("int1_g32", "unknown dtype"),
        ("int4_g0", "must be positive"),
        ("fp8_block_zp", "no zero points"),
        ("fp8_e3m4_g32", "Humming's e3m4"),
        ("e0m3", "Humming's e0m3"),
        ("fp8_chanel", "Did you mean 'fp8_channel'"),
    ],
)
def test_bad_names_say_why(name, message):
    with pytest.raises(RecipeError, match=message):
        names.parse_weight(name)


def test_automatic_inputs():
    expected = {"fp8_block": "fp8_g128", "fp8_channel": "fp8_token", "fp8_tensor": "fp8_token", "mxfp8": "mxfp8"}
    expected |= dict.fromkeys(("none", "int8_channel", "int4_g32", "mxfp4", "nvfp4"), "none")
    assert {name: names.name_of(names.automatic_input(names.parse_weight(name))) for name in expected} == expected


def test_precision_is_the_widest_type_then_the_finest_scales():
    ordered = ["int2_g16", "int4_g128", "mxfp4", "nvfp4", "fp8_tensor", "fp8_block", "fp8_channel", "mxfp8", "none"]
    assert sorted(set(ordered), key=lambda name: precision(names.parse_weight(name))) == ordered


@pytest.mark.parametrize(
    ("weight", "input", "cols", "block"),
    [
        ("fp8_block", "none", 4096, 32),
        ("nvfp4", "none", 4096, 16),
        ("mxfp4", "nvfp4", 64, 16),
        ("int4_g32", "none", 200, 8),
    ],
)
def test_hadamard_blocks(weight, input, cols, block):
    assert hadamard_block(names.parse_weight(f"{weight}_hadamard"), names.parse_input(input), cols) == block


def test_targets_as_people_spell_them():
    assert {parse_target(name).name for name in ("sm90", "SM_90", "sm_90a", "90", "9.0")} == {"sm90"}
    for name in ("sm70", "sm122", "h1000"):
        with pytest.raises(RecipeError, match="sm90 an H100"):
            parse_target(name)
