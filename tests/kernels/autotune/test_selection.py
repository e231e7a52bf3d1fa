"""Checking and timing, on the CPU's candidates and on planted ones."""

import contextlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given

from tests.support.planted import OnlyInProcess, Planted, PlantedStock
from tests.support.strategies import input_schemes, quick
from vllm_mixedq.kernels.autotune import runner, timing, toolchain
from vllm_mixedq.kernels.autotune.candidates import OwnKernel
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.schedule import MAX_ATTEMPTS, Schedule
from vllm_mixedq.kernels.autotune.selection import Policy, select
from vllm_mixedq.kernels.autotune.table import Estimate, Measured, TimingTable, _read_rows, library_versions
from vllm_mixedq.kernels.autotune.timing import Timing
from vllm_mixedq.kernels.autotune.trial import Bench, Trial, TrialJob
from vllm_mixedq.kernels.autotune.tuning import Tuner
from vllm_mixedq.kernels.cpu.kernel import CpuKernel
from vllm_mixedq.numerics.inputs import rounded_input
from vllm_mixedq.schemes.names import parse_weight
from vllm_mixedq.schemes.schema import FP8_BLOCK, FP8_CHANNEL, FP8_G128
from vllm_mixedq.schemes.targets import CPU, gpu

DEVICE = torch.device("cpu")
CASE = GemmCase(
    weight=FP8_BLOCK, input=None, target=CPU, dtype=torch.bfloat16, rows=384, cols=512, block=(128, 128), has_bias=True
)
OTHER_CASE = replace(CASE, rows=256)
SOUND = OwnKernel("cpu")
PASSED = Trial("passed", layout="cpu", timings={1: Timing(10.0, 0.1)})


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    return tmp_path / "cache"


def autotune(*candidates, cases=(CASE,), seconds=120, isolate=False, **policy):
    return select(dict.fromkeys(cases, candidates), DEVICE, seconds, isolate, Policy(**policy))


@contextlib.contextmanager
def counted_trials():
    with mock.patch.object(Bench, "run", autospec=True, side_effect=Bench.run) as run:
        yield run


@pytest.mark.parametrize("fault", ["wrong_scale", "wrong_at_an_edge", "drops_bias", "nan", "raises"])
def test_a_bad_kernel_is_dropped_with_one_warning(fault):
    selection = autotune(Planted(fault), SOUND, cases=(CASE, OTHER_CASE))
    assert {str(choice) for choice in selection.choices.values()} == {"cpu"}
    (warning,) = selection.warnings
    assert f"the {fault} kernel is dropped for 2 of 2 layer shapes" in warning


def tall_case(name):
    """A case whose sample weight repeats twice or more, and ends inside a period."""
    weight = parse_weight(name)
    block = weight.block_shape(2100, 128)
    return replace(CASE, weight=weight, rows=2100, cols=128, block=block, num_global_scales=int(weight.global_scale))


@pytest.mark.parametrize("name", ["fp8_block", "fp8_tensor", "int5_g64_zp", "nvfp4"])
def test_the_reference_of_one_period_is_that_of_the_whole_weight(name):
    case = tall_case(name)
    weight, x, bias = case.sample_weight(DEVICE), case.sample_input(3, DEVICE), case.sample_bias(DEVICE)
    assert 500 < len(weight.codes.unique(dim=0)) < case.rows / 2
    whole = OwnKernel("reference").prepare(case, weight).multiply(x, bias)
    torch.testing.assert_close(case.reference_output(weight, x, bias), whole)


@pytest.mark.parametrize("name", ["fp8_block", "int4_g32"])
@pytest.mark.parametrize("fault", ["wrong_scale", "wrong_at_an_edge", "wraps_at_1024_rows"])
def test_a_fault_past_the_first_period_is_caught(name, fault):
    assert Bench(DEVICE).run(TrialJob(tall_case(name), Planted(fault), (1, 128), is_timed=False)).verdict == "wrong"


def test_a_long_call_on_a_cpu_is_timed_as_it_is_checked(monkeypatch):
    monkeypatch.setattr(timing, "_LONG_CALL_WORK", CASE.rows * CASE.cols * 128)
    with mock.patch.object(CpuKernel, "multiply", autospec=True, side_effect=CpuKernel.multiply) as multiply:
        trial = Bench(DEVICE).run(TrialJob(CASE, SOUND, (16, 128)))
    tokens = [len(call.args[1].x) for call in multiply.call_args_list]
    assert tokens.count(127) == tokens.count(128) == 1 < tokens.count(16) and trial.timings[128].microseconds > 0


