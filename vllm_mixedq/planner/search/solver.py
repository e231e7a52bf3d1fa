"""The multiple-choice knapsack, solved exactly: one option a unit, with the least loss for a limit on cost.

`scipy.optimize.milp` finds the same optimum, and the tests compare the two. It is not used here because it is 5 to 10
times as slow on 120 to 320 units and takes most of a second to import, while `--plot` solves 20 times and planning
again from saved scores should answer at once.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class KnapsackItem(NamedTuple):
    cost: float
    loss: float


def solve(units: Sequence[Sequence[KnapsackItem]], limit: float) -> list[int] | None:
    """Return each unit's option, or None if even the cheapest ones cost more than `limit`.

    It extends the set of undominated (cost, loss) totals a unit at a time. The relaxed problem gives a price for
    cost, and with it a bound that drops every total that cannot beat a solution which is already known.
    """
    if sum(min(option.cost for option in options) for options in units) > limit:
        return None
    limit = min(limit, sum(max(option.cost for option in options) for options in units))
    price, known = _greedy(units, limit)
    priced = [np.array([loss + price * cost for cost, loss in options]) for options in units]
    floor = sum(values.min() for values in priced) - price * limit
    gap = sum(options[pick].loss for options, pick in zip(units, known, strict=True)) - floor
    # The optimum is usually far nearer the bound than the greedy answer is, and a narrow search is quick.
    for allowed in (gap / 64, gap / 16, gap / 4, gap):
        picks = _search(units, [values - values.min() for values in priced], limit, allowed)
        if picks and sum(options[pick].loss for options, pick in zip(units, picks, strict=True)) <= floor + allowed:
            return picks
    return known


def _search(
    units: Sequence[Sequence[KnapsackItem]], regrets: list[np.ndarray], limit: float, gap: float
) -> list[int] | None:
    """Return the best choice among those whose regrets, against the relaxed optimum, sum to at most `gap`."""
    totals = np.zeros((1, 3))
    steps = []
    for options, regret in zip(units, regrets, strict=True):
        picks = np.flatnonzero(regret <= gap)
        totals = (totals[:, None] + np.column_stack([np.array(options), regret])[picks]).reshape(-1, 3)
        kept = np.flatnonzero((totals[:, 2] <= gap) & (totals[:, 0] <= limit))
        if not len(kept):
            return None
        kept = kept[np.lexsort((totals[kept, 1], totals[kept, 0]))]
        losses = totals[kept, 1]
        kept = kept[np.r_[True, losses[1:] < np.minimum.accumulate(losses)[:-1]]]
        totals = totals[kept]
        steps.append((kept, picks))
    chosen, state = [], len(totals) - 1
    for kept, picks in reversed(steps):
        state, pick = divmod(int(kept[state]), len(picks))
        chosen.append(int(picks[pick]))
    return chosen[::-1]


def _greedy(units: Sequence[Sequence[KnapsackItem]], limit: float) -> tuple[float, list[int]]:
    """Return the Lagrangian price of cost and a feasible choice, by taking the best upgrades first.

    The price is the worth of the first upgrade that does not fit.
    """
    hulls = [_lower_hull(options) for options in units]
    upgrades = [
        (_worth(options[old], options[new]), unit, old, new)
        for unit, (options, hull) in enumerate(zip(units, hulls, strict=True))
        for old, new in itertools.pairwise(hull)
    ]
    picks = [hull[0] for hull in hulls]
    spent, price = sum(options[pick].cost for options, pick in zip(units, picks, strict=True)), 0.0
    for worth, unit, old, new in sorted(upgrades, reverse=True):
        extra = units[unit][new].cost - units[unit][old].cost
        if picks[unit] == old and spent + extra <= limit:
            picks[unit], spent = new, spent + extra
        else:
            price = price or worth
    return price, picks


def _worth(old: KnapsackItem, new: KnapsackItem) -> float:
    """Return the loss that an upgrade saves for each unit of cost."""
    return (old.loss - new.loss) / (new.cost - old.cost)


def _lower_hull(options: Sequence[KnapsackItem]) -> list[int]:
    """Return the options on the lower convex hull of loss against cost, cheapest first."""
    hull: list[int] = []
    for number in sorted(range(len(options)), key=options.__getitem__):
        new = options[number]
        if hull and new.loss >= options[hull[-1]].loss:
            continue
        while len(hull) > 1 and _worth(options[hull[-2]], options[hull[-1]]) <= _worth(options[hull[-1]], new):
            hull.pop()
        hull.append(number)
    return hull
