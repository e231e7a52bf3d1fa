"""Decide which split layers run in one launch, once each of their parts has a kernel of its own.

A planned model can have another mix of schemes in every layer, but few distinct parts. So a start tries only enough
mixes for each part to be in one, and the others follow those that they share a part with.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from vllm_mixedq.kernels.autotune.candidates import Candidate
from vllm_mixedq.kernels.autotune.case import TuningCase
from vllm_mixedq.kernels.autotune.choice import DispatchTable, choose
from vllm_mixedq.kernels.autotune.mixed_case import MixedCase, PartByPart, is_one_launch
from vllm_mixedq.kernels.autotune.schedule import Schedule
from vllm_mixedq.kernels.autotune.selection import Policy, Selection, failure_warnings, run_trials
from vllm_mixedq.kernels.autotune.table import TableRow
from vllm_mixedq.kernels.autotune.trial import TrialJob

Candidates = Mapping[MixedCase, Sequence[Candidate]]
"""Each mix's `candidates_for`."""
Rows = Mapping[str, TableRow]


class _Outcome(NamedTuple):
    """How one launch fared in a mix's own trials."""

    result: Literal["untried", "failed", "checked", "won", "lost"]
    choice: DispatchTable | None = None
    """The launch configuration for each batch size, if it won."""
    wins_plain: bool = False
    """It would have won with no launch configuration too."""


def candidates_for(launches: Sequence[Candidate], part_choices: Sequence[DispatchTable]) -> list[Candidate]:
    """Return the ways to run a mix, the default first. `launches` are one kernel and its startup configurations."""
    part_by_part = PartByPart(choices=tuple(part_choices))
    if all(candidate.kernel == launches[0].kernel for choice in part_choices for _, candidate in choice.ranges):
        return [*launches]  # more launches of the same kernel are no rival
    return [part_by_part, *launches] if part_by_part.is_stock else [*launches, part_by_part]


def representatives(candidates: Candidates) -> list[MixedCase]:
    """Return a few mixes that between them have every part of every mix."""
    parts = {case: _parts_of(case, listed) for case, listed in candidates.items()}
    chosen, left = [], set().union(*parts.values())
    while left:
        chosen.append(max(parts, key=lambda case: len(parts[case] & left)))
        left -= parts[chosen[-1]]
    return chosen


def select_mixes(
    candidates: Candidates, device: torch.device, seconds: float, isolate: bool, policy: Policy
) -> Selection:
    """Return the choice for each mix, as `select` does for other cases. It is absent if the parts must run alone."""
    tried: Any = {case: candidates[case] for case in representatives(candidates)}
    schedule = _RaceSchedule(tried, device, policy.is_timed)
    run_trials(schedule, device, seconds, isolate)
    return Selection(
        choices=choose_mixes(candidates, schedule.rows_of, policy),
        warnings=failure_warnings(tried, schedule.rows),
        num_left_to_tune=schedule.num_left_to_tune(),
    )


def choose_mixes(
    candidates: Candidates, rows_of: Callable[[MixedCase], Rows], policy: Policy, *, is_forecast: bool = False
) -> dict[TuningCase, DispatchTable]:
    """Return the choices that the trials give. A forecast takes it that a check that has yet to run will pass."""
    outcomes = {case: _outcome(case, listed, rows_of(case), policy) for case, listed in candidates.items()}
    parts = {case: _parts_of(case, listed) for case, listed in candidates.items()}
    tried = representatives(candidates)
    choices: dict[TuningCase, DispatchTable] = {}
    for case, listed in candidates.items():
        if case in tried or outcomes[case].result in ("failed", "won", "lost"):
            evidence = {outcomes[case]}
        else:
            evidence = {outcomes[other] for other in tried if parts[case] & parts[other]}
        results = {outcome.result for outcome in evidence}
        tables = {outcome.choice for outcome in evidence}
        if isinstance(listed[0], PartByPart):
            has_winner = len(tables) == 1 or all(outcome.wins_plain for outcome in evidence)
            takes_one_launch = results == {"won"} and has_winner
        else:
            is_checked = "failed" not in results and (is_forecast or "untried" not in results)
            takes_one_launch = is_checked and results != {"lost"}
        if takes_one_launch:
            agreed = tables.pop() if len(tables) == 1 else None
            choices[case] = agreed or DispatchTable.only(_one_launch(listed))
        elif part_by_part := next((one for one in listed if isinstance(one, PartByPart)), None):
            choices[case] = DispatchTable.only(part_by_part)
    return choices


def _one_launch(listed: Sequence[Candidate]) -> Candidate:
    return next(candidate for candidate in listed if not isinstance(candidate, PartByPart))


def _parts_of(case: MixedCase, listed: Sequence[Candidate]) -> set[Hashable]:
    """Return what a trial of the mix vouches for: each scheme and shape, at its place in such a layer."""
    # One launch is checked without fail only where it is the default, so the two kinds of mix stay apart. Beating
    # a mix that has a slow part says nothing of one that is all on stock's kernels, so those stay apart too.
    default = listed[0]
    is_all_stock = isinstance(default, PartByPart) and all(one.candidate_for(1).is_stock for one in default.choices)
    layer = case.rows, case.num_experts, case.top_k, _one_launch(listed), type(default), is_all_stock
    return {(layer, part.gemm, part.first_row, getattr(part.case, "is_down", None)) for part in case.parts}


def _outcome(case: MixedCase, listed: Sequence[Candidate], rows: Rows, policy: Policy) -> _Outcome:
    row = rows.get(_one_launch(listed).name)
    if row is None or row.trial.verdict in ("untried", "deferred"):
        return _Outcome("untried")
    if row.trial.verdict != "passed":
        return _Outcome("failed")
    timed = {one: rows[one.name].trial for one in listed if one.name in rows and rows[one.name].trial.timings}
    if len(timed) < 2 or listed[0] not in timed or case.batch_invariant or not policy.is_timed:
        return _Outcome("checked")
    choice = choose(list(timed.items()), policy.captured_tokens)
    plain = [(one, trial) for one, trial in timed.items() if one.config is None]
    wins_plain = is_one_launch(choose(plain, policy.captured_tokens))
    return _Outcome("won", choice, wins_plain) if is_one_launch(choice) else _Outcome("lost")


class _RaceSchedule(Schedule):
    def timed_jobs(self) -> list[TrialJob]:
        """Return the jobs a mix at a time, since one side's time decides nothing. Races against stock come first."""
        cases = sorted(self._candidates, key=lambda case: not self._candidates[case][0].is_stock)
        return sorted(super().timed_jobs(), key=lambda job: cases.index(job.case))

    def rows_of(self, case: MixedCase) -> Rows:
        """Return a mix's rows. One that is not tried at a start has some if `mixedq tune` has raced it."""
        return self.rows[case] if case in self.rows else self._table.rows(case)
