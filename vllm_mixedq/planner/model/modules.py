"""The modules that stand in for Transformers' linear layers and stacked experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from vllm_mixedq.numerics.hadamard import rotate
from vllm_mixedq.numerics.inputs import rounded_input
from vllm_mixedq.planner.model.precision import padded_tokens
from vllm_mixedq.schemes.schema import ActivationScheme


@dataclass(frozen=True)
class TensorSource:
    """Where a matrix is on disk. `tensor` is its name in 16 bits, and `module` holds it when it is quantized."""

    module: str
    tensor: str
    is_transposed: bool = False
    """Whether the 16-bit tensor is `[K, N]`."""
    expert: int | None = None
    """Its place in a tensor that stacks a layer's experts."""
    rows: tuple[int, int, int] | None = None
    """Its rows within a matrix that holds others too: start, stop and step."""


class InputRounding(NamedTuple):
    """How the activations are quantized for the next `rows` outputs."""

    rows: int
    scheme: ActivationScheme | None
    stored_scale: Tensor | None = None
    hadamard_block: int = 1

    def apply(self, x: Tensor) -> Tensor:
        """Return `x` quantized and dequantized again."""
        if self.scheme is None:
            return x
        rotated = rotate(x.detach().reshape(-1, x.shape[-1]), self.hadamard_block)
        scale = None if self.stored_scale is None else self.stored_scale.to(x.device)
        rounded = rotate(rounded_input(rotated, self.scheme, scale), self.hadamard_block)
        # Rounding can carry a value past the largest float16.
        limits = torch.finfo(x.dtype)
        rounded = rounded.clamp(limits.min, limits.max).to(x.dtype).view(x.shape)
        # A straight-through estimator: gradients pass as if nothing were rounded.
        return rounded + (x - x.detach()) if x.requires_grad else rounded


class Matrix(nn.Module):
    """A linear layer, by its name in the checkpoint. A forward hook on it sees the unquantized activations."""

    def __init__(self, name: str, rows: int, cols: int, source: TensorSource, has_bias: bool = False) -> None:
        super().__init__()
        self.name = name
        self.rows, self.cols = rows, cols
        self.source = source
        self.weight: Tensor = torch.empty(rows, cols, device="meta")
        self.bias = nn.Parameter(torch.empty(rows, device="meta"), requires_grad=False) if has_bias else None
        self.inputs: tuple[InputRounding, ...] = ()
        self.matmul_dtype: torch.dtype | None = None
        """A narrower type to multiply in. The output has the input's type all the same."""

    def forward(self, x: Tensor) -> Tensor:
        if len(self.inputs) <= 1:
            return self._multiply(self.inputs[0].apply(x) if self.inputs else x, self.weight, self.bias)
        pairs = zip(self.inputs, self.weight.split([part.rows for part in self.inputs]), strict=True)
        y = torch.cat([self._multiply(part.apply(x), weight, None) for part, weight in pairs], -1)
        return y if self.bias is None else y + self.bias

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.matmul_dtype is None:
            return linear(x, weight, bias)
        y = linear(padded_tokens(x.to(self.matmul_dtype)), weight.to(self.matmul_dtype))[: len(x)].to(x.dtype)
        return y if bias is None else y + bias

    def extra_repr(self) -> str:
        return f"{self.name}, {self.rows} x {self.cols}"


