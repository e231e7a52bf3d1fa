"""GPTQ: round a weight's columns one at a time, and update the later ones to compensate for each error.

Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers", arXiv:2210.17323.

Columns go in order of decreasing Hessian diagonal, while groups keep their place and have their scales chosen
beforehand: `--act-order` with `--static-groups` in the authors' code, github.com/IST-DASLab/gptq. So the result needs
no `g_idx`. It is laid out as a weight that was rounded to nearest is, and every kernel reads it.
"""

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from vllm_mixedq.numerics import codes, packing
from vllm_mixedq.numerics.quantizer import Blocks
from vllm_mixedq.numerics.weights import QuantizedWeight, in_groups, pack_zeros
from vllm_mixedq.schemes.elements import Element, Scale
from vllm_mixedq.schemes.schema import WHOLE, WeightScheme

_COLUMNS_PER_PANEL = 64
_COLUMNS_PER_BAND = 32
_NUM_CLIP_RATIOS = 14
_HESSIAN_PANELS = 4
_MAX_TOKEN_NORM_RATIO = 8


def token_weights(x: Tensor) -> Tensor:
    """Return `[tokens, 1]` factors that keep every token's norm within a few times the median.

    A few tokens can be a thousand times as large, and compensating for their error would ruin the weight for the rest.
    """
    sizes = x.norm(dim=1, keepdim=True)
    live = sizes[sizes > 0]
    return (_MAX_TOKEN_NORM_RATIO * live.median() / sizes).clamp_(max=1) if len(live) else torch.ones_like(sizes)


