"""Do `plan` and `quantize` take the time and memory that they announce, and do both grow at most linearly?

Each run is a process of its own, on a random model. Memory is its peak resident size, and time is its CPU time from the
announcement on. Run it with OMP_NUM_THREADS=1, so that CPU time is the time that an idle machine would take.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from common import print_row, save
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from vllm_mixedq import quantize

TEXT = Path(__file__).parent.parent / "LICENSE"

# It notes the estimate that the command prints, and the process's own figures as it ends.
RUN = """
import atexit, json, sys, time
from pathlib import Path
from vllm_mixedq.cli.main import main
from vllm_mixedq.planner.model.costs.estimate import RunEstimate
report, seen, lines = Path(sys.argv.pop(1)), {}, RunEstimate.lines
def noting(estimate):
    seen.update(estimate.to_dict(), start=time.process_time())
    return lines(estimate)
def write():
    report.write_text(json.dumps(seen | {"end": time.process_time(), "status": Path("/proc/self/status").read_text()}))
RunEstimate.lines = noting
atexit.register(write)
main()
"""


def sizes(model_type: str, hidden: int, inner: int, num_layers: int, **others: Any) -> dict[str, Any]:
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": max(1, hidden // 256), "head_dim": 64}
    widths = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": 512, "tie_word_embeddings": False}
    return {"model_type": model_type, "num_hidden_layers": num_layers, **widths, **heads, **others}


def experts(count: int, top_k: int, inner: int) -> dict[str, int]:
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": inner}


_LATENT = {"num_key_value_heads": 16, "q_lora_rank": 512, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
_LATENT |= {"n_routed_experts": 16, "moe_intermediate_size": 256, "num_experts_per_tok": 4}
MODELS = {
    "wide": sizes("qwen3", 2048, 8192, 1),
    "deep": sizes("qwen3", 512, 1536, 30),
    "vocabulary": sizes("qwen3", 1024, 2048, 1, vocab_size=150_000),
    "moe": sizes("qwen3_moe", 1024, 512, 2, **experts(48, 6, 512)),
    "narrow": sizes("qwen3", 512, 2048, 2),
    "latent": sizes("deepseek_v3", 1024, 2048, 2, **_LATENT),
    "hybrid": sizes("qwen3_5_text", 1024, 2048, 2, layer_types=["linear_attention", "full_attention"]),
    "1x layers": sizes("qwen3", 384, 1024, 3),
    "10x layers": sizes("qwen3", 384, 1024, 30),
    "1x experts": sizes("qwen3_moe", 256, 128, 2, **experts(32, 4, 128)),
    "10x experts": sizes("qwen3_moe", 256, 128, 2, **experts(320, 4, 128)),
}
FP8_COPIES = {"moe in FP8": "moe"}

_PLAN, _QUANTIZE = "plan --bits 4.5 --target sm89 --no-measure", "quantize --recipe int4_g128"
_GPTQ, _SAMPLES = f"{_QUANTIZE} --rounding gptq", "--num-calibration-samples"
# A command reads TEXT where it has DATA, and otherwise the model writes its own.
RUNS = [
    ("latent", f"{_PLAN} DATA"),
    ("hybrid", f"{_PLAN} DATA"),
    ("latent", f"{_GPTQ} DATA {_SAMPLES} 8"),
    ("moe in FP8", f"{_PLAN} DATA --memory low_memory"),
    ("moe in FP8", f"{_QUANTIZE} --rounding rtn"),
    *(("deep", f"{_PLAN} DATA {_SAMPLES} 2 --memory {mode}") for mode in ("full", "low_memory", "offload")),
    ("deep", f"{_PLAN} {_SAMPLES} 2 --max-seq-length 64 --memory offload"),
    ("narrow", f"{_PLAN} DATA {_SAMPLES} 64"),
    ("vocabulary", f"plan --size 300MiB --target sm89 --no-measure DATA {_SAMPLES} 2"),
    ("moe", f"{_PLAN} DATA --memory offload"),
    *((model, f"{_PLAN} DATA --rounding gptq") for model in ("wide", "moe")),
    ("vocabulary", f"{_QUANTIZE} --rounding rtn"),
    ("wide", f"{_QUANTIZE} --rounding clip"),
    ("wide", f"{_GPTQ} DATA {_SAMPLES} 4"),
    ("narrow", f"{_GPTQ} DATA"),
    ("moe", f"{_GPTQ} {_SAMPLES} 16 --max-seq-length 32"),
    *(
        (f"{times}x {what}", f"{command} DATA {_SAMPLES} 4")
        for what in ("layers", "experts")
        for command in (_PLAN, _GPTQ)
        for times in (1, 10)
    ),
]


def model_folder(root: Path, name: str) -> Path:
    """Return a model's folder, and write the model if it is not there."""
    folder = root / name
    if not (folder / "tokenizer.json").exists():
        if name in FP8_COPIES:
            quantize(model_folder(root, FP8_COPIES[name]), "fp8_block", folder)
        else:
            write_model(folder, MODELS[name])
    return folder


def write_model(folder: Path, settings: dict[str, Any]) -> None:
    """Write a random model in bfloat16, with a tokenizer of bytes."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**settings, eos_token_id=256, bos_token_id=256, pad_token_id=None)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<eos>"]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)


def measure(model: Path, command: str) -> dict[str, Any]:
    """Run a command with an empty cache, and return what it announced and what it took."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "text.txt").write_text(TEXT.read_text() * 4)
        name, *flags = command.replace("DATA", "--data text.txt").split()
        output = "recipe.yaml" if name == "plan" else "export"
        arguments = [sys.executable, "-c", RUN, "report.json", name, str(model), *flags, "-o", output]
        environment = os.environ | {"VLLM_CACHE_ROOT": str(folder / "cache")}
        run = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        if run.returncode:
            raise SystemExit(f"mixedq {command} failed:\n{run.stderr}")
        seen = json.loads((folder / "report.json").read_text())
    peak_kib = next(int(line.split()[1]) for line in seen["status"].splitlines() if line.startswith("VmHWM"))
    return {
        "announced_mib": seen["host_bytes"] >> 20,
        "peak_mib": peak_kib >> 10,
        "memory_ratio": round(seen["host_bytes"] / (peak_kib << 10), 2),
        "announced_seconds": round(seen["seconds"], 1),
        "cpu_seconds": round(seen["end"] - seen["start"], 1),
        "time_ratio": round(seen["seconds"] / (seen["end"] - seen["start"]), 2),
        "whole_cpu_seconds": round(seen["end"], 1),
    }


def growth(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each run on a model that is ten times as large, against the same run on the small one."""
    by_name = {(row["model"], row["command"]): row for row in rows}
    return [
        {"model": model, "command": command}
        | {key: round(row[key] / small[key], 2) for key in ("cpu_seconds", "whole_cpu_seconds", "peak_mib")}
        for (model, command), row in by_name.items()
        if model.startswith("10x") and (small := by_name.get((model.replace("10x", "1x"), command)))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the runs, as 'MODEL: COMMAND'")
    parser.add_argument("--models", type=Path, help="a folder that keeps the random models for the next time")
    parser.add_argument("--save", type=Path)
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        for model, command in RUNS:
            if re.search(arguments.only, f"{model}: {command}"):
                folder = model_folder((arguments.models or Path(temporary)).resolve(), model)
                rows.append({"model": model, "command": command, **measure(folder, command)})
                print_row(rows[-1])
                save(arguments.save, {"runs": rows, "growth": growth(rows)}, models=MODELS)
    for row in growth(rows):
        print_row(row)


if __name__ == "__main__":
    main()