@pytest.mark.parametrize(("has_bias", "scale_dtype"), [(True, None), (False, torch.float16), (False, torch.float32)])
def test_every_call_of_a_trial_has_the_layers_own_bias_and_scales(has_bias, scale_dtype):
    case = replace(CASE, weight=parse_weight("int4_g128"), block=(1, 128), has_bias=has_bias, scale_dtype=scale_dtype)
    with mock.patch.object(CpuKernel, "multiply", autospec=True, side_effect=CpuKernel.multiply) as multiply:
        assert Bench(DEVICE).run(TrialJob(case, SOUND, (1, 16))).timings.keys() == {1, 16}
    calls = [call.args[1] for call in multiply.call_args_list]
    assert {(one.bias is not None, one.weight.scales.dtype) for one in calls} == {
        (has_bias, scale_dtype or torch.bfloat16)
    }
    assert case.signature() != replace(case, has_bias=False, scale_dtype=None).signature()


@pytest.mark.slow
def test_a_crash_and_a_hang_cost_only_a_child(monkeypatch):
    monkeypatch.setattr(runner, "HANG_SECONDS", 5)
    candidates = Planted("crashes"), Planted("hangs"), SOUND
    selection = autotune(*candidates, cases=(CASE, OTHER_CASE), isolate=True)
    assert {str(choice) for choice in selection.choices.values()} == {"cpu"}
    crash, hang = selection.warnings
    assert "crashed: its process got SIGSEGV" in crash and "hung: it gave no answer for 5 s" in hang
    # They are tried again only where a child can take the blow.
    assert autotune(*candidates, cases=(CASE, OTHER_CASE)) == selection


def test_a_child_with_no_context_is_not_held_against_a_kernel():
    job = TrialJob(CASE, OnlyInProcess("fussy", (os.getpid(),)), (1,))
    with (
        mock.patch.object(runner, "Bench", lambda device: Bench(DEVICE)),
        mock.patch("torch.cuda.empty_cache"),
        mock.patch.object(runner, "_logger") as logger,
    ):
        ((_, trial),) = runner.run_isolated([job], torch.device("cuda", 99))
    assert trial.verdict == "passed"
    (message, cause) = logger.warning.call_args.args
    assert "a child process could not start" in message and "Error" in cause


def test_the_faster_kernel_wins_and_the_next_start_reads_the_table():
    first = autotune(Planted("slow"), SOUND)
    assert str(first.choices[CASE]) == "cpu"
    with counted_trials() as trials:
        assert autotune(Planted("slow"), SOUND) == first
    assert trials.call_count == 0


def names_tried(trials):
    return [call.args[1].candidate.name for call in trials.call_args_list]


def test_past_the_deadline_the_default_is_checked_and_the_rest_is_left_to_tune():
    candidates = Planted("wrong_scale"), Planted("slow"), SOUND
    first = autotune(*candidates, seconds=0)
    assert (str(first.choices[CASE]), first.num_left_to_tune) == ("slow", 2) and "is wrong" in first.warnings[0]
    with counted_trials() as trials:
        assert autotune(*candidates) == first
    assert trials.call_count == 0
    list(Tuner({CASE: candidates}, DEVICE, isolate=False).run())
    tuned = autotune(*candidates)
    assert (str(tuned.choices[CASE]), tuned.num_left_to_tune) == ("cpu", 0)


def test_a_compilation_that_outlasts_the_deadline_is_not_started_again():
    candidates = SOUND, PlantedStock("compiles")
    first = autotune(*candidates, seconds=4, isolate=True)
    assert str(first.choices[CASE]) == "cpu" and not first.warnings
    assert TimingTable(DEVICE).rows(CASE)["compiles"].trial.verdict == "deferred"
    with mock.patch.object(runner, "_Child") as child:
        assert autotune(*candidates, seconds=4, isolate=True) == first
    assert child.call_count == 0


def test_running_out_of_time_does_not_overwrite_what_another_engine_measured():
    def measured_meanwhile(jobs, *arguments):
        TimingTable(DEVICE).add(CASE, SOUND, PASSED)
        return run_here(jobs, *arguments)

    run_here = runner.run_here
    with mock.patch.object(runner, "run_here", measured_meanwhile):
        autotune(Planted("slow"), SOUND, seconds=0)
    assert TimingTable(DEVICE).rows(CASE)["cpu"].trial == PASSED


def test_cases_that_share_a_signature_keep_their_choices_at_the_next_start():
    cases, candidates = (CASE, replace(CASE, source="fp8")), (Planted("sound"), SOUND)
    # Each trial has three sizes. The candidate wins its first trial, and loses its second.
    times = [Timing(microseconds, 0) for microseconds in (10, 10, 5, 20) for _ in range(3)]
    with mock.patch.object(timing.Stopwatch, "time", side_effect=times):
        first = autotune(*candidates, cases=cases)
    assert autotune(*candidates, cases=cases) == first


