"""This machine's timing table, looked up by the cost model's workloads. It imports no vLLM."""

from dataclasses import replace

import torch

from vllm_mixedq.engine.loading.cases import planned_case
from vllm_mixedq.kernels.autotune.case import TuningCase
from vllm_mixedq.kernels.autotune.expert_case import GroupedCase
from vllm_mixedq.kernels.autotune.table import Estimate, TimingTable
from vllm_mixedq.recipes.costs import Workload
from vllm_mixedq.schemes.kernel_support import KERNEL_SPECS
from vllm_mixedq.schemes.targets import Target


class TableTimes:
    """Finds the times that autotuning saved for a model of this dtype."""

    def __init__(self, device: torch.device, target: Target, dtype: torch.dtype) -> None:
        self._table = TimingTable(device)
        self._target = target
        self._dtype = dtype

    def measured(self, workload: Workload, num_tokens: int, kernel: str | None) -> float | None:
        """Return the microseconds of that kernel, or of the fastest, if it was timed on just this workload."""
        case = self._case(workload)
        rows = self._table.rows(case).values() if case else ()
        timings = (row.trial.timings.get(num_tokens) for row in rows if kernel in (None, row.kernel))
        return min((timing.microseconds for timing in timings if timing), default=None)

    def scaled(self, workload: Workload, num_tokens: int) -> float | None:
        """Return microseconds scaled from another shape's, if only other shapes were timed in these schemes."""
        case = self._case(workload)
        time = case and self._table.best_time(case, num_tokens)
        return time.roughly if isinstance(time, Estimate) else None

    def _case(self, workload: Workload) -> TuningCase | None:
        shape, rows = workload.shape, [range(count) for count in workload.shard_rows]
        case = planned_case(workload.plan, self._dtype, self._target, rows=rows, cols=range(shape.cols))
        is_looked_up = workload.gemm is not None and workload.gemm.is_looked_up
        case = replace(case, has_bias=workload.has_bias, is_looked_up=is_looked_up)
        if workload.gemm is None or not workload.gemm.is_grouped:
            return case
        if workload.kernel not in KERNEL_SPECS:
            return None  # vLLM's kernels are timed on both projections together
        top_k = max(1, round(shape.routed_share * shape.num_experts))
        # On a CPU, the engine times a sample of the experts.
        count = shape.num_experts if self._target.sm else min(shape.num_experts, 2 * top_k)
        return GroupedCase(case, count, top_k, is_down=workload.is_down)
