"""Device code that reads tiles of packed codes, scales and zero points. `numerics/` defines the layouts.

`FORM` is a `forms.Form`, and `TILES` is a `tiles.Tiles`.
"""

import triton
import triton.language as tl


@triton.jit
def row_numbers(which_rows, ROWS: tl.constexpr):
    """Take the first of a run of rows, or a vector of scattered ones."""
    return which_rows if len(which_rows.shape) == 1 else which_rows + tl.arange(0, ROWS)


@triton.jit
def load_tile(
    Matrix,
    which_rows,  # as for `row_numbers`
    first_col,
    num_rows,
    num_cols,
    stride,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    EVEN: tl.constexpr,  # no column lies past the edge
    TMA: tl.constexpr = False,  # `Matrix` is a tensor descriptor, unless the rows are scattered
):
    """Return `[ROWS, COLS]` values, with zeros past the matrix's edges."""
    if TMA and len(which_rows.shape) == 0:
        tile = Matrix.load([which_rows, first_col])
    else:
        rows = row_numbers(which_rows, ROWS)[:, None]
        cols = tl.arange(0, COLS)[None, :]
        mask = rows < num_rows
        if not EVEN:
            mask = mask & (first_col + cols < num_cols)
        tile = tl.load(Matrix + (rows.to(tl.int64) * stride + cols) + first_col, mask=mask, other=0.0)
    return tile


@triton.jit
def load_codes(Codes, first_n, step, N, row_bytes, FORM: tl.constexpr, TILES: tl.constexpr):
    """Return one step's codes. Those of 4 bits stay two to a byte, and the narrow others come one to a byte."""
    ROWS: tl.constexpr = TILES.block_n
    if FORM.bits > 8:
        # The weight is not quantized, and `row_bytes` counts its values.
        codes = load_tile(
            Codes, first_n, step * TILES.block_k, N, row_bytes, row_bytes, ROWS, TILES.block_k, FORM.even_k
        )
    elif FORM.bits == 8 or FORM.bits == 4:
        BYTES: tl.constexpr = TILES.block_k * FORM.bits // 8
        codes = load_tile(Codes, first_n, step * BYTES, N, row_bytes, row_bytes, ROWS, BYTES, FORM.even_k, FORM.tma)
    else:
        codes = tl.zeros((ROWS, TILES.block_k), tl.uint8)
        for plane in tl.static_range(3):
            if FORM.bits & (4 >> plane):
                codes |= _load_plane(Codes, first_n, step, N, row_bytes, 4 >> plane, FORM, TILES)
    return codes


@triton.jit
def _load_plane(Codes, first_n, step, N, row_bytes, WIDTH: tl.constexpr, FORM: tl.constexpr, TILES: tl.constexpr):
    """Return a plane's fields, one to a byte, each at its place in the code."""
    # The wider planes come before this one, in the row and in the code.
    BELOW: tl.constexpr = FORM.bits & -(2 * WIDTH)
    BYTES: tl.constexpr = TILES.block_k * WIDTH // 8
    octets = row_bytes // FORM.bits
    if FORM.even_k:
        # Said aloud, since the compiler cannot see through the division, and would load byte by byte.
        octets = octets // (TILES.block_k // 8) * (TILES.block_k // 8)
    fields = load_tile(
        Codes + octets * BELOW,
        first_n,
        step * BYTES,
        N,
        octets * WIDTH,
        octets * FORM.bits,
        TILES.block_n,
        BYTES,
        FORM.even_k,
    )
    fields = tl.interleave(fields & 15, fields >> 4)
    if WIDTH <= 2:
        fields = tl.interleave(fields & 3, fields >> 2)
    if WIDTH == 1:
        fields = tl.interleave(fields & 1, fields >> 1)
    return fields << BELOW


@triton.jit
def load_zeros(Zeros, block_rows, groups, stride, BITS: tl.constexpr):
    """Return the zero points of these blocks, as int32."""
    starts = Zeros + groups * stride
    if BITS == 8:
        zeros = tl.load(starts + block_rows).to(tl.int32)
    else:
        zeros = 0
        for plane in tl.static_range(3):
            if BITS & (4 >> plane):
                positions = block_rows * (4 >> plane)
                packed = tl.load(starts + stride // BITS * (BITS & -(8 >> plane)) + positions // 8).to(tl.int32)
                zeros |= ((packed >> (positions % 8)) & ((1 << (4 >> plane)) - 1)) << (BITS & -(8 >> plane))
    return zeros


@triton.jit
def spread(per_run, WIDTH: tl.constexpr):
    """Repeat each column of `[rows, runs]`, so that the result broadcasts over `[rows, WIDTH]`."""
    ROWS: tl.constexpr = per_run.shape[0]
    RUNS: tl.constexpr = per_run.shape[1]
    if RUNS > 1:
        per_run = tl.reshape(tl.broadcast_to(per_run[:, :, None], (ROWS, RUNS, WIDTH // RUNS)), (ROWS, WIDTH))
    return per_run
