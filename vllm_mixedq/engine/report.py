"""What `explain` returns."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.schemes.names import name_of


@dataclass(frozen=True)
class LayerReport:
    """One multiplication. A split layer has one of these for each part, all under its name."""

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

    @staticmethod
    def of(
        plan: LayerPlan, part: tuple[ShardPlan, ...], name: str, size: int | None, described: Sequence[ShardPlan] = ()
    ) -> "LayerReport":
        """`described` narrows the rule, reasons and fallbacks to some of the part's shards."""
        first, described = part[0], described or part
        # In a promoted layer, the rule that counts is that of the shard that the others follow.
        leader = min(described, key=lambda shard: (len(shard.fallbacks), shard.rule is None))
        # The name of a stack would not say which of its experts a part has.
        is_named_alone = plan.layer.is_stacked and len(part) < len(plan.shards)
        names = (one.shard.name if is_named_alone else plan.layer.names_on_disk(one.shard)[0] for one in part)
        return LayerReport(
            name=name,
            shards=list(dict.fromkeys(names)),
            rule=leader.rule.text if leader.rule else None,
            stored=name_of(first.stored),
            weight=name_of(first.weight),
            input=name_of(first.input),
            kernel=first.kernel,
            fallbacks=list(dict.fromkeys(step for shard in described for step in shard.fallbacks)),
            bytes=size,
            why=list(leader.reasons),
        )


@dataclass(frozen=True)
class CardReport:
    """What the weights leave of 90% of one card, before activations and CUDA graphs. Negative: they do not fit."""

    card: str
    kv_cache_bytes: int
    kv_cache_tokens: int | None


@dataclass(frozen=True)
class Explanation:
    """Sizes are for one tensor-parallel rank, and are None when no model was built."""

    target: str
    tp: int
    total_bytes: int | None
    other_bytes: int | None
    """The part of `total_bytes` that is in no layer below: norms, biases and the like."""
    layers: list[LayerReport]
    unused_rules: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    cards: list[CardReport] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
