"""Each benchmark runs end to end, on sizes that prove only that. No time is judged here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import write_model
from vllm_mixedq import evaluate

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
BARE = """
import runpy, sys
for name in ("vllm", "regex", "yaml", "transformers", "huggingface_hub"):
    sys.modules[name] = None
sys.argv.pop(0)
sys.path.insert(0, {folder!r})
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def results(tmp_path, script, *arguments, bare=False):
    python = [sys.executable, "-c", BARE.format(folder=str(BENCHMARKS))] if bare else [sys.executable]
    command = [*python, BENCHMARKS / script, *map(str, arguments), "--save", tmp_path / "out.json"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return json.loads((tmp_path / "out.json").read_text())["results"]


def test_the_grouped_benchmark_needs_only_torch_and_triton(tmp_path):
    rows = results(tmp_path, "grouped_gemm.py", "--quick", "--models", "tiny", "--batches", 1, 16, bare=True)
    expected = [("tiny", weight, tokens) for weight in ("int5_g64_zp", "fp8_block") for tokens in (1, 16)]
    assert [(row["model"], row["weight"], row["tokens"]) for row in rows] == expected
    assert all(row["microseconds"][row["dispatcher"]] > 0 and row["ours_over_16_bit"] > 0 for row in rows)


def test_the_gemm_benchmark_needs_only_torch_and_triton(tmp_path):
    rows = results(
        tmp_path,
        "gemm.py",
        "--quick",
        "--models",
        "smollm2-135m",
        "--weights",
        "int4_g64_zp",
        "--batches",
        1,
        16,
        bare=True,
    )
    assert [row["shape"] for row in rows[:2]] == [[1, 960, 576], [16, 960, 576]] and len(rows) == 8
    assert "tinygemm" in rows[-1]["microseconds"] and rows[-1]["ours_over_best_stock"] > 0
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_input_quantization(tmp_path):
    arguments = "--cols", 256, "--backend", "aot_eager", "--traces", tmp_path / "traces"
    rows = results(tmp_path, "input_quantization.py", *arguments, bare=True)
    assert len(rows) == len(list((tmp_path / "traces").iterdir())) == 12
    assert all(row["temporaries_over_input"] >= 2 for row in rows if row["implementation"] == "eager")


@pytest.mark.slow
def test_the_startup_benchmark_tries_nothing_at_its_second_start(tmp_path):
    found = results(tmp_path, "autotune_startup.py", "--model", "smollm2-135m")
    assert found["trials_at_the_second_start"] == 0 and found["same_choices"] and found["first_start_seconds"] > 0


@pytest.mark.slow
def test_the_decode_benchmarks_speedup_is_the_ratio_of_its_two_rates(tmp_path):
    found = results(tmp_path, "engine_decode.py", "--tokens", 4, "--rounds", 1)
    ratio = found["mixedq_tokens_per_s"] / found["unquantized_tokens_per_s"]
    assert found["speedup"] == pytest.approx(ratio, rel=0.05, abs=0.01)


@pytest.mark.slow
def test_loading_stays_within_two_layers_of_the_quantized_model(tmp_path):
    assert results(tmp_path, "load_memory.py")["peak_above_the_model_in_layers"] < 2


@pytest.mark.slow
def test_the_cpu_report(tmp_path):
    sizes = "--size", 256, "--batches", 1, "--schemes", "int4_g128", "--rounds", 1
    report = results(tmp_path, "cpu_report.py", *sizes, "--tiny", "--tokens", 2, "--requests", 1, "--loads", 0)
    assert report["kernels"][0]["speedup_over_torch"] > 0 and len(report["engines"]) >= 4
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_server_survives_cancelled_requests(tmp_path):
    result = results(tmp_path, "soak.py", "--model", write_model(tmp_path / "model"), "--requests", 100)
    assert (result["completed"], result["cancelled"], result["failed"]) == (90, 10, 0)


@pytest.mark.slow
def test_the_accuracy_benchmark_measures_what_eval_does(tmp_path):
    model, text, work = write_model(tmp_path / "model"), BENCHMARKS.parent / "LICENSE", tmp_path / "work"
    arguments = ["--model", model, "--calibration", text, "--prose", text, "--rows", "normal-4.25", "--work", work]
    (row,) = results(tmp_path, "accuracy.py", *arguments, "--calibration-shape", 4, 64, "--held-out-shape", 4, 64)
    for kind, data, count in (("prose", text, 4), ("chat", BENCHMARKS / "texts/chat.jsonl", 2)):
        expected = evaluate(work / "normal-4.25", base=model, data=data, target="cpu", windows=count, length=64)
        assert row["texts"][kind]["kl_windows"] == pytest.approx(expected.kl_windows, rel=1e-3)
    assert 4 < row["bits"] == expected.bits <= 4.25 and row["predicted_kl"] > 0
    assert row["cpu_seconds"]["plan"] > 0 and row["cpu_seconds"]["quantize"] > 0
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_estimators(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    arguments = ["--model", write_model(tmp_path / "model"), "--calibration", BENCHMARKS.parent / "LICENSE"]
    rows = results(tmp_path, "planner_estimators.py", *arguments, "--bits", 4, 7, "--shape", 2, 64)
    assert len(rows) == 22 and all(few["kl"] > many["kl"] for few, many in zip(rows[::2], rows[1::2], strict=True))


@pytest.mark.slow
def test_the_data_free_roundings(tmp_path):
    arguments = ["--model", write_model(tmp_path / "model"), "--prose", BENCHMARKS.parent / "LICENSE"]
    rtn, clip, mse = results(tmp_path, "data_free_rounding.py", *arguments, "--schemes", "nvfp4", "--shape", 2, 16)
    assert rtn["squared_error"] > clip["squared_error"] > mse["squared_error"]
    assert mse["code_over_clip"][0] == pytest.approx(mse["code_kl"] / clip["code_kl"], rel=0.01)


@pytest.mark.slow
def test_serving(tmp_path):
    arguments = ["--model", write_model(tmp_path / "model", vocab_size=10_048), "--batches", 2, "--input-len", 4]
    arguments += ["--output-len", 2, "--num-iters", 1, "--num-iters-warmup", 0, "--disable-detokenize"]
    (row,) = results(tmp_path, "serving.py", *arguments, "--stock", "fp8_per_channel", "--recipe", "fp8_channel")
    assert row["speedup"] > 0


@pytest.mark.slow
def test_host_time(tmp_path):
    rows = results(tmp_path, "host_time.py", "--cases", "int4", "int5-experts", "--batches", 1, "--rounds", 1)
    assert [row["layer"] for row in rows] == ["dense", "experts"] and all(row["eager_microseconds"] > 0 for row in rows)
