"""Intel's AutoRound, whose integer weights are packed as GPTQ's or AWQ's."""

from collections.abc import Iterable

from vllm_mixedq.errors import CheckpointError
from vllm_mixedq.recipes.formats.base import UNQUANTIZED, Claim, Reader, transposed_storage
from vllm_mixedq.recipes.patterns import NameSet, Pattern
from vllm_mixedq.recipes.storage import Packing, Storage
from vllm_mixedq.recipes.values import Value

# For each packing format: its layout, and whether it stores zero points less one.
_PACKINGS = {
    "auto_round:auto_gptq": (Packing.GPTQ, True),
    "auto_round:gptqmodel": (Packing.GPTQ, False),
    "auto_round": (Packing.GPTQ, False),
    "auto_round:auto_awq": (Packing.AWQ, False),
}
_REGEX_SIGNS = frozenset("*+?^$()[]{}|\\")


class AutoRoundReader(Reader):
    """An `extra_config` key is tried as a whole name, then as a dotted suffix, then as an unanchored regex."""

    def __init__(self, config: Value, model_config: Value) -> None:
        self._config = config
        self._default = self._storage(config)
        self._extra = {key: self._storage(overrides) for key, overrides in config["extra_config"].pairs()}
        self._regex_keys = [key for key in self._extra if not _REGEX_SIGNS.isdisjoint(key)]
        self._regexes = NameSet()
        for number, key in enumerate(self._regex_keys):
            where = config["extra_config"][key].where
            self._regexes.add_pattern(number, Pattern(f".*?(?:{key})", where, CheckpointError))
        blocks = config["block_name_to_quantize"] or config["to_quant_block_names"]
        self._blocks = tuple(
            f"{name.strip()}." for group in blocks.items() for item in group.items() for name in item.text().split(",")
        )

    def _storage(self, overrides: Value) -> Storage | None:
        def setting(key: str) -> Value:
            return overrides[key] or self._config[key]

        if setting("bits").integer() >= 16:
            return None
        setting("data_type").one_of(("int", "int_sym", "int_asym"), "int")
        if setting("act_bits").integer(16) < 16:
            raise setting("act_bits").error("quantized inputs are not supported. Export as llm_compressor.")
        packing, zeros_minus_one = _PACKINGS[setting("packing_format").one_of(_PACKINGS, "auto_round:auto_gptq")]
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
                    return Claim(self._extra[suffix], is_named=True)
        if found := self._regexes.find(names):
            return Claim(self._extra[self._regex_keys[min(found)]])
        if self._blocks and not any(f"{name}.".startswith(self._blocks) for name in names):
            return UNQUANTIZED
        return Claim(self._default)

    def storages(self) -> Iterable[Storage]:
        return filter(None, [self._default, *self._extra.values()])
