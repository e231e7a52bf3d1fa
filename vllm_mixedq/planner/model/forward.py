"""Forward passes of a layerwise model over calibration samples, in bounded memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_mixedq.errors import CheckpointError, quoted
from vllm_mixedq.planner.model.calls import SampleBatch
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.utils.progress import with_progress

TOKENS_PER_BATCH = 1024
MAX_LOGITS_AT_ONCE = 1 << 23


class NonFiniteError(CheckpointError):
    """Activations or gradients hold NaN or infinity."""


def start_batches(model: Model, tokens: Tensor, tokens_per_batch: int = 0) -> list[SampleBatch]:
    """Embed `[samples, tokens]` ids, in batches that are ready for the first decoder layer."""
    first, *others = tokens.split(max(1, (tokens_per_batch or TOKENS_PER_BATCH) // tokens.shape[1]))
    with model.loaded(None):
        batch = model.start(first)
        return [batch, *(model.start(part).sharing_with(batch) for part in others)]


def require_finite_states(model: Model, values: Tensor, where: str) -> None:
    """Raise if activations or gradients hold NaN or infinity. `where` names the place in the model."""
    if not values.isfinite().all():
        raise NonFiniteError(
            f"the loss of {quoted(model.files.source)} is not finite: NaN or infinity first appears in {where}. "
            "The checkpoint is damaged, or its activations overflow. Download it again."
        )


def advance_all(model: Model, layer_idx: int, batches: list[SampleBatch]) -> None:
    """Replace each batch with what a loaded layer makes of it."""
    for number, batch in enumerate(batches):
        batches[number] = model.advance(layer_idx, batch)
        require_finite_states(model, batches[number].hidden, f"decoder layer {layer_idx}")


@torch.no_grad()
def last_hidden_states(model: Model, tokens: Tensor, label: str) -> Tensor:
    """Return the last decoder layer's output for each sample, holding one layer at a time."""
    batches = start_batches(model, tokens)
    for layer_idx in with_progress(range(len(model.layers)), label):
        with model.loaded(layer_idx):
            advance_all(model, layer_idx, batches)
    return torch.cat([batch.hidden for batch in batches])


def position_slices(model: Model, count: int) -> Iterator[slice]:
    """Yield slices of `count` positions, each of whose logits are small enough to hold."""
    step = max(32, MAX_LOGITS_AT_ONCE // model.head.rows)
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def log_probabilities(model: Model, hidden: Tensor) -> Tensor:
    """Return float32 log-probabilities, given the last decoder layer's output."""
    logits = model.logits(hidden).float()
    require_finite_states(model, logits.detach().amax(-1), "the output head")
    return logits.log_softmax(-1)
