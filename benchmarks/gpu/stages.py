"""The report's stages, as lists of tasks, and the time that each gets."""

import itertools
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu.journal import LEFT_OUT, UNTRIED, Journal, LeftOut
from benchmarks.gpu.plan import OURS, Plan, Run
from benchmarks.gpu.runner import Task, run_tasks
from benchmarks.gpu.sanitizing import TOOLS

# Each stage's share of the time, in seconds out of nine minutes. What one does not use goes to the later ones.
SHARES = {"build": 80, "check": 110, "stress": 35, "roofs": 15, "dense": 150, "experts": 55, "planner": 50}
SHARES["sanitize"] = 45
# These compile at their first call.
_COMPILED_ON_USE = ("triton", "humming", "stock")


@dataclass(frozen=True)
class Setting:
    """What the tasks depend on, besides the plan."""

    sm: int
    device: str
    processes: int
    journal: Journal
    fixed_ptxas: Path | None = None
    is_dry_run: bool = False


class Stage(NamedTuple):
    name: str
    tasks: list[Task]
    processes: int = 1
    """Whatever is timed has the machine to itself."""


def stages_of(plan: Plan, setting: Setting, names: Iterable[str]) -> list[Stage]:
    """Return the named stages in their order, after a build of what they launch."""
    where = {"sm": setting.sm, "device": setting.device}

    def task(stage: str, name: str, function: str, arguments: dict[str, Any], **options: Any) -> Task:
        return Task(stage, name, f"benchmarks.gpu.{function}", arguments, **options)

    def timed(stage: str, runs: list[Run]) -> Stage:
        calls = (
            task(stage, str(run), "measuring:time_run", {"run": run, **where}, labels=_labels(run)) for run in runs
        )
        return Stage(stage, list(calls))

    stress = [
        task("stress", str(run), "measuring:stress", {"run": run, "launches": plan.stress_launches, **where})
        for run in plan.stress
    ]
    if setting.fixed_ptxas:
        control = {"TRITON_PTXAS_PATH": str(setting.fixed_ptxas)}
        stress += [
            Task(each.stage, f"{each.name}, ptxas 13.3", each.function, each.arguments, environment=control)
            for each in stress
        ]
    else:
        stress.append(task("stress", "ptxas 13.3", "stages:lacks_fixed_ptxas", {}))
    tests = {"arguments": plan.tests, "journal": str(setting.journal.path), "processes": setting.processes}
    sanitize = [
        task("sanitize", f"{tool}, {run}", "sanitizing:sanitize", {"run": run, "tool": tool, **where})
        for tool, run in itertools.product(TOOLS, plan.sanitize)
    ]
    planner = {"sizes": plan.model, "device": setting.device}
    every = [
        Stage("check", [task("check", "pytest", "checking:run_tests", tests, limit=math.inf)]),
        Stage("stress", stress, setting.processes),
        Stage(
            "roofs", [task("roofs", "roofs", "measuring:roofs", where, labels={"kernel": "torch", "is_baseline": True})]
        ),
        timed("dense", plan.dense),
        timed("experts", plan.experts),
        Stage("planner", [task("planner", "plan, quantize and eval", "planning:run_commands", planner, limit=300)]),
        Stage("sanitize", sanitize, setting.processes),
    ]
    chosen = [stage for stage in every if stage.name in names]
    build = _build(plan, setting, {stage.name for stage in chosen})
    return [build] if setting.is_dry_run else [build, *chosen]


def lacks_fixed_ptxas() -> None:
    raise LeftOut("the second stress run needs it; run `gpu_report.py --pack` where pip works")


def _build(plan: Plan, setting: Setting, names: set[str]) -> Stage:
    def runs_in(*stages: str) -> list[Run]:
        return [run for stage in stages if stage in names for run in getattr(plan, stage)]

    def task(name: str, function: str, arguments: dict[str, Any], labels: dict[str, Any]) -> Task:
        return Task("build", name, f"benchmarks.gpu.{function}", {"sm": setting.sm, **arguments}, labels, limit=600)

    if setting.device == "cpu" and not setting.is_dry_run:
        tasks = []  # the interpreter compiles nothing
    else:
        ours = [run for run in runs_in("stress", "dense", "experts", "sanitize") if run.kernel == "triton"]
        by_weight = _grouped(ours, lambda run: run.layer.weight + " experts" * bool(run.layer.experts))
        tasks = [task("cuda", "compiling:compile_cuda", {}, {"kernel": "cuda"})]
        tasks += [task(f"triton, {name}", "compiling:compile_triton", {"runs": runs}, {}) for name, runs in by_weight]
    if not setting.is_dry_run:
        timed = [run for run in runs_in("experts", "dense") if run.kernel in _COMPILED_ON_USE]
        # Humming's are the longest, at several seconds a kernel.
        timed.sort(key=lambda run: run.kernel != "humming")
        for name, runs in _grouped(timed, lambda run: f"first call of {run.kernel}, {run.layer}"):
            labels = {"kernel": runs[0].kernel, "is_baseline": runs[0].kernel not in OURS}
            tasks.append(task(name, "measuring:warm_up", {"runs": runs, "device": setting.device}, labels))
    return Stage("build", tasks, setting.processes)


def _grouped(runs: list[Run], key: Callable[[Run], Hashable]) -> Iterable[tuple[Any, list[Run]]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups.items()


def _labels(run: Run) -> dict[str, Any]:
    layer = {"weight": run.layer.weight, "shape": run.layer.shape}
    return {"kernel": run.kernel, **layer, "tokens": run.tokens, "is_baseline": run.kernel not in OURS}


def unfinished(stage: Stage, journal: Journal, tried_again: tuple[str, ...] = ()) -> list[Task]:
    """Return the stage's tasks that have no record, or one with such a status."""
    done = {key for key, record in journal.records().items() if record["status"] not in tried_again}
    return [task for task in stage.tasks if (task.stage, task.name) not in done]


def run_stages(stages: list[Stage], *, journal: Journal, log: Path, deadline: float) -> None:
    """Give each stage its share of the time. Then share what is left among those that were cut short."""
    # What was left out may have been brought since. A resumed run may also be on a machine that has built nothing.
    build, *others = stages
    others = [stage._replace(tasks=unfinished(stage, journal, (LEFT_OUT, UNTRIED))) for stage in others]
    needs_build = not others or any(unfinished(stage, journal, (UNTRIED,)) for stage in others)
    waiting = [build, *others] if needs_build else others
    for _ in range(2):
        waiting = [stage for stage in waiting if stage.tasks]
        for index, stage in enumerate(waiting):
            start = time.monotonic()
            share = SHARES[stage.name] / sum(SHARES[later.name] for later in waiting[index:])
            end = start + share * (deadline - start)
            run_tasks(stage.tasks, journal=journal, log=log, deadline=end, processes=stage.processes)
            left = len(unfinished(stage, journal))
            note = f", and {left} of its tasks wait" if left else ""
            print(f"{stage.name} took {time.monotonic() - start:.0f} s{note}", file=sys.stderr, flush=True)
        # Measurements come before the rest of the build, which they may have made needless.
        waiting = [stage._replace(tasks=unfinished(stage, journal)) for stage in [*others, build]]
