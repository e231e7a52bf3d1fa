"""Are our kernels right on this GPU, and how fast beside every baseline at hand? It needs only torch and Triton.

It exits with 1 if something of ours failed, with 2 if it could not start, and with 3 if it only ran out of time.
"""

import argparse
import contextlib
import datetime
import hashlib
import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.gpu import ROOT, bundle, plan, table
from benchmarks.gpu.journal import PASSED, UNTRIED, Journal, Record, is_our_failure
from benchmarks.gpu.runner import Task, run_tasks
from benchmarks.gpu.stages import SHARES, Setting, run_stages, stages_of, unfinished

FAILED, CANNOT_START, UNFINISHED = 1, 2, 3
_SM_WITH_NO_GPU = 90
_MOST_PROCESSES, _GIB_FOR_A_PROCESS = 16, 4
_USUAL_MINUTES = 9


class CannotStartError(Exception):
    """Its text names the cause and the fix."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    stages = [name for name in SHARES if name != "build"]
    add("--out", metavar="FOLDER", type=Path, help="for its three files; by default `results`, or with no GPU, none")
    add("--minutes", type=float, help=f"when to stop; by default {_USUAL_MINUTES}, or with no GPU, never")
    add("--resume", action="store_true", help="skip what FOLDER already has")
    add("--stages", nargs="+", choices=stages, default=stages, metavar="STAGE", help=f"some of {', '.join(stages)}")
    add("--baselines", metavar="FOLDER", type=Path, default=bundle.FOLDER, help="where --pack puts them; `.baselines`")
    mode("--pack", action="store_true", help="only download the baselines, for a GPU machine that has no network")
    mode("--dry-run", action="store_true", help="only compile every planned launch for SM90, with no GPU")
    mode("--rehearse", action="store_true", help="run tiny sizes on the CPU, in Triton's interpreter")
    arguments = parser.parse_args()
    if arguments.minutes is not None and not arguments.minutes > 0:
        parser.error("--minutes must be above zero")
    return arguments


def source_digest() -> str:
    files = sorted([*(ROOT / "vllm_mixedq").rglob("*.py"), *(ROOT / "csrc/cuda").iterdir()])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def meet_machine(mode: str, device: str, log: Path, deadline: float) -> Record:
    """Return the machine's record. Only a child process asks, so that this one holds no CUDA context."""
    about = {"mode": mode, "sources": source_digest(), "date": str(datetime.date.today())}
    task = Task("machine", "machine", "benchmarks.gpu.measuring:describe_machine", {"device": device}, about, math.inf)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Journal(Path(folder, "machine.jsonl"))
        run_tasks([task], journal=scratch, log=log, deadline=deadline)
        machine = scratch.records().get(("machine", "machine"))
    if machine is None:
        raise CannotStartError("time ran out before torch had started. Give more --minutes.")
    if machine["status"] != PASSED:
        raise CannotStartError(f"torch and Triton must be installed and work: {machine['detail']}")
    if device != "cpu" and machine["gpu"] is None:
        raise CannotStartError("torch sees no NVIDIA GPU. With none, use --dry-run or --rehearse.")
    return machine


def require_same_run(journal: Journal, machine: Record) -> None:
    """One table must not mix the figures of two GPUs, two compilers or two versions of the kernels."""

    def identity(record: Record) -> dict[str, object]:
        versions = {name: record["versions"][name] for name in ("torch", "triton")}
        return {name: record[name] for name in ("mode", "gpu", "sources")} | versions

    try:
        journal.drop_torn_line()
        earlier = journal.records().get(("machine", "machine"))
    except (ValueError, KeyError, TypeError):
        raise CannotStartError(f"{journal.path} is not this report's. Choose another --out.") from None
    for name, value in identity(machine).items() if earlier else ():
        if (old := identity(earlier)[name]) != value:
            raise CannotStartError(f"{journal.path} has {name} {old}, and this run {value}. Choose another --out.")


def report(arguments: argparse.Namespace, out: Path) -> int:
    mode = "dry run for SM90" if arguments.dry_run else "rehearsal" if arguments.rehearse else "full run"
    device = "cpu" if arguments.dry_run or arguments.rehearse else "cuda:0"
    deadline = time.monotonic() + 60 * (arguments.minutes or (math.inf if device == "cpu" else _USUAL_MINUTES))
    journal, log = Journal(out / "results.jsonl"), out / "log.txt"
    if journal.path.exists() and not arguments.resume:
        raise CannotStartError(f"{journal.path} exists. Add --resume to go on with it, or choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    carried = bundle.unpack(arguments.baselines)
    paths = [ROOT, *carried.packages, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ.update(PYTHONPATH=os.pathsep.join(map(os.path.abspath, paths)), OMP_NUM_THREADS="1")
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    machine = meet_machine(mode, device, log, deadline)
    require_same_run(journal, machine)
    journal.append(machine)
    by_memory = max(1, int(machine.get("memory_gib", 1024)) // _GIB_FOR_A_PROCESS)
    setting = Setting(
        sm=machine.get("sm", _SM_WITH_NO_GPU),
        device=device,
        processes=1 if arguments.rehearse else min(len(os.sched_getaffinity(0)), _MOST_PROCESSES, by_memory),
        journal=journal,
        fixed_ptxas=carried.ptxas,
        is_dry_run=arguments.dry_run,
    )
    stages = stages_of(plan.REHEARSAL if arguments.rehearse else plan.FULL, setting, arguments.stages)
    # Whoever stops the run still gets the table, and leaves no child behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        run_stages(stages, journal=journal, log=log, deadline=deadline)

    records = list(journal.records().values())
    not_reached = {stage.name: len(unfinished(stage, journal, (UNTRIED,))) for stage in stages}
    text = table.render(records, not_reached)
    (out / "report.partial").write_text(text + "\n")
    (out / "report.partial").replace(out / "report.txt")
    print(text)
    return FAILED if any(map(is_our_failure, records)) else UNFINISHED if any(not_reached.values()) else 0


def main() -> int:
    arguments = parse_arguments()
    try:
        if arguments.pack:
            for file in bundle.pack(arguments.baselines):
                print(f"{file}: {file.stat().st_size / 2**20:.1f} MiB")
            return 0
        if arguments.out or not (arguments.dry_run or arguments.rehearse):
            return report(arguments, (arguments.out or Path("results")).resolve())
        with tempfile.TemporaryDirectory() as folder:
            return report(arguments, Path(folder))
    except (CannotStartError, OSError) as reason:
        print(f"error: {reason}", file=sys.stderr)
        return CANNOT_START


if __name__ == "__main__":
    sys.exit(main())
