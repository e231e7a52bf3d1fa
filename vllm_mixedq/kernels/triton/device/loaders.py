"""Device code that reads tiles of packed codes, scales and zero points. `numerics/` defines the layouts.

`VARIANT` is a `variants.GemmVariant`, and `TILES` is a `tiles.Tiles`.
"""

import triton
import triton.language as tl


@triton.jit
def row_numbers(which_rows, ROWS: tl.constexpr):
    """Return a tile's row numbers, given either its first row or a vector of scattered ones."""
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
    BY_LANE: tl.constexpr = False,  # the columns come in the order of `order_by_lane`; not with TMA
):
    """Return `[ROWS, COLS]` values, with zeros past the matrix's edges."""
    if TMA and len(which_rows.shape) == 0:
        tile = Matrix.load([which_rows, first_col])
    else:
        rows = row_numbers(which_rows, ROWS)[:, None]
        cols = tl.arange(0, COLS)
        if BY_LANE:
            cols = cols // 8 % 4 * (COLS // 4) + cols // 32 * 8 + cols % 8
        cols = cols[None, :]
        mask = rows < num_rows
        if not EVEN:
            mask = mask & (first_col + cols < num_cols)
        tile = tl.load(Matrix + (rows.to(tl.int64) * stride + cols) + first_col, mask=mask, other=0.0)
    return tile


@triton.jit
def load_codes(Codes, first_n, step, N, row_bytes, VARIANT: tl.constexpr, TILES: tl.constexpr):
    """Return one step's codes, still packed. Widths other than 4 and 8 bits give a tuple of planes."""
    ROWS: tl.constexpr = TILES.block_n
    if VARIANT.bits > 8:
        # The weight is not quantized, and `row_bytes` counts its values.
        codes = load_tile(
            Codes, first_n, step * TILES.block_k, N, row_bytes, row_bytes, ROWS, TILES.block_k, VARIANT.even_k
        )
    elif VARIANT.bits == 8 or VARIANT.bits == 4:
        BYTES: tl.constexpr = TILES.block_k * VARIANT.bits // 8
        codes = load_tile(
            Codes, first_n, step * BYTES, N, row_bytes, row_bytes, ROWS, BYTES, VARIANT.even_k, VARIANT.tma
        )
    else:
        codes = ()
        for plane in tl.static_range(3):
            if VARIANT.bits & (4 >> plane):
                codes += (_load_plane(Codes, first_n, step, N, row_bytes, 4 >> plane, VARIANT, TILES),)
    return codes


@triton.jit
def _load_plane(Codes, first_n, step, N, row_bytes, WIDTH: tl.constexpr, VARIANT: tl.constexpr, TILES: tl.constexpr):
    """Return a plane as uint32 `[rows, octets]`. An octet is eight codes, and takes `WIDTH` bytes of the plane."""
    # The wider planes come before this one, in the row and in the code.
    BELOW: tl.constexpr = VARIANT.bits & -(2 * WIDTH)
    BYTES: tl.constexpr = TILES.block_k * WIDTH // 8
    octets = row_bytes // VARIANT.bits
    if VARIANT.even_k:
        # This changes no value. It shows the compiler the alignment, without which it would load byte by byte.
        octets = octets // (TILES.block_k // 8) * (TILES.block_k // 8)
    fields = load_tile(
        Codes + octets * BELOW,
        first_n,
        step * BYTES,
        N,
        octets * WIDTH,
        octets * VARIANT.bits,
        TILES.block_n,
        BYTES,
        VARIANT.even_k,
    )
    if WIDTH >= 2:
        fields = _joined(fields, tl.uint16)
    if WIDTH == 4:
        fields = _joined(fields, tl.uint32)
    return fields.to(tl.uint32)


@triton.jit
def _joined(parts, DTYPE: tl.constexpr):
    """Return each two columns as one little-endian integer of twice the width."""
    ROWS: tl.constexpr = parts.shape[0]
    COLS: tl.constexpr = parts.shape[1] // 2
    low, high = tl.split(tl.reshape(parts, (ROWS, COLS, 2)))
    return low.to(DTYPE) | (high.to(DTYPE) << parts.dtype.primitive_bitwidth)


