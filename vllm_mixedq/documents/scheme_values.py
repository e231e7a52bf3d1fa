"""Read a scheme from a recipe: a name, the mapping form, or GPTQModel's keys."""

from dataclasses import replace

from vllm_mixedq.documents.values import Value
from vllm_mixedq.schemes import names
from vllm_mixedq.schemes.elements import INTEGERS, Element, Scale
from vllm_mixedq.schemes.schema import WHOLE, ActivationScheme, Preset, WeightScheme

_WEIGHT_KEYS = ("dtype", "block", "group_size", "scale", "zero_point", "hadamard")
_INPUT_KEYS = ("dtype", "group_size", "scale", "static")


def read_weight(value: Value) -> WeightScheme | Preset | None:
    """Return the weight scheme or the preset that a name or a mapping describes. None is 16 bits."""
    if not value.is_mapping:
        return value.parsed(names.parse_weight_or_preset)
    fields = value.fields(_WEIGHT_KEYS)
    element = fields["dtype"].parsed(names.parse_element)
    if fields["block"] and fields["group_size"]:
        raise value.error("give `block` or `group_size`, not both.")
    block = read_block(fields["block"]) if fields["block"] else (1, fields["group_size"].integer(WHOLE))
    scale = fields["scale"].parsed(names.parse_scale) if fields["scale"] else names.default_scale(element)
    zero_point, hadamard = fields["zero_point"].flag(), fields["hadamard"].flag()
    with value.locating_errors():
        return WeightScheme(
            element, block, scale, zero_point=zero_point, global_scale=scale is Scale.E4M3, hadamard=hadamard
        )


def read_input(value: Value) -> ActivationScheme | None:
    """Return the activation scheme that a name or a mapping describes. None is 16 bits."""
    if not value.is_mapping:
        return value.parsed(names.parse_input)
    fields = value.fields(_INPUT_KEYS)
    element = fields["dtype"].parsed(names.parse_element)
    scale = fields["scale"].parsed(names.parse_scale) if fields["scale"] else Scale.FP32
    group, static = fields["group_size"].integer(WHOLE), fields["static"].flag()
    with value.locating_errors():
        return ActivationScheme(element, group, scale, static=static)


def read_block(value: Value) -> tuple[int, int]:
    sides = [side.integer() for side in value.items()]
    if len(sides) != 2:
        raise value.error("a block is two numbers, rows then columns, such as [128, 128].")
    return sides[0], sides[1]


def read_bits(value: Value) -> Element:
    bits = value.integer()
    if bits not in INTEGERS:
        raise value.error(f"{bits}-bit integers are not supported; the widths are 2 to 8.")
    return INTEGERS[bits]


def read_gptq_keys(bits: Value, group_size: Value, sym: Value, base: WeightScheme | None) -> WeightScheme | None:
    """Return an integer scheme; a key that is left out keeps `base`'s value, or else GPTQModel's default."""
    if bits and bits.integer() == 16:
        return None
    if base is None or not base.element.is_integer:
        if not bits:
            raise (group_size or sym).error("this needs `bits` beside it, or an integer default weight.")
        base = WeightScheme(INTEGERS[4], (1, 128), Scale.HALF)
    element = read_bits(bits) if bits else base.element
    block = (1, group_size.integer()) if group_size else base.block
    zero_point = not sym.flag(not base.zero_point)
    with (group_size or bits).locating_errors():
        return replace(base, element=element, block=block, zero_point=zero_point)
