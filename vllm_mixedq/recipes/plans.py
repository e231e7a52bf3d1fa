"""What the resolver decides for a layer."""

import itertools
from dataclasses import dataclass

from vllm_mixedq.recipes.layers import Layer, Shard
from vllm_mixedq.recipes.recipe import Rule
from vllm_mixedq.recipes.storage import Storage
from vllm_mixedq.schemes.kernels import UNQUANTIZED
from vllm_mixedq.schemes.schema import InputScheme, Rounding, WeightScheme, size_in_bytes


@dataclass(frozen=True)
class ShardPlan:
    shard: Shard
    storage: Storage | None
    rule: Rule | None
    reasons: tuple[str, ...]
    """Why that rule won, or why none did."""
    weight: WeightScheme | None = None
    input: InputScheme | None = None
    kernel: str = UNQUANTIZED
    pinned_kernel: str | None = None
    rounding: Rounding = "rtn"
    hadamard_block: int = 1
    fallbacks: tuple[str, ...] = ()

    @property
    def stored(self) -> WeightScheme | None:
        return self.storage.weight if self.storage else None

    @property
    def is_as_stored(self) -> bool:
        return self.weight == self.stored

    @property
    def uses_stored_input_scale(self) -> bool:
        if self.storage is None or self.input is None or not (self.input.static or self.input.global_scale):
            return False
        is_same_basis = self.hadamard_block == self.storage.hadamard_block
        return self.storage.has_input_scale and self.storage.input == self.input and is_same_basis


@dataclass(frozen=True)
class LayerPlan:
    layer: Layer
    shards: tuple[ShardPlan, ...]

    @property
    def is_untouched_16_bit(self) -> bool:
        return all(shard.weight is None and shard.storage is None for shard in self.shards)

    def parts(self) -> list[tuple[ShardPlan, ...]]:
        """Return the runs of shards that are stored and served alike: one, unless the layer is split."""
        alike = itertools.groupby(self.shards, lambda s: (s.stored, s.weight, s.input, s.pinned_kernel))
        return [tuple(run) for _, run in alike]

    def bytes_of(self, shards: tuple[ShardPlan, ...]) -> int | None:
        """Return what these shards take on one rank."""
        cols = self.layer.local_cols
        if cols is None:
            return None
        return sum(size_in_bytes(plan.weight, plan.shard.local_rows or 0, cols) for plan in shards)
