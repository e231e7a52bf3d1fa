"""A quantized weight in memory, and the float32 matrix that it stands for."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mixedq.numerics import codes, hadamard, packing
from vllm_mixedq.schemes.schema import WeightScheme, ceil_div

# Work goes through a weight in slabs of about this many values, which bounds every temporary.
_SLAB_VALUES = 1 << 18
_GPU_SLAB_VALUES = 1 << 21


@dataclass(frozen=True)
class QuantizedWeight:
    """`rows` x `cols` codes in blocks of `block`, which start at the first row and column.

    `block` is the scheme's own unless shards were cut or joined; then its scales repeat over smaller blocks.
    `cols` can exceed the layer's K: `left_pad` and `column_order` say how the input is laid over them.
    """

    scheme: WeightScheme
    rows: int
    cols: int
    block: tuple[int, int]
    codes: Tensor
    """uint8 `[rows, packed cols]`."""
    scales: Tensor
    """`[block rows, block columns]`; ue8m0 and e4m3 scales are uint8."""
    zeros: Tensor | None = None
    """uint8 `[block columns, packed block rows]`."""
    global_scales: Tensor | None = None
    """float32, each for an equal run of rows."""
    hadamard_block: int = 1
    left_pad: int = 0
    """Columns of zeros that go before the input, where a tensor-parallel shard starts inside a block."""
    column_order: Tensor | None = None
    """For act-order: the input column that each column takes. -1 stands for a column of zeros."""

    @property
    def packed_cols(self) -> int:
        return packing.packed_length(self.cols, self.scheme.element.bits)

    @property
    def input_cols(self) -> int:
        if self.column_order is None:
            return self.cols - self.left_pad
        return int((self.column_order >= 0).sum())

    def unpacked_codes(self, rows: slice | Tensor = slice(None)) -> Tensor:
        return packing.unpack(self.codes[rows], self.scheme.element.bits, self.cols)

    def unpacked_zeros(self) -> Tensor | None:
        """Return uint8 zero points in the shape of `scales`."""
        if self.zeros is None:
            return None
        return packing.unpack(self.zeros, self.scheme.element.bits, self.scales.shape[0]).T


def pack_zeros(zeros: Tensor | None, scheme: WeightScheme) -> Tensor | None:
    """Pack `[block rows, block columns]` zero points as `QuantizedWeight.zeros` holds them."""
    return None if zeros is None else packing.pack(zeros.T, scheme.element.bits)


def slabs(rows: int, cols: int, device: torch.device, multiple: int = 1) -> Iterator[slice]:
    """Yield runs of rows that are small enough to convert at once, each a multiple of `multiple` long."""
    limit = _SLAB_VALUES if device.type == "cpu" else _GPU_SLAB_VALUES
    step = ceil_div(max(1, limit // max(1, cols)), multiple) * multiple
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


def in_groups(values: Tensor, width: int) -> Tensor:
    """View `[rows, cols]` as `[rows, groups, width]`, with zeros after a ragged edge."""
    if ragged := -values.shape[1] % width:
        values = pad(values, (0, ragged))
    return values.unflatten(1, (values.shape[1] // width, width))


def decoded_rows(weight: QuantizedWeight, row_numbers: Tensor) -> Tensor:
    """Return float32 rows as they are multiplied: still rotated, padded and ordered."""
    scheme, (height, width) = weight.scheme, weight.block
    block_rows = row_numbers // height
    scales = codes.decode_scales(scheme.scale, weight.scales[block_rows])
    if weight.global_scales is not None:
        scales = scales * weight.global_scales[row_numbers // (weight.rows // len(weight.global_scales)), None]
    zeros = None if weight.zeros is None else packing.take(weight.zeros, scheme.element.bits, block_rows).T[..., None]
    grouped = in_groups(weight.unpacked_codes(row_numbers), min(width, weight.cols))
    return codes.decode(scheme.element, grouped, zeros).mul_(scales[..., None]).flatten(1)[:, : weight.cols]


def decoded_slabs(weight: QuantizedWeight) -> Iterator[tuple[slice, Tensor]]:
    """Yield each slab's rows, and its values as `decoded_rows` gives them."""
    device = weight.codes.device
    for rows in slabs(weight.rows, weight.cols, device):
        yield rows, decoded_rows(weight, torch.arange(rows.start, rows.stop, device=device))


def dequantize(weight: QuantizedWeight, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the `[N, K]` matrix that an unrotated input is multiplied by."""
    result = weight.codes.new_empty(weight.rows, weight.input_cols, dtype=dtype)
    order = weight.column_order
    # Sorting puts the padding's -1 first, and then each input column's position.
    columns = slice(weight.left_pad, None) if order is None else order.argsort()[-result.shape[1] :]
    for rows, values in decoded_slabs(weight):
        result[rows] = hadamard.rotate(values[:, columns], weight.hadamard_block)
    return result


def lay_out_input(x: Tensor, left_pad: int, column_order: Tensor | None) -> Tensor:
    """Return an `[M, K]` input as the weight's columns expect it. `hadamard.rotate_input` comes first."""
    if column_order is not None:
        return pad(x, (1, 0)).index_select(1, column_order + 1)
    return pad(x, (left_pad, 0)) if left_pad else x
