"""The memory model against the real engine, started with the flags of the serve line."""

import shlex
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from vllm import SamplingParams

from tests.support.architectures import write_architecture
from tests.support.engines import start_engine
from tests.support.memory import arguments_of, inspecting_in_process, recipe_with
from tests.support.models import random_token_ids
from tests.support.processes import running_server
from vllm_mixedq import explain
from vllm_mixedq.engine.tools.memory import MemoryModel
from vllm_mixedq.schemes.deployment import read_deployment

pytestmark = pytest.mark.slow

CONTEXT, USERS, NEW_TOKENS = 2500, 3, 8
_FOUR = {"num_hidden_layers": 4}
_WINDOWS = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 100}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
MIX = {0: "nvfp4", 1: "fp8", 2: "none", 3: "int8_per_token_head"}
CASES = {
    "dense": ("qwen3", _FOUR, MIX),
    "sliding": ("qwen3", _FOUR | _WINDOWS | {"use_sliding_window": True}, MIX),
    "mla": ("deepseek_v3", {}, {0: "fp8", 1: "fp8"}),
    "hybrid": ("qwen3_5_text", _FOUR | _HYBRID, {1: "int4_per_token_head", 3: "fp8"}),
    "hybrid-one-type": ("qwen3_5_text", _FOUR | _HYBRID, {1: "nvfp4", 3: "nvfp4"}),
}


def full_requests():
    return [random_token_ids(CONTEXT - NEW_TOKENS, seed) for seed in range(USERS)]


def case_of(name, folder, **flags):
    model_type, shape, types = CASES[name]
    model = write_architecture(folder, model_type, max_position_embeddings=CONTEXT, **shape)
    with inspecting_in_process():
        memory = MemoryModel(model, read_deployment(gpu="cpu:1GiB", context=CONTEXT, users=USERS, **flags))
    assert memory.cache_layers == sorted(types)
    return memory, types, *arguments_of(memory.serve_line(model, recipe_with(types), types))


@pytest.mark.parametrize("name", CASES)
def test_the_engine_holds_the_predicted_tokens_and_users(tmp_path, name):
    memory, types, model, arguments = case_of(name, tmp_path)
    with start_engine(model, skip_tokenizer_init=True, **arguments) as llm:
        cache = llm.llm_engine.vllm_config.cache_config
        held = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        predicted = memory.capacity(types, arguments["kv_cache_memory_bytes"])
        assert predicted == (USERS, USERS * CONTEXT)
        # vLLM's figure counts the null block too.
        assert cache.kv_cache_size_tokens * held / cache.num_gpu_blocks == pytest.approx(predicted.tokens, abs=1)
        assert 0.98 * cache.kv_cache_size_tokens < predicted.tokens <= cache.kv_cache_size_tokens

        engine, most_running = llm.llm_engine, 0
        scheduler = engine.engine_core.engine_core.scheduler
        params = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False)
        for number, prompt in enumerate(full_requests()):
            engine.add_request(str(number), {"prompt_token_ids": prompt}, params)
        requests = list(scheduler.requests.values())
        while engine.has_unfinished_requests():
            engine.step()
            most_running = max(most_running, len(scheduler.running))
        assert most_running == USERS and [request.num_preemptions for request in requests] == [0] * USERS


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "flags"), [("sliding", {}), ("hybrid", {}), ("mla", {"expert_parallel": True})])
def test_two_ranks_hold_the_predicted_tokens(tmp_path, name, flags):
    _, _, model, arguments = case_of(name, tmp_path, tp=2, **flags)
    with start_engine(model, skip_tokenizer_init=True, **arguments) as llm:
        cache = llm.llm_engine.vllm_config.cache_config
    usable = cache.kv_cache_size_tokens * (1 - 1 / cache.num_gpu_blocks)
    assert usable == pytest.approx(USERS * CONTEXT, abs=1)


@pytest.mark.exhaustive
def test_the_line_that_explain_prints_starts_a_server_that_preempts_no_one(tmp_path):
    model_type, shape, types = CASES["sliding"]
    model = write_architecture(tmp_path / "a model", model_type, max_position_embeddings=CONTEXT, **shape)
    report = explain(model, recipe_with(types), gpu="cpu:1GiB", context=CONTEXT, users=USERS)
    _, _, served, *flags = shlex.split(report.deployment.serve)
    with running_server(served, flags, tmp_path / "log") as client, ThreadPoolExecutor(USERS) as pool:
        options = {"model": served, "max_tokens": NEW_TOKENS, "extra_body": {"ignore_eos": True}}
        replies = list(pool.map(lambda prompt: client.completions.create(prompt=prompt, **options), full_requests()))
        with urllib.request.urlopen(str(client.base_url.join("/metrics")), timeout=30) as reply:
            lines = reply.read().decode().splitlines()
    assert [reply.usage.total_tokens for reply in replies] == [CONTEXT] * USERS
    assert [line.split()[-1] for line in lines if line.startswith("vllm:num_preemptions_total")] == ["0.0"]
