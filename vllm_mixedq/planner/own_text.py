"""Text that the model writes itself, so that calibration and evaluation need no data."""

import contextlib
import hashlib
import json
import logging
import os
import random
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from vllm_mixedq.errors import CheckpointError, UnsupportedError, printable, quoted
from vllm_mixedq.kernels.race.table import default_folder
from vllm_mixedq.planner.model import Model
from vllm_mixedq.planner.prompts import prompt_for
from vllm_mixedq.planner.tokens import chat_tokens, start_tokens, text_tokens

FORMAT_VERSION = 1
"""Raise it when the prompts or the sampling change."""
BATCH = 32
"""Windows are written and cached this many at a time, so fewer windows are the first of more."""

_SAMPLES_OF_A_FILE, _SAMPLE_BYTES = 64, 4096
# What Transformers calls it depends on the release and the model.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_logger = logging.getLogger("vllm.mixedq")


def own_windows(
    model: str,
    tokenizer: Any,
    count: int,
    length: int,
    held_out: bool,
    load: Callable[[], Any] | None,
    trust_remote_code: bool,
) -> Tensor:
    folder = default_folder().with_name("text") / _fingerprint(model)
    purpose = "evaluation" if held_out else "calibration"
    paths = [folder / f"{purpose}-{length}-{first}.json" for first in range(0, count, BATCH)]
    batches = {path: batch for path in paths if (batch := _read(path, length)) is not None}
    if missing := [path for path in paths if path not in batches]:
        writer = load() if load else _load(model, trust_remote_code)
        interval = 0.1 if sys.stderr.isatty() else 10
        with tqdm(None, f"Writing {purpose} text", len(missing) * length, mininterval=interval) as progress:
            for path in missing:
                first = paths.index(path) * BATCH
                batches[path] = _write_batch(model, writer, tokenizer, first, length, held_out, progress.update)
                _save(path, batches[path])
    return torch.cat([batches[path] for path in paths])[:count]


@torch.no_grad()
def _write_batch(
    model: str, writer: Any, tokenizer: Any, first: int, length: int, held_out: bool, advance: Callable[[], Any]
) -> Tensor:
    """Sample at temperature 1. Windows go in step, each reading its prompt or writing, so none is padded."""
    choosers = [random.Random(f"{held_out} {first + row}") for row in range(BATCH)]
    opening = start_tokens(tokenizer)

    def prompt_tokens(row: int) -> list[int]:
        prompt = prompt_for(first + row, choosers[row], held_out)
        if prompt.is_chat:
            tokens = chat_tokens(tokenizer, [{"role": "user", "content": prompt.text}], awaits_answer=True)
        else:
            tokens = text_tokens(tokenizer, prompt.text)
        return tokens if tokens[: len(opening)] == opening else opening + tokens

    configured = getattr(getattr(writer, "generation_config", None), "eos_token_id", None)
    endings = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
    unread = [deque(prompt_tokens(row)) for row in range(BATCH)]
    columns = [[prompt.popleft() for prompt in unread]]
    cache: dict[str, Any] = {}
    device = writer.get_input_embeddings().weight.device
    advance()
    while len(columns) < length:
        last = torch.tensor(columns[-1], device=device)
        output = writer(input_ids=last[:, None], use_cache=True, **cache)
        cache = dict([(name, output[name]) for name in _CACHE_NAMES if name in output][:1])
        if not cache:
            raise UnsupportedError(f"{quoted(model)} keeps no cache, so it cannot write its own text. Give --data.")
        totals = output.logits[:, -1, : len(tokenizer)].float().softmax(-1).cumsum(-1).cpu()
        if not totals[:, -1].isfinite().all():
            raise CheckpointError(f"{quoted(model)} gives NaN or infinity as it writes. Download it again.")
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


def _load(model: str, trust_remote_code: bool) -> Any:
    writer = Model(model, trust_remote_code=trust_remote_code)
    writer.load_all()
    return writer.network


def _fingerprint(model: str) -> str:
    """Hash samples of the model's files, so that a copy shares the cache and a fine-tune in its place does not."""
    if os.path.isdir(model):
        folder = Path(model)
    else:
        from huggingface_hub import try_to_load_from_cache

        # The tokenizer was loaded, so the config is cached, in a folder that is named for its commit.
        commit = Path(str(try_to_load_from_cache(model, "config.json"))).parent.name
        return hashlib.sha256(f"{FORMAT_VERSION} {model} {commit}".encode()).hexdigest()[:24]
    digest = hashlib.sha256(str(FORMAT_VERSION).encode())
    for pattern in ("*.safetensors", "*.bin", "config.json", "tokenizer*", "chat_template*"):
        for path in sorted(filter(Path.is_file, folder.glob(pattern))):
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_OF_A_FILE)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:24]


def _read(path: Path, length: int) -> Tensor | None:
    """A file that is missing or damaged is written again."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RuntimeError):
        saved = json.loads(path.read_bytes())
        batch = torch.tensor(saved["windows"])
        if saved["version"] == FORMAT_VERSION and batch.shape == (BATCH, length) and batch.dtype == torch.int64:
            return batch
    return None


def _save(path: Path, batch: Tensor) -> None:
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps({"version": FORMAT_VERSION, "windows": batch.tolist()}))
        partial.replace(path)
    except OSError as failure:
        with contextlib.suppress(OSError):
            partial.unlink()
        _logger.warning(
            "The model's text could not be cached in %s (%s). Point VLLM_CACHE_ROOT at a folder that can be written.",
            printable(str(path.parent)),
            failure.strerror,
        )
