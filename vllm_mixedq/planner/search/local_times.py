"""Times from this machine: its timing table's for quantized weights, and 16-bit ones that are taken on the spot."""

import functools

import torch

from vllm_mixedq.engine.tools.timings import TableTimes
from vllm_mixedq.kernels.autotune.timing import Stopwatch, num_copies
from vllm_mixedq.recipes.costs import Time
from vllm_mixedq.schemes.roofline import GemmShape
from vllm_mixedq.schemes.targets import Target


class LocalTimes:
    """The times of a model whose 16-bit type is `dtype`, on this machine's device."""

    def __init__(self, target: Target, dtype: str) -> None:
        self._dtype: torch.dtype = torch.float16 if 0 < target.sm < 80 else getattr(torch, dtype)
        self._device = torch.device("cuda" if target.sm else "cpu")
        table = TableTimes(self._device, target, self._dtype)
        self.measured = table.measured
        self.scaled = functools.cache(table.scaled)
        self._time_16_bit = functools.cache(self._measure_16_bit)

    def unquantized(self, shape: GemmShape) -> Time:
        """Return one token's time in 16 bits. Its experts are timed as one matrix, which is only an estimate."""
        rows = shape.rows * max(1, round(shape.num_active(1)))
        return Time(self._time_16_bit(rows, shape.cols), shape.num_experts == 1)

    @torch.no_grad()
    def _measure_16_bit(self, rows: int, cols: int) -> float:
        x = torch.ones(1, cols, dtype=self._dtype, device=self._device)
        copies = [x.new_ones(rows, cols) for _ in range(num_copies(2 * rows * cols, self._device))]
        calls = [functools.partial(torch.nn.functional.linear, x, weight) for weight in copies]
        for call in calls:
            call()
        return Stopwatch(self._device).time(calls).microseconds
