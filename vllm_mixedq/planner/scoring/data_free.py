"""Scores from the weights alone. They rank units, and say nothing of KL."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_mixedq.planner.model.units import Unit
from vllm_mixedq.planner.scoring.scores import Change, WeightChange
from vllm_mixedq.planner.scoring.sensitivity import SAMPLED_ROWS, rounding_error, sample_rows
from vllm_mixedq.schemes.elements import INT8, Scale
from vllm_mixedq.schemes.schema import WeightScheme

# The relative scores compare each scheme's error with this one's.
_HIGH = WeightScheme(INT8, (1, 128), Scale.HALF)
# llama.cpp gives the layers that it picks two more bits, which is worth it at 16 times the sensitivity.
_PICKED = 16.0
_PICKED_LEAVES = {"k_quant_down": ("down_proj", "w2"), "k_quant_mixed": ("down_proj", "w2", "qkv_proj", "v_proj")}
_TINY = 1e-24


@torch.no_grad()
def rank(unit: Unit, changes: Sequence[Change], strategy: str, num_layers: int) -> dict[str, float]:
    """Return a unit's score for each change: the noise per weight, times the number of weights.

    Sizes also go with the number of weights, so a budget goes first where the noise is greatest.
    """
    energy = torch.cat([matrix.weight.float().square().sum(1) for matrix in unit.matrices])
    is_by_worst_row = strategy.startswith("iqe")
    if is_by_worst_row:
        ranges = torch.cat([matrix.weight.abs().amax(1).float() for matrix in unit.matrices])
        count = min(SAMPLED_ROWS // 2, len(energy))
        rows = torch.cat([energy.topk(count).indices, ranges.topk(count).indices]).unique().cpu()
        stands_for = torch.ones(len(rows))
    else:
        rows, stands_for = sample_rows(energy, SAMPLED_ROWS)
    if not len(rows):
        return dict.fromkeys(map(str, changes), 0.0)
    weight = _take_rows(unit, rows)

    def noise(scheme: WeightScheme, rounding: str) -> float:
        by_row = rounding_error(weight, scheme, rounding).square_().sum(1).cpu()
        return float(by_row.max() / unit.cols if is_by_worst_row else by_row @ stands_for)

    divisor = noise(_HIGH, "rtn") if strategy.endswith("_relative") else 1.0 if is_by_worst_row else float(energy.sum())
    is_picked = unit.name.endswith(_PICKED_LEAVES.get(strategy, ())) and is_picked_layer(
        unit.layer_idx or 0, num_layers
    )
    scale = unit.num_weights * (_PICKED if is_picked else 1.0) / max(divisor, _TINY)
    return {str(c): scale * noise(c.scheme, c.rounding) if isinstance(c, WeightChange) else 0.0 for c in changes}


def is_picked_layer(layer_idx: int, num_layers: int) -> bool:
    """Return whether llama.cpp gives a layer more bits: the first and last eighths, and every third between them."""
    return layer_idx < num_layers // 8 or layer_idx >= 7 * num_layers // 8 or (layer_idx - num_layers // 8) % 3 == 2


def _take_rows(unit: Unit, rows: Tensor) -> Tensor:
    taken = []
    for matrix in unit.matrices:
        taken.append(matrix.weight[rows[(rows >= 0) & (rows < matrix.rows)]].float())
        rows = rows - matrix.rows
    return torch.cat(taken)
