"""How fast is a layer of experts with our grouped GEMM, with each baseline, and with the dispatcher's choice?

A layer is both multiplications, the activation and the weighted sum, under a random routing. Each kernel is first
checked against the reference. Weights are cold, and sorting and input quantization are counted, but for the
sorting of a baseline that is called with no vLLM. The results are saved after each row.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gemm_cases
from common import print_row, save

from vllm_mixedq.kernels.autotune.choice import choose
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase
from vllm_mixedq.kernels.autotune.table import device_name
from vllm_mixedq.kernels.autotune.timing import method_for
from vllm_mixedq.kernels.autotune.trial import Bench, TrialJob
from vllm_mixedq.schemes.names import name_of

# Experts, choices, hidden size and an expert's inner size, on one GPU.
SHAPES = {
    "qwen3-30b-a3b": (128, 8, 2048, 768),
    "deepseek-v3-tp8": (256, 8, 7168, 256),
    "deepseek-v3-ep8": (32, 1, 7168, 2048),
    "granite-1b-a400m": (32, 8, 1024, 512),
    "tiny": (4, 2, 256, 128),
}
FULL_MODELS = [model for model in SHAPES if model != "tiny"]
FULL_WEIGHTS = ["int5_g64_zp", "fp8_block", "fp8_channel", "int4_g128"]
FULL_BATCHES = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192]
QUICK_BATCHES = [1, 16, 32, 1024, 4096]
Row = dict[str, Any]


def measure(case: ExpertsCase, batches: tuple[int, ...]) -> Iterator[Row]:
    bench, candidates = Bench(gemm_cases.DEVICE), gemm_cases.candidates_for(case)
    trials = gemm_cases.passed_trials(
        bench, case, [*candidates, *gemm_cases.outside_baselines(case, candidates)], batches
    )
    unquantized = trials.pop(gemm_cases.OUTSIDE[gemm_cases.UNQUANTIZED], None)
    entries = [(candidate, trials[candidate]) for candidate in candidates if candidate in trials]
    if not entries:
        return
    choice, default = choose(entries), entries[0][0]
    for size in batches:
        times = {candidate: trial.timings[size].microseconds for candidate, trial in trials.items()}
        ours = min((time for candidate, time in times.items() if not candidate.is_stock), default=None)
        stock = min((time for candidate, time in times.items() if candidate.is_stock), default=None)
        in_16_bits = unquantized and unquantized.timings[size].microseconds
        dispatcher_over_stock = None
        if default.is_stock:
            # Timed again, since the samples that chose a winner flatter it.
            chosen, usual = (
                bench.run(TrialJob(case, candidate, (size,))).timings[size].microseconds
                for candidate in (choice.candidate_for(size), default)
            )
            dispatcher_over_stock = round(usual / chosen, 3)
        yield {
            "weight": name_of(case.down.case.weight),
            "input": name_of(case.down.case.input),
            "tokens": size,
            "microseconds": {candidate.name: round(time, 2) for candidate, time in times.items()},
            "dispatcher": choice.candidate_for(size).name,
            "ours_over_16_bit": round(in_16_bits / ours, 3) if in_16_bits and ours else None,
            "ours_over_best_stock": round(stock / ours, 3) if stock and ours else None,
            "dispatcher_over_stock": dispatcher_over_stock,
        }


def summary(rows: list[Row]) -> Row:
    def over(key: str, statistic: Any, least: int = 1, most: int = 1 << 30) -> float | None:
        values = [row[key] for row in rows if row[key] and least <= row["tokens"] <= most]
        return round(statistic(values), 3) if values else None

    return {
        "decode_over_best_stock_geomean": over("ours_over_best_stock", statistics.geometric_mean, most=32),
        "prefill_over_best_stock_geomean": over("ours_over_best_stock", statistics.geometric_mean, least=1024),
        "dispatcher_over_stock_worst": over("dispatcher_over_stock", min),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one model, two schemes and five batch sizes")
    parser.add_argument("--models", nargs="+", choices=SHAPES)
    parser.add_argument("--batches", nargs="+", type=int)
    parser.add_argument("--weights", nargs="+")
    parser.add_argument("--save", type=Path, help="a JSON file")
    arguments = parser.parse_args()
    batches = tuple(arguments.batches or (QUICK_BATCHES if arguments.quick else FULL_BATCHES))
    rows, about = [], {"device": device_name(gemm_cases.DEVICE), "method": method_for(gemm_cases.DEVICE)}
    for weight in arguments.weights or FULL_WEIGHTS[: 2 if arguments.quick else None]:
        for model in arguments.models or FULL_MODELS[: 1 if arguments.quick else None]:
            for row in measure(gemm_cases.experts_case_for(weight, SHAPES[model]), batches):
                rows.append({"model": model, **row})
                print_row(rows[-1])
                save(arguments.save, rows, **about, summary=summary(rows))
    print_row(summary(rows))


if __name__ == "__main__":
    main()
