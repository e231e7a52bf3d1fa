import itertools
import random

import numpy as np
import pytest
from scipy.optimize import Bounds, LinearConstraint, milp

from vllm_mixedq.planner.search.solver import KnapsackItem, solve


def totals(units, picks):
    return tuple(map(sum, zip(*(options[pick] for options, pick in zip(units, picks, strict=True)), strict=True)))


@pytest.mark.parametrize("are_whole", [True, False], ids=["with ties", "without"])
def test_it_equals_trying_every_choice(are_whole):
    chooser = random.Random(0)
    draw = (lambda: chooser.randrange(8)) if are_whole else (lambda: chooser.random() * 8)
    for _ in range(300):
        units = [
            [KnapsackItem(draw(), draw()) for _ in range(chooser.randint(1, 4))] for _ in range(chooser.randint(1, 5))
        ]
        limit = chooser.randrange(25)
        every = [totals(units, picks) for picks in itertools.product(*(range(len(options)) for options in units))]
        best = min((loss for cost, loss in every if cost <= limit), default=None)
        picks = solve(units, limit)
        if best is None:
            assert picks is None
        else:
            cost, loss = totals(units, picks)
            assert cost <= limit
            assert loss == pytest.approx(best)


def test_it_equals_an_integer_program_at_a_models_size():
    chooser = random.Random(1)
    units = []
    for size in [5, 3, 16, 8] * 10:
        weight = chooser.lognormvariate(0, 1)
        units.append(
            [KnapsackItem(size * bits, weight * chooser.uniform(0.8, 1.2) * 4.0 ** (8 - bits)) for bits in range(3, 9)]
        )
    costs, losses = np.array(units).reshape(-1, 2).T
    one_each = LinearConstraint(np.kron(np.eye(len(units)), np.ones(6)), 1, 1)
    for limit in (1111, 1603, 2222):
        constraints = [one_each, LinearConstraint(costs, 0, limit)]
        expected = milp(losses, constraints=constraints, integrality=1, bounds=Bounds(0, 1), options={"mip_rel_gap": 0})
        assert totals(units, solve(units, limit))[1] == pytest.approx(expected.fun)
