"""What it costs to get the calibration samples, and the estimate of a run that starts by getting them."""

import math
import os
import statistics
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import CHARACTERS_TO_TOKENIZE
from vllm_mixedq.planner.data.self_generated import TextCache
from vllm_mixedq.planner.data.sources import CalibrationData, DataSource
from vllm_mixedq.planner.data.text_model import (
    BATCH_SIZE,
    PLAIN,
    Layout,
    choose_layout,
    copies_its_cache,
    is_narrowed,
    refusal,
)
from vllm_mixedq.planner.model import memory
from vllm_mixedq.planner.model.costs.estimate import RunEstimate, gib
from vllm_mixedq.planner.model.costs.shapes import ModelShape
from vllm_mixedq.planner.model.costs.work import DECODE_TOKENS, Step, Work
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.source import file_hashes

# A tokenizer in memory, against its file.
_TOKENIZER_GROWTH = 12
# The code and the buffers of the libraries that a run is the first to call.
_LIBRARY_BYTES = 60 << 20
_ENCODING_BYTES_PER_CHARACTER = 150
_CALLS_PER_LAYER = 100
_CALLS_PER_MATRIX = 8
# A preallocated KV cache is only read at each step.
_READING_OVER_COPYING = 0.5


@dataclass(frozen=True, kw_only=True)
class TextCost:
    """The cost of the samples. The memory that writing them takes is free again before they are used."""

    seconds: float = 0
    kept_bytes: int = 0
    """What stays on the host for the rest of the run."""
    host_bytes: int = 0
    device_bytes: int = 0
    fits: bool = True
    notes: list[str] = field(default_factory=list)


def text_cost(
    model: Model,
    shape: ModelShape,
    size: SampleSize,
    *,
    has_data: bool,
    data: DataSource | None,
    held_out: bool = False,
) -> TextCost:
    """Return the cost of reading the data, and of writing those of the model's own samples that are not cached."""
    path = model.files.folder / "tokenizer.json"
    tokenizer = _TOKENIZER_GROWTH * path.stat().st_size if path.is_file() else 0
    num_own = (
        data.num_own(size.num_samples) if isinstance(data, CalibrationData) else 0 if has_data else size.num_samples
    )
    writing = _writing_cost(model, shape, size._replace(num_samples=num_own), held_out) if num_own else TextCost()
    return replace(writing, kept_bytes=tokenizer, host_bytes=max(writing.host_bytes, _tokenizing_bytes(data)))


def _writing_cost(model: Model, shape: ModelShape, size: SampleSize, held_out: bool) -> TextCost:
    free = memory.free_memory(model.device)
    layout = choose_layout(model, shape, size.seq_length, free, size.num_samples, is_quick=not held_out)
    starts = range(0, size.num_samples, layout.batch_size)
    num_written = math.ceil(size.num_samples / BATCH_SIZE) * BATCH_SIZE
    batch_sizes = [min(layout.batch_size, num_written - start) for start in starts]
    if _is_hashed(model):
        cache = TextCache(model, size, held_out=held_out)
        if cache.best(layout):
            return TextCost()
        batch_sizes = [*map(len, cache.missing(cache.read(layout.precision), layout.batch_size))]
    seconds = _writing_seconds(model, shape, layout, size.seq_length, batch_sizes)
    why_not = refusal(model, layout, free)
    return TextCost(
        seconds=seconds,
        host_bytes=layout.host_bytes,
        device_bytes=max(layout.gpu_bytes, default=0),
        fits=why_not is None,
        notes=[why_not or f"the model first writes its own text {layout}"],
    )


