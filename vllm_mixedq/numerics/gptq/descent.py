"""Coordinate descent on a rounded weight: GPTQ fixes each column knowing only the earlier ones, and this revisits them.

Each step moves, in every row, the one code that gains most, as in Nair and Suggala, "CDQuant", arXiv:2406.17542.
"""

import torch
from torch import Tensor

from vllm_mixedq.numerics.gptq.grid import Grid, Scales
from vllm_mixedq.numerics.matmuls import matmul_precision
from vllm_mixedq.numerics.weights import slabs

_MOVES_PER_ROUND = 4


# The Hessian's entries span many orders of magnitude, and rounding them would point the moves the wrong way.
@matmul_precision("highest")
def descend(target: Tensor, levels: Tensor, scales: Scales, grid: Grid, hessian: Tensor, rounds: int) -> None:
    """Lower each row's `error @ hessian @ error` by changing `[rows, K]` levels and `[groups, rows]` scales."""
    groups = torch.arange(target.shape[1], device=target.device) // grid.width
    for slab in slabs(len(target), target.shape[1], target.device) if rounds else ():
        own, own_scales = levels[slab], scales.at((slice(None), slab))
        pull = (target[slab] - grid.values(own, own_scales)) @ hessian
        for _ in range(rounds):
            if grid.is_searched and grid.has_float_scales:
                _refit_scales(own, own_scales.steps, pull, grid, hessian)
            by_column = own_scales.transposed().at((slice(None), groups))
            _move_codes(own, by_column, pull, grid, hessian, _MOVES_PER_ROUND)


def _refit_scales(levels: Tensor, steps: Tensor, pull: Tensor, grid: Grid, hessian: Tensor) -> None:
    """Give each group in turn its least-squares scale. `pull` is `error @ hessian`, and is kept so."""
    for group, first in enumerate(range(0, levels.shape[1], grid.width)):
        columns = slice(first, first + grid.width)
        own = levels[:, columns]
        push = own @ hessian[columns]
        change = (own * pull[:, columns]).sum(1) / (own * push[:, columns]).sum(1)
        better = grid.storable(steps[group] + change.nan_to_num_(0, 0, 0))
        better = better.where(better * steps[group] > 0, steps[group])
        pull.addcmul_(push, (steps[group] - better)[:, None])
        steps[group] = better


def _move_codes(levels: Tensor, scales: Scales, pull: Tensor, grid: Grid, hessian: Tensor, count: int) -> None:
    # A group of zeros has the smallest scale, and its codes stay.
    reach = scales.reciprocals().div_(hessian.diagonal()).nan_to_num_(0, 0, 0)
    costs = scales.steps.square().mul_(hessian.diagonal())
    for _ in range(count):
        wanted = pull * reach
        moves = grid.nearest(levels + wanted, scales.zeros).sub_(levels)
        gains, columns = wanted.mul_(2).sub_(moves).mul_(moves).mul_(costs).max(1, keepdim=True)
        move = moves.gather(1, columns).where(gains > 0, 0)
        levels.scatter_add_(1, columns, move)
        pull.addcmul_(hessian[columns[:, 0]], move * scales.steps.gather(1, columns), value=-1)
