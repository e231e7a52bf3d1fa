"""Launching with no card, on the installed Triton and on the lowest that the package supports."""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.kernels.triton.cases import ON_GPU

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
LAUNCHES = [] if ON_GPU else [HERE / "on_stand_in_driver.py"]

pytestmark = pytest.mark.slow


def run(*command, **environment):
    result = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-2_000:]
    return result.stdout


def run_tests(*tests, **environment):
    run(sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "not exhaustive", *tests, **environment)


@pytest.mark.skipif(ON_GPU, reason="the other tests launch on the card")
def test_the_launcher_over_a_stand_in_driver():
    run_tests(*LAUNCHES)


def test_the_lowest_supported_triton_compiles_odd_widths_and_launches(tmp_path):
    lowest = re.search(r'"triton>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
    venv.create(tmp_path / "installer", with_pip=True)
    install = "install", "--no-deps", "--no-compile", "--target", tmp_path / "site", f"triton=={lowest}"
    run(tmp_path / "installer/bin/pip", *install)
    path = os.pathsep.join([str(tmp_path / "site"), str(ROOT)])
    assert run(sys.executable, "-c", "import triton; print(triton.__version__)", PYTHONPATH=path).startswith(lowest)
    compiling = (
        "test_compile.py::test_odd_widths_dense_and_grouped",
        "test_counts.py::test_decode_is_short_and_waits_for_no_load",
    )
    run_tests(*(f"{HERE}/{test}" for test in compiling), *LAUNCHES, PYTHONPATH=path)
