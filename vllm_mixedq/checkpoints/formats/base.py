"""What every format's reader answers, and the storages that several formats share."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from vllm_mixedq.checkpoints.kv_cache import StoredCache
from vllm_mixedq.checkpoints.storage import Packing, StockOnly, Storage, TensorSpec
from vllm_mixedq.documents.patterns import NameSet, Pattern
from vllm_mixedq.documents.values import Value
from vllm_mixedq.errors import CheckpointError, RecipeError, quoted
from vllm_mixedq.schemes.elements import INTEGERS, Scale
from vllm_mixedq.schemes.schema import WHOLE, ActivationScheme, WeightScheme

IGNORE_KEYS = ("ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules")
# Symmetric inputs may still come with a zero point, which stock vLLM loads and does not use.
UNUSED_INPUT_ZEROS = TensorSpec("unused", ("input_zero_point",), required=False)


Stored = Storage | StockOnly | None
"""How a layer is stored. None stands for 16 bits."""


class Claim(NamedTuple):
    """What a config says of a layer. `is_named` is false for a blanket default, which tensors may overrule."""

    storage: Stored
    is_named: bool = False
    holds_without_tensors: bool = False
    """With no headers at hand, it holds even for a layer that tools usually skip, such as a head."""


UNQUANTIZED = Claim(None)


class Reader(ABC):
    """One checkpoint format's config, read by that format's own matching rules."""

    dropped_tensors: str | None = None
    """A regex for the names of tensors that nothing uses, and that a model would not know where to put."""

    method = "unknown"
    """The format's `quant_method`, in the spelling of `READERS`."""

    cache = StoredCache()
    """The KV-cache types that the config asks for."""

    @abstractmethod
    def claim(self, names: tuple[str, ...]) -> Claim:
        """Return what the config says of the layer that has these names, the checkpoint's first."""

    @abstractmethod
    def mentioned(self) -> Iterable[Stored]:
        """Return every way of storing that the config mentions, for the layers that it is silent about."""

    def storages(self) -> Iterable[Storage]:
        """Return the mentioned ways of storing that our schemes can represent."""
        return [stored for stored in self.mentioned() if isinstance(stored, Storage)]

    @functools.cached_property
    def left_to_stock(self) -> list[StockOnly]:
        """The mentioned ways of storing that only stock vLLM reads."""
        return [stored for stored in self.mentioned() if isinstance(stored, StockOnly)]


class BlanketReader(Reader):
    """One way of storing for the model, perhaps another for its experts, and an ignore list."""

    def __init__(self, config: Value, stored: Stored, experts: Stored = None) -> None:
        self._stored = stored
        self._experts = experts or stored
        self._excluded = read_exclusions(config)

    def claim(self, names: tuple[str, ...]) -> Claim:
        if self._excluded.find(names):
            return UNQUANTIZED
        return Claim(self._experts if is_expert(names) else self._stored)

    def mentioned(self) -> Iterable[Stored]:
        return self._stored, self._experts


def is_expert(names: tuple[str, ...]) -> bool:
    return "experts" in names[0].split(".")


class UnrepresentableError(Exception):
    """A config is well formed, and our schemes cannot represent it. The message is `StockOnly.reason`."""


def or_stock(name: str, read: Callable[[], Stored]) -> Stored:
    """Return what `read` returns, or a `StockOnly` called `name` if our schemes cannot represent it."""
    try:
        return read()
    except UnrepresentableError as failure:
        return StockOnly(name, str(failure))


@contextmanager
def invalid_as_unrepresentable() -> Iterator[None]:
    """Turn the error of an invalid scheme into an `UnrepresentableError`, since stock vLLM may have that scheme."""
    try:
        yield
    except RecipeError as failure:
        raise UnrepresentableError(f"in mixedq, {str(failure).removesuffix('.')}") from None


def known_word(value: Value, choices: Collection[str], default: str | None = None) -> Any:
    """Return a setting's word. Any other than `choices` is unrepresentable, since stock vLLM may have it."""
    if (word := value.word(default)) not in choices:
        raise UnrepresentableError(f"its {value.place[-1]} is {quoted(word)}")
    return word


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


def plain_storage(weight: WeightScheme, input: ActivationScheme | None, *extra: TensorSpec) -> Storage:
    """Return the layout with `weight` in bytes or in a stream of them, and its scales beside it."""
    scale_names = ("weight_scale", "weight_scale_inv")
    is_static = input is not None and (input.static or input.global_scale)
    specs = (
        TensorSpec("codes", ("weight",)),
        # DeepSeek-V4's files call it `scale`.
        TensorSpec("scales", scale_names[::-1] if min(weight.block) > 1 else scale_names, in_files=("scale",)),
        TensorSpec("input_scale", ("input_scale",), required=is_static),
        *extra,
    )
    return Storage(weight, input, Packing.BYTES if weight.element.bits == 8 else Packing.BYTE_STREAM, specs)


def transposed_storage(
    packing: Packing, bits: Value, group: Value, *, zero_point: bool, zeros_minus_one: bool, act_order: bool
) -> Storage:
    """Return GPTQ's or AWQ's layout. Both store zero points even when they are all the midpoint."""
    if not 1 <= bits.integer() <= 8:
        raise bits.error(f"{packing.name} packs integers of 1 to 8 bits. The config is wrong: restore the model's own.")
    if bits.integer() not in ((4,) if packing is Packing.AWQ else INTEGERS):
        raise UnrepresentableError(f"it has {bits.integer()}-bit integers in {packing.name}'s packing")
    block = 1, group.integer()
    with group.locating_errors():
        weight = WeightScheme(INTEGERS[bits.integer()], block, Scale.HALF, zero_point=zero_point)
    specs = (
        TensorSpec("codes", ("qweight",)),
        TensorSpec("scales", ("scales",)),
        TensorSpec("zeros", ("qzeros",), required=zero_point),
        TensorSpec("column_groups", ("g_idx",), required=act_order and block[1] != WHOLE),
    )
    return Storage(weight, None, packing, specs, zeros_minus_one=zeros_minus_one)
