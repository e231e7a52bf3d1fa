"""Samples of tokens to calibrate or evaluate on, from data or from the model itself."""

import bisect
import itertools
import logging
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch import Tensor

from vllm_mixedq.errors import printable
from vllm_mixedq.planner.data.chats import Chat
from vllm_mixedq.planner.data.documents import Say, Skipped, read_documents
from vllm_mixedq.planner.data.records import Document, TokenIds
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.self_generated import generated_samples
from vllm_mixedq.planner.data.sources import DataError, DataSource
from vllm_mixedq.planner.data.tokens import ChatTemplate, load_tokenizer, start_tokens, text_tokens
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.utils.formatting import cause_of, counted

MAX_TOKENS = 1 << 24
# Of a longer text, evenly spaced pieces are tokenized.
CHARACTERS_TO_TOKENIZE = 4 << 20
_MAX_CHARACTERS_PER_TOKEN = 16
_USUAL_CHARACTERS_PER_TOKEN = 4
_MAX_PADDING_SHARE = 0.1
_PIECE_LENGTH = 1 << 15
_logger = logging.getLogger("vllm.mixedq")


def load_samples(
    model: Model,
    data: DataSource | None,
    size: SampleSize,
    *,
    held_out: bool = False,
    say: Say = _logger.info,
) -> Tensor:
    """Return `[samples, tokens]` ids, evenly spaced over `data`. `say` is told what was read, and what was not.

    With no data the model generates them. `held_out` then picks the prompts and the seed that are kept for evaluation.
    """
    count, length = size
    if count < 1 or length < 2 or count * length > MAX_TOKENS:
        raise DataError(
            f"cannot take {count} samples of {length} tokens. --num-calibration-samples must be at least 1, "
            f"--max-seq-length at least 2, and their product at most {MAX_TOKENS:,}."
        )
    documents = None if data is None else read_documents(data, say)
    tokenizer = load_tokenizer(model.files)
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit and length > limit:
        raise DataError(
            f"samples of {length} tokens are longer than the model's context. Use --max-seq-length {limit}."
        )
    if documents is None:
        return generated_samples(model, tokenizer, size, held_out=held_out, say=say)
    name = printable(str(data))
    budget = max(CHARACTERS_TO_TOKENIZE, _MAX_CHARACTERS_PER_TOKEN * count * length)
    _check_ids([one for one in documents if isinstance(one, TokenIds)], model.config.vocab_size, tokenizer, say)
    encoded = _encoded(_thinned(documents, budget), tokenizer, say)
    return _spaced_samples(encoded, start_tokens(tokenizer), size, name)


def _check_ids(documents: list[TokenIds], vocab_size: int, tokenizer: Any, say: Say) -> None:
    """Raise if an id is outside the vocabulary, and warn if padding is left among them."""
    total = padding = 0
    for document in documents:
        ids = numpy.asarray(document.ids)
        if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
            raise DataError(
                f"{document.where}: the token id {outside[0]} is outside the model's vocabulary of {vocab_size:,}. "
                "Tokenize the text with this model's tokenizer, or give the text itself."
            )
        total += len(ids)
        padding += int((ids == tokenizer.pad_token_id).sum())
    if padding > _MAX_PADDING_SHARE * total:
        say(f"{padding / total:.0%} of the token ids are the padding token. Add an `attention_mask` to drop them.")


def _thinned(documents: list[Document], budget: int) -> list[Document]:
    """Return evenly spaced pieces of the documents, with about `budget` characters in all."""
    size = sum(map(_num_characters, documents))
    if size <= budget:
        return documents
    pieces: list[Document] = []
    for one in documents:
        if isinstance(one, str):
            pieces += (one[start : start + _PIECE_LENGTH] for start in range(0, len(one), _PIECE_LENGTH))
        elif isinstance(one, TokenIds):
            starts = range(0, len(one.ids), _PIECE_LENGTH)
            pieces += (replace(one, ids=one.ids[start : start + _PIECE_LENGTH]) for start in starts)
        else:
            pieces.append(one)
    return pieces[:: size // budget]


def _num_characters(document: Document) -> int:
    if isinstance(document, TokenIds):
        return _USUAL_CHARACTERS_PER_TOKEN * len(document.ids)
    return document.num_characters if isinstance(document, Chat) else len(document)


def _encoded(documents: list[Document], tokenizer: Any, say: Say) -> list[list[int]]:
    """Return each document's tokens, but for the chats that the template refuses."""
    template, refused = ChatTemplate(tokenizer), Skipped()
    lost: Counter[str] = Counter()
    encoded = []
    for document in documents:
        if not isinstance(document, Chat):
            encoded.append(text_tokens(tokenizer, document) if isinstance(document, str) else document.ids.tolist())
            continue
        try:
            encoded.append(template.tokens(document))
            lost.update(template.left_out_of(document))
        except Exception as failure:  # a template is a program, and may raise anything
            refused.add(
                f"{document.where}: the model's chat template refuses this chat ({cause_of(failure)}). "
                "Correct its roles, or remove it."
            )
    refused.report(len(encoded), "record", say)
    for part, count in lost.items():
        say(f"The model's chat template has no place for the {part} of {counted(count, 'chat')}.")
    return encoded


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
