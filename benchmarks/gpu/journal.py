"""The report's results, as JSON Lines. Each is appended as it comes, so a fault or a kill loses only its own."""

import json
import os
from pathlib import Path
from typing import Any

PASSED, LEFT_OUT, UNTRIED = "passed", "left out", "untried"
WRONG, RAISED, CRASHED, HUNG = "wrong", "raised", "crashed", "hung"
FAULTS = (WRONG, RAISED, CRASHED, HUNG)

Record = dict[str, Any]
"""It has at least a `stage`, a `name` and a `status`."""


class LeftOut(Exception):
    """A task cannot run on this machine. Its text is the reason."""


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, record: Record) -> None:
        """Write one line in one call, so that several processes can append at once."""
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(record).encode() + b"\n")
            os.fsync(file.fileno())

    def drop_torn_line(self) -> None:
        """Remove a last line that a kill cut short, which the next record would otherwise join."""
        if self.path.exists():
            os.truncate(self.path, self.path.read_bytes().rfind(b"\n") + 1)

    def records(self) -> dict[tuple[str, str], Record]:
        """Return the newest record of each stage and name."""
        lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
        return {(record["stage"], record["name"]): record for record in map(json.loads, lines)}


def is_our_failure(record: Record) -> bool:
    """A baseline that fails is only left out: the fault may be in how it is called."""
    return record["status"] in FAULTS and not record.get("is_baseline")
