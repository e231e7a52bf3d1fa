"""What every kernel is given, and what it does."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.schema import InputScheme
from vllm_mixedq.schemes.targets import Target

Config = tuple[int, ...]
"""A launch configuration. Only its kernel knows what the numbers mean."""


class Operands(NamedTuple):
    """`x @ weight.T + bias`. `x` is `[M, weight.cols]` with M > 0 and unit stride, and is not yet quantized."""

    x: Tensor
    weight: QuantizedWeight
    """Its `codes` are as the kernel's `prepare` returned them."""
    bias: Tensor | None
    input: InputScheme | None
    input_scale: Tensor | None
    target: Target
    batch_invariant: bool = False
    """A token's result must not depend on the batch that it is in."""
    config: Config | None = None
    """One of the kernel's `configs`, in place of its own choice."""


class Kernel(ABC):
    """What a kernel can run is in `schemes.kernels`, where `explain` reads it too."""

    def prepare(self, weight: QuantizedWeight) -> Tensor:
        """Return the codes in the layout that this kernel reads."""
        return weight.codes

    def restore(self, weight: QuantizedWeight) -> Tensor:
        """Undo `prepare`."""
        return weight.codes

    def prepared_shape(self, weight: QuantizedWeight) -> tuple[int, ...]:
        return weight.rows, weight.packed_cols

    def configs(self, operands: Operands) -> list[Config]:
        """Return the launch configurations worth timing. Each is right at any batch size."""
        return []

    @abstractmethod
    def multiply(self, operands: Operands) -> Tensor:
        """Return `[M, weight.rows]` in the dtype of `x`."""
