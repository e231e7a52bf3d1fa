"""The cache on disk: its root, and versioned JSON entries that processes share without locks."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_mixedq.utils.output import atomic_write


def cache_folder(name: str) -> Path:
    """Return the folder of one of our caches. It is under vLLM's root, so that one mounted volume keeps both."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("VLLM_CACHE_ROOT") or f"{user_cache}/vllm").expanduser() / "mixedq" / name


def json_digest(value: Any, length: int = 24) -> str:
    """Return the first `length` hex digits of the SHA-256 of `value` as JSON. Stored keys depend on this."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def read_entry(path: Path, *, version: int, max_bytes: int | None = None) -> dict[str, Any] | None:
    """Return an entry's fields, "version" included, or None if it is absent, damaged or of another version."""
    with contextlib.suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
        entry = json.loads(file.read(max_bytes))
        if isinstance(entry, dict) and entry.get("version") == version:
            return entry
    return None


def write_entry(path: Path, fields: Mapping[str, Any], *, version: int, indent: int | None = None) -> None:
    """Write an entry atomically, creating its folder. The caller words the warning if this raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as partial:
        partial.write_text(json.dumps({"version": version, **fields}, indent=indent), "utf-8")
