"""The modules that stand in for Transformers' linear layers and stacked experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from vllm_mixedq.numerics.hadamard import rotate
from vllm_mixedq.numerics.inputs import rounded_input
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
        y = linear(x.to(self.matmul_dtype), weight.to(self.matmul_dtype)).to(x.dtype)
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


class Experts(nn.Module):
    """A layer's experts as matrices of their own. `experts[n]` is gate, up and down, or up and down."""

    def __init__(self, experts: list[list[Matrix]]) -> None:
        super().__init__()
        self.experts = nn.ModuleList(nn.ModuleList(matrices) for matrices in experts)
        self.matrices = experts
        self.routed: Tensor | None = None
        """While an expert runs: which of the layer's tokens it has."""


class RoutedExperts(Experts):
    """Experts that are given the tokens and the router's choices, as in nearly every model."""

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

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        first_bias, down_bias = (getattr(self, name) for name in self._bias_names)
        result = torch.zeros_like(hidden_states, dtype=torch.float32)
        chosen = top_k_index.flatten()
        by_expert = chosen.argsort(stable=True).split(chosen.bincount(minlength=len(self.matrices)).tolist())
        for number, ((*first, down), pairs) in enumerate(zip(self.matrices, by_expert, strict=True)):
            if not len(pairs):
                continue
            self.routed = tokens = pairs // top_k_index.shape[-1]
            x = hidden_states[tokens]
            halves = [matrix(x) for matrix in first]
            y = torch.stack(halves, -1).flatten(-2) if self._is_interleaved else torch.cat(halves, -1)
            y = down(self._activate(y if first_bias is None else y + first_bias[number]))
            y = y if down_bias is None else y + down_bias[number]
            y = y if self.post_expert_norm is None else self.post_expert_norm(y)
            result.index_add_(0, tokens, y.float() * top_k_weights.flatten()[pairs, None])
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

    def forward(self, hidden_states: Tensor) -> Tensor:
        copies, results = hidden_states.unflatten(0, (len(self.matrices), -1)), []
        for (gate, up, down), own in zip(self.matrices, copies, strict=True):
            self.routed = tokens = own.any(-1).nonzero()[:, 0]
            results.append(torch.zeros_like(own))
            if len(tokens):
                x = own[tokens]
                results[-1][tokens] = down(self.act_fn(gate(x)) * up(x))
        self.routed = None
        return torch.cat(results)
