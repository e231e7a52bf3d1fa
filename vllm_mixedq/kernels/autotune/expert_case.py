"""Tuning cases for MoE: one grouped GEMM, and a whole layer of experts, which is what vLLM's kernels run."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.kernels.activations import Activation
from vllm_mixedq.kernels.autotune.case import PLAIN_LAYOUT, GemmCase, Prepared, TuningCase, scratch_copy
from vllm_mixedq.kernels.base import Config, GroupedOperands, Kernel, Routing
from vllm_mixedq.kernels.layers.experts import prepare_stack
from vllm_mixedq.numerics import stacks
from vllm_mixedq.numerics.weights import QuantizedWeight

# The down projection's input is quantized again, so a last bit's difference can move a code by a whole step. With
# scales rounded to powers of two, as some of vLLM's are, a sound kernel is 3.5% off on average and 32% at worst.
# The bound on the fitted gain is not widened with these, and is what catches a wrong scale.
_REQUANTIZED_TOLERANCE = 9.0


@functools.cache
def sample_routes(num_tokens: int, num_experts: int, top_k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return random `[tokens, top_k]` int32 expert ids, distinct within a token, and their float32 weights."""
    scores = torch.rand(num_tokens, max(num_experts, top_k), generator=torch.Generator().manual_seed(0), device="cpu")
    weights, ids = scores.topk(top_k)
    return (ids % num_experts).to(device, torch.int32), (weights / top_k**0.5).to(device, torch.float32)


@dataclass(frozen=True)
class GroupedCase(TuningCase):
    """One grouped GEMM, in which each expert is `case`.

    The down projection has an input row for each (token, expert) pair, and applies the router's weights.
    """

    case: GemmCase
    num_experts: int
    top_k: int
    is_down: bool

    def __str__(self) -> str:
        return f"{self.num_experts} experts of {self.case}"

    @property
    def batch_invariant(self) -> bool:  # type: ignore[override]
        return self.case.batch_invariant

    def signature(self) -> dict[str, Any]:
        return self.case.signature() | {"experts": [self.num_experts, self.top_k, self.is_down]}

    def with_16_bit_input(self) -> "GroupedCase":
        return replace(self, case=self.case.with_16_bit_input())

    def batch_sizes(self, device: torch.device) -> tuple[int, ...]:
        return self.case.batch_sizes(device, self.top_k)

    def sample_weight(self, device: torch.device) -> QuantizedWeight:
        """Return a stack of rotations of one random expert, which is far quicker than drawing each."""
        one = self.case.sample_weight(device)
        shifts = range(self.num_experts)
        return stacks.stack([stacks.map_tensors(one, lambda tensor, n=n: tensor.roll(n, 0)) for n in shifts])  # type: ignore[misc]

    def sample_input(self, num_tokens: int, device: torch.device) -> Tensor:
        return self.case.sample_input(num_tokens * (self.top_k if self.is_down else 1), device)

    def sample_bias(self, device: torch.device) -> Tensor | None:
        one = self.case.sample_bias(device)
        return None if one is None else torch.stack([one.roll(shift) for shift in range(self.num_experts)])

    def prepared(self, kernel: Kernel, name: str, weight: QuantizedWeight, config: Config | None) -> Prepared:
        ready, scale = prepare_stack(kernel, weight), self.case.sample_input_scale(weight.codes.device)

        def multiply(x: Tensor, bias: Tensor | None, routing: Routing | None = None) -> Tensor:
            operands = self._operands(x, ready, bias, scale, config, routing)
            kernel.multiply_grouped(operands)
            return operands.out

        return Prepared(multiply, PLAIN_LAYOUT if ready is weight else name)

    def configs(self, kernel: Kernel, weight: QuantizedWeight, num_tokens: int) -> list[Config]:
        x, ready = self.sample_input(num_tokens, weight.codes.device), prepare_stack(kernel, weight)
        return kernel.grouped_configs(self._operands(x, ready, None, self.case.sample_input_scale(x.device)))

    def _operands(
        self,
        x: Tensor,
        weight: QuantizedWeight,
        bias: Tensor | None,
        scale: Tensor | None,
        config: Config | None = None,
        routing: Routing | None = None,
    ) -> GroupedOperands:
        case, num_tokens = self.case, len(x) // (self.top_k if self.is_down else 1)
        ids, weights = sample_routes(num_tokens, self.num_experts, self.top_k, x.device)
        routing = routing or Routing(ids.flatten(), self.num_experts)
        return GroupedOperands(
            x=x,
            weight=weight,
            bias=bias,
            routing=routing,
            pair_scales=weights.flatten() if self.is_down else None,
            out=x.new_zeros(ids.numel(), case.rows),
            input=case.input,
            input_scale=scale,
            target=case.target,
            batch_invariant=case.batch_invariant,
            config=config,
        )


