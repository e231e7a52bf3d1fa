"""From timings to a choice."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import quick
from vllm_mixedq.kernels.race.candidates import OwnKernel
from vllm_mixedq.kernels.race.choice import choose
from vllm_mixedq.kernels.race.timing import Timing
from vllm_mixedq.kernels.race.trial import Trial

SIZES = (1, 32, 1024)


def entry(name, layout, *times, noise=0.0):
    timings = {size: Timing(time, noise) for size, time in zip(SIZES, times, strict=True) if time}
    return OwnKernel(name), Trial("passed", layout=layout, timings=timings)


STOCK = entry("stock", "plain", 10, 20, 100)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([STOCK, entry("ours", "plain", 9.8, 19.6, 98)], "stock"),
        ([STOCK, entry("ours", "plain", 9, 18, 90, noise=6)], "stock"),
        ([STOCK, entry("ours", "plain", 7, 15, 130)], "ours<=32,stock"),
        ([STOCK, entry("ours", "plain", 12, 15, 130)], "stock<=1,ours<=32,stock"),
        ([STOCK, entry("tuned", "plain", 7, None, None)], "tuned<=1,stock"),
        ([STOCK, entry("repacked", "other", 5, 10, 110)], "stock"),
        ([STOCK, entry("repacked", "other", 5, 10, 101)], "repacked"),
        (
            [entry("marlin", "marlin", 10, 20, 100), entry("a", "plain", 8, 30, 150), entry("b", "plain", 12, 20, 90)],
            "a<=1,b",
        ),
    ],
    ids=["small gain", "noisy gain", "decode", "middle", "one size", "layout loses", "layout wins", "two share"],
)
def test_stock_stays_unless_another_clearly_wins(entries, expected):
    assert str(choose(entries)) == expected


@quick
@given(st.lists(st.tuples(st.sampled_from("ab"), *[st.floats(5, 20)] * 3), min_size=1, max_size=5))
def test_a_choice_has_one_layout_and_is_never_slower_than_stock(rows):
    entries = [entry(str(number), *row) for number, row in enumerate(rows)]
    trials, turns = dict(entries), choose(entries).turns
    assert len({trials[candidate].layout for _, candidate in turns}) == 1
    for size in SIZES:
        runner = choose(entries).runner_of(size)
        assert entries[0][1].timings[size].microseconds / trials[runner].timings[size].microseconds >= 0.98
