"""Parse and print the names of schemes. Every scheme has one name, which reads back as that scheme."""

import functools
import re
from dataclasses import replace

from vllm_mixedq.errors import RecipeError, did_you_mean, quoted
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E2M1, E4M3, E5M2, ELEMENTS, Element, Scale
from vllm_mixedq.schemes.named import NAMED_ACTIVATIONS, NAMED_SCHEMES, NAMED_WEIGHTS, PRESETS
from vllm_mixedq.schemes.schema import WHOLE, ActivationScheme, Preset, WeightScheme

_NAMED_BLOCKS = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "block": (128, 128)}
_SHORT_NAMES = {E4M3: "fp8", E2M1: "fp4"}
_ELEMENT_SPELLINGS = {
    **ELEMENTS,
    **{name: element for element, name in _SHORT_NAMES.items()},
    **{name.partition("_")[2]: element for name, element in ELEMENTS.items() if not element.is_integer},
    "float8_e4m3fn": E4M3,
    "float8_e5m2": E5M2,
}
_SCALE_SPELLINGS = {
    **{scale.value: scale for scale in Scale},
    **dict.fromkeys(("bf16", "fp16", "bfloat16", "float16"), Scale.HALF),
    "float32": Scale.FP32,
    "e8m0": Scale.UE8M0,
    "fp8_e4m3": Scale.E4M3,
}

COMMON_WEIGHTS = (
    *("none", "fp8_block", "fp8_channel", "fp8_tensor", "int8_channel"),
    *("int8_g128", "int4_g128", "int4_g128_zp", *NAMED_WEIGHTS),
)
COMMON_INPUTS = ("none", "fp8_static", "fp8_token", "fp8_g128", "int8_token", "int4_token", *NAMED_ACTIVATIONS)

_TYPE = r"(?P<type>int\d{1,2}|fp\d(?:_e\dm\d)?)"
_SCALE = r"(?:_(?P<scale>fp32|half|ue8m0|e4m3))?"
_SIDE = r"(?:\d{1,6}|all)"
_WEIGHT_NAME = re.compile(
    rf"{_TYPE}_(?P<block>tensor|channel|block|g\d{{1,6}}|{_SIDE}x{_SIDE})(?P<zp>_zp)?{_SCALE}", re.ASCII
)
_INPUT_NAME = re.compile(rf"{_TYPE}_(?P<group>static|token|g\d{{1,6}}){_SCALE}", re.ASCII)


class _UnknownNameError(RecipeError):
    """A name that is no scheme's, as opposed to one that spells an impossible scheme."""


def default_scale(element: Element) -> Scale:
    """Return the scale type that a weight's name need not spell."""
    return Scale.HALF if element.is_integer else Scale.FP32


def parse_element(name: str) -> Element:
    name = name.strip().lower()
    if name in _ELEMENT_SPELLINGS:
        return _ELEMENT_SPELLINGS[name]
    _refuse_humming_types(name)
    raise RecipeError(f"unknown dtype {quoted(name)}. The dtypes are {', '.join(ELEMENTS)}.")


def parse_scale(name: str) -> Scale:
    scale = _SCALE_SPELLINGS.get(name.strip().lower())
    if scale is None:
        raise RecipeError(f"unknown scale type {quoted(name)}. Use fp32, half, ue8m0 or e4m3.")
    return scale


def parse_weight(name: str) -> WeightScheme | None:
    name = name.strip().lower()
    if name == "none":
        return None
    plain = name.removesuffix("_hadamard")
    scheme = NAMED_WEIGHTS.get(plain)
    if scheme is None:
        match = _WEIGHT_NAME.fullmatch(plain)
        if match is None:
            raise _unknown_weight(name)
        element = parse_element(match["type"])
        scale = parse_scale(match["scale"]) if match["scale"] else default_scale(element)
        scheme = WeightScheme(
            element, _parse_block(match["block"]), scale, zero_point=bool(match["zp"]), global_scale=scale is Scale.E4M3
        )
    return replace(scheme, hadamard=plain != name)


