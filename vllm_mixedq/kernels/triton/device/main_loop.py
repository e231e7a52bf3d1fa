"""One tile of a multiplication, for every scheme. The dense GEMM and the grouped one differ in how they find it.

`VARIANT`, a `variants.GemmVariant`, says what the numbers are and where their scales go. `TILES`, a `tiles.Tiles`,
says how the work is cut up.
"""

import triton
import triton.language as tl

from vllm_mixedq.kernels.triton.device.decoders import decode_scales, decode_weights
from vllm_mixedq.kernels.triton.device.loaders import (
    load_codes,
    load_run_scales,
    load_scales_in_words,
    load_tile,
    load_zeros,
    order_by_lane,
    row_numbers,
)
from vllm_mixedq.kernels.triton.device.quantize import absmax, group_scales, rounded

# Where the scales of groups are applied.
SCALE_RESULT = tl.constexpr(0)  # there are no groups, and the tensor cores sum all of K
SCALE_SUMS = tl.constexpr(1)  # to each step's sums, which are added up in float32
SCALE_WEIGHTS = tl.constexpr(2)  # to the decoded weights, so that a step can span several groups
SCALE_IN_MMA = tl.constexpr(3)  # by block-scaled tensor cores

_BAND_TILES = tl.constexpr(8)
# The search for the tokens' absmax reads this many values at a time.
_SEARCHED_VALUES = tl.constexpr(4096)


@triton.jit
def tile_origin(tile, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Return a tile's first row and column. Tiles are numbered down a band of tokens, to share operands in L2."""
    band_size = _BAND_TILES * tl.cdiv(N, BLOCK_N)
    top = tile // band_size * _BAND_TILES
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - top, _BAND_TILES)
    in_band = tile % band_size
    return (top + in_band % height) * BLOCK_M, in_band // height * BLOCK_N


@triton.jit
def share_of_steps(K, TILES: tl.constexpr):
    """Return the first and the end of the steps along K that axis 1 gives this program."""
    num_steps, split, num_splits = tl.cdiv(K, TILES.block_k), tl.program_id(1), tl.num_programs(1)
    return split * num_steps // num_splits, (split + 1) * num_steps // num_splits


