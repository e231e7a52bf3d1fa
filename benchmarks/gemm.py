"""How fast are our GEMMs against 16 bits and against every baseline that imports, and does the dispatcher pick well?

Each kernel is first checked against the reference. Weights are cold, and input quantization is counted.
The results are saved after each row, so a fault loses none that came before it.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gemm_cases
import torch
from common import figure, print_row, save

from benchmarks.gpu.measuring import ceilings
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.choice import choose
from vllm_mixedq.kernels.autotune.table import device_name
from vllm_mixedq.kernels.autotune.timing import method_for
from vllm_mixedq.kernels.autotune.trial import Bench, TrialJob
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import size_in_bytes

FULL_MODELS = ["llama-3-8b", "llama-3-70b", "qwen3-4b", "deepseek-v3", "gb10-report"]
FULL_BATCHES = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192]
FULL_WEIGHTS = ["int5_g64_zp", "fp8_block", "int3_g64_zp", "int4_g128", "fp8_channel"]
QUICK_BATCHES = [1, 16, 32, 1024, 4096]
Row = dict[str, Any]


def measure(case: GemmCase, batches: tuple[int, ...]) -> Iterator[Row]:
    bench, candidates = Bench(gemm_cases.DEVICE), gemm_cases.candidates_for(case)
    trials = gemm_cases.passed_trials(
        bench, case, [*candidates, *gemm_cases.outside_baselines(case, candidates)], batches
    )
    unquantized = trials.pop(gemm_cases.OUTSIDE[gemm_cases.UNQUANTIZED], None)
    entries = [(candidate, trials[candidate]) for candidate in candidates if candidate in trials]
    if not entries:
        return
    choice = choose(entries)
    for size in batches:
        times = {candidate: trial.timings[size].microseconds for candidate, trial in trials.items()}
        # Timed again, since the samples that chose a winner flatter it.
        chosen, default = (
            bench.run(TrialJob(case, candidate, (size,))).timings[size].microseconds
            for candidate in (choice.candidate_for(size), entries[0][0])
        )
        ours = min((time for candidate, time in times.items() if not candidate.is_stock), default=None)

        def speedup(theirs: list[float], ours: float | None = ours) -> float | None:
            return round(min(theirs) / ours, 3) if theirs and ours else None

        yield {
            "weight": name_of(case.weight),
            "input": name_of(case.input),
            "shape": [size, case.rows, case.cols],
            "bytes": size_in_bytes(case.weight, case.rows, case.cols) + 2 * size * (case.rows + case.cols),
            "microseconds": {candidate.name: round(time, 2) for candidate, time in times.items()},
            "ours_over_16_bit": speedup([unquantized.timings[size].microseconds] if unquantized else []),
            "ours_over_best_stock": speedup([time for candidate, time in times.items() if candidate.is_stock]),
            "ours_over_deep_gemm": speedup(
                [time for candidate, time in times.items() if candidate.kernel == "deep_gemm"]
            ),
            "dispatcher_over_default": round(default / chosen, 3),
        }


def summary(rows: list[Row]) -> Row:
    def over(key: str, statistic: Any, least: int = 1, most: int = 1 << 30) -> float | None:
        values = [row[key] for row in rows if row[key] and least <= row["shape"][0] <= most]
        return round(statistic(values), 3) if values else None

    return {
        "decode_over_best_stock_geomean": over("ours_over_best_stock", statistics.geometric_mean, most=32),
        "decode_over_16_bit_worst": over("ours_over_16_bit", min, most=32),
        "prefill_over_deep_gemm_geomean": over("ours_over_deep_gemm", statistics.geometric_mean, least=1024),
        "dispatcher_over_default_worst": over("dispatcher_over_default", min),
    }


def plot_roofline(rows: list[Row], limits: dict[str, float], path: Path | None) -> None:
    if (pyplot := figure(path)) is None or path is None:
        return
    _, axes = pyplot.subplots(figsize=(8, 5), layout="constrained")
    for name in sorted({name for row in rows for name in row["microseconds"]}):
        timed = [(2 * torch.Size(row["shape"]).numel(), row) for row in rows if name in row["microseconds"]]
        intensity = [flops / row["bytes"] for flops, row in timed]
        axes.scatter(intensity, [flops / row["microseconds"][name] / 1e6 for flops, row in timed], s=14, label=name)
    knee = limits["16_bit_tflops"] * 1e3 / limits["copy_gb_per_s"]
    roof = [limits["copy_gb_per_s"] / 1e3, limits["16_bit_tflops"], limits["16_bit_tflops"]]
    axes.plot([1, knee, 16 * knee], roof, color="gray", label="measured copy and 16-bit ceilings")
    axes.set(xscale="log", yscale="log", xlabel="FLOP a byte", ylabel="TFLOPS", title=device_name(gemm_cases.DEVICE))
    axes.legend(fontsize="small")
    pyplot.savefig(path.with_suffix(".png"), dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one model, two schemes and five batch sizes")
    parser.add_argument("--models", nargs="+", choices=gemm_cases.SHAPES)
    parser.add_argument("--batches", nargs="+", type=int)
    parser.add_argument("--weights", nargs="+")
    parser.add_argument("--save", type=Path, help="a JSON file; the plot goes beside it")
    arguments = parser.parse_args()
    models = arguments.models or FULL_MODELS[: 1 if arguments.quick else None]
    weights = arguments.weights or FULL_WEIGHTS[: 2 if arguments.quick else None]
    batches = tuple(arguments.batches or (QUICK_BATCHES if arguments.quick else FULL_BATCHES))
    limits, rows = ceilings(gemm_cases.DEVICE, gemm_cases.TARGET.sm), []
    about = {"device": device_name(gemm_cases.DEVICE), "method": method_for(gemm_cases.DEVICE), "ceilings": limits}
    for weight in weights:
        for shape in dict.fromkeys(shape for model in models for shape in gemm_cases.SHAPES[model]):
            for row in measure(gemm_cases.case_for(weight, *shape), batches):
                print_row(row)
                rows.append(row)
                save(arguments.save, rows, **about, summary=summary(rows))
    print_row(summary(rows))
    plot_roofline(rows, limits, arguments.save)


if __name__ == "__main__":
    main()
