"""The autotuner's case for a layer's plan. The planner looks up timings by the same cases, so this imports no vLLM."""

import math
from collections.abc import Sequence

import torch

from vllm_mixedq.engine.loading.scale_dtype import stored_scale_dtype
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.numerics import sharding
from vllm_mixedq.recipes.plans import ShardPlan
from vllm_mixedq.schemes.elements import Scale
from vllm_mixedq.schemes.schema import WHOLE
from vllm_mixedq.schemes.targets import Target


def planned_case(
    plan: ShardPlan, dtype: torch.dtype, target: Target, *, rows: Sequence[range], cols: range
) -> GemmCase:
    """Return the case of quantized shards that share `plan`, before they are loaded.

    `rows` has the part of each shard that this rank holds, and `cols` its part of their columns.
    """
    scheme = plan.weight
    assert scheme is not None
    heights = [sharding.height_after_cut(scheme, scheme.block[0], span.start, span.stop) for span in rows]
    height = sharding.height_after_join(list(zip(map(len, rows), heights, strict=True)))
    width = len(cols) if scheme.block[1] == WHOLE else scheme.block[1]
    total = sum(map(len, rows))
    num_globals = 1 if plan.is_as_stored else total // math.gcd(*map(len, rows))
    return gemm_case(
        plan,
        dtype,
        target,
        rows=total,
        cols=len(cols) + cols.start % width,
        block=(height, width),
        num_globals=num_globals if scheme.global_scale else 0,
        scale_dtype=stored_scale_dtype(plan),
    )


def gemm_case(
    plan: ShardPlan,
    dtype: torch.dtype,
    target: Target,
    *,
    rows: int,
    cols: int,
    block: tuple[int, int],
    num_globals: int,
    scale_dtype: torch.dtype | None,
) -> GemmCase:
    """Return the case of a quantized weight with this shape and these scales."""
    assert plan.weight is not None
    return GemmCase(
        weight=plan.weight,
        input=plan.input,
        target=target,
        dtype=dtype,
        rows=rows,
        cols=cols,
        block=block,
        has_input_scale=plan.uses_stored_input_scale,
        allows_16_bit_input=plan.gemm is not None and plan.gemm.allows_16_bit_input,
        source=plan.gemm.source if plan.gemm else None,
        num_global_scales=num_globals,
        scale_dtype=scale_dtype if plan.weight.scale is Scale.HALF and scale_dtype != torch.bfloat16 else None,
    )
