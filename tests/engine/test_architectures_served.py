"""Latent attention, hybrid and pooling models give what Transformers does with the same rounded weights."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModel

from tests.support.architectures import FP8_CHANNEL, HALF_TOLERANCE, round_to_fp8, write_architecture, write_headless
from tests.support.batches import generate_batch, mean_error
from tests.support.mixedq import serve
from tests.support.models import load_reference, random_token_ids
from tests.support.processes import running_server

PROMPTS = [random_token_ids(length, length) for length in (1, 20, 300)]


@pytest.mark.parametrize(
    ("model_type", "singled_out"),
    [("deepseek_v3", []), ("deepseek_v3", ["kv_b_proj"]), ("qwen3_next", []), ("qwen3_5_text", [])],
    ids=str,
)
def test_prompts_and_decoding_match(tmp_path, model_type, singled_out):
    folder = write_architecture(tmp_path, model_type)
    recipe = FP8_CHANNEL | {"dynamic": {rf"+:.*\.{leaf}": "fp8_channel" for leaf in singled_out}}
    with serve(folder, recipe, dtype="float16", max_model_len=128, max_num_batched_tokens=80) as llm:
        outputs = generate_batch(llm, [1, 30, 100], prompt_logprobs=0)
    assert mean_error(outputs, round_to_fp8(load_reference(folder), singled_out=singled_out)) < HALF_TOLERANCE
    # It is wrong to leave out the rounding, or only `kv_b_proj`'s.
    wrong = round_to_fp8(load_reference(folder)) if singled_out else load_reference(folder)
    assert mean_error(outputs, wrong) > 2 * HALF_TOLERANCE


@torch.no_grad()
def embedding_error(embeddings, model, token):
    expected = torch.stack([model(torch.tensor([prompt])).last_hidden_state[0, token] for prompt in PROMPTS])
    return (torch.tensor(embeddings) - torch.nn.functional.normalize(expected)).norm(dim=1).max()


def assert_embeddings_match(embeddings, folder, token):
    model = AutoModel.from_pretrained(folder, dtype=torch.float32)
    assert embedding_error(embeddings, model, token) > 0.02
    assert embedding_error(embeddings, round_to_fp8(model), token) < 0.004


@pytest.mark.parametrize(
    ("write", "model_type", "token"),
    [
        (write_architecture, "qwen3", -1),
        (write_headless, "qwen3", -1),
        (write_headless, "bert", 0),
    ],
    ids=["qwen3 with its head", "qwen3", "bert"],
)
def test_embeddings_match(tmp_path, write, model_type, token):
    folder = write(tmp_path, model_type)
    with serve(
        folder, FP8_CHANNEL, dtype="float16", runner="pooling", max_model_len=512, skip_tokenizer_init=False
    ) as llm:
        outputs = llm.embed([{"prompt_token_ids": prompt} for prompt in PROMPTS], use_tqdm=False)
    assert_embeddings_match([output.outputs.embedding for output in outputs], folder, token)


@pytest.mark.parametrize(
    ("recipe", "ignored"),
    [
        (FP8_CHANNEL | {"ignore": ["attention.self"]}, ["attention.self"]),
        ({"weight": "none", "dynamic": {r"+:.*\.attention\.self\.": "fp8_channel"}}, ["dense"]),
    ],
    ids=["left out", "singled out"],
)
def test_a_layer_with_a_wrong_prefix_runs_as_its_real_name_says(tmp_path, recipe, ignored):
    """vLLM builds BERT's `attention.self` under the prefix `attention.output`."""
    folder = write_headless(tmp_path, "bert")
    with serve(folder, recipe, dtype="float16", runner="pooling", max_model_len=512, skip_tokenizer_init=False) as llm:
        outputs = llm.embed([{"prompt_token_ids": prompt} for prompt in PROMPTS], use_tqdm=False)
    embeddings = [output.outputs.embedding for output in outputs]
    right, none, every = (AutoModel.from_pretrained(folder, dtype=torch.float32) for _ in range(3))
    assert embedding_error(embeddings, round_to_fp8(right, ignored), 0) < 0.004
    assert min(embedding_error(embeddings, wrong, 0) for wrong in (none, round_to_fp8(every))) > 0.01


@pytest.mark.slow
def test_the_server_embeds(tmp_path):
    folder = write_headless(tmp_path / "model", "bert")
    arguments = ["--hf-overrides.mixedq", "fp8_channel", "--dtype", "float16"]
    with running_server(folder, arguments, tmp_path / "log") as client:
        answer = client.embeddings.create(model=folder, input=PROMPTS)
    assert_embeddings_match([item.embedding for item in answer.data], folder, 0)


@pytest.mark.slow
def test_a_process_that_explained_a_hybrid_model_can_then_run_it(tmp_path):
    script = (
        "import sys, vllm_mixedq; from tests.support.mixedq import serve; from tests.support.engines import generate\n"
        "vllm_mixedq.explain(sys.argv[1])\n"
        "with serve(sys.argv[1]) as llm: print('TOKENS', len(generate(llm, [1, 2], max_tokens=3).outputs[0].token_ids))"
    )
    command = [sys.executable, "-c", script, write_architecture(tmp_path, "qwen3_next")]
    assert "TOKENS 3" in subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
