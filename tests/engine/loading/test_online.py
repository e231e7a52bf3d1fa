"""16-bit checkpoints, quantized as the real engine loads them."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engines import generate, prompt_logprobs
from tests.support.mixedq import (
    built_layers,
    edited_copy,
    fp8_rounded,
    held_weights,
    parameter_bytes,
    reference_with,
    serve,
)
from tests.support.models import random_token_ids, reference_logprobs, write_model
from vllm_mixedq import explain
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.schemes.schema import NVFP4

TOKENS = random_token_ids(24)
MIXED = {
    "weight": "fp8_block",
    "dynamic": {
        r"-:model\.layers\.0\.self_attn\.o_proj": {},
        r"+:.*\.down_proj": {"weight": "fp8_channel"},
        r"+:.*\.1\.self_attn\.[qkv]_proj": {"weight": "fp8_tensor"},
    },
}
EVERY_KIND = {
    "weight": "int6_g32",
    "fused": "split",
    "dynamic": {
        r"+:.*\.0\..*q_proj": "int4_g64_zp",
        r"+:.*\.0\..*k_proj": "none",
        r"+:.*\.0\..*v_proj": "mxfp8",
        r"+:.*\.o_proj": {"weight": "int8_channel", "hadamard": True},
        r"+:.*\.0\.mlp\.(gate|up)_proj": {"weight": "nvfp4", "rounding": "mse"},
        r"+:.*\.1\.mlp\.(gate|up)_proj": {"weight": "mxfp4", "rounding": "clip"},
        r"+:lm_head": "fp8_channel",
    },
}


def mean_gap(first, second):
    return float((first - second).abs().mean())


def independently_rounded(folder):
    """What MIXED means, worked out without the package."""
    rounded = {}
    for name, weight in load_file(f"{folder}/model.safetensors").items():
        module = name.removesuffix(".weight")
        if module.endswith("_proj") and module != "model.layers.0.self_attn.o_proj":
            block = (1, weight.shape[1]) if "down" in module else (128, 128)
            is_tensor = ".1.self_attn" in module and "o_proj" not in module
            rounded[module] = fp8_rounded(weight, *(weight.shape if is_tensor else block))
    return rounded


def test_a_mixed_recipe_gives_each_shard_its_own_rounding(either_route):
    expected = independently_rounded(either_route)
    with serve(either_route, MIXED, dtype="float16") as llm:
        (held,), logprobs = held_weights(llm), prompt_logprobs(llm, TOKENS)
    assert held.keys() == expected.keys()
    for name, values in held.items():
        assert torch.equal(values, expected[name]), name
    assert mean_gap(logprobs, reference_logprobs(reference_with(either_route, expected), TOKENS)) < 0.003
    assert mean_gap(logprobs, reference_logprobs(either_route, TOKENS)) > 0.02


@pytest.mark.slow
@pytest.mark.parametrize(("target", "inputs"), [("sm90", {"fp8_g128", "fp8_token"}), ("sm80", {"none"})])
def test_triton_kernels_give_the_reference_logprobs(qwen, target, inputs):
    with serve(qwen, MIXED | {"target": target, "kernel": "triton"}, dtype="float16") as llm:
        quantized = [layer for layer in built_layers(llm) if layer[1] != "none"]
        ours = prompt_logprobs(llm, TOKENS)
    assert {layer[2] for layer in quantized} == inputs
    assert {layer[3] for layer in quantized} == {"triton"}
    references = {}
    for other in ("sm90", "sm80"):
        with serve(qwen, MIXED | {"target": other, "kernel": "reference"}, dtype="float16") as llm:
            references[other] = prompt_logprobs(llm, TOKENS)
    # One last-place difference can flip the FP8 rounding of a later input, which sm80 does not round.
    assert mean_gap(ours, references.pop(target)) < (0.015 if target == "sm90" else 0.002)
    assert mean_gap(ours, *references.values()) > 0.03


def test_every_kind_of_scheme_runs_in_one_model(either_route):
    with serve(either_route, EVERY_KIND, dtype="float16") as llm:
        (held,), logprobs, built = held_weights(llm), prompt_logprobs(llm, TOKENS), built_layers(llm)
    qkv = [layer[1] for layer in built if layer[0] == "model.layers.0.self_attn.qkv_proj"]
    assert qkv == ["int4_g64_zp", "none", "mxfp8"]
    name = "model.layers.0.mlp.up_proj"
    original = load_file(f"{either_route}/model.safetensors")[f"{name}.weight"]
    assert torch.equal(held[name], dequantize(quantize(original, NVFP4, "mse")))
    assert mean_gap(logprobs, reference_logprobs(reference_with(either_route, held), TOKENS)) < 0.003
    assert mean_gap(logprobs, reference_logprobs(either_route, TOKENS)) > 0.05


@pytest.mark.parametrize("recipe", [None, MIXED, EVERY_KIND], ids=["default", "mixed", "every kind"])
def test_explain_says_what_the_engine_builds(either_route, recipe):
    explanation = explain(either_route, recipe, target="cpu")
    with serve(either_route, recipe) as llm:
        built = built_layers(llm)
        (held_bytes,) = llm.apply_model(parameter_bytes)
    assert [(layer.name, layer.weight, layer.input, layer.kernel) for layer in explanation.layers] == built
    assert explanation.total_bytes == pytest.approx(held_bytes, rel=0.01)
    for layer in explanation.layers:
        for named in explain(either_route, recipe, target="cpu", layers=layer.shards).layers:
            assert (named.weight, named.input, named.kernel) == (layer.weight, layer.input, layer.kernel)


def test_the_log_has_one_table_with_each_fallback_and_dead_rule(qwen, log):
    with serve(qwen, MIXED | {"target": "sm80", "ignore": ["model.layers.0.mlp.dwon_proj"]}):
        pass
    (table,) = [message for message in log.messages if message.startswith("mixedq:")]
    rows = [line.split() for line in table.splitlines()]
    assert ["weight", "input", "kernel", "layers", "bytes"] in rows
    assert ["fp8_channel", "none", "cpu", "2", "131.2", "KiB"] in rows
    assert "fallback in 4 layers: fp8_g128: SM80 has no FP8 tensor cores" in table
    assert "matches no layer. The nearest name is 'model.layers.0.mlp.down_proj'" in log.text


@pytest.mark.parametrize("model_type", ["qwen3", "llama"])
@pytest.mark.parametrize("is_tied", [True, False])
def test_the_log_counts_a_tied_head_once(tmp_path, log, model_type, is_tied):
    model = write_model(tmp_path, model_type, tie_word_embeddings=is_tied, vocab_size=512, hidden_size=256)
    with serve(model, "fp8_channel"):
        pass
    (table,) = [message for message in log.messages if message.startswith("mixedq:")]
    rows = [line.split() for line in table.splitlines()]
    assert ["none", "none", "unquantized", "2", "256.0" if is_tied else "512.0", "KiB"] in rows


def test_one_rule_over_stored_changes_only_its_layers(qwen):
    with serve(qwen, {"weight": "stored", "dynamic": {r"+:.*\.o_proj": "fp8_block"}}) as llm:
        assert set(held_weights(llm)[0]) == {f"model.layers.{n}.self_attn.o_proj" for n in (0, 1)}


def test_dummy_weights_get_the_same_plan(qwen):
    recipe = EVERY_KIND | {"ignore": [r"re:model\.layers\.1\.self_attn.*"]}
    with serve(qwen, recipe) as llm:
        real = built_layers(llm)
    with serve(qwen, recipe, load_format="dummy") as llm:
        assert built_layers(llm) == real
        assert prompt_logprobs(llm, TOKENS).isfinite().all()


@pytest.mark.parametrize("scheme", ["fp8_tensor", "fp8_block"])
def test_a_small_shard_keeps_its_precision_beside_a_large_one(qwen, tmp_path, scheme):
    name = "model.layers.0.mlp.up_proj"
    folder = edited_copy(qwen, tmp_path / "model", lambda tensors: tensors[f"{name}.weight"].mul_(1e-5))
    original = load_file(folder / "model.safetensors")[f"{name}.weight"].float()
    with serve(folder, scheme) as llm:
        assert (held_weights(llm)[0][name] - original).norm() / original.norm() < 0.03


@pytest.mark.parametrize("model_type", ["gpt2", "phi3"])
def test_layers_that_are_fused_on_disk(tmp_path, model_type):
    folder = write_model(tmp_path, model_type)
    with serve(folder, "fp8_tensor", dtype="float16") as llm:
        (held,), logprobs = held_weights(llm), prompt_logprobs(llm, TOKENS)
    assert len(held) == 8
    assert mean_gap(logprobs, reference_logprobs(reference_with(folder, held), TOKENS)) < 0.003


@pytest.mark.slow
def test_the_compiled_model_gives_the_eager_answer(either_route):
    recipe = EVERY_KIND | {"target": "sm90"}
    with serve(either_route, recipe) as llm:
        eager = generate(llm, TOKENS, max_tokens=4).outputs[0].token_ids
    # vLLM traces with fullgraph=True, so any graph break fails the start.
    with serve(either_route, recipe, compilation_config={"mode": 3, "backend": "eager"}) as llm:
        assert llm.llm_engine.vllm_config.compilation_config.compilation_time > 0
        assert generate(llm, TOKENS, max_tokens=4).outputs[0].token_ids == eager
