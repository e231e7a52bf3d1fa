"""Run a command once, and keep what it cost."""

import contextlib
import fcntl
import json
import os
import resource
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from vllm_mixedq.utils.output import atomic_write

_POLL_SECONDS = 0.25


def read_record(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def write_record(path: Path, record: Any) -> None:
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(record))


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Hold a lock until the block ends, and yield whether it was had. It dies with its process."""
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_held = True
        except BlockingIOError:
            is_held = False
        yield is_held


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@dataclass(frozen=True)
class Step:
    """A command that writes `output`. Its record and its log lie beside that."""

    output: Path
    command: list[str]
    folder: Path
    """Where it runs, and imports from."""
    environment: dict[str, str] = field(default_factory=dict)
    cache: Path | None = None
    """The cache of scores and generated text that it shares with other steps."""
    resumes: bool = False

    def beside(self, suffix: str) -> Path:
        return self.output.with_name(self.output.name + suffix)

    def record(self) -> dict[str, Any]:
        return read_record(self.beside(".step.json"))

    def seconds_alone(self) -> int | None:
        """Return its CPU seconds, plus those that earlier runs of the same command spent on filling its cache.

        That is at least what it would take alone. An adopted output has no time.
        """
        if not (own := self.record()):
            return None
        earlier = [
            record
            for path in self.output.parent.glob("*.step.json")
            if path.name.endswith(".yaml.step.json") == (self.output.suffix == ".yaml")
            and (record := read_record(path))["cache"] == own["cache"]
            and record["ended"] < own["ended"]
        ]
        return round(own["cpu_seconds"] + sum(record["cache_seconds"] for record in earlier))

    def finish(self) -> None:
        """Run the command unless it has finished. An output that was made by other means is adopted, untimed."""
        with locked(self.beside(".lock")):
            record = self.record()
            if not (self.output.exists() and (not record or record["is_finished"])):
                self._run(record if self.resumes and not self.output.exists() else {})

    def _run(self, stopped: dict[str, Any]) -> None:
        print(f"Making {self.output.name}", file=sys.stderr)
        earlier, start = stopped.get("cpu_seconds", 0.0), _children_seconds()
        record = {
            "is_finished": False,
            "cache": self.cache and self.cache.name,
            "cpu_seconds": earlier,
            "cache_seconds": stopped.get("cache_seconds", 0.0),
        }
        environment = os.environ | {"PYTHONPATH": str(self.folder)} | self.environment
        if self.cache is not None:
            environment["VLLM_CACHE_ROOT"] = str(self.cache)
        cached = self._cached_files()
        self.beside(".log").write_text(shlex.join(self.command) + "\n")
        with (
            self.beside(".log").open("a") as log,
            psutil.Popen(self.command, cwd=self.folder, env=environment, stdout=log, stderr=subprocess.STDOUT) as child,
        ):
            while True:
                if has_ended := child.poll() is not None:
                    record["cpu_seconds"] = earlier + _children_seconds() - start
                else:
                    record["cpu_seconds"] = earlier + sum(child.cpu_times()[:4])
                # All that a command does until its last write to the cache is work that later ones are spared.
                if cached != (cached := self._cached_files()):
                    record["cache_seconds"] = record["cpu_seconds"]
                record |= {"is_finished": child.returncode == 0, "ended": time.time()}
                write_record(self.beside(".step.json"), record)
                if has_ended:
                    break
                time.sleep(_POLL_SECONDS)
        if child.returncode != 0:
            last_lines = "\n".join(self.beside(".log").read_text(errors="replace").splitlines()[-8:])
            raise SystemExit(f"{last_lines}\nThe command exited with {child.returncode}. See {self.beside('.log')}.")

    def _cached_files(self) -> set[tuple[Path, int]]:
        files = set()
        for kind in ("scores", "text") if self.cache else ():
            for path in self.cache.glob(f"mixedq/{kind}/**/*"):
                with contextlib.suppress(FileNotFoundError):
                    files.add((path, path.stat().st_mtime_ns))
        return files
