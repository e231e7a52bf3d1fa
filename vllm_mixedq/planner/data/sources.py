"""What `--data` names. It needs no torch, since `plan` keys its saved scores on it."""

import contextlib
import functools
import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import NamedTuple

from vllm_mixedq.errors import MixedqError, did_you_mean, printable, quoted
from vllm_mixedq.utils.formatting import cause_of

DataSource = str | os.PathLike[str]

MAX_DATA_BYTES = 256 << 20
"""Of larger data, this much is read, counted after decompression."""
HUB_PREFIX = "hf://datasets/"
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".zip")

_DATA_SUFFIXES = (".txt", ".text", ".raw", ".md", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow")
_SHARD_SUFFIXES = (*_DATA_SUFFIXES, ".feather", *COMPRESSED_SUFFIXES)
_SIDE_FILE = re.compile(r"(readme|licen[cs]e|notice)(\.\w+)?|(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow")
_TRAINING_SPLIT = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_OTHER_SPLIT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^:]+))?((?::[^:]+){0,2})", re.ASCII)
_HUB_TIMEOUT_SECONDS = 20
_MIN_SHARDS = 16


class DataError(MixedqError):
    """The text for calibration or evaluation cannot be used."""


@dataclass(frozen=True)
class CalibrationData:
    """`--data` with its `--blend`. It is a `DataSource` too."""

    source: DataSource
    blend: float | None
    """The share of the samples that are the model's own text, or None if the user has not chosen one."""

    def __fspath__(self) -> str:
        return os.fspath(self.source)

    def __str__(self) -> str:
        return str(self.source)

    def num_own(self, num_samples: int) -> int:
        """Return how many samples are the model's own. A side with any share gets one, if there are two."""
        share = self.blend or 0
        count = round(share * num_samples)
        return min(max(count, 1), num_samples - 1) if 0 < share < 1 else count


def calibration_data(data: DataSource | None, blend: float | None) -> CalibrationData | None:
    """Check `--blend`, and join it to `--data`."""
    if blend is None:
        return None if data is None else CalibrationData(data, None)
    if isinstance(blend, bool) or not isinstance(blend, int | float) or not 0 <= blend <= 1:
        raise DataError(f"--blend is {quoted(blend)}. Give the share of the model's own text, from 0 to 1.")
    if data is None:
        raise DataError("--blend mixes the model's own text with --data. Give --data, or leave out --blend.")
    return CalibrationData(data, float(blend))


class HubData(NamedTuple):
    """A data set on the hub, written `owner/name[@revision][:config][:split]`."""

    repository: str
    revision: str | None
    selectors: tuple[str, ...]
    """The config and the split, or either one, or neither."""


class LocalData(NamedTuple):
    """The files that a folder or a pattern names, in the order in which they are read."""

    root: Path
    files: list[Path]
    left_out: list[PurePath]


def locate(data: DataSource) -> Path | LocalData | HubData:
    """Return the one file, the set of files or the hub data set that `data` names. The hub is not asked."""
    if isinstance(data, CalibrationData):
        return locate(data.source)
    text = os.fspath(data)
    path = Path(os.path.expanduser(text))
    if not text.strip() or "\0" in text:
        raise DataError(f"--data is {quoted(text)}. Give a file, a folder, or a hub data set as owner/name.")
    with reading(text):
        if path.is_dir():
            return _folder(path)
        if path.exists():
            return path
        matches = glob.glob(str(path), recursive=True) if re.search(r"[*?[]", text) else []
        if files := sorted(Path(match) for match in matches if os.path.isfile(match)):
            return LocalData(Path(os.path.commonpath([file.parent for file in files])), files, [])
        if isinstance(data, str) and (hub := _hub_data(data)):
            return hub
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
    if "://" in text:
        raise DataError(f"{quoted(text)} is a URL. Download the file, or give a hub data set as owner/name.")
    hint = did_you_mean(path.name, map(printable, siblings))
    if not hint and "/" not in text and not path.suffix:
        hint = " A hub data set's id has its owner too: owner/name."
    raise DataError(f"{printable(str(path))} does not exist. Check the path.{hint}")


def data_name(data: DataSource) -> str:
    """Return a short name for the data: a hub data set's id, or a local name with no folders in it."""
    if isinstance(data, CalibrationData):
        return data_name(data.source) + (f" and the model's own text (--blend {data.blend:g})" if data.blend else "")
    if isinstance(data, str) and _hub_data(data):
        return data.removeprefix(HUB_PREFIX)
    return os.path.basename(os.path.abspath(os.path.expanduser(data)))


def data_digest(data: DataSource) -> str:
    """Return a hash of all that the samples depend on: a file's bytes, a folder's files or a hub data set's commit."""
    if isinstance(data, CalibrationData) and data.blend:
        return _hash_of((data_digest(data.source), data.blend))
    source = locate(data)
    if isinstance(source, HubData):
        return _hash_of((source.repository, hub_commit(source), source.selectors))
    with reading(os.fspath(data)):
        if isinstance(source, LocalData):
            return _hash_of(list(_identities(source)))
        if not source.is_file():
            raise DataError(f"{printable(str(source))} is not an ordinary file. Save it as one, and give that.")
        return _file_hash(source)


