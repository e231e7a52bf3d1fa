"""Matrices grouped as vLLM fuses them, under the names that a recipe's rules see."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vllm_mixedq.checkpoints.experts import ExpertSizes, expert_layers
from vllm_mixedq.checkpoints.headers import TensorIndex
from vllm_mixedq.checkpoints.layers import Layer, Shard, usual_layer
from vllm_mixedq.checkpoints.roles import LayerKind
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.model.outline import UnitOutline
from vllm_mixedq.recipes.plans import ShardPlan
from vllm_mixedq.recipes.resolver import Resolver

MatrixPlans = dict[Matrix, tuple[ShardPlan, ...]]
"""A matrix has one plan, or one for each run of `plan.shard.rows` rows if it is fused on disk."""


@dataclass(frozen=True, eq=False)
class Unit(UnitOutline):
    """A `UnitOutline` with the model's own matrices."""

    matrices: tuple[Matrix, ...]
    """The layer's shards, in order, cover their rows, in order."""

    def resolve(self, resolver: Resolver) -> MatrixPlans:
        shards = iter(resolver.resolve(self.layer).shards)
        return {matrix: tuple(_covering(shards, matrix.rows)) for matrix in self.matrices}


def _covering(shards: Iterator[ShardPlan], rows: int) -> Iterator[ShardPlan]:
    """Yield the next plans, until their shards add up to `rows` rows."""
    while rows > 0:
        shard = next(shards)
        rows -= shard.shard.rows or rows
        yield shard


def lone_unit(matrix: Matrix, path: str, layer_idx: int | None, kind: LayerKind | None = None) -> Unit:
    """Return the unit of a matrix that vLLM fuses with no other."""
    tied_to = matrix.source.module if matrix.source.module != matrix.name else None
    shard = Shard(_names(matrix.name, path), matrix.rows, matrix.rows, stored_in=tied_to)
    layer = Layer(name=path, shards=(shard,), cols=matrix.cols, local_cols=matrix.cols, kind=kind)
    return Unit(matrix.name, layer_idx, layer, (matrix,), is_transposed=matrix.source.is_transposed)


def linear_units(matrices: dict[str, Matrix], layer_idx: int, tensors: TensorIndex, config: Any) -> list[Unit]:
    """Return the units of one decoder layer's matrices, which are given by their paths in Transformers' model."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for path, matrix in matrices.items():
        groups[usual_layer(matrix.name, tensors).name][matrix.name] = path
    units = []
    for paths in groups.values():
        first, first_path = matrices[next(iter(paths.values()))], next(iter(paths.values()))
        layer = usual_layer(first.name, tensors)
        if layer.is_fused_on_disk or first.name.endswith(".c_attn"):
            heights = _shard_heights(first, config)
            names = [shard.name for shard in layer.shards] * (1 if layer.is_fused_on_disk else len(heights))
            if len(names) != len(heights):
                units.append(lone_unit(first, first_path, layer_idx))
                continue
            shards = [Shard(_names(name, first_path), rows, rows) for name, rows in zip(names, heights, strict=True)]
            members = [first]
        elif len(paths) > 1:
            members = [matrices[paths[shard.name]] for shard in layer.shards if shard.name in paths]
            shards = [Shard(_names(m.name, paths[m.name]), m.rows, m.rows) for m in members]
        else:
            units.append(lone_unit(first, first_path, layer_idx))
            continue
        fused_names = _names(layer.name, first_path) if layer.fused_names else ()
        layer = replace(layer, shards=tuple(shards), fused_names=fused_names, cols=first.cols, local_cols=first.cols)
        units.append(Unit(layer.name, layer_idx, layer, tuple(members), is_transposed=first.source.is_transposed))
    return units


def expert_units(name: str, experts: Sequence[Sequence[Matrix]], layer_idx: int, tensors: TensorIndex) -> list[Unit]:
    """Return an MoE layer's two units: all gate and up projections, and all down projections.

    `name` is `<layer>.experts`, and each expert's last matrix is its down projection.
    """
    down = experts[0][-1]
    sizes = ExpertSizes(down.rows, down.cols, down.cols)
    layers = expert_layers(name, range(len(experts)), tensors, sizes, is_gated=len(experts[0]) == 3)
    sides = tuple(matrix for expert in experts for matrix in expert[:-1]), tuple(expert[-1] for expert in experts)
    return [Unit(layer.name, layer_idx, layer, matrices) for layer, matrices in zip(layers, sides, strict=True)]


def _names(name: str, path: str) -> tuple[str, ...]:
    """Return `name`, and with it the name under the model's root, which some checkpoints leave out and vLLM has."""
    root = path.partition(".")[0]
    parent = name.rpartition(".")[0] or name
    return (name, f"{root}.{name}") if path.startswith(f"{root}.{parent}") else (name,)


def _shard_heights(matrix: Matrix, config: Any) -> list[int]:
    """Return the rows of each shard of a matrix that is fused on disk."""
    if matrix.name.endswith("gate_up_proj"):
        return [matrix.rows // 2] * 2
    if matrix.name.endswith(("qkv_proj", "c_attn")):
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_size, rest = divmod(matrix.rows, heads + 2 * kv_heads)
        if not rest:
            return [heads * head_size, kv_heads * head_size, kv_heads * head_size]
    return [matrix.rows]
