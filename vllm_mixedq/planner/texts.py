"""Read the documents of a data file: plain text, JSON, JSON Lines or Parquet, holding texts or chats."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_mixedq.errors import MixedqError, UnsupportedError, printable, quoted
from vllm_mixedq.recipes.documents import parse_json, read_text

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
_PARQUET = b"PAR1"
_OTHER_FORMATS = {
    b"\x1f\x8b": "compressed with gzip. Decompress it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Decompress it",
    b"PK\x03\x04": "a zip archive or an office document. Extract its text",
    b"%PDF-": "a PDF. Extract its text",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`",
}


class DataError(MixedqError):
    """The text for calibration or evaluation cannot be used."""


def read_documents(path: Path) -> list[Document]:
    """Return the file's documents, none of them blank. Plain text is one document."""
    name = printable(str(path))
    start = _first_bytes(path)
    for mark, what in _OTHER_FORMATS.items():
        if start.startswith(mark):
            raise DataError(f"{name} is {what}, and give that.")
    is_parquet = start.startswith(_PARQUET) or path.suffix.lower() == ".parquet"
    records = _parquet_records(path, name) if is_parquet else _text_records(path, name)
    documents = [document for where, record in records if (document := _document(record, where))]
    if not documents:
        raise DataError(f"{name} holds no text. Give another file, or leave out --data to use the model's own text.")
    return documents


def size_of(document: Document) -> int:
    return len(document) if isinstance(document, str) else sum(len(message["content"]) for message in document)


def _first_bytes(path: Path) -> bytes:
    """A pipe can be read only once, and `read_text` says why any other path cannot be read."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(32)
    return b""


def _text_records(path: Path, name: str) -> Iterator[tuple[str, Any]]:
    text = _plain_newlines(read_text(path, MAX_TEXT_BYTES, DataError)).lstrip("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise DataError(f"{name} is not text. Give plain text, JSON Lines or Parquet.")
    first_line = text.lstrip().partition("\n")[0]
    is_by_lines = isinstance(_parsed(first_line), dict | list)
    is_json = path.suffix.lower() in _JSON_SUFFIXES
    whole = _parsed(text) if first_line.startswith(("{", "[")) else None
    if not text.strip() or not (is_json or whole is not None or (is_by_lines and '"' in first_line)):
        yield name, text
    elif whole is not None or (path.suffix.lower() == ".json" and not is_by_lines):
        whole = parse_json(text, name, DataError) if whole is None else whole
        is_many = isinstance(whole, list) and not _is_chat(whole)
        yield from ((f"{name}, item {n}", item) for n, item in enumerate(whole if is_many else [whole], 1))
    else:
        yield from _json_lines(text, name)


def _json_lines(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """A record may span lines, as `jq` prints them."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while position < len(text):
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
        cause = printable(str(failure).partition("\n")[0])
        raise DataError(f"cannot read {name} as Parquet ({cause}). Check the path, or download it again.") from None


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and {"role", "from"} & set(item) for item in value)


def _document(record: Any, where: str) -> Document | None:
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
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    return _plain_newlines(text).encode(errors="replace").decode()