class ExpertWeights(NamedTuple):
    """A layer's two stacks, in the plain layout. Gate's rows come first, unless the activation interleaves them."""

    gate_up: QuantizedWeight
    down: QuantizedWeight
    gate_up_input_scale: Tensor | None = None
    down_input_scale: Tensor | None = None


@dataclass(frozen=True)
class ExpertsCase(TuningCase):
    """A whole MoE layer whose experts are alike, with no bias. `sample_routes` routes its `[tokens, hidden]` input."""

    gate_up: GroupedCase
    down: GroupedCase
    activation: Activation

    def __str__(self) -> str:
        return f"{self.gate_up}, then {self.down.case}"

    @property
    def batch_invariant(self) -> bool:  # type: ignore[override]
        return self.gate_up.batch_invariant

    @property
    def tolerance(self) -> float:  # type: ignore[override]
        return _REQUANTIZED_TOLERANCE if self.down.case.input else 1.5

    def signature(self) -> dict[str, Any]:
        return self.gate_up.signature() | {"down": self.down.signature(), "activation": repr(self.activation)}

    def with_16_bit_input(self) -> "ExpertsCase":
        return replace(self, gate_up=self.gate_up.with_16_bit_input(), down=self.down.with_16_bit_input())

    def batch_sizes(self, device: torch.device) -> tuple[int, ...]:
        return min(self.gate_up.batch_sizes(device), self.down.batch_sizes(device), key=len)

    def sample_weight(self, device: torch.device) -> ExpertWeights:
        return ExpertWeights(
            gate_up=self.gate_up.sample_weight(device),
            down=self.down.sample_weight(device),
            gate_up_input_scale=self.gate_up.case.sample_input_scale(device),
            down_input_scale=self.down.case.sample_input_scale(device),
        )

    def sample_input(self, num_tokens: int, device: torch.device) -> Tensor:
        return self.gate_up.sample_input(num_tokens, device)

    def sample_bias(self, device: torch.device) -> None:
        return None

    def routes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return sample_routes(len(x), self.gate_up.num_experts, self.gate_up.top_k, x.device)

    def copy_of(self, weight: ExpertWeights) -> ExpertWeights:
        return weight._replace(gate_up=scratch_copy(weight.gate_up), down=scratch_copy(weight.down))

    def bytes_of(self, weight: ExpertWeights) -> int:
        return weight.gate_up.codes.nbytes + weight.down.codes.nbytes

    def prepared(self, kernel: Kernel, name: str, weight: ExpertWeights, config: Config | None) -> Prepared:
        first: Any = self.gate_up.prepared(kernel, name, weight.gate_up, config).multiply
        second: Any = self.down.prepared(kernel, name, weight.down, config).multiply

        def multiply(x: Tensor, bias: Tensor | None) -> Tensor:
            routing = Routing(self.routes(x)[0].flatten(), self.gate_up.num_experts)
            return second(self.activation(first(x, None, routing)), None, routing).unflatten(0, (len(x), -1)).sum(1)

        return Prepared(multiply, name)
