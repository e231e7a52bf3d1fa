"""The field's spellings: `activations`, and llm-compressor's presets as weights."""

import pytest
import torch
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES, preset_name_to_scheme

from tests.recipes.test_resolver import DOWN, shards
from vllm_mixedq import RecipeError, quantize_linear
from vllm_mixedq.checkpoints.checkpoint import Checkpoint, read_quantization
from vllm_mixedq.checkpoints.layers import usual_layer
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.kernel_support import Machine
from vllm_mixedq.schemes.named import PRESETS
from vllm_mixedq.schemes.names import name_of, parse_weight
from vllm_mixedq.schemes.targets import gpu

# These were weights' names first, and `auto` leaves the activations of FP4 weights in 16 bits.
RELEASED_NAMES = {"FP8_BLOCK": "fp8_g128", "MXFP8": "mxfp8", "MXFP4": "none", "NVFP4": "none"}


def served(recipe, target="sm90"):
    (plan,) = shards(recipe, DOWN, target=target)
    return name_of(plan.weight), name_of(plan.input)


def schemes_in_the_library(name):
    """Return the preset's weight and activations, as a checkpoint that was saved with it has them."""
    group = preset_name_to_scheme(name, ["Linear"]).model_dump(mode="json")
    config = {"quant_method": "compressed-tensors", "format": "naive-quantized", "config_groups": {"0": group}}
    storage = read_quantization({"quantization_config": config}).claim((DOWN,)).storage
    return (storage.weight, storage.input) if storage else (None, None)


@pytest.mark.parametrize("name", PRESET_SCHEMES)
def test_a_preset_means_what_it_means_to_compressed_tensors(name):
    weight, activations = schemes_in_the_library(name)
    target = gpu(80 if name.endswith("A4") else 100)  # only older cards have INT4
    recipe = load_recipe({"weight": name, "strict": True})
    resolver = Resolver(recipe, Checkpoint(), Machine(target, target), for_export=True)
    (plan,) = resolver.resolve(usual_layer(DOWN, ())).shards
    assert plan.weight == weight
    assert name_of(plan.input) == RELEASED_NAMES.get(name, name_of(activations))


def test_we_have_no_preset_that_the_library_lacks():
    assert PRESETS.keys() <= PRESET_SCHEMES.keys() - RELEASED_NAMES.keys()


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("w8a8", ("int8_channel", "int8_token")),
        ({"weight": "int4_g128", "activations": "fp8_token"}, ("int4_g128", "fp8_token")),
        ({"weight": "W8A8", "activations": "none"}, ("int8_channel", "none")),
        ({"weight": "W8A8", "input": "auto"}, ("int8_channel", "int8_token")),
        ({"weight": "fp8", "activations": "fp8_token"}, ("fp8_tensor", "fp8_token")),
        ({"weight": "W8A8", "dynamic": {".*": "int4_g32"}}, ("int4_g32", "none")),
        ({"weight": "W8A8", "dynamic": {".*": {"activations": "none"}}}, ("int8_channel", "none")),
        ({"weight": "W4A8", "dynamic": {".*": {"group_size": 64}}}, ("int4_g64", "int8_token")),
        ({"weight": "FP8_DYNAMIC", "dynamic": {".*": {"bits": 4}}}, ("int4_g128", "none")),
        ({"input": "fp8_token", "dynamic": {".*": "W4A16"}}, ("int4_g128", "none")),
        ({"input": "none", "dynamic": {".*": {"activations": "fp8_token"}}}, ("fp8_block", "fp8_token")),
    ],
)
def test_the_nearest_setting_decides_the_activations(recipe, expected):
    assert served(recipe) == expected


def test_a_preset_falls_back_as_its_parts_would():
    assert served("FP8_DYNAMIC", "sm80") == ("fp8_channel", "none")
    (plan,) = shards({"weight": ["W4AFP8", "W4A16"]}, DOWN, target="sm80")
    assert (plan.input, *map(str, plan.fallbacks)) == (None, "W4AFP8: SM80 has no FP8 tensor cores")
    assert served({"weight": ["W4AFP8", "W4A16"]}) == ("int4_g128", "fp8_token")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"input": "none", "activations": "none"}, "at activations: .*two spellings of one key"),
        ({"dynamic": {".*": {"input": "none", "activations": "none"}}}, "two spellings of one key"),
        ({"input": "none", "dynamic": {".*": ["W8A8", "fp8_block"]}}, "only presets or only weights"),
        ("fp8", "the preset FP8 needs calibrated input scales.*FP8_DYNAMIC.*mixedq quantize"),
        ("FP8_DYNAMC", "Did you mean 'fp8_dynamic'"),
        ({"weight": "W8A4"}, "unknown weight scheme 'w8a4'.*presets, such as W4A16"),
    ],
)
def test_mistakes(recipe, message):
    with pytest.raises(RecipeError, match=message):
        served(recipe)


def test_where_only_a_weight_is_taken_a_preset_names_its_weight():
    with pytest.raises(RecipeError, match=r"W4A16 is a preset.*Its weight is int4_g128"):
        parse_weight("w4a16")


def test_a_recipe_file_with_a_presets_name_still_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "int8").write_text("weight: int8_g32")
    (tmp_path / "W4A16").mkdir()
    assert (served("int8"), served("W4A16")) == (("int8_g32", "none"), ("int4_g128", "none"))


@pytest.mark.parametrize(
    ("arguments", "activations"),
    [
        ({"weight": "fp8_channel"}, "none"),
        ({"weight": "fp8_channel", "activations": "fp8_token"}, "fp8_token"),
        ({"weight": "W4A4"}, "int4_token"),
        ({"weight": "W8A8", "input": "none"}, "none"),
        ({"weight": ["fp8_channel", "W8A8"]}, "none"),
    ],
)
def test_quantize_linear(arguments, activations):
    assert f"input={activations}," in repr(quantize_linear(torch.nn.Linear(128, 16), kernel="reference", **arguments))


def test_quantize_linear_refuses_both_spellings():
    with pytest.raises(RecipeError, match="two spellings of one key"):
        quantize_linear(torch.nn.Linear(128, 16), input="none", activations="none")
