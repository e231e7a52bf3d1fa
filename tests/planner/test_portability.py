"""vLLM fixes its platform at import, so trying stock vLLM on a GPU needs a process."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pretend_gpu import environment_with_stub_driver


@pytest.mark.slow
def test_the_rules_are_stock_vllms_own(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("stock_on_pretend_gpu.py")]
    environment = environment_with_stub_driver(tmp_path) | {"PRETEND_SM": "90"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-20_000:] + run.stderr[-2_000:]