def run_estimate(
    model: Model, text: TextCost, work: Work, peaks: tuple[int, int | None], memory_mode: str | None = None
) -> RunEstimate:
    """Return the estimate of a run that gets its text and then does `work`, with `peaks` on the host and on a GPU."""
    free, process = memory.free_memory(model.device), memory.process_bytes()
    host, device = peaks
    fits, notes = free.holds(host, device), list(text.notes)
    if not fits:
        is_host = host > free.host
        needed, room = (process + host, process + free.host) if is_host else (device or 0, max(free.accelerators))
        where = "the host" if is_host else "a GPU"
        notes.append(f"the layers need {gib(needed)} on {where}, which is more than can be used: {gib(room)}")
    if not model.files.has_weights:
        notes.append("downloading the weights is not counted")
    elif not _is_hashed(model):
        work[Step.HASH] += model.files.total_bytes
    return RunEstimate(
        seconds=text.seconds + work.seconds(model.device, model.dtype),
        host_bytes=process + _LIBRARY_BYTES + text.kept_bytes + max(host, text.host_bytes),
        device_bytes=None if device is None else max(device, text.device_bytes),
        memory_mode=memory_mode,
        fits=fits and text.fits,
        notes=tuple(notes),
    )


def _tokenizing_bytes(data: DataSource | None) -> int:
    """Return what tokenizing a file takes. A plain text is tokenized in one piece, unless it is long enough to thin."""
    path = Path(data or "").expanduser()
    size = path.stat().st_size if os.path.isfile(path) else 0
    is_one_piece = path.suffix in ("", ".txt", ".md", ".raw") and size <= CHARACTERS_TO_TOKENIZE
    return min(size, CHARACTERS_TO_TOKENIZE) * (_ENCODING_BYTES_PER_CHARACTER if is_one_piece else 20)


def _is_hashed(model: Model) -> bool:
    """Return whether the model's fingerprint is known without reading its weights. If not, nothing is cached of it."""
    return model.files.has_weights and file_hashes.are_known(model.files.weight_files)


def _writing_seconds(model: Model, shape: ModelShape, layout: Layout, seq_length: int, batch_sizes: list[int]) -> float:
    main, host, steps = Work(), Work(), len(batch_sizes) * (seq_length - 1)
    tokens = statistics.fmean(batch_sizes)
    for unit, places in layout.places.items():
        is_packed = layout.precision is not PLAIN and (
            unit.stored_bits < 16 or (is_narrowed(unit, layout.precision) and layout.precision.scheme is not None)
        )
        main[Step.DISK] += unit.stored_bytes
        main[Step.RTN if is_packed else Step.ELEMENTWISE] += unit.num_weights
        if unit.unit.matrices[0] is model.embedding and not model.is_tied:
            continue
        reached = unit.num_groups * (1 - (1 - unit.groups_per_token / unit.num_groups) ** tokens)
        # A few tokens take a good part of the time of many, since the weight has to be read for them too.
        counted_tokens = (2 * tokens * unit.groups_per_token + reached * DECODE_TOKENS) / 3
        flops = 2 * steps * counted_tokens * unit.rows * unit.cols
        share_on_host = places.count(None) / len(places) if layout.gpu_bytes else 0
        host[Step.PACKED_DECODE if is_packed else Step.DECODE] += flops * share_on_host
        main[Step.PACKED_DECODE if is_packed else Step.DECODE] += flops * (1 - share_on_host)
        main[Step.CALL] += steps * reached * unit.group_size * _CALLS_PER_MATRIX
    mixers = [layer.mixer for layer in shape.layers]
    cache_cost = 1 if copies_its_cache(model, shape) else _READING_OVER_COPYING
    cached = sum(cache_cost * mixer.cache_values(seq_length // 2) + 3 * mixer.state_values for mixer in mixers)
    main[Step.MATMUL] += steps * tokens * seq_length * sum(m.kv_values * (1 + m.latent_size) for m in mixers)
    main[Step.ELEMENTWISE] += steps * tokens * (cached + 3 * shape.vocab_size)
    main[Step.CALL] += steps * len(shape.layers) * _CALLS_PER_LAYER
    seconds = main.seconds(model.device, layout.matmul_dtype)
    return seconds + host.seconds(torch.device("cpu"), torch.float32)
