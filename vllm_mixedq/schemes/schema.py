"""Weight and activation schemes, and the sizes of weights.

Everywhere in the package, `None` in place of a scheme means the model's own 16-bit type.
"""

from dataclasses import dataclass, field
from typing import Literal, cast, get_args

from vllm_mixedq.errors import RecipeError
from vllm_mixedq.schemes.elements import E2M1, E4M3, INT8, Element, Scale

WHOLE = -1
"""As the side of a block: the whole axis."""

Rounding = Literal["rtn", "clip", "mse"]
"""The roundings that need no text."""
ROUNDINGS = (*get_args(Rounding), "gptq")

_MAX_HADAMARD_BLOCK = 32
# Stands in for a whole axis when schemes are ranked, so that the ranking needs no shape.
_TYPICAL_AXIS = 4096


def data_free(rounding: str) -> Rounding:
    """Return what one of `ROUNDINGS` does where there is no text."""
    return "clip" if rounding == "gptq" else cast(Rounding, rounding)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True)
class WeightScheme:
    """How an `[N, K]` weight is quantized: `(code - zero point) * scale * global scale`, one scale per block."""

    element: Element
    block: tuple[int, int]
    scale: Scale
    zero_point: bool = False
    global_scale: bool = False
    hadamard: bool = False
    # A checkpoint saved from a float32 model has the same scheme, with its scales kept as they are.
    wide_scales: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if any(side < 1 and side != WHOLE for side in self.block):
            raise RecipeError("a block's sides must be positive, or -1 for the whole axis.")
        if self.zero_point and not self.element.is_integer:
            raise RecipeError(f"{self.element.name} has no zero points; only integer types do.")
        if self.zero_point and self.scale not in (Scale.HALF, Scale.FP32):
            raise RecipeError("zero points need `scale: half` or `scale: fp32`.")
        if self.global_scale != (self.scale is Scale.E4M3):
            raise RecipeError("e4m3 scales need a global scale above them, and no other scale takes one.")

    def block_shape(self, rows: int, cols: int) -> tuple[int, int]:
        """Return the block's sides for a weight of this shape."""
        height, width = self.block
        return rows if height == WHOLE else height, cols if width == WHOLE else width

    @property
    def block_bits(self) -> int:
        """The bits of a block's scale and zero point."""
        zero_point_bits = self.element.bits if self.zero_point else 0
        return (32 if self.wide_scales else self.scale.bits) + zero_point_bits

    def size_in_bits(self, rows: int, cols: int) -> int:
        height, width = self.block_shape(rows, cols)
        num_blocks = ceil_div(rows, height) * ceil_div(cols, width)
        return rows * cols * self.element.bits + num_blocks * self.block_bits + (32 if self.global_scale else 0)


@dataclass(frozen=True)
class ActivationScheme:
    """How `[M, K]` activations are quantized: a scale per `group` values of a token, or one stored scale if static.

    A global scale is the checkpoint's where it stores one, and is otherwise found for each token.
    """

    element: Element
    group: int = WHOLE
    scale: Scale = Scale.FP32
    static: bool = False

    def __post_init__(self) -> None:
        if self.group != WHOLE and (not 16 <= self.group <= 1024 or self.group & (self.group - 1)):
            raise RecipeError("an input group must be a power of two from 16 to 1024.")
        if self.static and (self.group != WHOLE or self.scale is not Scale.FP32):
            raise RecipeError("a static input has one fp32 scale, and no groups.")
        if self.scale is Scale.HALF or (self.global_scale and self.group == WHOLE):
            raise RecipeError("an input's scales are fp32, ue8m0 or, in groups, e4m3.")
        if self.element.is_integer and self.element.bits not in (4, 8):
            raise RecipeError("integer inputs are int8 or int4.")

    @property
    def global_scale(self) -> bool:
        return self.scale is Scale.E4M3


@dataclass(frozen=True)
class Preset:
    """A weight and the activations beside it, as one of llm-compressor's names such as W8A8 asks for them."""

    name: str
    weight: WeightScheme | None
    input: ActivationScheme | None


FP8_TENSOR = WeightScheme(E4M3, (WHOLE, WHOLE), Scale.FP32)
FP8_CHANNEL = WeightScheme(E4M3, (1, WHOLE), Scale.FP32)
FP8_BLOCK = WeightScheme(E4M3, (128, 128), Scale.FP32)
FP8_BLOCK_UE8M0 = WeightScheme(E4M3, (128, 128), Scale.UE8M0)
MXFP8 = WeightScheme(E4M3, (1, 32), Scale.UE8M0)
MXFP4 = WeightScheme(E2M1, (1, 32), Scale.UE8M0)
NVFP4 = WeightScheme(E2M1, (1, 16), Scale.E4M3, global_scale=True)

FP8_STATIC = ActivationScheme(E4M3, static=True)
FP8_TOKEN = ActivationScheme(E4M3)
FP8_G128 = ActivationScheme(E4M3, 128)
INT8_TOKEN = ActivationScheme(INT8)
MXFP8_INPUT = ActivationScheme(E4M3, 32, Scale.UE8M0)
MXFP4_INPUT = ActivationScheme(E2M1, 32, Scale.UE8M0)
NVFP4_INPUT = ActivationScheme(E2M1, 16, Scale.E4M3)


def size_in_bytes(scheme: WeightScheme | None, rows: int, cols: int) -> int:
    """Return the bytes of a weight, scales and zero points included."""
    return 2 * rows * cols if scheme is None else ceil_div(scheme.size_in_bits(rows, cols), 8)


def precision(scheme: WeightScheme | ActivationScheme | None) -> tuple[int, int]:
    """Return a sort key under which the widest type, then the finest scales, comes last."""
    if scheme is None:
        return 16, 0
    block = scheme.block if isinstance(scheme, WeightScheme) else (WHOLE if scheme.static else 1, scheme.group)
    height, width = (_TYPICAL_AXIS if side == WHOLE else side for side in block)
    return scheme.element.bits, -height * width


def hadamard_block(weight: WeightScheme, input: ActivationScheme | None, cols: int) -> int:
    """Return the size of the rotation along K, which is 1 when there is none."""
    if not weight.hadamard:
        return 1
    groups = [weight.block[1], input.group if input else WHOLE]
    limit = min([_MAX_HADAMARD_BLOCK, *(group for group in groups if group != WHOLE)])
    return min(1 << (limit.bit_length() - 1), cols & -cols)