@functools.cache  # so that the digest and the samples are of one commit
def hub_commit(source: HubData) -> str:
    """Return the commit that the data set's revision stands for."""
    if source.revision and re.fullmatch(r"[0-9a-f]{40}", source.revision):
        return source.revision
    from huggingface_hub import dataset_info

    try:
        return str(dataset_info(source.repository, revision=source.revision, timeout=_HUB_TIMEOUT_SECONDS).sha)
    except Exception as failure:  # the HTTP library's own errors come through, and it differs by release
        raise DataError(
            f"there is no file or folder {quoted(source.repository)}. Check the path. If it is a hub data set, that "
            f"could not be opened ({cause_of(failure)}); a gated one needs `hf auth login`."
        ) from None


def shards_among(names: Sequence[PurePath]) -> list[PurePath]:
    """Return the data files among a folder's or an archive's. Beside a training split, other splits are left out."""
    shards = [name for name in sorted(names) if name.suffix.lower() in _SHARD_SUFFIXES and not is_side_file(name)]
    if any(_TRAINING_SPLIT.search(str(name).lower()) for name in shards):
        return [n for n in shards if _TRAINING_SPLIT.search(str(n).lower()) or not _OTHER_SPLIT.search(str(n).lower())]
    return shards


def is_side_file(name: PurePath) -> bool:
    """Return whether a file is hidden, or describes the data beside it."""
    is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in name.parts)
    return is_hidden or _SIDE_FILE.fullmatch(name.name.lower()) is not None


def shares_of(sizes: Sequence[int], limit: int) -> dict[int, int]:
    """Return the bytes to read of each file, by its position. Of too much data, the files are evenly spaced."""
    chosen = range(0, len(sizes), max(1, min(sum(sizes) // limit, len(sizes) // _MIN_SHARDS)))
    total = sum(sizes[position] for position in chosen)
    return {position: max(1, limit * sizes[position] // max(1, total)) for position in chosen}


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `Dataset.save_to_disk` wrote the folder."""
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn the system's errors into ours."""
    try:
        yield
    except OSError as failure:
        where = printable(str(failure.filename or name))
        raise DataError(f"cannot read {where}: {cause_of(failure)}. Check the path.") from None


def _hub_data(text: str) -> HubData | None:
    """Return the hub data set that `text` names, unless it is more likely a path."""
    match = _HUB_ID.fullmatch(text.removeprefix(HUB_PREFIX))
    if match is None:
        return None
    is_path = os.path.exists(match[1].partition("/")[0]) or match[1].lower().endswith(_SHARD_SUFFIXES)
    if is_path and not text.startswith(HUB_PREFIX):
        return None
    return HubData(match[1], match[2], tuple(match[3].split(":")[1:]))


def _folder(root: Path) -> LocalData:
    names = [name for name in _walk(root) if not is_side_file(name)]
    chosen: list[PurePath] | None = None
    if (root / "dataset_dict.json").is_file():
        splits = sorted(folder.name for folder in root.iterdir() if is_saved_dataset(folder))
        split = default_split(splits, str(root), f"Give one split's folder, such as {printable(str(root))}/SPLIT.")
        others = [name for name in names if name.parts[0] != split]
        return _folder(root / split)._replace(left_out=others)
    if is_saved_dataset(root):  # state.json says which shards there are
        chosen = [PurePath("state.json"), *sorted(name for name in names if name.suffix == ".arrow")]
    elif (root / "config.json").is_file() and any(name.suffix == ".safetensors" for name in names):
        raise DataError(f"{printable(str(root))} is a model's folder. Give --data the text to run it on.")
    chosen = chosen or shards_among(names)
    if not chosen:
        raise DataError(
            f"{printable(str(root))} holds no text, JSON, CSV, Parquet or Arrow file. "
            "For text files with another suffix, give a pattern in quotes, such as 'src/**/*.py'."
        )
    return LocalData(root, [root / name for name in chosen], sorted({*names} - {*chosen}))


def default_split(splits: Sequence[str], name: str, fix: str) -> str:
    """Return `train`, or else the only split."""
    if "train" not in splits and len(splits) != 1:
        raise DataError(f"{printable(name)} has no `train` split; it has {quoted(', '.join(splits))}. {fix}")
    return "train" if "train" in splits else splits[0]


def _walk(root: Path) -> Iterator[PurePath]:
    def fail(failure: OSError) -> None:
        raise failure

    seen = set()
    for folder, children, files in os.walk(root, onerror=fail, followlinks=True):
        seen.add(os.path.realpath(folder))
        visible = (child for child in sorted(children) if not child.startswith("."))
        children[:] = [child for child in visible if os.path.realpath(os.path.join(folder, child)) not in seen]
        yield from (PurePath(folder, file).relative_to(root) for file in files)


def _identities(source: LocalData) -> Iterator[tuple[str, int, str | int]]:
    """Yield each file's name, size and hash. Where hashing would take long, the time of its last change stands in."""
    total = 0
    for file in source.files:
        status = file.stat()
        total += status.st_size
        version = _file_hash(file) if total <= MAX_DATA_BYTES and file.is_file() else status.st_mtime_ns
        yield str(file.relative_to(source.root)), status.st_size, version


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def _hash_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
