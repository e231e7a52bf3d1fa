"""The records of a data file of any format, which is told by its first bytes: a pipe or a cached blob has no suffix."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO, Any

from vllm_mixedq.errors import printable
from vllm_mixedq.planner.data.records import Record
from vllm_mixedq.planner.data.sources import (
    COMPRESSED_SUFFIXES,
    MAX_DATA_BYTES,
    DataError,
    is_side_file,
    reading,
    shards_among,
    shares_of,
)
from vllm_mixedq.planner.data.tables import OnCut, arrow_records, parquet_records
from vllm_mixedq.planner.data.texts import text_records
from vllm_mixedq.utils.extras import require
from vllm_mixedq.utils.formatting import cause_of

_MAX_NESTING = 2
_HEAD_BYTES = 512
_EXTRACT = "a PDF or an office document. Extract its text, and give that."
_SAVE_IDS = "a NumPy, PyTorch or pickle file. Save its token ids as `input_ids` in JSON Lines or Parquet."
_REFUSED_SUFFIXES = {
    **dict.fromkeys((".pdf", ".doc", ".docx", ".odt"), _EXTRACT),
    **dict.fromkeys((".xls", ".xlsx", ".ods"), "a spreadsheet. Save it as CSV in UTF-8, and give that."),
    **dict.fromkeys((".npy", ".npz", ".pt", ".pth", ".pkl"), _SAVE_IDS),
}
_REFUSED_STARTS = {
    rb"%PDF-\d|\xd0\xcf\x11\xe0": _EXTRACT,
    rb".{257}ustar[\0 ]|7z\xbc\xaf|Rar!\x1a": "a tar, 7z or RAR archive. Unpack it, and give the folder.",
}


def _open_zstd(file: IO[bytes]) -> Any:
    require("pyarrow")
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\(\xb5/\xfd|P\*M\x18": _open_zstd,
}


class FileReader:
    """Reads files, compressed or not. `left_out` collects the members of archives that are not read."""

    def __init__(self, on_cut: OnCut) -> None:
        self._on_cut = on_cut
        self.left_out: list[str] = []

    def records(self, path: Path, limit: int) -> Iterator[Record]:
        """Yield the records of about the first `limit` bytes."""
        with reading(str(path)), path.open("rb") as file:
            yield from self._records(file, path, printable(str(path)), limit, depth=0)

    def _records(self, file: Any, path: PurePath, name: str, limit: int, depth: int) -> Iterator[Record]:
        head = file.peek(_HEAD_BYTES)[:_HEAD_BYTES]
        if refusal := _REFUSED_SUFFIXES.get(path.suffix.lower()) or _by_start(_REFUSED_STARTS, head):
            raise DataError(f"{name} is {refusal}")
        if depth > _MAX_NESTING:
            raise DataError(f"{name} is compressed more than {_MAX_NESTING} times over. Unpack it, and give that.")
        path = path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
        decompress = _by_start(_DECOMPRESSORS, head)
        if decompress or head.startswith(b"PK\3\4"):
            try:
                if decompress:
                    yield from self._records(io.BufferedReader(decompress(file)), path, name, limit, depth + 1)
                else:
                    yield from self._zip_records(_seekable(file, name, depth), name, limit, depth + 1)
            except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as failure:
                raise DataError(f"cannot decompress {name} ({cause_of(failure)}). Download it again.") from None
        elif head.startswith(b"PAR1"):
            yield from parquet_records(_seekable(file, name, depth), name, limit, self._on_cut)
        elif head.startswith(b"ARROW1\0"):
            yield from arrow_records(_seekable(file, name, depth), name, limit, self._on_cut, is_stream=False)
        elif head.startswith(b"\xff\xff\xff\xff"):
            yield from arrow_records(file, name, limit, self._on_cut, is_stream=True)
        else:
            text, is_cut = _read_text(file, name, limit)
            if is_cut:
                self._on_cut()
            records = text_records(text, name, path.suffix.lower(), is_cut=is_cut)
            if path.suffix.lower() in (".parquet", ".arrow", ".feather") and not text.startswith("version "):
                raise DataError(f"cannot read {name} as {path.suffix[1:].title()} (it is text). Download it again.")
            yield from records

    def _zip_records(self, file: IO[bytes], name: str, limit: int, depth: int) -> Iterator[Record]:
        with zipfile.ZipFile(file) as archive:
            members = {PurePath(one.filename): one for one in archive.infolist() if not one.is_dir()}
            names = [member for member in members if not is_side_file(member)]
            shards = names if len(names) == 1 else shards_among(names)
            if not shards:
                raise DataError(f"{name} is an archive with no text, JSON, CSV, Parquet or Arrow file. Give another.")
            self.left_out += map(str, sorted({*names} - {*shards}))
            shares = shares_of([members[shard].file_size for shard in shards], limit)
            if len(shares) < len(shards):
                self._on_cut()
            for position, share in shares.items():
                shard = shards[position]
                with archive.open(members[shard]) as member:
                    yield from self._records(member, shard, f"{name}, {printable(str(shard))}", share, depth)


def _by_start(table: dict[bytes, Any], head: bytes) -> Any:
    return next((value for start, value in table.items() if re.match(start, head, re.DOTALL)), None)


def _seekable(file: IO[bytes], name: str, depth: int) -> IO[bytes]:
    """Return the file for a format whose index is at its end: itself if it is on disk, or else a copy in memory."""
    if depth == 0 and file.seekable():
        return file
    data = file.read(MAX_DATA_BYTES + 1)
    if len(data) > MAX_DATA_BYTES:
        raise DataError(f"{name} is larger than the limit of {MAX_DATA_BYTES >> 20} MiB. Unpack it into a file.")
    return io.BytesIO(data)


def _read_text(file: IO[bytes], name: str, limit: int) -> tuple[str, bool]:
    """Return the text of the first `limit` bytes, and whether there are more."""
    raw = file.read(limit)
    is_cut = bool(file.read(1))
    try:
        text = codecs.getincrementaldecoder(json.detect_encoding(raw))().decode(raw, final=not is_cut)
    except UnicodeError as failure:
        if not re.search(rb"[\0-\x08]", raw[:4096]) or raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            line = raw.count(b"\n", 0, getattr(failure, "start", 0)) + 1
            raise DataError(f"{name}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
        text = "\0"
    if "\0" in text:
        raise DataError(f"{name} is not text. Give plain text, JSON, CSV, Parquet or Arrow, compressed or not.")
    return text, is_cut
