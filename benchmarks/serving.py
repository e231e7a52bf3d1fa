"""End to end, is a recipe faster than stock vLLM's FP8? It runs `vllm bench latency` for each in turn."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import figure, print_row, save


def median_latency(flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "latency.json")
        command = [
            sys.executable,
            "-m",
            "vllm.entrypoints.cli.main",
            "bench",
            "latency",
            *flags,
            "--output-json",
            output,
        ]
        run = subprocess.run(command, env=os.environ | {"MIXEDQ_HOST": "on"}, capture_output=True, text=True)
        if run.returncode:
            sys.exit(f"{run.stdout[-3000:]}{run.stderr[-3000:]}\nvllm bench failed with {' '.join(flags)}")
        return statistics.median(json.loads(output.read_text())["latencies"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to vllm bench.", allow_abbrev=False)
    parser.add_argument("--model", default="Qwen/Qwen3-4B")
    parser.add_argument("--recipe", default="fp8_block")
    parser.add_argument("--stock", default="fp8_per_block", help="stock vLLM's --quantization")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 128])
    parser.add_argument("--save", type=Path, help="a JSON file; the plot goes beside it")
    arguments, others = parser.parse_known_args()
    candidates = {
        "stock": ["--quantization", arguments.stock],
        "mixedq": ["--quantization", "mixedq", "--hf-overrides.mixedq", arguments.recipe],
    }
    rows = []
    for batch in arguments.batches:
        shared = ["--model", arguments.model, "--batch-size", str(batch), *others]
        seconds = {f"{name}_seconds": round(median_latency([*shared, *flags]), 4) for name, flags in candidates.items()}
        rows.append(
            {"batch": batch, **seconds, "speedup": round(seconds["stock_seconds"] / seconds["mixedq_seconds"], 3)}
        )
        print_row(rows[-1])
        save(arguments.save, rows, model=arguments.model, recipe=arguments.recipe, stock=arguments.stock, flags=others)
    if pyplot := figure(arguments.save):
        _, axes = pyplot.subplots(layout="constrained")
        axes.bar([str(row["batch"]) for row in rows], [row["speedup"] for row in rows])
        axes.axhline(1, color="gray")
        axes.set(xlabel="requests at once", ylabel=f"speed over {arguments.stock}", title=arguments.recipe)
        pyplot.savefig(arguments.save.with_suffix(".png"), dpi=120)


if __name__ == "__main__":
    main()
