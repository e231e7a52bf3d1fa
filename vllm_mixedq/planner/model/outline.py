"""A model's units by their names and shapes. That is all that solving needs, so it needs no torch."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from vllm_mixedq.checkpoints import roles
from vllm_mixedq.checkpoints.formats.compressed_tensors_writer import format_of
from vllm_mixedq.checkpoints.layers import Layer, Shard
from vllm_mixedq.recipes.plans import ShardPlan
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.schema import ActivationScheme, WeightScheme, size_in_bytes

UnitPlans = Mapping[str, Sequence[ShardPlan]]
"""The plans of each unit's shards, by the unit's name."""

# A file of scores has each of these fields only where it is true.
_FLAGS = ("is_draft", "is_transposed")


@dataclass(frozen=True, eq=False)
class UnitOutline:
    """The matrices that share one scheme: QKV, gate and up, a lone matrix, or one side of an MoE layer."""

    name: str
    layer_idx: int | None
    """The decoder layer that holds it. The embedding and the head are in none."""
    layer: Layer
    is_draft: bool = field(default=False, kw_only=True)
    """It is in an MTP layer, which only speculative decoding runs. Those are numbered on from the decoder layers."""
    is_transposed: bool = field(default=False, kw_only=True)
    """It is a linear layer that the model stores as `[K, N]`."""

    @property
    def cols(self) -> int:
        return self.layer.cols or 0

    @property
    def rows(self) -> int:
        return sum(shard.rows or 0 for shard in self.layer.shards)

    @property
    def num_weights(self) -> int:
        return self.rows * self.cols

    @functools.cached_property
    def num_experts(self) -> int:
        return len({shard.expert for shard in self.layer.shards} - {None})

    @property
    def is_protected(self) -> bool:
        """Whether a catch-all rule leaves it as stored."""
        return roles.protection_of(*self.layer.shards[0].names, kind=self.layer.kind) is not None

    @property
    def is_vocabulary(self) -> bool:
        """Whether it is the embedding or the head."""
        return self.layer_idx is None

    def split(self, name: str | None = None) -> tuple[str, str]:
        """Return what comes before and after the decoder layer's number in its name, or in one of its shards'."""
        name = f".{name or self.name}"
        own_number = re.search(r"\.\d+\.", name) if self.is_draft else None
        before, _, after = name.partition(own_number[0] if own_number else f".{self.layer_idx}.")
        return before.removeprefix("."), after

    def bytes_of(self, plans: Iterable[ShardPlan]) -> int:
        return sum(size_in_bytes(plan.weight, plan.shard.rows or 0, self.cols) for plan in plans)


@dataclass(frozen=True)
class Outline:
    """A model's units, embedding first and any head last, and the sizes of the rest."""

    units: Sequence[UnitOutline]
    other_bytes: int
    """Norms, biases, towers and the like."""
    is_tied: bool
    dtype: str
    """The 16-bit type that the model is served in."""
    experts_per_token: int = 0
    warnings: Sequence[str] = ()
    """What a user should know of how the model is run."""
    head_size: int = 128

    def resolve(self, resolver: Resolver) -> UnitPlans:
        return {unit.name: resolver.resolve(unit.layer).shards for unit in self.units}

    @property
    def counted(self) -> list[UnitOutline]:
        """The units that bits per weight are averaged over: the decoder layers' that a catch-all rule takes."""
        return [unit for unit in self.units if not unit.is_protected and not unit.is_draft]

    def twins(self) -> dict[str, str]:
        """Return, for each unit of an MTP layer, the last decoder layer's unit of the same kind."""
        last = {unit.split()[1]: unit.name for unit in self.units if not unit.is_draft}
        return {unit.name: last[unit.split()[1]] for unit in self.units if unit.is_draft and unit.split()[1] in last}

    def bits(self, resolved: UnitPlans) -> float:
        """Return the bits per weight of the counted units, scales and zero points included."""
        units = self.counted
        return 8 * sum(unit.bytes_of(resolved[unit.name]) for unit in units) / sum(unit.num_weights for unit in units)

    def total_bytes(self, resolved: UnitPlans) -> int:
        """Return the size of all the weights. A tied head counts only if its scheme is not the embedding's."""
        total = self.other_bytes + sum(unit.bytes_of(resolved[unit.name]) for unit in self.units)
        head = self.units[-1]
        return total - head.bytes_of(resolved[head.name]) if self.shares_a_table(resolved) else total

    def shares_a_table(self, resolved: UnitPlans) -> bool:
        """Say whether the head is the embedding's own tensor."""
        embedding, head = (resolved[unit.name] for unit in (self.units[0], self.units[-1]))
        return self.is_tied and head[0].weight == embedding[0].weight

    def to_json(self) -> dict[str, Any]:
        """Return the outline as a file of scores holds it, where "block" is the key for `layer_idx`."""
        units = [
            {"name": u.name, "block": u.layer_idx, "layer": asdict(u.layer)}
            | {f: True for f in _FLAGS if getattr(u, f)}
            for u in self.units
        ]
        return vars(self) | {"units": units}

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Outline":
        def layer(fields: dict[str, Any]) -> Layer:
            shards = tuple(replace(Shard(**shard), names=tuple(shard["names"])) for shard in fields["shards"])
            kind = roles.LayerKind(fields["kind"]) if fields["kind"] else None
            return replace(Layer(**fields), shards=shards, kind=kind, fused_names=tuple(fields["fused_names"]))

        units = [
            UnitOutline(unit["name"], unit["block"], layer(unit["layer"]), **{flag: flag in unit for flag in _FLAGS})
            for unit in saved["units"]
        ]
        return replace(Outline(**saved), units=units)


def why_not_transposed(weight: WeightScheme, input: ActivationScheme | None) -> str | None:
    """Return why a layer that the model stores transposed, as GPT-2 does, cannot be exported in this scheme."""
    if "pack-quantized" in format_of(weight, input):
        return None
    return "the model stores it transposed, and vLLM would transpose codes that are not packed"


def rule_warnings(resolver: Resolver) -> list[str]:
    """Return the warnings about a recipe's rules, once all of a model's units have been resolved."""
    found = []
    for unused in resolver.usage.unused():
        protection = roles.protection_of(".".join(re.findall(r"\w+", unused.rule.text)))
        if protection is None or protection.kind is not roles.LayerKind.TOWER:
            found.append(str(unused))
        elif unused.rule.settings is not None:
            found.append(
                f"{unused.rule.where}: '{unused.rule.text}' names a vision or audio tower, which plan, quantize and "
                "eval leave as stored. It applies when the recipe itself is served."
            )
    return found
