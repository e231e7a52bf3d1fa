"""What `--data` names. It needs no torch, since `plan` keys its saved scores on it."""

import hashlib
import os
from pathlib import Path

from vllm_mixedq.errors import printable
from vllm_mixedq.planner.data.texts import DataError
from vllm_mixedq.utils.formatting import cause_of

DataSource = str | os.PathLike[str]


def data_name(data: DataSource) -> str:
    """Return a short name for the data, with no folders in it."""
    return Path(data).name


def data_digest(data: DataSource) -> str:
    """Return a hash of the calibration file's bytes."""
    path = Path(data).expanduser()
    try:
        if not path.is_file():
            problem = "is not an ordinary file" if path.exists() else "does not exist"
            raise DataError(f"{printable(str(path))} {problem}. Give --data a text, JSON Lines or Parquet file.")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:24]
    except OSError as failure:
        raise DataError(f"cannot read {printable(str(path))}: {cause_of(failure)}. Check the path.") from None
