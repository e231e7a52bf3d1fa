"""Quantized checkpoints in the real engine, against the libraries that wrote them."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engines import prompt_logprobs
from tests.support.mixedq import (
    CHECKPOINTS,
    as_fp8_checkpoint,
    built_layers,
    edited_copy,
    fp8_rounded,
    held_weights,
    parameter_bytes,
    reference_with,
    serve,
)
from tests.support.models import random_token_ids, reference_logprobs
from vllm_mixedq import explain

NAMES = sorted(path.parents[1].name for path in CHECKPOINTS.glob("*/expected/facts.json"))
ONE_OF_EACH_FORMAT = {"autoround_int3", "awq_int4_gemm", "ct_mixed", "fp8_block", "gptq_dynamic", "modelopt_mixed"}
TOKENS = random_token_ids(24)


def check_against_library(folder, expected_folder):
    expected = load_file(expected_folder / "expected/values.st")
    token_ids, distributions = expected.pop("token_ids"), expected.pop("logprobs")
    with serve(folder, {"input": "none"}, dtype="float16", kv_cache_dtype="float16") as llm:
        (held,), logprobs = held_weights(llm), prompt_logprobs(llm, token_ids.tolist())
    assert expected.keys() <= held.keys()
    for name, rows in expected.items():
        torch.testing.assert_close(held[name][::16], rows, rtol=1e-6, atol=0, msg=name)
    assert (logprobs - distributions[:-1].gather(1, token_ids[1:, None])[:, 0]).abs().mean() < 0.004


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ONE_OF_EACH_FORMAT else pytest.mark.slow) for name in NAMES]
)
def test_it_loads_as_its_own_library_reads_it(name):
    check_against_library(CHECKPOINTS / name, CHECKPOINTS / name)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("with_tensors", [True, False], ids=["headers", "config alone"])
def test_explain_names_what_is_stored(name, with_tensors, tmp_path):
    facts = json.loads((CHECKPOINTS / name / "expected/facts.json").read_text())
    folder = edited_copy(CHECKPOINTS / name, tmp_path / name)
    if not with_tensors:
        (folder / "model.safetensors").unlink()
    layers = explain(folder, target="sm100", layers=list(facts["stored"])).layers
    assert {layer.name: layer.stored for layer in layers} == facts["stored"]
    assert {layer.name: layer.weight for layer in layers} == facts["stored"]
    inputs = {name: "none" if input.startswith("fp6") else input for name, input in facts["input"].items()}  # no kernel
    assert {layer.name: layer.input for layer in layers} == {layer.name: "none" for layer in layers} | inputs


@pytest.mark.parametrize(
    "name", ["ct_mixed", "gptq_dynamic", "awq_int4_gemm", "modelopt_mixed", "modelopt_fp8_side_file_only"]
)
def test_explain_says_what_the_engine_holds(name):
    explanation = explain(CHECKPOINTS / name, target="cpu")
    with serve(CHECKPOINTS / name) as llm:
        built, (held_bytes,) = built_layers(llm), llm.apply_model(parameter_bytes)
    assert [(layer.name, layer.weight, layer.input, layer.kernel) for layer in explanation.layers] == built
    assert explanation.total_bytes == pytest.approx(held_bytes, rel=0.01)


def relabel_as_mxfp4(tensors):
    for name in [name for name in tensors if name.endswith("weight_packed")]:
        tensors[name.removesuffix("_packed")] = tensors.pop(name)


def relabel_as_humming(tensors):
    for name in list(tensors):
        renamed = name.replace("weight_packed", "weight").replace("weight_zero_point", "zero_point")
        tensor = tensors.pop(name)
        if not name.endswith("weight_shape"):
            tensors[renamed] = tensor


def relabel_as_humming_fp4(tensors):
    relabel_as_humming(tensors)
    for name, tensor in tensors.items():
        if tensor.dtype == torch.uint8:
            tensors[name] = tensor.view(torch.float8_e8m0fnu if name.endswith("scale") else torch.int32)


HUMMING = {"quant_method": "humming", "group_size": 32}


@pytest.mark.parametrize(
    ("source", "relabel", "config"),
    [
        ("ct_mxfp4", relabel_as_mxfp4, {"quant_method": "mxfp4"}),
        ("ct_mxfp8", None, {"quant_method": "mxfp8", "ignored_layers": ["lm_head"]}),
        ("ct_fp8_channel_token", None, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
        ("ct_int4_g32_zp", relabel_as_humming, HUMMING | {"dtype": "uint4", "has_zero_point": True}),
        ("ct_int3_g32", relabel_as_humming, HUMMING | {"b_dtype": "int3"}),
        ("ct_mxfp4", relabel_as_humming_fp4, HUMMING | {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"}),
    ],
    ids=["mxfp4", "mxfp8", "fbgemm_fp8", "humming int4 zp", "humming int3", "humming mxfp4"],
)
def test_formats_whose_writers_need_a_gpu(source, relabel, config, tmp_path):
    """These lay their bits out as compressed-tensors does, under other names."""
    folder = edited_copy(
        CHECKPOINTS / source, tmp_path / "model", relabel, lambda c: c.update(quantization_config=config)
    )
    check_against_library(folder, CHECKPOINTS / source)


@pytest.mark.parametrize("block", [None, [128, 128]], ids=["tensor", "block"])
def test_ragged_fp8_is_served_as_stored(either_route, block, tmp_path):
    ignored = [f"model.layers.0.self_attn.{shard}_proj" for shard in "qkv"]
    with serve(as_fp8_checkpoint(either_route, tmp_path / "fp8", block, ignored=ignored)) as llm:
        (held,) = held_weights(llm)
    original = load_file(f"{either_route}/model.safetensors")
    assert len(held) == 11
    for name, values in held.items():
        weight = original[f"{name}.weight"]
        assert torch.equal(values, fp8_rounded(weight, *(block or weight.shape))), name


@pytest.mark.parametrize("kernel", ["cpu", "triton"])
def test_static_input_scales_are_applied(qwen, tmp_path, kernel):
    scale = 1 / 448  # small enough to clip, so that a dynamic scale would give another answer
    folder = as_fp8_checkpoint(qwen, tmp_path / "fp8", input_scale=scale)
    with serve(folder, {"target": "sm90", "kernel": kernel}, dtype="float16") as llm:
        (held,), logprobs = held_weights(llm), prompt_logprobs(llm, TOKENS)
        assert {layer[2] for layer in built_layers(llm) if layer[1] != "none"} == {"fp8_static"}
    model = reference_with(qwen, held)
    unrounded = reference_logprobs(model, TOKENS)
    for name in held:
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, inputs: (inputs[0] / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        )
    assert (logprobs - reference_logprobs(model, TOKENS)).abs().mean() < 0.03
    assert (logprobs - unrounded).abs().mean() > 0.15


def test_a_recipe_changes_what_it_names_and_nothing_else(log):
    folder = CHECKPOINTS / "gptq_int4_act_order"
    with serve(folder) as llm:
        (stored,) = held_weights(llm)
    rules = {r"+:.*\.o_proj": "fp8_channel", r"+:.*\.down_proj": "none", r"+:.*\.q_proj": "int2_g32"}
    with serve(folder, {"dynamic": rules}) as llm:
        (held,) = held_weights(llm)
        qkv = [layer[1] for layer in built_layers(llm) if layer[0].endswith("qkv_proj")]
    assert qkv[0] == "int2_g32" and set(qkv[1:]) == {"int4_g32"}
    attention, mlp = "model.layers.0.self_attn", "model.layers.0.mlp"
    assert torch.equal(held[f"{attention}.o_proj"], fp8_rounded(stored[f"{attention}.o_proj"], 1, 128))
    assert torch.equal(held[f"{mlp}.down_proj"], stored[f"{mlp}.down_proj"].half().float())
    assert not torch.equal(held[f"{attention}.q_proj"], stored[f"{attention}.q_proj"])
    for name in (f"{attention}.k_proj", f"{attention}.v_proj", f"{mlp}.gate_proj", f"{mlp}.up_proj"):
        assert torch.equal(held[name], stored[name])
    assert "asks for fp8_channel where the checkpoint stores int4_g32" in log.text


def test_shards_that_are_stored_differently_run_split():
    with serve(CHECKPOINTS / "autoround_gptq_extra_config", {"fused": "error"}) as llm:
        assert [layer[1][:4] for layer in built_layers(llm) if layer[0].endswith("qkv_proj")] == ["int4", "none"]