def hessian_of(x: Tensor) -> Tensor:
    """Return the Hessian `x.T @ x` of a layer's squared output error, multiplying little more than one triangle."""
    cols = x.shape[1]
    result = x.new_empty(cols, cols)
    step = max(128, -(-cols // _HESSIAN_PANELS))
    for first in range(0, cols, step):
        panel = x[:, first : first + step].T @ x[:, first:]
        result[first:, first : first + step] = panel.T
        result[first : first + step, first:] = panel
    return result


def damped(hessian: Tensor, num_tokens: int) -> Tensor:
    """Return the Hessian with a ridge on its diagonal. The ridge grows where there are few tokens for each column.

    It follows the median diagonal entry. The usual mean is set by outliers, which can be a million times as large.
    """
    diagonal = hessian.diagonal()
    live = diagonal[diagonal > 0]
    typical = live.median() if len(live) else 1.0
    ridge = typical * (0.1 + 2 * len(diagonal) / max(1, num_tokens))
    result = hessian.clone()
    result.diagonal().mul_(1 + 1e-5).add_(ridge)
    return result


class FactoredHessian:
    """A damped Hessian's Cholesky factorization. With columns taken in `order`, it is `cholesky @ cholesky.T`."""

    def __init__(self, hessian: Tensor) -> None:
        ascending = hessian.diagonal().argsort(stable=True)
        ordered = hessian[ascending][:, ascending]
        # Columns that are huge and nearly equal can leave float32 short of positive definite.
        for extra in (0.0, 1e-4, 1e-3, 1e-2, 1.0):
            ordered.diagonal().mul_(1 + extra)
            lower, failure = torch.linalg.cholesky_ex(ordered)
            if not failure:
                break
        else:
            raise ValueError("the Hessian is not finite")
        del ordered
        self.order = ascending.flip(0)
        """The act-order: columns by decreasing diagonal entry."""
        self.cholesky = lower.flip(0, 1)
        """Upper triangular."""
        self.pivots = torch.empty_like(lower[0]).index_copy_(0, ascending, lower.diagonal().square())
        """By column, the factor's squared diagonal: the cost of its rounding error once later columns compensate."""

    def least_squares(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the `[N, K]` change of weight that best removes an error in the output.

        Each argument is `error.T @ x` over half of the tokens. Where the halves disagree the fit is noise, which would
        pile up from layer to layer, so each band of directions is shrunk by as much as they disagree.
        """
        whole, other = (solve_triangular(self.cholesky, half.T[self.order], upper=True) for half in (first, second))
        agreed = _band_sums((4 * whole).mul_(other))
        whole += other
        del other
        total = _band_sums(whole.square())
        kept = (agreed / total).nan_to_num_(0).clamp_(0, 1).repeat_interleave(_COLUMNS_PER_BAND)[: len(whole), None]
        return solve_triangular(self.cholesky.T, whole.mul_(kept), upper=False)[self.order.argsort()].T


def _band_sums(products: Tensor) -> Tensor:
    return in_groups(products.sum(1)[None], _COLUMNS_PER_BAND).sum(2)[0]


def smoothing_factors(weight: Tensor, factored: FactoredHessian) -> Tensor:
    """Return per-column factors to multiply the weight by, where the activations can be divided by them.

    A salient column gains from being large within its group, and a large one coarsens the group for the rest. The idea
    is that of Lin et al., "AWQ: Activation-aware Weight Quantization for LLM Compression and Acceleration",
    arXiv:2306.00978. Here salience comes from the Hessian, and the exponents are fixed and not searched.
    """
    squares = weight.square()
    sizes = (squares / squares.mean(1, keepdim=True).clamp(min=1e-30)).mean(0).clamp(min=1e-4)
    factors = factored.pivots**0.15 / sizes**0.25
    return (factors / factors.median()).clamp(1 / 8, 8)


@torch.no_grad()
def gptq(
    weight: Tensor, scheme: WeightScheme, factored: FactoredHessian, *, signed_scales: bool = False
) -> QuantizedWeight:
    """Quantize a float32 `[N, K]` weight with GPTQ.

    With `signed_scales`, a group of symmetric integers gets a negative scale where that puts its largest magnitude on
    the most negative code (-8 for INT4).
    """
    rows, cols = weight.shape
    block = scheme.block_shape(rows, cols)
    blocks = Blocks(weight, scheme, hadamard_block=1, device=weight.device, name="the weight")
    scales, zeros = _search_scales(blocks, scheme, factored.pivots, signed_scales)
    row_scales, row_zeros = blocks.for_rows(slice(0, rows), scales, zeros)
    width = min(block[1], cols)
    levels = _round_columns(weight, scheme.element, width, row_scales, row_zeros, factored)
    bits, back = scheme.element.bits, factored.order.argsort()
    packed = weight.new_empty(rows, packing.packed_length(cols, bits), dtype=torch.uint8)
    for slab in blocks.slabs:
        groups = in_groups(levels[back, slab].T.contiguous(), width)
        slab_codes = codes.encode(scheme.element, groups, None if row_zeros is None else row_zeros[slab])
        packed[slab] = packing.pack(slab_codes.flatten(1)[:, :cols], bits)
    return QuantizedWeight(
        scheme=scheme,
        rows=rows,
        cols=cols,
        block=block,
        codes=packed,
        scales=scales,
        zeros=pack_zeros(zeros, scheme),
        global_scales=blocks.global_scale,
    )


def _nearest(element: Element, scaled: Tensor, zeros: Tensor | None) -> Tensor:
    """Return the nearest representable values, less their zero points."""
    if zeros is None:
        return codes.round_to(element, scaled)
    return scaled.round().add_(zeros).clamp_(0, (1 << element.bits) - 1).sub_(zeros)


def _clip_ratios(scheme: WeightScheme) -> list[float]:
    """Return the fractions of a group's range to try. Narrow types and long groups gain from deeper clipping."""
    if scheme.scale is Scale.UE8M0:
        return [1.0, 0.5]
    if not scheme.element.is_integer:
        return [1.0] if scheme.element.bits == 8 else torch.linspace(0.8, 1.5, _NUM_CLIP_RATIOS).tolist()
    depth = min(0.75, 0.7 * 0.66 ** (scheme.element.bits - 2) * (2 if scheme.block[1] == WHOLE else 1))
    return torch.linspace(1 + depth / 6, 1 - depth, _NUM_CLIP_RATIOS).tolist()


def _search_scales(blocks: Blocks, scheme: WeightScheme, costs: Tensor, signed: bool) -> tuple[Tensor, Tensor | None]:
    """Return the scales and zero points with the least rounding error, each column weighted by its cost."""
    element, ratios = scheme.element, _clip_ratios(scheme)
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


def _round_columns(
    weight: Tensor, element: Element, width: int, scales: Tensor, zeros: Tensor | None, factored: FactoredHessian
) -> Tensor:
    """Return the rounded values before their scales, as `[K, N]` in the act-order, so that a column is contiguous."""
    steps = scales[..., 0].T.contiguous()
    group_steps, divisors = steps.unbind(), steps.where(steps != 0, torch.inf).unbind()
    offsets = [None] * len(steps) if zeros is None else zeros[..., 0].T.float().contiguous().unbind()
    groups = (factored.order // width).tolist()
    diagonal = factored.cholesky.diagonal()
    columns = weight.T[factored.order].contiguous()
    errors = torch.empty_like(columns)
    for first in range(0, len(columns), _COLUMNS_PER_PANEL):
        panel = slice(first, first + _COLUMNS_PER_PANEL)
        feedback = (factored.cholesky[:, panel] / diagonal[panel]).T.contiguous()
        wanted = torch.addmm(columns[panel], feedback[:, :first], errors[:first])
        for column, value in enumerate(wanted, first):
            group = groups[column]
            value.addmv_(errors[first:column].T, feedback[column - first, first:column]).div_(divisors[group])
            level = _nearest(element, value, offsets[group])
            torch.addcmul(columns[column], level, group_steps[group], value=-1, out=errors[column])
            columns[column] = level
    return columns
