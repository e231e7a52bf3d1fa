"""Text that the model writes itself, so that calibration and evaluation need no data."""

import contextlib
import logging
import random
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.errors import CheckpointError, MixedqError, UnsupportedError, printable, quoted
from vllm_mixedq.planner.data.prompts import prompt_for
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.tokens import chat_tokens, start_tokens, text_tokens
from vllm_mixedq.planner.model import memory
from vllm_mixedq.planner.model.fingerprint import text_fingerprint
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.utils.cache import cache_folder, read_entry, write_entry
from vllm_mixedq.utils.formatting import cause_of, format_bytes
from vllm_mixedq.utils.progress import progress_bar

FORMAT_VERSION = 1
"""Raise it when the prompts or the sampling change."""
BATCH_SIZE = 32
"""Samples are generated and cached this many at a time, so a smaller set is the start of a larger one."""

# What Transformers calls the KV cache depends on the release and the model.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_SAMPLES_KEY = "windows"
_logger = logging.getLogger("vllm.mixedq")


def generated_samples(model: Model, tokenizer: Any, size: SampleSize, *, held_out: bool) -> Tensor:
    """Return `[samples, tokens]` ids that the model generated, from the cache where they are there."""
    count, length = size
    folder = cache_folder("text") / text_fingerprint(model.files, FORMAT_VERSION)
    purpose = "evaluation" if held_out else "calibration"
    paths = {first: folder / f"{purpose}-{length}-{first}.json" for first in range(0, count, BATCH_SIZE)}
    batches = {first: batch for first, path in paths.items() if (batch := _read(path, length)) is not None}
    if missing := [first for first in paths if first not in batches]:
        whole = _load_whole(model)
        with progress_bar(f"Writing {purpose} text", unit="step", total=len(missing) * length) as progress:
            for first in missing:
                batches[first] = _generate_batch(
                    whole, tokenizer, first=first, length=length, held_out=held_out, advance=progress.update
                )
                _save(paths[first], batches[first])
    return torch.cat([batches[first] for first in paths])[:count]


@torch.no_grad()
def _generate_batch(
    model: Model, tokenizer: Any, *, first: int, length: int, held_out: bool, advance: Callable[[], Any]
) -> Tensor:
    """Return the batch of samples that starts at number `first`, drawn at temperature 1.

    All rows advance a token a step, each reading its prompt or generating, so none is padded.
    """
    network, name = model.network, quoted(model.files.source)
    choosers = [random.Random(f"{held_out} {first + row}") for row in range(BATCH_SIZE)]
    opening = start_tokens(tokenizer)

    def prompt_tokens(row: int) -> list[int]:
        prompt = prompt_for(first + row, choosers[row], held_out)
        if prompt.is_chat:
            tokens = chat_tokens(tokenizer, [{"role": "user", "content": prompt.text}], awaits_answer=True)
        else:
            tokens = text_tokens(tokenizer, prompt.text)
        return tokens if tokens[: len(opening)] == opening else opening + tokens

    configured = getattr(getattr(network, "generation_config", None), "eos_token_id", None)
    endings = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
    unread = [deque(prompt_tokens(row)) for row in range(BATCH_SIZE)]
    columns = [[prompt.popleft() for prompt in unread]]
    cache: dict[str, Any] = {}
    device = network.get_input_embeddings().weight.device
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
    return torch.tensor(columns).T.contiguous()


def _load_whole(model: Model) -> Model:
    """Return a copy of the model with every layer loaded as it is stored."""
    needs, free = memory.memory_needs(model, 0), memory.free_memory(model.device)
    if needs.full > (free.accelerators or [free.host])[0]:
        raise MixedqError(
            f"{quoted(model.files.source)} must fit on one device to write its own text, and its "
            f"{format_bytes(needs.full, unit='GiB')} do not. Give a file of text as --data."
        )
    whole = Model(model.files, model.dtype, model.device)
    whole.load_all()
    return whole


def _read(path: Path, length: int) -> Tensor | None:
    """Return a cached batch, or None if its file is missing or damaged."""
    entry = read_entry(path, version=FORMAT_VERSION) or {}
    with contextlib.suppress(ValueError, TypeError, KeyError, RuntimeError):
        batch = torch.tensor(entry[_SAMPLES_KEY])
        if batch.shape == (BATCH_SIZE, length) and batch.dtype == torch.int64:
            return batch
    return None


def _save(path: Path, batch: Tensor) -> None:
    try:
        write_entry(path, {_SAMPLES_KEY: batch.tolist()}, version=FORMAT_VERSION)
    except OSError as failure:
        _logger.warning(
            "The model's text could not be cached in %s (%s). Point VLLM_CACHE_ROOT at a folder that can be written.",
            printable(str(path.parent)),
            cause_of(failure),
        )
