"""How far a quantized model's predictions are from its base model's."""

import dataclasses
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.errors import CheckpointError, MixedqError, quoted
from vllm_mixedq.kernels.machine import local_device
from vllm_mixedq.planner import memory, sizes
from vllm_mixedq.planner.model import Batch, Model
from vllm_mixedq.planner.progress import with_progress
from vllm_mixedq.planner.windows import token_windows
from vllm_mixedq.recipes.parsing import RecipeSource, load_recipe
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.schemes.targets import Target, parse_target

_TOKENS_A_BATCH = 1024
_LOGITS_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class Evaluation:
    kl: float
    """KL(base || quantized) in nats, averaged over every position that has a next token."""
    kl_se: float | None
    """Its standard error over windows. One window has none."""
    top1: float
    """The share of positions at which both models' likeliest token is the same."""
    ppl: float
    base_ppl: float
    bits: float
    total_bytes: int
    target: str
    tokens: int
    kl_windows: list[float]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def evaluate(
    model: str | os.PathLike[str],
    recipe: RecipeSource = None,
    *,
    base: str | os.PathLike[str] | None = None,
    target: str | None = None,
    data: str | os.PathLike[str] | None = None,
    windows: int = 16,
    length: int = 512,
    trust_remote_code: bool = False,
) -> Evaluation:
    """Compare `model`, as the engine would serve it on `target`, with `base`: by default, `model` as stored."""
    loaded = load_recipe(recipe)
    chosen = target_of(target, loaded)
    quantized = Model(model, trust_remote_code=trust_remote_code)
    resolver = quantized.resolver(loaded, chosen)
    quantized.plans = quantized.resolve(resolver)
    warnings = [*map(str, resolver.usage.unused()), *resolver.widening_warnings()]
    if base is None and any(plans[0].storage for plans in quantized.stored.values()):
        if recipe is None:
            raise MixedqError(
                f"{quoted(model)} is already quantized, so it cannot be its own base. Give the 16-bit model as --base."
            )
        warnings.append("the base is the quantized checkpoint as stored. Give the 16-bit model as --base.")
    reference = Model(model if base is None else base, trust_remote_code=trust_remote_code)
    if reference.head.rows != quantized.head.rows:
        raise MixedqError(
            f"{quoted(base)} has {reference.head.rows} tokens and {quoted(model)} has {quantized.head.rows}, "
            "so their predictions cannot be compared. Give as --base the model that was quantized."
        )
    tokens = windows_for(reference, data, windows, length, held_out=True)
    base_hidden = last_hidden_states(reference, tokens, "Running the base model")
    hidden = last_hidden_states(quantized, tokens, "Running the quantized model")
    with reference.loaded(None), quantized.loaded(None):
        rows = [
            _compare(reference, quantized, *(whole[number] for whole in (tokens, base_hidden, hidden)))
            for number in with_progress(range(len(tokens)), "Comparing", "window")
        ]
    kl, top1, loss, base_loss = torch.stack(rows).double().cpu().T
    return Evaluation(
        kl=kl.mean().item(),
        kl_se=kl.std().item() / math.sqrt(len(kl)) if len(kl) > 1 else None,
        top1=top1.mean().item(),
        ppl=loss.mean().exp().item(),
        base_ppl=base_loss.mean().exp().item(),
        bits=sizes.bits_per_weight(quantized, quantized.plans),
        total_bytes=sizes.total_bytes(quantized, quantized.plans),
        target=chosen.name,
        tokens=tokens[:, 1:].numel(),
        kl_windows=kl.tolist(),
        warnings=warnings,
    )


def target_of(name: str | None, recipe: Recipe) -> Target:
    return parse_target(name) if name is not None else recipe.target or local_device()


def windows_for(
    model: Model, data: str | os.PathLike[str] | None, count: int, length: int, *, held_out: bool = False
) -> Tensor:
    """Return windows of the file `data`, or of the model's own text."""

    def load() -> Any:
        needs, free = memory.needs_of(model, 0), memory.free_memory(model.device)
        if needs.full > (free.accelerators or [free.host])[0]:
            raise MixedqError(
                f"{quoted(model.files.source)} must fit on one device to write its own text, and its "
                f"{needs.full / 2**30:.1f} GiB do not. Give a file of text as --data."
            )
        writer = Model(model.files.source, model.dtype, model.device, model.trust_remote_code)
        writer.load_all()
        return writer.network

    path, trusts = None if data is None else os.fspath(data), model.trust_remote_code
    return token_windows(
        model.files.source, path, count, length, held_out=held_out, load=load, trust_remote_code=trusts
    )


def start_batches(model: Model, tokens: Tensor) -> list[Batch]:
    with model.loaded(None):
        return [model.start(part) for part in tokens.split(max(1, _TOKENS_A_BATCH // tokens.shape[1]))]


def require_finite_states(model: Model, values: Tensor, where: str) -> None:
    if not values.isfinite().all():
        raise CheckpointError(
            f"the loss of {quoted(model.files.source)} is not finite: NaN or infinity first appears in {where}. "
            "The checkpoint is damaged, or its activations overflow. Download it again."
        )


@torch.no_grad()
def last_hidden_states(model: Model, tokens: Tensor, label: str) -> Tensor:
    batches = start_batches(model, tokens)
    for block in with_progress(range(len(model.layers)), label):
        with model.loaded(block):
            for batch in batches:
                batch.hidden = model.run(block, batch)
                require_finite_states(model, batch.hidden, f"decoder layer {block}")
    return torch.cat([batch.hidden for batch in batches])


def token_runs(model: Model, count: int) -> Iterator[slice]:
    """Yield runs of positions whose logits are small enough to hold."""
    step = max(32, _LOGITS_AT_ONCE // model.head.rows)
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def log_probabilities(model: Model, hidden: Tensor) -> Tensor:
    logits = model.logits(hidden).float()
    require_finite_states(model, logits.detach().amax(-1), "the output head")
    return logits.log_softmax(-1)


@torch.no_grad()
def _compare(base: Model, model: Model, tokens: Tensor, base_hidden: Tensor, hidden: Tensor) -> Tensor:
    """Return one window's mean KL, agreement, loss and base loss."""
    sums = []
    for run in token_runs(model, len(tokens) - 1):
        log_p, log_q = log_probabilities(base, base_hidden[run]), log_probabilities(model, hidden[run])
        following = tokens[1:][run, None].to(log_p.device)
        agreements = (log_p.argmax(-1) == log_q.argmax(-1)).sum()
        losses = [-values.gather(1, following).sum() for values in (log_q, log_p)]
        # A token that the model masks has no probability, and adds nothing.
        kl = log_q.neg_().add_(log_p).mul_(log_p.exp_()).nansum()
        sums.append(torch.stack([kl, agreements, *losses]))
    return torch.stack(sums).sum(0) / (len(tokens) - 1)
