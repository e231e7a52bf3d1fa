"""A layer runs as one multiplication, or as several if its shards cannot be joined. These are its parts."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm import envs

from vllm_mixedq.engine.geometry import Geometry
from vllm_mixedq.engine.kernel_choice import KernelChooser
from vllm_mixedq.engine.loading import LoadedShard
from vllm_mixedq.engine.offload import moved
from vllm_mixedq.kernels.cpu_layout import join_rows
from vllm_mixedq.kernels.race.case import Case
from vllm_mixedq.numerics import sharding
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.recipes.roles import EMBEDDING
from vllm_mixedq.schemes.schema import WHOLE
from vllm_mixedq.schemes.targets import Target


class Assembled(NamedTuple):
    """Shards that are joined, and wait for a kernel. A 16-bit part has no case."""

    plans: tuple[ShardPlan, ...]
    weight: QuantizedWeight | Tensor
    input_scale: Tensor | None = None
    case: Case | None = None

    @property
    def rows(self) -> int:
        return self.weight.shape[-2] if isinstance(self.weight, Tensor) else self.weight.rows

    def on(self, device: torch.device) -> "Assembled":
        return self._replace(weight=moved(self.weight, device))


class Part(NamedTuple):
    matmul: Any
    first: int
    last: int
    """It gives the layer's outputs `first` to `last`."""


class _PlainMatmul:
    """A 16-bit part of a split layer, or a layer that was dequantized."""

    def __init__(self, owner: nn.Module, weight: Tensor, suffix: str) -> None:
        self._name = f"weight{suffix}"
        owner.register_parameter(self._name, nn.Parameter(weight, requires_grad=False))

    def __call__(self, owner: nn.Module, x: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(x, getattr(owner, self._name), bias)

    def weight_of(self, owner: nn.Module) -> Tensor:
        return getattr(owner, self._name)


def expected_cases(
    plan: LayerPlan, geometry: Geometry, dtype: torch.dtype, target: Target
) -> list[tuple[ShardPlan, Case]]:
    """Foresee what `assemble` will give. Where the tensors prove this wrong, their real case is raced later."""
    cases, spans = [], iter(geometry.rows)
    for part in plan.parts():
        rows, first = [next(spans) for _ in part], part[0]
        scheme = first.weight
        if scheme is None:
            continue
        heights = [sharding.height_after_cut(scheme, scheme.block[0], span.start, span.stop) for span in rows]
        height = sharding.height_after_join(list(zip(map(len, rows), heights, strict=True)))
        width = len(geometry.cols) if scheme.block[1] == WHOLE else scheme.block[1]
        cols = len(geometry.cols) + geometry.cols.start % width
        total = sum(map(len, rows))
        num_globals = scheme.global_scale * (1 if first.is_as_stored else total // math.gcd(*map(len, rows)))
        cases.append((first, _marked(plan, _case(first, dtype, target, total, cols, (height, width), num_globals))))
    return cases


def _marked(plan: LayerPlan, case: Case) -> Case:
    return replace(case, is_looked_up=plan.layer.kind == EMBEDDING)


def _case(
    plan: ShardPlan, dtype: torch.dtype, target: Target, rows: int, cols: int, block: tuple[int, int], num_globals: int
) -> Case:
    assert plan.weight is not None
    options = plan.uses_stored_input_scale, num_globals, bool(envs.VLLM_BATCH_INVARIANT)
    return Case(plan.weight, plan.input, target, dtype, rows, cols, block, *options)


def assemble(plan: LayerPlan, shards: list[LoadedShard], dtype: torch.dtype, target: Target) -> list[Assembled]:
    runs = [[shards[0]]]
    for shard in shards[1:]:
        if _can_join(runs[-1][-1], shard):
            runs[-1].append(shard)
        else:
            runs.append([shard])
    parts = [_joined(run, dtype, target) for run in runs]
    return [part._replace(case=part.case and _marked(plan, part.case)) for part in parts]


def _can_join(first: LoadedShard, second: LoadedShard) -> bool:
    if isinstance(first.weight, Tensor) or isinstance(second.weight, Tensor):
        return type(first.weight) is type(second.weight)
    first_key, second_key = ((s.plan.input, s.plan.pinned_kernel, s.input_scale is None) for s in (first, second))
    return first_key == second_key and sharding.can_join(first.weight, second.weight)


def _joined(run: list[LoadedShard], dtype: torch.dtype, target: Target) -> Assembled:
    plans = tuple(shard.plan for shard in run)
    if plans[0].weight is None:
        return Assembled(plans, torch.cat([shard.weight for shard in run if isinstance(shard.weight, Tensor)]))
    weight = join_rows([shard.weight for shard in run if isinstance(shard.weight, QuantizedWeight)])
    # Shards see the same input, so their static scales nearly agree. The largest clips nothing.
    scales = [shard.input_scale for shard in run if shard.input_scale is not None]
    num_globals = 0 if weight.global_scales is None else len(weight.global_scales)
    case = _case(plans[0], dtype, target, weight.rows, weight.cols, weight.block, num_globals)
    return Assembled(plans, weight, torch.stack(scales).amax(0) if scales else None, case)


def install(
    layer: nn.Module, part: Assembled, kernels: KernelChooser, before: list[Part], is_whole_layer: bool
) -> Part:
    """Put the part's tensors on the layer, as its kernel wants them."""
    suffix, first = f"_part{len(before)}", before[-1].last if before else 0
    if isinstance(part.weight, Tensor):
        return Part(_PlainMatmul(layer, part.weight, suffix), first, first + len(part.weight))
    assert part.case is not None
    choice = kernels.choice(part.case, part.plans[0].pinned_kernel)
    matmul = kernels.install(layer, part.case, choice, part.weight, part.input_scale, suffix, is_whole_layer)
    return Part(matmul, first, first + part.weight.rows)