@triton.jit
def multiply_tile(
    X,  # [M, K]: 16-bit values, or codes
    GroupScales,  # the input's: float32 [groups, M], or bytes [M, groups] for SCALE_IN_MMA; or None
    TokenScales,  # the input's: float32 [M], or [1] if stored; or None
    Codes,  # [N, packed K], from `first_code_row` on
    Scales,  # [block rows, groups], or None if `Codes` are the values themselves
    Zeros,  # [groups, packed block rows], or None
    GlobalScales,  # one for every `global_rows`, or None
    x_rows,  # the tile's first token, or a vector of its tokens; those from M on are padding
    first_n,
    first_code_row,
    M,
    N,
    K,
    stride_x,
    stride_codes,
    stride_scales,
    stride_zeros,
    block_height,
    global_rows,
    VARIANT: tl.constexpr,
    TILES: tl.constexpr,
):
    """Return float32 sums, with every scale applied, over the share of K that axis 1 gives this program."""
    BLOCK_M: tl.constexpr = TILES.block_m
    BLOCK_N: tl.constexpr = TILES.block_n
    SWAP: tl.constexpr = TILES.swap
    IS_EXACT_SUM: tl.constexpr = VARIANT.operand == tl.int8 and VARIANT.method == SCALE_RESULT

    first_step, end_step = share_of_steps(K, TILES)
    # Past an edge, the last row's scales stand in: what they give is never stored.
    tokens = tl.minimum(row_numbers(x_rows, BLOCK_M), M - 1)
    rows = tl.minimum(first_n + tl.arange(0, BLOCK_N), N - 1)
    block_rows = rows if VARIANT.one_row_blocks else rows // block_height
    if Scales is not None:
        scale_rows = Scales + (first_n // block_height if VARIANT.one_block_row else block_rows) * stride_scales

    token_scales = None
    if TILES.quantizes and TokenScales is not None:
        token_scales = tl.load(TokenScales + tl.zeros((1,), tl.int32))
    elif TILES.quantizes and not VARIANT.input_steps:
        token_scales = _find_token_scales(X, x_rows, M, K, stride_x, VARIANT, TILES)

    total = tl.zeros((BLOCK_N, BLOCK_M) if SWAP else (BLOCK_M, BLOCK_N), tl.int32 if IS_EXACT_SUM else tl.float32)
    # Triton prefetches only what goes into the tensor cores, unless the loop itself names a number of stages.
    for step in tl.range(first_step, end_step, num_stages=TILES.num_stages if VARIANT.scales_per_word else None):
        x = _load_input(X, x_rows, step, M, K, stride_x, stride_codes, VARIANT, TILES)
        codes = load_codes(Codes, first_code_row + first_n, step, first_code_row + N, stride_codes, VARIANT, TILES)
        if VARIANT.method == SCALE_IN_MMA:
            x_scales = _load_mma_scales(GroupScales, x_rows, step, M, stride_scales, BLOCK_M, VARIANT, TILES)
            scales = _load_mma_scales(Scales, first_n, step, N, stride_scales, BLOCK_N, VARIANT, TILES)
            total = _block_scaled_dot(x, x_scales, codes, scales, total, VARIANT, SWAP)
        else:
            groups = groups_of_step(step, stride_scales, VARIANT, TILES)
            zeros = None
            if Zeros is not None:
                zeros = load_zeros(Zeros, block_rows[:, None], groups, stride_zeros, VARIANT)
            scales = None
            if VARIANT.method == SCALE_WEIGHTS:
                stored = load_run_scales(Scales, block_rows[:, None], groups, stride_scales, VARIANT)
                scales = decode_scales(stored, VARIANT.scale_kind, VARIANT.scaling_type)
            w = decode_weights(codes, zeros, scales, VARIANT)
            if VARIANT.orders_by_lane:
                w = order_by_lane(w)

            x_scales = None
            if TILES.quantizes:
                x, x_scales = _quantize_tile(x, token_scales, VARIANT)
            elif GroupScales is not None:
                x_scales = tl.load(GroupScales + tl.cast(step // VARIANT.input_steps, tl.int64) * M + tokens)
            x = x.to(VARIANT.operand)

            if VARIANT.method == SCALE_SUMS:
                if VARIANT.scales_per_word:
                    group = step // VARIANT.weight_steps
                    place = group % VARIANT.scales_per_word
                    stored = load_scales_in_words(Scales, block_rows, group, place, stride_scales, VARIANT)
                    scales = decode_scales(stored, VARIANT.scale_kind)
                elif VARIANT.weight_steps:
                    scales = decode_scales(tl.load(scale_rows + step // VARIANT.weight_steps), VARIANT.scale_kind)
                total += _scaled_sums(x, x_scales, w, scales, zeros, VARIANT, SWAP)
            else:
                total = _dot(x, w, total, SWAP)
                if VARIANT.waits_each_step:
                    total = _wait_for_wgmma(total)

    factors = tl.full((BLOCK_N,), VARIANT.gain, tl.float32)
    if Scales is not None and not VARIANT.weight_group and VARIANT.method != SCALE_IN_MMA:
        factors *= decode_scales(tl.load(scale_rows), VARIANT.scale_kind)
    if GlobalScales is not None:
        factors *= tl.load(GlobalScales + rows // global_rows)
    result = total.to(tl.float32) * _along_n(factors, SWAP)
    if TokenScales is not None:
        result *= tl.load(TokenScales) if VARIANT.stored_input_scale else _along_m(tl.load(TokenScales + tokens), SWAP)
    elif token_scales is not None:
        result *= _along_m(token_scales, SWAP)
    return result


@triton.jit
def store_tile(result, Bias, PairScales, Out, off_m, first_n, M, N, stride_out, TILES: tl.constexpr):
    """Add the bias and scale in float32, then round once and store. `off_m` are rows of `Out`, which has M."""
    SWAP: tl.constexpr = TILES.swap
    off_n = first_n + tl.arange(0, TILES.block_n)
    mask_m, mask_n = off_m < M, off_n < N
    if Bias is not None:
        result += _along_n(tl.load(Bias + off_n, mask=mask_n, other=0.0).to(tl.float32), SWAP)
    if PairScales is not None:
        result *= _along_m(tl.load(PairScales + off_m, mask=mask_m, other=0.0), SWAP)
    addresses = Out + _along_m(off_m.to(tl.int64) * stride_out, SWAP) + _along_n(off_n, SWAP)
    tl.store(addresses, result.to(Out.dtype.element_ty), mask=_along_m(mask_m, SWAP) & _along_n(mask_n, SWAP))


@triton.jit
def _along_m(values, SWAP: tl.constexpr):
    return values[None, :] if SWAP else values[:, None]


@triton.jit
def _along_n(values, SWAP: tl.constexpr):
    return values[:, None] if SWAP else values[None, :]


@triton.jit
def _load_input(X, x_rows, step, M, K, stride_x, stride_codes, VARIANT: tl.constexpr, TILES: tl.constexpr):
    # FP4 meets FP4 in the tensor cores, and is then packed as the weight is.
    IS_PACKED: tl.constexpr = VARIANT.method == SCALE_IN_MMA and VARIANT.bits == 4
    COLS: tl.constexpr = TILES.block_k // 2 if IS_PACKED else TILES.block_k
    num_cols = stride_codes if IS_PACKED else K
    ROWS: tl.constexpr = TILES.block_m
    return load_tile(
        X, x_rows, step * COLS, M, num_cols, stride_x, ROWS, COLS, VARIANT.even_k, VARIANT.tma, VARIANT.orders_by_lane
    )


@triton.jit
def groups_of_step(step, num_groups, VARIANT: tl.constexpr, TILES: tl.constexpr):
    """Return `[1, runs]` weight groups, one for each run of the step's columns that shares a scale."""
    RUNS: tl.constexpr = TILES.block_k // VARIANT.run_width
    groups = tl.arange(0, RUNS)[None, :]
    if VARIANT.weight_group:
        groups += step * RUNS
        if VARIANT.weight_group != VARIANT.run_width:
            groups //= VARIANT.weight_group // VARIANT.run_width
        if not VARIANT.even_k:
            groups = tl.minimum(groups, num_groups - 1)
    return groups


@triton.jit
def _find_token_scales(X, x_rows, M, K, stride_x, VARIANT: tl.constexpr, TILES: tl.constexpr):
    """Return each token's dynamic scale, from a pass over all of K, whatever share of it this program multiplies."""
    ROWS: tl.constexpr = TILES.block_m
    COLS: tl.constexpr = _SEARCHED_VALUES // ROWS
    DTYPE: tl.constexpr = X.dtype.element_ty
    # Without their signs, floats are in the order of their bits, and NaN is the largest.
    BITS: tl.constexpr = tl.int32 if tl.float32 == DTYPE else tl.int16
    MAGNITUDE: tl.constexpr = 0x7FFFFFFF if tl.float32 == DTYPE else 0x7FFF
    largest = tl.zeros((ROWS, COLS), BITS)
    for first_col in tl.range(0, K, COLS, num_stages=TILES.num_stages):
        x = load_tile(X, x_rows, first_col, M, K, stride_x, ROWS, COLS, False)
        largest = tl.maximum(largest, x.to(BITS, bitcast=True) & MAGNITUDE)
    magnitudes = tl.max(largest, axis=1).to(BITS).to(DTYPE, bitcast=True).to(tl.float32)
    return group_scales(magnitudes, 1.0, VARIANT.input_max_code, VARIANT.input_scale_kind)


@triton.jit
def _quantize_tile(x, scales, VARIANT: tl.constexpr):
    """Return the tile's codes and its scales. With no `scales` for whole tokens, the tile is a dynamic group."""
    x = x.to(tl.float32)
    if scales is None:
        scales = group_scales(absmax(x, 1), 1.0, VARIANT.input_max_code, VARIANT.input_scale_kind)
    return rounded(x, scales[:, None], VARIANT.input_max_code, VARIANT.operand == tl.int8), scales


@triton.jit
def _dot(x, w, total, SWAP: tl.constexpr):
    OUT: tl.constexpr = tl.int32 if x.dtype == tl.int8 else tl.float32
    # With no limit, the compiler would fold the addition that follows a fresh FP8 sum into the short accumulator.
    LIMIT: tl.constexpr = x.shape[1] if total is None and x.dtype.is_fp8() else None
    left, right = w if SWAP else x, tl.trans(x if SWAP else w)
    return tl.dot(left, right, total, input_precision="ieee", max_num_imprecise_acc=LIMIT, out_dtype=OUT)


@triton.jit
def _wait_for_wgmma(total):
    """Return the sums, once the tensor cores have finished them.

    Triton would leave a step's last `wgmma`s running into the next step, where ptxas before 13.3 reuses the
    registers that they read the weight from. Triton cannot see through this move, so it waits; ptxas removes it.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], total.dtype, True, 1)


@triton.jit
def _scaled_sums(x, x_scales, w, scales, zeros, VARIANT: tl.constexpr, SWAP: tl.constexpr):
    sums = _dot(x, w, None, SWAP).to(tl.float32)
    if zeros is not None and VARIANT.bits == 8 and VARIANT.operand == tl.int8:
        # An 8-bit code less its zero point overflows int8, so it was decoded as if that were 128.
        shifts = tl.reshape(128 - zeros, (w.shape[0],)).to(tl.float32)
        sums += _along_m(tl.sum(x.to(tl.float32), axis=1), SWAP) * _along_n(shifts, SWAP)
    factors = 1.0
    if scales is not None:
        factors = scales if VARIANT.one_block_row else _along_n(scales, SWAP)
    if VARIANT.input_steps:
        factors = factors * _along_m(x_scales, SWAP)
    return sums * factors


@triton.jit
def _load_mma_scales(Scales, rows, step, count, groups, ROWS: tl.constexpr, VARIANT: tl.constexpr, TILES: tl.constexpr):
    COLS: tl.constexpr = TILES.block_k // VARIANT.run_width
    if VARIANT.even_k:
        groups = groups // COLS * COLS
    return load_tile(Scales, rows, step * COLS, count, groups, groups, ROWS, COLS, VARIANT.even_k)


@triton.jit
def _block_scaled_dot(x, x_scales, codes, scales, total, VARIANT: tl.constexpr, SWAP: tl.constexpr):
    TYPE: tl.constexpr = tl.constexpr("e2m1" if VARIANT.bits == 4 else "e4m3")
    if SWAP:
        total = tl.dot_scaled(codes, scales, TYPE, tl.trans(x), x_scales, TYPE, total)
    else:
        total = tl.dot_scaled(x, x_scales, TYPE, tl.trans(codes), scales, TYPE, total)
    return total
