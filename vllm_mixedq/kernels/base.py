"""What every kernel is given, and what it does."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from vllm_mixedq.numerics.weights import QuantizedWeight, decoded_rows
from vllm_mixedq.schemes.schema import InputScheme
from vllm_mixedq.schemes.targets import Target

Config = tuple[int, ...]
"""A launch configuration. Only its kernel knows what the numbers mean."""


class Operands(NamedTuple):
    """`x @ weight.T + bias`. `x` is `[M, weight.cols]` with M > 0 and unit stride, and is not yet quantized."""

    x: Tensor
    weight: QuantizedWeight
    """Its tensors are as the kernel's `prepare` returned them."""
    bias: Tensor | None
    input: InputScheme | None
    input_scale: Tensor | None
    target: Target
    batch_invariant: bool = False
    """A token's result must not depend on the batch that it is in."""
    config: Config | None = None
    """One of the kernel's `configs`, in place of its own choice."""


@dataclass
class Routing:
    """The expert of each (token, choice) pair. Every multiplication by one set of experts shares it."""

    expert_ids: Tensor
    """Contiguous int32 `[P]`, a token's choices side by side. A negative id stands for no expert of this set."""
    num_experts: int
    sortings: dict[Any, Any] = field(default_factory=dict)
    """Where a kernel keeps what it derives from the ids, for the next multiplication."""


class GroupedOperands(NamedTuple):
    """`out[p] = (x[p // (P // len(x))] @ weight[e].T + bias[e]) * pair_scales[p]`, for `e = expert_ids[p] >= 0`.

    `x` has a row for each token or for each pair, with unit stride, and is not yet quantized. P > 0.
    """

    x: Tensor
    weight: QuantizedWeight
    """A stack (`numerics.stacks`) of what the kernel's `prepare` returned for each expert."""
    bias: Tensor | None
    """Contiguous `[E, rows]`, in the dtype of `x`."""
    routing: Routing
    pair_scales: Tensor | None
    """Contiguous float32 `[P]`."""
    out: Tensor
    """`[P, rows]` in the dtype of `x`, with unit stride and any row stride. Pairs with no expert are not written."""
    input: InputScheme | None
    input_scale: Tensor | None
    """One for all the experts."""
    target: Target
    batch_invariant: bool = False
    config: Config | None = None


class Kernel(ABC):
    """What a kernel can run is in `schemes.kernels`, where `explain` reads it too."""

    def prepare(self, weight: QuantizedWeight) -> QuantizedWeight:
        """Return the weight with its tensors in the layout that this kernel reads. It works on meta tensors too."""
        return weight

    def prepare_in_place(self, weight: QuantizedWeight) -> QuantizedWeight:
        """`prepare`, for a caller that is done with `weight`: its codes may be overwritten."""
        return self.prepare(weight)

    def restore(self, weight: QuantizedWeight) -> QuantizedWeight:
        """Undo `prepare`."""
        return weight

    def configs(self, operands: Operands) -> list[Config]:
        """Return the launch configurations worth timing. Each is right at any batch size."""
        return []

    def grouped_configs(self, operands: GroupedOperands) -> list[Config]:
        return []

    @abstractmethod
    def multiply(self, operands: Operands) -> Tensor:
        """Return `[M, weight.rows]` in the dtype of `x`."""

    def multiply_grouped(self, operands: GroupedOperands) -> None:
        """Fill `operands.out`. On a GPU it must not wait for the device, since CUDA graphs capture it."""
        raise NotImplementedError(f"{type(self).__name__} does not run experts")

    def look_up(self, weight: QuantizedWeight, row_numbers: Tensor) -> Tensor:
        """Return the float32 `[M, weight.cols]` rows of a prepared weight, as an embedding needs them."""
        return decoded_rows(self.restore(weight), row_numbers)
