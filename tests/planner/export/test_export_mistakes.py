"""The `mixedq quantize` command, and what it does with a mistake."""

import os

import pytest

from tests.support.mixedq import CHECKPOINTS, edited_copy
from tests.support.models import write_model
from vllm_mixedq import MixedqError, explain, quantize


def test_the_command_names_what_stock_vllm_refuses(mixedq, dense, tmp_path):
    recipe = "{weight: int4_g32, fused: split, dynamic: {'+:.*[02].self_attn.v_proj': {weight: int8_g32}}}"
    code, out, _ = mixedq("quantize", dense, "--recipe", recipe, "-o", tmp_path / "my model")
    assert code == 0 and "must have one scheme:\n    model.layers.{0,2}.self_attn.qkv_proj\n" in out
    assert f"vllm serve '{tmp_path}/my model' --quantization mixedq" in out
    code, _, err = mixedq("quantize", dense, "--recipe", recipe, "-o", tmp_path / "my model")
    assert code == 2 and "--force" in err


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ({"weight": "int4_g32", "hadamard": True}, {}, "q_proj' as int4_g32_hadamard.*rotation"),
        ("fp8_e5m2_channel", {}, "fp8_e5m2 weights in no form"),
        ("fp6_e2m3_g32", {}, "fp6_e2m3 weights in no form"),
        ("fp8_block_ue8m0", {}, "no ue8m0 scales"),
        ("none", {}, "quantizes no layer"),
        ("int4_g32", {"rounding": "awq"}, "unknown rounding"),
        ("int4_g32", {"data": __file__}, "--data would not be read"),
        ("int4_g32", {"fold": True}, "--rounding gptq"),
        ("int4_g32", {"rounding": "gptq", "data": __file__, "num_calibration_samples": 64}, "too short"),
        ("int4_g32", {"rounding": "gptq", "data": os.devnull}, "holds no text"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(dense, tmp_path, recipe, options, message):
    with pytest.raises(MixedqError, match=message):
        quantize(dense, recipe, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_models_that_the_format_cannot_hold(tmp_path):
    split = {"fused": "split", "dynamic": {"+:.*v_proj": {"weight": "int4_g32"}}}
    for source, recipe, message in [
        (write_model(tmp_path / "gpt2", "gpt2"), "fp8_channel", "transposed"),
        (write_model(tmp_path / "bloom", "bloom"), "fp8_block", "reorders its rows"),
        (write_model(tmp_path / "phi3", "phi3"), split, "one tensor on disk"),
        (CHECKPOINTS / "gptq_int4_act_order", "stored", "act-order"),
    ]:
        with pytest.raises(MixedqError, match=message):
            quantize(source, recipe, tmp_path / "out")


@pytest.mark.parametrize("target", [None, "sm100"])
def test_the_default_weight_is_one_that_the_format_holds(dense, tmp_path, target):
    result = quantize(dense, {"ignore": ["model.layers.0"]}, tmp_path / "out", target=target)
    assert explain(result.folder, layers=["model.layers.1.mlp.down_proj"]).layers[0].stored == "fp8_block"


def test_activations_that_overflow_are_named(dense, text, tmp_path):
    name = "model.layers.1.post_attention_layernorm.weight"
    source = edited_copy(dense, tmp_path / "source", lambda tensors: tensors[name].fill_(1e30))
    with pytest.raises(MixedqError, match="decoder layer 1"):
        quantize(source, "int4_g32", tmp_path / "out", rounding="gptq", data=text, windows=2, length=16)
    assert not (tmp_path / "out").exists()
