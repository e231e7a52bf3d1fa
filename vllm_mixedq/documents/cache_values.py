"""KV-cache types by decoder layer, as recipes and exports write them: one type, or `{default: nvfp4, 0-3: fp8}`."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from vllm_mixedq.documents.values import Value
from vllm_mixedq.errors import did_you_mean, quoted
from vllm_mixedq.schemes.kv_cache import NONE, parse_cache_type

DEFAULT_KEY = "default"
# A word processor turns the hyphen into an en dash.
_LAYERS = re.compile(r"(\d{1,6})(?:\s*[-\u2013]\s*(\d{1,6}))?", re.ASCII)


@dataclass(frozen=True)
class LayerRange:
    """The cache type of the decoder layers from `first` to `last`, both included."""

    first: int
    last: int
    type: str
    where: str = field(default="", repr=False, compare=False)

    def __contains__(self, layer: int) -> bool:
        return self.first <= layer <= self.last

    def __str__(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"


@dataclass(frozen=True)
class CacheChoice:
    """Cache types for ranges of layers, in order, and for the other layers if there is a `default`."""

    default: str | None = None
    ranges: tuple[LayerRange, ...] = ()
    where: str = field(default="", repr=False, compare=False)

    def __bool__(self) -> bool:
        return bool(self.default or self.ranges)

    def type_of(self, layer: int) -> str | None:
        return next((one.type for one in self.ranges if layer in one), self.default)


def read_cache_choice(value: Value) -> CacheChoice:
    """Return the choice that a value spells, which is empty if the value is absent."""
    if not value:
        return CacheChoice()
    if value.is_list or value.data == {}:
        raise value.error("write one type, such as fp8, or a mapping such as {default: nvfp4, 0-3: fp8}.")
    if not value.is_mapping:
        return CacheChoice(value.parsed(parse_cache_type), where=value.where)
    default, ranges = None, []
    for key, entry in value.pairs():
        if key.strip().lower() != DEFAULT_KEY:
            ranges.append(_read_range(key, entry))
        elif default is not None:
            raise entry.error(f"duplicate key {quoted(key)}. Keep one of them.")
        else:
            default = entry.parsed(parse_cache_type)
    ranges.sort(key=lambda one: one.first)
    for earlier, later in pairwise(ranges):
        if later.first <= earlier.last:
            raise value.error_type(
                f"{later.where}: layer {later.first} is in both {earlier} and {later}. Name each layer once."
            )
    return CacheChoice(default, tuple(ranges), value.where)


def _read_range(key: str, entry: Value) -> LayerRange:
    match = _LAYERS.fullmatch(key.strip())
    if match is None:
        raise entry.error(
            f"{quoted(key)} names no layers.{did_you_mean(key.lower(), [DEFAULT_KEY])} A key is `default`, a decoder "
            "layer's number from 0, or a range such as 0-3, and a colon and a space follow it."
        )
    first, last = int(match[1]), int(match[2] or match[1])
    if first > last:
        raise entry.error(f"the range runs backwards. Write {last}-{first}.")
    return LayerRange(first, last, entry.parsed(parse_cache_type), entry.where)


def layer_ranges(types: Mapping[int, str]) -> list[LayerRange]:
    """Return the runs of layers that have one type. A run spans the layers that `types` leaves out."""
    ranges = []
    for name, run in groupby(sorted(types), key=lambda layer: parse_cache_type(types[layer])):
        layers = list(run)
        ranges.append(LayerRange(layers[0], layers[-1], name))
    return ranges


def cache_setting(types: Mapping[int, str]) -> str | dict[str, str]:
    """Return the shortest `kv_cache` setting that gives these layers these types. Layers with no cache are left out."""
    ranges = layer_ranges(types)
    if len(ranges) < 2:
        return ranges[0].type if ranges else NONE
    runs, layers = Counter(one.type for one in ranges), Counter(map(parse_cache_type, types.values()))
    default = max(runs, key=lambda name: (runs[name], layers[name]))
    return {DEFAULT_KEY: default} | {str(one): one.type for one in ranges if one.type != default}
