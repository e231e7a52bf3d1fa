"""Routed experts in the real engine: quantized as they load, by rules that name them in any of their spellings."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engines import generate, prompt_logprobs
from tests.support.mixedq import edited_copy, fp8_rounded, held_weights, parameter_bytes, serve
from tests.support.models import random_token_ids, reference_logprobs, write_model
from tests.support.moe import experts_of, held_experts, reference_with_experts
from vllm_mixedq import explain

TOKENS = random_token_ids(24)
# Every token takes every expert, so that a rounding error cannot change its route.
FOUR = {"num_experts_per_tok": 4}
MODELS = {
    "qwen3_moe": FOUR | {"moe_intermediate_size": 160},
    "granitemoe": FOUR | {"num_local_experts": 4, "intermediate_size": 160, "tie_word_embeddings": True},
    "mixtral": FOUR | {"num_local_experts": 4},
    "gpt_oss": FOUR,
    "qwen2_moe": FOUR | {"num_experts": 4, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 128},
}
SPLIT = {
    "weight": "fp8_channel",
    "fused": "split",
    "dynamic": {
        r"+:.*experts\.1\.up_proj": "int4_g32",
        r"-:.*experts\.2\.": {},
        r"+:.*experts\.3\.down_proj": {"weight": "int8_g32", "hadamard": True},
    },
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: write_model(tmp_path_factory.mktemp(kind), kind, **settings) for kind, settings in MODELS.items()}


def gap(llm, folder):
    """To Transformers with the weights that the engine holds, and with the original ones."""
    logprobs = prompt_logprobs(llm, TOKENS)
    reference = reference_with_experts(folder, held_experts(llm)[0], held_weights(llm)[0])
    return [float((logprobs - reference_logprobs(model, TOKENS)).abs().mean()) for model in (reference, folder)]


@pytest.mark.parametrize("kind", MODELS)
def test_it_runs_the_weights_that_it_holds_and_explain_agrees(models, kind):
    recipe = {"weight": "fp8_block", "dynamic": {r"+:.*\.1\..*experts\.\d+\.down_proj": "int4_g32"}}
    with serve(models[kind], recipe, dtype="float16") as llm:
        to_held, to_original = gap(llm, models[kind])
        (held_bytes,), (held,) = llm.apply_model(parameter_bytes), held_experts(llm)
    assert to_held < 0.004 < to_original / 5
    explanation = explain(models[kind], recipe)
    weights = {layer.name: layer.weight for layer in explanation.layers if layer.name in held}
    assert list(weights.values()) == ["fp8_block", "fp8_block", "fp8_block", "int4_g32"]
    assert explanation.total_bytes == pytest.approx(held_bytes, rel=0.01)


def test_each_projection_of_each_expert_has_blocks_of_its_own(models):
    stack = load_file(f"{models['granitemoe']}/model.safetensors")
    stack = next(tensor for name, tensor in stack.items() if ".0." in name and tensor.shape == (4, 320, 128))
    with serve(models["granitemoe"], "fp8_block") as llm:
        held = held_experts(llm)[0]["model.layers.0.block_sparse_moe.experts.gate_up_proj"]
    expected = [torch.cat([fp8_rounded(half, 128, 128) for half in expert.chunk(2)]) for expert in stack]
    torch.testing.assert_close(held, torch.stack(expected), rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe"])
def test_split_runs_each_expert_as_written(models, kind):
    original = experts_of(models[kind])
    with serve(models[kind], SPLIT, dtype="float16") as llm:
        assert gap(llm, models[kind])[0] < 0.004
        gate_up = next(iter(held_experts(llm)[0].values()))
    errors = (gate_up - original["0", "gate_up_proj"]).unflatten(1, (2, -1)).square().mean((2, 3)).sqrt() * 128**0.5
    assert (errors[2] < 1e-3).all() and errors[1, 1] > 0.07
    assert all(0.015 < error < 0.035 for error in (*errors[0], errors[1, 0], *errors[3]))


def test_tokens_take_only_their_own_experts(tmp_path):
    folder = write_model(tmp_path, "qwen3_moe", num_experts=8, num_experts_per_tok=2)
    with serve(folder, SPLIT, dtype="float16") as llm:
        reference = reference_with_experts(folder, held_experts(llm)[0], held_weights(llm)[0])
        assert (prompt_logprobs(llm, TOKENS) - reference_logprobs(reference, TOKENS)).abs().median() < 0.004


def test_the_triton_kernel_gives_the_references_answer_for_a_gpu(tmp_path):
    folder = write_model(tmp_path, "qwen3_moe", num_hidden_layers=1, **FOUR)
    answers = {}
    for kernel, target in (("triton", "sm90"), ("reference", "sm90"), ("reference", "sm80")):
        recipe = {
            "weight": "stored",
            "target": target,
            "dynamic": {"+:.*experts": {"weight": "fp8_block", "kernel": kernel}},
        }
        with serve(folder, recipe, dtype="float16") as llm:
            answers[kernel, target] = prompt_logprobs(llm, TOKENS[:9])
    difference, input_rounding = ((answers["triton", "sm90"] - answers[key]).abs().mean() for key in list(answers)[1:])
    assert difference < input_rounding / 3


@pytest.mark.slow
def test_it_traces_as_one_graph(models):
    with serve(models["qwen3_moe"], SPLIT) as llm:
        eager = generate(llm, TOKENS, max_tokens=4).outputs[0].token_ids
    with serve(models["qwen3_moe"], SPLIT, compilation_config={"mode": 3, "backend": "eager"}) as llm:
        assert llm.llm_engine.vllm_config.compilation_config.compilation_time > 0
        assert generate(llm, TOKENS, max_tokens=4).outputs[0].token_ids == eager


def test_dummy_weights_get_the_same_plan(models):
    sizes = []
    for load_format in ("auto", "dummy"):
        with serve(models["granitemoe"], SPLIT, load_format=load_format) as llm:
            sizes += llm.apply_model(parameter_bytes)
            assert prompt_logprobs(llm, TOKENS).isfinite().all()
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("recipe", ["fp8_block", "none"])
def test_a_damaged_expert_is_named(models, tmp_path, recipe):
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    folder = edited_copy(models["qwen3_moe"], tmp_path / "nan", lambda tensors: tensors[name][3].fill_(torch.nan))
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts.* holds NaN"), serve(folder, recipe):
        pass
    folder = edited_copy(models["qwen3_moe"], tmp_path / "missing", lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match=f"'{name}' is missing"), serve(folder, recipe):
        pass


@pytest.mark.parametrize(
    ("kind", "recipe", "message"),
    [
        ("gpt_oss", SPLIT, "interleaves the rows of gate and up"),
        ("qwen3_moe", SPLIT | {"fused": "error"}, r"experts\.1\.up_proj gets int4_g32.*`fused: split`"),
    ],
)
def test_what_cannot_run_is_refused_by_name(models, kind, recipe, message):
    with pytest.raises(ValueError, match=message), serve(models[kind], recipe):
        pass