def parse_input(name: str) -> ActivationScheme | None:
    name = name.strip().lower()
    if name == "none":
        return None
    if name in NAMED_ACTIVATIONS:
        return NAMED_ACTIVATIONS[name]
    match = _INPUT_NAME.fullmatch(name)
    if match is None:
        raise _unknown("input", name, COMMON_INPUTS)
    group = int(match["group"][1:]) if match["group"].startswith("g") else WHOLE
    scale = parse_scale(match["scale"] or "fp32")
    return ActivationScheme(parse_element(match["type"]), group, scale, static=match["group"] == "static")


def parse_preset(name: str) -> Preset | None:
    """Return the llm-compressor preset of that name, in any case, or None if there is none."""
    name = name.strip().upper()
    if name not in PRESETS:
        return None
    weight, activations = PRESETS[name]
    return Preset(name, parse_weight(weight), parse_input(activations))


def parse_weight_or_preset(name: str) -> WeightScheme | Preset | None:
    """Return what a recipe's `weight` means by this name."""
    if preset := parse_preset(name):
        return preset
    try:
        return parse_weight(name)
    except _UnknownNameError:
        word = name.strip().lower()
        hint = did_you_mean(word, [*COMMON_WEIGHTS, *map(str.lower, PRESETS)])
        raise RecipeError(
            f"unknown weight scheme {quoted(word)}.{hint} Usual ones: {', '.join(COMMON_WEIGHTS)}, "
            "and llm-compressor's presets, such as W4A16, W8A8 and FP8_DYNAMIC."
        ) from None


def automatic_input(weight: WeightScheme | None) -> ActivationScheme | None:
    """Return what `activations: auto` means beside this weight."""
    if weight is None:
        return None
    for named in NAMED_SCHEMES:
        if named.are_activations_automatic and named.weight == replace(weight, hadamard=False):
            return named.activations
    if weight.element.is_integer or weight.element.bits != 8:
        return None
    return schema.FP8_G128 if weight.block == schema.FP8_BLOCK.block else schema.FP8_TOKEN


@functools.lru_cache(maxsize=1024)
def name_of(scheme: WeightScheme | ActivationScheme | None) -> str:
    if scheme is None:
        return "none"
    if isinstance(scheme, WeightScheme) and scheme.hadamard:
        return name_of(replace(scheme, hadamard=False)) + "_hadamard"
    for name, named in (*NAMED_WEIGHTS.items(), *NAMED_ACTIVATIONS.items()):
        if scheme == named:
            return name
    words = [_SHORT_NAMES.get(scheme.element, scheme.element.name)]
    if isinstance(scheme, WeightScheme):
        words.append(_block_name(scheme.block))
        if scheme.zero_point:
            words.append("zp")
        usual_scale = default_scale(scheme.element)
    else:
        words.append("static" if scheme.static else "token" if scheme.group == WHOLE else f"g{scheme.group}")
        usual_scale = Scale.FP32
    if scheme.scale is not usual_scale:
        words.append(scheme.scale.value)
    return "_".join(words)


def _parse_block(word: str) -> tuple[int, int]:
    if word in _NAMED_BLOCKS:
        return _NAMED_BLOCKS[word]
    if word.startswith("g"):
        return 1, int(word[1:])
    height, width = (WHOLE if side == "all" else int(side) for side in word.split("x"))
    return height, width


def _block_name(block: tuple[int, int]) -> str:
    for name, named in _NAMED_BLOCKS.items():
        if block == named:
            return name
    if block[0] == 1:
        return f"g{block[1]}"
    return "x".join("all" if side == WHOLE else str(side) for side in block)


def _refuse_humming_types(name: str) -> None:
    for unsupported in ("e3m4", "e0m3"):
        if unsupported in name:
            raise RecipeError(f"Humming's {unsupported} type is not supported. Use fp8_e4m3 or an integer type.")


def _unknown_weight(name: str) -> RecipeError:
    if preset := parse_preset(name):
        return RecipeError(
            f"{preset.name} is a preset, which also sets the activations, and only a weight is taken here. "
            f"Its weight is {name_of(preset.weight)}."
        )
    return _unknown("weight", name, COMMON_WEIGHTS)


def _unknown(kind: str, name: str, common: tuple[str, ...]) -> RecipeError:
    _refuse_humming_types(name)
    return _UnknownNameError(
        f"unknown {kind} scheme {quoted(name)}.{did_you_mean(name, common)} Usual ones: {', '.join(common)}."
    )
