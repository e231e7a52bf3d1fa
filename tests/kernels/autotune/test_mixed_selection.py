"""The check of one launch, its race against a layer's parts, and which mixes a start pays for."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support.mixing import cpu_kernel_that_mixes
from tests.support.planted import PlantedStock
from vllm_mixedq.kernels.autotune.candidates import OwnKernel
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.choice import DispatchTable
from vllm_mixedq.kernels.autotune.expert_case import GroupedCase
from vllm_mixedq.kernels.autotune.mixed_case import MixedCase, MixedPart, PartByPart, is_one_launch
from vllm_mixedq.kernels.autotune.mixed_selection import candidates_for, choose_mixes, representatives, select_mixes
from vllm_mixedq.kernels.autotune.selection import Policy
from vllm_mixedq.kernels.autotune.table import TimingTable
from vllm_mixedq.kernels.autotune.timing import Stopwatch, Timing
from vllm_mixedq.kernels.autotune.trial import Bench, Trial, TrialJob
from vllm_mixedq.kernels.autotune.tuning import Tuner
from vllm_mixedq.kernels.cpu.kernel import CpuKernel
from vllm_mixedq.schemes.names import parse_weight
from vllm_mixedq.schemes.schema import FP8_G128, FP8_TOKEN
from vllm_mixedq.schemes.targets import CPU, gpu

DEVICE = torch.device("cpu")
ONE_LAUNCH = OwnKernel("cpu")
STOCK, OTHER = DispatchTable.only(PlantedStock("stock")), DispatchTable.only(OwnKernel("reference"))


@pytest.fixture(autouse=True)
def empty_table(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))


def gemm(name, rows=16, **fields):
    weight = parse_weight(name)
    fields = {"input": None, "target": CPU, "has_bias": True} | fields
    return GemmCase(
        weight=weight, dtype=torch.bfloat16, rows=rows, cols=256, block=weight.block_shape(rows, 256), **fields
    )


def mix(*widths, **fields):
    parts = (MixedPart(gemm(f"int{bits}_g32", **fields), 16 * number) for number, bits in enumerate(widths))
    return MixedCase(parts=tuple(parts), rows=16 * len(widths) + 3)


EXPERTS = MixedCase(
    parts=tuple(
        MixedPart(GroupedCase(gemm(name), 2, 1, is_down=True), 0, members)
        for name, members in (("int3_g32", (0, 2)), ("int5_g32_zp", (3,)))
    ),
    rows=16,
    num_experts=5,
    top_k=2,
)
TWO_INPUTS = MixedCase(
    parts=(
        MixedPart(gemm("fp8_channel", input=FP8_TOKEN, target=gpu(90)), 0),
        MixedPart(gemm("fp8_block", input=FP8_G128, target=gpu(90)), 16),
    ),
    rows=32,
)


def trial(case, candidate=ONE_LAUNCH):
    return Bench(DEVICE).run(TrialJob(case, candidate, (1, 16), is_timed=False))


@pytest.mark.parametrize("case", [mix(4, 3, 4), EXPERTS, TWO_INPUTS], ids=["linear", "experts", "two inputs"])
def test_both_ways_of_running_a_layer_pass_the_check(case):
    with cpu_kernel_that_mixes():
        for candidate in (ONE_LAUNCH, PartByPart(choices=(DispatchTable.only(ONE_LAUNCH),) * len(case.parts))):
            assert (trial(case, candidate).verdict, trial(case, candidate).detail) == ("passed", "")


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        *((mix(4, 3, 4), fault) for fault in ("swaps_parts", "drops_bias", "writes_everywhere")),
        *((EXPERTS, fault) for fault in ("ignores_expert_indices", "drops_bias", "writes_everywhere")),
    ],
)
def test_a_wrong_launch_fails_the_check(case, fault):
    with cpu_kernel_that_mixes(fault):
        assert trial(case).verdict == "wrong"


@pytest.mark.parametrize(
    "case", [gemm("int4_g32", is_looked_up=True), mix(4, is_looked_up=True)], ids=["alone", "padded"]
)
def test_an_embeddings_check_covers_its_lookups(case):
    def misses_the_last_row(kernel, weight, row_numbers):
        return look_up(kernel, weight, row_numbers.clamp(max=weight.rows - 2))

    look_up = CpuKernel.look_up
    with cpu_kernel_that_mixes():
        assert trial(case).verdict == "passed"
        with mock.patch.object(CpuKernel, "look_up", misses_the_last_row):
            assert "looking up 1 rows" in trial(case).detail
            assert trial(gemm("int4_g32")).verdict == "passed"
    assert gemm("int4_g32").signature() != gemm("int4_g32", is_looked_up=True).signature()


def listed(cases, part_choice):
    return {case: candidates_for([ONE_LAUNCH], [part_choice] * len(case.parts)) for case in cases}


def autotune(candidates, microseconds=None, seconds=60, fault=None, cat_microseconds=0, **policy):
    """Return the mixes that get one launch, and the jobs run. `microseconds` gives one launch's time against 10."""
    jobs, run = [], Bench.run

    def recorded(bench, job, heartbeat):
        jobs.append(job)
        time = microseconds(job.case) if microseconds and job.candidate == ONE_LAUNCH else 10

        def timed(stopwatch, calls):
            return Timing(cat_microseconds if calls[0].func is torch.cat else time, 0.0)

        with mock.patch.object(Stopwatch, "time", timed):
            return run(bench, job, heartbeat)

    with (
        cpu_kernel_that_mixes(fault),
        mock.patch.object(Bench, "run", recorded),
        mock.patch.object(Stopwatch, "__init__", return_value=None),
    ):
        choices = select_mixes(candidates, DEVICE, seconds, False, Policy(**policy)).choices
    return {case for case, choice in choices.items() if is_one_launch(choice)}, jobs


