"""Run trials in this process, or in a child that can be ended.

Timed trials stop at a deadline. Checks do not, since no kernel is served without one. A job is drawn only once the
result of the last has been taken, so the jobs can depend on the results.
"""

import contextlib
import gc
import itertools
import logging
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from typing import IO, Any

import torch

from vllm_mixedq.errors import printable
from vllm_mixedq.kernels.autotune import worker
from vllm_mixedq.kernels.autotune.candidates import Candidate
from vllm_mixedq.kernels.autotune.trial import OUT_OF_TIME, Bench, Trial, TrialJob

HANG_SECONDS = 60.0
"""How long one of our kernels may take to compile and run one batch size."""

_CHILD_START_SECONDS = 180.0
_logger = logging.getLogger("vllm.mixedq")

Results = Iterator[tuple[TrialJob, Trial]]


def run_here(jobs: Iterable[TrialJob], device: torch.device, deadline: float = math.inf) -> Results:
    """Yield each job with its trial, skipping those that need isolation. `deadline` is on the monotonic clock."""

    def stop_at_deadline() -> None:
        if job.is_timed and time.monotonic() > deadline:
            raise TimeoutError

    bench = None
    try:
        for job in jobs:
            if job.needs_isolation:
                continue
            if job.is_timed and time.monotonic() > deadline:
                yield job, OUT_OF_TIME
                continue
            bench = bench or Bench(device)
            yield job, bench.run(job, stop_at_deadline)
    finally:
        if bench and device.type == "cuda":
            del bench
            gc.collect()
            torch.cuda.empty_cache()


def run_isolated(jobs: Iterable[TrialJob], device: torch.device, deadline: float = math.inf) -> Results:
    """Yield each job with its trial, run in a child process.

    A kernel that crashes or hangs costs only a new child, and its other jobs fail without being run.
    """
    jobs, process = iter(jobs), None
    fatal: dict[Candidate, Trial] = {}
    try:
        for job in jobs:
            job_deadline = deadline if job.is_timed else math.inf
            if job.candidate in fatal or time.monotonic() > job_deadline:
                yield job, fatal.get(job.candidate, OUT_OF_TIME)
                continue
            process = process or _Child(device)
            try:
                trial = process.run(job, job_deadline)
            except _NotStartedError as failure:
                _logger.warning(
                    "mixedq tries its kernels in this process, where a fault in one would end it, because a child "
                    "process could not start: %s. A GPU in exclusive mode is the usual cause.",
                    printable(str(failure)),
                )
                process.end()
                process = None
                yield from run_here(itertools.chain([job], jobs), device, deadline)
                return
            if trial.verdict in ("crashed", "hung"):
                fatal[job.candidate] = trial
            if trial.verdict in ("crashed", "hung", "deferred"):
                process.end()
                process = None
            yield job, trial
    finally:
        if process:
            process.end()


class _NotStartedError(Exception):
    """The child never got as far as a trial, which is no kernel's fault."""


class _Child:
    """The process that runs trials.

    It uses `subprocess`, since vLLM's workers are daemons, which `multiprocessing` allows no children.
    """

    _ENDED = "ended"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process: Any = None
        self._resources = contextlib.ExitStack()

    def run(self, job: TrialJob, deadline: float) -> Trial:
        if self._process is None and not self._start(deadline):
            return OUT_OF_TIME
        self._send(job)
        while time.monotonic() < deadline:
            # vLLM's kernels can spend minutes in nvcc, so only the deadline stops them.
            wait_until = deadline if job.candidate.is_stock else min(deadline, time.monotonic() + HANG_SECONDS)
            message = self._receive(wait_until)
            if isinstance(message, Trial):
                return message
            if message == self._ENDED:
                return Trial("crashed", self._exit_reason())
            if message is None and wait_until < deadline:
                return Trial("hung", f"it gave no answer for {HANG_SECONDS:g} s")
        return OUT_OF_TIME

    def end(self) -> None:
        if self._process is not None:
            # The whole group, since a compiler that the child started may still be running.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._resources.close()

    def _start(self, deadline: float) -> bool:
        """Start the process, and return False if the deadline came before it was ready."""
        try:
            self._connection, theirs = map(self._resources.enter_context, multiprocessing.Pipe())
            self._output: IO[bytes] = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-P", worker.__file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as failure:
            raise _NotStartedError(failure) from None
        theirs.close()
        self._send(sys.path)
        self._send((self._device, torch.get_num_threads()))
        wait_until = min(deadline, time.monotonic() + _CHILD_START_SECONDS)
        greeting = self._receive(wait_until)
        if greeting == self._ENDED:
            raise _NotStartedError(self._exit_reason())
        if greeting is None and wait_until < deadline:
            raise _NotStartedError(f"it gave no answer for {_CHILD_START_SECONDS:g} s")
        return greeting == worker.READY

    def _send(self, message: object) -> None:
        # If the child has ended, the next read says so.
        with contextlib.suppress(OSError):
            self._connection.send(message)

    def _receive(self, deadline: float) -> Any:
        """Return the next message, or None at the deadline."""
        try:
            timeout = None if deadline == math.inf else max(0.0, deadline - time.monotonic())
            return self._connection.recv() if self._connection.poll(timeout) else None
        except (EOFError, OSError):
            return self._ENDED

    def _exit_reason(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode or 0
        if code < 0:
            return f"its process got {signal.Signals(-code).name}"
        self._output.seek(0)
        errors = [line for line in self._output.read().decode(errors="replace").splitlines() if "rror" in line]
        return errors[-1].strip()[:300] if errors else f"its process exited with {code}"
