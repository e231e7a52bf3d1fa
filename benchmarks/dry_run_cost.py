"""How long does it take to say whether a DeepSeek-V3-sized model fits, from its config alone?"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import print_row, save
from explain_cost import DEEPSEEK_V3

FLAGS = ["--gpu", "h100", "--tp", "8", "--expert-parallel", "--context", "32768", "--json"]


def command_cost(name: str, *arguments: object) -> dict[str, float]:
    """Return the wall and CPU seconds of a `mixedq` command, from the interpreter's start."""
    start = time.perf_counter()
    command = [Path(sys.executable).with_name("mixedq"), *map(str, arguments), *FLAGS]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"mixedq {arguments[0]} failed")
    seconds, cpu_seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return {f"{name}_seconds": round(seconds, 1), f"{name}_cpu_seconds": round(cpu_seconds, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(DEEPSEEK_V3))
        result = command_cost("fits", "plan", folder, "--dry-run", "--users", 16)
        # A "no" builds the model again, for more ranks.
        result |= command_cost("does_not_fit", "plan", folder, "--dry-run", "--users", 40)
        result |= command_cost("explain", "explain", folder, "--users", 16)
    print_row(result)
    save(arguments.save, result)


if __name__ == "__main__":
    main()
