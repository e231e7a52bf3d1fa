"""Checking and racing, on the CPU's candidates and on planted ones."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given

from tests.support.planted import OnlyInProcess, Planted
from tests.support.strategies import input_schemes, quick
from vllm_mixedq.kernels.cpu import CpuKernel
from vllm_mixedq.kernels.race import runner, timing
from vllm_mixedq.kernels.race.candidates import OwnKernel
from vllm_mixedq.kernels.race.case import Case
from vllm_mixedq.kernels.race.selection import select
from vllm_mixedq.kernels.race.table import Estimate, Measured, TimingTable
from vllm_mixedq.kernels.race.timing import Timing
from vllm_mixedq.kernels.race.trial import Bench, Job, Trial
from vllm_mixedq.kernels.race.tuning import Tuner
from vllm_mixedq.numerics.inputs import rounded_input
from vllm_mixedq.schemes.schema import FP8_BLOCK, FP8_CHANNEL
from vllm_mixedq.schemes.targets import CPU

DEVICE = torch.device("cpu")
CASE = Case(FP8_BLOCK, None, CPU, torch.bfloat16, 384, 512, (128, 128))
OTHER_CASE = replace(CASE, rows=256)
SOUND = OwnKernel("cpu")
PASSED = Trial("passed", layout="cpu", timings={1: Timing(10.0, 0.1)})


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    return tmp_path / "cache"


def race(*candidates, cases=(CASE,), seconds=120, isolate=False):
    return select(dict.fromkeys(cases, candidates), DEVICE, seconds, isolate)


@contextlib.contextmanager
def counted_trials():
    with mock.patch.object(Bench, "run", autospec=True, side_effect=Bench.run) as run:
        yield run


@pytest.mark.parametrize("fault", ["wrong_scale", "wrong_at_an_edge", "drops_bias", "nan", "raises"])
def test_a_bad_kernel_is_dropped_with_one_warning(fault):
    selection = race(Planted(fault), SOUND, cases=(CASE, OTHER_CASE))
    assert {str(choice) for choice in selection.choices.values()} == {"cpu"}
    (warning,) = selection.warnings
    assert f"the {fault} kernel is dropped for 2 of 2 layer shapes" in warning


def test_a_crash_and_a_hang_cost_only_a_child(monkeypatch):
    monkeypatch.setattr(runner, "HANG_SECONDS", 5)
    candidates = Planted("crashes"), Planted("hangs"), SOUND
    selection = race(*candidates, cases=(CASE, OTHER_CASE), isolate=True)
    assert {str(choice) for choice in selection.choices.values()} == {"cpu"}
    crash, hang = selection.warnings
    assert "crashed: its process got SIGSEGV" in crash and "hung: it gave no answer for 5 s" in hang
    # They are remembered, so the next start does not meet them, even in process.
    assert race(*candidates, cases=(CASE, OTHER_CASE)) == selection


def test_a_child_with_no_context_is_not_held_against_a_kernel():
    job = Job(CASE, OnlyInProcess("fussy", (os.getpid(),)), (1,))
    with mock.patch.object(runner, "Bench", lambda device: Bench(DEVICE)), mock.patch("torch.cuda.empty_cache"):
        ((_, trial),) = runner.run_isolated([job], torch.device("cuda", 99))
    assert trial.verdict == "passed"


def test_the_faster_kernel_wins_and_the_next_start_reads_the_table():
    first = race(Planted("slow"), SOUND)
    assert str(first.choices[CASE]) == "cpu"
    with counted_trials() as trials:
        assert race(Planted("slow"), SOUND) == first
    assert trials.call_count == 0


@pytest.mark.parametrize("isolate", [False, True])
def test_past_the_deadline_the_default_is_still_checked(isolate):
    selection = race(Planted("wrong_scale"), Planted("slow"), SOUND, seconds=0.001, isolate=isolate)
    assert str(selection.choices[CASE]) == "slow"
    assert "kernel trials did not fit" in selection.warnings[0] and "is wrong" in selection.warnings[1]
    assert str(race(Planted("wrong_scale"), Planted("slow"), SOUND).choices[CASE]) == "cpu"


def test_running_out_of_memory_is_not_remembered():
    assert str(race(Planted("out_of_memory"), SOUND).choices[CASE]) == "cpu"
    assert list(TimingTable(DEVICE).rows(CASE)) == ["cpu"]


def test_batch_invariance_takes_the_first_sound_kernel_whatever_its_speed():
    case = replace(CASE, batch_invariant=True)
    assert str(race(Planted("nan"), Planted("slow"), SOUND, cases=[case]).choices[case]) == "slow"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[]",
        lambda text: "\0" * 100,
        lambda text: text.replace('"wrong"', '"passed"'),
        lambda text: text.replace('"version": 1', '"version": 2'),
    ],
)
def test_a_damaged_row_is_raced_again(cache, damage):
    race(Planted("wrong_scale"), SOUND)
    for path in cache.rglob("*.json"):
        path.write_text(damage(path.read_text()))
    assert str(race(Planted("wrong_scale"), SOUND).choices[CASE]) == "cpu"
    assert TimingTable(DEVICE).rows(CASE)["wrong_scale"].trial.verdict == "wrong"


def test_a_row_from_another_machine_is_not_used_even_in_this_ones_folder(cache):
    with mock.patch("vllm_mixedq.kernels.race.table.library_versions", lambda: {"torch": "1.0"}):
        TimingTable(DEVICE).add(CASE, Planted("wrong_scale"), PASSED)
    (stale,) = cache.rglob("*.json")
    TimingTable(DEVICE).add(CASE, SOUND, PASSED)
    (fresh,) = set(cache.rglob("*.json")) - {stale}
    stale.rename(fresh.with_name(stale.name))
    assert list(TimingTable(DEVICE).rows(CASE)) == ["cpu"]


def test_a_cache_that_cannot_be_written_stops_nothing(cache, caplog):
    cache.write_text("a file where the folder should be")
    with mock.patch("vllm_mixedq.kernels.race.table._logger") as logger:
        assert len(race(SOUND, cases=(CASE, OTHER_CASE)).choices) == 2
    assert logger.warning.call_count == 1


def test_concurrent_writers_never_show_half_a_row(cache):
    table = TimingTable(DEVICE)
    table.add(CASE, SOUND, PASSED)

    def write_and_read(number):
        table.add(CASE, SOUND, replace(PASSED, detail="x" * 50 * number))
        return table.rows(CASE)["cpu"].trial.timings

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(write_and_read, range(200))) == [PASSED.timings] * 200
    assert len([path for path in cache.rglob("*") if path.is_file()]) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_matching_row_is_a_measurement_and_anything_else_an_estimate(cache, dtype):
    table, case = TimingTable(DEVICE), replace(CASE, dtype=dtype)
    table.add(case, SOUND, PASSED)
    assert table.best_time(case, 1) == Measured(10.0)
    wider = table.best_time(replace(case, rows=768), 1)
    assert wider.roughly == 20.0 and "estimate from 384x512" in str(wider)
    assert isinstance(table.best_time(replace(case, dtype=torch.float32), 1), Estimate)
    assert table.best_time(replace(case, weight=FP8_CHANNEL), 1) is None
    (path,) = cache.rglob("*.json")
    signature = json.loads(path.read_text())["signature"]
    assert signature.keys() >= {"device", "versions", "method", "weight", "input", "dtype", "shape"}


def test_tuning_resumes_and_the_engine_keeps_only_gains(monkeypatch):
    monkeypatch.setattr(CpuKernel, "configs", lambda kernel, _: [(form,) for form in range(1, len(kernel.forms))])
    tuner = Tuner({CASE: [OwnKernel("cpu", (0,))]}, DEVICE, isolate=False)
    if len(tuner.jobs) < 3:
        pytest.skip("this CPU has too few forms to search")
    trials = tuner.run()
    next(trials), next(trials), trials.close()
    resumed = Tuner({CASE: [OwnKernel("cpu", (0,))]}, DEVICE, isolate=False)
    assert tuner.jobs[1] not in resumed.jobs and tuner.jobs[2] in resumed.jobs
    list(resumed.run())
    assert Tuner({CASE: [OwnKernel("cpu", (0,))]}, DEVICE, isolate=False).jobs == []
    outcomes = list(resumed.outcomes())
    assert all(outcome.time.microseconds <= outcome.default_time.microseconds for outcome in outcomes)
    with counted_trials() as more:
        choice = race(OwnKernel("cpu", (0,))).choices[CASE]
    assert choice.turns[-1][1] == outcomes[-1].winner and more.call_count == 0


@quick
@given(input_schemes())
def test_sample_inputs_are_exact_in_their_scheme(input):
    case = replace(CASE, input=input, cols=200, has_input_scale=input.static)
    x = case.sample_input(3, DEVICE)
    torch.testing.assert_close(rounded_input(x, input, case.sample_input_scale(DEVICE)), x.float(), rtol=1e-6, atol=0)


def test_a_gpu_is_timed_by_replaying_a_graph_after_emptying_its_cache():
    """With no GPU, this shows only the order of the calls and the arithmetic."""
    calls = mock.MagicMock()
    calls.cuda.Event.return_value.elapsed_time.return_value = 0.08
    stopwatch = timing.Stopwatch(DEVICE)
    stopwatch._device, stopwatch._filler = torch.device("cuda"), calls.filler
    with mock.patch.multiple(
        torch.cuda, CUDAGraph=calls.cuda.CUDAGraph, graph=calls.cuda.graph, Event=calls.cuda.Event
    ):
        assert stopwatch.time([calls.first, calls.second]) == pytest.approx((20, 0))
    names = [name.rpartition(".")[2] for name, _, _ in calls.mock_calls]
    assert names[2:8] == ["__enter__", "first", "second", "first", "second", "__exit__"]
    assert names[-6:] == ["sum", "record", "replay", "record", "synchronize", "elapsed_time"]
