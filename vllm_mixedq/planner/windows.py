"""Windows of tokens to calibrate or evaluate on, from a file or from the model itself."""

import bisect
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.errors import CheckpointError, printable, quoted
from vllm_mixedq.planner.own_text import own_windows
from vllm_mixedq.planner.texts import DataError, Document, read_documents, size_of
from vllm_mixedq.planner.tokens import chat_tokens, start_tokens, text_tokens

MAX_TOKENS = 1 << 24
# Of a longer text, evenly spaced pieces are tokenized.
_CHARACTERS_TO_TOKENIZE = 4 << 20
_MOST_CHARACTERS_A_TOKEN = 16
_PIECE = 1 << 15


def token_windows(
    model: str,
    data: str | Path | None,
    count: int,
    length: int,
    *,
    held_out: bool = False,
    load: Callable[[], Any] | None = None,
    trust_remote_code: bool = False,
) -> Tensor:
    """Return `[count, length]` token ids, evenly spaced over the file `data`.

    With no file the model writes them. `held_out` then picks the prompts and the seed that are kept for evaluation,
    and `load` supplies the causal LM if the text is not cached.
    """
    if count < 1 or length < 2 or count * length > MAX_TOKENS:
        raise DataError(
            f"cannot take {count} windows of {length} tokens. --windows must be at least 1, --length at least 2, "
            f"and their product at most {MAX_TOKENS:,}."
        )
    documents = None if data is None else read_documents(Path(data).expanduser())
    tokenizer = _load_tokenizer(model, length, trust_remote_code)
    if documents is None:
        return own_windows(model, tokenizer, count, length, held_out, load, trust_remote_code)
    name = printable(str(data))
    budget = max(_CHARACTERS_TO_TOKENIZE, _MOST_CHARACTERS_A_TOKEN * count * length)
    encoded = [_tokens_of(document, tokenizer, name) for document in _thinned(documents, budget)]
    return _spaced_windows(encoded, start_tokens(tokenizer), count, length, name)


def _load_tokenizer(model: str, length: int, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig, AutoTokenizer

    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code).get_text_config()
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
        # With no files, some classes make a tokenizer that knows only its special tokens.
        if not text_tokens(tokenizer, "a"):
            raise ValueError("its files are missing")
    except (OSError, ValueError) as failure:
        cause = printable(str(failure).strip().partition("\n")[0])
        raise CheckpointError(
            f"cannot load the config and tokenizer of {quoted(model)} ({cause}). Restore the model's own files."
        ) from None
    limit = getattr(config, "max_position_embeddings", None)
    if limit and length > limit:
        raise DataError(f"windows of {length} tokens are longer than the model's context. Use --length {limit}.")
    return tokenizer


def _thinned(documents: list[Document], budget: int) -> list[Document]:
    size = sum(map(size_of, documents))
    if size <= budget:
        return documents
    pieces: list[Document] = []
    for document in documents:
        if isinstance(document, str):
            pieces += (document[start : start + _PIECE] for start in range(0, len(document), _PIECE))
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
            f"({printable(str(failure))}). Correct its roles, or remove it."
        ) from None


def _spaced_windows(documents: list[list[int]], opening: list[int], count: int, length: int, name: str) -> Tensor:
    tokens = list(itertools.chain.from_iterable(documents))
    if len(tokens) < count * length:
        fix = f"use --windows {len(tokens) // length}" if len(tokens) >= length else "leave out --data"
        raise DataError(
            f"{name} is too short: it has {len(tokens):,} tokens, and {count} windows of {length} need "
            f"{count * length:,}. Give more text, or {fix}."
        )
    document_starts = [0, *itertools.accumulate(map(len, documents))]
    windows, free = [], 0
    for number in range(count):
        start = number * (len(tokens) - length) // max(1, count - 1)
        # A window begins where its document does, unless an earlier window has been there.
        beginning = document_starts[bisect.bisect(document_starts, start) - 1]
        start = beginning if beginning >= free else start
        free = start + length
        window = tokens[start:free]
        windows.append(window if window[: len(opening)] == opening else (opening + window)[:length])
    return torch.tensor(windows)
