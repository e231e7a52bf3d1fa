"""From timings to a choice."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.planted import PlantedStock
from tests.support.strategies import quick
from vllm_mixedq.kernels.autotune.candidates import OwnKernel
from vllm_mixedq.kernels.autotune.choice import choose
from vllm_mixedq.kernels.autotune.timing import Timing
from vllm_mixedq.kernels.autotune.trial import Trial

SIZES = (1, 32, 1024)


def entry(name, layout, *times, noise=0.0):
    timings = {size: Timing(time, noise) for size, time in zip(SIZES, times, strict=True) if time}
    kind = PlantedStock if name in ("stock", "marlin") else OwnKernel
    return kind(name), Trial("passed", layout=layout, timings=timings)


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


@pytest.mark.parametrize(("prefill", "expected"), [(110, "repacked"), (390, "default")])
def test_a_default_of_ours_gives_way_to_a_better_mean(prefill, expected):
    assert str(choose([entry("default", "plain", 10, 20, 100), entry("repacked", "other", 5, 10, prefill)])) == expected


def on_a_gpu(candidate, *times, layout="plain", host=5.0, fusable=(0, 0, 0)):
    timings = {size: Timing(time, 0.0, host, saved) for size, time, saved in zip(SIZES, times, fusable, strict=True)}
    return candidate, Trial("passed", layout=layout, timings=timings)


@pytest.mark.parametrize(
    ("ours", "layout", "unfused", "fused"),
    [
        ((9.6, 30, 130), "plain", "ours<=1,stock", "stock"),
        ((5, 30, 130), "plain", "ours<=1,stock", "stock"),
        ((9, 19, 96), "other", "ours", "stock"),
        ((6, 15, 94), "other", "ours", "ours"),
    ],
    ids=["a small gain at one size", "the other sizes would pay", "within the fusion", "beyond the fusion"],
)
def test_a_challenger_must_pay_for_the_fusion_that_it_undoes(ours, layout, unfused, fused):
    challenger = on_a_gpu(OwnKernel("ours"), *ours, layout=layout)
    for fusable, expected in ((0, 0, 0), unfused), ((2, 2, 6), fused):
        assert str(choose([on_a_gpu(PlantedStock("stock"), 10, 20, 100, fusable=fusable), challenger])) == expected


@pytest.mark.parametrize(("captured_tokens", "expected"), [(1024, "ours"), (512, "ours<=32,stock"), (0, "stock")])
def test_outside_a_graph_the_hosts_time_counts(captured_tokens, expected):
    entries = [on_a_gpu(PlantedStock("stock"), 10, 20, 100), on_a_gpu(OwnKernel("ours"), 7, 15, 80, host=167)]
    assert str(choose(entries, captured_tokens)) == expected


def test_stock_is_not_dispatched_to_where_our_op_would_hold_it_up():
    stock = on_a_gpu(PlantedStock("stock"), 10, 20, 100, host=120)
    assert str(choose([stock, on_a_gpu(OwnKernel("ours"), 7, 15, 200)])) == "stock"


@quick
@given(st.lists(st.tuples(st.sampled_from("ab"), *[st.floats(5, 20)] * 3), min_size=1, max_size=5))
def test_a_choice_has_one_layout_and_is_never_slower_than_stock(rows):
    entries = [entry(str(number or "stock"), *row) for number, row in enumerate(rows)]
    trials, ranges = dict(entries), choose(entries).ranges
    assert len({trials[candidate].layout for _, candidate in ranges}) == 1
    for size in SIZES:
        runner = choose(entries).candidate_for(size)
        assert entries[0][1].timings[size].microseconds / trials[runner].timings[size].microseconds >= 0.98
