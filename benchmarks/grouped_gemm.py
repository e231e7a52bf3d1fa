"""How fast is a layer of experts with our grouped GEMM, with vLLM's kernels, and with the dispatcher's choice?

A layer is both multiplications, the activation and the weighted sum, under a random routing. Each kernel is first
checked against the reference. Weights are cold, and sorting and input quantization are counted.
"""

import argparse
import importlib.util
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rivals
from common import print_row, save

from vllm_mixedq.kernels.activations import Activation
from vllm_mixedq.kernels.machine import machine_for
from vllm_mixedq.kernels.race.candidates import Candidate, OwnKernel
from vllm_mixedq.kernels.race.choice import choose
from vllm_mixedq.kernels.race.expert_case import ExpertsCase, GroupedCase
from vllm_mixedq.kernels.race.table import device_name
from vllm_mixedq.kernels.race.timing import method_for
from vllm_mixedq.kernels.race.trial import Bench, Job
from vllm_mixedq.schemes.kernels import Need, own_kernels, why_not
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
FULL_WEIGHTS = ["fp8_block", "fp8_channel", "int4_g128"]
FULL_BATCHES = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192]
QUICK_BATCHES = [1, 16, 32, 1024, 4096]
Row = dict[str, Any]


def case_for(weight: str, model: str) -> ExpertsCase:
    count, top_k, hidden, inner = SHAPES[model]
    gate_up = GroupedCase(rivals.case_for(weight, 2 * inner, hidden), count, top_k, is_down=False)
    down = GroupedCase(rivals.case_for(weight, hidden, inner), count, top_k, is_down=True)
    return ExpertsCase(gate_up, down, Activation())


def candidates_for(case: ExpertsCase) -> list[Candidate]:
    """Return what the engine would race, stock vLLM's choice first."""
    machine, down = machine_for(rivals.TARGET, None), case.down.case
    need = Need(down.weight, down.input, down.cols, is_grouped=True)
    own: list[Candidate] = [OwnKernel(name) for name in own_kernels(rivals.TARGET) if not why_not(name, need, machine)]
    if not rivals.TARGET.sm or importlib.util.find_spec("vllm") is None:
        return own
    from vllm_mixedq.engine.stock.adapter import outside_a_graph
    from vllm_mixedq.engine.stock.experts import stock_expert_candidates

    with outside_a_graph(down):
        return [*stock_expert_candidates(case, None)[0], *own]


def measure(case: ExpertsCase, batches: tuple[int, ...]) -> Iterator[Row]:
    bench, entries = Bench(rivals.DEVICE), []
    for candidate in candidates_for(case):
        trial = bench.run(Job(case, candidate, batches))
        if trial.verdict == "passed":
            entries.append((candidate, trial))
        else:
            print(f"{candidate.name} on {case}: {trial.verdict}: {trial.detail}")
    if not entries:
        return
    choice, default = choose(entries), entries[0][0]
    for size in batches:
        times = {candidate: trial.timings[size].microseconds for candidate, trial in entries}
        ours = min((time for candidate, time in times.items() if not candidate.is_stock), default=None)
        stock = min((time for candidate, time in times.items() if candidate.is_stock), default=None)
        dispatcher_over_stock = None
        if default.is_stock:
            # Timed again, since the samples that chose a winner flatter it.
            chosen, usual = (
                bench.run(Job(case, candidate, (size,))).timings[size].microseconds
                for candidate in (choice.runner_of(size), default)
            )
            dispatcher_over_stock = round(usual / chosen, 3)
        yield {
            "weight": name_of(case.down.case.weight),
            "input": name_of(case.down.case.input),
            "tokens": size,
            "microseconds": {candidate.name: round(time, 2) for candidate, time in times.items()},
            "dispatcher": choice.runner_of(size).name,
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
    parser.add_argument("--quick", action="store_true", help="one model, one scheme and five batch sizes")
    parser.add_argument("--models", nargs="+", choices=SHAPES)
    parser.add_argument("--batches", nargs="+", type=int)
    parser.add_argument("--weights", nargs="+")
    parser.add_argument("--save", type=Path, help="a JSON file")
    arguments = parser.parse_args()
    how_many = 1 if arguments.quick else None
    batches = tuple(arguments.batches or (QUICK_BATCHES if arguments.quick else FULL_BATCHES))
    rows = []
    for weight in arguments.weights or FULL_WEIGHTS[:how_many]:
        for model in arguments.models or FULL_MODELS[:how_many]:
            for row in measure(case_for(weight, model), batches):
                rows.append({"model": model, **row})
                print_row(rows[-1])
    print_row(summary(rows))
    about = {"device": device_name(rivals.DEVICE), "method": method_for(rivals.DEVICE)}
    save(arguments.save, rows, **about, summary=summary(rows))


if __name__ == "__main__":
    main()
