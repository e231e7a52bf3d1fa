"""Try one candidate on one case: is it right, and how fast?"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.kernels.race.candidates import Candidate, OwnKernel
from vllm_mixedq.kernels.race.case import Problem
from vllm_mixedq.kernels.race.timing import Stopwatch, Timing, num_copies
from vllm_mixedq.schemes.kernels import REFERENCE

Verdict = Literal["passed", "wrong", "raised", "crashed", "hung", "untried"]

# Marlin rounds scales and weights to 16 bits, which with a bf16 output comes to about 0.3%.
_RMS_TOLERANCE = 0.01
_PEAK_TOLERANCE = 0.06


class Job(NamedTuple):
    case: Problem
    candidate: Candidate
    batch_sizes: tuple[int, ...]
    is_timed: bool = True


@dataclass(frozen=True)
class Trial:
    """`untried` means that something other than the kernel got in the way."""

    verdict: Verdict
    detail: str = ""
    layout: str = ""
    timings: dict[int, Timing] = field(default_factory=dict)


def why_wrong(actual: Tensor, expected: Tensor, tolerance: float = 1.0) -> str | None:
    """Bound the largest error too, since an average can hide one bad tile."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return f"it gave {actual.dtype} {list(actual.shape)} for {expected.dtype} {list(expected.shape)}"
    expected = expected.float()
    gap, size = (actual.float() - expected).abs_(), expected.norm() / expected.numel() ** 0.5
    rms = float(gap.norm() / expected.norm())
    peak = float(gap.sub_(expected.abs(), alpha=_RMS_TOLERANCE).max() / size)
    if rms <= _RMS_TOLERANCE * tolerance and peak <= _PEAK_TOLERANCE * tolerance:
        return None
    return f"its error is {rms:.1%} on average and {peak:.1%} at worst"


class Bench:
    """Runs jobs in this process, keeping a case's weight and answers for its next candidate."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._case: Problem | None = None
        self._answers: dict[int, tuple[Tensor, Tensor]] = {}

    @functools.cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self.device)

    @torch.no_grad()
    def run(self, job: Job, still_alive: Callable[[], None] = lambda: None) -> Trial:
        """`still_alive` is called between steps. It may raise `TimeoutError` to give up."""
        try:
            return self._run(job, still_alive)
        except (torch.OutOfMemoryError, MemoryError):
            return Trial("untried", "there was not enough memory")
        except TimeoutError:
            return Trial("untried", "time ran out")
        except Exception as failure:
            first_line = str(failure).strip().partition("\n")[0]
            return Trial("raised", f"{type(failure).__name__}: {first_line[:300]}")

    def _run(self, job: Job, still_alive: Callable[[], None]) -> Trial:
        case = job.case
        if case != self._case:
            self._weight, self._bias = case.sample_weight(self.device), case.sample_bias(self.device)
            self._case, self._answers = case, {}
        count = num_copies(case.bytes_of(self._weight), self.device) if job.is_timed else 1
        copies = [job.candidate.prepare(case, case.copy_of(self._weight)) for _ in range(count)]
        timings = {}
        for size in job.batch_sizes:
            # A batch that ends inside a tile is the likelier to go wrong.
            for num_tokens in {size, size - 1} - {0}:
                still_alive()
                x, expected = self._answer(case, self._weight, num_tokens)
                bias = None if self._bias is None else self._bias.clone()
                if problem := why_wrong(copies[0].multiply(x.clone(), bias), expected, case.tolerance):
                    return Trial("wrong", f"at {num_tokens} tokens {problem}")
            if job.is_timed:
                calls = [functools.partial(copy.multiply, self._answers[size][0], None) for copy in copies]
                for call in calls:
                    call()
                timings[size] = self._stopwatch.time(calls)
        return Trial("passed", layout=copies[0].layout, timings=timings)

    def _answer(self, case: Problem, weight: object, num_tokens: int) -> tuple[Tensor, Tensor]:
        if num_tokens not in self._answers:
            x = case.sample_input(num_tokens, self.device)
            self._answers[num_tokens] = x, OwnKernel(REFERENCE).prepare(case, weight).multiply(x, self._bias)
        return self._answers[num_tokens]
