"""Values to codes and back, one code a byte. Rounding is to nearest, ties to even, and saturates."""

import torch
from torch import Tensor

from vllm_mixedq.schemes.elements import E4M3, E5M2, Element, Scale

FLOAT8_DTYPES = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}
# The smallest normal float32: its reciprocal is finite, and GPUs do not flush it to zero.
SMALLEST_SCALE = 2.0**-126

_UE8M0_BIAS = 127
_FLOAT32_MANTISSA_BITS = 23
_FLOAT32_EXPONENT_MASK = 0xFF << _FLOAT32_MANTISSA_BITS


def round_to(element: Element, values: Tensor) -> Tensor:
    """Return the nearest values that the type holds, in float32."""
    if element.is_integer:
        return values.round().clamp_(-element.midpoint, element.largest)
    # Older torch releases turn an overflow into NaN, so the clamp comes first.
    values = values.clamp(-element.largest, element.largest)
    # A CPU converts to and from FP8 several times as slowly as it does the arithmetic below.
    if element in FLOAT8_DTYPES and not values.is_cpu:
        return values.to(FLOAT8_DTYPES[element]).float()
    binade = (values.view(torch.int32) & _FLOAT32_EXPONENT_MASK).view(torch.float32)
    step = binade.clamp_(min=2.0 ** (1 - element.exponent_bias)).mul_(2.0**-element.mantissa_bits)
    return values.div_(step).round_().mul_(step)


def encode(element: Element, values: Tensor, zeros: Tensor | None = None) -> Tensor:
    """Return the uint8 codes of float32 values that are already divided by their scales."""
    if element.is_integer:
        offset = element.midpoint if zeros is None else zeros
        return values.round().add_(offset).clamp_(0, (1 << element.bits) - 1).to(torch.uint8)
    if element in FLOAT8_DTYPES:
        return values.clamp(-element.largest, element.largest).to(FLOAT8_DTYPES[element]).view(torch.uint8)
    magnitudes = values.abs().clamp_(max=element.largest)
    binade = _binade(element, magnitudes)
    steps = magnitudes.div_(_power_of_two(binade - element.mantissa_bits)).round_().to(torch.int32)
    # A mantissa that rounds up carries into the exponent by plain addition.
    codes = ((binade + element.exponent_bias - 1) << element.mantissa_bits) + steps
    return codes.to(torch.uint8) | (values.signbit().to(torch.uint8) << (element.bits - 1))


def decode(element: Element, codes: Tensor, zeros: Tensor | None = None) -> Tensor:
    """Return the float32 values of uint8 codes, before their scales."""
    if element.is_integer:
        return codes.float().sub_(element.midpoint if zeros is None else zeros)
    # Laid into a float16's fields, a code is exact, subnormals too, and off by a fixed power of two.
    wide = codes.to(torch.int16)
    sign_bit = 1 << (element.bits - 1)
    bits = ((wide & (sign_bit - 1)) << (10 - element.mantissa_bits)) | ((wide & sign_bit) << (16 - element.bits))
    return bits.view(torch.float16).float().mul_(2.0 ** (15 - element.exponent_bias))


def has_non_finite(element: Element, codes: Tensor) -> Tensor:
    """Return whether any code is NaN or infinity, as a flag on the codes' device so that the host need not wait."""
    if element not in FLOAT8_DTYPES or not codes.numel():
        return torch.tensor(False, device="cpu")
    first_special = 0x7F if element == E4M3 else 0x7C
    return (codes.view(torch.int8).max() >= first_special) | (codes.max() >= first_special + 0x80)


def encode_scales(kind: Scale, scales: Tensor) -> Tensor:
    """Return float32 scales in their stored type. A power-of-two scale is rounded up, so that no value is clipped."""
    if kind is Scale.E4M3:
        return encode(E4M3, scales)
    scales = scales.clamp(min=SMALLEST_SCALE)
    if kind is Scale.UE8M0:
        rounded_up = scales.view(torch.int32) + ((1 << _FLOAT32_MANTISSA_BITS) - 1)
        return (rounded_up >> _FLOAT32_MANTISSA_BITS).clamp_(max=254).to(torch.uint8)
    return scales.bfloat16() if kind is Scale.HALF else scales


def decode_scales(kind: Scale, stored: Tensor) -> Tensor:
    """Return stored scales as float32."""
    if kind is Scale.UE8M0:
        return _power_of_two(stored.to(torch.int32) - _UE8M0_BIAS)
    return decode(E4M3, stored) if kind is Scale.E4M3 else stored.float()


def _binade(element: Element, values: Tensor) -> Tensor:
    """Return each value's exponent, with subnormals counted in the lowest normal binade."""
    exponents = ((values.view(torch.int32) >> _FLOAT32_MANTISSA_BITS) & 0xFF) - _UE8M0_BIAS
    return exponents.clamp_(min=1 - element.exponent_bias)


def _power_of_two(exponents: Tensor) -> Tensor:
    return ((exponents + _UE8M0_BIAS) << _FLOAT32_MANTISSA_BITS).view(torch.float32)
