"""The search behind `mixedq tune`: every candidate, and every launch configuration of our kernels.

Each trial is saved as it ends, so an interrupted search resumes.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from vllm_mixedq.kernels.autotune import runner
from vllm_mixedq.kernels.autotune.candidates import Candidate, OwnKernel
from vllm_mixedq.kernels.autotune.case import TuningCase
from vllm_mixedq.kernels.autotune.choice import DispatchTable, choose
from vllm_mixedq.kernels.autotune.mixed_case import MixedCase
from vllm_mixedq.kernels.autotune.mixed_selection import candidates_for
from vllm_mixedq.kernels.autotune.selection import cached_choice, passed
from vllm_mixedq.kernels.autotune.table import Measured, TimingTable
from vllm_mixedq.kernels.autotune.trial import Trial, TrialJob
from vllm_mixedq.kernels.ops import kernel_named
from vllm_mixedq.schemes.kernel_support import REFERENCE


class TuningResult(NamedTuple):
    """The winner at one batch size of a case, beside the default."""

    case: TuningCase
    num_tokens: int
    winner: Candidate
    time: Measured
    default: Candidate
    default_time: Measured


class Tuner:
    """Runs the trials that the timing table lacks, with no deadline."""

    def __init__(
        self,
        candidates: Mapping[TuningCase, Sequence[Candidate]],
        device: torch.device,
        isolate: bool,
        mixes: Mapping[MixedCase, Sequence[Candidate]] | None = None,
    ) -> None:
        """`mixes` has the split layers, each with the candidates that could run it in one launch."""
        self._run = runner.run_isolated if isolate else runner.run_here
        self._candidates = dict(candidates)
        self._mixes = mixes or {}
        self._device = device
        self.table = TimingTable(device)
        self.jobs = [job for case in candidates for job in self._jobs_left(case)]

    @property
    def max_trials(self) -> int:
        """The most trials that `run` can yield. Those of split layers depend on which kernels their parts get."""
        return len(self.jobs) + sum(1 + len(launches) for launches in self._mixes.values())

    def run(self) -> Iterator[tuple[TrialJob, Trial]]:
        for job, trial in self._run(itertools.chain(self.jobs, self._mix_jobs()), self._device):
            if trial.verdict != "untried":
                self.table.add(job.case, job.candidate, trial)
            yield job, trial

    def results(self) -> Iterator[TuningResult]:
        """Yield the winner for each case and batch size, from the table."""
        for case, listed in self._candidates.items():
            passing = passed(listed, self.table.rows(case))
            if not passing:
                continue
            trials, choice, (default, default_trial) = dict(passing), choose(passing), passing[0]
            for size, timing in default_trial.timings.items():
                winner = choice.candidate_for(size)
                time = Measured(trials[winner].timings[size].microseconds)
                yield TuningResult(
                    case=case,
                    num_tokens=size,
                    winner=winner,
                    time=time,
                    default=default,
                    default_time=Measured(timing.microseconds),
                )

    def _mix_jobs(self) -> Iterator[TrialJob]:
        """Yield the race of every mix, where a start runs only a few. It is drawn once the parts have been timed."""
        parts = {part.case for case in self._mixes for part in case.parts}
        choices = {part: cached_choice(part, self._candidates.get(part, ()), self.table.rows(part)) for part in parts}
        reference = DispatchTable.only(OwnKernel(REFERENCE))
        for case, launches in self._mixes.items():
            listed = candidates_for(launches, [choices[part.case] or reference for part in case.parts])
            self._candidates[case], rows = listed, self.table.rows(case)
            # Both sides are timed together, so that they meet the same conditions.
            if any(one.name not in rows or not rows[one.name].trial.timings for one in listed):
                yield from (TrialJob(case, one, case.batch_sizes(self._device)) for one in listed)

    def _jobs_left(self, case: TuningCase) -> list[TrialJob]:
        rows, listed, sizes = self.table.rows(case), self._candidates[case], case.batch_sizes(self._device)
        offered = self._configurations(case, listed, sizes)
        new = [
            TrialJob(case, candidate, tuple(config_sizes))
            for candidate, config_sizes in offered.items()
            if candidate.name not in rows
        ]
        # Defaults are timed again beside new configurations. So is a candidate that failed, in case it was fixed.
        stale = [c for c in listed if new or c.name not in rows or not rows[c.name].trial.timings]
        return [TrialJob(case, candidate, sizes) for candidate in stale] + new

    def _configurations(
        self, case: TuningCase, listed: Sequence[Candidate], sizes: tuple[int, ...]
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
