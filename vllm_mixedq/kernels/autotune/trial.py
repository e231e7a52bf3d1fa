"""A trial: check one candidate against the reference on one case, and time it."""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.kernels.autotune import flashinfer_tuning
from vllm_mixedq.kernels.autotune.candidates import Candidate
from vllm_mixedq.kernels.autotune.case import Prepared, TuningCase
from vllm_mixedq.kernels.autotune.timing import Stopwatch, Timing, is_long_call, num_copies, timing_of
from vllm_mixedq.kernels.ops import kernel_named
from vllm_mixedq.numerics.weights import slabs
from vllm_mixedq.schemes.kernel_support import REFERENCE
from vllm_mixedq.utils.formatting import cause_of

Verdict = Literal["passed", "wrong", "raised", "crashed", "hung", "untried", "deferred"]

# Marlin rounds scales and weights to 16 bits, which with a bf16 output comes to about 0.3%.
_RMS_TOLERANCE = 0.01
_PEAK_TOLERANCE = 0.06
# A wrong scale multiplies every output alike, where rounding averages out. So a fitted gain shows it through noise.
_GAIN_TOLERANCE = 0.015


class TrialJob(NamedTuple):
    """A trial to run."""

    case: TuningCase
    candidate: Candidate
    batch_sizes: tuple[int, ...]
    is_timed: bool = True
    needs_isolation: bool = False
    """The candidate has ended or hung a process before, so it is run in a child or not at all."""


@dataclass(frozen=True)
class Trial:
    """The result of a trial. The verdict "untried" means that memory ran out, and "deferred" that time did."""

    verdict: Verdict
    detail: str = ""
    layout: str = ""
    timings: dict[int, Timing] = field(default_factory=dict)


OUT_OF_TIME = Trial("deferred", "time ran out")


def why_wrong(actual: Tensor, expected: Tensor, tolerance: float = 1.0) -> str | None:
    """Return how `actual` differs from `expected`, or None if it is close enough.

    The peak error is bounded as well as the RMS error, since an average can hide one bad tile.
    """
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return f"it gave {actual.dtype} {list(actual.shape)} for {expected.dtype} {list(expected.shape)}"
    by_slab = torch.stack(
        [_error_terms(actual[rows], expected[rows]) for rows in slabs(len(expected), expected.shape[1], actual.device)]
    )
    energy, gap_energy, overlap = by_slab[:, :3].sum(0)
    rms, gain_error = float((gap_energy / energy).sqrt()), float(overlap / energy)
    peak = float(by_slab[:, 3].max() * (expected.numel() / energy).sqrt())
    if not (rms <= _RMS_TOLERANCE * tolerance and peak <= _PEAK_TOLERANCE * tolerance):
        return f"its error is {rms:.1%} on average and {peak:.1%} at worst"
    # A few large inputs can carry a whole row, so the noise is taken to average out over rows alone.
    noise = max(0.0, rms**2 - gain_error**2) ** 0.5
    if abs(gain_error) > _GAIN_TOLERANCE + 2 * noise / len(expected) ** 0.5:
        return f"its results are {1 + gain_error:.3f} times what they should be"
    return None


def _error_terms(actual: Tensor, expected: Tensor) -> Tensor:
    """Return the sums of expected^2, gap^2 and gap * expected, and the largest gap beyond the relative tolerance."""
    expected = expected.float().flatten()
    gap = actual.float().flatten() - expected
    sums = expected.dot(expected), gap.dot(gap), gap.dot(expected)
    return torch.stack([*sums, gap.abs_().sub_(expected.abs(), alpha=_RMS_TOLERANCE).max()])


