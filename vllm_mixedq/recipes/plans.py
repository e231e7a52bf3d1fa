"""What the resolver decides for a layer."""

import itertools
from collections import Counter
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
    def likeness(self) -> object:
        """Equal for shards that are stored and served alike."""
        return self.stored, self.weight, self.input, self.pinned_kernel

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
        if not self.layer.is_experts:
            return [tuple(run) for _, run in itertools.groupby(self.shards, lambda shard: shard.likeness)]
        # Experts need not be neighbours to run together.
        alike: dict[object, list[ShardPlan]] = {}
        for shard in self.shards:
            alike.setdefault(shard.likeness, []).append(shard)
        return list(map(tuple, alike.values()))

    def bytes_of(self, shards: tuple[ShardPlan, ...]) -> int | None:
        """Return what these shards take on one rank."""
        cols = self.layer.local_cols
        if cols is None:
            return None
        held = Counter((plan.weight, plan.shard.local_rows) for plan in shards)
        return sum(count * size_in_bytes(weight, rows, cols) for (weight, rows), count in held.items() if rows)
