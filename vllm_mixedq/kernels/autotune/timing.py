"""Time a kernel as it runs in a model: its weight comes from memory, and on a GPU its launches from a graph."""

import functools
import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from vllm_mixedq.schemes.schema import ceil_div

_NUM_SAMPLES = 7
_NUM_HOST_SAMPLES = 5
_MAX_COPIES = 16
_MIN_GRAPH_CALLS = 4
_NUM_SPACERS = 64
# Keeps a noisy difference of two short times positive.
_MIN_OWN_SHARE = 0.1
_DEFAULT_CPU_CACHE_BYTES = 32 << 20
_MAX_CPU_CACHE_BYTES = 128 << 20
# Samples longer than this vary little, so three are enough.
_LONG_SAMPLE_SECONDS = 0.02
# A weight's bytes times the tokens. Two cores take 20 ms or more for this.
_LONG_CALL_WORK = 1 << 30


class Timing(NamedTuple):
    """The median time of one call, and what else the choice of a kernel needs to know."""

    microseconds: float
    noise: float
    """Half the distance between the samples' quartiles."""
    host: float = 0.0
    """The microseconds that launching one call takes with no CUDA graph. It is zero on a CPU."""
    fusable: float = 0.0
    """The part of `microseconds` that a compiler would save, by fusing the input's quantization or a `cat`."""


def method_for(device: torch.device) -> str:
    """Return how times are taken on the device, as the timing table records it."""
    clock = "CUDA events around a graph replay" if device.type == "cuda" else "wall clock"
    return f"cold cache, input quantization counted, {clock}, median"


@functools.cache
def cache_bytes(device: torch.device) -> int:
    """Return the size of the device's last-level cache."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    try:
        kibibytes = Path("/sys/devices/system/cpu/cpu0/cache/index3/size").read_text().strip().removesuffix("K")
        return min(int(kibibytes) << 10, _MAX_CPU_CACHE_BYTES)
    except (OSError, ValueError):
        return _DEFAULT_CPU_CACHE_BYTES


def num_copies(weight_bytes: int, device: torch.device) -> int:
    """Return how many copies of a weight one sample should pass over, to outlast the clock's own error."""
    return min(_MAX_COPIES if device.type == "cuda" else 2, ceil_div(2 * cache_bytes(device), weight_bytes))


def is_long_call(weight_bytes: int, num_tokens: int, device: torch.device) -> bool:
    """Return whether a call on a CPU is so long that its two checks can be its samples, whatever the cache held."""
    return device.type == "cpu" and num_tokens > 1 and weight_bytes * num_tokens >= _LONG_CALL_WORK


def timing_of(seconds: Sequence[float], host_seconds: float = 0.0) -> Timing:
    """Return the median and the noise of two or more samples."""
    lower, median, upper = statistics.quantiles(seconds, method="inclusive")
    return Timing(median * 1e6, (upper - lower) / 2 * 1e6, host_seconds * 1e6)


def _launch_seconds(call: Callable[[], object]) -> float:
    """Return the host's time for one call. So few launches cannot fill the queue, so none waits for the GPU."""
    return statistics.median(timeit.repeat(call, number=1, repeat=_NUM_HOST_SAMPLES))


class Stopwatch:
    """Times calls with a cold cache, which it flushes before each sample."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._flush_buffer = torch.ones(2 * cache_bytes(device) // 4, dtype=torch.float32, device=device)

    def time(self, calls: Sequence[Callable[[], object]], min_graph_calls: int = _MIN_GRAPH_CALLS) -> Timing:
        """Time one call. Each of `calls` does the same work on its own copy of the weight, and has run before."""
        if self._device.type == "cuda":
            # Where copies are fewer than this they already overflow the cache, so a second pass finds them cold.
            sample = self._graph_sampler(calls, max(len(calls), min_graph_calls))
        else:
            sample = functools.partial(self._wall_sample, calls)
        seconds = [sample() for _ in range(3)]
        if min(seconds) * len(calls) < _LONG_SAMPLE_SECONDS:
            seconds += [sample() for _ in range(_NUM_SAMPLES - len(seconds))]
        return timing_of(seconds, _launch_seconds(calls[0]) if self._device.type == "cuda" else 0.0)

    def _wall_sample(self, calls: Sequence[Callable[[], object]]) -> float:
        self._flush_buffer.sum()
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) / len(calls)

    def _graph_sampler(self, calls: Sequence[Callable[[], object]], num_calls: int) -> Callable[[], float]:
        """Return a function that times one call, as it runs after an ordinary kernel.

        Back to back, dependent launches would overlap each other as they cannot in a model.
        """
        spacer, sample = self._spacer_seconds, self._spaced_sampler(calls, num_calls)

        def without_spacer() -> float:
            seconds = sample()
            return max(seconds - spacer, _MIN_OWN_SHARE * seconds)

        return without_spacer

    @functools.cached_property
    def _spacer_seconds(self) -> float:
        self._flush_buffer[:1].neg_()  # so that its kernel is loaded before a capture
        sample = self._spaced_sampler([lambda: None], _NUM_SPACERS)
        return min(sample() for _ in range(_NUM_SAMPLES))

    def _spaced_sampler(self, calls: Sequence[Callable[[], object]], num_calls: int) -> Callable[[], float]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in itertools.islice(itertools.cycle(calls), num_calls):
                self._flush_buffer[:1].neg_()
                call()
        graph.replay()

        def sample() -> float:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            # Flushing the cache also keeps the GPU busy while the replay is queued.
            self._flush_buffer.sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1e3 / num_calls

        return sample
