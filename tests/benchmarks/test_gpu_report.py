"""`benchmarks/gpu_report.py`, as far as it goes with no GPU."""

import json
import lzma
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from benchmarks.gpu import (
    ROOT,
    bundle,
    checking,
    compiling,
    cuda_library,
    lineup,
    measuring,
    plan,
    sanitizing,
    stages,
    table,
)
from benchmarks.gpu.journal import Journal, LeftOut
from benchmarks.gpu.plan import Layer, Run
from benchmarks.gpu.runner import Task, run_tasks
from benchmarks.gpu.stages import Setting, Stage
from tests.kernels.cuda.emulation import build_emulated, emulated_card
from vllm_mixedq.kernels.triton import offline
from vllm_mixedq.kernels.triton.emulation import interpreter
from vllm_mixedq.kernels.triton.launch.kernel import TritonKernel

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
WITHOUT_VLLM = "import sys\nsys.modules.update(vllm=None, humming=None, compressed_tensors=None)\n"
FP8_IS_3_PERCENT_OFF = """
if "benchmarks.gpu.worker" in sys.orig_argv:
    import benchmarks.gpu.worker as worker, pkgutil

    def resolve(name, resolve=pkgutil.resolve_name):
        if name.endswith(":time_run"):
            from vllm_mixedq.kernels.triton.launch.kernel import TritonKernel as Kernel

            right = Kernel.right = getattr(Kernel, "right", Kernel.multiply)
            Kernel.multiply = lambda self, operands: right(self, operands) * (1.03 if operands.input else 1)
        return resolve(name)

    pkgutil.resolve_name = resolve
"""
TASKS = """
import os, signal, subprocess, sys, time
from pathlib import Path
from benchmarks.gpu.journal import LeftOut

def fine():
    print('{"status": "chatter"}')
    return {"pid": os.getpid()}

def fault():
    os.kill(os.getpid(), signal.SIGSEGV)

def error():
    raise ValueError("first line\\nsecond line")

def absent():
    raise LeftOut("it is not here")

def nap(seconds):
    time.sleep(seconds)
    return {}

def hang(note):
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(note).write_text(str(helper.pid))
    time.sleep(600)
"""


@pytest.fixture
def journal(tmp_path, monkeypatch):
    (tmp_path / "tasks.py").write_text(TASKS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return Journal(tmp_path / "results.jsonl")


def task(name, function=None, stage="dense", **options):
    return Task(stage, name, f"tasks:{function or name}", **options)


def run(journal, *tasks, seconds=120, processes=1):
    log, deadline = journal.path.with_name("log.txt"), time.monotonic() + seconds
    run_tasks(tasks, journal=journal, log=log, deadline=deadline, processes=processes)
    return {name: record for (_, name), record in journal.records().items()}


def has_ended(pid):
    try:
        psutil.Process(pid).wait(0.5)
    except psutil.NoSuchProcess:
        pass
    except psutil.TimeoutExpired:  # nobody may be there to reap it
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def report(*arguments, customization="", folder, root=ROOT):
    """Run the command as on a machine with no vLLM."""
    (folder / "sitecustomize.py").write_text(WITHOUT_VLLM + customization)
    command = [sys.executable, root / "benchmarks/gpu_report.py", "--baselines", folder / "none", *arguments]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)


def test_a_fault_costs_only_its_own_task(journal):
    tasks = task("before", "fine"), task("absent"), task("same", "fine"), task("fault"), task("error")
    records = run(journal, *tasks, task("after", "fine"))
    assert {name: (record["status"], record.get("detail")) for name, record in records.items()} == {
        **dict.fromkeys(["before", "same", "after"], ("passed", None)),
        "absent": ("left out", "it is not here"),
        "fault": ("crashed", signal.strsignal(signal.SIGSEGV)),
        "error": ("raised", "ValueError: first line"),
    }
    assert records["before"]["pid"] == records["same"]["pid"] != records["after"]["pid"]
    assert "second line" in journal.path.with_name("log.txt").read_text()


def test_a_hung_task_is_ended_with_what_it_started(journal, tmp_path):
    hang = task("hang", arguments={"note": str(tmp_path / "pid")}, limit=2)
    records = run(journal, task("before", "fine"), hang, task("after", "fine"))
    assert [record["status"] for record in records.values()] == ["passed", "hung", "passed"]
    assert has_ended(int((tmp_path / "pid").read_text()))


def test_a_task_that_the_deadline_cuts_short_is_not_blamed(journal):
    assert not run(journal, task("nap", arguments={"seconds": 600}), task("fine"), seconds=0.5)


def test_a_kernel_that_keeps_faulting_waits_for_the_others(journal):
    faulty = [task(f"bad {number}", "error", labels={"kernel": "bad"}) for number in range(3)]
    assert list(run(journal, *faulty, task("fine", labels={"kernel": "good"}))) == ["bad 0", "bad 1", "fine", "bad 2"]


def test_tasks_of_two_environments_share_no_process(journal):
    records = run(journal, task("plain", "fine"), task("other", "fine", environment={"TRITON_PTXAS_PATH": "other"}))
    assert records["plain"]["pid"] != records["other"]["pid"]


def test_a_stage_that_overruns_waits_for_the_later_ones_and_gets_what_they_leave(journal, monkeypatch):
    monkeypatch.setattr(stages, "SHARES", {"build": 1, "check": 1, "dense": 199})
    slow = Stage("check", [task("nap", stage="check", arguments={"seconds": 1.5})])
    arguments = {"journal": journal, "log": journal.path.with_name("log.txt"), "deadline": time.monotonic() + 100}
    stages.run_stages([Stage("build", []), slow, Stage("dense", [task("fine")])], **arguments)
    assert list(journal.records()) == [("dense", "fine"), ("check", "nap")]


def test_resuming_builds_again_and_runs_only_what_has_no_result(journal):
    statuses = {"done": "passed", "bad": "wrong", "brought": "left out", "roomier": "untried"}
    for stage, name, status in [("build", "built", "passed"), *(("dense", *pair) for pair in statuses.items())]:
        journal.append({"stage": stage, "name": name, "status": status})
    with journal.path.open("a") as file:
        file.write('{"stage": "dense", "name": "torn", "sta')
    journal.drop_torn_line()
    dense = Stage("dense", [task(name, "fine") for name in [*statuses, "torn"]])
    arguments = {"journal": journal, "log": journal.path.with_name("log.txt"), "deadline": time.monotonic() + 100}
    stages.run_stages([Stage("build", [task("built", "fine", "build")]), dense], **arguments)
    again = {name for (_, name), record in journal.records().items() if "pid" in record}
    assert again == {"built", "brought", "roomier", "torn"}


def test_each_kernel_test_is_recorded_once_though_a_worker_dies(journal, tmp_path, monkeypatch):
    lines = (
        "import os",
        "def test_dies(): os._exit(1)",
        "def test_fails(): assert 0, 'a tile'",
        "def test_passes(): ...",
    )
    (tmp_path / "test_some.py").write_text("\n".join(lines))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for processes in (2, 1):
        assert checking.run_tests(["-p", "xdist.plugin", "test_some.py"], str(journal.path), processes) == {}
    records = [json.loads(line) for line in journal.path.read_text().splitlines()]
    statuses = sorted((record["name"].partition("::test_")[2], record["status"]) for record in records)
    assert statuses == [("dies", "wrong"), ("fails", "wrong"), ("passes", "passed")]
    assert any("a tile" in record["detail"] for record in records)


def full_stages(fixed_ptxas=None):
    setting = Setting(90, "cuda:0", 16, Journal(Path("results.jsonl")), fixed_ptxas)
    return stages.stages_of(plan.FULL, setting, stages.SHARES)


def test_the_plan_fills_nine_minutes_and_times_nothing_in_company():
    planned = {stage.name: stage for stage in full_stages(Path("ptxas"))}
    assert list(planned) == list(stages.SHARES) and sum(stages.SHARES.values()) == 9 * 60
    assert {planned[name].processes for name in ("roofs", "dense", "experts")} == {1}
    controls = [each.environment for each in planned["stress"].tasks if each.environment]
    assert controls == [{"TRITON_PTXAS_PATH": "ptxas"}] * len(plan.FULL.stress)
    names = [(each.stage, each.name) for stage in planned.values() for each in stage.tasks]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("others", ["passed", "wrong"])
def test_the_table_of_a_full_run_is_under_100_lines(others):
    """Every kernel that an H100 with vLLM could run is timed. Ours take 20 microseconds, and baselines 10."""
    from benchmarks import gemm_cases

    records = [{"stage": "roofs", "name": "roofs", "status": "passed", "copy_gb_per_s": 3000, "16_bit_tflops": 800}]
    for each in (each for stage in full_stages() for each in stage.tasks if stage.name != "roofs"):
        record = {"stage": each.stage, "name": each.name, **each.labels, "status": others, "detail": "why\x1b[2J"}
        if each.stage in ("dense", "experts"):
            layer, kernel, _ = each.arguments["run"]
            case = compiling.case_of(layer, 90)
            case = case.parts[0].gemm if "+" in layer.weight else case
            reason = kernel in gemm_cases.OUTSIDE and gemm_cases.OUTSIDE[kernel].why_not(case, torch.device("cuda"))
            reason = reason or (kernel == "stock" and layer.weight[3] in "356" and "it is Humming")
            record |= {"status": "left out" if reason else "passed", "detail": reason, "ran": kernel, "is_fp8": False}
            record |= {"microseconds": 10 if record["is_baseline"] else 20, "bytes": 15e6, "flops": 1e6}
        if each.stage != "planner":
            records.append(record)
    text = table.render(records, dict.fromkeys(stages.SHARES, 0))
    rows = [line.split() for line in text.splitlines()]
    assert len(rows) < 100 and len(text) < 12_000 and "\x1b" not in text
    assert ["28672x4096", "int5_g64_zp", "cuda", *["20.0", "25%"] * 6] in rows
    assert ["128x2048x768", "fp8_block", "humming", *["10.0", "50%"] * 6] in rows
    assert "0.50x 16-bit, 0.50x humming" in text and "Left out stock: it is Humming" in text
    assert text.endswith("Nothing failed.") == (others == "passed") == ("FAILED: " not in text)


def test_a_baselines_fault_is_named_and_is_not_ours():
    record = {"stage": "dense", "name": "humming, M=1", "kernel": "humming", "is_baseline": True, "status": "wrong"}
    text = table.render([record | {"detail": "its error is 9%"}], {"dense": 2})
    assert "humming, M=1: wrong: its error is 9%" in text
    assert text.endswith("Nothing failed. 2 tasks did not finish; --resume runs them.")


@pytest.mark.parametrize(
    "layer", [Layer("fp8_block", 64, 128), Layer("int5_g64_zp", 64, 64, experts=2, top_k=2)], ids=str
)
def test_the_dry_run_compiles_the_very_launches_that_are_timed(layer, monkeypatch):
    launched, interpret, planned = set(), interpreter.interpret, Run(layer, "triton", 17)

    def record(*launch):
        launched.add(offline.specialize(compiling.TritonLaunch(*launch), 90))
        interpret(*launch)

    monkeypatch.setattr(interpreter, "interpret", record)
    monkeypatch.setattr(measuring, "TrialJob", lambda *fields, job=measuring.TrialJob: job(*fields, is_timed=False))
    assert measuring.time_run(planned, 90, "cpu")["status"] == "passed"
    assert launched == {offline.specialize(launch, 90) for launch in compiling.launches_of(planned, 90)}


@pytest.mark.slow
def test_every_cuda_run_of_the_plan_passes_in_the_emulator(tmp_path, monkeypatch):
    """The layers and the batches are cut down, to sizes that still reach each of the kernels."""
    card, candidate_for = emulated_card(build_emulated(tmp_path, 90), 90), lineup.candidate_for
    monkeypatch.setattr(cuda_library, "built_kernel", lambda sm: card.kernel)
    monkeypatch.setattr(cuda_library, "why_no_compiler", lambda sm: None)
    monkeypatch.setattr(measuring, "candidate_for", lambda *two: candidate_for(*two[:2], torch.device("cuda")))
    monkeypatch.setattr(measuring, "TrialJob", lambda *fields, job=measuring.TrialJob: job(*fields, is_timed=False))
    runs = {
        Run(
            layer._replace(rows=48, cols=128, experts=min(layer.experts, 8)),
            kernel,
            min(tokens, 40 if layer.experts else 260),
        )
        for layer, kernel, tokens in plan.FULL.runs
        if kernel.startswith("cuda") and tokens in (1, 64, 256, 1024)
    }
    for each in runs:
        record = measuring.time_run(each, 90, "cpu")
        assert record["status"] == "passed", (each, record["detail"])
        if "+" in each.layer.weight:
            assert "status" not in measuring.stress(each, 2, 90, "cpu")
            assert (
                measuring._least_work(lineup.case_of(each.layer, 90), each, False)["flops"]
                == 2 * each.tokens * 48 * 128
            )


def test_the_dry_run_fails_on_a_wgmma_hazard(monkeypatch):
    binary = SimpleNamespace(
        registers=1, stack_bytes=0, shared_bytes=0, main_loop=table.Counter(), wgmma_hazards=["PRMT"]
    )
    monkeypatch.setattr(offline, "compile_launch", lambda *_: binary)
    record = compiling.compile_triton(plan.FULL.stress[:1], 90)
    assert record["status"] == "wrong" and "running wgmma" in record["detail"]


