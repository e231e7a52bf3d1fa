"""Device code that turns codes into the type that the tensor cores take. `numerics/` defines the values.

No conversion instruction is needed. A code is laid into the fields of a 16-bit float, two to a register:
an integer lands in the mantissa of a power of two, which is then subtracted, and a small float lands in the
exponent and the mantissa, where it is off by a power of two. Both are exact, and neither needs an FP8 type.
"""

import triton
import triton.language as tl

from vllm_mixedq.kernels.triton.loaders import spread

# How a scale tensor is read.
FLOAT_SCALES = tl.constexpr(0)
UE8M0_SCALES = tl.constexpr(1)
E4M3_SCALES = tl.constexpr(2)


# In `lop3`, the truth table 0xea is `a & b | c`, and 0xa8 is `(a | b) & c`.


@triton.constexpr_function
def _widening_ptx(shift, mask, ones):
    """Return PTX for `(byte << shift) & mask | ones` on four signed bytes, which gives four 16-bit values."""
    # A selector nibble of 8 + i fills a byte with the sign of byte i.
    lines = ["{ .reg .b32 low, high;", "prmt.b32 low, $2, 0, 0x9180;", "prmt.b32 high, $2, 0, 0xb3a2;"]
    for result, pair in (("$0", "low"), ("$1", "high")):
        lines += [
            f"shl.b32 {pair}, {pair}, {shift};",
            f"lop3.b32 {result}, {pair}, {mask * 0x10001:#x}, {ones * 0x10001:#x}, 0xea;",
        ]
    return "\n".join([*lines, "}"])


@triton.constexpr_function
def _nibble_ptx(shift, mask, ones):
    """Return PTX that makes 16-bit values of four bytes' low nibbles, and then of their high ones."""
    lines = ["{ .reg .b32 low, high, bits, sign;", "prmt.b32 low, $4, 0, 0x4140;", "prmt.b32 high, $4, 0, 0x4342;"]
    for result, pair, first in (("$0", "low", 0), ("$1", "high", 0), ("$2", "low", 4), ("$3", "high", 4)):
        if ones:
            lines += [
                f"shr.b32 bits, {pair}, {first};",
                f"lop3.b32 {result}, bits, 0xf000f, {ones * 0x10001:#x}, 0xea;",
            ]
        else:
            # One copy of the nibble gives the sign, and another the magnitude.
            lines += [
                f"and.b32 bits, {pair}, {0xF000F << first:#x};",
                f"shl.b32 sign, bits, {12 - first};",
                f"shl.b32 bits, bits, {shift - first};",
                f"lop3.b32 {result}, bits, sign, {mask * 0x10001:#x}, 0xa8;",
            ]
    return "\n".join([*lines, "}"])


@triton.jit
def _lay_into_halves(codes, FORM: tl.constexpr):
    """Return the codes as 16-bit floats that still lack their subtraction or their power of two."""
    MANTISSA: tl.constexpr = 7 if FORM.half == tl.bfloat16 else 10
    # The power of two whose mantissa counts in ones.
    UNIT: tl.constexpr = 0x4300 if FORM.half == tl.bfloat16 else 0x6400
    SHIFT: tl.constexpr = MANTISSA - (FORM.bits - 1 - FORM.exponent_bits)
    FIELDS: tl.constexpr = 0x8000 | (((1 << (FORM.bits - 1)) - 1) << SHIFT)
    if FORM.bits == 4:
        PTX: tl.constexpr = _nibble_ptx(SHIFT, FIELDS, 0 if FORM.exponent_bits else UNIT)
        low, high = tl.inline_asm_elementwise(PTX, "=r,=r,=r,=r,r", [codes], (tl.uint16, tl.uint16), True, 4)
        halves = tl.interleave(low, high)
    elif FORM.exponent_bits == 0:
        halves = tl.inline_asm_elementwise(_widening_ptx(0, 0xFF, UNIT), "=r,=r,r", [codes], tl.uint16, True, 4)
    else:
        # FP6 moves up its byte first, to where the sign is spread from.
        SPARE: tl.constexpr = 8 - FORM.bits
        FLOAT_PTX: tl.constexpr = _widening_ptx(SHIFT - SPARE, FIELDS, 0)
        halves = tl.inline_asm_elementwise(FLOAT_PTX, "=r,=r,r", [codes << SPARE], tl.uint16, True, 4)
    return halves.to(FORM.half, bitcast=True)


@triton.jit
def _constant(VALUE: tl.constexpr, DTYPE: tl.constexpr):
    return tl.full((1, 1), VALUE, tl.float32).to(DTYPE)


@triton.jit
def decode_weights(codes, zeros, scales, FORM: tl.constexpr):
    """Return the codes' values over `FORM.gain`, in the operand type.

    `zeros` and `scales` are `[rows, runs]`, or None where the weight has none or they are applied to the sums.
    """
    WIDTH: tl.constexpr = codes.shape[1] * (2 if FORM.bits == 4 else 1)
    if FORM.bits > 8:
        values = codes.to(FORM.operand)
    elif codes.dtype.is_fp8() and FORM.operand.is_fp8():
        values = codes
    elif FORM.bits == 8 and FORM.operand == tl.int8:
        values = tl.inline_asm_elementwise("xor.b32 $0, $1, 0x80808080;", "=r,r", [codes], tl.int8, True, 4)
    else:
        values = codes.to(tl.float16) if codes.dtype.is_fp8() else _lay_into_halves(codes, FORM)
        if FORM.exponent_bits == 0:
            UNIT: tl.constexpr = 128 if FORM.half == tl.bfloat16 else 1024
            if zeros is None:
                values -= _constant(UNIT + (1 << (FORM.bits - 1)), FORM.half)
            else:
                values -= spread((UNIT + zeros).to(tl.float32).to(FORM.half), WIDTH)
        elif FORM.lift != 1:
            values *= _constant(FORM.lift, FORM.half)

        if scales is not None:
            values = values.to(scales.dtype) * spread(scales, WIDTH)
        if FORM.operand == tl.int8:
            # Near 1536, a float16's low byte is its offset in two's complement.
            values = (values + 1536.0).to(tl.int16, bitcast=True)
        values = values.to(FORM.operand)
    return values


@triton.jit
def decode_scales(stored, KIND: tl.constexpr, DTYPE: tl.constexpr = tl.float32):
    if KIND == UE8M0_SCALES:
        if tl.bfloat16 == DTYPE:
            scales = (stored.to(tl.uint16) << 7).to(tl.bfloat16, bitcast=True)
        else:
            scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif KIND == E4M3_SCALES:
        bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        scales = bits.to(tl.float16, bitcast=True) * 256.0
    else:
        scales = stored
    return scales.to(DTYPE)
