"""Round a weight against the model's loss: GPTQ along its columns, and feedback between blocks of its rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.numerics.gptq.columns import ColumnRounder, group_order
from vllm_mixedq.numerics.gptq.descent import descend
from vllm_mixedq.numerics.gptq.fisher import RowBlock
from vllm_mixedq.numerics.gptq.grid import Grid
from vllm_mixedq.numerics.gptq.hessian import FactoredHessian
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.schema import WeightScheme

# Trying every scale on a longer group takes too much memory, and gains little.
MAX_SEARCHED_WIDTH = 256
# How much of the error the choice of scales in the loop removes, which act-order has to beat.
_IN_LOOP_GAIN = 0.93


class Search(NamedTuple):
    """How hard the rounding looks."""

    num_candidates: int = 0
    """The scales that are tried on each group inside GPTQ's loop. With none, scales are chosen before it."""
    descent_rounds: int = 0


@torch.no_grad()
def gptq(
    weight: Tensor,
    scheme: WeightScheme,
    hessian: Tensor,
    *,
    factored: FactoredHessian | None = None,
    turns: Sequence[Sequence[RowBlock]] = (),
    search: Search = Search(),  # noqa: B008
    signed_scales: bool = False,
) -> QuantizedWeight:
    """Quantize a float32 `[N, K]` weight, given its damped Hessian and, if it is at hand, that in act-order.

    `turns` come from `row_blocks`. Without them, no row compensates for another.
    """
    grid = Grid(weight, scheme, signed_scales=signed_scales)
    factored, num_candidates = factored or FactoredHessian(hessian), 0
    if search.num_candidates and grid.is_searched and grid.width <= MAX_SEARCHED_WIDTH:
        by_group = FactoredHessian(hessian, group_order(hessian.diagonal(), grid.width))
        if _IN_LOOP_GAIN * by_group.pivots.sum() < factored.pivots.sum():
            factored, num_candidates = by_group, search.num_candidates
        del by_group
    rounder, order = ColumnRounder(grid, factored, num_candidates), factored.order
    back, scales = order.argsort(), grid.plain_scales()
    levels, errors = torch.empty_like(weight), torch.empty_like(weight if turns else weight[:0])
    for turn in turns or [()]:
        rows: Tensor | slice = slice(None)
        target = weight
        if turn:
            rows = torch.cat([block.rows for block in turn])
            target = torch.cat([weight[b.rows].addmm_(b.feedback.T, errors[b.earlier]) for b in turn])
        own_scales = scales.at((slice(None), rows))
        own = rounder.round(target.T[order].contiguous(), own_scales)[back].T.contiguous()
        descend(target, own, own_scales, grid, hessian, search.descent_rounds)
        levels[rows] = own
        if turn:
            scales.put((slice(None), rows), own_scales)
            errors[rows] = weight[rows].sub_(grid.values(own, own_scales))
    return grid.pack(levels, scales)
