"""Trials on disk. Each is a file of its own, written whole, so processes share the table without locks."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import logging
import math
import os
import platform
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import torch

from vllm_mixedq import __version__
from vllm_mixedq.kernels.base import Config
from vllm_mixedq.kernels.race.candidates import Candidate
from vllm_mixedq.kernels.race.case import Problem
from vllm_mixedq.kernels.race.timing import Timing, method_for
from vllm_mixedq.kernels.race.trial import Trial, Verdict

FORMAT_VERSION = 1

_LIBRARIES = ("torch", "triton", "vllm", "flashinfer-python", "humming-kernels")
_CODE_THAT_A_TRIAL_RUNS = ("kernels", "numerics", "engine/stock")
_MAX_ROW_BYTES = 1 << 16
_logger = logging.getLogger("vllm.mixedq")


@dataclass(frozen=True)
class Measured:
    """A time from a row whose whole signature matches. It is never rescaled."""

    microseconds: float

    def __str__(self) -> str:
        return f"{self.microseconds:.1f} us"


@dataclass(frozen=True)
class Estimate:
    """A time scaled from another shape's or dtype's. It has no `microseconds`, so it cannot pass for one."""

    roughly: float
    basis: str

    def __str__(self) -> str:
        return f"about {self.roughly:.0f} us (estimate from {self.basis})"


@dataclass(frozen=True)
class Row:
    name: str
    kernel: str
    config: Config | None
    trial: Trial
    signature: dict[str, Any]


def default_folder() -> Path:
    """Beside vLLM's compile cache, so that one mounted volume keeps both."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("VLLM_CACHE_ROOT") or f"{cache}/vllm").expanduser() / "mixedq" / "timings"


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name}, SM{card.major}{card.minor}, {card.multi_processor_count} multiprocessors"
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}
        if "model name" in fields:
            model = f"family {fields.get('cpu family')} model {fields.get('model')}"
            return f"{fields['model name']}, {model}, {torch.get_num_threads()} threads"
    return f"{platform.machine()}, {torch.get_num_threads()} threads"


@functools.cache
def library_versions() -> dict[str, str]:
    digest = hashlib.sha256()
    for folder in _CODE_THAT_A_TRIAL_RUNS:
        for path in sorted((Path(__file__).parents[2] / folder).rglob("*")):
            if path.suffix in (".py", ".so"):
                digest.update(path.read_bytes())
    versions = {"vllm_mixedq": __version__, "kernels": digest.hexdigest()[:12], "cuda": str(torch.version.cuda)}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions


class TimingTable:
    def __init__(self, device: torch.device, folder: Path | None = None) -> None:
        self._machine = {"device": device_name(device), "versions": library_versions(), "method": method_for(device)}
        self.folder = (folder or default_folder()) / _digest(self._machine)
        self.can_write = True

    def rows(self, case: Problem) -> dict[str, Row]:
        """Return the case's rows by candidate name. One that is damaged or stale is as good as absent."""
        signature = self._signature(case)
        return {
            row.name: row
            for row in _read_rows(self.folder / _digest(signature), "*.json")
            if row.signature == signature
        }

    def add(self, case: Problem, candidate: Candidate, trial: Trial) -> Row:
        signature = self._signature(case)
        record = {
            "version": FORMAT_VERSION,
            "signature": signature,
            "name": candidate.name,
            "kernel": candidate.kernel,
            "config": candidate.config,
            "verdict": trial.verdict,
            "detail": trial.detail,
            "layout": trial.layout,
            "timings": {size: timing._asdict() for size, timing in trial.timings.items()},
        }
        if self.can_write and trial.verdict != "untried":
            try:
                text = json.dumps(record | {"checksum": _digest(json.loads(json.dumps(record)))}, indent=1)
                _write_atomically(self.folder / _digest(signature) / f"{_digest(candidate.name)}.json", text)
            except OSError as failure:
                self.can_write = False
                _logger.warning(
                    "mixedq cannot save kernel timings in %s (%s), so each start will race again. "
                    "Point VLLM_CACHE_ROOT at a folder that can be written.",
                    self.folder,
                    failure.strerror,
                )
        return Row(candidate.name, candidate.kernel, candidate.config, trial, signature)

    def best_time(self, case: Problem, num_tokens: int) -> Measured | Estimate | None:
        """Return the fastest candidate's time, or else an estimate from the nearest shape with the same schemes."""

        def timed(rows: Iterator[Row]) -> list[Row]:
            return [row for row in rows if num_tokens in row.trial.timings]

        def taken(row: Row) -> float:
            return row.trial.timings[num_tokens].microseconds

        if exact := timed(iter(self.rows(case).values())):
            return Measured(min(map(taken, exact)))
        wanted = self._signature(case)
        same = ("device", "versions", "method", "weight", "input", "experts", "activation")
        rows = timed(
            row
            for row in _read_rows(self.folder, "*/*.json")
            if all(row.signature.get(k) == wanted.get(k) for k in same)
        )
        if not rows:
            return None

        def growth(row: Row) -> float:
            return math.prod(wanted["shape"]) / math.prod(row.signature["shape"])

        nearest = min(rows, key=lambda row: (abs(math.log(growth(row))), taken(row)))
        rows_cols = "x".join(map(str, nearest.signature["shape"]))
        return Estimate(taken(nearest) * growth(nearest), f"{rows_cols} in {nearest.signature['dtype']}")

    def _signature(self, case: Problem) -> dict[str, Any]:
        return self._machine | case.signature()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def _read_rows(folder: Path, pattern: str) -> Iterator[Row]:
    paths: list[Path] = []
    with contextlib.suppress(OSError):
        paths = sorted(folder.glob(pattern))
    for path in paths:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            with path.open("rb") as file:
                record = json.loads(file.read(_MAX_ROW_BYTES))
            is_whole = record.pop("checksum") == _digest(record)
            if is_whole and record["version"] == FORMAT_VERSION and record["verdict"] in get_args(Verdict):
                timings = {int(size): Timing(**timing) for size, timing in record["timings"].items()}
                trial = Trial(record["verdict"], record["detail"], record["layout"], timings)
                config = None if record["config"] is None else tuple(record["config"])
                yield Row(record["name"], record["kernel"], config, trial, record["signature"])


def _write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(suffix=".partial", dir=path.parent)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        os.chmod(partial, 0o644)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
