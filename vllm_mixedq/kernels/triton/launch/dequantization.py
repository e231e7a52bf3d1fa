"""Launch plans that turn rows of a weight into plain values: an embedding's lookup, and a large batch on cuBLAS."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import Bound, Operands
from vllm_mixedq.kernels.slabs import multiply_slab, slabs_of
from vllm_mixedq.kernels.triton.device import dequantize
from vllm_mixedq.kernels.triton.launch.planning import tile_arguments, weight_arguments
from vllm_mixedq.kernels.triton.launch.replay import Replay
from vllm_mixedq.kernels.triton.launch.runner import TritonLaunch, run
from vllm_mixedq.kernels.triton.launch.tiles import Tiles
from vllm_mixedq.kernels.triton.launch.variants import dequantizing_variant
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.schema import ceil_div

MAX_SLAB_BYTES = 128 << 20

# A step of 256 reads whole 32-byte sectors of even a 1-bit plane. There is no input, and so no `block_m`.
_TILES = Tiles(block_m=0, block_n=16, block_k=256, num_warps=4, num_stages=1)
_NARROW_TILES = _TILES._replace(block_n=64, block_k=64)


def plan_look_up(weight: QuantizedWeight, row_numbers: Tensor) -> tuple[Tensor, TritonLaunch]:
    """Return the float32 `[M, cols]` output, and the launch that fills it with those rows."""
    device = weight.codes.device
    if row_numbers.ndim != 1 or row_numbers.dtype not in (torch.int32, torch.int64) or row_numbers.device != device:
        found = f"{row_numbers.dtype} {list(row_numbers.shape)} on {row_numbers.device}"
        raise ValueError(f"the row numbers must be a vector of int32 or int64 on {device}, not {found}")
    out = weight.codes.new_empty(len(row_numbers), weight.cols, dtype=torch.float32)
    return out, _launch(weight, row_numbers.contiguous(), 0, out)


class SlabPlan(NamedTuple):
    """A multiplication on cuBLAS, by one slab of the weight's rows after another, all through one buffer."""

    buffer: Tensor
    slabs: list[slice]
    launches: list[TritonLaunch]
    """Each writes its slab at the start of the buffer."""

    def run(self, x: Tensor, bias: Tensor | None) -> Tensor:
        out = x.new_empty(len(x), self.slabs[-1].stop)
        for rows, launch in zip(self.slabs, self.launches, strict=True):
            run(launch, x.device)
            multiply_slab(x, self.buffer, bias, rows, out)
        return out

    def bind(self, operands: Operands) -> Bound:
        replays = [Replay([launch], (*operands.tensors, self.buffer)) for launch in self.launches]
        slabs, buffer_shape = self.slabs, self.buffer.shape

        def multiply(x: Tensor, bias: Tensor | None, addresses: list[int]) -> Tensor:
            out, buffer = x.new_empty(len(x), slabs[-1].stop), x.new_empty(buffer_shape)
            for rows, replay in zip(slabs, replays, strict=True):
                replay(x, [*addresses, buffer.data_ptr()])
                multiply_slab(x, buffer, bias, rows, out)
            return out

        return multiply


def plan_slabs(operands: Operands) -> SlabPlan:
    x, weight = operands.x, operands.weight
    slabs = slabs_of(range(weight.rows), weight.cols * x.itemsize, MAX_SLAB_BYTES)
    buffer = x.new_empty(slabs[0].stop, weight.cols)
    launches = [_launch(weight, None, rows.start, buffer[: rows.stop - rows.start]) for rows in slabs]
    return SlabPlan(buffer, slabs, launches)


def _launch(weight: QuantizedWeight, row_numbers: Tensor | None, first_row: int, out: Tensor) -> TritonLaunch:
    # Planes are read in vectors only if the step divides K.
    tiles = _TILES if weight.cols % _TILES.block_k == 0 else _NARROW_TILES
    arguments = {
        **weight_arguments(weight),
        "RowNumbers": row_numbers,
        "Out": out,
        "first_row": first_row,
        "num_rows": len(out),
        "VARIANT": dequantizing_variant(weight.scheme, weight.cols, weight.block, tiles.block_k),
        **tile_arguments(tiles),
    }
    num_tiles = ceil_div(len(out), tiles.block_n) * ceil_div(weight.cols, tiles.block_k)
    return TritonLaunch(dequantize.dequantize_rows, (num_tiles,), arguments)
