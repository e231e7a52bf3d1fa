"""The estimate that `plan` and `quantize` announce, and that `--dry-run` stops at."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from vllm_mixedq.utils.formatting import format_bytes


@dataclass(frozen=True, kw_only=True)
class RunEstimate:
    """The time and memory that a run is expected to take. None of it is a measurement of the run."""

    seconds: float
    """On a machine that does nothing else, from the moment of the estimate."""
    host_bytes: int
    """The process's peak resident memory, with what it has imported."""
    device_bytes: int | None
    """The peak on the fullest GPU, or None if the run uses no GPU."""
    memory_mode: str | None
    """The `--memory` mode that scoring takes. Other runs hold one layer at a time, and have none."""
    fits: bool
    notes: tuple[str, ...] = ()
    """How the model writes its own text, and what does not fit."""

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"notes": list(self.notes)}

    def with_optional(self, later: "RunEstimate", name: str) -> "RunEstimate":
        """Return the estimate with a later step, which is left out if it does not fit."""
        if not later.fits:
            return self
        return dataclasses.replace(
            self,
            seconds=self.seconds + later.seconds,
            host_bytes=max(self.host_bytes, later.host_bytes),
            device_bytes=None if later.device_bytes is None else max(self.device_bytes or 0, later.device_bytes),
            notes=(*self.notes, f"about {format_duration(later.seconds)} of it is {name}"),
        )

    def lines(self) -> list[str]:
        """Return the estimate as lines to print."""
        memory = f"{gib(self.host_bytes)} of memory"
        if self.device_bytes is not None:
            memory = f"{gib(self.device_bytes)} on a GPU and {gib(self.host_bytes)} on the host"
        mode = f", with --memory {self.memory_mode}" if self.memory_mode else ""
        return [f"estimate: about {format_duration(self.seconds)}, and at its peak {memory}{mode}", *self.notes]


def gib(size: float) -> str:
    return format_bytes(size, 2, unit="GiB")


def format_duration(seconds: float) -> str:
    """Return a duration to two digits, such as "45 minutes"."""
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    name, size = next(((name, size) for name, size in units if seconds >= 2 * size), ("seconds", 1))
    count = float(f"{seconds / size:.2g}")
    return f"{count:,g} {name}" if seconds >= 1.5 else "a second"
