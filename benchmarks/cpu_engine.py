"""How fast does the real engine load and run a 1B model on a CPU, against 16 bits and against llama.cpp?

The model has Llama-3.2-1B's sizes, Qwen3's layers and random weights. The engines take turns.
"""

import argparse
import functools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import llama_cpp_bench
import torch
from common import print_row, save
from torch import Tensor

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", MIXEDQ_HOST="on", VLLM_NO_USAGE_STATS="1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

CONFIG: dict[str, Any] = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
TINY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
# Each weight, and llama.cpp's type of the same size: 8.5 and 4.5 bits.
RECIPES = {"none": None, "fp8_block": None, "int8_g32": "Q8_0", "int4_g32": "Q4_0"}
PROMPT_TOKENS = 64
BATCH_REQUESTS = 16
# Enough steps for the host to record one and check it.
WARM_UP_TOKENS = 10


class Seconds(NamedTuple):
    """One turn of an engine."""

    prompt: float
    token: float
    batch_step: float | None
    """A step of `BATCH_REQUESTS` requests. It is taken only where there is a rival."""


def random_tensors(config: dict[str, Any]) -> dict[str, Tensor]:
    from transformers import AutoConfig, AutoModel

    with torch.device("meta"):
        shapes = {name: p.shape for name, p in AutoModel.from_config(AutoConfig.for_model(**config)).named_parameters()}
    noise = (torch.randn(1 << 20) * 0.02).bfloat16()
    return {
        f"model.{name}": noise.repeat(shape.numel() // len(noise) + 1)[: shape.numel()].view(shape)
        if len(shape) == 2
        else torch.ones(shape, dtype=torch.bfloat16)
        for name, shape in shapes.items()
    }


def write_models(folder: Path, config: dict[str, Any], kinds: list[str]) -> dict[str, Path]:
    """Write the checkpoint, and return llama.cpp's file of each kind. Those of an earlier run are kept."""
    from safetensors.torch import save_file

    files, described = {kind: folder / f"{kind}.gguf" for kind in kinds}, folder / "config.json"
    if described.exists() and json.loads(described.read_text()) != config:
        raise SystemExit(f"{folder} holds another model. Give --work an empty folder.")
    if described.exists() and all(file.exists() for file in files.values()):
        return files
    folder.mkdir(parents=True, exist_ok=True)
    tensors = random_tensors(config)
    save_file(tensors, folder / "model.safetensors")
    if kinds:
        llama_cpp_bench.write_gguf(folder / "bf16.gguf", config, tensors)
        files = {kind: llama_cpp_bench.quantize(folder / "bf16.gguf", kind) for kind in kinds}
        (folder / "bf16.gguf").unlink()
    described.write_text(json.dumps(config))
    return files


def start(folder: Path, weight: str) -> Any:
    from vllm import LLM

    recipe = {"weight": weight, "input": "none", "dynamic": {r"+:.*(embed_tokens|lm_head)": {}}}
    options = {} if weight == "none" else {"quantization": "mixedq", "hf_overrides": {"mixedq": recipe}}
    sizes = {"max_model_len": 512, "kv_cache_memory_bytes": 64 << 20, "enable_prefix_caching": False}
    return LLM(str(folder), skip_tokenizer_init=True, **sizes, **options)


def timed_start(folder: Path, weight: str) -> tuple[Any, float]:
    """Return the engine, and the seconds that it took to build the model, read its weights and prepare them."""
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    load_model, seconds = BaseModelLoader.load_model, []

    def timed(*arguments: Any, **keywords: Any) -> Any:
        before = time.perf_counter()
        model = load_model(*arguments, **keywords)
        seconds.append(time.perf_counter() - before)
        return model

    with mock.patch.object(BaseModelLoader, "load_model", timed):
        return start(folder, weight), seconds[0]


def generation_seconds(llm: Any, num_requests: int, prompt_tokens: int, new_tokens: int) -> float:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    prompts = [{"prompt_token_ids": list(range(first, first + prompt_tokens))} for first in range(num_requests)]
    before = time.perf_counter()
    llm.generate(prompts, sampling, use_tqdm=False)
    return time.perf_counter() - before


def our_turn(llm: Any, tokens: int, batch_tokens: int) -> Seconds:
    """Time what llama.cpp's benchmarks do. Ours includes scheduling and sampling, which they leave out."""
    return Seconds(
        prompt=generation_seconds(llm, 1, PROMPT_TOKENS, 1),
        token=generation_seconds(llm, 1, 1, tokens) / tokens,
        batch_step=generation_seconds(llm, BATCH_REQUESTS, 1, batch_tokens) / batch_tokens if batch_tokens else None,
    )


def llama_cpp_turn(file: Path, tokens: int, batch_tokens: int) -> Seconds:
    threads = torch.get_num_threads()
    prompt, token = llama_cpp_bench.bench(file, PROMPT_TOKENS, tokens, threads)
    return Seconds(prompt, token, llama_cpp_bench.batched_bench(file, BATCH_REQUESTS, batch_tokens, threads))


def start_each(folder: Path, num_restarts: int) -> tuple[dict[str, Any], dict[str, list[float]]]:
    """Return each recipe's engine, and the seconds of its loads. The first of them checks and times the kernels."""
    engines: dict[str, Any] = {}
    loads: dict[str, list[float]] = {weight: [] for weight in RECIPES}
    for _ in range(1 + num_restarts):
        for weight in RECIPES:
            if weight in engines:
                engines.pop(weight).llm_engine.engine_core.shutdown()
            engines[weight], seconds = timed_start(folder, weight)
            loads[weight].append(seconds)
    return engines, loads


def measure(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    if reason := llama_cpp_bench.why_missing():
        print(f"llama.cpp is left out: {reason}")
    turns: dict[str, Callable[[], Seconds]] = {}
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, VLLM_CACHE_ROOT=f"{scratch}/cache"):
        folder, kinds = arguments.work or Path(scratch), [] if reason else list(filter(None, RECIPES.values()))
        files = write_models(folder, CONFIG | (TINY if arguments.tiny else {}), kinds)
        engines, loads = start_each(folder, arguments.loads)
        for weight, llm in engines.items():
            sizes = arguments.tokens, arguments.batch_tokens if (kind := RECIPES[weight]) else 0
            turns[weight] = functools.partial(our_turn, llm, *sizes)
            # llama.cpp's tools warm up too.
            our_turn(llm, WARM_UP_TOKENS, WARM_UP_TOKENS if kind else 0)
            if kind in files:
                turns[f"llama.cpp {kind}"] = functools.partial(llama_cpp_turn, files[kind], *sizes)
        rounds = [{name: run() for name, run in turns.items()} for _ in range(arguments.requests)]
    medians = {name: median_of([one[name] for one in rounds]) for name in turns}
    return [speeds_of(name, medians) | load_times_of(name, loads) for name in turns]


def median_of(turns: list[Seconds]) -> Seconds:
    prompts, tokens, steps = zip(*turns, strict=True)
    return Seconds(statistics.median(prompts), statistics.median(tokens), steps[0] and statistics.median(steps))


def speeds_of(name: str, medians: dict[str, Seconds]) -> dict[str, Any]:
    own = medians[name]
    row = {"engine": name, "tokens_per_s": round(1 / own.token, 1)}
    row["speedup_over_16_bits"] = round(medians["none"].token / own.token, 2)
    row["prompt_tokens_per_s"] = round(PROMPT_TOKENS / own.prompt, 1)
    if own.batch_step:
        row["batch_tokens_per_s"] = round(BATCH_REQUESTS / own.batch_step, 1)
    if peer := medians.get(f"llama.cpp {RECIPES.get(name)}"):
        row["speedup_over_llama_cpp"] = round(peer.token / own.token, 2)
        row["prompt_speedup_over_llama_cpp"] = round(peer.prompt / own.prompt, 2)
        if peer.batch_step and own.batch_step:
            row["batch_speedup_over_llama_cpp"] = round(peer.batch_step / own.batch_step, 2)
    return row


def load_times_of(name: str, loads: dict[str, list[float]]) -> dict[str, float]:
    if name not in loads:
        return {}
    own, in_16_bits = (statistics.median(loads[weight][1:] or loads[weight]) for weight in (name, "none"))
    return {
        "first_load_seconds": round(loads[name][0], 2),
        "load_seconds": round(own, 2),
        "load_time_ratio": round(own / in_16_bits, 2),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, default=32, help="new tokens in a request")
    parser.add_argument("--batch-tokens", type=int, default=8, help=f"the same, for {BATCH_REQUESTS} requests at once")
    parser.add_argument("--requests", type=int, default=5, help="timed turns of each engine")
    parser.add_argument("--loads", type=int, default=3, help="timed starts of each engine after its first")
    parser.add_argument("--work", type=Path, help="a folder that keeps the models for later runs")
    parser.add_argument("--tiny", action="store_true", help="a model so small that it shows only that this runs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--save", type=Path)
    arguments = parser.parse_args()
    rows = measure(arguments)
    for row in rows:
        print_row(row)
    save(arguments.save, rows, threads=torch.get_num_threads())


if __name__ == "__main__":
    main()
