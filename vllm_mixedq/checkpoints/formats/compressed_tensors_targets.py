"""The `targets` and `ignore` of an export, spelled so that each loader finds a module under its own name for it.

Loaders put a model under roots of their own, and rename a decoder layer's blocks: Granite's `mamba` is `mixer` to
vLLM, and Mixtral's `block_sparse_moe` is `mlp` to Transformers. They keep the layer's number and the projection's name.
So a pattern fixes those two, and as much of the rest as it takes to tell apart modules of different schemes.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from vllm_mixedq.checkpoints.layers import USUAL_FUSIONS, sibling

_USUAL_ROOTS = ("model", "language_model")
_IN_A_LAYER = re.compile(r"(?P<stack>.*?)\.(?P<number>\d+)\.(?P<path>.+)")
_EXPERT = re.compile(r"(?P<experts>(.*\.)?experts)\.(?P<number>\d+)\.(?P<leaf>\w+)")
_ANY_BLOCK = r"(?:\w+\.)*"
# vLLM asks for the projections of a layer's first expert, under names that differ from model to model.
_EVERY_EXPERT = rf"{_ANY_BLOCK}experts\.\d+\.\w+"

Group = TypeVar("Group", bound=Hashable)
Names = tuple[str, ...]
"""The names that one module is known to have, the checkpoint's first."""


class _Layer(NamedTuple):
    stack: str
    """The name of the list of layers, with no root."""
    number: int


def is_expert_projection(name: str) -> bool:
    return _EXPERT.fullmatch(name) is not None


def targets_by_group(groups: Mapping[Group, Sequence[Names]]) -> dict[Group, list[str]]:
    """Return the entries that match each group's modules, and no module of another group."""
    roots = _root_words(itertools.chain.from_iterable(groups.values()))
    any_root = rf"re:(?:(?:{'|'.join(map(re.escape, roots))})\.)*"
    targets: dict[Group, list[str]] = {group: [] for group in groups}
    layers: dict[_Layer, dict[str, Group]] = defaultdict(dict)
    for group, modules in groups.items():
        for names in modules:
            is_renamed = len(set(names)) > 1
            # Transformers warns of every entry that matches nothing.
            if not is_expert_projection(names[0]) and not (is_renamed and _IN_A_LAYER.fullmatch(names[0])):
                targets[group].append(names[0])
            for name in names:
                if match := _IN_A_LAYER.fullmatch(name):
                    layers[_Layer(_without_root(match["stack"], roots), int(match["number"]))][match["path"]] = group
                elif name[:1].isupper():  # a class
                    targets[group].append(name)
                else:
                    targets[group].append(f"{any_root}{re.escape(_without_root(name, roots))}$")

    numbers: dict[tuple[Group, str, str], list[int]] = defaultdict(list)
    for layer, paths in sorted(layers.items()):
        for pattern, group in _patterns_within_layer(paths).items():
            numbers[group, layer.stack, pattern].append(layer.number)
    # Loaders try every entry on every module, so patterns that cover the same layers are joined.
    joined: dict[tuple[Group, str, str], list[str]] = defaultdict(list)
    for (group, stack, pattern), its_numbers in numbers.items():
        joined[group, stack, _any_of(map(str, its_numbers))].append(pattern)
    for (group, stack, any_number), patterns in joined.items():
        targets[group].append(rf"{any_root}{re.escape(stack)}\.{any_number}\.{_any_path(patterns)}$")
    return {group: list(dict.fromkeys(entries)) for group, entries in targets.items()}


def _root_words(modules: Iterable[Names]) -> list[str]:
    """Return the components that may come and go before the name of the list of layers."""
    words = set(_USUAL_ROOTS)
    for names in modules:
        stacks = [set(match["stack"].split(".")[:-1]) for match in map(_IN_A_LAYER.fullmatch, names) if match]
        words |= set.union(*stacks) - set.intersection(*stacks) if stacks else set()
    return sorted(words)


def _without_root(name: str, roots: Sequence[str]) -> str:
    *parents, leaf = name.split(".")
    return ".".join([*itertools.dropwhile(roots.__contains__, parents), leaf])


def _patterns_within_layer(paths: Mapping[str, Group]) -> dict[str, Group]:
    """Return patterns that cover one decoder layer's modules, which are given by their paths within it."""
    paths = {**_fused_and_absent(paths), **paths}
    groups_by_ending: dict[str, set[Group]] = defaultdict(set)
    for path, group in paths.items():
        for ending in _endings(path):
            groups_by_ending[ending].add(group)
    patterns: dict[str, Group] = {}
    experts: dict[tuple[str, str, Group], list[str]] = defaultdict(list)
    for path, group in paths.items():
        if match := _EXPERT.fullmatch(path):
            experts[match["experts"], match["leaf"], group].append(match["number"])
            continue
        unique = next((one for one in reversed(_endings(path)[:2]) if len(groups_by_ending[one]) == 1), None)
        pattern = _ANY_BLOCK + re.escape(unique) if unique else re.escape(path)
        # Transformers takes the first group with `experts` in a pattern for that of the routed experts.
        patterns[pattern.replace("experts", "expert[s]")] = group
    is_uniform = len({group for _, _, group in experts}) == 1
    for (parent, leaf, group), numbers in experts.items():
        patterns[_EVERY_EXPERT if is_uniform else rf"{re.escape(parent)}\.{_any_of(numbers)}\.{leaf}"] = group
    return patterns


def _fused_and_absent(paths: Mapping[str, Group]) -> dict[str, Group]:
    """Return the other paths that vLLM looks up: of fused layers, and of shards that a checkpoint lacks.

    Gemma 4 stores no V where it equals K, and an MTP draft does not know which shards its fused layers have.
    """
    more: dict[str, Group] = {}
    for (path, group), (fused, shards) in itertools.product(paths.items(), USUAL_FUSIONS.items()):
        if path.endswith(f".{shards[0]}") and all(paths.get(sibling(path, one), group) == group for one in shards):
            more |= {sibling(path, leaf): group for leaf in (*shards, fused)}
    return more


def _endings(path: str) -> list[str]:
    """Return the path, then the path without its first component, and so on."""
    components = path.split(".")
    return [".".join(components[start:]) for start in range(len(components))]


def _any_of(choices: Iterable[str]) -> str:
    listed = list(choices)
    return listed[0] if len(listed) == 1 else f"(?:{'|'.join(listed)})"


def _any_path(patterns: Sequence[str]) -> str:
    endings = [pattern.removeprefix(_ANY_BLOCK) for pattern in patterns if pattern.startswith(_ANY_BLOCK)]
    whole_paths = [pattern for pattern in patterns if not pattern.startswith(_ANY_BLOCK)]
    return _any_of([_ANY_BLOCK + _any_of(endings), *whole_paths] if endings else whole_paths)
