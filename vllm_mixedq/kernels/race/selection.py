"""Check, then race: give every case a kernel that is known to be right, and the fastest that time allowed."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from vllm_mixedq.errors import printable
from vllm_mixedq.kernels.race import runner
from vllm_mixedq.kernels.race.candidates import Candidate, OwnKernel
from vllm_mixedq.kernels.race.case import Problem
from vllm_mixedq.kernels.race.choice import Choice, Entry, choose
from vllm_mixedq.kernels.race.table import Row, TimingTable
from vllm_mixedq.kernels.race.trial import Job

_FAILURES = {"wrong": "is wrong", "raised": "raised an error", "crashed": "crashed", "hung": "hung"}


@dataclass
class Selection:
    choices: dict[Problem, Choice] = field(default_factory=dict)
    """A case for which no candidate passed has none."""
    warnings: list[str] = field(default_factory=list)


def select(
    candidates: Mapping[Problem, Sequence[Candidate]], device: torch.device, seconds: float, isolate: bool
) -> Selection:
    """Each case's candidates come in order of preference. The race stops after `seconds`; the checks do not."""
    table = TimingTable(device)
    rows = {case: table.rows(case) for case in candidates}
    jobs = [
        Job(case, candidate, case.batch_sizes(device), is_timed=not case.batch_invariant)
        for case, listed in candidates.items()
        for candidate in listed
        if candidate.name not in rows[case]
    ]
    # Should time run out, every case has had its default tried, and then our kernels.
    jobs.sort(key=lambda job: 0 if job.candidate == candidates[job.case][0] else 1 + job.candidate.is_stock)
    run = runner.run_isolated if isolate else runner.run_here
    for job, trial in run(jobs, device, time.monotonic() + seconds):
        if trial.verdict != "untried":
            rows[job.case][job.candidate.name] = table.add(job.case, job.candidate, trial)
    selection = Selection()
    if left := sum(job.candidate.name not in rows[job.case] for job in jobs):
        selection.warnings.append(
            f"{left} of {len(jobs)} kernel trials did not fit in {seconds:.0f} s or in memory. The next start "
            "goes on with them, or `mixedq tune` runs them all."
        )
    for case, listed in candidates.items():
        if choice := _checked_choice(case, listed, rows[case], device):
            selection.choices[case] = choice
    selection.warnings += _dropped(candidates, rows)
    return selection


def passed(listed: Sequence[Candidate], rows: Mapping[str, Row]) -> list[Entry]:
    """Return the candidates that passed, followed by their launch configurations that `tune` has tried."""
    entries = [(c, rows[c.name].trial) for c in listed if c.name in rows and rows[c.name].trial.verdict == "passed"]
    tunable = {candidate.kernel for candidate, _ in entries if isinstance(candidate, OwnKernel)}
    names = {candidate.name for candidate in listed}
    tuned = (row for row in rows.values() if row.kernel in tunable and row.name not in names)
    return entries + [(OwnKernel(row.kernel, row.config), row.trial) for row in tuned if row.trial.verdict == "passed"]


def cached_choice(case: Problem, listed: Sequence[Candidate], rows: Mapping[str, Row]) -> Choice | None:
    entries = passed(listed, rows)
    if not entries:
        return None
    # Kernels sum in different orders, so a choice by timing would let results differ from one start to the next.
    return Choice.only(entries[0][0]) if case.batch_invariant else choose(entries)


def _checked_choice(
    case: Problem, listed: Sequence[Candidate], rows: dict[str, Row], device: torch.device
) -> Choice | None:
    """If the race did not reach the default, check candidates here until one passes."""
    for candidate in listed:
        if candidate.name not in rows:
            job = Job(case, candidate, case.batch_sizes(device), is_timed=False)
            ((_, trial),) = runner.run_here([job], device)
            rows[candidate.name] = Row(candidate.name, candidate.kernel, candidate.config, trial, {})
        if rows[candidate.name].trial.verdict == "passed":
            break
    return cached_choice(case, listed, rows)


def _dropped(candidates: Mapping[Problem, Sequence[Candidate]], rows: Mapping[Problem, Mapping[str, Row]]) -> list[str]:
    """Return one warning for each kernel that failed, however many cases it failed on."""
    failures: dict[str, list[tuple[Problem, Row]]] = {}
    for case, listed in candidates.items():
        for row in filter(None, (rows[case].get(candidate.name) for candidate in listed)):
            if row.trial.verdict in _FAILURES:
                failures.setdefault(row.name, []).append((case, row))
    return [
        f"the {name} kernel is dropped for {len(failed)} of {len(candidates)} layer shapes. On {failed[0][0]} it "
        f"{_FAILURES[failed[0][1].trial.verdict]}: {printable(failed[0][1].trial.detail)}. Please report this with "
        "the output of `mixedq doctor`; `mixedq tune` tries it again."
        for name, failed in failures.items()
    ]
