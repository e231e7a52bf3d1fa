"""Time a kernel as it runs in a model: its weight comes from memory, and on a GPU its launches from a graph."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from vllm_mixedq.schemes.schema import ceil_div

_NUM_SAMPLES = 7
_MOST_COPIES = 16
_FEWEST_GRAPH_CALLS = 4
_USUAL_CPU_CACHE_BYTES = 32 << 20
_LARGEST_CPU_CACHE_BYTES = 128 << 20
# Past this, a few samples say enough.
_LONG_SAMPLE_SECONDS = 0.02


class Timing(NamedTuple):
    microseconds: float
    noise: float
    """Half the distance between the samples' quartiles."""


def method_for(device: torch.device) -> str:
    clock = "CUDA events around a graph replay" if device.type == "cuda" else "wall clock"
    return f"cold cache, input quantization counted, {clock}, median"


@functools.cache
def cache_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    try:
        kibibytes = Path("/sys/devices/system/cpu/cpu0/cache/index3/size").read_text().strip().removesuffix("K")
        return min(int(kibibytes) << 10, _LARGEST_CPU_CACHE_BYTES)
    except (OSError, ValueError):
        return _USUAL_CPU_CACHE_BYTES


def num_copies(weight_bytes: int, device: torch.device) -> int:
    """Return how many copies of a weight one sample should pass over, to outlast the clock's own error."""
    return min(_MOST_COPIES if device.type == "cuda" else 2, ceil_div(2 * cache_bytes(device), weight_bytes))


class Stopwatch:
    """Holds the buffer that empties the cache between samples."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._filler = torch.ones(2 * cache_bytes(device) // 4, dtype=torch.float32, device=device)

    def time(self, calls: Sequence[Callable[[], object]], min_graph_calls: int = _FEWEST_GRAPH_CALLS) -> Timing:
        """Time one call. Each of `calls` does the same work on its own copy of the weight, and has run before."""
        if self._device.type == "cuda":
            # Where copies are fewer than this they already overflow the cache, so a second pass finds them cold.
            sample = self._graph_sampler(calls, max(len(calls), min_graph_calls))
        else:
            sample = functools.partial(self._wall_sample, calls)
        seconds = [sample() for _ in range(3)]
        if min(seconds) * len(calls) < _LONG_SAMPLE_SECONDS:
            seconds += [sample() for _ in range(_NUM_SAMPLES - len(seconds))]
        lower, median, upper = statistics.quantiles(seconds, method="inclusive")
        return Timing(median * 1e6, (upper - lower) / 2 * 1e6)

    def _wall_sample(self, calls: Sequence[Callable[[], object]]) -> float:
        self._filler.sum()
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) / len(calls)

    def _graph_sampler(self, calls: Sequence[Callable[[], object]], num_calls: int) -> Callable[[], float]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in itertools.islice(itertools.cycle(calls), num_calls):
                call()
        graph.replay()

        def sample() -> float:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            # Reading the filler also keeps the GPU busy while the replay is queued.
            self._filler.sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1e3 / num_calls

        return sample
