"""Every GPU user's first minute, with no GPU. vLLM fixes its platform at import, so each SM needs a process."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pretend_gpu import environment_with_stub_driver

OTHER_SMS = [pytest.param(sm, marks=pytest.mark.slow) for sm in (75, 80, 86, 89, 100, 120)]


@pytest.mark.parametrize("sm", [90, *OTHER_SMS])
def test_the_cuda_side_of_the_python(sm, tmp_path):
    files = sorted(Path(__file__).parent.glob("*on_pretend_gpu.py"))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *files]
    environment = environment_with_stub_driver(tmp_path) | {"PRETEND_SM": str(sm)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-20_000:] + run.stderr[-2_000:]
