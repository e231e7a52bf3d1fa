"""Text that the model writes itself, so that calibration and evaluation need no data."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.errors import MixedqError, UnsupportedError, printable
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.text_model import (
    BATCH_SIZE,
    PLAIN,
    PRECISIONS,
    Layout,
    Precision,
    choose_layout,
    load_whole,
    refusal,
)
from vllm_mixedq.planner.data.writing import write_batch
from vllm_mixedq.planner.model import memory
from vllm_mixedq.planner.model.costs.shapes import ModelShape
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.source.fingerprint import text_fingerprint
from vllm_mixedq.utils.cache import cache_folder, read_entry, write_entry
from vllm_mixedq.utils.formatting import cause_of
from vllm_mixedq.utils.progress import progress_bar

FORMAT_VERSION = 1
"""Raise it when the held-out prompts or their sampling change. Calibration samples of any prompts serve."""

_SAMPLES_KEY = "windows"
_logger = logging.getLogger("vllm.mixedq")


def generated_samples(
    model: Model, tokenizer: Any, size: SampleSize, *, held_out: bool, say: Callable[[str], None] = _logger.info
) -> Tensor:
    """Return `[samples, tokens]` ids that the model generated, from the cache where they are there."""
    cache, free = TextCache(model, size, held_out=held_out), memory.free_memory(model.device)
    layout = choose_layout(model, ModelShape(model), size.seq_length, free, size.num_samples, is_quick=not held_out)
    if found := cache.best(layout):
        precision, samples = found
        if precision is not PLAIN:
            say(f"using the {cache.purpose} text that the model wrote with its weights {precision.words}")
        return samples
    if why_not := refusal(model, layout, free):
        raise UnsupportedError(why_not)
    if layout.precision is not PLAIN:
        say(f"the model writes its {cache.purpose} text {layout}")
    try:
        return _generate(model, tokenizer, cache, layout, held_out=held_out)
    except torch.OutOfMemoryError:
        raise MixedqError(
            f"the device ran out of memory as the model wrote its own text {layout}. "
            "End what else uses it, or give a file of text as --data."
        ) from None
    finally:
        memory.return_freed_memory()


def _generate(model: Model, tokenizer: Any, cache: "TextCache", layout: Layout, *, held_out: bool) -> Tensor:
    """Generate and cache the samples that the cache lacks, and return them all."""
    count, length = cache.size
    precision, batches = layout.precision, cache.read(layout.precision)
    missing = cache.missing(batches, layout.batch_size)
    whole = load_whole(model, layout)
    label = f"Writing {cache.purpose} text" + ("" if precision is PLAIN else f" {precision.words}")
    with progress_bar(label, unit="step", total=len(missing) * length) as progress:
        for numbers in missing:
            samples = write_batch(
                whole, tokenizer, numbers=numbers, length=length, held_out=held_out, advance=progress.update
            )
            firsts = torch.tensor(numbers) // BATCH_SIZE * BATCH_SIZE
            for first in firsts.unique().tolist():
                batches[first] = torch.cat([batches[first], samples[firsts == first]])
                cache.save(precision, first, batches[first])
    return torch.cat(list(batches.values()))[:count]


class TextCache:
    """The cached samples of one model, purpose and length. A file has those from a multiple of `BATCH_SIZE` on."""

    def __init__(self, model: Model, size: SampleSize, *, held_out: bool) -> None:
        self.size = size
        self.purpose = "evaluation" if held_out else "calibration"
        self._folder = cache_folder("text") / text_fingerprint(model.files, FORMAT_VERSION)
        self._vocab_size = model.embedding.rows

    def best(self, layout: Layout) -> tuple[Precision, Tensor] | None:
        """Return the most precise set of samples that is complete, unless `layout` can write a more precise one."""
        for precision in PRECISIONS[: PRECISIONS.index(layout.precision) + 1]:
            batches = self.read(precision)
            if not self.missing(batches, 1):
                return precision, torch.cat(list(batches.values()))[: self.size.num_samples]
        return None

    def read(self, precision: Precision) -> dict[int, Tensor]:
        """Return each file's samples by the number of its first. One that is missing or damaged has none."""
        return {first: self._read(precision, first) for first in range(0, self.size.num_samples, BATCH_SIZE)}

    def missing(self, batches: Mapping[int, Tensor], batch_size: int) -> list[list[int]]:
        """Return the numbers of the samples in each batch that is still to be generated.

        A last batch with room to spare goes on to the end of its file, so that the next command finds more cached.
        """
        count = self.size.num_samples
        absent = [n for first, batch in batches.items() for n in range(first + len(batch), first + BATCH_SIZE)]
        num_needed = sum(number < count for number in absent)
        return [absent[start : start + batch_size] for start in range(0, num_needed, batch_size)]

    def save(self, precision: Precision, first: int, samples: Tensor) -> None:
        try:
            write_entry(self._path(precision, first), {_SAMPLES_KEY: samples.tolist()}, version=FORMAT_VERSION)
        except OSError as failure:
            _logger.warning(
                "The model's text could not be cached in %s (%s). "
                "Point VLLM_CACHE_ROOT at a folder that can be written.",
                printable(str(self._folder)),
                cause_of(failure),
            )

    def _path(self, precision: Precision, first: int) -> Path:
        return self._folder / f"{self.purpose}-{self.size.seq_length}-{first}{precision.key}.json"

    def _read(self, precision: Precision, first: int) -> Tensor:
        entry = read_entry(self._path(precision, first), version=FORMAT_VERSION) or {}
        with contextlib.suppress(ValueError, TypeError, KeyError, RuntimeError, OverflowError):
            batch = torch.tensor(entry[_SAMPLES_KEY])
            has_shape = batch.shape[1:] == (self.size.seq_length,) and len(batch) <= BATCH_SIZE
            if has_shape and batch.dtype == torch.int64 and 0 <= batch.min() <= batch.max() < self._vocab_size:
                return batch
        return torch.empty(0, self.size.seq_length, dtype=torch.int64)
