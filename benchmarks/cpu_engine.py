"""How fast does the real engine load and run a 1B model on a CPU, against 16 bits and against llama.cpp?

The model has Llama-3.2-1B's sizes, Qwen3's layers and random weights. The engines take turns, one request each.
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
from typing import Any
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
    """Write the checkpoint, and return llama.cpp's file of each kind."""
    from safetensors.torch import save_file

    tensors = random_tensors(config)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    if not kinds:
        return {}
    llama_cpp_bench.write_gguf(folder / "bf16.gguf", config, tensors)
    files = {kind: llama_cpp_bench.quantize(folder / "bf16.gguf", kind) for kind in kinds}
    (folder / "bf16.gguf").unlink()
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


def one_request(llm: Any, new_tokens: int) -> tuple[float, float]:
    """Return the seconds for a prompt, and for each new token after a short one, as llama-bench times them."""
    from vllm import SamplingParams

    def seconds(prompt_tokens: int, max_tokens: int) -> float:
        sampling = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False)
        before = time.perf_counter()
        llm.generate({"prompt_token_ids": list(range(prompt_tokens))}, sampling, use_tqdm=False)
        return time.perf_counter() - before

    return seconds(PROMPT_TOKENS, 1), seconds(1, new_tokens) / new_tokens


def measure(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    if reason := llama_cpp_bench.why_missing():
        print(f"llama.cpp is left out: {reason}")
    rivals: dict[str, Callable[[], tuple[float, float]]] = {}
    loads: dict[str, list[float]] = {weight: [] for weight in RECIPES}
    with tempfile.TemporaryDirectory() as name:
        folder, kinds = Path(name), [] if reason else list(filter(None, RECIPES.values()))
        files = write_models(folder, CONFIG | (TINY if arguments.tiny else {}), kinds)
        # A first start also imports the model's code and checks the kernels.
        for _ in range(1 + arguments.loads):
            for weight in RECIPES:
                if weight in rivals:
                    rivals.pop(weight).args[0].llm_engine.engine_core.shutdown()  # type: ignore[attr-defined]
                llm, seconds = timed_start(folder, weight)
                loads[weight].append(seconds)
                rivals[weight] = functools.partial(one_request, llm, arguments.tokens)
        for kind, file in files.items():
            sizes = PROMPT_TOKENS, arguments.tokens, torch.get_num_threads()
            rivals[f"llama.cpp {kind}"] = functools.partial(llama_cpp_bench.bench, file, *sizes)
        samples = [{name: run() for name, run in rivals.items()} for _ in range(arguments.requests)]
    prompt, decode = (
        {name: statistics.median(one[name][part] for one in samples) for name in rivals} for part in (0, 1)
    )
    load = {weight: statistics.median(seconds[1:] or seconds) for weight, seconds in loads.items()}
    rows = []
    for name in rivals:
        row = {"engine": name, "tokens_per_s": round(1 / decode[name], 1)}
        row["speedup_over_16_bits"] = round(decode["none"] / decode[name], 2)
        row["prompt_tokens_per_s"] = round(PROMPT_TOKENS / prompt[name], 1)
        if (peer := f"llama.cpp {RECIPES.get(name)}") in rivals:
            row["speedup_over_llama_cpp"] = round(decode[peer] / decode[name], 2)
            row["prompt_speedup_over_llama_cpp"] = round(prompt[peer] / prompt[name], 2)
        if name in load:
            row |= {"load_seconds": round(load[name], 2), "load_time_ratio": round(load[name] / load["none"], 2)}
        rows.append(row)
    return rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, default=32, help="new tokens in a request")
    parser.add_argument("--requests", type=int, default=5, help="timed requests to each engine")
    parser.add_argument("--loads", type=int, default=3, help="timed starts of each engine")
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
