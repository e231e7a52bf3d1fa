"""What `explain` returns."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.utils.formatting import counted, format_bytes, format_table


@dataclass(frozen=True)
class TimeReport:
    """A GEMM's time at one batch size."""

    tokens: int
    microseconds: float
    is_estimate: bool
    """If not, the time is from this machine's timing table."""
    estimated_speedup: float
    """Over the same layer in 16 bits."""


@dataclass(frozen=True)
class SpeedReport:
    """What a GEMM costs. The estimates are for this kernel, and this `[N, K]` of a matrix or an expert on one rank."""

    kernel: str
    shape: list[int]
    is_shape_assumed: bool
    decode: TimeReport
    prefill: TimeReport


@dataclass(frozen=True)
class LayerReport:
    """The plan of one GEMM. A split layer has a report for each part, all under its name."""

    name: str
    shards: list[str]
    rule: str | None
    stored: str
    weight: str
    input: str
    kernel: str
    fallbacks: list[str]
    bytes: int | None
    why: list[str]
    decode_time: str | None = None
    """One token's time on this machine, from the timing table. It says so if it is an estimate."""
    why_stock: str | None = None
    """Why the layer is handed to stock vLLM's own method, if its kernel is `stock`."""
    speed: SpeedReport | None = None

    @staticmethod
    def of(
        plan: LayerPlan, part: tuple[ShardPlan, ...], name: str, size: int | None, described: Sequence[ShardPlan] = ()
    ) -> "LayerReport":
        """Return the report of one part of a layer. `described` narrows its rule and reasons to some shards."""
        first, described = part[0], described or part
        # In a promoted layer, the rule that counts is that of the shard that the others follow.
        leader = min(described, key=lambda shard: (len(shard.fallbacks), shard.rule is None))
        # The name of a stack would not say which of its experts a part has.
        is_named_alone = plan.layer.is_stacked and len(part) < len(plan.shards)
        names = (one.shard.name if is_named_alone else plan.layer.names_on_disk(one.shard)[0] for one in part)
        stored, weight, input = first.scheme_names
        return LayerReport(
            name=name,
            shards=list(dict.fromkeys(names)),
            rule=leader.rule.text if leader.rule else None,
            stored=stored,
            weight=weight,
            input=input,
            kernel=first.kernel,
            fallbacks=list(dict.fromkeys(str(step) for shard in described for step in shard.fallbacks)),
            bytes=size,
            why=list(leader.reasons),
            why_stock=plan.why_stock,
        )


@dataclass(frozen=True)
class CardReport:
    """What the weights and the assumed overhead leave of one card. Negative: they do not fit."""

    card: str
    kv_cache_bytes: int
    kv_cache_tokens: int | None


class Capacity(NamedTuple):
    """What a cache holds: users at the whole context, and tokens. Both are None if the model keeps no cache."""

    users: int | None
    tokens: int | None

    def __str__(self) -> str:
        return "any number of users" if self.users is None else f"{counted(self.users, 'user')}, {self.tokens:,} tokens"


@dataclass(frozen=True)
class MemoryPart:
    """One use of a rank's memory."""

    name: str
    bytes: int
    is_assumed: bool = False
    flag: str | None = None
    """The flag that sets it."""


def format_parts(parts: Sequence[MemoryPart]) -> list[str]:
    """Return the table of a rank's memory."""
    parts = [part for part in parts if part.bytes]
    rows = [("missing" if part.bytes < 0 else part.name, format_bytes(abs(part.bytes))) for part in parts]
    notes = [f"  assumed; set with {part.flag}" if part.is_assumed else "" for part in parts]
    table = (f"  {line}{note}" for line, note in zip(format_table(rows, num_right_aligned=1), notes, strict=True))
    return [f"Memory of each rank, {format_bytes(sum(part.bytes for part in parts))}:", *table]


@dataclass(frozen=True)
class DeploymentReport:
    """Whether a recipe fits a card, a context and a number of users. Sizes are for the fullest rank."""

    description: str
    card: str
    context: int
    users: int
    fits: bool
    weight_bytes: int
    kv_cache_bytes: int
    """What these users need, recurrent state included."""
    max_users: int | None
    max_tokens: int | None
    memory: list[MemoryPart]
    serve: str | None
    """The `vllm serve` command, if it fits."""
    nearest: list[str]
    """If it does not, the flags of deployments that do."""


@dataclass(frozen=True)
class Explanation:
    """What every layer of a model will do. Sizes are for one tensor-parallel rank, or None if no model was built."""

    target: str
    tp: int
    total_bytes: int | None
    other_bytes: int | None
    """The part of `total_bytes` that is in no layer below: norms, biases and the like."""
    layers: list[LayerReport]
    unused_rules: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    cards: list[CardReport] = field(default_factory=list)
    estimated_for: str | None = None
    """The device that the estimates of speed are for."""
    estimated_decode_speedup: float | None = None
    """Of all the layers together over 16 bits, as is the next."""
    estimated_prefill_speedup: float | None = None
    kv_cache: str | dict[str, str] | None = None
    """The layers' cache types, as a recipe would write them. None if no layer's can be chosen."""
    deployment: DeploymentReport | None = None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
