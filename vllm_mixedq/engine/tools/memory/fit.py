"""Whether some plan fits a deployment, from the config alone."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from vllm_mixedq.engine.tools.report import Capacity, MemoryPart, format_parts
from vllm_mixedq.utils.formatting import format_bytes, format_table


@dataclass(frozen=True)
class CacheOption:
    """What one type for the whole cache leaves for the weights."""

    kv_cache: str
    kv_cache_bytes: int
    fits: bool
    bits: float
    """The mean of the weights that a plan may change, in the largest plan that fits."""
    max_users: int | None
    max_tokens: int | None
    """The room beside the smallest weights, as is `max_users`. None if the model keeps no cache."""


@dataclass(frozen=True)
class Fit:
    """The answer of a dry run. The sizes are one rank's, for a likely plan, or if none fits for the smallest."""

    deployment: str
    fits: bool
    bits: float
    weight_bytes: int
    kv_cache: str
    kv_cache_bytes: int
    room_bytes: int
    options: list[CacheOption]
    memory: list[MemoryPart]
    nearest: list[str]
    """If nothing fits, the flags of deployments that do."""

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def lines(self) -> list[str]:
        plan = f"about {self.bits:.3g} bits a weight and the KV cache in {self.kv_cache}"
        if self.fits:
            verdict = f"It fits: {self.deployment}, with {plan}."
        else:
            missing = format_bytes(self.weight_bytes + self.kv_cache_bytes - self.room_bytes)
            verdict = f"It does not fit: {self.deployment}. Even with {plan}, {missing} is missing."
        rows = [("KV cache", "its size", "bits a weight", "room beside the smallest weights")]
        for option in self.options:
            bits = f"{option.bits:.2f}" if option.fits else "does not fit"
            room = str(Capacity(option.max_users, option.max_tokens))
            rows.append((option.kv_cache, format_bytes(option.kv_cache_bytes), bits, room))
        lines = [
            verdict,
            *(f"  {line}" for line in format_table(rows, num_right_aligned=3)),
            *format_parts(self.memory),
        ]
        return lines + (["These fit:", *(f"  {flags}" for flags in self.nearest)] if self.nearest else [])
