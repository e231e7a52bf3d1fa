"""Every CPU target beside its measurement: the kernels (`cpu_kernel.py`) and the engine (`cpu_engine.py`)."""

import argparse
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cpu_engine
import cpu_kernel
import llama_cpp_bench
import torch
from common import figure, print_row, save

from vllm_mixedq.kernels.cpu.library import Library
from vllm_mixedq.schemes.names import parse_weight

Rows = list[dict[str, Any]]
LARGE_WEIGHTS = 1 << 24


class Ratio(NamedTuple):
    question: str
    name: str
    values: list[float]
    """One for each shape."""
    target: float | None
    """None for a peer."""
    is_ceiling: bool = False

    @property
    def is_met(self) -> bool:
        assert self.target is not None
        return max(self.values) <= self.target if self.is_ceiling else min(self.values) >= self.target


def kernel_ratios(rows: Rows) -> Iterator[Ratio]:
    large = [row for row in rows if math.prod(map(int, row["shape"].split("x"))) >= LARGE_WEIGHTS]
    for name in dict.fromkeys(row["kernel"] for row in rows if row["kernel"] != "bf16"):
        is_peer = name in ("fp32", *cpu_kernel.TORCH_PEERS.values())
        weight, _, input = name.partition("+")
        scheme = None if is_peer else parse_weight(weight)
        share = 0.7 if scheme and scheme.element.bits < 4 else 0.85
        for question, among, batch, key, target in [
            ("1 token: share of read bandwidth", large, 1, "share_of_read_bandwidth", share),
            ("1 token: the same, for the native call alone", large, 1, "native_share_of_read_bandwidth", share),
            ("1 token: against torch's quantized kernel", rows, 1, "speedup_over_torch", 1.1),
            ("16 tokens: against bf16", rows, 16, "speedup_over_bf16", 1.3),
            ("256 tokens: against bf16", rows, 256, "speedup_over_bf16", 1.4 if input else 0.9),
        ]:
            if values := [row[key] for row in among if (row["kernel"], row["m"]) == (name, batch) and key in row]:
                yield Ratio(question, name, values, None if is_peer else target)


def engine_ratios(rows: Rows) -> Iterator[Ratio]:
    for row in rows[1:]:
        name, is_ours = row["engine"], "load_seconds" in row
        speedup = (3 if "int4" in name else 2) if is_ours else None
        yield Ratio("Decode: against 16 bits", name, [row["speedup_over_16_bits"]], speedup)
        if "speedup_over_llama_cpp" in row:
            yield Ratio("Decode: against llama.cpp", name, [row["speedup_over_llama_cpp"]], 1.05)
        if "batch_speedup_over_llama_cpp" in row:
            question = f"Decode, {cpu_engine.BATCH_REQUESTS} at once: against llama.cpp"
            yield Ratio(question, name, [row["batch_speedup_over_llama_cpp"]], 1.5)
        if is_ours:
            yield Ratio("First load: seconds, with the check", name, [row["first_load_seconds"]], 6, is_ceiling=True)
            yield Ratio("Load time: against 16 bits", name, [row["load_time_ratio"]], 1.5, is_ceiling=True)


def show(questions: dict[str, list[Ratio]]) -> None:
    for question, ratios in questions.items():
        print(f"\n{question}")
        for ratio in ratios:
            verdict = (
                "peer" if ratio.target is None else f"target {ratio.target}: {'met' if ratio.is_met else 'MISSED'}"
            )
            print(f"  {ratio.name:26}{''.join(f'{value:8.2f}' for value in ratio.values)}   {verdict}")


def plot(questions: dict[str, list[Ratio]], path: Path | None) -> None:
    if not (pyplot := figure(path)):
        return
    heights = [len(ratios) + 1 for ratios in questions.values()]
    size = 8, sum(heights) / 4.5 + len(heights) / 3
    sheet, panels = pyplot.subplots(
        len(heights), figsize=size, height_ratios=heights, layout="constrained", squeeze=False
    )
    for panel, (question, ratios) in zip(panels[:, 0], questions.items(), strict=True):
        for place, ratio in enumerate(ratios):
            colour = "darkgray" if ratio.target is None else "tab:blue" if ratio.is_met else "tab:orange"
            panel.barh(place, statistics.geometric_mean(max(value, 0.01) for value in ratio.values), color=colour)
            panel.plot(ratio.values, [place] * len(ratio.values), ".", color="black", markersize=3)
            if ratio.target is not None:
                panel.vlines(ratio.target, place - 0.5, place + 0.5, color="red")
        panel.set_yticks(range(len(ratios)), [ratio.name for ratio in ratios], fontsize=8)
        panel.invert_yaxis()
        panel.set_title(question, loc="left", fontsize=10)
    sheet.suptitle("Blue meets its target (red), orange misses it, grey is a peer. Dots are shapes.", fontsize=9)
    sheet.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cpu_kernel.add_arguments(parser)
    cpu_engine.add_arguments(parser)
    parser.add_argument("--save", type=Path, help="a JSON file; the plot goes beside it")
    arguments = parser.parse_args()
    results = {"kernels": cpu_kernel.measure(arguments), "engines": cpu_engine.measure(arguments)}
    about = {"form": Library().isa, "threads": torch.get_num_threads(), "llama_cpp": llama_cpp_bench.version()}
    save(arguments.save, results, **about)
    questions: dict[str, list[Ratio]] = {}
    for ratio in [*kernel_ratios(results["kernels"]), *engine_ratios(results["engines"])]:
        questions.setdefault(ratio.question, []).append(ratio)
    for row in results["engines"]:
        print_row(row)
    print(f"\nColumns are shapes: {', '.join(dict.fromkeys(row['shape'] for row in results['kernels']))}.")
    show(questions)
    plot(questions, (arguments.save or Path("cpu_report")).with_suffix(".png"))


if __name__ == "__main__":
    main()
