"""Write a plan as a recipe that a person can read and edit."""

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from vllm_mixedq.checkpoints.layers import Shard, sibling
from vllm_mixedq.errors import printable
from vllm_mixedq.planner.model.outline import UnitOutline
from vllm_mixedq.planner.scoring.parts import parts_of
from vllm_mixedq.recipes.recipe import FORMAT_VERSION
from vllm_mixedq.schemes.names import parse_weight

_WEIGHT_KEYS = ("weight", "bits", "group_size", "sym")


class _Selection(NamedTuple):
    """Some shards of one unit, as patterns for what comes before and after the decoder layer's number."""

    before: str
    layer_idx: int | None
    after: str


def write_recipe(
    header: Iterable[str],
    start: Mapping[str, Any],
    weights: Mapping[UnitOutline, Sequence[str]],
    has_locks: bool,
    remarks: Mapping[str, str],
) -> str:
    """Return a plan as commented YAML. The commonest weight becomes the default, unless that would change a lock.

    `start` is the user's recipe, whose rules come first. `weights` has one for each part of a unit that is split, and
    otherwise just one. `remarks` go above each kind of unit, by `kind_of`.
    """
    settings = {"version": FORMAT_VERSION} | {key: value for key, value in start.items() if key != "dynamic"}
    others = {unit: own[0] for unit, own in weights.items() if unit.is_draft or unit.is_vocabulary}
    weights = {unit: own for unit, own in weights.items() if unit not in others}
    if any(len(own) > 1 for own in weights.values()):
        settings["fused"] = "split"
    default = None
    if not has_locks and weights:
        default = Counter(itertools.chain.from_iterable(weights.values())).most_common(1)[0][0]
        settings = {key: value for key, value in settings.items() if key not in _WEIGHT_KEYS} | {"weight": default}
    rules = []
    if own := start.get("dynamic"):
        listed = [{pattern: value} for pattern, value in own.items()] if isinstance(own, Mapping) else own
        rules += ["# The rules that the plan started from.", *_dump(list(listed)).splitlines()]
    rules += _vocabulary_rules(others, remarks) + _draft_rules(others)
    kinds: dict[str, dict[str, list[_Selection]]] = defaultdict(lambda: defaultdict(list))
    for unit, own in weights.items():
        for weight, selection in _selections(unit, own).items():
            if weight != default:
                kinds[kind_of(unit)][weight].append(selection)
    for kind, by_weight in kinds.items():
        rules.append(_comment(remarks.get(kind, kind)))
        for weight in sorted(by_weight, key=_typical_bits, reverse=True):
            patterns = _patterns(by_weight[weight], sum(kind_of(unit) == kind for unit in weights), has_locks)
            rules += [_rule(pattern, weight) for pattern in patterns]
    body = ["dynamic:", *(f"  {line}" for line in rules)] if rules else []
    return "\n".join([*map(_comment, header), _dump(settings), *body, ""])


def _rule(pattern: str, setting: str) -> str:
    return f"- {_dump(f'+:{pattern}', quote=True)}: {setting}"


def _vocabulary_rules(weights: Mapping[UnitOutline, str], remarks: Mapping[str, str]) -> list[str]:
    lines = []
    for unit, weight in weights.items():
        if unit.is_vocabulary:
            setting = f"{{weight: {weight}, activations: none}}"
            lines += [_comment(remarks.get(unit.name, unit.name)), _rule(f"{re.escape(unit.name)}$", setting)]
    return lines


def _draft_rules(weights: Mapping[UnitOutline, str]) -> list[str]:
    """Return a rule for every unit of the MTP layers, since a pattern for all decoder layers may match them too."""
    drafts = {unit: weight for unit, weight in weights.items() if unit.is_draft}
    if set(drafts.values()) == {"stored"}:
        prefixes = dict.fromkeys(unit.name.removesuffix(unit.split()[1]) for unit in drafts)
        rules = [_rule(re.escape(prefix), "stored") for prefix in prefixes]
        return ["# MTP layers. To quantize them, give a weight in place of `stored`.", *rules]
    rules = [_rule(f"{_one_of(list(dict.fromkeys(_names(unit))))}$", weight) for unit, weight in drafts.items()]
    return ["# MTP layers.", *rules] if rules else []


