"""Atomic writes: a file is written whole or not at all."""

import contextlib
import errno
import itertools
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from vllm_mixedq.errors import MixedqError, printable
from vllm_mixedq.utils.formatting import cause_of


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block ends well. Failures raise OSError."""
    # A link stays, and what it points to is replaced.
    real = Path(os.path.realpath(path))
    # Not the process id, which is the same in containers that share a volume.
    partial = real.with_name(f".{real.name[:48]}.{uuid.uuid4().hex[:12]}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(real)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """`atomic_write` for a path that the user named: a failure is a MixedqError that gives the fix."""
    name = printable(str(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise MixedqError(f"{name} is not an ordinary file. Give another path.")
    try:
        with atomic_write(path) as partial:
            yield partial
    except OSError as failure:
        raise write_failure(path, failure) from None


def write_failure(path: Path, failure: Exception) -> MixedqError:
    """Return the error for a failed write to a path that the user named."""
    # safetensors' errors have no number.
    may_be_full = getattr(failure, "errno", None) in (errno.ENOSPC, errno.EDQUOT, None)
    fix = "Free some space, or give another path" if may_be_full else "Give another path"
    return MixedqError(f"cannot write {printable(str(path))}: {cause_of(failure)}. {fix}.")


def unused_name(path: Path) -> Path:
    """Return a free name to keep a file under, numbered as `cp --backup=numbered` does."""
    candidates = (path.with_name(f"{path.name}.~{number}~") for number in itertools.count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def require_writable(path: Path, force: bool) -> None:
    """Raise if `path` cannot be written. Call it before the work, so that none is lost."""
    name = printable(str(path))
    if os.path.isdir(path):
        raise MixedqError(f"{name} is a folder. Give the path of a file.")
    if os.path.lexists(path) and not force:
        raise MixedqError(f"{name} exists. Give another path, or --force to replace it.")
    if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise MixedqError(f"cannot write {name}: its folder does not exist, or is read-only. Give another path.")
