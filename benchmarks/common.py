"""What the benchmarks share: timing candidates in turn, and saving a result with the machine that gave it."""

import datetime
import importlib.metadata
import itertools
import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def median_seconds(candidates: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Time each candidate once a round, so that a slow moment of the machine hits them all."""
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds + 1):
        for name, run in candidates.items():
            start = time.perf_counter()
            run()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def allocations(run: Callable[[], object]) -> list[int]:
    """Return the size of each allocation, and the negative of each release, that torch makes on the CPU."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    if device.type == "cpu":
        return max(itertools.accumulate(allocations(run)), default=0)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - before


def print_row(row: Mapping[str, object]) -> None:
    print("  ".join(f"{key}={value}" for key, value in row.items()), flush=True)


def figure(path: Path | None) -> Any:
    """Return pyplot if a plot is wanted and matplotlib is there."""
    if path is None:
        return None
    if version_of("matplotlib") is None:
        print("matplotlib is not installed, so there is no plot")
        return None
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    return pyplot


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" not in fields:
        return platform.processor()
    return f"{fields['model name']} (family {fields.get('cpu family')}), {os.cpu_count()} cores"


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def save(path: Path | None, results: Any, **about: Any) -> None:
    if path is None:
        return
    versions = {package: version_of(package) for package in ("vllm-mixedq", "vllm", "torch", "triton")}
    record = {"date": str(datetime.date.today()), "cpu": processor(), **about, "versions": versions, "results": results}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(record, indent=1) + "\n")
    partial.replace(path)
