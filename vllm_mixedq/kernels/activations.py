"""The activation functions between an expert's two projections, in PyTorch. The names are vLLM's."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_OAI_LIMIT, _OAI_ALPHA = 7.0, 1.702
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


@dataclass(frozen=True)
class Activation:
    """An activation function and its parameters. A gated one takes gate and up together, and returns half as wide."""

    name: str = "silu"
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0
    gate_cap: float | None = None
    up_cap: float | None = None
    """The soft caps of `situ`."""

    @property
    def is_gated(self) -> bool:
        return not self.name.endswith("_no_mul")

    def __call__(self, hidden: Tensor) -> Tensor:
        if not self.is_gated:
            return _FUNCTIONS[self.name.removesuffix("_no_mul")](hidden)
        if self.name == "swigluoai":
            return _clamped(hidden[:, ::2], hidden[:, 1::2], _OAI_LIMIT, _OAI_ALPHA, 1.0)
        gate, up = hidden.chunk(2, dim=1)
        if self.name == "situ":
            return _capped(gate, self.gate_cap) * gate.sigmoid() * _capped(up, self.up_cap)
        if self.name == "swiglustep":
            limit = self.limit or _OAI_LIMIT
            return functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
        if self.name == "swigluoai_uninterleave" and self.limit is not None:
            return _clamped(gate, up, self.limit, self.alpha, self.beta)
        if self.name == "silu" and self.limit is not None:
            return _clamped(gate, up, self.limit, 1.0, 0.0)
        return _FUNCTIONS[self.name](gate).mul_(up)


def _clamped(gate: Tensor, up: Tensor, limit: float, alpha: float, beta: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


def _capped(values: Tensor, cap: float | None) -> Tensor:
    return values if cap is None else cap * torch.tanh(values / cap)
