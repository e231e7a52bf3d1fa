"""vLLM fixes its platform at import, so each GPU that stock vLLM is tried on needs a process."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pretend_gpu import environment_with_stub_driver


@pytest.mark.slow
@pytest.mark.parametrize("sm", [90])
def test_the_rules_are_stock_vllms_own(sm, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("stock_on_pretend_gpu.py")]
    environment = environment_with_stub_driver(tmp_path) | {"PRETEND_SM": str(sm)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-20_000:] + run.stderr[-2_000:]