@triton.jit
def load_zeros(Zeros, block_rows, groups, stride, VARIANT: tl.constexpr):
    """Return the zero points of these blocks, as int32."""
    BITS: tl.constexpr = VARIANT.bits
    UNIT: tl.constexpr = 32 if VARIANT.zeros_in_words else 8
    if VARIANT.zeros_in_words:
        Zeros, stride = Zeros.to(tl.pointer_type(tl.int32)), stride // 4
    starts = Zeros + groups * stride
    zeros = 0
    for plane in tl.static_range(4):
        if BITS & (8 >> plane):
            positions, below = block_rows * (8 >> plane), BITS & -(16 >> plane)
            packed = tl.load(starts + stride // BITS * below + positions // UNIT).to(tl.int32)
            shifts = _as_if_loaded(positions % UNIT, Zeros) if VARIANT.uses_mma_sync else positions % UNIT
            zeros |= ((packed >> shifts) & ((1 << (8 >> plane)) - 1)) << below
    return zeros


@triton.jit
def load_run_scales(Scales, block_rows, groups, stride, VARIANT: tl.constexpr):
    """Return the stored `[rows, runs]` scales of a step, for `[rows, 1]` block rows and `[1, runs]` groups."""
    if VARIANT.scales_per_word:
        # A step starts on a word, so each run has the same place in its word at every step.
        places = tl.arange(0, groups.shape[1])[None, :] % VARIANT.scales_per_word
        stored = load_scales_in_words(Scales, block_rows, groups, _as_if_loaded(places, Scales), stride, VARIANT)
    else:
        stored = tl.load(Scales + block_rows * stride + groups)
    return stored


@triton.jit
def load_scales_in_words(Scales, block_rows, groups, places, stride, VARIANT: tl.constexpr):
    """Return stored scales, each cut out of the word that holds it: no asynchronous copy is narrower."""
    PER_WORD: tl.constexpr = VARIANT.scales_per_word
    FIELD: tl.constexpr = tl.int8 if PER_WORD == 4 else tl.int16 if PER_WORD == 2 else tl.int32
    words = tl.load(Scales.to(tl.pointer_type(tl.int32)) + block_rows * (stride // PER_WORD) + groups // PER_WORD)
    return (words >> (places * (32 // PER_WORD))).to(FIELD).to(Scales.dtype.element_ty, bitcast=True)


@triton.jit
def _as_if_loaded(values, Anywhere):
    """Return values that are not negative, as the result of a load that reads nothing.

    Triton decodes a weight in the registers that the tensor cores read only if all that goes into it is loaded or
    constant. A plain `tl.arange` would send every decoded tile through shared memory.
    """
    return tl.load(Anywhere.to(tl.pointer_type(tl.int32)) + tl.zeros_like(values), mask=values < 0, other=values)


@triton.jit
def order_by_lane(tile):
    """Reorder a step's columns so that each lane of `mma.sync` multiplies one quarter of them, all adjacent.

    Four lanes take a row's octets in turn. In this order a lane reads its codes from shared memory in one piece, with
    no bank conflict, and needs fewer scales and zero points. The input is loaded in the same order.
    """
    ROWS: tl.constexpr = tile.shape[0]
    COLS: tl.constexpr = tile.shape[1]
    TURNS: tl.constexpr = COLS // 32
    return tl.reshape(tl.permute(tl.reshape(tile, (ROWS, 4, TURNS, 8)), (0, 2, 1, 3)), (ROWS, COLS))


@triton.jit
def spread(per_run, WIDTH: tl.constexpr):
    """Repeat each column of `[rows, runs]`, so that the result broadcasts over `[rows, WIDTH]`."""
    ROWS: tl.constexpr = per_run.shape[0]
    RUNS: tl.constexpr = per_run.shape[1]
    if RUNS > 1:
        per_run = tl.reshape(tl.broadcast_to(per_run[:, :, None], (ROWS, RUNS, WIDTH // RUNS)), (ROWS, WIDTH))
    return per_run
