"""Find the parts of a split layer that could run in one launch, and whether they do."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from vllm_mixedq.engine.kernels.selector import KernelRequest, KernelSelector
from vllm_mixedq.kernels.autotune.choice import DispatchTable
from vllm_mixedq.kernels.autotune.mixed_case import MixedCase, MixedPart, is_one_launch
from vllm_mixedq.recipes.plans import ShardPlan


class PlacedPart(NamedTuple):
    """A quantized part of a layer, with what decides which others it can run with."""

    part: MixedPart
    shard: ShardPlan
    """Its first shard."""
    is_reordered: bool = False


class Mix(NamedTuple):
    """A request for one launch, and the indices of the parts that it is for."""

    case: MixedCase
    pinned_kernel: str | None
    indices: tuple[int, ...]

    @property
    def request(self) -> KernelRequest:
        return self.case, self.pinned_kernel


class PartChoices(NamedTuple):
    """How a layer's parts run."""

    choices: list[DispatchTable | None]
    """The kernels of each part, or None for a 16-bit one."""
    together: tuple[int, ...]
    """The indices of those that share a launch."""


def choose_for_parts(requests: Sequence[KernelRequest | None], mix: Mix | None, kernels: KernelSelector) -> PartChoices:
    """Return the kernels of parts that make these requests alone, given the mix that some of them are in."""
    choices = [request and kernels.choice(*request) for request in requests]
    if mix is None or not is_one_launch(choice := kernels.choice(*mix.request)):
        return PartChoices(choices, ())
    return PartChoices([choice if index in mix.indices else own for index, own in enumerate(choices)], mix.indices)


def find_mix(
    parts: Sequence[PlacedPart | None], kernels: KernelSelector, *, rows: int, num_experts: int = 0, top_k: int = 0
) -> Mix | None:
    """Return the largest set of parts that share an input and a kernel that mixes. A 16-bit part is given as None."""
    groups: dict[object, dict[int, MixedPart]] = defaultdict(dict)
    pins = {}
    for index, placed in enumerate(parts):
        if placed is None or placed.is_reordered:
            continue
        pins[index] = placed.shard.pinned_kernel
        if kernel := kernels.mixing_kernel(placed.part.case, pins[index]):
            # The width tells the left padding.
            groups[kernel, pins[index], placed.part.gemm.cols, placed.shard.hadamard_block][index] = placed.part
    if not groups:
        return None
    group = max(groups.values(), key=lambda one: (len(one), sum(part.gemm.rows for part in one.values())))
    (index, first), *others = group.items()
    # A lone part still saves the concatenation with 16-bit parts or padding. Stacks never needed one.
    if not others and (num_experts or first.gemm.rows == rows or sum(one is not None for one in parts) > 1):
        return None
    case = MixedCase(parts=tuple(group.values()), rows=rows, num_experts=num_experts, top_k=top_k)
    return Mix(case, pins[index], tuple(group))
