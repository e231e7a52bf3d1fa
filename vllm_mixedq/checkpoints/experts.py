"""The routed experts of one block as two layers, gate/up and down, with a shard for each expert's projection.

Checkpoints hold experts in three ways: a module for each projection of each expert, one for each expert's gate
and up together, or 3-D tensors that stack all the experts. A rule reaches them by the same names in all three.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vllm_mixedq.checkpoints.headers import TensorIndex
from vllm_mixedq.checkpoints.layers import Layer, Shard, sibling

GATE_UP, DOWN = "gate_up_proj", "down_proj"

_MAX_EXPERTS = 1 << 16
_MAX_CACHED_LAYERS = 128
_OTHER_SPELLINGS = {"gate_proj": "w1", "up_proj": "w3", DOWN: "w2", GATE_UP: "w13"}
# Older checkpoints keep the stacks beside the router, and have no module called `experts`.
_BESIDE_THE_ROUTER = {GATE_UP: "input_linear", DOWN: "output_linear"}
_EXPERT_NAME = re.compile(
    r"(?P<root>.*\.experts)(\.(?P<number>\d{1,5}))?\.(?P<leaf>(gate|up|down|gate_up)_proj|w[123]|w13)"
    r"|(?P<block>.*moe)\.(?P<stack>(in|out)put_linear)"
)


class ExpertSizes(NamedTuple):
    """One expert's sizes. `local_` ones are one rank's."""

    hidden: int
    intermediate: int
    local_intermediate: int
    local_experts: Sequence[int] | None = None
    """Those that this rank holds, if it does not hold all."""


def expert_layers(
    name: str,
    numbers: Sequence[int],
    tensors: TensorIndex,
    sizes: ExpertSizes | None = None,
    *,
    is_gated: bool = True,
    names_of: Callable[[str], tuple[str, ...]] = lambda name: (name,),
) -> tuple[Layer, Layer]:
    """Return the gate/up layer and the down layer of the module `name`, which ends in `experts`.

    `numbers` are the experts to include. `names_of` gives a module's names, the checkpoint's first.
    """
    on_disk = _roots_on_disk(name, numbers[0], tensors, names_of) if tensors else []
    roots = tuple(dict.fromkeys([*on_disk, *names_of(name)]))
    first_leaves = ("gate_proj", "up_proj") if is_gated else ("up_proj",)
    first, second = (
        _layer(name, roots=roots, whole=whole, leaves=leaves, numbers=numbers, tensors=tensors, sizes=sizes)
        for whole, leaves in ((GATE_UP if is_gated else "up_proj", first_leaves), (DOWN, (DOWN,)))
    )
    return first, second


class UsualExperts:
    """Finds layers of experts with no model built. Names in one layer get the same `Layer` object, from a cache."""

    def __init__(self, tensors: TensorIndex) -> None:
        self._tensors = tensors
        self._count = functools.cache(lambda root: _count_experts(root, tensors))
        self._layers = functools.lru_cache(_MAX_CACHED_LAYERS)(self._build)

    def layer_of(self, name: str) -> Layer | None:
        """Return the layer that a checkpoint name is part of, if it names experts."""
        match = _EXPERT_NAME.fullmatch(name)
        if match is None:
            return None
        root, leaf = match["root"] or f"{match['block']}.experts", match["leaf"] or match["stack"]
        number = int(match["number"] or 0)
        gate_up, down = self._layers(root, () if number < self._count(root) else (number,))
        return down if leaf in (DOWN, "w2", _BESIDE_THE_ROUTER[DOWN]) else gate_up

    def _build(self, root: str, not_on_disk: tuple[int, ...]) -> tuple[Layer, Layer]:
        is_gated = f"{root}.0.up_proj" not in self._tensors or f"{root}.0.gate_proj" in self._tensors
        return expert_layers(root, [*range(self._count(root)), *not_on_disk], self._tensors, is_gated=is_gated)


def _count_experts(root: str, tensors: TensorIndex) -> int:
    if stack := _stack_of(root, DOWN, tensors):
        sizes = (info.shape[0] for info in (tensors.tensors_of(stack) or {}).values() if len(info.shape) > 2)
        return min(next(sizes, 1), _MAX_EXPERTS)
    return next(n for n in itertools.count() if not _module_of(f"{root}.{n}", DOWN, tensors))


def _roots_on_disk(
    name: str, number: int, tensors: TensorIndex, names_of: Callable[[str], tuple[str, ...]]
) -> list[str]:
    for suffix in (f".{number}.{DOWN}", f".{number}.w2", f".{DOWN}", ""):
        found = names_of(name + suffix)[0]
        if found in tensors:
            root = found.rsplit(".", suffix.count("."))[0]
            return [f"{root}.experts" if found.endswith(_BESIDE_THE_ROUTER[DOWN]) else root]
    found = names_of(sibling(name, _BESIDE_THE_ROUTER[DOWN]))[0]
    return [sibling(found, "experts")] if found in tensors else []


def _module_of(parent: str, leaf: str, tensors: TensorIndex) -> str | None:
    for spelling in (leaf, _OTHER_SPELLINGS[leaf]) if tensors else ():
        # Biases can stay stacked beside weights that are not.
        if (tensors.tensors_of(name := f"{parent}.{spelling}") or {}).keys() - {"bias"}:
            return name
    return None


def _stack_of(root: str, leaf: str, tensors: TensorIndex) -> str | None:
    beside = sibling(root, _BESIDE_THE_ROUTER.get(leaf, leaf))
    is_beside = any(len(info.shape) == 3 for info in tensors.modules.get(beside, {}).values())
    return _module_of(root, leaf, tensors) or (beside if is_beside else None)


def _layer(
    name: str,
    *,
    roots: tuple[str, ...],
    whole: str,
    leaves: tuple[str, ...],
    numbers: Sequence[int],
    tensors: TensorIndex,
    sizes: ExpertSizes | None,
) -> Layer:
    stack = _stack_of(roots[0], whole, tensors) if tensors else None
    rows = local_rows = cols = local_cols = None
    if sizes is not None:
        inner, outer = (sizes.intermediate, sizes.local_intermediate), (sizes.hidden, sizes.hidden)
        (rows, local_rows), (cols, local_cols) = (outer, inner) if whole == DOWN else (inner, outer)
    held = None if sizes is None or sizes.local_experts is None else set(sizes.local_experts)
    shards = []
    for number in numbers:
        expert = f"{roots[0]}.{number}"
        shared = stack or (_module_of(expert, whole, tensors) if len(leaves) > 1 else None)
        for leaf in leaves:
            own = None if shared else _module_of(expert, leaf, tensors)
            usual = [*(f"{root}.{number}.{leaf}" for root in roots), f"{expert}.{_OTHER_SPELLINGS[leaf]}"]
            names = dict.fromkeys([*filter(None, [own]), *usual])
            its_rows = local_rows if held is None or number in held else 0
            shards.append(Shard(tuple(names), rows, its_rows, stored_in=shared, expert=number))
    spellings = (f".{whole}", f".{_OTHER_SPELLINGS[whole]}", "")
    fused_names = [*filter(None, [stack]), *(root + spelling for spelling in spellings for root in roots)]
    return Layer(
        f"{name}.{whole}",
        tuple(shards),
        tuple(dict.fromkeys(fused_names)),
        cols=cols,
        local_cols=local_cols,
        is_stacked=stack is not None,
    )
