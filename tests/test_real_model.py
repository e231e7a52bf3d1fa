"""Real models with the example recipes, served and offline."""

import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.engines import start_engine
from tests.support.mixedq import built_layers
from tests.support.processes import QUESTION, SMOLLM2, mixedq_gauges, running_server, user_environment
from vllm_mixedq import explain
from vllm_mixedq.engine.metrics import recipe_hash
from vllm_mixedq.recipes.parsing import load_recipe

EXAMPLES = Path(__file__).parents[1] / "examples"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}
OFFLINE = f"""
import json, sys
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM({SMOLLM2!r}, quantization="mixedq", hf_overrides={{"mixedq": sys.argv[1]}}, max_model_len=256)
    answers = llm.chat([{QUESTION!r}] * 8, SamplingParams(temperature=0, max_tokens=12))
    print("ANSWERS", json.dumps([answer.outputs[0].text for answer in answers]))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with running_server(SMOLLM2, ["--hf-overrides.mixedq", EXAMPLES / "mixed.yaml"], log) as client:
        yield client, log


def chat(client, country, stream):
    messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
    reply = client.chat.completions.create(
        model=SMOLLM2, messages=messages, temperature=0, max_tokens=12, stream=stream
    )
    if not stream:
        return reply.choices[0].message.content
    return "".join(chunk.choices[0].delta.content or "" for chunk in reply)


def complete(client, country, stream):
    prompt = f"The capital of Spain is Madrid. The capital of {country} is"
    reply = client.completions.create(model=SMOLLM2, prompt=prompt, temperature=0, max_tokens=4, stream=stream)
    return "".join(chunk.choices[0].text for chunk in (reply if stream else [reply]))


@pytest.mark.parametrize("ask", [chat, complete])
def test_eight_requests_at_once_streamed_and_not(server, ask):
    requests = [(country, stream) for country in CAPITALS for stream in (False, True)]
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = list(pool.map(lambda request: ask(server[0], *request), requests))
    for (country, _), answer in zip(requests, answers, strict=True):
        assert CAPITALS[country] in answer


def test_the_server_logs_what_it_runs(server):
    rows = [line.split()[-6:-2] for line in server[1].read_text().splitlines()]
    assert ["fp8_block", "none", "cpu", "84"] in rows and ["fp8_channel", "none", "cpu", "28"] in rows


def test_metrics_name_the_recipe_its_bits_and_its_kernels(server):
    gauges = mixedq_gauges(server[0])
    ((labels, value),) = gauges.pop("recipe_info")
    assert value == 1 and labels.pop("served_by") == "mixedq"
    assert labels == {"model_name": SMOLLM2, "recipe_hash": recipe_hash(load_recipe(EXAMPLES / "mixed.yaml"))}

    layers = explain(SMOLLM2, EXAMPLES / "mixed.yaml").layers
    kernels = {own.pop("kernel"): count for own, count in gauges["kernel_layers"]}
    assert kernels == Counter(layer.kernel for layer in layers) and kernels["cpu"] == 84 + 28
    assert gauges["fallback_layers"] == [(labels, len({layer.name for layer in layers if layer.fallbacks}))]
    num_weights = 30 * 576 * (576 + 192 + 192 + 576 + 3 * 1536)
    num_bytes = sum(layer.bytes for layer in layers if ".layers." in layer.name)
    assert gauges["bits_per_weight"] == [(labels, pytest.approx(8 * num_bytes / num_weights))]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_offline_with_a_worker_process(method, tmp_path):
    (tmp_path / "script.py").write_text(OFFLINE)
    command = [sys.executable, "script.py", EXAMPLES / "mixed.yaml"]
    environment = user_environment(VLLM_WORKER_MULTIPROC_METHOD=method)
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    answers = json.loads(run.stdout.partition("ANSWERS")[2].splitlines()[0])
    assert len(answers) == 8 and all("Paris" in answer for answer in answers)


@pytest.mark.slow
def test_many_schemes_and_a_split_qkv():
    from vllm import SamplingParams

    overrides = {"mixedq": str(EXAMPLES / "many-schemes.yaml")}
    with start_engine(SMOLLM2, quantization="mixedq", hf_overrides=overrides, max_model_len=256) as llm:
        built = built_layers(llm)
        (answer,) = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=8))
    assert "Paris" in answer.outputs[0].text
    assert len({layer[1] for layer in built} - {"none"}) >= 5
    assert len([layer for layer in built if layer[0] == "model.layers.5.self_attn.qkv_proj"]) == 3


@pytest.mark.slow
def test_granite_is_served_with_experts_in_two_precisions(tmp_path):
    arguments = ["--hf-overrides.mixedq", EXAMPLES / "moe.yaml", "--max-model-len", 256]
    with running_server(GRANITE, arguments, tmp_path / "log") as client:
        reply = client.chat.completions.create(model=GRANITE, messages=QUESTION, temperature=0, max_tokens=12)
    assert "Paris" in reply.choices[0].message.content
    rows = [line.split()[-6:-2] for line in (tmp_path / "log").read_text().splitlines()]
    assert ["fp8_block", "none", "cpu", "80"] in rows and ["int4_g32", "none", "cpu", "16"] in rows
