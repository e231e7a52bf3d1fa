"""Run trials before a deadline, in this process or in a child that can be ended."""

import contextlib
import gc
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import IO, Any

import torch

from vllm_mixedq.kernels.race import child
from vllm_mixedq.kernels.race.trial import Bench, Job, Trial

HANG_SECONDS = 60.0
"""How long one of our kernels may take to compile and run one batch size."""

Results = Iterator[tuple[Job, Trial]]


def run_here(jobs: Sequence[Job], device: torch.device, deadline: float = math.inf) -> Results:
    """Yield the trials that end before `deadline`, on the monotonic clock."""

    def stop_at_deadline() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    bench = Bench(device)
    try:
        for job in jobs:
            if time.monotonic() <= deadline:
                yield job, bench.run(job, stop_at_deadline)
    finally:
        del bench
        if jobs and device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()


def run_isolated(jobs: Sequence[Job], device: torch.device, deadline: float = math.inf) -> Results:
    """As `run_here`, but a kernel that crashes or hangs costs only a new child, and is not tried again."""
    pending = deque(jobs)
    while pending and time.monotonic() < deadline:
        with _Child(list(pending), device) as process:
            greeting = process.receive(deadline)
            if greeting != child.READY:
                break
            while pending:
                trial = process.await_trial(pending[0], deadline)
                if trial is None:
                    return
                job = pending.popleft()
                yield job, trial
                if trial.verdict in ("crashed", "hung"):
                    yield from ((other, trial) for other in pending if other.candidate == job.candidate)
                    pending = deque(other for other in pending if other.candidate != job.candidate)
                    break
    # A GPU in exclusive mode gives a child no context. That is no kernel's fault.
    yield from run_here(list(pending), device, deadline)


class _Child:
    """Started with `subprocess`, since vLLM's workers are daemons, which `multiprocessing` gives no children."""

    _ENDED = "ended"

    def __init__(self, jobs: list[Job], device: torch.device) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._output: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 - closed on exit
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", child.__file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        with contextlib.suppress(OSError):
            self._connection.send(sys.path)
            self._connection.send((device, torch.get_num_threads(), jobs))

    def __enter__(self) -> "_Child":
        return self

    def __exit__(self, *_: object) -> None:
        # The whole group, since a compiler that the child started may still be running.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        self._output.close()

    def receive(self, deadline: float) -> Any:
        """Return the next message, or None at the deadline."""
        try:
            timeout = None if deadline == math.inf else max(0.0, deadline - time.monotonic())
            return self._connection.recv() if self._connection.poll(timeout) else None
        except (EOFError, OSError):
            return self._ENDED

    def await_trial(self, job: Job, deadline: float) -> Trial | None:
        while time.monotonic() < deadline:
            # vLLM's kernels can spend minutes in nvcc, so only the deadline stops them.
            patience = deadline if job.candidate.is_stock else min(deadline, time.monotonic() + HANG_SECONDS)
            message = self.receive(patience)
            if isinstance(message, Trial):
                return message
            if message == self._ENDED:
                return self._cause_of_death()
            if message is None and patience < deadline:
                return Trial("hung", f"it gave no answer for {HANG_SECONDS:g} s")
        return None

    def _cause_of_death(self) -> Trial:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode or 0
        if code < 0:
            return Trial("crashed", f"its process got {signal.Signals(-code).name}")
        self._output.seek(0)
        errors = [line for line in self._output.read().decode(errors="replace").splitlines() if "rror" in line]
        return Trial("crashed", errors[-1].strip()[:300] if errors else f"its process exited with {code}")
