"""What a layer's plan costs in decode and in prefill: its measured time where there is one, or else an estimate."""

import functools
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vllm_mixedq.checkpoints.layers import Layer
from vllm_mixedq.checkpoints.roles import LayerKind, protection_of
from vllm_mixedq.recipes.plans import ShardPlan
from vllm_mixedq.recipes.recipe import Autotune
from vllm_mixedq.schemes import fallback, names
from vllm_mixedq.schemes.kernel_costs import stock_cost, unquantized_cost
from vllm_mixedq.schemes.kernel_support import (
    KERNEL_SPECS,
    STOCK_METHOD,
    UNQUANTIZED,
    GemmSpec,
    Machine,
    choose_kernel,
    own_kernels,
    why_not,
)
from vllm_mixedq.schemes.roofline import GemmShape, Rates, estimate_microseconds
from vllm_mixedq.schemes.schema import WeightScheme
from vllm_mixedq.schemes.targets import CPU, Target
from vllm_mixedq.schemes.vllm_kernels import stock_choice

# Both are among the batch sizes that the autotuner times.
_GPU_PREFILL_TOKENS, _CPU_PREFILL_TOKENS = 1024, 128
# As in the autotuner, a kernel must gain at one batch size, and lose to stock's at none.
_COMPARED_TOKENS = (1, 16, 64, 256, 1024, 4096)
_MIN_GAIN, _MAX_LOSS = 0.03, 0.02