def test_a_fault_that_has_passed_is_forgiven(monkeypatch):
    monkeypatch.setenv("PLANTED_FAULT", "1")
    assert str(autotune(Planted("slow"), Planted("flaky")).choices[CASE]) == "slow"
    monkeypatch.delenv("PLANTED_FAULT")
    mended = autotune(Planted("slow"), Planted("flaky"))
    assert (str(mended.choices[CASE]), mended.warnings) == ("flaky", [])


@pytest.mark.parametrize(
    ("candidates", "attempts"),
    [
        ([SOUND, Planted("raises")], MAX_ATTEMPTS),
        ([SOUND, Planted("out_of_memory")], MAX_ATTEMPTS),
        ([SOUND, Planted("nan")], 1),
        ([PlantedStock("nan"), SOUND], 1),
        ([PlantedStock("raises"), SOUND], 5),
        ([Planted("raises")], 5),
    ],
    ids=[
        "candidate raises",
        "candidate lacks memory",
        "candidate is wrong",
        "stock is wrong",
        "stock raises",
        "no other",
    ],
)
def test_how_many_of_five_starts_try_a_kernel_that_fails(candidates, attempts):
    with counted_trials() as trials:
        for _ in range(5):
            autotune(*candidates)
    assert sum(name != "cpu" for name in names_tried(trials)) == attempts


def test_stocks_default_is_kept_if_it_passes_its_check_and_only_its_timing_fails():
    stock = PlantedStock("slow")
    with (
        mock.patch.object(runner, "run_isolated", runner.run_here),
        mock.patch.object(timing.Stopwatch, "time", side_effect=RuntimeError("capture failed")),
    ):
        assert autotune(stock, SOUND, isolate=True).choices[CASE].candidate_for(1) == stock


def test_check_takes_the_first_sound_kernel_whatever_the_table_holds(cache):
    candidates = Planted("nan"), Planted("slow"), SOUND
    assert str(autotune(*candidates).choices[CASE]) == "cpu"
    assert str(autotune(*candidates, is_timed=False).choices[CASE]) == "slow"
    shutil.rmtree(cache)
    with counted_trials() as trials, mock.patch.object(timing.Stopwatch, "time") as time:
        for _ in range(2):
            assert str(autotune(*candidates, is_timed=False).choices[CASE]) == "slow"
    assert (names_tried(trials), time.call_count) == (["nan", "slow"], 0)
    # Its rows do not stand in the way of a later start.
    assert str(autotune(*candidates).choices[CASE]) == "cpu"


@pytest.mark.parametrize(("has_wheel", "expected"), [(False, ["cpu"]), (True, ["cpu", "flashinfer"])])
def test_a_flashinfer_candidate_that_needs_compiling_is_left_to_tune(has_wheel, expected):
    candidates = SOUND, PlantedStock("flashinfer"), PlantedStock("FlashInferCuteDsl")
    with counted_trials() as trials, mock.patch("importlib.util.find_spec", return_value=has_wheel):
        assert autotune(*candidates).num_left_to_tune == 3 - len(expected)
    assert names_tried(trials) == expected
    tuner = Tuner({CASE: candidates}, DEVICE, isolate=False)
    assert {job.candidate for job in tuner.jobs} >= set(candidates[len(expected) :])


def test_only_a_stock_kernel_that_quantizes_its_input_is_credited_with_a_fusion():
    case = replace(CASE, input=FP8_G128, target=gpu(90))
    candidates = PlantedStock("fused"), PlantedStock("unfused", keeps_16_bit_input=True), SOUND
    times = [Bench(DEVICE).run(TrialJob(case, candidate, (1,))).timings[1] for candidate in candidates]
    assert [time.fusable > 0 for time in times] == [True, False, False]


def test_another_driver_or_compiler_starts_a_new_table(tmp_path, monkeypatch):
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr("vllm_mixedq.kernels.autotune.table.device_name", lambda _: "a card")
    monkeypatch.setattr(
        "vllm_mixedq.kernels.autotune.table.toolchain_versions", toolchain.toolchain_versions.__wrapped__
    )
    folders = set()
    for driver, release in [("570", None), ("570", "12.9"), ("570", "13.0"), ("580", "13.0"), ("580", "13.0")]:
        monkeypatch.setattr(toolchain, "_driver_version", lambda driver=driver: driver)
        if release:
            nvcc.write_text(f"#!/bin/sh\necho {release}\n")
            nvcc.chmod(0o755)
        folders.add(TimingTable(torch.device("cuda")).folder)
    assert len(folders) == 4


def test_a_row_that_the_first_release_wrote_opens_whole():
    (row,) = _read_rows(Path(__file__).parent, "released_row.json")
    stored = json.loads((Path(__file__).parent / "released_row.json").read_text())
    assert (row.name, row.trial.verdict, row.signature, row.attempts) == ("cpu", "passed", stored["signature"], 1)
    assert row.trial.timings == {int(size): Timing(**timing) for size, timing in stored["timings"].items()} != {}


