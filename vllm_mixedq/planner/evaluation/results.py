"""What `evaluate` and `compare` return, and the statistics in it."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_mixedq.schemes.kv_cache import NONE


@dataclass(frozen=True)
class Subset:
    """The KL of some of the predictions: one kind of text, or one band of positions. The fields are `Evaluation`'s."""

    kl: float
    kl_se: float | None
    kl_windows: list[float]
    ratio: float | None
    ratio_se: float | None

    @staticmethod
    def of(windows: Sequence[float], first: Sequence[float] | None) -> "Subset":
        """Return the statistics of each sample's KL. `first` has the same samples' KL in the row to divide by."""
        ratio, ratio_se = (None, None) if first is None else paired_ratio(windows, first)
        return Subset(statistics.fmean(windows), standard_error(windows), list(windows), ratio, ratio_se)


@dataclass(frozen=True)
class WorstToken:
    """The prediction with the greatest KL. Samples and positions count from 0."""

    kl: float
    kind: str
    sample: int
    position: int
    token: str
    """The token that the text has there. Control characters are escaped."""
    context: str
    """The few tokens before it."""


@dataclass(frozen=True)
class LayerDamage:
    """The KL that one part of a model is estimated to cause if it alone is quantized."""

    name: str
    layer_idx: int | None
    """Its decoder layer. The embedding and the head are in none."""
    part: str
    """Its name within that layer, such as `mlp.down_proj` or `KV cache`."""
    kl: float


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`, and a row of a `Comparison`."""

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
    name: str = ""
    ratio: float | None = None
    """Its KL over that of a comparison's first row. That row has none, nor has any if its KL is 0."""
    ratio_se: float | None = None
    """The ratio's standard error, paired over samples."""
    kl_p99: float | None = None
    """The 99th percentile of the positions' KL."""
    worst: WorstToken | None = None
    kinds: dict[str, Subset] = field(default_factory=dict)
    """By kind of text."""
    positions: dict[str, Subset] = field(default_factory=dict)
    """By band of positions, such as "512-1023". Short samples have none."""
    by_layer: list[LayerDamage] | None = None
    """If asked for: each part that differs from the base's, the most damaging first."""

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`."""

    base: str
    rows: list[Evaluation]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def standard_error(values: Sequence[float]) -> float | None:
    """Return the standard error of the mean, or None for a single value."""
    if len(values) < 2:
        return None
    # `statistics.stdev` raises on an infinite KL.
    mean = statistics.fmean(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / (len(values) - 1) / len(values))


def paired_ratio(values: Sequence[float], others: Sequence[float]) -> tuple[float | None, float | None]:
    """Return the ratio of two means over the same samples, and its standard error by the delta method."""
    divisor = statistics.fmean(others)
    if divisor <= 0:
        return None, None
    ratio = statistics.fmean(values) / divisor
    residuals = [(value - ratio * other) / divisor for value, other in zip(values, others, strict=True)]
    return ratio, standard_error(residuals)
