"""The speeds in an `Explanation`, and its warning of slow layers."""

import dataclasses
import functools
from collections.abc import Sequence

from vllm_mixedq.checkpoints.headers import TensorIndex
from vllm_mixedq.checkpoints.layers import Layer
from vllm_mixedq.checkpoints.storage import FLOAT_DTYPES
from vllm_mixedq.engine.tools.report import Explanation, SpeedReport, TimeReport
from vllm_mixedq.recipes.costs import CostModel, Workload
from vllm_mixedq.recipes.plans import ShardPlan
from vllm_mixedq.recipes.slowdowns import SlowdownFinder
from vllm_mixedq.schemes.roofline import GemmShape
from vllm_mixedq.schemes.schema import ceil_div
from vllm_mixedq.schemes.targets import OTHER

_TYPICAL_LINEAR = GemmShape(8192, 4096)
_TYPICAL_EXPERTS = GemmShape(1536, 2048, num_experts=128, routed_share=8 / 128)
_UNPACKED_DTYPES = (*FLOAT_DTYPES, "F8_E4M3", "F8_E5M2", "I8")
_ROW_PARALLEL_LEAVES = ("o_proj", "down_proj")


def with_speeds(explanation: Explanation, workloads: Sequence[Workload | None], costs: CostModel) -> Explanation:
    """Return the explanation with its speeds. `workloads` has an entry for each of its layers."""
    if costs.machine.device == OTHER:
        return explanation
    report = functools.cache(functools.partial(_speed_report, costs))
    pairs = list(zip(explanation.layers, workloads, strict=True))
    named = [(layer.name, workload) for layer, workload in pairs if workload]
    is_whole_model = bool(named) and explanation.total_bytes is not None
    decode, prefill = costs.estimated_speedups(workload for _, workload in named) if is_whole_model else (None, None)
    return dataclasses.replace(
        explanation,
        layers=[dataclasses.replace(layer, speed=report(one)) if one else layer for layer, one in pairs],
        warnings=[*explanation.warnings, *SlowdownFinder(costs).warnings(named)],
        estimated_for=costs.rates.name,
        estimated_decode_speedup=decode and _rounded(decode),
        estimated_prefill_speedup=prefill and _rounded(prefill),
    )


def workload_from_headers(layer: Layer, part: Sequence[ShardPlan], tensors: TensorIndex, tp: int) -> Workload | None:
    """Return the workload of part of a layer with no model built. Where the headers give no shape, it is typical."""
    shape = None if layer.is_experts else _shape_on_disk(layer, part, tensors)
    is_assumed = shape is None
    shape = shape or (_TYPICAL_EXPERTS if layer.is_experts else _TYPICAL_LINEAR)
    if layer.name.endswith(_ROW_PARALLEL_LEAVES):
        shape = shape._replace(cols=ceil_div(shape.cols, tp))
    else:
        shape = shape._replace(rows=ceil_div(shape.rows, tp))
    workload = Workload.with_shape(layer, part[0], shape)
    return workload and dataclasses.replace(workload, is_shape_assumed=is_assumed)


def _shape_on_disk(layer: Layer, part: Sequence[ShardPlan], tensors: TensorIndex) -> GemmShape | None:
    if layer.is_fused_on_disk and len(part) < len(layer.shards):
        return None
    rows = cols = 0
    for module in {layer.names_on_disk(plan.shard)[0] for plan in part}:
        weight = tensors.modules.get(module, {}).get("weight")
        if weight is None or len(weight.shape) != 2 or weight.dtype not in _UNPACKED_DTYPES:
            return None
        rows, cols = rows + weight.shape[0], weight.shape[1]
    return GemmShape(rows, cols)


def _speed_report(costs: CostModel, workload: Workload) -> SpeedReport:
    def time_report(num_tokens: int) -> TimeReport:
        time = costs.time(workload, num_tokens)
        speedup = costs.estimate(workload.unquantized(), num_tokens) / costs.estimate(workload, num_tokens)
        return TimeReport(num_tokens, _rounded(time.microseconds), not time.is_measured, _rounded(speedup))

    return SpeedReport(
        kernel=costs.expected_kernel(workload),
        shape=[workload.shape.rows, workload.shape.cols],
        is_shape_assumed=workload.is_shape_assumed,
        decode=time_report(1),
        prefill=time_report(costs.tokens_in_prefill(workload)),
    )


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")
