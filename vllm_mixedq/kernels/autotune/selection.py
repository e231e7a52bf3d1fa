"""Autotuning at a start: give every case a kernel that passed its check, and the fastest that time allowed."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from vllm_mixedq.errors import printable
from vllm_mixedq.kernels.autotune import runner
from vllm_mixedq.kernels.autotune.candidates import Candidate, OwnKernel
from vllm_mixedq.kernels.autotune.case import TuningCase
from vllm_mixedq.kernels.autotune.choice import USUAL_CAPTURED_TOKENS, DispatchTable, PassedTrial, choose
from vllm_mixedq.kernels.autotune.schedule import Schedule
from vllm_mixedq.kernels.autotune.table import TableRow

AUTOTUNE_SECONDS = 55.0
"""What a start spends on timing. The margin lets the last trial end within a minute."""

_FAILURES = {
    "wrong": "is wrong",
    "raised": "raised an error",
    "crashed": "crashed",
    "hung": "hung",
    "untried": "could not be checked",
}


class Policy(NamedTuple):
    """The engine's settings that bear on the choice."""

    is_timed: bool = True
    """If not, each case gets its first candidate that passes the check."""
    captured_tokens: int = USUAL_CAPTURED_TOKENS
    """The largest batch that the engine replays from a CUDA graph."""


_DEFAULT_POLICY = Policy()


@dataclass
class Selection:
    """What `select` chose, and what the log should say."""

    choices: dict[TuningCase, DispatchTable] = field(default_factory=dict)
    """A case is absent if none of its candidates passed."""
    warnings: list[str] = field(default_factory=list)
    defaults: dict[TuningCase, DispatchTable] = field(default_factory=dict)
    """What would have been chosen with no timing."""
    num_left_to_tune: int = 0
    passed: dict[TuningCase, list[Candidate]] = field(default_factory=dict)
    """The candidates that passed their check."""

    def add(self, case: TuningCase, listed: Sequence[Candidate], rows: Mapping[str, TableRow], policy: Policy) -> None:
        """Record what a case's rows give, if any of its candidates has passed."""
        if choice := cached_choice(case, listed, rows, policy):
            self.choices[case] = choice
            self.passed[case] = [candidate for candidate, _ in passed(listed, rows)]
            self.defaults[case] = DispatchTable.only(self.passed[case][0])


def select(
    candidates: Mapping[TuningCase, Sequence[Candidate]],
    device: torch.device,
    seconds: float,
    isolate: bool,
    policy: Policy = _DEFAULT_POLICY,
) -> Selection:
    """Return a dispatch table for each case, whose candidates come in order of preference.

    Timing stops after `seconds`, but checking does not. With `isolate`, trials run in a child process.
    """
    schedule = Schedule(candidates, device, policy.is_timed)
    run_trials(schedule, device, seconds, isolate)
    selection = Selection(
        warnings=failure_warnings(candidates, schedule.rows), num_left_to_tune=schedule.num_left_to_tune()
    )
    for case, listed in candidates.items():
        selection.add(case, listed, schedule.rows[case], policy)
    return selection


def run_trials(schedule: Schedule, device: torch.device, seconds: float, isolate: bool) -> None:
    """Run a schedule's jobs, and record their trials in it."""
    run = runner.run_isolated if isolate else runner.run_here
    for job, trial in run(schedule.jobs(checks_first=isolate), device, time.monotonic() + seconds):
        schedule.record(job, trial)


def passed(listed: Sequence[Candidate], rows: Mapping[str, TableRow]) -> list[PassedTrial]:
    """Return the candidates that passed, followed by their launch configurations that `tune` has tried."""
    trials = [(c, rows[c.name].trial) for c in listed if c.name in rows and rows[c.name].trial.verdict == "passed"]
    tunable = {candidate.kernel for candidate, _ in trials if isinstance(candidate, OwnKernel)}
    names = {candidate.name for candidate in listed}
    tuned = (row for row in rows.values() if row.kernel in tunable and row.name not in names)
    return trials + [(OwnKernel(row.kernel, row.config), row.trial) for row in tuned if row.trial.verdict == "passed"]


def cached_choice(
    case: TuningCase, listed: Sequence[Candidate], rows: Mapping[str, TableRow], policy: Policy = _DEFAULT_POLICY
) -> DispatchTable | None:
    """Return the dispatch table that the rows give, or None if no candidate has passed."""
    trials = passed(listed, rows)
    if not trials:
        return None
    # Kernels sum in different orders, so a choice by timing would let results differ from one start to the next.
    if case.batch_invariant or not policy.is_timed:
        return DispatchTable.only(trials[0][0])
    return choose(trials, policy.captured_tokens)


def failure_warnings(
    candidates: Mapping[TuningCase, Sequence[Candidate]], rows: Mapping[TuningCase, Mapping[str, TableRow]]
) -> list[str]:
    """Return one warning for each kernel that failed, however many cases it failed on."""
    failures: dict[str, list[tuple[TuningCase, TableRow]]] = {}
    for case, listed in candidates.items():
        for candidate in listed:
            row = rows[case].get(candidate.name)
            # Only the default is reported for lack of memory. Any other is just left untimed.
            if row and row.trial.verdict in _FAILURES and (row.trial.verdict != "untried" or candidate == listed[0]):
                failures.setdefault(row.name, []).append((case, row))
    return [
        f"the {name} kernel is dropped for {len(failed)} of {len(candidates)} layer shapes. On {failed[0][0]} it "
        f"{_FAILURES[failed[0][1].trial.verdict]}: {printable(failed[0][1].trial.detail)}. Please report this with "
        "the output of `mixedq doctor`; `mixedq tune` tries it again."
        for name, failed in failures.items()
    ]
