"""How far a quantized model's predictions are from its base model's."""

import dataclasses
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.errors import MixedqError, quoted
from vllm_mixedq.kernels.machine import detect_target
from vllm_mixedq.planner.data.sample_size import EVAL_SAMPLES
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.model import sizes
from vllm_mixedq.planner.model.forward import (
    last_hidden_states,
    log_probabilities,
    position_slices,
)
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.outline import rule_warnings
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.recipes.kv_cache import cache_setting
from vllm_mixedq.recipes.parsing import RecipeSource, load_recipe
from vllm_mixedq.schemes.deployment import read_target
from vllm_mixedq.schemes.kv_cache import NONE
from vllm_mixedq.utils import extras
from vllm_mixedq.utils.messages import Messages
from vllm_mixedq.utils.progress import with_progress


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`."""

    kl: float
    """KL(base || quantized) in nats, averaged over every position that has a next token."""
    kl_se: float | None
    """Its standard error over samples. One sample has none."""
    top1: float
    """The share of positions at which both models' likeliest token is the same."""
    ppl: float
    base_ppl: float
    bits: float
    total_bytes: int
    target: str
    tokens: int
    kl_windows: list[float]
    """The KL of each sample."""
    warnings: list[str]
    kv_cache: str | dict[str, str] = NONE
    """The cache types that were applied, as a recipe writes them."""

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def evaluate(
    model: str | os.PathLike[str],
    recipe: RecipeSource = None,
    *,
    base: str | os.PathLike[str] | None = None,
    target: str | None = None,
    gpu: str | None = None,
    data: str | os.PathLike[str] | None = None,
    num_calibration_samples: int | None = None,
    max_seq_length: int | None = None,
    windows: int | None = None,
    length: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    say: Callable[[str], None] | None = None,
) -> Evaluation:
    """Compare `model`, as the engine would serve it on `target`, with `base`: by default, `model` as stored.

    `revision` is that of `model`. Notes and warnings go to `say`, or the log.
    `windows` and `length` are other names for `num_calibration_samples` and `max_seq_length`.
    """
    sample_size = EVAL_SAMPLES.overridden(
        num_calibration_samples=num_calibration_samples, max_seq_length=max_seq_length, windows=windows, length=length
    )
    loaded = load_recipe(recipe)
    chosen = read_target(gpu=gpu, target=target) or loaded.target or detect_target()
    extras.require("accelerate")
    files = ModelFiles(model, revision=revision, trust_remote_code=trust_remote_code)
    quantized = Model(files)
    resolver = quantized.resolver(loaded, chosen)
    quantized.plans, quantized.cache_types = quantized.resolve(resolver), quantized.resolve_cache(resolver)
    messages = Messages(say)
    messages.warn(*rule_warnings(resolver), *resolver.warnings(), *quantized.warnings())
    if base is None and any(plans[0].storage for plans in quantized.stored.values()):
        if recipe is None:
            raise MixedqError(
                f"{quoted(model)} is already quantized, so it cannot be its own base. "
                "Give the 16-bit model as --base, or the one that it was made from, or give a --recipe to measure."
            )
        messages.warn(
            "the base is the quantized checkpoint as stored. Give the 16-bit model as --base, if there is one."
        )
    reference = Model(files if base is None else ModelFiles(base, trust_remote_code=trust_remote_code))
    if reference.head.rows != quantized.head.rows:
        raise MixedqError(
            f"{quoted(base)} has {reference.head.rows} tokens and {quoted(model)} has {quantized.head.rows}, "
            "so their predictions cannot be compared. Give as --base the model that was quantized."
        )
    tokens = load_samples(reference, data, sample_size, held_out=True, say=messages.say)
    base_hidden = last_hidden_states(reference, tokens, "Running the base model")
    kl, top1, loss, base_loss = compare(reference, quantized, tokens, base_hidden)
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
        warnings=messages.warnings,
        kv_cache=cache_setting(quantized.cache_types) if quantized.cache_types else NONE,
    )


def compare(reference: Model, quantized: Model, tokens: Tensor, base_hidden: Tensor) -> Tensor:
    """Return four rows with a value for each sample: its KL, agreement, loss and base loss."""
    hidden = last_hidden_states(quantized, tokens, "Running the quantized model")
    with reference.loaded(None), quantized.loaded(None):
        rows = [
            _compare(
                reference, quantized, tokens=tokens[number], base_hidden=base_hidden[number], hidden=hidden[number]
            )
            for number in with_progress(range(len(tokens)), "Comparing", "sample")
        ]
    return torch.stack(rows).double().cpu().T


@torch.no_grad()
def _compare(base: Model, model: Model, *, tokens: Tensor, base_hidden: Tensor, hidden: Tensor) -> Tensor:
    """Return one sample's mean KL, agreement, loss and base loss."""
    sums = []
    for run in position_slices(model, len(tokens) - 1):
        log_p, log_q = log_probabilities(base, base_hidden[run]), log_probabilities(model, hidden[run])
        following = tokens[1:][run, None].to(log_p.device)
        agreements = (log_p.argmax(-1) == log_q.argmax(-1)).sum()
        losses = [-values.gather(1, following).sum() for values in (log_q, log_p)]
        # A token that the model masks has no probability, and adds nothing.
        kl = log_q.neg_().add_(log_p).mul_(log_p.exp_()).nansum()
        sums.append(torch.stack([kl, agreements, *losses]))
    return torch.stack(sums).sum(0) / (len(tokens) - 1)
