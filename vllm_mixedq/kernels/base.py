"""The interface of a kernel, and the operands that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.numerics.weights import QuantizedWeight, decoded_rows
from vllm_mixedq.schemes.kernel_support import GemmSpec
from vllm_mixedq.schemes.schema import ActivationScheme
from vllm_mixedq.schemes.targets import Target

Config = tuple[int, ...]
"""A launch configuration. Only its kernel knows what the numbers mean."""


class Operands(NamedTuple):
    """The operands of `x @ weight.T + bias`.

    `x` is `[M, weight.cols]` with M > 0 and unit stride, and is not yet quantized.
    """

    x: Tensor
    weight: QuantizedWeight
    """Its tensors are as the kernel's `prepare` returned them."""
    bias: Tensor | None
    input: ActivationScheme | None
    input_scale: Tensor | None
    target: Target
    batch_invariant: bool = False
    """A token's result must not depend on the batch that it is in."""
    config: Config | None = None
    """One of the kernel's `configs`, in place of its own choice."""

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """The tensors, in the order of a `Bound` call's addresses."""
        weight = self.weight
        return self.x, weight.codes, weight.scales, weight.zeros, weight.global_scales, self.input_scale, self.bias


@dataclass
class Routing:
    """The expert of each (token, choice) pair. Every multiplication by one set of experts shares it."""

    expert_ids: Tensor
    """Contiguous int32 `[P]`, a token's choices side by side. A negative id stands for no expert of this set."""
    num_experts: int
    sortings: dict[Any, Any] = field(default_factory=dict)
    """A kernel's cache of the pairs sorted by expert, which the next multiplication reuses."""

    def unsorted(self) -> "Routing":
        """Return the same routing with an empty cache, for planning a call that does its own sorting."""
        return Routing(self.expert_ids, self.num_experts)


def renumbered(expert_ids: Tensor, numbers: Tensor) -> Tensor:
    """Return `numbers[expert_ids]`, keeping -1 for a pair with no expert."""
    return numbers[expert_ids.long()].masked_fill_(expert_ids < 0, -1)


class GroupedOperands(NamedTuple):
    """The operands of a grouped GEMM over P (token, choice) pairs.

    `out[p] = (x[p // (P // len(x))] @ weight[e].T + bias[e]) * pair_scales[p]`, for `e = expert_ids[p] >= 0`.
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
    input: ActivationScheme | None
    input_scale: Tensor | None
    """One static activation scale for all the experts."""
    target: Target
    batch_invariant: bool = False
    config: Config | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """The tensors, in the order of a `BoundGrouped` call's addresses."""
        weight = self.weight
        return (
            self.x,
            weight.codes,
            weight.scales,
            weight.zeros,
            weight.global_scales,
            self.input_scale,
            self.bias,
            self.routing.expert_ids,
            self.pair_scales,
            self.out,
        )


class Part(NamedTuple):
    """One of the weights of a layer whose shards, or whose experts, differ in scheme."""

    weight: QuantizedWeight
    """As the kernel's `prepare` returned it. For experts, it is a stack."""
    first_row: int
    """The first of the layer's outputs that it gives."""
    input: ActivationScheme | None = None
    input_scale: Tensor | None = None
    expert_indices: Tensor | None = None
    """Contiguous int32 `[E]`: each expert's index in this stack, or -1. A stack that has every expert needs none."""


class MixedOperands(NamedTuple):
    """The operands of a GEMM by several parts, which each fill their own share of one output.

    With a `routing` it is a grouped GEMM, and `x`, `pair_scales` and `out` are as in `GroupedOperands`.
    """

    x: Tensor
    parts: tuple[Part, ...]
    """No two give the same output of the same expert. An output that none gives is not written."""
    bias: Tensor | None
    """The whole layer's: contiguous `[N]`, or `[E, N]` for experts, in the dtype of `x`."""
    out: Tensor
    """`[M, N]` in the dtype of `x`, with M > 0, unit stride and any row stride."""
    target: Target
    routing: Routing | None = None
    pair_scales: Tensor | None = None
    batch_invariant: bool = False
    config: Config | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """The tensors, in the order of a `BoundMixed` call's addresses: five of the layer's, then six for each part."""
        expert_ids = None if self.routing is None else self.routing.expert_ids
        tensors = [self.x, self.bias, expert_ids, self.pair_scales, self.out]
        for weight, _, _, input_scale, expert_indices in self.parts:
            tensors += weight.codes, weight.scales, weight.zeros, weight.global_scales, input_scale, expert_indices
        return tuple(tensors)


Bound = Callable[[Tensor, Tensor | None, list[int]], Tensor]
"""A planned multiplication. It takes `x`, the bias, and the addresses of the operands' `tensors`, with 0 for None."""
BoundGrouped = Callable[[Tensor, Routing, list[int]], None]
BoundMixed = Callable[[Tensor, Tensor | None, Tensor, Routing | None, list[int]], None]
"""It takes `x`, the bias, `out`, the routing, and the addresses."""


class Kernel(ABC):
    """A GEMM implementation, with its weight layout. `schemes.kernel_support` declares what it can run."""

    binds = False
    """Whether the kernel implements the `bind` methods."""
    prepares_stacks = False
    """Whether `prepare` also takes a whole stack of experts."""

    def prepare(self, weight: QuantizedWeight) -> QuantizedWeight:
        """Return the weight with its tensors in the layout that this kernel reads. It works on meta tensors too."""
        return weight

    def prepare_in_place(self, weight: QuantizedWeight) -> QuantizedWeight:
        """Return what `prepare` does, but possibly by overwriting the codes of `weight`."""
        return self.prepare(weight)

    def restore(self, weight: QuantizedWeight) -> QuantizedWeight:
        """Return a prepared weight in the plain layout."""
        return weight

    def variants(self) -> dict[Config, str]:
        """Return the name of each separate build that runs on this machine, by the config that selects it.

        `mixedq doctor` checks each of them in place of the default.
        """
        return {}

    def startup_configs(self, dtype: torch.dtype) -> list[Config]:
        """Return the few configs that every start times beside the default. `configs` wait for `mixedq tune`."""
        return []

    def suits(self, config: Config, layer: GemmSpec, target: Target) -> bool:
        """Return whether one of the `startup_configs` applies to such a layer. If not, it is not tried there."""
        return True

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

    def multiply_mixed(self, operands: MixedOperands) -> None:
        """Fill `operands.out`. Only a kernel whose `KernelSpec` says `mixes` is asked to."""
        raise NotImplementedError(f"{type(self).__name__} does not run a layer's parts together")

    def bind(self, operands: Operands) -> Bound | None:
        """Return `multiply` for any operands like these, or None if they need `multiply` itself.

        Operands are alike if their tensors differ only in values, and in addresses by multiples of 16.
        """
        return None

    def bind_grouped(self, operands: GroupedOperands) -> BoundGrouped | None:
        return None

    def bind_mixed(self, operands: MixedOperands) -> BoundMixed | None:
        return None

    def look_up(self, weight: QuantizedWeight, row_numbers: Tensor) -> Tensor:
        """Return the float32 `[M, weight.cols]` rows of a prepared weight, as an embedding needs them."""
        return decoded_rows(self.restore(weight), row_numbers)