class RearrangedRows(nn.Module):
    """A linear layer whose rows Transformers takes from other matrices, such as Q from a stored QKV."""

    def __init__(self, matrices: list[Matrix], rows: Tensor) -> None:
        super().__init__()
        self.matrices = nn.ModuleList(matrices)
        self.rows = nn.Buffer(rows, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([matrix(x) for matrix in self.matrices], -1)[..., self.rows]


class ExpertLayout(NamedTuple):
    """How Transformers stacks a layer's experts."""

    has_gate: bool
    is_transposed: bool
    is_concatenated: bool
    """Gate and up are the two halves of their stack, and not its even and odd rows."""


class Routing(NamedTuple):
    """The rows of `x` that each expert gets, and the `[rows, 1]` weights of its outputs."""

    x: Tensor
    rows: list[Tensor]
    weights: list[Tensor]


class Experts(nn.Module):
    """A layer's experts as matrices of their own. `experts[n]` is gate, up and down, or up and down."""

    has_a_row_for_each_token = False
    is_sum_of_down_projections = False

    def __init__(self, experts: list[list[Matrix]]) -> None:
        super().__init__()
        self.experts = nn.ModuleList(nn.ModuleList(matrices) for matrices in experts)
        self.matrices = experts
        self.routed: Tensor | None = None
        """While an expert runs: which of the layer's tokens it has."""

    def route(self, *args: Any, **kwargs: Any) -> Routing:
        """Return the routing for the arguments of `forward`."""
        raise NotImplementedError

    def activations(self, number: int, x: Tensor) -> Tensor:
        """Return what an expert's down projection reads."""
        raise NotImplementedError

    def output(self, number: int, activations: Tensor) -> Tensor:
        return self.matrices[number][-1](activations)


class RoutedExperts(Experts):
    """Experts that are given the tokens and the router's choices, as in nearly every model."""

    has_a_row_for_each_token = True

    @staticmethod
    def layout_of(stacked: Any) -> ExpertLayout:
        return ExpertLayout(stacked.has_gate, stacked.is_transposed, stacked.is_concatenated)

    def __init__(self, stacked: Any, experts: list[list[Matrix]]) -> None:
        super().__init__(experts)
        self._is_interleaved = not stacked.is_concatenated
        self._activate: Callable[[Tensor], Tensor] = stacked._apply_gate if stacked.has_gate else stacked.act_fn
        self._bias_names = ("gate_up_proj_bias" if stacked.has_gate else "up_proj_bias", "down_proj_bias")
        for name in self._bias_names:
            self.register_parameter(name, getattr(stacked, name) if stacked.has_bias else None)
        self.post_expert_norm = stacked.post_expert_norm if stacked.has_post_expert_norm else None
        self.is_sum_of_down_projections = self.post_expert_norm is None

    def route(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Routing:
        chosen = top_k_index.flatten()
        by_expert = chosen.argsort(stable=True).split(chosen.bincount(minlength=len(self.matrices)).tolist())
        rows, weights = (pairs // top_k_index.shape[-1] for pairs in by_expert), top_k_weights.flatten()
        return Routing(hidden_states, list(rows), [weights[pairs, None] for pairs in by_expert])

    def activations(self, number: int, x: Tensor) -> Tensor:
        halves, bias = [matrix(x) for matrix in self.matrices[number][:-1]], getattr(self, self._bias_names[0])
        y = torch.stack(halves, -1).flatten(-2) if self._is_interleaved else torch.cat(halves, -1)
        return self._activate(y if bias is None else y + bias[number])

    def output(self, number: int, activations: Tensor) -> Tensor:
        y, bias = super().output(number, activations), getattr(self, self._bias_names[1])
        y = y if bias is None else y + bias[number]
        return y if self.post_expert_norm is None else self.post_expert_norm(y)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routing = self.route(hidden_states, top_k_index, top_k_weights)
        result = torch.zeros_like(hidden_states, dtype=torch.float32)
        for number, (tokens, weights) in enumerate(zip(routing.rows, routing.weights, strict=True)):
            if len(tokens):
                self.routed = tokens
                y = self.output(number, self.activations(number, hidden_states[tokens]))
                result.index_add_(0, tokens, y.float() * weights)
        self.routed = None
        return result.to(hidden_states.dtype)


class PresortedExperts(Experts):
    """Experts that each get a copy of every token, scaled by the router, as in Llama 4. Most copies are zero."""

    @staticmethod
    def layout_of(stacked: Any) -> ExpertLayout:
        return ExpertLayout(has_gate=True, is_transposed=True, is_concatenated=True)

    def __init__(self, stacked: Any, experts: list[list[Matrix]]) -> None:
        super().__init__(experts)
        self.act_fn = stacked.act_fn

    def route(self, hidden_states: Tensor) -> Routing:
        is_routed = hidden_states.any(-1)
        counts = is_routed.view(len(self.matrices), -1).sum(1).tolist()
        rows = list(torch.arange(sum(counts), device=hidden_states.device).split(counts))
        return Routing(hidden_states[is_routed], rows, [hidden_states.new_ones(count, 1) for count in counts])

    def activations(self, number: int, x: Tensor) -> Tensor:
        gate, up, _ = self.matrices[number]
        return self.act_fn(gate(x)) * up(x)

    def forward(self, hidden_states: Tensor) -> Tensor:
        copies, results = hidden_states.unflatten(0, (len(self.matrices), -1)), []
        for number, own in enumerate(copies):
            self.routed = tokens = own.any(-1).nonzero()[:, 0]
            results.append(torch.zeros_like(own))
            if len(tokens):
                results[-1][tokens] = self.output(number, self.activations(number, own[tokens]))
        self.routed = None
        return torch.cat(results)
