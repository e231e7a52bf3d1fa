"""Humming's own format, in which every type is packed into int32 words."""

import re
from collections.abc import Iterable

from vllm_mixedq.recipes.formats.base import UNQUANTIZED, Claim, DynamicRules, Reader, read_exclusions
from vllm_mixedq.recipes.storage import Packing, Slot, Storage
from vllm_mixedq.recipes.values import Value
from vllm_mixedq.schemes import names
from vllm_mixedq.schemes.elements import Element, Scale
from vllm_mixedq.schemes.schema import WHOLE, WeightScheme

_SCALES = {"": Scale.HALF, "float16": Scale.HALF, "bfloat16": Scale.HALF, "float32": Scale.FP32}
_SCALES |= {"float8e8m0": Scale.UE8M0, "float8e4m3": Scale.E4M3}


class HummingReader(Reader):
    """Any `-:` rule wins, then the first `+:` rule; Humming does not read a rule with no sign."""

    def __init__(self, config: Value, model_config: Value) -> None:
        self._config = config
        self._default = self._storage(config)
        self._dynamic = DynamicRules(config["dynamic"])
        self._overridden = {
            number: self._storage(rule) for number, (sign, rule) in enumerate(self._dynamic.rules) if sign == "+"
        }
        self._excluded = read_exclusions(config)

    def _storage(self, overrides: Value) -> Storage:
        def setting(*keys: str) -> Value:
            values = [source[key] for key in keys for source in (overrides, self._config)]
            return next(filter(None, values), self._config[keys[0]])

        if (fractional := setting("is_fp_zero_point")).flag():
            raise fractional.error("fractional zero points are not supported. Requantize with whole ones.")
        element = setting("b_dtype", "weight_dtype", "dtype").parsed(_parse_element)
        width = setting("weight_scale_group_size", "group_size").integer(0) or WHOLE
        height = max(1, setting("weight_scale_group_size_n", "group_size_n").integer(0))
        scale = _SCALES[setting("bs_dtype", "weight_scale_dtype", "scale_dtype").one_of(_SCALES, "")]
        if setting("weight_scale_type", "scale_type").word("") == "tensor":
            height = width = WHOLE
        if height != 1 or (scale is Scale.HALF and not element.is_integer):
            scale = Scale.FP32
        has_second = setting("weight_scale_2_type", "scale_2_type").one_of(("none", "tensor"), "none") == "tensor"
        zero_point = setting("has_zero_point").flag()
        rotation = setting("hadamard_block_size")
        block = max(1, rotation.integer(0))
        if block & (block - 1) or block > 1024:
            raise rotation.error("a Hadamard block is a power of two, up to 1024.")
        with overrides.blamed():
            weight = WeightScheme(element, (height, width), scale, zero_point, has_second, hadamard=block > 1)
        slots = [Slot("codes", ("weight",)), Slot("scales", ("weight_scale",))]
        slots += [Slot("zeros", ("zero_point",))] * zero_point
        slots += [Slot("global_scale", ("weight_scale_2",))] * has_second
        return Storage(weight, None, Packing.WORDS, tuple(slots), hadamard_block=block)

    def claim(self, names: tuple[str, ...]) -> Claim:
        matching = self._dynamic.matching(names)
        if self._excluded.find(names) or any(self._dynamic.rules[number][0] == "-" for number in matching):
            return UNQUANTIZED
        return Claim(next((self._overridden[n] for n in matching if n in self._overridden), self._default))

    def storages(self) -> Iterable[Storage]:
        return self._default, *self._overridden.values()


def _parse_element(name: str) -> Element:
    """Read Humming's `uint4` or `float8e4m3`."""
    return names.parse_element(re.sub(r"^float(\d)_?e", r"fp\1_e", name.lower().removeprefix("u")))