def test_batch_invariance_takes_the_first_sound_kernel_whatever_its_speed():
    case = replace(CASE, batch_invariant=True)
    assert str(autotune(Planted("nan"), Planted("slow"), SOUND, cases=[case]).choices[case]) == "slow"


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
def test_a_damaged_row_is_tried_again(cache, damage):
    autotune(Planted("wrong_scale"), SOUND)
    for path in cache.rglob("*.json"):
        path.write_text(damage(path.read_text()))
    assert str(autotune(Planted("wrong_scale"), SOUND).choices[CASE]) == "cpu"
    assert TimingTable(DEVICE).rows(CASE)["wrong_scale"].trial.verdict == "wrong"


def test_a_row_from_another_machine_is_not_used_even_in_this_ones_folder(cache):
    with mock.patch("vllm_mixedq.kernels.autotune.table.library_versions", lambda: {"torch": "1.0"}):
        TimingTable(DEVICE).add(CASE, Planted("wrong_scale"), PASSED)
    (stale,) = cache.rglob("*.json")
    TimingTable(DEVICE).add(CASE, SOUND, PASSED)
    (fresh,) = set(cache.rglob("*.json")) - {stale}
    stale.rename(fresh.with_name(stale.name))
    assert list(TimingTable(DEVICE).rows(CASE)) == ["cpu"]


def test_a_cache_that_cannot_be_written_stops_nothing(cache, caplog):
    cache.write_text("a file where the folder should be")
    with mock.patch("vllm_mixedq.kernels.autotune.table._logger") as logger:
        assert len(autotune(SOUND, cases=(CASE, OTHER_CASE)).choices) == 2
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
    monkeypatch.setattr(CpuKernel, "configs", lambda kernel, _: [(form,) for form in range(1, len(kernel.isas))])
    tuner = Tuner({CASE: [OwnKernel("cpu", (0,))]}, DEVICE, isolate=False)
    if len(tuner.jobs) < 3:
        pytest.skip("this CPU has too few forms to search")
    trials = tuner.run()
    next(trials), next(trials), trials.close()
    resumed = Tuner({CASE: [OwnKernel("cpu", (0,))]}, DEVICE, isolate=False)
    assert tuner.jobs[1] not in resumed.jobs and tuner.jobs[2] in resumed.jobs
    list(resumed.run())
    assert Tuner({CASE: [OwnKernel("cpu", (0,))]}, DEVICE, isolate=False).jobs == []
    outcomes = list(resumed.results())
    assert all(outcome.time.microseconds <= outcome.default_time.microseconds for outcome in outcomes)
    with counted_trials() as more:
        choice = autotune(OwnKernel("cpu", (0,))).choices[CASE]
    assert choice.ranges[-1][1] == outcomes[-1].winner and more.call_count == 0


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
    stopwatch._device, stopwatch._flush_buffer = torch.device("cuda"), calls.filler
    with mock.patch.multiple(
        torch.cuda, CUDAGraph=calls.cuda.CUDAGraph, graph=calls.cuda.graph, Event=calls.cuda.Event
    ):
        assert stopwatch.time([calls.first, calls.second])[:2] == pytest.approx((80 / 4 - 80 / 64, 0))
    names = [name.rpartition(".")[2] for name, _, _ in calls.mock_calls]
    captured = [name for name in names[names.index("first") - 1 :] if name != "__getitem__"]
    assert captured[:9] == [*["neg_", "first", "neg_", "second"] * 2, "__exit__"]
    # The last calls are outside the graph, for the host's time.
    assert names[-11:] == ["sum", "record", "replay", "record", "synchronize", "elapsed_time", *["first"] * 5]


def test_a_start_compiles_humming_only_where_it_is_the_default():
    humming, marlin = PlantedStock("humming"), PlantedStock("marlin")
    schedule = Schedule({CASE: [marlin, humming, SOUND], OTHER_CASE: [humming, marlin]}, DEVICE, is_timed=True)
    assert [job.case for job in schedule.timed_jobs() if job.candidate == humming] == [OTHER_CASE]


@pytest.mark.parametrize("source", ["schemes/elements.py", "engine/compat/quant_keys.py", "kernels/_cpu.so"])
def test_a_change_to_any_code_that_a_trial_runs_starts_a_new_table(monkeypatch, source):
    def folder():
        library_versions.cache_clear()
        return TimingTable(DEVICE).folder

    before, read = folder(), Path.read_bytes
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", lambda path: read(path) + (b"#" if path.match(source) else b""))
        changed = folder()
    assert folder() == before != changed
