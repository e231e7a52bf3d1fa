"""What a layer's output gradients say about the model's loss: which tokens matter, and which errors cancel.

The loss of an error E is taken to be `trace(E.T @ fisher @ E @ hessian)`, as in Tseng et al., "Model-Preserving
Adaptive Rounding" (YAQA), arXiv:2505.22988. Weighing tokens by their gradients is from Kim et al., "GuidedQuant",
arXiv:2505.07004.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.numerics.gptq.hessian import FactoredHessian, hessian_of, is_in_range
from vllm_mixedq.schemes.schema import ceil_div

MAX_BAND_ROWS = 2048
"""Only rows of one band compensate for each other, so that a Fisher matrix's size is linear in the rows."""

# The rest of a token's weight is the same for all. Gradients are noisy, and other text has others.
_GRADIENT_SHARE = 0.5
# With fewer tokens for each row, the ridge leaves next to no feedback. With fewer rows, a turn is not worth its time.
_MIN_TOKENS_PER_ROW, _MIN_ROWS_PER_BLOCK = 3, 24
_TINY = 1e-30


def token_importance(gradient: Tensor) -> Tensor:
    """Return `[tokens, 1]` sizes of a `[tokens, N]` gradient, with a mean of one. Every output counts alike."""
    squares = gradient.square()
    sizes = squares @ squares.mean(0).clamp_(min=_TINY).reciprocal_()[:, None]
    return sizes.div_(sizes.mean().clamp_(min=_TINY))


def token_shares(caps: Tensor, importance: Tensor) -> Tensor:
    """Return the factor on each token's input, given those that only keep its size in bounds."""
    return caps.square().lerp_(importance, _GRADIENT_SHARE).sqrt_()


def steadied(gradient: Tensor, importance: Tensor) -> Tensor:
    """Return the gradient with its largest tokens scaled down, since a few of them would otherwise be the estimate."""
    return gradient * importance.clamp(min=1e-3) ** -0.4


def num_turns(band_rows: int, num_tokens: int, most: int) -> int:
    """Return the turns in which it pays to round a band. With one, its Fisher matrix is of no use."""
    return 1 if num_tokens < _MIN_TOKENS_PER_ROW * band_rows else max(1, min(most, band_rows // _MIN_ROWS_PER_BLOCK))


def band_grams(gradient: Tensor) -> list[Tensor]:
    """Return the diagonal blocks of `gradient.T @ gradient`, one for each band of rows."""
    return [hessian_of(part) for part in gradient.chunk(ceil_div(gradient.shape[1], MAX_BAND_ROWS), 1)]


class FisherBand(NamedTuple):
    """A diagonal block of the Fisher matrix of a layer's output, and how many tokens it sums."""

    gram: Tensor
    num_tokens: int

    @property
    def is_usable(self) -> bool:
        return is_in_range(self.gram) and bool(self.gram.diagonal().median() > _TINY)

    def ridge(self) -> Tensor:
        """Return what is added to the diagonal. It grows where there are few tokens for each row."""
        diagonal = self.gram.diagonal().float()
        return (diagonal + 0.1 * diagonal.median()) * (0.3 + 8 * len(diagonal) / self.num_tokens)

    def factored(self) -> FactoredHessian:
        return FactoredHessian(self.gram.float() + self.ridge().diag())


class RowBlock(NamedTuple):
    """Rows that are rounded together, and what they take up of the errors of their band's `earlier` rows."""

    rows: Tensor
    earlier: Tensor
    feedback: Tensor
    """`[earlier, rows]`."""


def row_blocks(bands: Sequence[FisherBand], num_blocks: int) -> list[list[RowBlock]]:
    """Return the rows in `num_blocks` turns, costliest first. A turn has a block of each band."""
    turns: list[list[RowBlock]] = [[] for _ in range(num_blocks)]
    offset = 0
    for band in bands:
        factored = band.factored()
        order, upper = factored.order + offset, factored.cholesky
        step = ceil_div(len(order), num_blocks)
        for turn, first in zip(turns, range(0, len(order), step), strict=False):
            block = slice(first, first + step)
            feedback = torch.linalg.solve_triangular(upper[block, block], upper[:first, block], upper=True, left=False)
            turn.append(RowBlock(order[block], order[:first], feedback))
        offset += len(order)
    return [turn for turn in turns if turn]
