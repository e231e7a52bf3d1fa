"""Predict the KL of each row of a unit once GPTQ has rounded it.

With error feedback, what is left of a weight's rounding error is independent from column to column. Its cost is then
a factor for its row, from the Fisher matrix of the output, times one for its column, from the Hessian of the input.
Both are damped, weighted and factored as `quantize` does it. Two things are left out, which about cancel: the refit
undoes part of each error, and feedback gains less on other text than on that which it was fitted to.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from vllm_mixedq.numerics.gptq import fisher
from vllm_mixedq.numerics.gptq.grid import Grid
from vllm_mixedq.numerics.gptq.hessian import FactoredHessian, damped, hessian_of, is_in_range, token_weights
from vllm_mixedq.numerics.weights import in_groups
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.model.precision import fast_matmuls
from vllm_mixedq.planner.model.units import Unit
from vllm_mixedq.planner.scoring.gradients import GradientTrace
from vllm_mixedq.schemes.schema import WeightScheme

ROWS_PER_MATRIX = 32
FACTORED_EXPERTS = 3
"""The busiest experts show what feedback gains, and the others are taken to gain as much."""

_NUM_CANDIDATES = 6
_RANGE_WIDTH = 32
# By bits. Feedback spreads the values, and a grid with few levels then clips more of them.
_FEEDBACK_CLIPPING = {2: 1.2, 3: 1.06}


class _Costs(NamedTuple):
    """A matrix's loss is the sum of `rows[i] * columns[j] * error[i, j] ** 2`."""

    rows: Tensor
    columns: Tensor


@torch.no_grad()
def gptq_damage(
    unit: Unit, traces: Mapping[Matrix, GradientTrace], schemes: Sequence[WeightScheme], size: SampleSize
) -> dict[WeightScheme, Tensor]:
    """Return, for each scheme, the predicted KL of each of the unit's rows, on the CPU. An untraced row has none."""
    seen = {matrix: traces[matrix] for matrix in unit.matrices if matrix in traces}
    with fast_matmuls():
        costs = _expert_costs(seen) if unit.num_experts else _linear_costs(seen)
    # A row's loss is close to a multiple of this. Some rows are rounded to find it: those of each matrix, or of all
    # the experts together.
    proxies = {matrix: _proxy(matrix.weight, own) for matrix, own in costs.items()}
    ratios: dict[Matrix, Tensor] = {}
    for pool in [list(costs)] if unit.num_experts else [[matrix] for matrix in costs]:
        ratios |= dict.fromkeys(pool, _ratios(pool, costs, proxies, schemes))
    factor = 1 / (2 * size.num_samples * (size.seq_length - 1))
    damage = torch.cat(
        [
            (factor * ratios[m][:, None] * proxies[m]).cpu() if m in costs else torch.zeros(len(schemes), m.rows)
            for m in unit.matrices
        ],
        1,
    )
    # A unit that overflows scores zero, as one that no gradient reaches does. It gets the most bits, with a warning.
    damage = damage if damage.isfinite().all() else torch.zeros_like(damage)
    return dict(zip(schemes, damage, strict=True))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)).float()


def _after_feedback(x: Tensor, shares: Tensor) -> Tensor:
    """Return `[tokens, K]` squares of what each column's rounding error multiplies once GPTQ has passed it on."""
    if not is_in_range(hessian := hessian_of(x * shares)):
        return x.square()
    factored = FactoredHessian(damped(hessian, len(x)))
    del hessian
    feedback = solve_triangular(factored.cholesky, factored.cholesky.diagonal().diag(), upper=True, left=False)
    back = factored.order.argsort()
    return (x @ feedback[back][:, back].T).square_()


def _costs(squares: Tensor, gradient: Tensor) -> _Costs:
    """Return the costs for the squares of these inputs. Rows share the column costs, and have their own totals."""
    energies = gradient.square()
    columns = energies.sum(1) @ squares
    return _Costs(squares.sum(1) @ energies, columns / columns.sum().clamp(min=1e-30))