@pytest.mark.parametrize(
    ("part_choice", "microseconds", "expected"),
    [(STOCK, 9.9, False), (STOCK, 8, True), (OTHER, 10.1, True), (OTHER, 12, False)],
    ids=["stock keeps a tie", "stock loses", "one launch keeps a tie", "one launch loses"],
)
def test_the_default_stays_until_the_other_measures_faster(part_choice, microseconds, expected):
    candidates = listed([mix(4, 3)], part_choice)
    chosen, jobs = autotune(candidates, lambda case: microseconds)
    assert (bool(chosen), len(jobs)) == (expected, 2)
    assert autotune(candidates) == (chosen, [])
    assert bool(autotune(candidates, is_timed=False)[0]) == (part_choice == OTHER)


@pytest.mark.parametrize(
    ("fields", "settings"), [({}, {"is_timed": False}), ({}, {"seconds": 0}), ({"batch_invariant": True}, {})]
)
def test_with_no_timing_stock_stays_untried_and_one_launch_is_only_checked(fields, settings):
    assert autotune(listed([mix(4, 3, **fields)], STOCK), **settings) == (set(), [])
    chosen, (job,) = autotune(listed([mix(5, 3, **fields)], OTHER), **settings)
    assert chosen and (job.candidate, job.is_timed) == (ONE_LAUNCH, False)


def test_stock_is_not_charged_for_a_cat_that_a_compiler_would_fuse():
    assert not autotune(listed([mix(4, 3)], STOCK), lambda case: 8, cat_microseconds=2)[0]


def test_even_the_widest_head_is_checked_above_256_tokens_on_a_gpu():
    assert gemm("int4_g32", rows=262208).batch_sizes(torch.device("cuda"))[-2:] == (256, 272)
    assert gemm("int4_g32", rows=262144).batch_sizes(torch.device("cuda"))[-2:] == (256, 1024)


def test_a_start_tries_a_few_of_many_mixes_and_a_fault_reaches_all_that_follow_them():
    cases = [mix(*widths) for widths in itertools.product((3, 4, 5, 6), repeat=3)]
    chosen, jobs = autotune(listed(cases, OTHER), is_timed=False)
    assert (len(chosen), len(jobs)) == (64, 4)
    assert {part for job in jobs for part in job.case.parts} == {part for case in cases for part in case.parts}
    TimingTable(DEVICE).add(jobs[0].case, ONE_LAUNCH, Trial("wrong"))
    assert autotune(listed(cases, OTHER), is_timed=False)[0] == {
        case for case in cases if set(case.parts).isdisjoint(jobs[0].case.parts)
    }


def test_a_mix_leaves_stock_only_if_one_launch_won_every_race_of_its_parts_or_its_own():
    won, also_won, lost, follows_wins, follows_both = mix(3, 4), mix(5, 6), mix(7, 8), mix(3, 6), mix(3, 8)
    candidates = listed([won, also_won, lost, follows_wins, follows_both], STOCK)
    assert representatives(candidates) == [won, also_won, lost]
    chosen, jobs = autotune(candidates, lambda case: 12 if case == lost else 8)
    assert chosen == {won, also_won, follows_wins}
    assert [job.case for job in jobs] == [won, won, also_won, also_won, lost, lost]
    autotune({follows_wins: candidates[follows_wins]}, lambda case: 12)
    assert autotune(candidates) == ({won, also_won}, [])


