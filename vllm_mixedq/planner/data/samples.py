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
from vllm_mixedq.planner.data.sources import CalibrationData, DataError, DataSource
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
    at_most: bool = False,
    say: Say = _logger.info,
    warn: Say = _logger.warning,
) -> Tensor:
    """Return `[samples, tokens]` ids, evenly spaced over `data`. `say` is told what was read, and what was not.

    With no data the model generates them. `held_out` then picks the prompts and the seed that are kept for evaluation.
    With `at_most`, data that is too short gives fewer samples, or one shorter one, and a warning.
    """
    count, length = size
    if count < 1 or length < 2 or count * length > MAX_TOKENS:
        raise DataError(
            f"cannot take {count} samples of {length} tokens. --num-calibration-samples must be at least 1, "
            f"--max-seq-length at least 2, and their product at most {MAX_TOKENS:,}."
        )
    mix = data if isinstance(data, CalibrationData) else None
    documents = None if data is None else read_documents(mix.source if mix else data, say)
    tokenizer = load_tokenizer(model.files)
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit and length > limit:
        raise DataError(
            f"samples of {length} tokens are longer than the model's context. Use --max-seq-length {limit}."
        )
    if documents is None:
        return generated_samples(model, tokenizer, size, held_out=held_out, say=say)
    name, num_own = printable(str(data)), mix.num_own(count) if mix else 0
    if num_own == count:
        warn(f"--blend leaves no sample for {name}. Give a smaller share.")
        return generated_samples(model, tokenizer, size, held_out=held_out, say=say)
    budget = max(CHARACTERS_TO_TOKENIZE, _MAX_CHARACTERS_PER_TOKEN * count * length)
    _check_ids([one for one in documents if isinstance(one, TokenIds)], model.config.vocab_size, tokenizer, say)
    encoded = _encoded(_thinned(documents, budget), tokenizer, say)
    opening, wanted = start_tokens(tokenizer), SampleSize(count - num_own, length)
    num_tokens = sum(map(len, encoded))
    if num_tokens < 2:
        raise DataError(
            f"{name} is too short: it has {counted(num_tokens, 'token')}. Give more text, or leave out --data."
        )
    is_short = num_tokens < wanted.num_samples * length
    if is_short and not at_most:
        raise DataError(_too_short(name, num_tokens, wanted, is_blended=bool(num_own)))
    if is_short:
        wanted = SampleSize(max(1, num_tokens // length), length)
    samples = _spaced_samples(encoded, opening, wanted)
    if is_short:
        fix = "Give more text, or a larger --blend." if num_own else "Give more text, or add --blend."
        warn(
            f"{name} has only {num_tokens:,} tokens, so it gives {SampleSize(*samples.shape)} in place of "
            f"{count - num_own} x {length}. Little text may calibrate badly. {fix}"
        )
    elif mix and mix.blend is None and not held_out:
        say("If the model will also see other kinds of text, --blend adds its own to this.")
    if not num_own:
        return samples
    own = generated_samples(model, tokenizer, SampleSize(num_own, length), held_out=held_out, say=say)
    return _interleaved(samples, own)


def _too_short(name: str, num_tokens: int, size: SampleSize, *, is_blended: bool) -> str:
    count, length = size
    fix = "use a larger --blend" if is_blended else f"use --num-calibration-samples {num_tokens // length}"
    return (
        f"{name} is too short: it has {num_tokens:,} tokens, and {count} samples of {length} need "
        f"{count * length:,}. Give more text, or {fix if num_tokens >= length else 'leave out --data'}."
    )


def _interleaved(given: Tensor, own: Tensor) -> Tensor:
    """Return both sets of samples, each spread evenly and in its order. A short given one goes on with own text."""
    given = torch.cat([given, own[-1:, given.shape[1] :].expand(len(given), -1)], 1)
    places = torch.cat([(torch.arange(len(part), dtype=torch.float64) + 0.5) / len(part) for part in (given, own)])
    return torch.cat([given, own])[places.argsort(stable=True)]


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


def _spaced_samples(documents: list[list[int]], opening: list[int], size: SampleSize) -> Tensor:
    """Cut evenly spaced samples from the joined documents, and start each with the tokens `opening`."""
    count, length = size
    tokens = list(itertools.chain.from_iterable(documents))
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
