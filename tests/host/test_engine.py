"""How an engine starts: its defaults, its processes, compilation, and what is refused."""

import os
import subprocess
import sys
import time

import pytest
import torch
from transformers import DeepseekV2Config, GPT2Config, Mamba2Config, NemotronHConfig
from vllm.config import CompilationMode

from tests.support.engines import generate, prompt_logprobs, start_engine
from tests.support.models import random_token_ids, reference_distributions, reference_logprobs, write_model

TOKEN_IDS = random_token_ids(40)
# A block of 16 tokens: 2 layers of keys and values, each with 2 heads of 32 bfloat16 numbers.
BLOCK_BYTES = 16 * 2 * 2 * 2 * 32 * 2


def assert_matches_transformers(llm, folder):
    torch.testing.assert_close(
        prompt_logprobs(llm, TOKEN_IDS), reference_logprobs(folder, TOKEN_IDS), atol=1e-4, rtol=0
    )
    generated = list(generate(llm, TOKEN_IDS, max_tokens=6).outputs[0].token_ids)
    assert generated == reference_distributions(folder, TOKEN_IDS + generated)[-7:-1].argmax(1).tolist()


def seconds_to_decode(llm):
    start = time.perf_counter()
    generate(llm, TOKEN_IDS, max_tokens=30)
    return time.perf_counter() - start


def worker_threads(llm):
    return llm.collective_rpc(lambda worker: torch.get_num_threads())


def test_defaults_are_eager_and_modest(qwen3):
    threads = torch.get_num_threads()
    with start_engine(qwen3) as llm:
        config = llm.llm_engine.vllm_config
        assert config.compilation_config.mode == CompilationMode.NONE
        assert 512 < config.cache_config.num_gpu_blocks * config.cache_config.block_size < 20 * 512
        assert worker_threads(llm) == [min(threads, len(os.sched_getaffinity(0)))]


