"""Embeddings and output heads that a rule singles out, tied or not."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.architectures import write_architecture
from tests.support.engines import generate, prompt_logprobs
from tests.support.mixedq import fp8_rounded, parameter_bytes, serve
from tests.support.models import load_reference, random_token_ids, reference_logprobs, write_model
from vllm_mixedq import explain

TOKENS = random_token_ids(24)
EMBEDDING, HEAD, BOTH = "+:.*(embed_tokens|wte)", "+:lm_head", "+:.*(embed_tokens|wte|lm_head)"


def recipe_for(rule, weight="fp8_channel"):
    return {"weight": "stored", "dynamic": {rule: weight}}


def with_rounded_vocabulary(folder, rule):
    model = load_reference(folder)
    for layer, its_rule in ((model.get_input_embeddings(), EMBEDDING), (model.get_output_embeddings(), HEAD)):
        values = layer.weight.data
        layer.weight = torch.nn.Parameter(fp8_rounded(values, 1, 128) if rule in (its_rule, BOTH) else values)
    return model


@pytest.mark.parametrize(
    ("kind", "is_tied", "rule"),
    [
        ("qwen3", False, BOTH),
        ("qwen3", True, BOTH),
        ("qwen3", True, HEAD),
        ("qwen3", True, EMBEDDING),
        ("llama", True, BOTH),
        ("gpt2", True, BOTH),
        # vLLM builds these embeddings, and gpt-oss's head, with no quantization config.
        ("gpt_oss", False, BOTH),
        ("qwen3_5_text", False, BOTH),
        ("qwen3_5_text", True, BOTH),
    ],
)
def test_each_runs_as_its_own_rule_says(tmp_path, log, kind, is_tied, rule):
    # The vocabulary is padded to 384 rows.
    folder = write_architecture(tmp_path, kind, tie_word_embeddings=is_tied, vocab_size=330)
    with serve(folder, recipe_for(rule), dtype="float16") as llm:
        logprobs, (held_bytes,) = prompt_logprobs(llm, TOKENS), llm.apply_model(parameter_bytes)
        llm.collective_rpc("reload_weights")
        assert torch.equal(prompt_logprobs(llm, TOKENS), logprobs)
    gaps = [
        (logprobs - reference_logprobs(m, TOKENS)).abs().mean() for m in (with_rounded_vocabulary(folder, rule), folder)
    ]
    assert gaps[0] < 0.003 < gaps[1] / 3
    explanation = explain(folder, recipe_for(rule))
    assert explanation.total_bytes == pytest.approx(held_bytes, rel=0.02)
    (head,) = (layer for layer in explanation.layers if layer.name == "lm_head")
    assert (head.bytes == 0) == (is_tied and rule == BOTH)
    assert ("each holds a copy" in log.text) == (is_tied and rule == EMBEDDING)


@pytest.mark.parametrize("weight", ["int4_g32_zp", {"weight": "nvfp4", "hadamard": True}])
def test_a_lookup_gives_the_rows_of_the_dequantized_weight(tmp_path, weight):
    def rows_and_weight(model):
        layer = model.model.embed_tokens
        return layer(torch.tensor([[7, 0], [319, 7]])), layer.quant_method.dequantize_weight(layer)

    folder = write_model(tmp_path)
    with serve(folder, recipe_for(EMBEDDING, weight)) as llm:
        ((rows, values),) = llm.apply_model(rows_and_weight)
    torch.testing.assert_close(rows, values[torch.tensor([[7, 0], [319, 7]])].bfloat16())
    original = load_file(f"{folder}/model.safetensors")["model.embed_tokens.weight"]
    assert 0.02 < (values - original).norm() / original.norm() < 0.12


@pytest.mark.slow
def test_a_shared_weight_traces(tmp_path):
    folder, answers = write_model(tmp_path, tie_word_embeddings=True), []
    for compilation in ({"mode": 0}, {"mode": 3, "backend": "eager"}):
        with serve(folder, recipe_for(BOTH), compilation_config=compilation) as llm:
            answers.append(generate(llm, TOKENS, max_tokens=4).outputs[0].token_ids)
    assert answers[0] == answers[1]
