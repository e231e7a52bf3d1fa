"""Read the documents of a data file: plain text, JSON, JSON Lines or Parquet, holding texts or chats."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_mixedq.documents.files import parse_json, read_text
from vllm_mixedq.errors import MixedqError, UnsupportedError, printable, quoted
from vllm_mixedq.utils.formatting import cause_of

MAX_TEXT_BYTES = 256 << 20
"""Larger text files are refused. Of a Parquet file, this much is read."""

Chat = list[dict[str, str]]
Document = str | Chat

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_TEXT_KEYS = ("text", "content", "document", "article", "code")
_QUESTION_KEYS = ("instruction", "prompt", "question", "input")
_ANSWER_KEYS = ("output", "completion", "response", "answer")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ARCHIVE_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_OFFICE_SUFFIXES = (".pdf", ".doc", ".docx", ".odt")
_LFS_POINTER = "version https://git-lfs"


class DataError(MixedqError):
    """The text for calibration or evaluation cannot be used."""


def read_documents(path: Path) -> list[Document]:
    """Return the file's documents, none of them blank. Plain text is one document."""
    name = printable(str(path))
    suffix = path.suffix.lower()
    if suffix in _ARCHIVE_SUFFIXES:
        raise DataError(f"{name} is compressed. Decompress it, and give that.")
    if suffix in _OFFICE_SUFFIXES:
        raise DataError(f"{name} is a PDF or an office document. Extract its text, and give that.")
    is_parquet = suffix == ".parquet" or _starts_as_parquet(path)
    records = _parquet_records(path, name) if is_parquet else _text_records(path, name)
    documents = [document for where, record in records if (document := _document(record, where))]
    if not documents:
        raise DataError(f"{name} holds no text. Give another file, or leave out --data to use the model's own text.")
    return documents


def size_of(document: Document) -> int:
    """Return a document's length in characters."""
    return len(document) if isinstance(document, str) else sum(len(message["content"]) for message in document)


def _starts_as_parquet(path: Path) -> bool:
    """Return whether a file has Parquet's magic number: the hub's cache names its files by hash, with no suffix."""
    # A pipe can be read only once, and `read_text` says why any other path cannot be read.
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"PAR1"
    return False


def _text_records(path: Path, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each record of a file of text, JSON or JSON Lines, after its place for messages."""
    text = _plain_newlines(read_text(path, MAX_TEXT_BYTES, DataError))
    if "\0" in text:
        raise DataError(f"{name} is not text. Give plain text, JSON Lines or Parquet.")
    if text.startswith(_LFS_POINTER):
        raise DataError(f"{name} is a Git LFS pointer. Fetch the file with `git lfs pull`, and give that.")
    suffix, first_line = path.suffix.lower(), text.lstrip().partition("\n")[0]
    is_by_lines = isinstance(_parsed(first_line), dict | list)
    whole = _parsed(text) if first_line.startswith(("{", "[")) else None
    # A pipe has no suffix, so content counts too. A footnote mark such as [1] parses, but holds no string.
    is_json = suffix in _JSON_SUFFIXES or whole is not None or (is_by_lines and '"' in first_line)
    if not is_json or not text.strip():
        yield name, text
    elif whole is not None or (suffix == ".json" and not is_by_lines):
        whole = parse_json(text, name, DataError) if whole is None else whole
        is_many = isinstance(whole, list) and not _is_chat(whole)
        yield from ((f"{name}, item {n}", item) for n, item in enumerate(whole if is_many else [whole], 1))
    else:
        yield from _json_lines(text, name)


def _json_lines(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each record of JSON Lines, after its place. A record may span lines, as `jq` prints them."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while position < len(text):
        # Files that were joined with `cat` keep each one's byte order mark.
        if text[position].isspace() or text[position] == "\ufeff":
            line += text[position] == "\n"
            position += 1
            continue
        try:
            record, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as failure:
            problem = getattr(failure, "msg", "it is too deep or too large")
            raise DataError(
                f"{name}, line {line}: invalid JSON ({problem}). JSON Lines has one whole record on each line."
            ) from None
        yield f"{name}, line {line}", record
        line += text.count("\n", position, end)
        position = end


def _parsed(text: str) -> Any:
    """Return the JSON value in `text`, or None if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _parquet_records(path: Path, name: str) -> Iterator[tuple[str, Any]]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise UnsupportedError(f"reading {name} needs pyarrow. Run `pip install pyarrow`.") from None
    number = size = 0
    try:
        with parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(1024):
                for record in batch.to_pylist():
                    number += 1
                    yield f"{name}, row {number}", record
                size += batch.nbytes
                if size > MAX_TEXT_BYTES:
                    return
    except (pyarrow.ArrowException, OSError) as failure:
        cause = cause_of(failure)
        raise DataError(f"cannot read {name} as Parquet ({cause}). Check the path, or download it again.") from None


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and {"role", "from"} & set(item) for item in value)


def _document(record: Any, where: str) -> Document | None:
    """Return the text or chat that a record holds, or None if it is blank."""
    if record is None or isinstance(record, str):
        return _clean(record) if record and record.strip() else None
    if _is_chat(record):
        chat = [_message(message, where) for message in record]
        return chat if any(message["content"].strip() for message in chat) else None
    if not isinstance(record, dict):
        raise DataError(f'{where}: {quoted(record, 40)} is no text or chat. Write {{"text": "..."}}.')
    fields = {key.strip().lower(): value for key, value in record.items()}
    for key in (*_CHAT_KEYS, *_TEXT_KEYS):
        value = fields.get(key)
        if isinstance(value, str) and key in _CHAT_KEYS:  # some datasets keep a chat as JSON text
            value = _parsed(value) or value
        if value is not None:
            return _document(value, f"{where}, '{key}'")
    question, answer = (
        "\n\n".join(fields[key] for key in keys if fields.get(key) and isinstance(fields[key], str))
        for keys in (_QUESTION_KEYS, _ANSWER_KEYS)
    )
    if question and answer:
        return _document([{"role": "user", "content": question}, {"role": "assistant", "content": answer}], where)
    if question or any(key in fields for key in (*_CHAT_KEYS, *_TEXT_KEYS)):
        return _document(question, where)
    raise DataError(
        f"{where}: no field holds a text or a chat; it has {quoted(', '.join(record))}. "
        "Name the field `text` or `messages`."
    )


def _message(message: dict[str, Any], where: str) -> dict[str, str]:
    role = str(message.get("role") or message.get("from")).strip().lower()
    content = message.get("content") or message.get("value") or ""
    if isinstance(content, list):  # typed parts, of which only the text counts
        content = "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content)
    if not isinstance(content, str):
        raise DataError(f"{where}: a message's content is {quoted(content, 40)}. It must be text.")
    return {"role": _ROLES.get(role, role), "content": _clean(content)}


def _plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _clean(text: str) -> str:
    """Return `text` with plain newlines and no lone surrogates, which JSON allows and no tokenizer takes."""
    return _plain_newlines(text).encode(errors="replace").decode()
