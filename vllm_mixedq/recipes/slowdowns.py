"""Find the layers that are expected to be slower than they would be in a wider scheme."""

import functools
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from vllm_mixedq.errors import printable
from vllm_mixedq.recipes.costs import CostModel, Workload
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import INTEGERS, Scale
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import WeightScheme
from vllm_mixedq.utils.formatting import counted

Phase = Literal["decode", "prefill"]

# In decode, a smaller gap is within the estimates' error. In prefill, any weight that must be decoded loses to
# 16 bits, and stock's own Marlin takes twice their time on an H100.
_LIMITS: dict[Phase, float] = {"decode": 1.25, "prefill": 2.5}
_WIDER_WEIGHTS = (*(WeightScheme(INTEGERS[bits], (1, 64), Scale.HALF) for bits in range(3, 9)), schema.FP8_CHANNEL)
_MAX_LISTED_SCHEMES = 3


class Slowdown(NamedTuple):
    """A workload takes `ratio` times as long as the same layer in a wider scheme."""

    phase: Phase
    ratio: float
    wider: Workload
    is_measured: bool


class SlowdownFinder:
    """Compares each workload with the same layer in wider schemes, each on the kernel that it would get."""

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self.slowdown = functools.cache(self._slowdown)

    def warnings(self, layers: Iterable[tuple[str, Workload]]) -> list[str]:
        """Return one warning for all of the named workloads that are slow, or none."""
        names, worst = dict[str, None](), dict[str, tuple[Workload, Slowdown]]()
        for name, workload in layers:
            if slowdown := self.slowdown(workload):
                names[name], weight = None, name_of(workload.weight)
                if weight not in worst or slowdown.ratio > worst[weight][1].ratio:
                    worst[weight] = workload, slowdown
        if not names:
            return []
        clauses = [self._clause(*pair) for pair in sorted(worst.values(), key=lambda pair: -pair[1].ratio)]
        if len(clauses) > _MAX_LISTED_SCHEMES:
            clauses[_MAX_LISTED_SCHEMES:] = [f"likewise {counted(len(clauses) - _MAX_LISTED_SCHEMES, 'more scheme')}"]
        first = printable(next(iter(names)))
        which = f"{len(names)} layers, such as {first}" if len(names) > 1 else first
        return [f"a wider scheme would be faster in {which}: {'; '.join(clauses)}."]

    def _clause(self, workload: Workload, slowdown: Slowdown) -> str:
        wider = name_of(slowdown.wider.weight) if slowdown.wider.weight else "16 bits"
        if slowdown.wider.weight == workload.weight:
            wider = "`activations: auto`"
        kernel = "" if slowdown.is_measured else f" on {self._costs.expected_kernel(workload)}"
        basis = "measured" if slowdown.is_measured else f"estimate for {self._costs.rates.name}"
        return (
            f"{name_of(workload.weight)}{kernel} takes {slowdown.ratio:.1f}x the {slowdown.phase} time of {wider} "
            f"({basis}), so {self._fix(workload, slowdown)}"
        )

    def _fix(self, workload: Workload, slowdown: Slowdown) -> str:
        """Return the change that ends the slowdown. Another kernel comes first, since it costs no memory."""
        assert workload.gemm is not None
        if workload.is_pinned and not self.slowdown(self._costs.unpinned(workload)):
            return "remove `kernel`"
        # An estimate for another kernel says nothing against a measurement.
        others = [] if slowdown.is_measured else self._costs.pinned(workload)
        if fast := [other for other in others if not self.slowdown(other)]:
            return f"try `kernel: {min(fast, key=lambda other: self._costs.estimate(other, 1)).kernel}`"
        weight, changes = slowdown.wider.weight, []
        if weight != workload.weight and workload.gemm.source:
            changes.append(f"a checkpoint in {name_of(weight) if weight else '16 bits'}")
        elif weight != workload.weight:
            changes.append(f"`weight: {name_of(weight)}`")
        if weight and _has_input_by_request(workload):
            changes.append("`activations: auto`")
        if weight and workload.is_pinned:
            changes.append("`kernel: auto`")
        return f"use {' and '.join(changes)}"

    def _slowdown(self, workload: Workload) -> Slowdown | None:
        """Return the workload's loss to the wider scheme that decodes fastest and is not slow itself, if it has one."""
        if workload.gemm is None:
            return None
        losses = (self._loss(workload, wider) for wider in self._wider(workload))
        found = [loss for loss in losses if loss and not self.slowdown(loss.wider)]
        return min(found, key=lambda loss: self._costs.estimate(loss.wider, 1), default=None)

    def _wider(self, workload: Workload) -> Iterator[Workload]:
        own = workload.weight
        assert own is not None
        if _has_input_by_request(workload):
            yield self._costs.with_weight(workload, own)
        for weight in _WIDER_WEIGHTS:
            if weight.element.bits > own.element.bits:
                yield self._costs.with_weight(workload, weight)
        yield workload.unquantized()

    def _loss(self, workload: Workload, wider: Workload) -> Slowdown | None:
        sizes: dict[Phase, int] = {"decode": 1}
        # Quantized activations double the tensor cores' rate, at a cost in accuracy that is the user's to choose.
        if not workload.is_head and not (wider.gemm and wider.gemm.input):
            sizes["prefill"] = self._costs.prefill_tokens
        for phase, num_tokens in sizes.items():
            own, other = (self._costs.measured(one, num_tokens) for one in (workload, wider))
            is_measured = own is not None and other is not None
            # This machine need not be the device that the estimates are for, so the two kinds are never compared.
            if own is None or other is None:
                own, other = (self._costs.estimate(one, num_tokens) for one in (workload, wider))
            if own > _LIMITS[phase] * other:
                return Slowdown(phase, own / other, wider, is_measured)
        return None


def _has_input_by_request(workload: Workload) -> bool:
    return workload.gemm is not None and workload.gemm.input is not None and not workload.gemm.allows_16_bit_input
