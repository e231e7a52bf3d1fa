"""Humming's own format, in which every type is packed into int32 words."""

import re
from collections.abc import Callable, Iterable

from vllm_mixedq.checkpoints.formats.base import (
    UNQUANTIZED,
    Claim,
    DynamicRules,
    Reader,
    Stored,
    UnrepresentableError,
    invalid_as_unrepresentable,
    known_word,
    or_stock,
    read_exclusions,
)
from vllm_mixedq.checkpoints.storage import Packing, Storage, TensorSpec
from vllm_mixedq.documents.values import Value
from vllm_mixedq.errors import RecipeError, quoted
from vllm_mixedq.schemes import names
from vllm_mixedq.schemes.elements import Element, Scale
from vllm_mixedq.schemes.schema import WHOLE, ActivationScheme, WeightScheme

_SCALES = {"": Scale.HALF, "float16": Scale.HALF, "bfloat16": Scale.HALF, "float32": Scale.FP32}
_SCALES |= {"float8e8m0": Scale.UE8M0, "float8e4m3": Scale.E4M3}
_INPUT_MODES: tuple[str, ...] = ("", "none", "static_tensor", "static_tensor_dynamic_group")
_INPUT_MODES += ("dynamic_token", "dynamic_group", "dynamic_group_token")


class HummingReader(Reader):
    """Humming's config. Any `-:` rule wins, then the first `+:` rule; a rule with no sign is not read."""

    def __init__(self, config: Value, model_config: Value) -> None:
        self._config = config
        self._default = self._stored(config)
        self._dynamic = DynamicRules(config["dynamic"])
        self._overridden = {
            number: self._stored(rule) for number, (sign, rule) in enumerate(self._dynamic.rules) if sign == "+"
        }
        self._excluded = read_exclusions(config)

    def _stored(self, overrides: Value) -> Stored:
        return or_stock("humming", lambda: self._storage(overrides))

    def _storage(self, overrides: Value) -> Storage:
        def setting(*keys: str) -> Value:
            values = [source[key] for key in keys for source in (overrides, self._config)]
            return next(filter(None, values), self._config[keys[0]])

        zero_point = setting("has_zero_point").flag()
        if zero_point and setting("is_fp_zero_point").flag():
            raise UnrepresentableError("its zero points are fractional")
        element = _read_element(setting("b_dtype", "weight_dtype", "dtype"), "weights")
        width = setting("weight_scale_group_size", "group_size").integer(0) or WHOLE
        height = max(1, setting("weight_scale_group_size_n", "group_size_n").integer(0))
        scale = _SCALES[known_word(setting("bs_dtype", "weight_scale_dtype", "scale_dtype"), _SCALES, "")]
        if setting("weight_scale_type", "scale_type").word("") == "tensor":
            height = width = WHOLE
        if height != 1 or (scale is Scale.HALF and not element.is_integer):
            scale = Scale.FP32
        has_global_scale = (
            known_word(setting("weight_scale_2_type", "scale_2_type"), ("none", "tensor"), "none") == "tensor"
        )
        if has_global_scale != (scale is Scale.E4M3):
            raise UnrepresentableError(
                f"it has {scale.value} scales with {'a' if has_global_scale else 'no'} second scale above them"
            )
        if zero_point and element.is_integer and scale not in (Scale.HALF, Scale.FP32):
            raise UnrepresentableError(f"it has zero points beside {scale.value} scales")
        rotation = setting("hadamard_block_size")
        block = max(1, rotation.integer(0))
        if block & (block - 1):
            raise rotation.error("a Hadamard block is a power of two.")
        if block > 1024:
            raise UnrepresentableError("its Hadamard blocks are wider than 1024")
        with overrides.locating_errors():
            weight = WeightScheme(
                element,
                (height, width),
                scale,
                zero_point=zero_point,
                global_scale=has_global_scale,
                hadamard=block > 1,
            )
        specs = [TensorSpec("codes", ("weight",)), TensorSpec("scales", ("weight_scale",))]
        if zero_point:
            specs.append(TensorSpec("zeros", ("zero_point",)))
        if has_global_scale:
            specs.append(TensorSpec("global_scale", ("weight_scale_2",)))
        try:
            input, refusal = _read_input(setting), None
        except UnrepresentableError as failure:
            input, refusal = None, str(failure)
        if refusal:
            specs.append(TensorSpec("unused", ("input_scale", "input_scale_2"), required=False))
        elif input and setting("input_quant_mode", "quant_mode", "quantization_mode").word("").startswith("static"):
            specs.append(TensorSpec("input_scale", ("input_scale" if input.static else "input_scale_2",)))
        return Storage(weight, input, Packing.WORDS, tuple(specs), hadamard_block=block, input_refusal=refusal)

    def claim(self, names: tuple[str, ...]) -> Claim:
        matching = self._dynamic.matching(names)
        if self._excluded.find(names) or any(self._dynamic.rules[number][0] == "-" for number in matching):
            return UNQUANTIZED
        return Claim(next((self._overridden[n] for n in matching if n in self._overridden), self._default))

    def mentioned(self) -> Iterable[Stored]:
        return self._default, *self._overridden.values()


def _read_input(setting: Callable[..., Value]) -> ActivationScheme | None:
    """Return the activation scheme. A bare `dtype` is the weights' alone, though Humming would also use it here."""
    dtype = setting("a_dtype", "input_dtype")
    mode = known_word(setting("input_quant_mode", "quant_mode", "quantization_mode"), _INPUT_MODES, "")
    if dtype.word("bfloat16") in ("bfloat16", "float16") or mode == "none":
        return None
    group = setting("input_scale_group_size", "group_size").integer(0)
    if mode in ("static_tensor", "dynamic_token") or group <= 0:
        group = WHOLE
    scale = _SCALES[known_word(setting("input_scale_dtype", "scale_dtype"), _SCALES, "")]
    if mode in ("static_tensor_dynamic_group", "dynamic_group_token"):
        scale = Scale.E4M3
    elif group == WHOLE or scale is Scale.HALF:
        scale = Scale.FP32
    with invalid_as_unrepresentable():
        return ActivationScheme(_read_element(dtype, "inputs"), group, scale, static=mode == "static_tensor")


def _read_element(dtype: Value, what: str) -> Element:
    """Read Humming's `uint4` or `float8e4m3`."""
    try:
        return names.parse_element(re.sub(r"^float(\d)_?e", r"fp\1_e", dtype.word().removeprefix("u")))
    except RecipeError:
        raise UnrepresentableError(f"its {what} are {quoted(dtype.word())}") from None
