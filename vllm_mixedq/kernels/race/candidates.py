"""A kernel as the race sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import Config
from vllm_mixedq.kernels.ops import kernel_named
from vllm_mixedq.kernels.race.case import Case
from vllm_mixedq.numerics.stacks import map_tensors
from vllm_mixedq.numerics.weights import QuantizedWeight

PLAIN_LAYOUT = "plain"
"""Codes and scales as `numerics` leaves them."""


class Prepared(NamedTuple):
    multiply: Callable[[Tensor, Tensor | None], Tensor]
    """Takes the input and the bias."""
    layout: str
    """Candidates with the same layout can take turns on one copy of a weight."""


@dataclass(frozen=True)
class Candidate(ABC):
    """Candidates are pickled to the process that tries them."""

    kernel: str
    """What the log and a recipe call it."""
    config: Config | None = None

    @property
    def name(self) -> str:
        return self.kernel + (f"({','.join(map(str, self.config))})" if self.config is not None else "")

    @property
    def is_stock(self) -> bool:
        return False

    @abstractmethod
    def prepare(self, case: Case, weight: QuantizedWeight) -> Prepared:
        """`weight` is a scratch copy, which the candidate may rewrite."""


@dataclass(frozen=True)
class OwnKernel(Candidate):
    def prepare(self, case: Case, weight: QuantizedWeight) -> Prepared:
        kernel = kernel_named(self.kernel)
        prepared = kernel.prepare(weight)
        operands = case.operands(torch.empty(0, device=weight.codes.device), prepared, None, self.config)
        layout = PLAIN_LAYOUT if prepared is weight else self.kernel
        return Prepared(lambda x, bias: kernel.multiply(operands._replace(x=x, bias=bias)), layout)


def scratch_copy(weight: QuantizedWeight) -> QuantizedWeight:
    return map_tensors(weight, Tensor.clone)
