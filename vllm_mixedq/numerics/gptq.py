"""GPTQ: round a weight's columns in turn, and let the later ones make up for the error of the earlier.

Columns go in order of their input's power, while groups keep their place and have their scales chosen beforehand.
The result is laid out as a weight that was rounded to nearest is, and every kernel reads it.
"""

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from vllm_mixedq.numerics import codes, packing
from vllm_mixedq.numerics.quantizer import Blocks
from vllm_mixedq.numerics.weights import QuantizedWeight, in_groups, pack_zeros
from vllm_mixedq.schemes.elements import Element, Scale
from vllm_mixedq.schemes.schema import WHOLE, WeightScheme

_COLUMNS_A_PANEL = 64
_COLUMNS_A_BAND = 32
_SCALES_TRIED = 14
_MOMENT_PANELS = 4
_LARGEST_TOKEN = 8


def token_weights(x: Tensor) -> Tensor:
    """Return `[tokens, 1]` factors that keep every token within a few times the median one's size.

    A few tokens can be a thousand times as large, and making up for their error would ruin the weight for the rest.
    """
    sizes = x.norm(dim=1, keepdim=True)
    live = sizes[sizes > 0]
    return (_LARGEST_TOKEN * live.median() / sizes).clamp_(max=1) if len(live) else torch.ones_like(sizes)


