"""Quantize one rank's part of a matrix, with the values that quantizing the whole would give it.

Only the part goes to the device, and only once. Where a scale also depends on values outside the part, their range is
found on the host.
"""

from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mixedq.numerics import sharding
from vllm_mixedq.numerics.checks import Checks
from vllm_mixedq.numerics.quantizer import Blocks, Ranges, quantize_blocks, ranges_of
from vllm_mixedq.numerics.stored import StoredModule
from vllm_mixedq.numerics.weights import QuantizedWeight, dequantize
from vllm_mixedq.schemes.schema import WHOLE, Rounding, WeightScheme, ceil_div

# A taller part, such as an embedding, is on the device in 16 bits only this many values at a time.
_MAX_VALUES_AT_ONCE = 1 << 26


class MatrixSource(Protocol):
    """A checkpoint's matrix, which stays where it was read."""

    shape: tuple[int, int]

    def fetch(self, rows: slice, cols: slice) -> Tensor:
        """Return these values on the device."""

    def ranges(self, rows: slice, cols: slice, block: tuple[int, int]) -> Ranges | None:
        """Return the range of each block of these values, or None if the host would take too long to find it."""


class PlainMatrix:
    """A `MatrixSource` for an unquantized tensor."""

    def __init__(self, weight: Tensor, device: torch.device) -> None:
        self.shape = weight.shape[0], weight.shape[1]
        self._weight, self._device = weight, device

    def fetch(self, rows: slice, cols: slice, dtype: torch.dtype | None = None) -> Tensor:
        return self._weight[rows, cols].to(self._device, dtype)

    def ranges(self, rows: slice, cols: slice, block: tuple[int, int]) -> Ranges:
        return ranges_of(self._weight[rows, cols], block, 1, self._weight.device)


class StoredMatrix:
    """A `MatrixSource` for the `rows` rows of a quantized module from `first` on, dequantized."""

    def __init__(self, module: StoredModule, first: int, rows: int) -> None:
        self.shape = rows, module.cols
        self._module, self._first = module, first

    def fetch(self, rows: slice, cols: slice, dtype: torch.dtype = torch.float32) -> Tensor:
        wide = whole_blocks(cols, self._module.hadamard_block, self.shape[1])
        return dequantize(self._module.weight(shifted(rows, self._first), wide), dtype)[:, shifted(cols, -wide.start)]

    def ranges(self, rows: slice, cols: slice, block: tuple[int, int]) -> Ranges | None:
        if block[1] != WHOLE:
            return None
        extremes = self._module.extremes(shifted(rows, self._first))
        return None if extremes is None else ranges_of(extremes, block, 1, extremes.device)


def shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def whole_blocks(span: slice, side: int, total: int) -> slice:
    """Return `span` widened to whole blocks of `side`."""
    if side == WHOLE:
        return slice(0, total)
    return slice(span.start // side * side, min(ceil_div(span.stop, side) * side, total))


def window_of(
    shape: tuple[int, int], rows: slice, cols: slice, block: tuple[int, int], hadamard_block: int
) -> tuple[slice, slice]:
    """Return the rows and columns of the whole blocks that a part touches."""
    wide = whole_blocks(cols, block[1], shape[1])
    if wide.start % hadamard_block or wide.stop % hadamard_block:
        wide = slice(0, shape[1])
    return whole_blocks(rows, block[0], shape[0]), wide


def cut(weight: QuantizedWeight, window: tuple[slice, slice], rows: slice, cols: slice) -> QuantizedWeight:
    """Return the part `rows` by `cols` of `weight`, which holds the quantized `window`."""
    rows, cols = shifted(rows, -window[0].start), shifted(cols, -window[1].start)
    return sharding.take_columns(sharding.take_rows(weight, rows.start, rows.stop), cols.start, cols.stop)


@torch.no_grad()
def quantize_part(
    matrix: MatrixSource,
    rows: slice,
    cols: slice,
    scheme: WeightScheme,
    *,
    rounding: Rounding,
    hadamard_block: int,
    name: str,
    checks: Checks | None = None,
) -> QuantizedWeight:
    """Return the part `rows` by `cols` of the matrix, as cutting it from the quantized whole would."""
    height, width = scheme.block
    entire = slice(0, matrix.shape[0]), slice(0, matrix.shape[1])
    window = window_of(matrix.shape, rows, cols, scheme.block, hadamard_block)
    step = matrix.shape[0]
    if height != WHOLE:
        step = ceil_div(_MAX_VALUES_AT_ONCE // _length(window[1]) + 1, height) * height
    overall = None
    if scheme.global_scale and (window != entire or step < matrix.shape[0]):
        overall = matrix.ranges(rows=entire[0], cols=entire[1], block=(WHOLE, WHOLE)) if hadamard_block == 1 else None
        if overall is None:
            window, step = entire, matrix.shape[0]
    taken, ranges = window, None
    # A search for the best clipping needs every value of a block. Rotating on the host is slower than copying.
    is_cuttable = rounding == "rtn" and hadamard_block == 1
    if window != (rows, cols) and is_cuttable and (overall is not None or not scheme.global_scale):
        ranges = matrix.ranges(rows=window[0], cols=window[1], block=scheme.block)
    if ranges is not None:
        taken = rows, cols
        window = rows if height == WHOLE else window[0], cols if width == WHOLE else window[1]

    def quantize_run(top: int, bottom: int) -> QuantizedWeight:
        first, last = max(top, taken[0].start), min(bottom, taken[0].stop)
        values = matrix.fetch(slice(first, last), taken[1])
        margins = taken[1].start - window[1].start, window[1].stop - taken[1].stop, first - top, bottom - last
        values = pad(values, margins) if any(margins) else values
        own = ranges
        if ranges is not None and height != WHOLE:
            block_rows = slice((top - window[0].start) // height, ceil_div(bottom - window[0].start, height))
            own = Ranges(ranges.lowest[block_rows], ranges.highest[block_rows])
        blocks = Blocks(values, scheme, hadamard_block, values.device, name, ranges=own, overall=overall, checks=checks)
        return quantize_blocks(blocks, rounding)

    runs = [quantize_run(top, min(top + step, window[0].stop)) for top in range(window[0].start, window[0].stop, step)]
    weight = sharding.join_rows([replace(run, global_scales=None) for run in runs])
    return cut(replace(weight, global_scales=runs[0].global_scales), window, rows, cols)


def _length(span: slice) -> int:
    return span.stop - span.start
