"""The records of a text file: plain text, JSON, JSON Lines, CSV or TSV.

`datasets` does not read these. Its JSON goes through Arrow, which turns "2024-01-02" into a time and "12" into a
number, and takes neither a pipe nor records of different shapes.
"""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from vllm_mixedq.documents.files import parse_json
from vllm_mixedq.errors import quoted
from vllm_mixedq.planner.data.chats import is_chat, plain_newlines
from vllm_mixedq.planner.data.records import MAIN_KEYS, Record, is_ids, key_of
from vllm_mixedq.planner.data.sources import MAX_DATA_BYTES, DataError

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_CSV_SUFFIXES = (".csv", ".tsv")
_LFS_POINTER = "version https://git-lfs"
_BARE_HEADER = re.compile(r'[\w."-]*(?:[,;\t][\w."-]+)+')
_MAX_TITLE_LINES = 20
# Files that were joined with `cat` keep each one's byte order mark.
_BETWEEN_LINES = re.compile(r"[\s\ufeff]*")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def text_records(text: str, name: str, suffix: str, *, is_cut: bool) -> Iterator[Record]:
    """Yield each record of a file's text. Plain text is one record. With `is_cut`, the last may be incomplete."""
    text = plain_newlines(text)
    if text.startswith(_LFS_POINTER):
        raise DataError(f"{name} is a Git LFS pointer. Fetch the file with `git lfs pull`, and give that.")
    first_line = text.lstrip().partition("\n")[0]
    is_by_lines = isinstance(_parsed(first_line), dict | list)
    whole = _parsed(text) if first_line.startswith(("{", "[")) and not is_cut else None
    # A pipe has no suffix, so content counts too. A footnote mark such as [1] parses, but holds no string.
    is_json = suffix in _JSON_SUFFIXES or whole is not None or (is_by_lines and '"' in first_line)
    is_json = is_json or (not suffix and re.match(r'\s*(\[\s*)?\{\s*"', text) is not None)
    if not text.strip():
        return
    if not is_json:
        is_table = suffix in _CSV_SUFFIXES or (_BARE_HEADER.fullmatch(first_line[:1000]) and _delimiter(first_line))
        yield from _csv_records(text, name, is_cut) if is_table else [(name, text)]
    elif is_cut:
        yield from _json_values(text, name, is_cut=True, is_array=first_line.startswith("[") and not is_by_lines)
    elif whole is not None or (suffix == ".json" and not is_by_lines and not re.search(r"\n\}\s*\{", text)):
        items = _items(parse_json(text, name, DataError) if whole is None else whole)
        yield from ((f"{name}, item {number}", item) for number, item in enumerate(items, 1))
    else:
        yield from _json_values(text, name)


def _items(whole: Any) -> list[Any]:
    """Return the records of a JSON file that is one value: a list, a record, or a list under a key such as `data`."""
    if isinstance(whole, list):
        return [whole] if is_chat(whole) or is_ids(whole) else whole
    if isinstance(whole, dict) and MAIN_KEYS.isdisjoint(map(key_of, whole)):
        lists = [value for value in whole.values() if isinstance(value, list) and value]
        return lists[0] if len(lists) == 1 and isinstance(lists[0][0], dict) and not is_chat(lists[0]) else [whole]
    return [whole]


def _json_values(text: str, name: str, *, is_cut: bool = False, is_array: bool = False) -> Iterator[Record]:
    """Yield each record of JSON Lines, or of the start of an array. A record may span lines, as `jq` prints them."""
    decoder, gap = json.JSONDecoder(), _BETWEEN_ITEMS if is_array else _BETWEEN_LINES
    counted, line, end = 0, 1, text.index("[") + 1 if is_array else 0
    while (start := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", counted, start)
        counted = start
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as failure:
            problem = getattr(failure, "msg", "it is too deep or too large")
            is_at_end = problem.startswith("Unterminated") or len(text) - getattr(failure, "pos", 0) < 16
            if is_cut and is_at_end:
                return
            if text.startswith(("```", "#", "//"), start):
                problem = "a comment or a Markdown code fence"
            raise DataError(
                f"{name}, line {line}: invalid JSON ({problem}). JSON Lines has one whole record on each line."
            ) from None
        yield f"{name}, line {line}", record


def _parsed(text: str) -> Any:
    """Return the JSON value in `text`, or None if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _delimiter(line: str) -> str | None:
    """Return the delimiter with which a line is a header that names a column of ours."""
    for delimiter in ",\t;|":
        if not MAIN_KEYS.isdisjoint(key_of(cell.strip(" \"'")) for cell in line.split(delimiter)):
            return delimiter
    return None


def _csv_records(text: str, name: str, is_cut: bool) -> Iterator[Record]:
    lines = io.StringIO(text)
    for header_line, line in enumerate(itertools.islice(lines, _MAX_TITLE_LINES), 1):  # noqa: B007
        if delimiter := _delimiter(line.strip("\n")):
            break
    else:
        first = quoted(text.lstrip().partition("\n")[0])
        raise DataError(f"{name}: no column of this CSV file holds text; it starts {first}. Name the column `text`.")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DATA_BYTES))
    header = [cell.strip(" '") for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    is_padded = f"{delimiter} " in line
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    while True:
        where = f"{name}, line {header_line + rows.line_num + 1}"
        try:
            row = next(rows, None)
        except csv.Error as failure:
            if is_cut and lines.tell() == len(text):
                return
            raise DataError(f'{where}: invalid CSV ({failure}). Quote the cell, and double each " in it.') from None
        if row is None or (is_cut and lines.tell() == len(text)):
            return
        # With one column, whatever wrote the file may have had another delimiter, and left ours unquoted.
        row = [delimiter.join(row)] if len(header) == 1 else row
        if any(cell.strip() for cell in row[len(header) :]):
            raise DataError(
                f"{where}: {len(row)} CSV cells under {len(header)} columns. Quote each cell that holds "
                f"{quoted(delimiter)}."
            )
        if any(cell.strip() for cell in row) and [cell.strip("\ufeff ") for cell in row] != header:
            yield where, {key: cell for key, cell in itertools.zip_longest(header, row) if key}
