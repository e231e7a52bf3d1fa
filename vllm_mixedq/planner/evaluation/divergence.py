"""Run several models beside one pass of their base, and compare their predictions at every position."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.planner.model.forward import last_hidden_states, log_probabilities, position_slices
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.utils.progress import with_progress

# More text than this goes through the models in several runs, each of which reads the weights again.
MAX_HIDDEN_BYTES = 1 << 30


class Divergence(NamedTuple):
    """A model's predictions beside its base's, as `[samples, tokens - 1]` on the CPU."""

    kl: Tensor
    agrees: Tensor
    """1 where both models' likeliest token is the same."""
    loss: Tensor
    base_loss: Tensor

    def kl_windows(self) -> list[float]:
        return self.kl.double().mean(1).tolist()


def measure(base: Model, models: Sequence[tuple[str, Model]], tokens: Tensor) -> list[Divergence]:
    """Return each named model's divergence on `[samples, tokens]` ids. The base's layers see each sample once."""
    sample_bytes = tokens.shape[1] * base.embedding.cols * base.dtype.itemsize
    found: list[list[Divergence]] = [[] for _ in models]
    for part in tokens.split(max(1, MAX_HIDDEN_BYTES // sample_bytes)):
        base_hidden = last_hidden_states(base, part, "Running the base model")
        for own, (name, model) in zip(found, models, strict=True):
            hidden = last_hidden_states(model, part, f"Running {name}")
            own.append(at_the_head(base, model, tokens=part, base_hidden=base_hidden, hidden=hidden))
            del hidden
    return [Divergence(*map(torch.cat, zip(*parts, strict=True))) for parts in found]


@torch.no_grad()
def at_the_head(base: Model, model: Model, *, tokens: Tensor, base_hidden: Tensor, hidden: Tensor) -> Divergence:
    """Return the divergence, given each model's last decoder layer's output."""
    result = Divergence(*torch.empty(4, len(tokens), tokens.shape[1] - 1))
    with base.loaded(None), model.loaded(None):
        for number in with_progress(range(len(tokens)), "Comparing", "sample"):
            for run in position_slices(model, tokens.shape[1] - 1):
                log_p = log_probabilities(base, base_hidden[number, run])
                log_q = log_probabilities(model, hidden[number, run])
                following = tokens[number, 1:][run, None].to(log_p.device)
                result.agrees[number, run] = log_p.argmax(-1) == log_q.argmax(-1)
                result.loss[number, run] = -log_q.gather(1, following)[:, 0]
                result.base_loss[number, run] = -log_p.gather(1, following)[:, 0]
                # A token that the model masks has no probability, and adds nothing.
                result.kl[number, run] = log_q.neg_().add_(log_p).mul_(log_p.exp_()).nansum(-1)
    return result