def test_the_default_cache_holds_one_long_request_of_mixed_layers(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_mixedq.host.resources.DEFAULT_CACHE_BYTES", 1)
    folder = write_model(tmp_path, "gemma2", sliding_window=24, num_hidden_layers=5)
    with start_engine(folder) as llm:
        assert len(generate(llm, random_token_ids(500), max_tokens=12).outputs[0].token_ids) == 12


def test_an_explicit_cache_size_wins(qwen3):
    with start_engine(qwen3, block_size=16, kv_cache_memory_bytes=50 * BLOCK_BYTES) as llm:
        assert llm.llm_engine.vllm_config.cache_config.num_gpu_blocks == 50


def test_a_cache_larger_than_memory_is_refused(qwen3):
    with pytest.raises(ValueError, match="GiB is free"), start_engine(qwen3, kv_cache_memory_bytes=1 << 50):
        pass


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_forked_ranks_match_and_keep_pace(qwen3, monkeypatch, split):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    threads = torch.get_num_threads()
    with start_engine(qwen3, dtype="float32") as llm:
        one_rank = seconds_to_decode(llm)
    with start_engine(qwen3, dtype="float32", **{split: 2}) as llm:
        assert_matches_transformers(llm, qwen3)
        assert sum(worker_threads(llm)) <= max(2, threads)
        assert min(seconds_to_decode(llm) for _ in range(2)) < 30 * one_rank


@pytest.mark.slow
def test_a_spawned_worker_matches(qwen3, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    # This makes vLLM believe that Triton works.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with start_engine(qwen3, dtype="float32", distributed_executor_backend="mp") as llm:
        assert_matches_transformers(llm, qwen3)
        only_best = generate(llm, TOKEN_IDS, temperature=1.0, top_k=1).outputs[0].token_ids
        assert only_best == generate(llm, TOKEN_IDS).outputs[0].token_ids
        (is_spawned,) = llm.collective_rpc(lambda worker: "--multiprocessing-fork" in sys.orig_argv)
        assert is_spawned


@pytest.mark.slow
def test_a_plain_script_forks_after_using_openmp(qwen3, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch\n"
        "from vllm import LLM, SamplingParams\n"
        "torch.ones(1 << 22).sin()\n"
        f"llm = LLM({qwen3!r}, dtype='float32')\n"
        f"output = llm.generate({{'prompt_token_ids': {TOKEN_IDS}}}, SamplingParams(temperature=0))\n"
        "print('first token', output[0].outputs[0].token_ids[0], 'end')\n"
    )
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    log = subprocess.check_output(
        [sys.executable, script], env=environment, stderr=subprocess.STDOUT, text=True, timeout=300
    )
    assert f"first token {reference_distributions(qwen3, TOKEN_IDS)[-1].argmax()} end" in log
    assert log.count("No accelerator was found") == 1
    assert not [phrase for phrase in ("tcmalloc", "libiomp", "disabled by user") if phrase in log]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "mode"),
    [("llama", CompilationMode.DYNAMO_TRACE_ONCE), ("qwen3_moe", CompilationMode.VLLM_COMPILE)],
)
def test_compilation_is_honoured(tmp_path, model_type, mode):
    folder = write_model(tmp_path, model_type)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with start_engine(folder, dtype="float32", compilation_config={"mode": mode, "backend": "eager"}) as llm:
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1
        assert_matches_transformers(llm, folder)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"kv_cache_dtype": "nvfp4_4over6"}, "a KV cache in nvfp4_4over6"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative decoding by ngram"),
        ({"enable_lora": True, "compilation_config": {"mode": 3}}, "LoRA in a compiled model"),
        ({"all2all_backend": "deepep_low_latency"}, "the deepep_low_latency exchange"),
        ({"attention_backend": "FLASH_ATTN"}, "a choice of attention backend"),
        ({"cpu_offload_gb": 1}, "weight offloading"),
        ({"hf_overrides": {"is_causal": False}}, "attention that is not causal"),
    ],
)
def test_options_are_refused_by_name(qwen3, arguments, name):
    with pytest.raises(ValueError, match=f"does not implement {name}"), start_engine(qwen3, **arguments):
        pass


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (Mamba2Config(architectures=["Mamba2ForCausalLM"]), "Mamba"),
        (NemotronHConfig(architectures=["NemotronHForCausalLM"]), "Mamba"),
    ],
)
def test_models_are_refused_by_name(tmp_path, config, name):
    config.save_pretrained(tmp_path)
    refused = pytest.raises(ValueError, match=f"does not implement {name}")
    with refused, start_engine(tmp_path, skip_tokenizer_init=True):
        pass


@pytest.mark.parametrize(
    "config",
    [
        GPT2Config(architectures=["GPT2LMHeadModel"], n_layer=1),
        DeepseekV2Config(architectures=["DeepseekV2ForCausalLM"], num_hidden_layers=1, num_experts_per_tok=2),
    ],
    ids=["gpt2", "deepseek"],
)
def test_any_model_can_be_built_on_the_meta_device(tmp_path, monkeypatch, config):
    from vllm import EngineArgs
    from vllm.config import LoadConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import (
        cleanup_dist_env_and_memory,
        init_distributed_environment,
        initialize_model_parallel,
    )
    from vllm.model_executor.model_loader.utils import initialize_model

    monkeypatch.delenv("MIXEDQ_HOST")
    config.save_pretrained(tmp_path)
    arguments = EngineArgs(str(tmp_path), skip_tokenizer_init=True)
    with pytest.raises(ValueError, match="found no accelerator"):
        arguments.create_engine_config()

    vllm_config = VllmConfig(model_config=arguments.create_model_config(), load_config=LoadConfig(device="meta"))
    try:
        with set_current_vllm_config(vllm_config):
            init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
            initialize_model_parallel()
            with torch.device("meta"):
                model = initialize_model(vllm_config)
    finally:
        cleanup_dist_env_and_memory()
    assert model.lm_head.weight.is_meta
