"""Which rows and columns of the checkpoint's tensors one of vLLM's layers holds on one rank."""

from dataclasses import dataclass
from typing import Any

from vllm.model_executor.layers.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_mixedq.engine.compat.call_stack import is_tp_disabled
from vllm_mixedq.errors import MixedqError
from vllm_mixedq.schemes.schema import ceil_div


@dataclass(frozen=True)
class Span:
    """This rank's part, `start` to `stop`, of an axis that is `total` long."""

    total: int
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Geometry:
    """The rows of each shard, and the columns, that one rank holds."""

    shard_ids: tuple[Any, ...]
    """What vLLM's loaders call each shard."""
    rows: tuple[Span, ...]
    cols: Span
    padding_rows: int = 0
    """Outputs that no tensor fills, after the last shard."""


def geometry_of(layer: Any, tp_size: int | None = None) -> Geometry:
    """Return this rank's part of a layer.

    With `tp_size`, the layer was built for one rank, and the result is rank 0's part of it at that size.
    """
    rank, size = getattr(layer, "tp_rank", 0), getattr(layer, "tp_size", 1)
    if tp_size is not None and not is_tp_disabled(layer):
        size = tp_size
    cols = Span(layer.input_size, 0, layer.input_size)
    if isinstance(layer, VocabParallelEmbedding):
        length = ceil_div(layer.num_embeddings_padded, size)
        vocabulary = layer.org_vocab_size
        rows = Span(vocabulary, min(rank * length, vocabulary), min((rank + 1) * length, vocabulary))
        return Geometry((None,), (rows,), cols, length - len(rows))
    if isinstance(layer, RowParallelLinear):
        cols = share(layer.prefix, layer.input_size, rank, size)
    if not isinstance(layer, ColumnParallelLinear):
        rank, size = 0, 1
    totals = list(getattr(layer, "output_sizes", [layer.output_size]))
    shard_ids = tuple(getattr(layer, "shard_ids", range(len(totals))))
    # How many distinct parts each shard has. With fewer KV heads than ranks, neighbouring ranks share one.
    parts = [size] * len(shard_ids)
    if isinstance(layer, QKVParallelLinear):
        heads = layer.total_num_kv_heads
        if layer.total_num_heads % size or (heads % size and size % heads):
            raise MixedqError(
                f"{layer.prefix} has {layer.total_num_heads} heads and {heads} KV heads, which {size} ranks "
                "cannot share. Use a TP size that divides them."
            )
        totals[1:3] = heads * layer.head_size, heads * layer.v_head_size
        parts[1:3] = [min(size, heads)] * 2
    spans = tuple(
        share(layer.prefix, total, rank * count // size, count) for total, count in zip(totals, parts, strict=False)
    )
    return Geometry(shard_ids, spans, cols, getattr(layer, "padding_size", 0))


def share(name: str, total: int, index: int, count: int) -> Span:
    """Return part `index` of `count` equal parts of an axis of the layer `name`."""
    if total % count:
        raise MixedqError(f"{name} is {total} wide, which {count} ranks cannot share. Use a TP size that divides it.")
    return Span(total, index * total // count, (index + 1) * total // count)
