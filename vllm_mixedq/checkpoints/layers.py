"""A linear layer as vLLM builds it, with every name that it and its shards go by."""

from collections.abc import Container
from dataclasses import dataclass

from vllm_mixedq.checkpoints.roles import LayerKind

USUAL_FUSIONS: dict[str, tuple[str, ...]] = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}


@dataclass(frozen=True)
class Shard:
    """One projection of a layer, such as Q. `names` starts with the checkpoint's; shards can share one."""

    names: tuple[str, ...]
    rows: int | None = None
    local_rows: int | None = None
    filled_from: str | None = None
    """The shard whose tensors stand in for this one's, which the checkpoint lacks."""
    stored_in: str | None = None
    """The module that holds its tensors, if that is not its own: a stack of experts, or a tied head's embedding."""
    expert: int | None = None

    @property
    def name(self) -> str:
        return self.names[0]


@dataclass(frozen=True)
class Layer:
    """A layer and its shards. `local_` sizes are one tensor-parallel rank's. With no model built, sizes are None."""

    name: str
    shards: tuple[Shard, ...]
    fused_names: tuple[str, ...] = ()
    """The names of the whole, the checkpoint's first, if it has several shards."""
    is_fused_on_disk: bool = False
    cols: int | None = None
    local_cols: int | None = None
    kind: LayerKind | None = None
    """What protects it from catch-all rules, where its class says so and its name may not."""
    is_stacked: bool = False
    """Its experts share 3-D tensors."""

    @property
    def is_experts(self) -> bool:
        return self.shards[0].expert is not None

    def names_on_disk(self, shard: Shard) -> tuple[str, ...]:
        """Return the names of the module that holds the shard's tensors, the checkpoint's first."""
        if shard.stored_in:
            return (shard.stored_in,)
        return self.fused_names if self.is_fused_on_disk else shard.names


def sibling(name: str, leaf: str) -> str:
    """Return the name with `leaf` for its last component."""
    parent, dot, _ = name.rpartition(".")
    return parent + dot + leaf


def usual_layer(name: str, on_disk: Container[str]) -> Layer:
    """Return the layer that a checkpoint name is usually part of, with no model built."""
    leaf = name.rpartition(".")[2]
    for fused_leaf, leaves in USUAL_FUSIONS.items():
        if leaf in (fused_leaf, *leaves):
            fused = sibling(name, fused_leaf)
            names = [sibling(name, shard) for shard in leaves]
            is_fused_on_disk = fused in on_disk or (name == fused and names[0] not in on_disk)
            if name in on_disk and not is_fused_on_disk:
                names = [shard for shard in names if shard in on_disk]
            return Layer(fused, tuple(Shard((shard,)) for shard in names), (fused,), is_fused_on_disk)
    return Layer(name, (Shard((name,)),))
