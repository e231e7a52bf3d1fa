"""Choose from the timings which kernel runs each range of batch sizes. Nothing here runs a kernel."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from vllm_mixedq.kernels.autotune.candidates import Candidate
from vllm_mixedq.kernels.autotune.timing import Timing
from vllm_mixedq.kernels.autotune.trial import Trial

USUAL_CAPTURED_TOKENS = 512

_MIN_GAIN = 0.03
# A change of layout, or the loss of a fusion, affects every batch size. None may fall behind stock by more than this.
_MAX_LOSS = 0.02
# An allowance for the dispatch inside our custom op, which a trial bypasses.
_OP_OVERHEAD_MICROSECONDS = 15.0
# Keeps a noisy difference of two short times positive.
_MIN_UNFUSED_SHARE = 0.1

PassedTrial = tuple[Candidate, Trial]


class DispatchTable(NamedTuple):
    """The candidate that runs each range of batch sizes."""

    ranges: tuple[tuple[int, Candidate], ...]
    """Pairs of (max tokens, candidate), in rising order. The last has 0, for no limit."""

    @staticmethod
    def only(candidate: Candidate) -> "DispatchTable":
        return DispatchTable(((0, candidate),))

    def candidate_for(self, num_tokens: int) -> Candidate:
        return next(candidate for limit, candidate in self.ranges if num_tokens <= limit or not limit)

    def __str__(self) -> str:
        runs = [list(run)[-1] for _, run in itertools.groupby(self.ranges, lambda entry: entry[1].kernel)]
        return ",".join(candidate.kernel + (f"<={limit}" if limit else "") for limit, candidate in runs)


def is_faster(challenger: Timing, incumbent: Timing) -> bool:
    """Return whether the challenger wins by more than both the minimum gain and the noise."""
    margin = max(_MIN_GAIN * incumbent.microseconds, 2 * (challenger.noise + incumbent.noise))
    return challenger.microseconds < incumbent.microseconds - margin


def choose(trials: Sequence[PassedTrial], captured_tokens: int = USUAL_CAPTURED_TOKENS) -> DispatchTable:
    """Return the dispatch table for the candidates that passed. The first is the default, and keeps any near tie.

    `captured_tokens` is the largest batch that replays from a CUDA graph, and so takes no time on the host.
    """
    default, default_trial = trials[0]
    dispatched = {candidate: _dispatched_timings(trial, captured_tokens) for candidate, trial in trials}
    to_beat = _fused_timings(default_trial) if default.is_stock else dispatched[default]
    best, best_gain = DispatchTable.only(default), 1.0
    for layout in dict.fromkeys(trial.layout for _, trial in trials):
        sharing = {candidate: dispatched[candidate] for candidate, trial in trials if trial.layout == layout}
        winners = _winners(sharing, list(to_beat))
        if not winners:
            continue
        pairs = [(sharing[winner][size], to_beat[size]) for size, winner in winners.items()]
        gains = [theirs.microseconds / ours.microseconds for ours, theirs in pairs]
        gain = statistics.geometric_mean(gains)
        # Stock is a floor at every batch size. A default of ours is only a guess, and gives way to a better mean.
        is_no_worse = min(gains) >= 1 - _MAX_LOSS or (not default.is_stock and gain > 1 + _MIN_GAIN)
        if is_no_worse and gain > best_gain and any(itertools.starmap(is_faster, pairs)):
            best, best_gain = _table_of(winners), gain
    return best


def _fused_timings(trial: Trial) -> dict[int, Timing]:
    """Return the times of stock's default at its best, so that any doubt counts against the other candidates.

    A compiled model fuses its activation quantization into the norm or SiLU before it, and skips most of its Python.
    """
    return {
        size: timing._replace(
            microseconds=max(timing.microseconds - timing.fusable, _MIN_UNFUSED_SHARE * timing.microseconds)
        )
        for size, timing in trial.timings.items()
    }


def _dispatched_timings(trial: Trial, captured_tokens: int) -> dict[int, Timing]:
    """Return a candidate's times inside our custom op. Outside a graph, the slower of host and GPU sets the pace."""
    return {
        size: timing._replace(microseconds=max(timing.microseconds, timing.host + _OP_OVERHEAD_MICROSECONDS))
        if timing.host and size > captured_tokens
        else timing
        for size, timing in trial.timings.items()
    }


def _winners(times: dict[Candidate, dict[int, Timing]], sizes: list[int]) -> dict[int, Candidate]:
    """Return the fastest of one layout's candidates at each batch size, or nothing if a size has no timing."""
    winners = {}
    for size in sorted(sizes):
        timed = {candidate: timings[size] for candidate, timings in times.items() if size in timings}
        if not timed:
            return {}
        incumbent = next(iter(timed))
        faster = (candidate for candidate, timing in timed.items() if is_faster(timing, timed[incumbent]))
        winners[size] = min(faster, key=timed.__getitem__, default=incumbent)
    return winners


def _table_of(winners: dict[int, Candidate]) -> DispatchTable:
    runs = [list(run)[-1] for _, run in itertools.groupby(winners, winners.__getitem__)]
    return DispatchTable(tuple((size if size < max(winners) else 0, winners[size]) for size in runs))
