"""Predict the KL that each scheme would cause in a unit, from its traced activations and gradients.

This is the Fisher estimate of `gradients.py`: for a small change D of the weight, KL is half the mean square of
<G, D>, where G is the gradient for the weight. Rounding errors in different rows are independent, so rows add, and a
sample of them is enough. G is summed over tokens in two ways, and the results are averaged. Summing each calibration
sample keeps what its tokens share, such as their mean, but is noisy, since there are few samples. Summing with a
random sign for each token is steadier, but leaves that out and comes a quarter too low.

GPTQ's errors depend on the inputs, and `kronecker.py` predicts those.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mixedq.kernels.quantize import quantize
from vllm_mixedq.numerics import codes
from vllm_mixedq.numerics.weights import dequantize, in_groups
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.modules import InputRounding, Matrix
from vllm_mixedq.planner.model.units import Unit
from vllm_mixedq.planner.scoring.gradients import GradientTrace
from vllm_mixedq.planner.scoring.kronecker import gptq_damage
from vllm_mixedq.planner.scoring.parts import num_parts, part_rows, shrunk
from vllm_mixedq.planner.scoring.scores import CacheChange, Change, InputChange, WeightChange
from vllm_mixedq.schemes.elements import Scale
from vllm_mixedq.schemes.schema import WHOLE, WeightScheme, data_free, hadamard_block

SAMPLED_ROWS = 96
# The least share of the sample that each of Q, K and V is drawn with.
_LEAST_SHARE = 0.2
# A part's own rows count for as much as the whole unit's once it has this many in the sample.
_PRIOR_ROWS = 4
SIGNED_SUMS = 32


@torch.no_grad()
def predict(
    unit: Unit, traces: Mapping[Matrix, GradientTrace], changes: Sequence[Change], size: SampleSize
) -> dict[str, list[float]]:
    """Return the predicted KL of each change, in nats a token. `size` is that of the calibration text.

    A change of the weights has a value for each of the unit's parts, and one of the activations has one in all.
    """
    seen = {matrix: traces[matrix] for matrix in unit.matrices if matrix in traces}
    if not seen:
        return {str(change): [0.0] * num_parts(unit) for change in changes}
    per_token = 1 / (2 * size.num_samples * (size.seq_length - 1))
    by_part: dict[str, list[float]] = {}
    weight_changes = [change for change in changes if isinstance(change, WeightChange)]
    if plain := [change for change in weight_changes if change.rounding != "gptq"]:
        sample = _RowSample(unit, seen, size.num_samples)
        by_part |= {str(change): (per_token * sample.squares(change)).tolist() for change in plain}
        del sample
    if fitted := [change for change in weight_changes if change.rounding == "gptq"]:
        by_row = gptq_damage(unit, seen, [change.scheme for change in fitted], size)
        part_of = _part_of_each_row(unit)
        by_part |= {str(change): part_of.bincount(by_row[change.scheme].double()).tolist() for change in fitted}
    if unit.num_experts:
        firsts = unit.matrices[:: len(unit.matrices) // unit.num_experts]
        num_tokens = [sum(map(len, seen[matrix].inputs)) if matrix in seen else 0 for matrix in firsts]
        by_part = {change: shrunk(scores, num_tokens) for change, scores in by_part.items()}
    return by_part | {str(c): [per_token * _input_square(unit, seen, c)] for c in changes if isinstance(c, InputChange)}


@torch.no_grad()
def predict_cache(
    model: Model, layer_idx: int, cached: Sequence[tuple[Tensor, Tensor]], changes: Sequence[Change], size: SampleSize
) -> dict[str, float]:
    """Return the predicted KL of each cache type, given keys and values in turn, each with its gradient.

    The gradient at a key sums over every later query. Errors in different tokens and heads are independent, and add.
    """
    found = {}
    for change in (change for change in changes if isinstance(change, CacheChange)):
        total = 0.0
        for number, (values, gradient) in enumerate(cached):
            error = model.rounded_cache(layer_idx, change.type, values.float(), is_key=number % 2 == 0) - values
            total += torch.linalg.vecdot(gradient.float(), error).square_().sum().item()
        found[str(change)] = total / (2 * size.num_samples * (size.seq_length - 1))
    return found


def rounding_error(weight: Tensor, scheme: WeightScheme, rounding: str) -> Tensor:
    """Return the quantized weight less the weight. For GPTQ that is before its error feedback."""
    is_grouped = scheme.block[0] == 1 and scheme.block[1] != WHOLE and scheme.scale in (Scale.HALF, Scale.FP32)
    if rounding == "gptq" and is_grouped and scheme.element.is_integer and not scheme.zero_point:
        return _error_with_signed_scales(weight, scheme)
    block = hadamard_block(scheme, None, weight.shape[1])
    return dequantize(quantize(weight, scheme, "rtn" if rounding == "gptq" else data_free(rounding), block)).sub_(
        weight
    )


def _error_with_signed_scales(weight: Tensor, scheme: WeightScheme) -> Tensor:
    """Return the rounding error when each group's largest magnitude is put on the most negative code, as GPTQ does."""
    groups = in_groups(weight, scheme.block[1])
    steps = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -scheme.element.midpoint
    rounded = codes.round_to(scheme.element, groups / steps.where(steps != 0, torch.inf))
    return rounded.mul_(steps).sub_(groups).flatten(1)[:, : weight.shape[1]]


