"""What every format's reader answers, and the storages that several formats share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from vllm_mixedq.errors import CheckpointError
from vllm_mixedq.recipes.patterns import NameSet, Pattern
from vllm_mixedq.recipes.storage import Packing, Slot, Storage
from vllm_mixedq.recipes.values import Value
from vllm_mixedq.schemes.elements import INTEGERS, Scale
from vllm_mixedq.schemes.schema import InputScheme, WeightScheme

IGNORE_KEYS = ("ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules")


class Claim(NamedTuple):
    """What a config says of a layer. `is_named` is false for a blanket default, which tensors may overrule."""

    storage: Storage | None
    is_named: bool = False


UNQUANTIZED = Claim(None)


class Reader(ABC):
    """One checkpoint format's config, read by that format's own matching rules."""

    @abstractmethod
    def claim(self, names: tuple[str, ...]) -> Claim:
        """Take the names that one layer goes by, the checkpoint's first."""

    @abstractmethod
    def storages(self) -> Iterable[Storage]:
        """Return every storage that the config mentions, for the layers that it is silent about."""


def read_exclusions(config: Value) -> NameSet:
    """Merge a config's ignore lists, whose entries are runs of components, globs or `re:` patterns."""
    excluded = NameSet()
    for entry in (entry for key in IGNORE_KEYS for entry in config[key].items()):
        excluded.add_entry(0, entry.text(), entry.where, CheckpointError)
    return excluded


class DynamicRules:
    """A config's `+:` and `-:` regexes, in the order written."""

    def __init__(self, dynamic: Value) -> None:
        self._matcher = NameSet()
        self.rules: list[tuple[str, Value]] = []
        for key, overrides in dynamic.pairs():
            sign, source = (key[0], key[2:]) if key.startswith(("+:", "-:")) else ("", key)
            self._matcher.add_pattern(len(self.rules), Pattern(source, overrides.where, CheckpointError))
            self.rules.append((sign, overrides))

    def matching(self, names: tuple[str, ...]) -> list[int]:
        return sorted(self._matcher.find(names))


def plain_storage(weight: WeightScheme, input: InputScheme | None, *extra: Slot) -> Storage:
    """Return the layout with `weight` in bytes or nibbles, and its scales beside it."""
    scale_names = ("weight_scale", "weight_scale_inv")
    is_static = input is not None and (input.static or input.global_scale)
    slots = (
        Slot("codes", ("weight",)),
        Slot("scales", scale_names[::-1] if min(weight.block) > 1 else scale_names),
        Slot("input_scale", ("input_scale",), required=is_static),
        *extra,
    )
    return Storage(weight, input, Packing.BYTES if weight.element.bits == 8 else Packing.NIBBLES, slots)


def transposed_storage(
    packing: Packing, bits: Value, group: Value, zero_point: bool, *, zeros_minus_one: bool, act_order: bool
) -> Storage:
    """Return GPTQ's or AWQ's layout. Both store zero points even when they are all the midpoint."""
    widths = (4,) if packing is Packing.AWQ else (2, 3, 4, 8)
    if bits.integer() not in widths:
        raise bits.error(f"{packing.name} packing at {bits.integer()} bits is not supported. Use one of {widths}.")
    block = 1, group.integer()
    with group.blamed():
        weight = WeightScheme(INTEGERS[bits.integer()], block, Scale.HALF, zero_point)
    slots = (
        Slot("codes", ("qweight",)),
        Slot("scales", ("scales",)),
        Slot("zeros", ("qzeros",), required=zero_point),
        Slot("column_groups", ("g_idx",), required=act_order),
    )
    return Storage(weight, None, packing, slots, zeros_minus_one=zeros_minus_one)
