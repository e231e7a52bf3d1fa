"""The SHA-256 of whole files. A large file is read once, and its hash is remembered until the file changes.

The hub names its blobs by the same hash, so a cached model is not read at all, and a copy of it has the same hashes.
"""

import hashlib
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from vllm_mixedq.errors import CheckpointError, printable
from vllm_mixedq.utils.cache import cache_folder, json_digest, read_entry, write_entry
from vllm_mixedq.utils.formatting import cause_of
from vllm_mixedq.utils.progress import progress_bar

MIN_REMEMBERED_BYTES = 16 << 20
SETTLED_NS = 2 * 10**9
"""Some file systems keep times to 2 seconds, so a file that is younger could change again and keep its times."""

_VERSION = 1
_CHUNK_BYTES = 1 << 20
_MAX_THREADS = 16
_SHA256 = re.compile("[0-9a-f]{64}")
_logger = logging.getLogger("vllm.mixedq")


class FileIdentity(NamedTuple):
    """What any write to a file changes. `ctime_ns` is there since a tool can put `mtime_ns` back."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @staticmethod
    def of(path: Path) -> "FileIdentity":
        status = path.stat()
        return FileIdentity(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def file_hashes(paths: Iterable[Path]) -> dict[Path, str]:
    """Return each file's SHA-256. Those that are not known are read in parallel, under a progress bar."""
    try:
        known = {path: _blob_name(path) or _remembered(path) for path in paths}
        unread = [path for path, digest in known.items() if digest is None]
        return {path: digest for path, digest in known.items() if digest} | _read_all(unread)
    except OSError as failure:
        name = printable(str(failure.filename or "one of the model's files"))
        raise CheckpointError(f"cannot read {name}: {cause_of(failure)}. Download or copy the file again.") from None


def are_known(paths: Iterable[Path]) -> bool:
    """Return whether `file_hashes` would read no large file."""
    large = (path for path in paths if path.stat().st_size >= MIN_REMEMBERED_BYTES)
    return all(_blob_name(path) or _remembered(path) for path in large)


def is_unedited_blob(path: Path) -> bool:
    """Return whether `path` is a link of the hub's cache, and its file was not written after the link was made."""
    is_blob = path.is_symlink() and path.readlink().parent.name == "blobs"
    return is_blob and path.stat().st_mtime_ns <= path.lstat().st_mtime_ns


def _blob_name(path: Path) -> str | None:
    # Small files are named by Git's hash, which is shorter.
    return path.readlink().name if is_unedited_blob(path) and _SHA256.fullmatch(path.readlink().name) else None


def _entry_path(path: Path) -> Path:
    return cache_folder("hashes") / f"{json_digest(os.path.realpath(path))}.json"


def _remembered(path: Path) -> str | None:
    entry = read_entry(_entry_path(path), version=_VERSION) or {}
    digest = str(entry.get("sha256"))
    return digest if entry.get("identity") == list(FileIdentity.of(path)) and _SHA256.fullmatch(digest) else None


def _read_all(paths: list[Path]) -> dict[Path, str]:
    total, lock, is_over = sum(path.stat().st_size for path in paths), threading.Lock(), threading.Event()
    unsaved: list[OSError] = []

    def advance() -> None:
        if is_over.is_set():  # Ctrl-C must not wait for a whole shard
            raise InterruptedError
        with lock:
            progress.update()

    def read(path: Path) -> str:
        started, identity = time.time_ns(), FileIdentity.of(path)
        digest = _sha256(path, advance)
        if FileIdentity.of(path) != identity:
            raise CheckpointError(f"{printable(str(path))} is being written. Wait until that is done, and run again.")
        if identity.size >= MIN_REMEMBERED_BYTES and started - identity.ctime_ns >= SETTLED_NS:
            try:
                write_entry(_entry_path(path), {"identity": identity, "sha256": digest}, version=_VERSION)
            except OSError as failure:
                unsaved.append(failure)
        return digest

    with (
        progress_bar("Hashing the model, once", unit="MiB", total=total // _CHUNK_BYTES, delay=2) as progress,
        ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool,
    ):
        try:
            digests = dict(zip(paths, pool.map(read, paths), strict=True))
        finally:
            is_over.set()
    if unsaved:
        _logger.warning(
            "The model's hashes could not be cached in %s (%s), so its files will be read again. "
            "Point VLLM_CACHE_ROOT at a folder that can be written.",
            printable(str(cache_folder("hashes"))),
            cause_of(unsaved[0]),
        )
    return digests


def _sha256(path: Path, after_each_chunk: Callable[[], None]) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
            if len(chunk) == _CHUNK_BYTES:
                after_each_chunk()
    return digest.hexdigest()
