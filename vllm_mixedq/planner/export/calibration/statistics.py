"""Sums over the calibration tokens that one group of matrices is refitted and rounded by."""

import torch
from torch import Tensor

from vllm_mixedq.numerics.gptq.hessian import FactoredHessian, damped, hessian_of, is_in_range
from vllm_mixedq.planner.model.precision import padded_tokens


class InputSums:
    """The Hessian of a group's input, and its products with an error that a refit is to remove."""

    def __init__(self, cols: int, device: torch.device) -> None:
        self.hessian = torch.zeros(cols, cols, device=device)
        self.num_tokens = 0
        self._crosses: list[Tensor] = []

    def add(self, x: Tensor, shares: Tensor, error: Tensor | None = None) -> None:
        """Add `[tokens, K]` inputs and `[tokens, N]` errors, each token scaled by its share."""
        self.num_tokens += len(x)
        x = padded_tokens(x * shares)
        self.hessian += hessian_of(x)
        if error is not None and len(x) > 1:
            error = padded_tokens(error * shares)
            self._crosses = self._crosses or [x.new_zeros(error.shape[1], x.shape[1]) for _ in range(2)]
            for cross, its_error, its_x in zip(self._crosses, error.chunk(2), x.chunk(2), strict=True):
                cross.addmm_(its_error.T, its_x)

    @property
    def is_finite(self) -> bool:
        return all(map(is_in_range, (self.hessian, *self._crosses)))

    @property
    def is_singular(self) -> bool:
        """Whether the Hessian certainly lacks full rank, so that only its ridge holds GPTQ and the refit back."""
        return self.num_tokens < len(self.hessian) or not bool(self.hessian.diagonal().median() > 0)

    def damped(self) -> Tensor:
        return damped(self.hessian, self.num_tokens)

    def refit(self, factored: FactoredHessian) -> Tensor | None:
        """Return the `[N, K]` map from the input that best gives the error, and forget the products."""
        crosses, self._crosses = self._crosses, []
        return factored.least_squares(*crosses) if crosses else None


def stream_shares(stream: Tensor) -> Tensor:
    """Return `[tokens, 1]` factors for what is added to this stream. The next norm divides by a token's size."""
    sizes = stream.float().norm(dim=1, keepdim=True)
    return (sizes.median() / sizes).nan_to_num_(1).clamp_(max=1)
