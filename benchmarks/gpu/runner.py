"""Run tasks in child processes, under a deadline. It imports no torch, and so outlives any fault of a kernel."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.gpu import ROOT
from benchmarks.gpu.journal import CRASHED, HUNG, RAISED, Journal, Record

# Each of these costs a new process. After so many, a kernel's other tasks wait until the rest are done.
_FAULTS_BEFORE_DEMOTION = 2
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Task:
    """A call in a child process. It returns the fields of its record."""

    stage: str
    name: str
    function: str
    """As `module:function`."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    labels: Mapping[str, Any] = field(default_factory=dict)
    """Fields of its record that hold whatever becomes of the call."""
    limit: float = 90
    """The seconds after which it counts as hung, its process's start included."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """A library reads these once, so tasks that differ in them share no process."""


class _Child:
    def __init__(self, environment: Mapping[str, str], log: Path) -> None:
        self.environment = environment
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "benchmarks.gpu.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                cwd=ROOT,
                env=os.environ | environment,
                process_group=0,
            )

    def send(self, task: Task) -> None:
        request = {"name": task.name, "function": task.function, "arguments": task.arguments}
        with contextlib.suppress(BrokenPipeError):  # `receive` reports the death
            os.write(self._process.stdin.fileno(), json.dumps(request).encode() + b"\n")

    def receive(self) -> Record | None:
        """Return the result, or None if it has not come yet."""
        if not select.select([self._process.stdout], [], [], _POLL_SECONDS)[0]:
            return None
        if (line := self._process.stdout.readline()).endswith(b"\n"):
            return json.loads(line)
        code = self._process.wait()
        return {"status": CRASHED, "detail": signal.strsignal(-code) if code < 0 else f"its process exited with {code}"}

    def end(self) -> None:
        """End the process, and the compilers and test workers that it started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process.stdin.close()
        self._process.stdout.close()


class _Queue:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks, self._faults, self._lock = list(tasks), Counter[Any](), threading.Lock()

    def take(self) -> Task | None:
        with self._lock:
            sound = (index for index, task in enumerate(self._tasks) if not self._is_demoted(task))
            return self._tasks.pop(next(sound, 0)) if self._tasks else None

    def blame(self, task: Task) -> None:
        with self._lock:
            self._faults[task.labels.get("kernel")] += 1

    def _is_demoted(self, task: Task) -> bool:
        return "kernel" in task.labels and self._faults[task.labels["kernel"]] >= _FAULTS_BEFORE_DEMOTION


def run_tasks(tasks: Sequence[Task], *, journal: Journal, log: Path, deadline: float, processes: int = 1) -> None:
    """Record each task as it ends. One that `deadline`, on the monotonic clock, cuts short gets no record."""
    queue, interrupted = _Queue(tasks), threading.Event()

    def has_time() -> bool:
        return time.monotonic() < deadline and not interrupted.is_set()

    def result_of(task: Task, child: _Child) -> Record | None:
        start = time.monotonic()
        child.send(task)
        while (result := child.receive()) is None:
            if not has_time():
                return None
            if time.monotonic() > start + task.limit:
                result = {"status": HUNG, "detail": f"it took over {task.limit:g} s"}
                break
        seconds = round(time.monotonic() - start, 2)
        return {"stage": task.stage, "name": task.name, **task.labels, **result, "seconds": seconds}

    def serve() -> None:
        child = None
        try:
            while has_time() and (task := queue.take()):
                if child and child.environment != task.environment:
                    child.end()
                    child = None
                child = child or _Child(task.environment, log)
                if (record := result_of(task, child)) is None:
                    return
                journal.append(record)
                # After a CUDA fault or a failed graph capture, innocent calls fail too.
                if record["status"] in (RAISED, CRASHED, HUNG):
                    queue.blame(task)
                    child.end()
                    child = None
        finally:
            if child:
                child.end()

    with ThreadPoolExecutor(processes) as pool:
        try:
            for thread in [pool.submit(serve) for _ in range(min(processes, len(tasks)))]:
                thread.result()
        finally:
            interrupted.set()
