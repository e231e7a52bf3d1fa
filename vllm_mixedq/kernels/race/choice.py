"""From timings to a choice: which kernel runs each range of batch sizes. A pure function."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from vllm_mixedq.kernels.race.candidates import Candidate
from vllm_mixedq.kernels.race.timing import Timing
from vllm_mixedq.kernels.race.trial import Trial

_LEAST_GAIN = 0.03
# A change of layout is for every batch size at once, and may cost none of them more than this.
_MOST_LOSS = 0.02

Entry = tuple[Candidate, Trial]


class Choice(NamedTuple):
    turns: tuple[tuple[int, Candidate], ...]
    """Each candidate runs batches of up to its number of tokens. The last one's is 0, for no limit."""

    @staticmethod
    def only(candidate: Candidate) -> "Choice":
        return Choice(((0, candidate),))

    def runner_of(self, num_tokens: int) -> Candidate:
        return next(candidate for limit, candidate in self.turns if num_tokens <= limit or not limit)

    def __str__(self) -> str:
        runs = [list(run)[-1] for _, run in itertools.groupby(self.turns, lambda turn: turn[1].kernel)]
        return ",".join(candidate.kernel + (f"<={limit}" if limit else "") for limit, candidate in runs)


def is_faster(challenger: Timing, holder: Timing) -> bool:
    """Say whether a gain is beyond the noise."""
    margin = max(_LEAST_GAIN * holder.microseconds, 2 * (challenger.noise + holder.noise))
    return challenger.microseconds < holder.microseconds - margin


def choose(entries: Sequence[Entry]) -> Choice:
    """Take candidates that passed, the default first. It keeps every batch size that no other clearly wins."""
    default, usual = entries[0]
    best, best_gain = Choice.only(default), 1.0
    for layout in dict.fromkeys(trial.layout for _, trial in entries):
        winners = _winners([entry for entry in entries if entry[1].layout == layout], list(usual.timings))
        if not winners:
            continue
        pairs = [(trial.timings[size], usual.timings[size]) for size, (_, trial) in winners.items()]
        gains = [theirs.microseconds / ours.microseconds for ours, theirs in pairs]
        gain = statistics.geometric_mean(gains)
        if min(gains) >= 1 - _MOST_LOSS and gain > best_gain and any(itertools.starmap(is_faster, pairs)):
            best, best_gain = _in_turns(winners), gain
    return best


def _winners(entries: list[Entry], sizes: list[int]) -> dict[int, Entry]:
    """Return who runs each batch size among candidates of one layout, or nothing if one size has no runner."""
    winners = {}
    for size in sorted(sizes):
        timed = [entry for entry in entries if size in entry[1].timings]
        if not timed:
            return {}
        holder = timed[0][1].timings[size]
        faster = (entry for entry in timed if is_faster(entry[1].timings[size], holder))
        winners[size] = min(faster, key=lambda entry: entry[1].timings[size].microseconds, default=timed[0])
    return winners


def _in_turns(winners: dict[int, Entry]) -> Choice:
    runs = [list(run)[-1] for _, run in itertools.groupby(winners, lambda size: winners[size][0])]
    return Choice(tuple((size if size < max(winners) else 0, winners[size][0]) for size in runs))
