"""What does `mixedq plan` cost, in CPU seconds and in peak memory, in each memory mode and for a second budget?

Each run is a process of its own, counted from the interpreter's start. Other arguments go to `mixedq plan`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import SMOLLM2, print_row, save

# The system's own figure for a child's peak would start from this process's size.
_PLAN = """
import atexit, sys
from pathlib import Path
from vllm_mixedq.cli.main import main
status = Path(sys.argv.pop(1))
atexit.register(lambda: status.write_text(Path("/proc/self/status").read_text()))
main()
"""


def cost(folder: Path, *arguments: object) -> dict[str, float]:
    before = os.times()
    command = [
        sys.executable,
        "-c",
        _PLAN,
        folder / "status",
        "plan",
        "--no-measure",
        *arguments,
        "-o",
        folder / "recipe.yaml",
        "--force",
    ]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    seconds = sum(os.times()[2:4]) - sum(before[2:4])
    peak = next(line for line in (folder / "status").read_text().splitlines() if line.startswith("VmHWM"))
    return {"cpu_seconds": round(seconds, 2), "peak_mib": int(peak.split()[1]) >> 10}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--modes", nargs="+", default=["full", "offload"])
    parser.add_argument("--save", type=Path)
    arguments, others = parser.parse_known_args()
    rows, scores = [], []
    with tempfile.TemporaryDirectory() as temporary:
        folder, common = Path(temporary), [arguments.model, "--data", arguments.data, *others]
        for mode in arguments.modes:
            row = cost(folder, *common, "--bits", 5, "--memory", mode, "--scores", folder / mode)
            scores.append(json.loads((folder / mode).read_text())["damage"])
            rows.append({"run": mode, **row, "same_scores": scores[-1] == scores[0]})
            print_row(rows[-1])
        rows.append({"run": "a second budget", **cost(folder, *common, "--bits", 4.5, "--scores", folder / mode)})
        print_row(rows[-1])
    save(arguments.save, rows, model=arguments.model, data=arguments.data.name, arguments=others)


if __name__ == "__main__":
    main()
