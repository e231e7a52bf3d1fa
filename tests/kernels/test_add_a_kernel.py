"""docs/dev/add-a-kernel.md works as written: its code blocks are applied to a copy of the package, and run."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import write_model

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/dev/add-a-kernel.md").read_text(), re.DOTALL)
EDIT = re.compile(r"# (vllm_mixedq/\S+\.py)\n(.*)", re.DOTALL)
(EXAMPLE,) = [code for language, code in BLOCKS if language == "python" and not EDIT.match(code)]
(COMMANDS,) = [code.splitlines() for language, code in BLOCKS if language == "sh"]
RUN_COMMANDS = """
import json, sys
from vllm_mixedq.cli.main import main
for sys.argv in json.loads(sys.argv[1]):
    try:
        main()
    except SystemExit as stop:
        print("exit", stop.code)
"""


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.py")}


@pytest.fixture
def checkout(tmp_path):
    """A copy of the package with the page's edits."""
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT / "vllm_mixedq", folder / "vllm_mixedq")
    for name, code in (edit.groups() for _, block in BLOCKS if (edit := EDIT.match(block))):
        path = folder / name
        if path.exists():
            code = path.read_text().replace("OWN_KERNELS = (\n", code.partition("    # ... ")[0])
        path.write_text(code)
    return folder


def run(checkout, script, *commands, model="", **variables):
    """Return the lines printed by a script, with single spaces. It gets the commands as its argument."""
    argument = json.dumps([shlex.split(command.replace("$MODEL", str(model))) for command in commands])
    environment = os.environ | {"PYTHONPATH": str(checkout), "VLLM_CACHE_ROOT": str(checkout / "cache")} | variables
    command = [sys.executable, "-c", script, argument]
    result = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [" ".join(line.split()) for line in (result.stdout + result.stderr).splitlines()]


def test_two_files_add_a_kernel_that_runs_and_that_a_recipe_can_pin(checkout, tmp_path):
    before, after = files_of(ROOT / "vllm_mixedq"), files_of(checkout / "vllm_mixedq")
    touched = {str(name) for name in after if after[name] != before.get(name)}
    assert touched == {"kernels/toy.py", "schemes/kernel_support.py"}

    (tmp_path / "config.json").write_text("{}")
    explain = COMMANDS[0]
    refused = explain.replace("input: none", "input: int8_token")
    script = f"{EXAMPLE}\nimport sys\nassert 'vllm_mixedq.kernels.toy' in sys.modules\n{RUN_COMMANDS}"
    lines = run(checkout, script, explain, refused, model=tmp_path)
    assert "kernel=toy" in lines[0] and any(line.startswith("kernel toy") for line in lines)
    assert [line for line in lines if line.startswith("exit")] == ["exit 0", "exit 2"]
    assert "it takes only 16-bit activations" in lines[-1]


@pytest.mark.slow
def test_doctor_checks_the_new_kernel_and_tune_times_it(checkout, tmp_path):
    model = write_model(tmp_path / "model")
    # Triton's interpreter would take most of the time.
    lines = run(checkout, RUN_COMMANDS, *COMMANDS[1:], model=model, VLLM_DISABLED_KERNELS="triton")
    assert lines.count("exit 0") == 2
    assert any(re.fullmatch(r"toy ([1-9]\d*) of \1", line) for line in lines)
    rows = [json.loads(path.read_text()) for path in (checkout / "cache/mixedq/timings").rglob("*.json")]
    timed = [(row["kernel"], tuple(row["signature"]["shape"])) for row in rows if row["timings"]]
    shapes = {kernel: {shape for name, shape in timed if name == kernel} for kernel in ("toy", "cpu")}
    assert shapes["toy"] == shapes["cpu"] != set()
