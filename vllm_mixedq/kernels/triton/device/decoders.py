"""Device code that turns codes into the type that the tensor cores take. `numerics/` defines the values.

No conversion instruction is needed. A code is laid into the fields of a 16-bit float, two to a register:
an integer lands in the mantissa of a power of two, which is then subtracted, and a small float lands in the
exponent and the mantissa, where it is off by a power of two. Both are exact, and neither needs an FP8 type.
"""

import triton
import triton.language as tl

from vllm_mixedq.kernels.triton.device.loaders import spread

# How a scale tensor is read.
FLOAT_SCALES = tl.constexpr(0)
UE8M0_SCALES = tl.constexpr(1)
E4M3_SCALES = tl.constexpr(2)

_EIGHT_HALVES = tl.constexpr((tl.uint16,) * 8)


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


@triton.constexpr_function
def _octet_ptx(bits, shift, ones):
    """Return PTX that makes eight 16-bit values of an octet, given a register for each of its planes.

    A code's lowest bit lands at `shift`. Without `ones` it is a float, and its highest bit lands on the sign.
    """
    lines = ["{ .reg .b32 odd, pairs, moved, out0, out1, out2, out3;"]
    lines += [f"mov.b32 out{pair}, {ones * 0x10001:#x};" for pair in range(4)]
    below = 0
    for plane, width in enumerate(width for width in (4, 2, 1) if bits & width):
        # Each run of a field's bits: where it starts, how long it is, and where it lands.
        runs = [(0, width, shift + below)]
        below += width
        if not ones and below == bits:
            runs = [(0, width - 1, runs[0][2]), (width - 1, 1, 15)]
        lines.append(f"shr.b32 odd, ${8 + plane}, {width};")
        for pair in range(4):
            half, first = divmod(2 * width * pair, 16)
            if not first:
                # A half of the plane, under the same half moved on by one code: a shift then serves two codes.
                lines.append(f"prmt.b32 pairs, ${8 + plane}, odd, {0x7632 if half else 0x5410:#x};")
            for start, length, place in runs:
                distance = place - first - start
                lines += [
                    f"{'shl' if distance > 0 else 'shr'}.b32 moved, pairs, {abs(distance)};",
                    f"lop3.b32 out{pair}, moved, {((1 << length) - 1 << place) * 0x10001:#x}, out{pair}, 0xea;",
                ]
    return "\n".join([*lines, *(f"mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, out{pair};" for pair in range(4)), "}"])


@triton.constexpr_function
def _octet_constraints(bits):
    return ",".join(["=h"] * 8 + ["r"] * bits.bit_count())


@triton.jit
def _planes_into_halves(planes, BITS: tl.constexpr, SHIFT: tl.constexpr, ONES: tl.constexpr):
    ROWS: tl.constexpr = planes[0].shape[0]
    COLS: tl.constexpr = 8 * planes[0].shape[1]
    PTX: tl.constexpr = _octet_ptx(BITS, SHIFT, ONES)
    # The PTX splits its pairs itself, which ptxas undoes. LLVM would swap the halves of each, and swap them back.
    code = tl.inline_asm_elementwise(PTX, _octet_constraints(BITS), planes, _EIGHT_HALVES, True, 1)
    evens = tl.join(tl.join(code[0], code[4]), tl.join(code[2], code[6]))
    odds = tl.join(tl.join(code[1], code[5]), tl.join(code[3], code[7]))
    return tl.reshape(tl.join(evens, odds), (ROWS, COLS))


@triton.constexpr_function
def _unit(half):
    """Return the bits of the power of two whose mantissa counts in ones."""
    return 0x4300 if half == tl.bfloat16 else 0x6400


@triton.jit
def _lay_into_halves(codes, VARIANT: tl.constexpr):
    """Return the codes as 16-bit floats that still lack their subtraction or their power of two."""
    MANTISSA: tl.constexpr = 7 if VARIANT.half == tl.bfloat16 else 10
    ONES: tl.constexpr = 0 if VARIANT.exponent_bits else _unit(VARIANT.half)
    SHIFT: tl.constexpr = MANTISSA - (VARIANT.bits - 1 - VARIANT.exponent_bits) if VARIANT.exponent_bits else 0
    FIELDS: tl.constexpr = 0x8000 | (((1 << (VARIANT.bits - 1)) - 1) << SHIFT) if VARIANT.exponent_bits else 0xFF
    if VARIANT.bits == 4:
        PTX: tl.constexpr = _nibble_ptx(SHIFT, FIELDS, ONES)
        low, high = tl.inline_asm_elementwise(PTX, "=r,=r,=r,=r,r", [codes], (tl.uint16, tl.uint16), True, 4)
        halves = tl.interleave(low, high)
    elif VARIANT.bits == 8:
        halves = tl.inline_asm_elementwise(_widening_ptx(SHIFT, FIELDS, ONES), "=r,=r,r", [codes], tl.uint16, True, 4)
    else:
        halves = _planes_into_halves(codes, VARIANT.bits, SHIFT, ONES)
    return halves.to(VARIANT.half, bitcast=True)


@triton.jit
def _constant(VALUE: tl.constexpr, DTYPE: tl.constexpr):
    return tl.full((1, 1), VALUE, tl.float32).to(DTYPE)


@triton.jit
def decode_weights(codes, zeros, scales, VARIANT: tl.constexpr):
    """Return the codes' values over `VARIANT.gain`, in the operand type.

    `zeros` and `scales` are `[rows, runs]`, or None where the weight has none or they are applied to the sums.
    """
    IS_FP8: tl.constexpr = VARIANT.bits == 8 and codes.dtype.is_fp8()
    if VARIANT.bits > 8:
        values = codes.to(VARIANT.operand)
    elif IS_FP8 and VARIANT.operand.is_fp8():
        values = codes
    elif VARIANT.bits == 8 and VARIANT.operand == tl.int8:
        values = tl.inline_asm_elementwise("xor.b32 $0, $1, 0x80808080;", "=r,r", [codes], tl.int8, True, 4)
    else:
        values = codes.to(tl.float16) if IS_FP8 else _lay_into_halves(codes, VARIANT)
        WIDTH: tl.constexpr = values.shape[1]
        if VARIANT.exponent_bits == 0:
            if zeros is None:
                UNIT: tl.constexpr = 128 if VARIANT.half == tl.bfloat16 else 1024
                values -= _constant(UNIT + (1 << (VARIANT.bits - 1)), VARIANT.half)
            else:
                values -= spread((zeros | _unit(VARIANT.half)).to(tl.uint16).to(VARIANT.half, bitcast=True), WIDTH)
        elif VARIANT.lift != 1:
            values *= _constant(VARIANT.lift, VARIANT.half)

        if scales is not None:
            values = values.to(scales.dtype) * spread(scales, WIDTH)
        if VARIANT.operand == tl.int8:
            # Near 1536, a float16's low byte is its offset in two's complement.
            values = (values + 1536.0).to(tl.int16, bitcast=True)
        values = values.to(VARIANT.operand)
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
