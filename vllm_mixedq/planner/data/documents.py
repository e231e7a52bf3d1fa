"""Read the documents that `--data` names, and say what was read and what was not."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from vllm_mixedq.errors import printable, quoted
from vllm_mixedq.planner.data.chats import Chat
from vllm_mixedq.planner.data.files import FileReader
from vllm_mixedq.planner.data.records import Document, Record, key_of, read_record
from vllm_mixedq.planner.data.sources import (
    MAX_DATA_BYTES,
    DataError,
    DataSource,
    HubData,
    data_name,
    is_saved_dataset,
    locate,
    reading,
    shares_of,
)
from vllm_mixedq.planner.data.tables import MAX_HUB_BYTES, hub_records, saved_records
from vllm_mixedq.utils.formatting import counted

Say = Callable[[str], None]

_MAX_NAMES = 12


class Skipped:
    """Counts the records that cannot be used. A few are reported; half or more mean that the data is misread."""

    def __init__(self) -> None:
        self.count = 0
        self._first = ""

    def add(self, reason: str) -> None:
        self.count += 1
        self._first = self._first or reason

    def report(self, num_used: int, noun: str, say: Say) -> None:
        tally = f"{self.count:,} of {counted(self.count + num_used, noun)}"
        if self.count and self.count >= num_used:
            raise DataError(f"{self._first} In all, {tally} cannot be used.")
        if self.count:
            say(f"Left out {tally}. The first is {self._first}")


def read_documents(data: DataSource, say: Say) -> list[Document]:
    """Return the documents, none of them blank. A file of plain text is one document."""
    name = printable(data_name(data))
    documents: list[Document] = []
    read: Counter[str] = Counter()
    present: dict[str, None] = {}
    skipped, num_blank = Skipped(), 0
    for where, record in _records(data, name, say):
        try:
            document, keys = read_record(record, where)
        except DataError as failure:
            skipped.add(str(failure))
            continue
        except RecursionError:
            skipped.add(f"{where}: it is nested too deeply. Write it as one text or chat.")
            continue
        if document is None:
            num_blank += 1
            continue
        documents.append(document)
        read.update(keys)
        present |= dict.fromkeys(record if isinstance(record, dict) else ())
    skipped.report(len(documents), "record", say)
    if not documents:
        raise DataError(f"{name} holds no text. Give other data, or leave out --data to use the model's own text.")
    summary = f"Read {counted(len(documents), 'record')} of {name}"
    if read:
        fields = (key if count == len(documents) else f"{key} (in {count})" for key, count in read.items())
        summary += f", from the fields: {', '.join(fields)}"
    if unread := [key for key in present if key_of(key) not in read]:
        summary += f". Fields not read: {_some(unread)}"
    say(f"{summary}. Left out as blank: {counted(num_blank, 'record')}." if num_blank else f"{summary}.")
    if num_media := sum(isinstance(document, Chat) and document.has_lost_media for document in documents):
        say(f"Only the text is used of {counted(num_media, 'chat')} with images, audio or files.")
    return documents


def _records(data: DataSource, name: str, say: Say) -> Iterator[Record]:
    source = locate(data)
    cuts: list[bool] = []

    def on_cut() -> None:
        cuts.append(True)

    reader = FileReader(on_cut)
    if isinstance(source, HubData):
        yield from hub_records(source, name, on_cut, say)
    elif isinstance(source, Path):
        yield from reader.records(source, MAX_DATA_BYTES)
    else:
        reader.left_out += (str(file) for file in source.left_out)
        if is_saved_dataset(source.root) and source.files[0].name == "state.json":
            yield from saved_records(source.root, MAX_DATA_BYTES, on_cut)
        else:
            with reading(name):
                shares = shares_of([file.stat().st_size for file in source.files], MAX_DATA_BYTES)
            cuts += [True] * (len(shares) < len(source.files))
            for position, share in shares.items():
                yield from reader.records(source.files[position], share)
    if reader.left_out:
        say(f"Left out {counted(len(reader.left_out), 'file')} of other splits or types: {_some(reader.left_out)}.")
    if cuts:
        limit = MAX_HUB_BYTES if isinstance(source, HubData) else MAX_DATA_BYTES
        say(f"Only part of {name} is read, within the limit of {limit >> 20} MiB.")


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    shown = ", ".join(quoted(name)[1:-1] for name in listed[:_MAX_NAMES])
    return f"{shown} and {len(listed) - _MAX_NAMES:,} more" if len(listed) > _MAX_NAMES else shown
