"""The records of Arrow tables: Parquet and Arrow files, a `save_to_disk` folder, and a data set on the hub."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from vllm_mixedq.errors import MixedqError, printable, quoted
from vllm_mixedq.planner.data.records import KNOWN_KEYS, Record, key_of
from vllm_mixedq.planner.data.sources import HUB_PREFIX, DataError, HubData, default_split, hub_commit
from vllm_mixedq.utils.extras import require
from vllm_mixedq.utils.formatting import cause_of

MAX_HUB_BYTES = 64 << 20
"""Of a hub data set, this much is streamed from its start."""

_BATCH_ROWS = 1024
_HUB_BATCH_ROWS = 64

OnCut = Callable[[], None]
"""Called when there is more data than is read."""


def parquet_records(file: IO[bytes], name: str, limit: int, on_cut: OnCut) -> Iterator[Record]:
    require("pyarrow")
    from pyarrow import parquet

    with _explained(f"cannot read {name} as Parquet", "Download it again."):
        yield from _records(parquet.ParquetFile(file).iter_batches(_BATCH_ROWS), name, limit, on_cut)


def arrow_records(file: IO[bytes], name: str, limit: int, on_cut: OnCut, *, is_stream: bool) -> Iterator[Record]:
    """Yield the rows of Arrow's stream format, which `datasets` writes, or of its file format, which is Feather."""
    require("pyarrow")
    from pyarrow import ipc

    with _explained(f"cannot read {name} as Arrow", "Download it again."):
        reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        pieces = (one.slice(start, _BATCH_ROWS) for one in batches for start in range(0, len(one), _BATCH_ROWS))
        yield from _records(pieces, name, limit, on_cut)


def saved_records(folder: Path, limit: int, on_cut: OnCut) -> Iterator[Record]:
    """Yield evenly spaced rows of a folder that `save_to_disk` wrote."""
    require("datasets")
    import datasets

    name = printable(str(folder))
    with _explained(f"cannot read {name} as a saved data set", "Save it again."):
        dataset = datasets.Dataset.load_from_disk(str(folder.absolute())).with_format("arrow")
        if (step := math.ceil(dataset.data.nbytes / limit)) > 1:
            on_cut()
            dataset = dataset.select(range(0, len(dataset), step), keep_in_memory=True)
        yield from _records(dataset.iter(_BATCH_ROWS), name, 2 * limit, on_cut, step=max(1, step))


def hub_records(source: HubData, name: str, on_cut: OnCut, say: Callable[[str], None]) -> Iterator[Record]:
    """Yield the first rows of a hub data set, without downloading the rest."""
    commit = hub_commit(source)
    require("datasets")
    import datasets

    path, selectors = HUB_PREFIX + source.repository, source.selectors
    usage = f"{source.repository}:CONFIG:SPLIT"
    with _explained(f"cannot read the hub data set {name}", "A gated one needs `hf auth login`."):
        configs = datasets.get_dataset_config_names(path, revision=commit)
        config = selectors[0] if len(selectors) == 2 or (selectors and selectors[0] in configs) else None
        default = None if config else datasets.get_dataset_default_config_name(path, revision=commit)
        if (config or default) not in configs:
            problem = f"no config {quoted(config)}" if config else "no default config"
            raise DataError(f"{name} has {problem}; it has {quoted(', '.join(configs), 300)}. Give {usage}.")
        splits = datasets.load_dataset(path, config, revision=commit, streaming=True)
        is_named = len(selectors) > (config is not None)
        split = selectors[-1] if is_named else default_split(list(splits), name, f"Give {source.repository}:SPLIT.")
        if split not in splits:
            raise DataError(
                f"{name} has no split {quoted(split)}. Its splits are {quoted(', '.join(splits), 300)}, and its "
                f"configs {quoted(', '.join(configs), 300)}. Give {usage}."
            )
        say(printable(f"Streaming {source.repository}@{commit}:{config or default}:{split}"))
        yield from _records(splits[split].with_format("arrow").iter(_HUB_BATCH_ROWS), name, MAX_HUB_BYTES, on_cut)


@contextlib.contextmanager
def _explained(what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except MixedqError:
        raise
    except Exception as failure:  # `datasets` passes on the errors of every library under it
        file = getattr(failure, "filename", None)
        raise DataError(f"{what} ({cause_of(failure)}{f': {printable(str(file))}' if file else ''}). {fix}") from None


def _records(batches: Iterable[Any], name: str, limit: int, on_cut: OnCut, step: int = 1) -> Iterator[Record]:
    """Yield rows until `limit` bytes have gone by. A column that no record is read from is left as None."""
    row = size = 0
    for batch in batches:
        if size > limit:
            on_cut()
            return
        size += batch.nbytes
        columns = {
            key: _values(column) if key_of(key) in KNOWN_KEYS else [None] * len(batch)
            for key, column in zip(batch.schema.names, batch.columns, strict=True)
        }
        for values in zip(*columns.values(), strict=True):
            yield f"{name}, row {row + 1}", dict(zip(columns, values, strict=True))
            row += step


def _values(column: Any) -> list[Any]:
    """Return a column's values as JSON would hold them."""
    plain = _without_times(column.type)
    return [_restored(value, plain) for value in (column if plain == column.type else column.cast(plain)).to_pylist()]


def _without_times(kind: Any) -> Any:
    """Return an Arrow type with text in place of times, since Python's have a smaller range and are not JSON."""
    import pyarrow

    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind):
        list_of = pyarrow.list_ if pyarrow.types.is_list(kind) else pyarrow.large_list
        return list_of(kind.value_field.with_type(_without_times(kind.value_type)))
    return pyarrow.string() if pyarrow.types.is_temporal(kind) else kind


def _restored(value: Any, kind: Any) -> Any:
    """Undo what a schema does to JSON: it gives each object every other's keys as nulls, or stores it as text."""
    if isinstance(value, dict):
        return {key: _restored(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return {key: _restored(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        item_kind = kind.value_type
        return [_restored(item, item_kind) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, bytes):  # some writers do not mark text as text; an image is never read
        return value.decode(errors="replace")
    return value
