"""The sampler's ops. `logits` is `[batch, vocabulary]`, and `rows` maps the batch to per-request tables."""

import math

import numpy as np
import torch
from torch import Tensor

# A nucleus is usually far smaller than the vocabulary, so the search for it starts with this many tokens.
FIRST_NUCLEUS_GUESS = 256


def gumbel_sample(
    logits: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Draw one token per request as the argmax of its logits plus Gumbel noise, which is always float64.

    The noise is a function of the request's seed and position alone, so neither the rest of the batch nor a
    preemption changes a draw.
    """
    tokens = []
    for scores, row, position in zip(logits.float().numpy(), rows.tolist(), positions.tolist(), strict=True):
        temperature = temperatures[row].item()
        if temperature != 0:
            generator = np.random.default_rng([int(seeds[row]) % 2**64, position])
            noise = -np.log(generator.standard_exponential(len(scores)))
            scores = (scores / temperature if apply_temperature else scores) + noise
        tokens.append(scores.argmax())
    return torch.tensor(tokens, dtype=torch.int64)


def apply_logit_bias(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed_ids: Tensor,
    num_biased: Tensor,
    biased_ids: Tensor,
    biases: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    is_structured: Tensor,
    stop_ids: Tensor,
    any_is_structured: bool,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens`, in that order and in place."""
    for scores, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=True):
        if count := int(num_allowed[row]):
            allowed = allowed_ids[row, :count]
            kept = scores[allowed]
            scores.fill_(-math.inf)
            scores[allowed] = kept
        if count := int(num_biased[row]):
            scores[biased_ids[row, :count]] += biases[row, :count]
        if (count := int(num_stops[row])) and position + 1 < min_lens[row]:
            stops = stop_ids[row, :count]
            stops = stops[(stops >= 0) & (stops < len(scores))]
            kept = scores[stops]
            scores[stops] = -math.inf
            # A finished grammar allows nothing but a stop, and it outranks `min_tokens`.
            if is_structured[row] and scores.max() == -math.inf:
                scores[stops] = kept


def apply_top_k_top_p(
    logits: Tensor, top_k: Tensor | None, top_p: Tensor | None, has_topp_only_rows: bool = True
) -> Tensor:
    """Mask, in place, all but the best `k` tokens, then all but the fewest of those that have mass `p`."""
    vocab_size = logits.shape[1]
    if top_k is not None:
        for scores, k in zip(logits, top_k.tolist(), strict=True):
            if k < vocab_size:
                scores.masked_fill_(scores < scores.topk(k).values[-1], -math.inf)
    if top_p is not None:
        for scores, p in zip(logits, top_p.tolist(), strict=True):
            if p < 1:
                nucleus = _nucleus(scores, p)
                kept = scores[nucleus]
                scores.fill_(-math.inf)
                scores[nucleus] = kept
    return logits


def _nucleus(scores: Tensor, mass: float) -> Tensor:
    probabilities = scores.softmax(0, dtype=torch.float32)
    size = FIRST_NUCLEUS_GUESS
    while True:
        best = probabilities.topk(min(size, len(scores)))
        totals = best.values.cumsum(0)
        if totals[-1] >= mass or size >= len(scores):
            return best.indices[: int((totals < mass).sum()) + 1]
        size *= 16