class Bench:
    """Runs trials in this process, keeping a case's weight and reference outputs for its next candidate."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._case: TuningCase | None = None
        self._reference_outputs: dict[tuple[TuningCase, int], Tensor] = {}
        self._quantization_times: dict[torch.Size, float] = {}

    @functools.cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self.device)

    @torch.no_grad()
    def run(self, job: TrialJob, heartbeat: Callable[[], None] = lambda: None) -> Trial:
        """Return the job's trial. `heartbeat` is called between steps, and may raise `TimeoutError` to give up."""
        try:
            return self._run(job, heartbeat)
        except (torch.OutOfMemoryError, MemoryError):
            return Trial("untried", "there was not enough memory")
        except TimeoutError:
            return OUT_OF_TIME
        except Exception as failure:
            return Trial("raised", f"{type(failure).__name__}: {cause_of(failure)}")

    def _run(self, job: TrialJob, heartbeat: Callable[[], None]) -> Trial:
        case = job.case
        if case != self._case:
            self._weight, self._bias = case.sample_weight(self.device), case.sample_bias(self.device)
            self._case, self._reference_outputs = case, {}
        count = num_copies(case.bytes_of(self._weight), self.device) if job.is_timed else 1
        copies = [job.candidate.prepare(case, case.copy_of(self._weight)) for _ in range(count)]

        def run_each_size() -> None:
            for size in reversed(job.batch_sizes):
                heartbeat()
                copies[0].multiply(case.sample_input(size, self.device), self._bias)

        tuning = flashinfer_tuning.tuned(job.candidate, self.device, run_each_size)
        with tuning if job.is_timed else contextlib.nullcontext():
            return self._check_and_time(job, copies, heartbeat)

    def _check_and_time(self, job: TrialJob, copies: list[Prepared], heartbeat: Callable[[], None]) -> Trial:
        case = job.case
        as_run = case.with_16_bit_input() if job.candidate.keeps_16_bit_input else case
        timings = {}
        for size in job.batch_sizes:
            checked_seconds = []
            # A batch that ends inside a tile is the likelier to go wrong.
            for num_tokens in filter(None, (size - 1, size)):
                heartbeat()
                x = case.sample_input(num_tokens, self.device)
                expected = self._reference_output(as_run, x)
                bias = None if self._bias is None else self._bias.clone()
                start = time.perf_counter()
                actual = copies[0].multiply(x.clone(), bias)
                checked_seconds.append(time.perf_counter() - start)
                if reason := why_wrong(actual, expected, as_run.tolerance):
                    return Trial("wrong", f"at {num_tokens} tokens {reason}")
            if reason := self._why_wrong_lookup(case, copies[0], size):
                return Trial("wrong", f"looking up {size} rows, {reason}")
            if job.is_timed and is_long_call(case.bytes_of(self._weight), size, self.device):
                timings[size] = timing_of(checked_seconds)
            elif job.is_timed:
                calls = [functools.partial(copy.multiply, x, bias) for copy in copies]
                for call in calls:
                    call()
                timings[size] = self._stopwatch.time(calls)
                if job.candidate.is_stock:
                    fusable = self._time_quantization(x, len(calls)) if as_run.has_fusable_input else 0.0
                    if job.candidate.concatenates(case):
                        fusable += self._stopwatch.time(
                            [functools.partial(torch.cat, [actual], 1)] * len(calls)
                        ).microseconds
                    timings[size] = timings[size]._replace(fusable=fusable)
        return Trial("passed", layout=copies[0].layout, timings=timings)

    def _why_wrong_lookup(self, case: TuningCase, prepared: Prepared, num_tokens: int) -> str | None:
        if prepared.look_up is None:
            return None
        row_numbers = case.sample_row_numbers(num_tokens, self.device)
        reference = case.prepared(kernel_named(REFERENCE), REFERENCE, self._weight, None).look_up
        assert reference is not None
        return why_wrong(prepared.look_up(row_numbers), reference(row_numbers))

    def _time_quantization(self, x: Tensor, num_calls: int) -> float:
        """Return the microseconds of one launch that reads `x` and writes bytes, which is what a fusion saves."""
        if x.shape not in self._quantization_times:
            call = functools.partial(x.to, torch.int8)
            call()
            self._quantization_times[x.shape] = self._stopwatch.time([call] * num_calls).microseconds
        return self._quantization_times[x.shape]

    def _reference_output(self, case: TuningCase, x: Tensor) -> Tensor:
        if (case, len(x)) not in self._reference_outputs:
            self._reference_outputs[case, len(x)] = case.reference_output(self._weight, x, self._bias)
        return self._reference_outputs[case, len(x)]
