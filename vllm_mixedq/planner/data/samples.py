"""Samples of tokens to calibrate or evaluate on, from a file or from the model itself."""

import bisect
import itertools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.errors import printable, quoted
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.self_generated import generated_samples
from vllm_mixedq.planner.data.texts import DataError, Document, read_documents, size_of
from vllm_mixedq.planner.data.tokens import chat_tokens, load_tokenizer, start_tokens, text_tokens
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.utils.formatting import cause_of

MAX_TOKENS = 1 << 24
# Of a longer text, evenly spaced pieces are tokenized.
_CHARACTERS_TO_TOKENIZE = 4 << 20
_MAX_CHARACTERS_PER_TOKEN = 16
_PIECE_LENGTH = 1 << 15
_logger = logging.getLogger("vllm.mixedq")


def load_samples(
    model: Model,
    data: str | os.PathLike[str] | None,
    size: SampleSize,
    *,
    held_out: bool = False,
    say: Callable[[str], None] = _logger.info,
) -> Tensor:
    """Return `[samples, tokens]` ids, evenly spaced over the file `data`.

    With no file the model generates them. `held_out` then picks the prompts and the seed that are kept for evaluation.
    """
    count, length = size
    if count < 1 or length < 2 or count * length > MAX_TOKENS:
        raise DataError(
            f"cannot take {count} samples of {length} tokens. --num-calibration-samples must be at least 1, "
            f"--max-seq-length at least 2, and their product at most {MAX_TOKENS:,}."
        )
    documents = None if data is None else read_documents(Path(data).expanduser())
    tokenizer = load_tokenizer(model.files)
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit and length > limit:
        raise DataError(
            f"samples of {length} tokens are longer than the model's context. Use --max-seq-length {limit}."
        )
    if documents is None:
        return generated_samples(model, tokenizer, size, held_out=held_out)
    name = printable(str(data))
    budget = max(_CHARACTERS_TO_TOKENIZE, _MAX_CHARACTERS_PER_TOKEN * count * length)
    encoded = [_tokens_of(document, tokenizer, name) for document in _thinned(documents, budget)]
    return _spaced_samples(encoded, start_tokens(tokenizer), size, name)


def _thinned(documents: list[Document], budget: int) -> list[Document]:
    """Return evenly spaced pieces of the documents, with about `budget` characters in all."""
    size = sum(map(size_of, documents))
    if size <= budget:
        return documents
    pieces: list[Document] = []
    for document in documents:
        if isinstance(document, str):
            pieces += (document[start : start + _PIECE_LENGTH] for start in range(0, len(document), _PIECE_LENGTH))
        else:
            pieces.append(document)
    return pieces[:: size // budget]


def _tokens_of(document: Document, tokenizer: Any, name: str) -> list[int]:
    if isinstance(document, str):
        return text_tokens(tokenizer, document)
    from jinja2 import TemplateError

    try:
        return chat_tokens(tokenizer, document)
    except TemplateError as failure:
        raise DataError(
            f"{name}: the model's chat template refuses the chat that starts {quoted(document[0]['content'], 40)} "
            f"({cause_of(failure)}). Correct its roles, or remove it."
        ) from None


def _spaced_samples(documents: list[list[int]], opening: list[int], size: SampleSize, name: str) -> Tensor:
    """Cut evenly spaced samples from the joined documents, and start each with the tokens `opening`."""
    count, length = size
    tokens = list(itertools.chain.from_iterable(documents))
    if len(tokens) < count * length:
        fix = f"use --num-calibration-samples {len(tokens) // length}" if len(tokens) >= length else "leave out --data"
        raise DataError(
            f"{name} is too short: it has {len(tokens):,} tokens, and {count} samples of {length} need "
            f"{count * length:,}. Give more text, or {fix}."
        )
    document_starts = [0, *itertools.accumulate(map(len, documents))]
    samples, free = [], 0
    for number in range(count):
        start = number * (len(tokens) - length) // max(1, count - 1)
        # A sample begins where its document does, unless an earlier sample has been there.
        beginning = document_starts[bisect.bisect(document_starts, start) - 1]
        start = beginning if beginning >= free else start
        free = start + length
        sample = tokens[start:free]
        samples.append(sample if sample[: len(opening)] == opening else (opening + sample)[:length])
    return torch.tensor(samples)
