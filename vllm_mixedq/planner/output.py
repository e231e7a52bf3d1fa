"""Write a file whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from vllm_mixedq.errors import MixedqError, printable


def require_writable(path: Path, force: bool) -> None:
    """Call this before the work, so that none is lost."""
    name = printable(str(path))
    if os.path.isdir(path):
        raise MixedqError(f"{name} is a folder. Give the path of a file.")
    if os.path.lexists(path) and not force:
        raise MixedqError(f"{name} exists. Give another path, or --force to replace it.")
    if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise MixedqError(f"cannot write {name}: its folder does not exist, or is read-only. Give another path.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which takes the place of `path` once that is done."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise MixedqError(f"{printable(str(path))} is not an ordinary file. Give another path.")
    # A link stays, and what it points to is replaced.
    real = Path(os.path.realpath(path))
    partial = real.with_name(f".{real.name[:100]}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(real)
    except OSError as failure:
        raise MixedqError(
            f"cannot write {printable(str(path))}: {failure.strerror}. Free some space, or give another path."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
