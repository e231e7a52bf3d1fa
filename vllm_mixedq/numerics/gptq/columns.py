"""GPTQ: round a weight's columns one at a time, and update the later ones to compensate for each error.

Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers", arXiv:2210.17323.

Groups keep their place in either order below, so the result needs no `g_idx`, and every kernel reads it. Tensors are
`[K, rows]`, with the columns in the order in which they are rounded.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_mixedq.numerics.gptq.grid import Grid, Scales
from vllm_mixedq.numerics.gptq.hessian import FactoredHessian
from vllm_mixedq.numerics.weights import in_groups, slabs

_COLUMNS_PER_PANEL = 64
_COLUMNS_PER_STRIP = 8
_STATIC_CANDIDATES = 14

_ColumnScales = tuple[Tensor, Tensor | None, Tensor]
"""A column's scales, zero points and reciprocal scales."""


def group_order(diagonal: Tensor, width: int) -> Tensor:
    """Return the columns a group at a time. Groups, and the columns of each, go by decreasing diagonal entry."""
    groups = torch.arange(len(diagonal), device=diagonal.device) // width
    means = in_groups(diagonal[None], width)[0].sum(1) / groups.bincount()
    ranks = means.argsort(descending=True, stable=True).argsort()
    order = diagonal.argsort(descending=True, stable=True)
    return order[ranks[groups[order]].argsort(stable=True)]


class ColumnRounder:
    """Rounds any rows of one weight. With `num_candidates`, the Hessian's order must be a `group_order`."""

    def __init__(self, grid: Grid, factored: FactoredHessian, num_candidates: int) -> None:
        self._grid, self._num_candidates = grid, num_candidates
        self._feedback = (factored.cholesky / factored.cholesky.diagonal()).T.contiguous()
        self._pivots, self._order = factored.pivots, factored.order
        groups = factored.order // grid.width
        self._groups: list[int] = groups.tolist()
        self._group_sizes: list[int] = groups.unique_consecutive(return_counts=True)[1].tolist()

    def round(self, target: Tensor, scales: Scales) -> Tensor:
        """Return the levels. `scales`, which are `[groups, rows]`, are replaced if the scheme lets rows choose."""
        if self._num_candidates:
            return self._round_by_groups(target, scales)
        if self._grid.is_searched:
            self._search_beforehand(target, scales)
        levels, errors = torch.empty_like(target), torch.empty_like(target)
        by_group = [scales.at(group) for group in range(len(scales.steps))]
        reciprocals = scales.reciprocals().unbind()
        for first in range(0, len(target), _COLUMNS_PER_PANEL):
            panel = slice(first, first + _COLUMNS_PER_PANEL)
            wanted = torch.addmm(target[panel], self._feedback[panel, :first], errors[:first])
            own = [(*by_group[group], reciprocals[group]) for group in self._groups[panel]]
            levels[panel] = self._sweep(wanted, target[panel], errors[panel], self._feedback[panel, panel], own)
        return levels

    def _search_beforehand(self, target: Tensor, scales: Scales) -> None:
        """Choose the scales with the least error under rounding to nearest, each column weighted by its cost."""
        grid, back = self._grid, self._order.argsort()
        costs = in_groups(self._pivots[None], grid.width)[0, :, None]
        ratios = grid.ratios(_STATIC_CANDIDATES, target.device)
        for slab in slabs(target.shape[1], len(target), target.device):
            values = in_groups(target[back, slab].T, grid.width).permute(1, 2, 0).contiguous()
            candidates = grid.candidates(values.amin(1), values.amax(1), ratios)
            losses = []
            for number, reciprocals in enumerate(candidates.reciprocals()):
                steps, zeros = candidates.at((number, slice(None), None))
                errors = grid.nearest(values * reciprocals[:, None], zeros).mul_(steps).sub_(values)
                losses.append(torch.bmm(costs, errors.square_())[:, 0])
            scales.put((slice(None), slab), candidates.pick(torch.stack(losses).min(0).indices))

    def _round_by_groups(self, target: Tensor, scales: Scales) -> Tensor:
        """Round each group with every candidate scale, once the earlier groups' errors are known, and keep the best."""
        grid, pivots, first = self._grid, self._pivots[self._order], 0
        levels, errors = torch.empty_like(target), torch.empty_like(target)
        ratios = grid.ratios(self._num_candidates, target.device)
        for size in self._group_sizes:
            group = slice(first, first + size)
            wanted = torch.addmm(target[group], self._feedback[group, :first], errors[:first])
            candidates = grid.candidates(wanted.amin(0), wanted.amax(0), ratios)
            steps, zeros = candidates.steps.flatten(), None if candidates.zeros is None else candidates.zeros.flatten()
            lanes, originals = wanted.repeat(1, len(ratios)), target[group].repeat(1, len(ratios))
            own = [(steps, zeros, candidates.reciprocals().flatten())] * size
            tried = self._sweep(lanes, originals, originals, self._feedback[group, group], own)
            losses = pivots[None, group] @ lanes.addcmul_(tried, steps, value=-1).square_()
            best = losses.view(len(ratios), -1).min(0).indices
            chosen = candidates.pick(best)
            scales.put(self._groups[first], chosen)
            levels[group] = tried.unflatten(1, (len(ratios), -1)).gather(1, best.expand(size, 1, -1))[:, 0]
            torch.addcmul(target[group], levels[group], chosen.steps, value=-1, out=errors[group])
            first += size
        return levels

    def _sweep(
        self, wanted: Tensor, originals: Tensor, errors: Tensor, feedback: Tensor, scales: Sequence[_ColumnScales]
    ) -> Tensor:
        """Round a few columns in turn, and return their levels. `wanted` takes up the errors of the earlier ones."""
        levels, nearest = [], self._grid.nearest
        values, originals_by_column, errors_by_column = wanted.unbind(), originals.unbind(), errors.unbind()
        for first in range(0, len(wanted), _COLUMNS_PER_STRIP):
            last = min(first + _COLUMNS_PER_STRIP, len(wanted))
            if first:
                wanted[first:last].addmm_(feedback[first:last, :first], errors[:first])
            for column in range(first, last):
                steps, zeros, reciprocals = scales[column]
                if column > first:
                    values[column].addmv_(errors[first:column].T, feedback[column, first:column])
                levels.append(nearest(values[column] * reciprocals, zeros))
                torch.addcmul(originals_by_column[column], levels[-1], steps, value=-1, out=errors_by_column[column])
        return torch.stack(levels)
