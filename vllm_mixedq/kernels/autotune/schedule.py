"""Which trials a start runs, and in what order, given what earlier starts found."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch

from vllm_mixedq.kernels.autotune import flashinfer_tuning
from vllm_mixedq.kernels.autotune.candidates import Candidate
from vllm_mixedq.kernels.autotune.case import TuningCase
from vllm_mixedq.kernels.autotune.table import TimingTable
from vllm_mixedq.kernels.autotune.trial import Trial, TrialJob

MAX_ATTEMPTS = 3
"""How many starts try a candidate that raises, crashes, hangs or runs out of memory."""

_TRANSIENT_FAULTS = ("raised", "crashed", "hung", "untried")


def is_slow_to_compile(candidate: Candidate) -> bool:
    """Return whether compiling the candidate would use up a start's time. Humming builds dozens of kernels a shape."""
    return candidate.kernel == "humming" or flashinfer_tuning.must_be_compiled(candidate)


class Schedule:
    """The trials of one start. Each case's candidates come in order of preference.

    Call `record` with each job's trial before drawing the next job.
    """

    def __init__(
        self, candidates: Mapping[TuningCase, Sequence[Candidate]], device: torch.device, is_timed: bool
    ) -> None:
        self._candidates = candidates
        self._device = device
        self._is_timed = is_timed
        self._table = TimingTable(device)
        # Cases with one signature share their files, so they must go by the same rows now as at the next start.
        shared = {repr(case.signature()): self._table.rows(case) for case in candidates}
        self.rows = {case: shared[repr(case.signature())] for case in candidates}
        self._tried: set[tuple[TuningCase, Candidate]] = set()

    def checks(self) -> Iterator[TrialJob]:
        """Yield untimed jobs until one candidate of each case has passed."""
        for case, candidates in self._candidates.items():
            for candidate in itertools.takewhile(lambda one: one.needs_check, candidates):
                if self._verdict(case, candidate) == "deferred" or self._is_due(case, candidate):
                    self._tried.add((case, candidate))
                    yield self._job(case, candidate, is_timed=False)
                if self._verdict(case, candidate) == "passed":
                    break

    def timed_jobs(self) -> list[TrialJob]:
        """Return the timed jobs. Call it before any check has run, since it goes by what the table lacks."""
        jobs = []
        for case, candidates in self._candidates.items():
            others = [candidate for candidate in candidates[1:] if not is_slow_to_compile(candidate)]
            due = [candidate for candidate in (*candidates[:1], *others) if self._is_due(case, candidate)]
            if due and self._is_autotuned(case):
                to_time = (one for one in candidates if one in due or self._is_only_checked(case, one))
                jobs += [self._job(case, candidate, is_timed=True) for candidate in to_time]
        # Should time run out, every case has had its default timed, and then our kernels.
        jobs.sort(key=lambda job: 0 if job.candidate == self._candidates[job.case][0] else 1 + job.candidate.is_stock)
        return jobs

    def jobs(self, checks_first: bool) -> Iterator[TrialJob]:
        """Yield every job. `checks_first` keeps the deadline from killing a compilation that serving needs anyway."""
        timed_jobs = self.timed_jobs()
        if checks_first:
            yield from self.checks()
        for job in timed_jobs:
            if (job.case, job.candidate) not in self._tried or self._verdict(job.case, job.candidate) == "passed":
                yield job
        yield from self.checks()

    def record(self, job: TrialJob, trial: Trial) -> None:
        """Save a trial in the table, unless it says less than the row that is there."""
        case, candidate = job.case, job.candidate
        # Another engine on this machine may have got further meanwhile.
        rows = self._table.rows(case) | self.rows[case] if trial.verdict == "deferred" else self.rows[case]
        before = rows.get(candidate.name)
        verdict_before = before.trial.verdict if before else None
        is_cut_short = trial.verdict in ("deferred", "untried")
        if not is_cut_short:
            self._tried.add((case, candidate))
        # Once stock's default has passed its check, a fault in timing does not drop it: stock vLLM would run it.
        is_excused = is_cut_short or (trial.verdict in _TRANSIENT_FAULTS and self._is_stock_default(case, candidate))
        if before and verdict_before in ("passed", "wrong") and is_excused:
            self.rows[case][candidate.name] = before
            return
        attempts = 1 + (before.attempts if before and verdict_before in _TRANSIENT_FAULTS else 0)
        self.rows[case][candidate.name] = self._table.add(case, candidate, trial, attempts)

    def num_left_to_tune(self) -> int:
        """Count the candidates that have no time, and no fault to account for that."""
        return sum(
            self._verdict(case, candidate) in (None, "deferred", "untried") or self._is_only_checked(case, candidate)
            for case, candidates in self._candidates.items()
            if self._is_autotuned(case) and len(candidates) > 1
            for candidate in candidates
        )

    def _is_autotuned(self, case: TuningCase) -> bool:
        return self._is_timed and not case.batch_invariant

    def _verdict(self, case: TuningCase, candidate: Candidate) -> str | None:
        row = self.rows[case].get(candidate.name)
        return row.trial.verdict if row else None

    def _is_only_checked(self, case: TuningCase, candidate: Candidate) -> bool:
        return self._verdict(case, candidate) == "passed" and not self.rows[case][candidate.name].trial.timings

    def _is_stock_default(self, case: TuningCase, candidate: Candidate) -> bool:
        return candidate.is_stock and candidate == self._candidates[case][0]

    def _is_due(self, case: TuningCase, candidate: Candidate) -> bool:
        """Return whether the candidate should be tried at this start."""
        if (case, candidate) in self._tried:
            return False
        verdict = self._verdict(case, candidate)
        if verdict not in _TRANSIENT_FAULTS:
            return verdict is None
        # Where order alone decides, or only the reference is left, an old fault must not be what settles it.
        is_needed = not self._is_autotuned(case) or all(
            self._verdict(case, one) != "passed" for one in self._candidates[case]
        )
        return (
            is_needed
            or self._is_stock_default(case, candidate)
            or self.rows[case][candidate.name].attempts < MAX_ATTEMPTS
        )

    def _job(self, case: TuningCase, candidate: Candidate, is_timed: bool) -> TrialJob:
        was_fatal = self._verdict(case, candidate) in ("crashed", "hung")
        return TrialJob(case, candidate, case.batch_sizes(self._device), is_timed=is_timed, needs_isolation=was_fatal)
