"""Large batches on cuBLAS: a kernel decodes a slab of a weight's rows to 16 bits, and torch multiplies by it.

One buffer serves all the slabs of a call. It comes from torch's allocator, which hands the same block to the next
layer. Unlike a buffer of ours, that is in vLLM's memory profile, belongs to a graph that captures it, and is never
shared between streams.
"""

import torch
from torch import Tensor

from vllm_mixedq.schemes.schema import ceil_div

# Slabs start on a multiple of cuBLAS's widest tile, which also keeps each slice of the output aligned.
_ROW_MULTIPLE = 256


def slabs_of(rows: range, row_bytes: int, max_bytes: int) -> list[slice]:
    """Return the fewest slabs of about one height that each fit `max_bytes`, or hold one row. The first is tallest."""
    most_rows = max(1, max_bytes // row_bytes)
    multiple = min(_ROW_MULTIPLE, most_rows)
    count = ceil_div(len(rows), most_rows // multiple * multiple)
    height = ceil_div(len(rows), count * multiple) * multiple
    return [slice(first, min(first + height, rows.stop)) for first in rows[::height]]


@torch.no_grad()
def multiply_slab(x: Tensor, buffer: Tensor, bias: Tensor | None, rows: slice, out: Tensor) -> None:
    """Fill `out[:, rows]` from the slab at the start of the buffer, whose rows may be padded."""
    columns = buffer[: rows.stop - rows.start, : x.shape[1]].T
    if bias is None:
        torch.mm(x, columns, out=out[:, rows])
    else:
        torch.addmm(bias[rows], x, columns, out=out[:, rows])
