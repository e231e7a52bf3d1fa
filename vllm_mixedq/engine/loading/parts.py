"""Join a layer's shards into parts. A part is one GEMM, and a layer has several only if its shards differ."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.linear import RowParallelLinear

from vllm_mixedq.checkpoints.roles import LayerKind
from vllm_mixedq.engine.compat.offload import moved
from vllm_mixedq.engine.loading.cases import gemm_case, planned_case
from vllm_mixedq.engine.loading.geometry import Geometry
from vllm_mixedq.engine.loading.linear import LoadedShard
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.cpu.layout import join_rows
from vllm_mixedq.numerics import sharding
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.schemes.targets import Target


class JoinedShards(NamedTuple):
    """One part of a layer, before it is packed for a kernel. A 16-bit part has no `case`."""

    plans: tuple[ShardPlan, ...]
    weight: QuantizedWeight | Tensor
    input_scale: Tensor | None = None
    case: GemmCase | None = None

    @property
    def rows(self) -> int:
        return self.weight.shape[-2] if isinstance(self.weight, Tensor) else self.weight.rows

    @property
    def is_reordered(self) -> bool:
        """Whether it has act-order."""
        return not isinstance(self.weight, Tensor) and self.weight.column_order is not None

    def on(self, device: torch.device) -> "JoinedShards":
        return self._replace(weight=moved(self.weight, device))


def takes_bias(layer: Any) -> bool:
    """Return whether vLLM passes the layer's bias to its method. In a row-parallel layer, only rank 0 adds it."""
    if getattr(layer, "bias", None) is None or getattr(layer, "skip_bias_add", False):
        return False
    return not isinstance(layer, RowParallelLinear) or layer.tp_rank == 0


def expected_cases(
    plan: LayerPlan, geometry: Geometry, dtype: torch.dtype, target: Target, *, has_bias: bool = False
) -> list[tuple[ShardPlan, GemmCase, int]]:
    """Return the first shard, case and first row of each quantized part that `assemble` will give, by the plan.

    Where the tensors prove a case wrong, the real one is autotuned later.
    """
    cases, spans, next_row = [], iter(geometry.rows), 0
    for part in plan.parts():
        rows, first = [next(spans) for _ in part], part[0]
        first_row, next_row = next_row, next_row + sum(map(len, rows))
        if first.weight is None:
            continue
        cols = range(geometry.cols.start, geometry.cols.stop)
        case = planned_case(first, dtype, target, rows=[range(span.start, span.stop) for span in rows], cols=cols)
        cases.append((first, _with_layer_facts(plan, case, has_bias), first_row))
    return cases


def _with_layer_facts(plan: LayerPlan, case: GemmCase, has_bias: bool) -> GemmCase:
    return replace(
        case,
        is_looked_up=plan.layer.kind == LayerKind.EMBEDDING,
        has_bias=has_bias,
        batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
    )


def assemble(
    plan: LayerPlan, shards: list[LoadedShard], dtype: torch.dtype, target: Target, *, has_bias: bool = False
) -> list[JoinedShards]:
    """Return the layer's parts: each run of neighbouring shards that one GEMM can multiply by."""
    runs = [[shards[0]]]
    for shard in shards[1:]:
        if _can_join(runs[-1][-1], shard):
            runs[-1].append(shard)
        else:
            runs.append([shard])
    parts = [_joined(run, dtype, target) for run in runs]
    return [part._replace(case=part.case and _with_layer_facts(plan, part.case, has_bias)) for part in parts]


def _can_join(first: LoadedShard, second: LoadedShard) -> bool:
    if isinstance(first.weight, Tensor) or isinstance(second.weight, Tensor):
        return type(first.weight) is type(second.weight)
    first_key, second_key = ((s.plan.input, s.plan.pinned_kernel, s.input_scale is None) for s in (first, second))
    return first_key == second_key and sharding.can_join(first.weight, second.weight)


def _joined(run: list[LoadedShard], dtype: torch.dtype, target: Target) -> JoinedShards:
    plans = tuple(shard.plan for shard in run)
    if plans[0].weight is None:
        return JoinedShards(plans, torch.cat([shard.weight for shard in run if isinstance(shard.weight, Tensor)]))
    weight = join_rows([shard.weight for shard in run if isinstance(shard.weight, QuantizedWeight)])
    # Shards see the same input, so their static scales nearly agree. The largest is used, as it clips nothing.
    scales = [shard.input_scale for shard in run if shard.input_scale is not None]
    num_globals = 0 if weight.global_scales is None else len(weight.global_scales)
    case = gemm_case(
        plans[0],
        dtype,
        target,
        rows=weight.rows,
        cols=weight.cols,
        block=weight.block,
        num_globals=num_globals,
        scale_dtype=weight.scales.dtype,
    )
    return JoinedShards(plans, weight, torch.stack(scales).amax(0) if scales else None, case)
