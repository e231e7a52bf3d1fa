"""What the resolver decides for a layer."""

import itertools
from collections import Counter
from dataclasses import dataclass

from vllm_mixedq.checkpoints.layers import Layer, Shard
from vllm_mixedq.checkpoints.storage import StockOnly, Storage
from vllm_mixedq.recipes.recipe import Rule
from vllm_mixedq.schemes.fallback import Fallback
from vllm_mixedq.schemes.kernel_support import UNQUANTIZED, GemmSpec
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import ActivationScheme, Rounding, WeightScheme, size_in_bytes


@dataclass(frozen=True, kw_only=True)
class ShardPlan:
    """How one shard is stored and served, and the rule that decided it."""

    shard: Shard
    storage: Storage | None
    rule: Rule | None
    reasons: tuple[str, ...]
    """Why that rule won, or why none did."""
    weight: WeightScheme | None = None
    input: ActivationScheme | None = None
    kernel: str = UNQUANTIZED
    pinned_kernel: str | None = None
    rounding: Rounding = "rtn"
    is_gptq: bool = False
    """An export rounds it with GPTQ, and not by `rounding`."""
    hadamard_block: int = 1
    fallbacks: tuple[Fallback, ...] = ()
    gemm: GemmSpec | None = None
    """What its kernel is asked to run, unless it is in 16 bits."""
    is_left_as_stored: bool = False
    """It is quantized on disk, and the recipe asks nothing of its weight, its input or its kernel."""
    stock_only: StockOnly | None = None
    """Set where only stock vLLM's method can load the shard, which then has no storage and no schemes."""
    stock_bytes: int = 0
    """What such a shard takes on one rank, if its headers were at hand."""

    @property
    def stored(self) -> WeightScheme | None:
        return self.storage.weight if self.storage else None

    @property
    def likeness(self) -> object:
        """A key that is equal for shards that are stored and served alike."""
        return self.stored, self.weight, self.input, self.pinned_kernel, self.stock_only

    @property
    def scheme_names(self) -> tuple[str, str, str]:
        """The names of the stored weight, the served weight and the activations."""
        if self.stock_only:
            return self.stock_only.name, self.stock_only.name, "stored"
        return name_of(self.stored), name_of(self.weight), name_of(self.input)

    @property
    def is_as_stored(self) -> bool:
        return self.weight == self.stored

    @property
    def uses_stored_input_scale(self) -> bool:
        """Whether the checkpoint's input scale applies: the activations and the rotation are the stored ones."""
        if self.storage is None or self.input is None or not (self.input.static or self.input.global_scale):
            return False
        is_same_basis = self.hadamard_block == self.storage.hadamard_block
        return self.storage.has_input_scale and self.storage.input == self.input and is_same_basis


@dataclass(frozen=True)
class LayerPlan:
    """The plans of a layer's shards, and whether stock vLLM's method runs the layer."""

    layer: Layer
    shards: tuple[ShardPlan, ...]
    why_stock: str | None = None
    """Why the layer is handed to stock vLLM's own method, if it is."""
    own: "LayerPlan | None" = None
    """How we would have run such a layer."""

    @property
    def is_untouched_16_bit(self) -> bool:
        return all(not (shard.weight or shard.storage or shard.stock_only) for shard in self.shards)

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
        """Return the bytes that these shards take on one rank, or None if no model was built."""
        cols = self.layer.local_cols
        if cols is None:
            return None
        if shards[0].stock_only:
            return sum(plan.stock_bytes for plan in shards)
        counts = Counter((plan.weight, plan.shard.local_rows) for plan in shards)
        return sum(count * size_in_bytes(weight, rows, cols) for (weight, rows), count in counts.items() if rows)
