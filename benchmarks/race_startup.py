"""How long does checking and racing the kernels add to a start, the first time and from the table?

Only the timing table starts empty. Clear the compilers' caches too for a machine's very first start.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import rivals
from common import print_row, save

from vllm_mixedq.kernels.race.selection import select
from vllm_mixedq.kernels.race.table import device_name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=rivals.SHAPES, default="llama-3-8b")
    parser.add_argument("--weight", default="fp8_block")
    parser.add_argument("--save", type=Path)
    arguments = parser.parse_args()
    cases = [rivals.case_for(arguments.weight, *shape) for shape in rivals.SHAPES[arguments.model]]
    candidates = {case: rivals.candidates_for(case) for case in cases}
    result = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VLLM_CACHE_ROOT"] = folder
        for start in ("first_start_seconds", "from_the_table_seconds"):
            began = time.perf_counter()
            selection = select(candidates, rivals.DEVICE, seconds=3600, isolate=rivals.DEVICE.type == "cuda")
            result[start] = round(time.perf_counter() - began, 3)
    print(*(f"{case}: {choice}" for case, choice in selection.choices.items()), *selection.warnings, sep="\n")
    print_row(result)
    save(arguments.save, result, device=device_name(rivals.DEVICE), model=arguments.model, weight=arguments.weight)


if __name__ == "__main__":
    main()
