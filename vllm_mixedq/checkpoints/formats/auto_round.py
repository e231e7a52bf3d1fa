"""Intel's AutoRound, which packs integers as GPTQ or AWQ does, and floats much as compressed-tensors does."""

from collections.abc import Callable, Iterable

from vllm_mixedq.checkpoints.formats.base import (
    UNQUANTIZED,
    Claim,
    Reader,
    Stored,
    UnrepresentableError,
    invalid_as_unrepresentable,
    known_word,
    or_stock,
    plain_storage,
    transposed_storage,
)
from vllm_mixedq.checkpoints.storage import Packing, Storage, TensorSpec
from vllm_mixedq.documents.patterns import NameSet, Pattern
from vllm_mixedq.documents.scheme_values import read_block
from vllm_mixedq.documents.values import Value
from vllm_mixedq.errors import CheckpointError, quoted
from vllm_mixedq.schemes.elements import E2M1, E4M3, E5M2, Element, Scale
from vllm_mixedq.schemes.schema import MXFP8, WHOLE, ActivationScheme, WeightScheme

# For each packing format: its layout, and whether it stores zero points less one.
_PACKINGS = {
    "auto_round:auto_gptq": (Packing.GPTQ, True),
    "auto_round:gptqmodel": (Packing.GPTQ, False),
    "auto_round": (Packing.GPTQ, False),
    "auto_round:auto_awq": (Packing.AWQ, False),
}
_REGEX_SIGNS = frozenset("*+?^$()[]{}|\\")


class AutoRoundReader(Reader):
    """AutoRound's config. An `extra_config` key is tried as a whole name, a dotted suffix, then an unanchored regex."""

    def __init__(self, config: Value, model_config: Value) -> None:
        self._config = config
        spin = config["spinquant_config"]
        if config["rotation_config"].data or any(spin[key].flag() for key in ("online_r1_rotation", "r3", "r4")):
            # Stock vLLM does not read these keys, and would serve the rotated weights as they are.
            raise config.error("AutoRound's rotations at run time are not supported. Use a checkpoint without them.")
        self._default = self._stored(config)
        self._extra = {key: self._stored(overrides) for key, overrides in config["extra_config"].pairs()}
        self._regex_keys = [key for key in self._extra if not _REGEX_SIGNS.isdisjoint(key)]
        self._regexes = NameSet()
        for number, key in enumerate(self._regex_keys):
            where = config["extra_config"][key].where
            self._regexes.add_pattern(number, Pattern(f".*?(?:{key})", where, CheckpointError))
        blocks = config["block_name_to_quantize"] or config["to_quant_block_names"]
        self._blocks = tuple(
            f"{name.strip()}." for group in blocks.items() for item in group.items() for name in item.text().split(",")
        )

    def _stored(self, overrides: Value) -> Stored:
        return or_stock("auto-round", lambda: self._storage(overrides))

    def _storage(self, overrides: Value) -> Storage | None:
        def setting(key: str) -> Value:
            return overrides[key] or self._config[key]

        if setting("bits").integer() >= 16:
            return None
        kind = setting("data_type").word("int")
        if kind.startswith(("fp", "mx_fp", "nv_fp")) and "e5m3" not in kind:
            return _floating_storage(setting)
        # Stock vLLM keeps 16-bit inputs beside packed integers, whatever `act_bits` says.
        known_word(setting("data_type"), ("int", "int_sym", "int_asym"), "int")
        packing, zeros_minus_one = _PACKINGS[known_word(setting("packing_format"), _PACKINGS, "auto_round:auto_gptq")]
        return transposed_storage(
            packing,
            setting("bits"),
            setting("group_size"),
            zero_point=not setting("sym").flag(True),
            zeros_minus_one=zeros_minus_one,
            act_order=False,
        )

    def claim(self, names: tuple[str, ...]) -> Claim:
        for name in names:
            components = name.split(".")
            for suffix in (".".join(components[first:]) for first in range(len(components))):
                if suffix in self._extra:
                    return Claim(self._extra[suffix], holds_without_tensors=True)
        if found := self._regexes.find(names):
            return Claim(self._extra[self._regex_keys[min(found)]])
        if self._blocks and not any(f"{name}.".startswith(self._blocks) for name in names):
            return UNQUANTIZED
        return Claim(self._default)

    def mentioned(self) -> Iterable[Stored]:
        return self._default, *self._extra.values()


def _floating_storage(setting: Callable[[str], Value]) -> Storage:
    element, scale = _read_type(setting("data_type").word() + setting("fmt").word(""), setting("bits").integer())
    if (group := setting("group_size")).is_list:
        block = read_block(group)
    else:
        block = {0: (WHOLE, WHOLE), WHOLE: (1, WHOLE)}.get(group.integer(), (1, group.integer()))
    with group.locating_errors():
        weight = WeightScheme(element, block, scale, global_scale=scale is Scale.E4M3)
    input = _read_input(setting, weight)
    if element != E2M1:
        return plain_storage(weight, input)
    specs = [TensorSpec("codes", ("weight_packed",)), TensorSpec("scales", ("weight_scale",))]
    if weight.global_scale:
        specs.append(TensorSpec("global_scale", ("weight_global_scale",)))
    name = "input_scale" if input and input.static else "input_global_scale"
    specs.append(TensorSpec("input_scale", (name,), required=bool(input and (input.static or input.global_scale))))
    return Storage(weight, input, Packing.BYTE_STREAM, tuple(specs), inverse_globals=True)


def _read_type(kind: str, bits: int) -> tuple[Element, Scale]:
    if "fp" not in kind or bits not in (4, 8):
        raise UnrepresentableError(f"it has the {bits}-bit type {quoted(kind)}")
    element = E2M1 if bits == 4 else E5M2 if "e5m2" in kind else E4M3
    return element, {"mx": Scale.UE8M0, "nv": Scale.E4M3}.get(kind[:2], Scale.FP32)


def _read_input(setting: Callable[[str], Value], weight: WeightScheme) -> ActivationScheme | None:
    # Stock vLLM takes block FP8 and MXFP8 to have 8-bit inputs unless the config says otherwise.
    bits = setting("act_bits").integer(8 if weight == MXFP8 or min(weight.block) > 1 else 16)
    if bits >= 16:
        return None
    element, scale = _read_type((setting("act_data_type") or setting("data_type")).word(), bits)
    group = setting("act_group_size").integer(weight.block[1])
    is_static = scale is Scale.FP32 and not setting("act_dynamic").flag(True)
    with invalid_as_unrepresentable():
        return ActivationScheme(element, group if group > 0 else WHOLE, scale, static=is_static)
