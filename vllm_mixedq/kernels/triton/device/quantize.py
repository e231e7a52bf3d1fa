"""Activation quantization in one launch: find the absmax, scale, clamp and cast."""

import triton
import triton.language as tl

from vllm_mixedq.kernels.triton.device.decoders import E4M3_SCALES, UE8M0_SCALES
from vllm_mixedq.numerics import codes

_SMALLEST_SCALE = tl.constexpr(codes.SMALLEST_SCALE)
# Adding this pushes a float32's fraction out of its mantissa, which rounds it to nearest, ties to even.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def absmax(values, AXIS: tl.constexpr = None):
    """Return the largest magnitude of float32 values, or NaN if there is one, which `tl.max` would pass over.

    Integer and FP4 codes have no NaN, so it reaches the result through the scale. As an integer, it is the largest.
    """
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=AXIS).to(tl.float32, bitcast=True)


@triton.jit
def _larger(values, others):
    return tl.maximum(values, others, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _nearest_e4m3(values):
    """Return the values rounded to e4m3, as a cast would, on cards that lack the type too."""
    binades = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    rounder = tl.maximum(binades, 2.0**-6) * (_ROUNDER / 8)
    return (values + rounder) - rounder


@triton.jit
def group_scales(largest, outer_scale, MAX_CODE: tl.constexpr, SCALE_KIND: tl.constexpr):
    scales = tl.math.div_rn(largest, MAX_CODE)
    if SCALE_KIND == E4M3_SCALES:
        scales = tl.minimum(tl.math.div_rn(scales, outer_scale), 448.0, propagate_nan=tl.PropagateNan.ALL)
        scales = _nearest_e4m3(scales) * outer_scale
    else:
        scales = _larger(scales, _SMALLEST_SCALE)
        if SCALE_KIND == UE8M0_SCALES:
            powers = ((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
            scales = tl.where(scales == scales, powers, scales)
    return scales


@triton.jit
def _divided(x, scales, LIMIT: tl.constexpr):
    """Return `x / scales` as PyTorch rounds it, for the price of the GPU's fast division, which breaks ties at random.

    One Newton step mends the product with the reciprocal. An e4m3 scale can be zero, and then gives zeros.
    """
    reciprocals = tl.where(scales >= _SMALLEST_SCALE, tl.math.div_rn(1.0, scales), 0.0)
    # An infinite estimate would turn into NaN.
    estimates = tl.clamp(x * reciprocals, -LIMIT, LIMIT)
    return tl.fma(tl.fma(estimates, -scales, x), reciprocals, estimates)


@triton.jit
def rounded(x, scales, MAX_CODE: tl.constexpr, IS_INTEGER: tl.constexpr):
    """Scale, saturate, and round to an integer or to FP4. FP8 is left to the cast."""
    MIN_CODE: tl.constexpr = -MAX_CODE - 1 if IS_INTEGER else -MAX_CODE
    values = tl.clamp(_divided(x, scales, 2 * MAX_CODE), MIN_CODE, MAX_CODE, propagate_nan=tl.PropagateNan.ALL)
    if IS_INTEGER:
        values = (values + _ROUNDER) - _ROUNDER
    elif MAX_CODE == 6:
        magnitudes = tl.abs(values)
        rounder = tl.where(magnitudes < 2, 0.5, tl.where(magnitudes < 4, 1.0, 2.0)) * _ROUNDER
        values = (values + rounder) - rounder
    return values


@triton.jit
def _packed_fp4(values):
    """Return the codes of values that FP4 holds, two to a byte."""
    # Scaled so, a float16's exponent and top mantissa bit are FP4's, for its subnormal too.
    bits = (values * 2.0**-14).to(tl.float16).to(tl.uint16, bitcast=True)
    nibbles = (((bits >> 9) & 7) | ((bits >> 12) & 8)).to(tl.uint8)
    low, high = tl.split(tl.reshape(nibbles, (values.shape[0] // 2, 2)))
    return low | (high << 4)


@triton.jit
def _scale_of_token(x_row, K, MAX_CODE: tl.constexpr, SCALE_KIND: tl.constexpr, BLOCK_K: tl.constexpr):
    """Return a token's only scale, or the global one that goes above its groups' e4m3 scales."""
    largest = tl.zeros((BLOCK_K,), tl.float32)
    for k in range(0, K, BLOCK_K):
        off_k = k + tl.arange(0, BLOCK_K)
        largest = _larger(largest, tl.abs(tl.load(x_row + off_k, mask=off_k < K, other=0.0).to(tl.float32)))
    if SCALE_KIND == E4M3_SCALES:
        scale = _larger(tl.math.div_rn(absmax(largest), MAX_CODE * 448.0), _SMALLEST_SCALE)
    else:
        scale = group_scales(absmax(largest), 1.0, MAX_CODE, SCALE_KIND)
    return scale


@triton.jit
def _store_group_scales(GroupScales, scales, outer_scale, token, groups, M, num_groups):
    STORED: tl.constexpr = GroupScales.dtype.element_ty
    if tl.float32 == STORED:
        tl.store(GroupScales + groups.to(tl.int64) * M + token, scales, mask=groups < num_groups)
    else:
        stored = (
            (scales / outer_scale).to(STORED)
            if STORED.is_fp8()
            else (scales.to(tl.int32, bitcast=True) >> 23).to(STORED)
        )
        tl.store(GroupScales + token * num_groups + groups, stored, mask=groups < num_groups)


@triton.jit(do_not_specialize=["M"])
def quantize_input(
    X,  # [M, K]
    Out,  # [M, K] int8 or e4m3 codes; uint8 packed FP4; or, in the type of X, the values that the codes stand for
    GroupScales,  # float32 [groups, M]; [M, groups] in the scales' own 8-bit type; or None
    TokenScales,  # [M], or None
    StoredScale,  # the static or global scale, or None
    M,
    K,
    stride_x,
    stride_out,
    MAX_CODE: tl.constexpr,
    IS_INTEGER: tl.constexpr,
    SCALE_KIND: tl.constexpr,
    GROUP: tl.constexpr,  # 0: one scale a token
    BLOCK_K: tl.constexpr,
):
    """Quantize `X`. Axis 0 is the token, and axis 1 shares its columns unless a scale needs the whole token."""
    OUT: tl.constexpr = Out.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    x_row = X + token * stride_x
    out_row = Out + token * stride_out

    if StoredScale is not None:
        outer_scale = tl.load(StoredScale)
    elif GROUP == 0 or SCALE_KIND == E4M3_SCALES:
        outer_scale = _scale_of_token(x_row, K, MAX_CODE, SCALE_KIND, BLOCK_K)
        if TokenScales is not None:
            tl.store(TokenScales + token, outer_scale)
    else:
        outer_scale = 1.0

    for block in range(tl.program_id(1), tl.cdiv(K, BLOCK_K), tl.num_programs(1)):
        off_k = block * BLOCK_K + tl.arange(0, BLOCK_K)
        x = tl.load(x_row + off_k, mask=off_k < K, other=0.0).to(tl.float32)
        if GROUP == 0:
            scales = outer_scale
        else:
            x = tl.reshape(x, (BLOCK_K // GROUP, GROUP))
            scales = group_scales(absmax(x, 1), outer_scale, MAX_CODE, SCALE_KIND)
            if GroupScales is not None:
                groups = block * (BLOCK_K // GROUP) + tl.arange(0, BLOCK_K // GROUP)
                _store_group_scales(GroupScales, scales, outer_scale, token, groups, M, tl.cdiv(K, GROUP))
            scales = scales[:, None]
        values = rounded(x, scales, MAX_CODE, IS_INTEGER)

        if OUT.primitive_bitwidth > 8:
            if MAX_CODE == 448:
                values = _nearest_e4m3(values)
            values *= scales
            if tl.float16 == OUT:
                # The largest float16 can round up to a value that the type lacks.
                values = tl.clamp(values, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL)
        values = tl.reshape(values, (BLOCK_K,))
        if tl.uint8 == OUT:
            off_bytes = block * (BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)
            tl.store(out_row + off_bytes, _packed_fp4(values), mask=off_bytes < stride_out)
        else:
            tl.store(out_row + off_k, values.to(OUT), mask=off_k < K)
