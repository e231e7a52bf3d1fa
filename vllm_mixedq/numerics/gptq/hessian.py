"""The Hessian of a layer's squared output error: its sum, its damping and its factorization."""

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from vllm_mixedq.numerics.weights import in_groups

_COLUMNS_PER_BAND = 32
_HESSIAN_PANELS = 4
_LARGEST = 1e30
_MAX_TOKEN_NORM_RATIO = 8


def is_in_range(sums: Tensor) -> bool:
    """Say whether sums are finite, with room for the products that GPTQ takes of them."""
    return bool((torch.stack(sums.aminmax()).abs() < _LARGEST).all())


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
    live = diagonal[diagonal > 1 / _LARGEST]
    typical = live.median() if len(live) else 1.0
    ridge = typical * (0.1 + 2 * len(diagonal) / max(1, num_tokens))
    result = hessian.clone()
    result.diagonal().mul_(1 + 1e-5).add_(ridge)
    return result


class FactoredHessian:
    """A damped Hessian's Cholesky factorization. With columns taken in `order`, it is `cholesky @ cholesky.T`."""

    def __init__(self, hessian: Tensor, order: Tensor | None = None) -> None:
        """The default order is the act-order: columns by decreasing diagonal entry."""
        ascending = hessian.diagonal().argsort(stable=True) if order is None else order.flip(0)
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
