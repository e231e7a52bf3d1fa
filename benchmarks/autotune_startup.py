"""How long does autotuning add to a start, the first time and from the table?

Only the timing table starts empty. Clear the compilers' caches too for a machine's very first start.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import gemm_cases
from common import print_row, save

from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.selection import AUTOTUNE_SECONDS, Selection, select
from vllm_mixedq.kernels.autotune.table import device_name, library_versions
from vllm_mixedq.kernels.autotune.toolchain import toolchain_versions


def start(cases: list[GemmCase], seconds: float) -> tuple[Selection, float]:
    """Return what a new process would choose, and how long that takes."""
    library_versions.cache_clear()
    toolchain_versions.cache_clear()
    began = time.perf_counter()
    candidates = {case: gemm_cases.candidates_for(case) for case in cases}
    selection = select(candidates, gemm_cases.DEVICE, seconds, isolate=gemm_cases.DEVICE.type == "cuda")
    return selection, round(time.perf_counter() - began, 3)


def table_state(folder: Path) -> set[tuple[Path, int]]:
    return {(path, path.stat().st_mtime_ns) for path in folder.rglob("*.json")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=gemm_cases.SHAPES, default="llama-3-8b")
    parser.add_argument("--weight", default="fp8_block")
    parser.add_argument("--save", type=Path)
    parser.add_argument(
        "--seconds", type=float, default=AUTOTUNE_SECONDS, help="the deadline; by default, the engine's"
    )
    arguments = parser.parse_args()
    cases = [gemm_cases.case_for(arguments.weight, *shape) for shape in gemm_cases.SHAPES[arguments.model]]
    gemm_cases.candidates_for(cases[0])  # imports vLLM, which an engine has done by then
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VLLM_CACHE_ROOT"] = folder
        first, first_seconds = start(cases, arguments.seconds)
        table = table_state(Path(folder))
        second, second_seconds = start(cases, arguments.seconds)
        trials_again = len(table_state(Path(folder)) - table)
    result = {
        "first_start_seconds": first_seconds,
        "from_the_table_seconds": second_seconds,
        "trials_left_to_tune": first.num_left_to_tune,
        "trials_at_the_second_start": trials_again,
        "same_choices": first.choices == second.choices,
    }
    print(*(f"{case}: {choice}" for case, choice in second.choices.items()), *second.warnings, sep="\n")
    print_row(result)
    about = {"model": arguments.model, "weight": arguments.weight, "deadline_seconds": arguments.seconds}
    save(
        arguments.save,
        result,
        device=device_name(gemm_cases.DEVICE),
        load_average=round(os.getloadavg()[0], 1),
        **about,
    )


if __name__ == "__main__":
    main()