def second_moments(x: Tensor) -> Tensor:
    """Return `x.T @ x`, multiplying little more than one triangle."""
    cols = x.shape[1]
    result = x.new_empty(cols, cols)
    step = max(128, -(-cols // _MOMENT_PANELS))
    for first in range(0, cols, step):
        panel = x[:, first : first + step].T @ x[:, first:]
        result[first:, first : first + step] = panel.T
        result[first : first + step, first:] = panel
    return result


def damped(moments: Tensor, num_tokens: int) -> Tensor:
    """Trust correlations less where there are few tokens for each column, since other text will not share them.

    The ridge follows the median column. The mean is set by a few outliers, which can be a million times as large.
    """
    powers = moments.diagonal()
    live = powers[powers > 0]
    typical = live.median() if len(live) else 1.0
    ridge = typical * (0.1 + 2 * len(powers) / max(1, num_tokens))
    result = moments.clone()
    result.diagonal().mul_(1 + 1e-5).add_(ridge)
    return result


class Curvature:
    """Damped second moments of an input. With columns taken in `order`, they are `root @ root.T`."""

    def __init__(self, moments: Tensor) -> None:
        rising = moments.diagonal().argsort(stable=True)
        ordered = moments[rising][:, rising]
        # Columns that are huge and nearly equal can leave float32 short of positive definite.
        for extra in (0.0, 1e-4, 1e-3, 1e-2, 1.0):
            ordered.diagonal().mul_(1 + extra)
            lower, failure = torch.linalg.cholesky_ex(ordered)
            if not failure:
                break
        else:
            raise ValueError("the second moments are not finite")
        self.order = rising.flip(0)
        self.root = lower.flip(0, 1)
        """Upper triangular."""
        self.leftover = torch.empty_like(lower[0]).index_copy_(0, rising, lower.diagonal().square())
        """What each column's rounding error costs, once the later columns have made up for it."""

    def least_squares(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the `[N, K]` change of weight that best removes an error in the output.

        Each argument is `error.T @ x` over half of the tokens. Where the halves disagree the fit is noise,
        which would pile up from layer to layer, so each band of directions is kept as far as they agree.
        """
        halves = [solve_triangular(self.root, half.T[self.order], upper=True) for half in (first, second)]
        whole = halves[0] + halves[1]
        agreed, total = (
            in_groups(products.sum(1)[None], _COLUMNS_A_BAND).sum(2)[0]
            for products in (4 * halves[0] * halves[1], whole.square())
        )
        kept = (agreed / total).nan_to_num_(0).clamp_(0, 1).repeat_interleave(_COLUMNS_A_BAND)[: len(whole), None]
        return solve_triangular(self.root.T, whole * kept, upper=False)[self.order.argsort()].T


def column_balance(weight: Tensor, curvature: Curvature) -> Tensor:
    """Return factors for the columns that lower the error, if the input can be divided by them.

    A costly column gains from being large within its group, and a large one coarsens the group for the rest.
    """
    squares = weight.square()
    sizes = (squares / squares.mean(1, keepdim=True).clamp(min=1e-30)).mean(0).clamp(min=1e-4)
    factors = curvature.leftover**0.15 / sizes**0.25
    return (factors / factors.median()).clamp(1 / 8, 8)


@torch.no_grad()
def gptq(weight: Tensor, scheme: WeightScheme, curvature: Curvature, *, signed_scales: bool = False) -> QuantizedWeight:
    """Quantize a float32 `[N, K]` weight.

    With `signed_scales`, a group of symmetric integers is flipped where that puts its largest value on the lowest
    code, which has no positive twin.
    """
    rows, cols = weight.shape
    block = scheme.block_shape(rows, cols)
    blocks = Blocks(weight, scheme, 1, weight.device, "the weight")
    scales, zeros = _search_scales(blocks, scheme, curvature.leftover, signed_scales)
    row_scales, row_zeros = blocks.for_rows(slice(0, rows), scales, zeros)
    width = min(block[1], cols)
    levels = _round_in_turn(weight, scheme.element, width, row_scales, row_zeros, curvature)
    all_codes = codes.encode(scheme.element, in_groups(levels.contiguous(), width), row_zeros).flatten(1)[:, :cols]
    packed = packing.pack(all_codes, scheme.element.bits)
    return QuantizedWeight(scheme, rows, cols, block, packed, scales, pack_zeros(zeros, scheme), blocks.global_scale)


def _nearest(element: Element, scaled: Tensor, zeros: Tensor | None) -> Tensor:
    if zeros is None:
        return codes.round_to(element, scaled)
    return scaled.round().add_(zeros).clamp_(0, (1 << element.bits) - 1).sub_(zeros)


def _ratios(scheme: WeightScheme) -> list[float]:
    """Return the shares of a group's range to try. Narrow types and long groups gain from deeper clipping."""
    if scheme.scale is Scale.UE8M0:
        return [1.0, 0.5]
    if not scheme.element.is_integer:
        return [1.0] if scheme.element.bits == 8 else torch.linspace(0.8, 1.5, _SCALES_TRIED).tolist()
    depth = min(0.75, 0.7 * 0.66 ** (scheme.element.bits - 2) * (2 if scheme.block[1] == WHOLE else 1))
    return torch.linspace(1 + depth / 6, 1 - depth, _SCALES_TRIED).tolist()


def _search_scales(blocks: Blocks, scheme: WeightScheme, costs: Tensor, signed: bool) -> tuple[Tensor, Tensor | None]:
    element, ratios = scheme.element, _ratios(scheme)
    if scheme.block[0] != 1 or len(ratios) == 1:
        return blocks.parameters(1.0)
    signed = signed and element.is_integer and not scheme.zero_point and scheme.block[1] != WHOLE
    signed = signed and scheme.scale in (Scale.HALF, Scale.FP32)
    stretch = (element.midpoint - 0.5) / element.midpoint if signed else 1.0
    candidates = [blocks.parameters(ratio * stretch) for ratio in ratios]
    best_scales, best_zeros = blocks.parameters(1.0)
    for slab in blocks.slabs:
        values = blocks.values(slab)
        group_costs = in_groups(costs[None], values.shape[2])
        if signed:
            signs = torch.where(values.amax(2) > -values.amin(2), -1, 1)
            values = values * signs[..., None]
        least = torch.full_like(values[..., 0], torch.inf)
        for scales, zeros in candidates:
            steps, offsets = blocks.for_rows(slab, scales, zeros)
            rounded = _nearest(element, values / steps.where(steps > 0, torch.inf), offsets)
            errors = rounded.mul_(steps).sub_(values).square_().mul_(group_costs).sum(2)
            is_better = errors < least
            least = torch.minimum(errors, least)
            best_scales[slab] = scales[slab].where(is_better, best_scales[slab])
            if zeros is not None and best_zeros is not None:
                best_zeros[slab] = zeros[slab].where(is_better, best_zeros[slab])
        if signed:
            best_scales[slab] *= signs
    return best_scales, best_zeros


def _round_in_turn(
    weight: Tensor, element: Element, width: int, scales: Tensor, zeros: Tensor | None, curvature: Curvature
) -> Tensor:
    """Return the rounded values, before their scales. Work is on transposes, so that a column is contiguous."""
    steps = scales[..., 0].T.contiguous()
    group_steps, divisors = steps.unbind(), steps.where(steps != 0, torch.inf).unbind()
    offsets = [None] * len(steps) if zeros is None else zeros[..., 0].T.float().contiguous().unbind()
    groups = (curvature.order // width).tolist()
    feedback = (curvature.root / curvature.root.diagonal()).T.contiguous()
    columns = weight.T[curvature.order].contiguous()
    errors, levels = torch.empty_like(columns), torch.empty_like(columns)
    for first in range(0, len(columns), _COLUMNS_A_PANEL):
        panel = slice(first, first + _COLUMNS_A_PANEL)
        wanted = torch.addmm(columns[panel], feedback[panel, :first], errors[:first])
        for column, value in enumerate(wanted, first):
            group = groups[column]
            value.addmv_(errors[first:column].T, feedback[column, first:column]).div_(divisors[group])
            levels[column] = level = _nearest(element, value, offsets[group])
            torch.addcmul(columns[column], level, group_steps[group], value=-1, out=errors[column])
    return levels[curvature.order.argsort()].T
