"""Text that the model writes itself, so that calibration and evaluation need no data."""

import contextlib
import itertools
import logging
import random
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.errors import CheckpointError, MixedqError, UnsupportedError, printable, quoted
from vllm_mixedq.planner.data.calibration_prompts import KINDS, calibration_tokens
from vllm_mixedq.planner.data.prompts import held_out_prompt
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
from vllm_mixedq.planner.data.tokens import chat_tokens, start_tokens, text_tokens
from vllm_mixedq.planner.model import memory
from vllm_mixedq.planner.model.costs.shapes import ModelShape
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.source.fingerprint import text_fingerprint
from vllm_mixedq.utils.cache import cache_folder, read_entry, write_entry
from vllm_mixedq.utils.formatting import cause_of
from vllm_mixedq.utils.progress import progress_bar

FORMAT_VERSION = 1
"""Raise it when the held-out prompts or their sampling change. Calibration samples of any prompts serve."""

# What Transformers calls the KV cache depends on the release and the model.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_SAMPLES_KEY = "windows"
_logger = logging.getLogger("vllm.mixedq")


def generated_samples(
    model: Model, tokenizer: Any, size: SampleSize, *, held_out: bool, say: Callable[[str], None] = _logger.info
) -> Tensor:
    """Return `[samples, tokens]` ids that the model generated, from the cache where they are there."""
    cache, free = TextCache(model, size, held_out=held_out), memory.free_memory(model.device)
    layout = choose_layout(model, ModelShape(model), size.seq_length, free, size.num_samples)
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
            first = numbers.start - numbers.start % BATCH_SIZE
            samples = _generate_batch(
                whole, tokenizer, numbers=numbers, length=length, held_out=held_out, advance=progress.update
            )
            batches[first] = torch.cat([batches[first][: numbers.start - first], samples])
            cache.save(precision, first, batches[first])
    return torch.cat(list(batches.values()))[:count]


@torch.no_grad()
def _generate_batch(
    model: Model, tokenizer: Any, *, numbers: range, length: int, held_out: bool, advance: Callable[[], Any]
) -> Tensor:
    """Return the samples with these numbers, drawn at temperature 1. A smaller set is the start of a larger one.

    All rows advance a token a step, each reading its prompt or generating, so none is padded.
    """
    network, name = model.network, quoted(model.files.source)
    choosers = [random.Random(f"{held_out} {number}") for number in numbers]
    documents = [itertools.count() for _ in numbers]
    opening = start_tokens(tokenizer)

    def prompt_tokens(row: int) -> list[int]:
        if not held_out:
            tokens = calibration_tokens(tokenizer, numbers[row], next(documents[row]))
        elif (prompt := held_out_prompt(numbers[row], choosers[row])).is_chat:
            tokens = chat_tokens(tokenizer, [{"role": "user", "content": prompt.text}], awaits_answer=True)
        else:
            tokens = text_tokens(tokenizer, prompt.text)
        return tokens if tokens[: len(opening)] == opening else opening + tokens

    configured = getattr(getattr(network, "generation_config", None), "eos_token_id", None)
    endings = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
    unread = [deque(prompt_tokens(row)) for row in range(len(numbers))]
    columns = [[prompt.popleft() for prompt in unread]]
    cache: dict[str, Any] = {}
    device = model.device
    advance()
    while len(columns) < length:
        last = torch.tensor(columns[-1], device=device)
        output = network(input_ids=last[:, None], use_cache=True, **cache)
        cache = dict([(key, output[key]) for key in _CACHE_NAMES if key in output][:1])
        if not cache:
            raise UnsupportedError(f"{name} keeps no cache, so it cannot write its own text. Give --data.")
        totals = output.logits[:, -1, : len(tokenizer)].float().softmax(-1).cumsum(-1).cpu()
        if not totals[:, -1].isfinite().all():
            raise CheckpointError(f"{name} gives NaN or infinity as it writes. Download it again.")
        draws = torch.tensor([[chooser.random()] for chooser in choosers]) * totals[:, -1:]
        column = torch.searchsorted(totals, draws)[:, 0].tolist()
        for row, prompt in enumerate(unread):
            if prompt:
                column[row] = prompt.popleft()
            elif column[row] in endings:
                prompt.extend(prompt_tokens(row))
        columns.append(column)
        advance()
    samples = torch.tensor(columns).T.contiguous()
    return samples if held_out else _some_begun_mid_text(samples, numbers, len(opening))


def _some_begun_mid_text(samples: Tensor, numbers: range, num_start_tokens: int) -> Tensor:
    """Rotate every other sample of each kind, after its start tokens.

    A window's first token becomes an attention sink, and carries most of the damage to Q, K and V. With no start token
    it can be any token at all, and not only one that begins a document.
    """
    for sample, number in zip(samples, numbers, strict=True):
        text = sample[num_start_tokens:]
        if (number + number // len(KINDS)) % 2 and len(text) > 1:
            text.copy_(text.roll(random.Random(f"start {number}").randrange(1, len(text))))
    return samples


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

    def missing(self, batches: Mapping[int, Tensor], batch_size: int) -> list[range]:
        """Return the numbers of the samples in each batch that is still to be generated."""
        count = self.size.num_samples
        cached = {first + row for first, batch in batches.items() for row in range(len(batch))}
        runs = (range(start, start + batch_size) for start in range(0, count, batch_size))
        return [run for run in runs if not cached.issuperset(range(run.start, min(run.stop, count)))]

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
