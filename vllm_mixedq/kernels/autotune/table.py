"""The timing table: trials cached on disk. Each is one file, written atomically, so processes need no locks."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import logging
import math
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import torch

from vllm_mixedq import __version__
from vllm_mixedq.kernels.autotune.candidates import Candidate
from vllm_mixedq.kernels.autotune.case import TuningCase
from vllm_mixedq.kernels.autotune.timing import Timing, method_for
from vllm_mixedq.kernels.autotune.toolchain import toolchain_versions
from vllm_mixedq.kernels.autotune.trial import Trial, Verdict
from vllm_mixedq.kernels.base import Config
from vllm_mixedq.utils.cache import cache_folder, json_digest, read_entry, write_entry
from vllm_mixedq.utils.formatting import cause_of

FORMAT_VERSION = 1

_LIBRARIES = (
    "torch",
    "triton",
    "vllm",
    "flashinfer-python",
    "flashinfer-cubin",
    "flashinfer-jit-cache",
    "humming-kernels",
)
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


@dataclass(frozen=True, kw_only=True)
class TableRow:
    """The last trial of one candidate on one case."""

    name: str
    kernel: str
    config: Config | None
    trial: Trial
    signature: dict[str, Any]
    attempts: int = 1
    """How many starts in a row have met a transient fault."""


def default_folder() -> Path:
    return cache_folder("timings")


def device_name(device: torch.device) -> str:
    """Return a description of the device that tells apart those with different timings."""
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


def package_digest(package: Path) -> str:
    """Return a hash of every source file and native library under a folder."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".so"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


@functools.cache
def library_versions() -> dict[str, str]:
    """Return the versions of all the code that a trial can run. A change in any starts a new table."""
    # The whole package is hashed, since a list of the folders that a trial imports would go stale.
    code = package_digest(Path(__file__).parents[2])
    versions = {"vllm_mixedq": __version__, "kernels": code, "cuda": str(torch.version.cuda)}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions


class TimingTable:
    """The trials for one device and one set of library versions."""

    def __init__(self, device: torch.device, folder: Path | None = None) -> None:
        versions = library_versions() | (toolchain_versions() if device.type == "cuda" else {})
        self._machine = {"device": device_name(device), "versions": versions, "method": method_for(device)}
        self.folder = (folder or default_folder()) / _digest(self._machine)
        self.can_write = True

    def rows(self, case: TuningCase) -> dict[str, TableRow]:
        """Return the case's rows by candidate name, leaving out any that is damaged or stale."""
        signature = self._signature(case)
        return {
            row.name: row
            for row in _read_rows(self.folder / _digest(signature), "*.json")
            if row.signature == signature
        }

    def add(self, case: TuningCase, candidate: Candidate, trial: Trial, attempts: int = 1) -> TableRow:
        """Save a trial and return its row. If the folder cannot be written, warn once."""
        signature = self._signature(case)
        record = {
            "version": FORMAT_VERSION,
            "signature": signature,
            "name": candidate.name,
            "kernel": candidate.kernel,
            "config": candidate.config,
            "verdict": trial.verdict,
            "attempts": attempts,
            "detail": trial.detail,
            "layout": trial.layout,
            "timings": {size: timing._asdict() for size, timing in trial.timings.items()},
        }
        if self.can_write:
            try:
                # The checksum is of the record as it will be read back, with strings for keys and lists for tuples.
                checksum = _digest(json.loads(json.dumps(record)))
                path = self.folder / _digest(signature) / f"{_digest(candidate.name)}.json"
                write_entry(path, record | {"checksum": checksum}, version=FORMAT_VERSION, indent=1)
            except OSError as failure:
                self.can_write = False
                _logger.warning(
                    "mixedq cannot save kernel timings in %s (%s), so each start will autotune again. "
                    "Point VLLM_CACHE_ROOT at a folder that can be written.",
                    self.folder,
                    cause_of(failure),
                )
        return TableRow(
            name=candidate.name,
            kernel=candidate.kernel,
            config=candidate.config,
            trial=trial,
            signature=signature,
            attempts=attempts,
        )

    def best_time(self, case: TuningCase, num_tokens: int) -> Measured | Estimate | None:
        """Return the fastest candidate's time, or else an estimate from the nearest shape with the same schemes."""

        def timed(rows: Iterator[TableRow]) -> list[TableRow]:
            return [row for row in rows if num_tokens in row.trial.timings]

        def taken(row: TableRow) -> float:
            return row.trial.timings[num_tokens].microseconds

        if exact := timed(iter(self.rows(case).values())):
            return Measured(min(map(taken, exact)))
        wanted = self._signature(case)
        same = ("device", "versions", "method", "weight", "input", "experts", "activation", "parts")
        rows = timed(
            row
            for row in _read_rows(self.folder, "*/*.json")
            if all(row.signature.get(k) == wanted.get(k) for k in same)
        )
        if not rows:
            return None

        def growth(row: TableRow) -> float:
            return math.prod(wanted["shape"]) / math.prod(row.signature["shape"])

        nearest = min(rows, key=lambda row: (abs(math.log(growth(row))), taken(row)))
        rows_cols = "x".join(map(str, nearest.signature["shape"]))
        return Estimate(taken(nearest) * growth(nearest), f"{rows_cols} in {nearest.signature['dtype']}")

    def _signature(self, case: TuningCase) -> dict[str, Any]:
        return self._machine | case.signature()


def _digest(value: Any) -> str:
    return json_digest(value, length=20)


def _read_rows(folder: Path, pattern: str) -> Iterator[TableRow]:
    paths: list[Path] = []
    with contextlib.suppress(OSError):
        paths = sorted(folder.glob(pattern))
    for path in paths:
        record = read_entry(path, version=FORMAT_VERSION, max_bytes=_MAX_ROW_BYTES)
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            if record and record.pop("checksum") == _digest(record) and record["verdict"] in get_args(Verdict):
                timings = {int(size): Timing(**timing) for size, timing in record["timings"].items()}
                yield TableRow(
                    name=record["name"],
                    kernel=record["kernel"],
                    config=None if record["config"] is None else tuple(record["config"]),
                    trial=Trial(record["verdict"], detail=record["detail"], layout=record["layout"], timings=timings),
                    signature=record["signature"],
                    attempts=record.get("attempts", 1),
                )
