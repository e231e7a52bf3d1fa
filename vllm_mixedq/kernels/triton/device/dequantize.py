"""Rows of a weight as plain values: an embedding's lookup, or a slab for cuBLAS to multiply."""

import triton
import triton.language as tl

from vllm_mixedq.kernels.triton.device.decoders import decode_scales, decode_weights
from vllm_mixedq.kernels.triton.device.loaders import load_codes, load_run_scales, load_zeros
from vllm_mixedq.kernels.triton.device.main_loop import groups_of_step


@triton.jit(do_not_specialize=["first_row", "num_rows"])
def dequantize_rows(
    Codes,  # these four are as `multiply_tile` takes them
    Scales,
    Zeros,
    GlobalScales,
    RowNumbers,  # [num_rows], or None for the rows from `first_row` on
    Out,  # [num_rows, K]
    first_row,
    num_rows,
    N,
    K,
    stride_codes,
    stride_scales,
    stride_zeros,
    block_height,
    global_rows,
    VARIANT: tl.constexpr,
    TILES: tl.constexpr,
):
    """Decode and scale one tile in float32, and round it once. A row that the weight does not have is NaN."""
    num_steps = tl.cdiv(K, TILES.block_k)
    step = tl.program_id(0) % num_steps
    places = (tl.program_id(0) // num_steps).to(tl.int64) * TILES.block_n + tl.arange(0, TILES.block_n)
    is_stored = places < num_rows
    if RowNumbers is None:
        wanted = first_row + places
    else:
        wanted = tl.load(RowNumbers + places, mask=is_stored, other=0).to(tl.int64)
    rows = tl.minimum(tl.maximum(wanted, 0), N - 1)
    block_rows = (rows if VARIANT.one_row_blocks else rows // block_height)[:, None]

    groups = groups_of_step(step, stride_scales, VARIANT, TILES).to(tl.int64)
    zeros = None
    if Zeros is not None:
        zeros = load_zeros(Zeros, block_rows, groups, stride_zeros, VARIANT)
    scales = decode_scales(load_run_scales(Scales, block_rows, groups, stride_scales, VARIANT), VARIANT.scale_kind)
    if GlobalScales is not None:
        scales *= tl.load(GlobalScales + rows // global_rows)[:, None]
    if RowNumbers is not None:
        scales = tl.where((rows == wanted)[:, None], scales, float("nan"))
    values = decode_weights(load_codes(Codes, rows, step, N, stride_codes, VARIANT, TILES), zeros, scales, VARIANT)

    cols = step * TILES.block_k + tl.arange(0, TILES.block_k)[None, :]
    tl.store(Out + places[:, None] * K + cols, values.to(Out.dtype.element_ty), mask=is_stored[:, None] & (cols < K))
