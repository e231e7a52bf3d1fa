"""llama.cpp as a baseline: its own `llama-bench` and `llama-batched-bench`, on a model of the same shape."""

import importlib.util
import json
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

TOOLS = "llama-bench", "llama-batched-bench", "llama-quantize"


def why_missing() -> str | None:
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        return f"PATH lacks {', '.join(missing)}"
    return None if importlib.util.find_spec("gguf") else "the Python package gguf is not installed"


def write_gguf(path: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write a Qwen3 model in bf16, with no vocabulary."""
    import gguf

    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for name, tensor in tensors.items():
        its_name = names.get_name(name, try_suffixes=[".weight"])
        if tensor.ndim == 1:
            writer.add_tensor(its_name, tensor.float().numpy())
        else:
            writer.add_tensor(its_name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: Path, kind: str) -> Path:
    """`--pure` gives the embedding this type too, as our recipes do."""
    target = source.with_stem(kind)
    _run("llama-quantize", "--pure", source, target, kind)
    return target


def bench(model: Path, prompt_tokens: int, new_tokens: int, threads: int) -> tuple[float, float]:
    """Return the seconds for a prompt, and for each new token."""
    options = "-p", prompt_tokens, "-n", new_tokens, "-t", threads, "-r", 1, "-o", "json"
    prompt, decode = json.loads(_run("llama-bench", "-m", model, *options))
    return prompt["avg_ns"] / 1e9, decode["avg_ns"] / 1e9 / new_tokens


def batched_bench(model: Path, num_requests: int, new_tokens: int, threads: int) -> float:
    """Return the seconds for a step in which each request decodes one token, after a prompt of one."""
    sizes = "-npp", 1, "-ntg", new_tokens, "-npl", num_requests, "-c", 512 * num_requests
    output = _run("llama-batched-bench", "-m", model, *sizes, "-t", threads, "-tb", threads, "--output-format", "jsonl")
    (row,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    return row["t_tg"] / new_tokens


def version() -> str | None:
    if why_missing():
        return None
    result = subprocess.run(["llama-batched-bench", "--version"], capture_output=True, text=True)
    return next((line for line in result.stderr.splitlines() if line.startswith("version")), None)


def _run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout
