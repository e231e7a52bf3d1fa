"""Run the kernels' own tests. This is also the pytest plugin that chooses them, and records each as it ends."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.gpu.journal import LEFT_OUT, PASSED, RAISED, WRONG, Journal, LeftOut, Record

STAGE = "check"
_JOURNAL, _DONE = "MIXEDQ_REPORT_JOURNAL", "MIXEDQ_REPORT_DONE"
_TESTS_FAILED, _NO_TESTS = 1, 5
# The first three need no GPU. The huge stack's search over 131,072 experts takes a minute to compile.
_SKIPPED = ("test_compile.py", "test_counts.py", "test_sass.py", "huge_stack")
_failed: set[str] = set()


def run_tests(arguments: list[str], journal: str, processes: int) -> Record:
    """Run the tests that the journal does not have yet."""
    if importlib.util.find_spec("pytest") is None:
        raise LeftOut("pytest is not installed")
    done = [name for stage, name in Journal(Path(journal)).records() if stage == STAGE and "::" in name]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", __name__, "-p", "no:cacheprovider", *arguments]
    if processes > 1 and importlib.util.find_spec("xdist"):
        command += ["-n", str(processes)]
    # xdist's workers must all collect the same tests, even one that starts late, so they read a copy.
    with tempfile.NamedTemporaryFile("w") as copy:
        json.dump(done, copy)
        copy.flush()
        environment = os.environ | {_JOURNAL: journal, _DONE: copy.name}
        # The report may itself be under test, in one of xdist's workers.
        environment.pop("PYTEST_XDIST_WORKER", None)
        code = subprocess.run(command, env=environment).returncode
    if code in (0, _TESTS_FAILED) or (code == _NO_TESTS and done):
        return {}
    return {"status": RAISED, "detail": f"pytest exited with {code}; see log.txt"}


def pytest_collection_modifyitems(items: list[Any]) -> None:
    done = set(json.loads(Path(os.environ[_DONE]).read_text()))
    items[:] = [item for item in items if item.nodeid not in done and _runs_on_the_gpu(item)]


def _runs_on_the_gpu(item: Any) -> bool:
    if item.path.parent.name == "cuda":
        return hasattr(item, "callspec") and item.callspec.params.get("card") == "real"
    return not any(word in item.nodeid for word in _SKIPPED)


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        _record(report, RAISED)


def pytest_runtest_logreport(report: Any) -> None:
    if "PYTEST_XDIST_WORKER" in os.environ or report.nodeid in _failed:
        return
    if report.failed:
        _failed.add(report.nodeid)
        _record(report, WRONG)
    elif report.skipped or report.when == "call":
        _record(report, LEFT_OUT if report.skipped else PASSED)


def pytest_runtest_teardown() -> None:
    """After a CUDA fault every later test would fail too. xdist replaces a worker that exits."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
            # The workers share one GPU, and some tests take gibibytes.
            torch.cuda.empty_cache()
        except RuntimeError:
            os._exit(1)


def _record(report: Any, status: str) -> None:
    if status == LEFT_OUT:
        detail = "tests that do not apply to this GPU were skipped"
    else:
        message = getattr(getattr(report.longrepr, "reprcrash", None), "message", None)
        detail = (message or report.longreprtext.strip().rpartition("\n")[2]).partition("\n")[0][:300]
    Journal(Path(os.environ[_JOURNAL])).append(
        {"stage": STAGE, "name": report.nodeid, "status": status, "detail": detail}
    )
