"""A loaded model writes a batch of samples, a token a step."""

import functools
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.errors import CheckpointError, UnsupportedError, quoted
from vllm_mixedq.planner.data.calibration_prompts import KINDS, calibration_tokens
from vllm_mixedq.planner.data.prompts import held_out_prompt
from vllm_mixedq.planner.data.tokens import chat_tokens, start_tokens, text_tokens
from vllm_mixedq.planner.model.layerwise import Model

# What Transformers calls the KV cache depends on the release and the model.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@torch.no_grad()
def write_batch(
    model: Model, tokenizer: Any, *, numbers: Sequence[int], length: int, held_out: bool, advance: Callable[[], Any]
) -> Tensor:
    """Return the samples with these numbers, drawn at temperature 1. A smaller set is the start of a larger one.

    All rows advance a token a step, each reading its prompt or generating, so none is padded.
    """
    network, name = model.network, quoted(model.files.source)
    choosers = [random.Random(f"{held_out} {number}") for number in numbers]
    prompts = [_prompts(tokenizer, *own, held_out=held_out) for own in zip(numbers, choosers, strict=True)]
    configured = getattr(getattr(network, "generation_config", None), "eos_token_id", None)
    endings = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
    unread = [deque(next(own)) for own in prompts]
    columns = [[prompt.popleft() for prompt in unread]]
    cache: dict[str, Any] = {}
    device, vocab_size = model.device, len(tokenizer)
    advance()
    while len(columns) < length:
        last = torch.tensor(columns[-1], device=device)
        output = network(input_ids=last[:, None], use_cache=True, **cache)
        cache = dict([(key, output[key]) for key in _CACHE_NAMES if key in output][:1])
        if not cache:
            raise UnsupportedError(f"{name} keeps no cache, so it cannot write its own text. Give --data.")
        if len(columns) == 1:
            _preallocate(*cache.values(), length=length)
        totals = output.logits[:, -1, :vocab_size].float().softmax(-1).cumsum(-1)
        if not totals[:, -1].isfinite().all():
            raise CheckpointError(f"{name} gives NaN or infinity as it writes. Download it again.")
        draws = torch.tensor([[chooser.random()] for chooser in choosers], device=totals.device) * totals[:, -1:]
        column = torch.searchsorted(totals, draws)[:, 0].tolist()
        for row, prompt in enumerate(unread):
            if prompt:
                column[row] = prompt.popleft()
            elif column[row] in endings:
                prompt.extend(next(prompts[row]))
        columns.append(column)
        advance()
    samples = torch.tensor(columns).T.contiguous()
    if not held_out:
        _begin_half_mid_text(samples[:, len(start_tokens(tokenizer)) :], numbers)
    return samples


def _prompts(tokenizer: Any, number: int, chooser: random.Random, *, held_out: bool) -> Iterator[list[int]]:
    """Yield the tokens that begin each of a sample's documents."""
    opening = start_tokens(tokenizer)
    for document_idx in itertools.count():
        if not held_out:
            tokens = calibration_tokens(tokenizer, number, document_idx)
        elif (prompt := held_out_prompt(number, chooser)).is_chat:
            tokens = chat_tokens(tokenizer, [{"role": "user", "content": prompt.text}], awaits_answer=True)
        else:
            tokens = text_tokens(tokenizer, prompt.text)
        yield tokens if tokens[: len(opening)] == opening else opening + tokens


def _begin_half_mid_text(texts: Tensor, numbers: Sequence[int]) -> None:
    """Rotate every other text of each kind, in place.

    A window's first token becomes an attention sink, and carries most of the damage to Q, K and V. With no start token
    it can be any token at all, and not only one that begins a document.
    """
    for text, number in zip(texts, numbers, strict=True):
        if (number + number // len(KINDS)) % 2 and len(text) > 1:
            text.copy_(text.roll(random.Random(f"start {number}").randrange(1, len(text))))


def _preallocate(cache: Any, *, length: int) -> None:
    """Give a cache's ordinary layers room for `length` tokens. Otherwise each step copies all that they hold."""
    from transformers.cache_utils import DynamicLayer

    layers = getattr(cache, "layers", [])
    for layer_idx, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layers[layer_idx] = _preallocated_layer_class()(length)
            layers[layer_idx].update(layer.keys, layer.values)


@functools.cache  # so that Transformers is imported late
def _preallocated_layer_class() -> Any:
    from transformers.cache_utils import DynamicLayer

    class PreallocatedLayer(DynamicLayer):
        def __init__(self, length: int) -> None:
            super().__init__()
            self._length = length

        def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            states = key_states, value_states
            if not self.is_initialized:
                self.lazy_initialization(*states)
                self._rooms = [new.new_empty(*new.shape[:-2], self._length, new.shape[-1]) for new in states]
            start = self.get_seq_length()
            stop = start + key_states.shape[-2]
            if stop > self._length:  # a model may cache more than one entry for a token
                return super().update(*states, *args, **kwargs)
            for room, new in zip(self._rooms, states, strict=True):
                room[..., start:stop, :] = new
            self.keys, self.values = (room[..., :stop, :] for room in self._rooms)
            return self.keys, self.values

    return PreallocatedLayer