def _row_gains(gradient: Tensor, importance: Tensor) -> Tensor:
    """Return the share of each row's cost that is left once later rows compensate for it."""
    gains = []
    for gram in fisher.band_grams(fisher.steadied(gradient, importance)):
        band = fisher.FisherBand(gram, len(gradient))
        gain = (band.factored().pivots - band.ridge()) / gram.diagonal() if band.is_usable else torch.ones_like(gram[0])
        gains.append(gain.nan_to_num_(1, 1, 1).clamp_(0.05, 1))
    return torch.cat(gains)


def _linear_costs(traces: Mapping[Matrix, GradientTrace]) -> dict[Matrix, _Costs]:
    if not traces:
        return {}
    x = _joined(next(iter(traces.values())).inputs)
    gradients = {matrix: _joined(trace.gradients) for matrix, trace in traces.items()}
    importance = fisher.token_importance(torch.cat(list(gradients.values()), 1))
    squares, costs = _after_feedback(x, fisher.token_shares(token_weights(x), importance)), {}
    for matrix, gradient in gradients.items():
        rows, columns = _costs(squares, gradient)
        costs[matrix] = _Costs(rows * _row_gains(gradient, importance), columns)
    return costs


def _expert_costs(traces: Mapping[Matrix, GradientTrace]) -> dict[Matrix, _Costs]:
    costs = {m: _costs(_joined(trace.inputs).square_(), _joined(trace.gradients)) for m, trace in traces.items()}
    gains = []
    for matrix in sorted(traces, key=lambda matrix: -sum(map(len, traces[matrix].inputs)))[:FACTORED_EXPERTS]:
        x, gradient = _joined(traces[matrix].inputs), _joined(traces[matrix].gradients)
        gains.append(_costs(_after_feedback(x, token_weights(x)), gradient).rows.sum() / costs[matrix].rows.sum())
    gain = torch.stack(gains).nan_to_num_(1, 1, 1).median() if gains else 1.0
    return {matrix: _Costs(rows * gain, columns) for matrix, (rows, columns) in costs.items()}


def _proxy(weight: Tensor, costs: _Costs) -> Tensor:
    """Return each row's loss if every weight were off by the largest magnitude near it."""
    largest = in_groups(weight.abs(), _RANGE_WIDTH).amax(2).float()
    return largest.square_() @ in_groups(costs.columns[None], _RANGE_WIDTH)[0].sum(1) * costs.rows


def _ratios(
    pool: list[Matrix],
    costs: Mapping[Matrix, _Costs],
    proxies: Mapping[Matrix, Tensor],
    schemes: Sequence[WeightScheme],
) -> Tensor:
    """Return each scheme's loss over the proxy, as the mean over rows that are drawn in proportion to the proxy."""
    totals = torch.cat([proxies[matrix] for matrix in pool]).double().cpu().cumsum(0)
    if not 0 < totals[-1] < torch.inf:
        return torch.zeros(len(schemes), device=pool[0].weight.device)
    count = ROWS_PER_MATRIX * min(3, len(pool))
    drawn = torch.searchsorted(totals, (torch.arange(count) + 0.5) / count * totals[-1]).tolist()
    places = [(pool[row // pool[0].rows], row % pool[0].rows) for row in drawn]
    weight = torch.stack([matrix.weight[row] for matrix, row in places]).float()
    weighting = torch.stack([costs[m].columns * (costs[m].rows[row] / proxies[m][row]) for m, row in places])
    return torch.stack([_least_loss(weight, weighting, scheme) for scheme in schemes]) / count


def _least_loss(weight: Tensor, costs: Tensor, scheme: WeightScheme) -> Tensor:
    """Return the weighted squared error of these rows, with the best of a few scales for each group."""
    grid = Grid(weight, scheme, signed_scales=True)
    values, costs = in_groups(weight, grid.width), in_groups(costs, grid.width)
    if grid.is_searched:
        scales = grid.candidates(values.amin(2), values.amax(2), grid.ratios(_NUM_CANDIDATES, weight.device))
    else:
        scales = grid.plain_scales().transposed().at(None)
    scales = scales.at((..., None))
    errors = grid.nearest(values * scales.reciprocals(), scales.zeros).mul_(scales.steps).sub_(values)
    return errors.square_().mul_(costs).sum(3).amin(0).sum() * _FEEDBACK_CLIPPING.get(scheme.element.bits, 1.0)
