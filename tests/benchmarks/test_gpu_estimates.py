"""The estimates need no torch, say what they are, and are the ones that the manual gives."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPT = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"


def test_the_manual_gives_the_estimates_that_the_script_prints():
    command = [sys.executable, "-c", SCRIPT, ROOT / "benchmarks/gpu_estimates.py"]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert out.startswith("ESTIMATES for H100 80GB")
    printed = [line.split() for line in out.splitlines() if line.startswith(("int", "none"))]
    section = (ROOT / "docs/benchmarks.md").read_text().partition("## Estimates for an H100")[2].partition("\n## ")[0]
    rows = [line.replace("|", " ").replace("`", "").split() for line in section.splitlines() if line.startswith("| `")]
    assert rows and rows == printed
