"""The number types that a quantized value or a scale can have."""

from dataclasses import dataclass
from enum import Enum


@dataclass(frozen=True)
class Element:
    """A narrow number type. Integers are stored unsigned, offset by their zero point."""

    name: str
    bits: int
    exponent_bits: int
    largest: float

    @property
    def is_integer(self) -> bool:
        return self.exponent_bits == 0

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def exponent_bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def midpoint(self) -> int:
        """The integer code that stands for zero when there are no zero points."""
        return 1 << (self.bits - 1)


E4M3 = Element("fp8_e4m3", 8, 4, 448.0)
E5M2 = Element("fp8_e5m2", 8, 5, 57344.0)
E2M3 = Element("fp6_e2m3", 6, 2, 7.5)
E3M2 = Element("fp6_e3m2", 6, 3, 28.0)
E2M1 = Element("fp4_e2m1", 4, 2, 6.0)
INTEGERS = {bits: Element(f"int{bits}", bits, 0, 2.0 ** (bits - 1) - 1) for bits in range(2, 9)}
INT4, INT8 = INTEGERS[4], INTEGERS[8]
ELEMENTS = {element.name: element for element in (E4M3, E5M2, E2M3, E3M2, E2M1, *INTEGERS.values())}


class Scale(Enum):
    """How a scale is stored."""

    FP32 = "fp32"
    HALF = "half"  # bf16, or fp16 where a checkpoint has that
    UE8M0 = "ue8m0"
    E4M3 = "e4m3"

    @property
    def bits(self) -> int:
        return {Scale.FP32: 32, Scale.HALF: 16}.get(self, 8)