def _names(unit: UnitOutline) -> list[str]:
    """Return the checkpoint's names for a unit, which hold however vLLM fuses them."""
    if unit.num_experts:
        return [unit.name]
    names = [unit.layer.names_on_disk(shard)[0] for shard in unit.layer.shards]
    # Where vLLM fills V from K, as in Gemma 4, V would otherwise take the default weight.
    return [*names, sibling(names[-1], "v_proj")] if names[-1].endswith(".k_proj") else names


def kind_of(unit: UnitOutline) -> str:
    """Return a unit's name within its decoder layer."""
    return unit.split()[1] or unit.name


def _selections(unit: UnitOutline, weights: Sequence[str]) -> dict[str, _Selection]:
    """Return, for each weight, what selects the unit's parts that have it."""
    if len(weights) == 1:
        return {weights[0]: _selection(unit, _names(unit))}
    parts: dict[str, list[Shard]] = defaultdict(list)
    for weight, shards in zip(weights, parts_of(unit), strict=True):
        parts[weight] += shards
    if not unit.num_experts:
        return {weight: _selection(unit, [shard.name for shard in shards]) for weight, shards in parts.items()}
    before, after = unit.split(unit.layer.shards[0].name)
    root, selections = re.escape(after.rsplit(".", 2)[0]), {}
    for weight, shards in parts.items():
        numbers = _any_number(list(dict.fromkeys(shard.expert for shard in shards)))
        leaves = _one_of(list(dict.fromkeys(shard.name.rpartition(".")[2] for shard in shards)))
        selections[weight] = _Selection(re.escape(before), unit.layer_idx, rf"{root}\.{numbers}\.{leaves}")
    return selections


def _selection(unit: UnitOutline, names: Sequence[str]) -> _Selection:
    ends = list(dict.fromkeys(unit.split(name)[1] for name in names))
    return _Selection(re.escape(unit.split(names[0])[0]), unit.layer_idx, _one_of(ends))


def _any_number(numbers: Sequence[int | None]) -> str:
    return "|".join(map(str, numbers)).join("()") if len(numbers) > 1 else str(numbers[0])


def _patterns(selections: Sequence[_Selection], num_peers: int, has_locks: bool) -> list[str]:
    """Return patterns that match the selections, and nothing else in the `num_peers` units of their kind."""
    layer_idxs: dict[tuple[str, str], list[int | None]] = defaultdict(list)
    for before, layer_idx, after in selections:
        layer_idxs[before, after].append(layer_idx)
    patterns = []
    for (before, after), numbers in layer_idxs.items():
        is_all = len(numbers) == num_peers > 1 and not has_locks
        listed = r"\d+" if is_all else _any_number(numbers)
        patterns.append(rf"{before}\.{listed}\.{after}$")
    return patterns


def _one_of(names: Sequence[str]) -> str:
    """Return a pattern for any of the names: `a.q_proj` and `a.k_proj` give `a\\.(q|k)_proj`."""
    if len(names) == 1:
        return re.escape(names[0])
    start = _common_start(names)
    end = _common_start([name[len(start) :][::-1] for name in names])[::-1]
    middles = "|".join(re.escape(name[len(start) : len(name) - len(end)]) for name in names)
    return f"{re.escape(start)}({middles}){re.escape(end)}"


def _common_start(names: Sequence[str]) -> str:
    alike = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    return "".join(letters[0] for letters in alike)


def _typical_bits(weight: str) -> float:
    scheme = None if weight == "stored" else parse_weight(weight)
    return 16.0 if scheme is None else scheme.size_in_bits(4096, 4096) / 4096**2


def _comment(text: str) -> str:
    return f"# {printable(text)}"


def _dump(data: Any, quote: bool = False) -> str:
    style = "'" if quote else None
    # The copy shares no object, so YAML writes no anchors, which could clash between the parts.
    text = yaml.safe_dump(json.loads(json.dumps(data)), default_style=style, sort_keys=False, width=1 << 20)
    return text.rstrip()
