"""The `kv_cache` key, a checkpoint's own cache settings, and the mixes that each target takes."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_mixedq.checkpoints.checkpoint import Checkpoint, read_quantization
from vllm_mixedq.checkpoints.kv_cache import cache_config, cached_layers
from vllm_mixedq.errors import CheckpointError, RecipeError
from vllm_mixedq.recipes.kv_cache import cache_setting
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.kernel_support import Machine
from vllm_mixedq.schemes.kv_cache import CACHE_TYPES, AttentionTraits, cache_bits, cache_menus, why_not_mixed
from vllm_mixedq.schemes.targets import CPU, KNOWN_SMS, gpu

FP8_SCHEME = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False, "strategy": "tensor"}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}


def resolver(recipe=None, quantization=None):
    checkpoint = Checkpoint(read_quantization({"quantization_config": quantization}))
    return Resolver(load_recipe(recipe), checkpoint, Machine(CPU, CPU))


def by_modelopt(**algorithms):
    layers = {f"model.layers.{name[-1]}.self_attn": {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    return MODELOPT | {"kv_cache_quant_algo": "MIXED_PRECISION", "kv_cache_quantized_layers": layers}


def test_yaml_json_and_python_spell_the_same_choice(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("kv_cache:\n  3: auto\n  Default: NVFP4\n  0 \u2013 1: fp8_e4m3\n", encoding="utf-8-sig")
    sources = [
        path,
        "{kv_cache: {default: nvfp4, 0-1: fp8, 3: none}}",
        '{"kv_cache": {"default": "nvfp4", "0-1": "fp8", "3": "bfloat16"}}',
        {"kv_cache": {"default": "nvfp4", "0-1": "fp8", 3: "none"}},
    ]
    assert [resolver(source).cache_types(5) for source in sources] == [["fp8", "fp8", "nvfp4", "none", "nvfp4"]] * 4
    assert len({load_recipe(source).fingerprint() for source in sources}) == 1


def test_the_fingerprint_has_the_cache_only_if_the_recipe_does():
    assert load_recipe({"weight": "fp8_block"}).fingerprint().endswith("[], 'promote', None, 'time')")
    settings = ("fp8", "none", {0: "fp8"}, {1: "fp8"}, None)
    assert len({load_recipe({"kv_cache": setting}).fingerprint() for setting in settings}) == len(settings)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("int8", "unknown KV-cache type 'int8'. Did you mean 'int8_per_token_head'"),
        ("turboquant_k8v4", "The types are none, fp8,"),
        (["fp8"], "write one type, such as fp8, or a mapping"),
        ({}, "write one type"),
        ({"3-1": "fp8"}, "runs backwards. Write 1-3"),
        ({"0-3": "fp8", 3: "none"}, "layer 3 is in both 0-3 and 3"),
        ({1: "fp8", "01": "none"}, "layer 1 is in both"),
        ({"defualt": "fp8"}, "names no layers. Did you mean 'default'"),
        ({"default": "fp8", "DEFAULT": "none"}, "duplicate key"),
        ({-1: "fp8"}, "'-1' names no layers"),
        ({"9" * 5000: "fp8"}, "names no layers"),
        ({0: None}, "kv_cache > 0: this is missing or empty"),
        ({"2-4": "fp8"}, "the model has no layer 4. Its decoder layers are 0 to 3"),
        ({"0-1": "fp8"}, "no KV cache in layer 0-1.*The layers with a cache are 2, 3"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(RecipeError, match=message):
        resolver({"kv_cache": setting}).cache_types(4, cached_layers=[2, 3])


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (None, ["none"] * 3),
        (COMPRESSED | {"kv_cache_scheme": FP8_SCHEME}, ["fp8"] * 3),
        (COMPRESSED | {"kv_cache_scheme": FP8_SCHEME | {"type": "int"}}, ["none"] * 3),
        (COMPRESSED | {"kv_cache_scheme": FP8_SCHEME} | cache_config({0: "nvfp4", 2: "nvfp4"}), ["nvfp4"] * 3),
        (MODELOPT | {"kv_cache_scheme": {"type": "float", "num_bits": 4}}, ["nvfp4"] * 3),
        ({"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}, ["fp8"] * 3),
        (by_modelopt(layer0="FP8", layer2="NVFP4"), ["fp8", "none", "nvfp4"]),
        ({"quantization": by_modelopt(layer1="NVFP4")}, ["none", "nvfp4", "none"]),
    ],
)
def test_a_checkpoints_types_hold_where_the_recipe_names_none(quantization, expected):
    assert resolver(None, quantization).cache_types(3) == expected
    assert resolver({"kv_cache": {0: "fp8_e5m2"}}, quantization).cache_types(3) == ["fp8_e5m2", *expected[1:]]
    assert resolver({"kv_cache": "none"}, quantization).cache_types(3) == ["none"] * 3


def test_a_stored_type_that_vllm_lacks_has_16_bits_and_a_warning():
    quantization = by_modelopt(layer0="FP8_K_NVFP4_V", layer1="FP8")
    assert resolver(None, quantization).cache_types(2) == ["none", "fp8"]
    assert "'fp8_k_nvfp4_v' is not one of vLLM's" in resolver(None, quantization).warnings()[0]
    assert resolver({"kv_cache": "fp8"}, quantization).warnings() == []


def test_a_damaged_export_is_the_checkpoints_fault():
    with pytest.raises(CheckpointError, match=r"config\.json, at .*mixedq_kv_cache > 0: unknown KV-cache type"):
        resolver(None, COMPRESSED | {"mixedq_kv_cache": {"0": "fp7"}})


def test_scales_for_nvfp4_do_not_reach_an_fp8_cache():
    cache = resolver(None, by_modelopt(layer0="FP8", layer1="NVFP4")).checkpoint.cache
    taken = [[name for name in CACHE_TYPES if cache.takes_scales(layer, name)] for layer in (0, 1)]
    assert taken == [["fp8", "nvfp4"], ["nvfp4"]]


def test_recurrent_layers_and_those_that_share_have_no_cache():
    kinds = ["linear_attention", "sliding_attention", "mamba", "full_attention", "full_attention"]
    assert cached_layers({"layer_types": kinds, "num_kv_shared_layers": 1}, 5) == [1, 3]


def test_the_shortest_setting_spans_layers_with_no_cache():
    assert cache_setting({3: "fp8", 7: "fp8_e4m3"}) == "fp8"
    assert cache_setting({1: "fp8", 3: "nvfp4", 5: "nvfp4", 7: "fp8"}) == {"default": "fp8", "3-5": "nvfp4"}


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(0, 11), st.sampled_from(CACHE_TYPES[:3]), min_size=1))
def test_a_written_setting_reads_back_from_a_recipe_and_from_an_export(types):
    text = yaml.safe_dump({"kv_cache": cache_setting(types)}, default_flow_style=True)
    export = json.loads(json.dumps(COMPRESSED | cache_config(types)))
    for read in (resolver(text), resolver(None, export)):
        assert types.items() <= dict(enumerate(read.cache_types(12, types))).items()


def test_bits_count_the_scales():
    assert [cache_bits(name, 128) for name in CACHE_TYPES] == [16, 8, 8, 8.25, 8.25, 4.25, 4.5]


def test_the_cpu_mixes_everything_but_latent_attention_nothing():
    assert cache_menus(CPU, AttentionTraits(has_sliding_window=True, has_recurrent_layers=True)) == [CACHE_TYPES]
    for target in (CPU, *map(gpu, KNOWN_SMS)):
        assert {len(menu) for menu in cache_menus(target, AttentionTraits(is_mla=True))} == {1}


@pytest.mark.parametrize(
    ("types", "sm", "traits", "message"),
    [
        (["fp8", "auto"], 90, {}, "SM90 cannot mix none and fp8 in this model's KV cache: FlashAttention 3"),
        (["fp8", "fp8_e5m2"], 89, {}, "cannot tell the two FP8 types' pages apart"),
        (["nvfp4"], 89, {"head_sizes": (64,)}, "in nvfp4: FlashInfer reads NVFP4 at a head size of 64 only on"),
        (["fp8"], 75, {}, "FlashInfer needs SM80 or later, and Triton's attention needs SM89"),
        (["nvfp4", "none"], 100, {"has_sliding_window": True}, "pads pages"),
        (["fp8", "none"], 100, {"has_recurrent_layers": True}, "recurrent layers' pages"),
        (["fp8", "none"], 89, {"lacks_cache_hook": True}, "does not ask mixedq"),
    ],
)
def test_a_mix_that_a_card_cannot_take_is_refused_by_name(types, sm, traits, message):
    assert message in why_not_mixed(types, gpu(sm), AttentionTraits(**traits))
