"""Search our kernels' launch configurations. The table keeps each trial as it ends, so a search resumes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from vllm_mixedq.kernels.ops import kernel_named
from vllm_mixedq.kernels.race import runner
from vllm_mixedq.kernels.race.candidates import Candidate, OwnKernel
from vllm_mixedq.kernels.race.case import Problem
from vllm_mixedq.kernels.race.choice import choose
from vllm_mixedq.kernels.race.selection import passed
from vllm_mixedq.kernels.race.table import Measured, TimingTable
from vllm_mixedq.kernels.race.trial import Job, Trial


class Outcome(NamedTuple):
    """What runs one batch size of a case, beside what ran it before any configuration was searched."""

    case: Problem
    num_tokens: int
    winner: Candidate
    time: Measured
    default: Candidate
    default_time: Measured


class Tuner:
    def __init__(self, candidates: Mapping[Problem, Sequence[Candidate]], device: torch.device, isolate: bool) -> None:
        self._run = runner.run_isolated if isolate else runner.run_here
        self._candidates = candidates
        self._device = device
        self.table = TimingTable(device)
        self.jobs = [job for case in candidates for job in self._jobs_left(case)]

    def run(self) -> Iterator[tuple[Job, Trial]]:
        for job, trial in self._run(self.jobs, self._device):
            self.table.add(job.case, job.candidate, trial)
            yield job, trial

    def outcomes(self) -> Iterator[Outcome]:
        for case, listed in self._candidates.items():
            entries = passed(listed, self.table.rows(case))
            if not entries:
                continue
            trials, choice, (default, usual) = dict(entries), choose(entries), entries[0]
            for size, timing in usual.timings.items():
                winner = choice.runner_of(size)
                time = Measured(trials[winner].timings[size].microseconds)
                yield Outcome(case, size, winner, time, default, Measured(timing.microseconds))

    def _jobs_left(self, case: Problem) -> list[Job]:
        rows, listed, sizes = self.table.rows(case), self._candidates[case], case.batch_sizes(self._device)
        offered = self._configurations(case, listed, sizes)
        new = [
            Job(case, candidate, tuple(its_sizes))
            for candidate, its_sizes in offered.items()
            if candidate.name not in rows
        ]
        # Defaults are timed again beside new rivals. One that failed gets another chance, in case it was mended.
        stale = [c for c in listed if new or c.name not in rows or rows[c.name].trial.verdict != "passed"]
        return [Job(case, candidate, sizes) for candidate in stale] + new

    def _configurations(
        self, case: Problem, listed: Sequence[Candidate], sizes: tuple[int, ...]
    ) -> dict[Candidate, list[int]]:
        """Return each configuration with the batch sizes that its kernel offers it for."""
        offered: dict[Candidate, list[int]] = {}
        weight = case.sample_weight(self._device)
        for name in dict.fromkeys(candidate.kernel for candidate in listed if isinstance(candidate, OwnKernel)):
            for size in sizes:
                for config in case.configs(kernel_named(name), weight, size):
                    if (candidate := OwnKernel(name, config)) not in listed:
                        offered.setdefault(candidate, []).append(size)
        return offered