@pytest.mark.parametrize(("spoiled", "detail"), [({2}, "1 of 4 launches differ"), ({0, 1, 2, 3}, "its error is")])
def test_the_stress_sees_one_bad_tile(spoiled, detail, monkeypatch):
    right, calls = TritonKernel.multiply, iter(range(4))

    def multiply(kernel, operands):
        out = right(kernel, operands)
        out[0, :8] *= 2 if next(calls) in spoiled else 1
        return out

    monkeypatch.setattr(TritonKernel, "multiply", multiply)
    record = measuring.stress(Run(Layer("int4_g64_zp", 32, 64), "triton", 2), 4, 90, "cpu")
    assert record["status"] == "wrong" and detail in record["detail"]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        pytest.param('shift 4; exec "$@"', "passed", marks=pytest.mark.slow),
        pytest.param('code=${2#*=}; shift 4; "$@"; exit $code', "wrong", marks=pytest.mark.slow),
        ("echo Device not supported; exit 86", "left out"),
    ],
)
def test_the_sanitizers_verdict(script, expected, tmp_path, monkeypatch):
    """A script stands in for it: one that finds nothing, one that finds errors, and one that cannot start."""
    (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(ROOT)
    try:
        status = sanitizing.sanitize(plan.FULL.sanitize[-2], "memcheck", 90, "cpu")["status"]
    except LeftOut:
        status = "left out"
    assert status == expected


def test_carried_baselines_are_unpacked_with_their_programs(tmp_path):
    with zipfile.ZipFile(tmp_path / "baseline.whl", "w") as wheel:
        wheel.write(sys.executable, "baseline/program")
    (tmp_path / "ptxas.xz").write_bytes(lzma.compress(b"#!/bin/sh\necho 13.3"))
    (package,), ptxas = carried = bundle.unpack(tmp_path, tmp_path / "build")
    assert os.access(package / "baseline/program", os.X_OK) and subprocess.check_output(ptxas) == b"13.3\n"
    assert bundle.unpack(tmp_path, tmp_path / "build") == carried
    (tmp_path / "baseline.whl").write_bytes(b"cut short")
    with pytest.raises(OSError, match=r"baseline\.whl is damaged"):
        bundle.unpack(tmp_path, tmp_path / "build")


def test_earlier_results_are_never_overwritten(tmp_path):
    (tmp_path / "results.jsonl").write_text("{}\n")
    result = report("--out", tmp_path, folder=tmp_path)
    assert result.returncode == 2 and "Add --resume" in result.stderr
    assert (tmp_path / "results.jsonl").read_text() == "{}\n"


@pytest.mark.slow
@needs_no_gpu
def test_with_no_gpu_the_report_and_the_gpu_tests_stop(tmp_path):
    result = report(folder=tmp_path)
    assert result.returncode == 2 and "torch sees no NVIDIA GPU" in result.stderr
    result = subprocess.run([sys.executable, "-m", "pytest", "tests/gpu"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR and "nothing was tested" in result.stdout


@pytest.mark.slow
def test_a_rehearsal_finds_a_planted_fault_and_resumes(tmp_path):
    arguments, journal = ["--rehearse", "--out", tmp_path / "out"], Journal(tmp_path / "out/results.jsonl")
    result = report(*arguments, folder=tmp_path, customization=FP8_IS_3_PERCENT_OFF)
    records = journal.records().values()
    assert result.returncode == 1, result.stdout + result.stderr
    assert [record["name"] for record in records if record["status"] not in ("passed", "left out")] == [
        f"triton, fp8_block 128x128, M={tokens}" for tokens in (1, 16)
    ]
    assert {record["stage"] for record in records if record["status"] == "passed"} >= {*stages.SHARES} - {"sanitize"}
    assert sum("::" in record["name"] for record in records) == 2
    assert "FAILED: triton, fp8_block 128x128, M=1: wrong" in result.stdout and "vLLM is not installed" in result.stdout
    assert sorted(os.listdir(tmp_path / "out")) == ["log.txt", "report.txt", "results.jsonl"]
    assert (tmp_path / "out/report.txt").read_text() == result.stdout

    journal.path.write_text("".join(json.dumps(record) + "\n" for record in records if record["status"] != "wrong"))
    kept = [record for record in records if record["status"] == "passed" and record["stage"] == "dense"]
    result = report(*arguments, "--resume", "--stages", "dense", folder=tmp_path)
    assert result.returncode == 0 and all(record in journal.records().values() for record in kept)
    result = report("--dry-run", *arguments[1:], "--resume", folder=tmp_path)
    assert result.returncode == 2 and "has mode rehearsal" in result.stderr


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_dry_run_compiles_everything_from_a_bare_checkout(tmp_path):
    checkout = tmp_path / "checkout"
    for name in ("benchmarks", "csrc", "vllm_mixedq"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("*.so", "*.failed", "results"))
    shutil.copy(ROOT / "setup.py", checkout)
    result = report("--dry-run", "--out", tmp_path / "out", folder=tmp_path, root=checkout)
    assert result.returncode == 0, result.stdout + result.stderr
    records = Journal(tmp_path / "out/results.jsonl").records()
    weights = {run.layer.weight for run in plan.FULL.dense if run.kernel == "triton"}
    assert all(len(records["build", f"triton, {weight}"]["binaries"]) >= 4 for weight in weights)
    assert records["build", "cuda"]["status"] == "passed" and list(checkout.glob("build/*/cuda-sm90-*.so"))


@pytest.mark.slow
@needs_no_gpu
def test_the_gpu_tests_own_code_runs():
    command = [sys.executable, "-m", "pytest", "tests/gpu", "--rehearse", "-k", "experts-online_odd_widths"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "1 passed" in result.stdout and "tokens/s" in result.stdout, result.stdout