class Time(NamedTuple):
    microseconds: float
    is_measured: bool


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One GEMM of a model, with the kernel that its plan expects. Layers with equal workloads cost the same."""

    shape: GemmShape
    gemm: GemmSpec | None
    """None in 16 bits."""
    kernel: str
    is_pinned: bool = False
    is_head: bool = False
    """It sees only the last token of a prompt."""
    is_shape_assumed: bool = False
    # The rest is only for finding it in the timing table.
    plan: ShardPlan = field(compare=False)
    shard_rows: tuple[int, ...] = ()
    has_bias: bool = False
    is_down: bool = False

    @property
    def weight(self) -> WeightScheme | None:
        return self.gemm.weight if self.gemm else None

    @staticmethod
    def of(layer: Layer, part: Sequence[ShardPlan], *, top_k: int = 0, has_bias: bool = False) -> "Workload | None":
        """Return the workload of a part of a layer whose sizes are known. `top_k` is the experts that a token takes."""
        experts = dict.fromkeys(plan.shard.expert for plan in part)
        rows = tuple(plan.shard.local_rows or 0 for plan in part if plan.shard.expert == part[0].shard.expert)
        shape = GemmShape(sum(rows), layer.local_cols or 0)
        if layer.is_experts:
            total = len({shard.expert for shard in layer.shards})
            shape = shape._replace(num_experts=len(experts), routed_share=min(top_k or total, total) / total)
        workload = Workload.with_shape(layer, part[0], shape)
        is_down = layer.is_experts and layer.name.endswith("down_proj")
        return workload and replace(workload, shard_rows=rows, has_bias=has_bias, is_down=is_down)

    @staticmethod
    def with_shape(layer: Layer, plan: ShardPlan, shape: GemmShape) -> "Workload | None":
        """Return the workload of a plan, or None if it multiplies no tokens, or only stock vLLM knows its scheme."""
        protection = protection_of(*plan.shard.names, kind=layer.kind)
        kind = protection and protection.kind
        if kind in (LayerKind.EMBEDDING, LayerKind.TOWER) or plan.stock_only or not shape.rows * shape.cols:
            return None
        return Workload(
            shape=shape,
            gemm=plan.gemm,
            kernel=plan.kernel if plan.gemm else UNQUANTIZED,
            is_pinned=bool(plan.gemm and plan.pinned_kernel),
            is_head=kind is LayerKind.HEAD,
            plan=plan,
        )

    def unquantized(self) -> "Workload":
        return replace(self, gemm=None, kernel=UNQUANTIZED, is_pinned=False)


Measurements = Callable[[Workload, int, str | None], float | None]
"""Returns the measured microseconds of a workload at a batch size, on the named kernel or the fastest, if any."""


class CostModel:
    """The times of workloads on one machine. Estimates are for `rates`: by default, the target's typical device."""

    def __init__(
        self,
        machine: Machine,
        autotune: Autotune = "time",
        *,
        measurements: Measurements | None = None,
        rates: Rates | None = None,
    ) -> None:
        self.machine = machine
        self.rates = rates or Rates.of_target(machine.device)
        self.prefill_tokens = _CPU_PREFILL_TOKENS if machine.device == CPU else _GPU_PREFILL_TOKENS
        self._is_timed = autotune == "time"
        # A model has thousands of layers, and few distinct workloads.
        self._measurements = functools.cache(measurements) if measurements else None
        self.expected_kernel = functools.cache(self._expected_kernel)

    def time(self, workload: Workload, num_tokens: int) -> Time:
        measured = self.measured(workload, num_tokens)
        return Time(self.estimate(workload, num_tokens), False) if measured is None else Time(measured, True)

    def measured(self, workload: Workload, num_tokens: int) -> float | None:
        if self._measurements is None or workload.gemm is None or workload.kernel == STOCK_METHOD:
            return None
        return self._measurements(workload, num_tokens, None if self._is_tuned(workload) else workload.kernel)

    def estimate(self, workload: Workload, num_tokens: int) -> float:
        """Return the estimated microseconds, on the kernel that is expected to run it."""
        return self._estimate_on(self.expected_kernel(workload), workload, num_tokens)

    def tokens_in_prefill(self, workload: Workload) -> int:
        return 1 if workload.is_head else self.prefill_tokens

    def estimated_speedups(self, workloads: Iterable[Workload]) -> tuple[float, float]:
        """Return how many times faster than in 16 bits these are estimated to be together: in decode, and prefill."""
        counts = Counter(workloads)

        def speedup(tokens_of: Callable[[Workload], int]) -> float:
            before = sum(count * self.estimate(one.unquantized(), tokens_of(one)) for one, count in counts.items())
            return before / sum(count * self.estimate(one, tokens_of(one)) for one, count in counts.items())

        return speedup(lambda workload: 1), speedup(self.tokens_in_prefill)

    def with_weight(self, workload: Workload, weight: WeightScheme) -> Workload:
        """Return the workload of the same quantized layer under a recipe that names only this weight."""
        assert workload.gemm is not None
        input, _ = fallback.choose_input(weight, [names.automatic_input(weight), None], self.machine.target)
        gemm = workload.gemm._replace(weight=weight, input=input, source=None, allows_16_bit_input=True)
        plan = replace(workload.plan, storage=None, weight=weight, input=input, gemm=gemm)
        return self.unpinned(replace(workload, gemm=gemm, plan=plan))

    def unpinned(self, workload: Workload) -> Workload:
        assert workload.gemm is not None
        return replace(workload, kernel=choose_kernel(workload.gemm, self.machine)[0], is_pinned=False)

    def pinned(self, workload: Workload) -> list[Workload]:
        """Return the workload on each of our kernels that can run it."""
        assert workload.gemm is not None
        able = (name for name in own_kernels(self.machine.device) if not why_not(name, workload.gemm, self.machine))
        return [replace(workload, kernel=name, is_pinned=True) for name in able]

    def _is_tuned(self, workload: Workload) -> bool:
        return self._is_timed and not workload.is_pinned and workload.kernel != STOCK_METHOD

    def _expected_kernel(self, workload: Workload) -> str:
        """Return the plan's kernel, or one of ours that autotuning would prefer if the estimates were right."""
        best, best_gain = workload.kernel, 1.0
        if workload.gemm is None or not self._is_tuned(workload):
            return best
        to_beat = {size: self._estimate_on(best, workload, size) for size in _COMPARED_TOKENS}
        for rival in self.pinned(workload):
            gains = [time / self._estimate_on(rival.kernel, workload, size) for size, time in to_beat.items()]
            gain = statistics.geometric_mean(gains)
            is_no_worse = min(gains) >= 1 - _MAX_LOSS or (workload.kernel in KERNEL_SPECS and gain > 1 + _MIN_GAIN)
            if is_no_worse and max(gains) > 1 + _MIN_GAIN and gain > best_gain:
                best, best_gain = rival.kernel, gain
        return best

    def _estimate_on(self, kernel: str, workload: Workload, num_tokens: int) -> float:
        gemm, device = workload.gemm, self.machine.device
        if gemm is not None and kernel not in KERNEL_SPECS:
            choice = stock_choice(gemm, device)
            kernel = choice.kernel if choice and kernel == STOCK_METHOD else kernel
            if kernel == "marlin" or not choice or (choice.keeps_16_bit_input and choice.kernel == kernel):
                gemm = gemm._replace(input=None)
        return estimate_on(kernel, gemm, workload.shape, num_tokens, device, self.rates, is_timed=self._is_timed)


def estimate_on(
    kernel: str,
    gemm: GemmSpec | None,
    shape: GemmShape,
    num_tokens: int,
    device: Target,
    rates: Rates,
    *,
    is_timed: bool = True,
) -> float:
    """Return the estimated microseconds of a GEMM on the named kernel, or of a 16-bit one if `gemm` is None."""
    if gemm is None:
        return estimate_microseconds(unquantized_cost(device), None, shape, num_tokens, rates)
    if spec := KERNEL_SPECS.get(kernel):
        sizes = shape.rows * shape.num_active(num_tokens), shape.tokens_per_matrix(num_tokens)
        costs = [spec.cost(gemm, device, *sizes), spec.tuned_cost(gemm, device, *sizes) if is_timed else None]
    else:
        costs = [stock_cost(kernel, gemm, device)]
    return min(estimate_microseconds(cost, gemm.weight, shape, num_tokens, rates) for cost in costs if cost)