def test_a_launch_configuration_serves_the_batch_sizes_that_it_won_if_the_mixes_followed_agree():
    variant, table = OwnKernel("cpu", (0,)), TimingTable(DEVICE)
    cases = mix(3, 4), mix(5, 6), mix(7, 8), mix(3, 6), mix(3, 8)
    candidates = {case: candidates_for([ONE_LAUNCH, variant], [STOCK, STOCK]) for case in cases}
    for case, variants_time in zip(cases, (6, 6, 8), strict=False):
        for candidate, small, large in zip(candidates[case], (10, 8, variants_time), (90, 80, 85), strict=True):
            timings = {1: Timing(small, 0.0), 16: Timing(large, 0.0)}
            table.add(case, candidate, Trial("passed", layout=candidate.kernel, timings=timings))
    by_size, plain = DispatchTable(((1, variant), (0, ONE_LAUNCH))), DispatchTable.only(ONE_LAUNCH)
    assert list(choose_mixes(candidates, table.rows, Policy()).values()) == [by_size, by_size, plain, by_size, plain]


def with_times(candidates, times):
    """Return the choices once the first two mixes have these times: for each candidate, at 1 and at 16 tokens."""
    table = TimingTable(DEVICE)
    for case, its_times in zip(candidates, times, strict=False):
        for candidate, (small, large) in zip(candidates[case], its_times, strict=True):
            timings = {1: Timing(small, 0.0), 16: Timing(large, 0.0)}
            table.add(case, candidate, Trial("passed", layout=candidate.kernel, timings=timings))
    return [is_one_launch(choice) for choice in choose_mixes(candidates, table.rows, Policy()).values()]


def test_a_mix_on_stocks_kernels_does_not_follow_those_with_a_slow_part():
    choices = {mix(4, 5): [STOCK, OTHER], mix(5, 8): [OTHER, STOCK], mix(4, 8): [STOCK, STOCK]}
    candidates = {case: candidates_for([ONE_LAUNCH], its_choices) for case, its_choices in choices.items()}
    assert with_times(candidates, [[(20, 20), (10, 10)]] * 2) == [True, True, False]
    assert mix(4, 8) in representatives(candidates)


def test_a_mix_does_not_follow_others_onto_a_launch_that_lost():
    launches = [ONE_LAUNCH, OwnKernel("cpu", (0,))]
    candidates = {case: candidates_for(launches, [STOCK, STOCK]) for case in (mix(3, 4), mix(5, 6), mix(3, 6))}
    times = [[(20, 20), (25, 25), (10, 10)], [(20, 25), (25, 25), (10, 25)]]
    assert with_times(candidates, times) == [True, True, False]


@pytest.mark.parametrize("part_choice", [OTHER, STOCK])
def test_a_small_gain_in_decode_does_not_buy_a_slow_prefill(part_choice):
    candidates = listed([mix(3, 5)], part_choice)
    times = [(10.5, 300) if isinstance(one, PartByPart) else (10, 900) for one in candidates[mix(3, 5)]]
    assert with_times(candidates, [times]) == [False]


def test_a_time_against_other_kernels_decides_nothing():
    assert autotune(listed([mix(4, 3)], STOCK), lambda case: 8)[0]
    newer = DispatchTable.only(replace(STOCK.candidate_for(1), kernel="newer"))
    assert not autotune(listed([mix(4, 3)], newer), seconds=0)[0]


def test_tune_races_every_mix_against_its_parts_winners():
    cases = [mix(3, 4), mix(4, 3), mix(3, 3)]
    parts = {part.case: [PlantedStock("stock")] for case in cases for part in case.parts}
    with cpu_kernel_that_mixes(), mock.patch.object(Stopwatch, "time", return_value=Timing(10.0, 0.0)):
        tuner = Tuner(parts, DEVICE, isolate=False, mixes=dict.fromkeys(cases, (ONE_LAUNCH,)))
        assert len(list(tuner.run())) == tuner.max_trials == 8
        assert list(Tuner(parts, DEVICE, isolate=False, mixes=dict.fromkeys(cases, (ONE_LAUNCH,))).run()) == []
    assert {(one.case, one.winner.label) for one in tuner.results() if one.case in cases} == {
        (case, "stock + stock") for case in cases
    }