def sample_rows(importance: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Draw rows in proportion to their importance. Return them, and how many rows each stands for."""
    importance = importance.double().cpu()
    if int((importance > 0).sum()) <= count:
        rows = importance.nonzero()[:, 0]
        return rows, torch.ones(len(rows))
    # The heaviest rows are taken for certain, and the other draws are shared among the rest.
    ranked = importance.sort(descending=True).values
    levels = ranked.flip(0).cumsum(0).flip(0)[:count] / (count - torch.arange(count))
    chances = (importance / levels.min()).clamp_(max=1)
    rows = torch.searchsorted(chances.cumsum(0), torch.arange(count) + 0.5).clamp_(max=len(chances) - 1)
    return rows, (1 / chances[rows]).float()


def _part_of_each_row(unit: Unit) -> Tensor:
    return torch.arange(num_parts(unit)).repeat_interleave(torch.tensor(part_rows(unit)))


class _RowSample:
    """Some of a unit's rows, with sums of their gradients."""

    def __init__(self, unit: Unit, traces: Mapping[Matrix, GradientTrace], num_samples: int) -> None:
        importance = torch.cat(
            [_importance(m, traces[m]).double().cpu() if m in traces else torch.zeros(m.rows) for m in unit.matrices]
        )
        part_of = _part_of_each_row(unit)
        self._importance = part_of.bincount(importance)
        boosts = (_LEAST_SHARE * importance.sum() / self._importance).nan_to_num_(1, 1).clamp_(min=1)
        rows, stands_for = sample_rows(importance if unit.num_experts else importance * boosts[part_of], SAMPLED_ROWS)
        self._part_of = part_of[rows]
        self._sampled_importance = self._by_part(importance[rows] * stands_for)
        gradients: list[Tensor] = []
        self._rows: list[tuple[Tensor, Tensor]] = []
        for matrix in unit.matrices:
            if (own := (rows >= 0) & (rows < matrix.rows)).any():
                trace = traces[matrix]
                sums = torch.cat([_sample_sums(trace, rows[own], num_samples), _signed_sums(trace, rows[own])], 1)
                gradients.append(sums.mul_((stands_for[own] / 2).sqrt().to(sums.device)[:, None, None]))
                self._rows.append((matrix.weight, rows[own]))
            rows = rows - matrix.rows
        self._weight = torch.cat([weight[rows].float() for weight, rows in self._rows]) if gradients else None
        self._gradients = torch.cat(gradients) if gradients else None

    def _by_part(self, values: Tensor) -> Tensor:
        return torch.zeros_like(self._importance).index_add_(0, self._part_of, values.double().cpu())

    def squares(self, change: WeightChange) -> Tensor:
        """Return each part's sum of squares of <G, D> for the change's rounding error D.

        The importance of every row is known, and the sample gives the ratio of the squares to it. A part with few rows
        in the sample, as one expert of hundreds has, leans on the ratio of the whole unit.
        """
        if self._weight is None or self._gradients is None:
            return torch.zeros_like(self._importance)
        if change.scheme.block[0] == 1 and not change.scheme.global_scale:
            error = rounding_error(self._weight, change.scheme, change.rounding)
        else:
            # These scales depend on the other rows.
            error = torch.cat(
                [rounding_error(weight, change.scheme, change.rounding)[rows] for weight, rows in self._rows]
            )
        sampled = self._by_part(torch.bmm(error[:, None], self._gradients.mT).square_().sum((1, 2)))
        counts = self._by_part(torch.ones(len(error)))
        own, pooled = (sampled / self._sampled_importance).nan_to_num_(), sampled.sum() / self._importance.sum()
        squares = self._importance * torch.lerp(pooled, own, counts / (counts + _PRIOR_ROWS))
        return squares * (sampled.sum() / squares.sum()).nan_to_num_()


def _importance(matrix: Matrix, trace: GradientTrace) -> Tensor:
    """Return a rough measure of each row's share of the KL, for sampling."""
    pairs = zip(trace.inputs, trace.gradients, strict=True)
    energy = torch.stack([x.float().square().sum(1) @ gradient.float().square() for x, gradient in pairs]).sum(0)
    return energy * torch.linalg.vector_norm(matrix.weight, dim=1, dtype=torch.float32).square()


def _sample_sums(trace: GradientTrace, rows: Tensor, num_samples: int) -> Tensor:
    """Return the weight's gradient summed over each calibration sample, as `[rows, samples, K]`."""
    result = trace.inputs[0].new_zeros(len(rows), num_samples, trace.inputs[0].shape[1], dtype=torch.float32)
    for x, gradient, sample_ids in zip(trace.inputs, trace.gradients, trace.sample_ids, strict=True):
        numbers, counts = (values.tolist() for values in sample_ids.unique_consecutive(return_counts=True))
        for number, its_x, its_gradient in zip(numbers, x.split(counts), gradient[:, rows].split(counts), strict=True):
            result[:, number] += its_gradient.float().T @ its_x.float()
    return result


def _signed_sums(trace: GradientTrace, rows: Tensor) -> Tensor:
    """Return the weight's gradient summed with random signs, as `[rows, sums, K]`. Each token is in one sum."""
    generator = torch.Generator().manual_seed(0)
    result = trace.inputs[0].new_zeros(SIGNED_SUMS, len(rows), trace.inputs[0].shape[1], dtype=torch.float32)
    for x, gradient in zip(trace.inputs, trace.gradients, strict=True):
        signs = torch.randint(2, (len(x), 1), generator=generator).mul_(2).sub_(1).to(x.device)
        padded = (pad(values.float(), (0, 0, 0, -len(x) % SIGNED_SUMS)) for values in (gradient[:, rows] * signs, x))
        left, right = (values.unflatten(0, (-1, SIGNED_SUMS)).transpose(0, 1) for values in padded)
        result.baddbmm_(left.mT, right)
    return result.transpose(0, 1)


def _sharing_an_input(unit: Unit, traces: Mapping[Matrix, GradientTrace]) -> list[list[Matrix]]:
    """Return the unit's traced matrices, grouped by the input that they read."""
    groups = defaultdict(list)
    for number, matrix in enumerate(unit.matrices):
        if matrix in traces:
            groups[number * max(1, unit.num_experts) // len(unit.matrices)].append(matrix)
    return list(groups.values())


def _input_square(unit: Unit, traces: Mapping[Matrix, GradientTrace], change: InputChange) -> float:
    """Return the sum of squares for quantizing the activations. Errors in different tokens are independent, and add."""
    static_scale = None
    if change.scheme.static:
        largest = torch.stack([x.abs().max() for trace in traces.values() for x in trace.inputs]).max()
        static_scale = largest.float() / change.scheme.element.largest
    rounding = InputRounding(0, change.scheme, static_scale, change.hadamard_block)
    total = 0.0
    for group in _sharing_an_input(unit, traces):
        for batch, x in enumerate(traces[group[0]].inputs):
            gradient = torch.stack([traces[matrix].input_gradients[batch].float() for matrix in group]).sum(0)
            total += torch.linalg.vecdot(gradient, rounding.apply(x.float()) - x).square().sum().item()
    return total
