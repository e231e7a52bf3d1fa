"""A quantized weight made ready for its kernel."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.cpu_shortcut import Shortcut, has_shortcut
from vllm_mixedq.numerics.weights import QuantizedWeight, lay_out_input
from vllm_mixedq.schemes.schema import InputScheme
from vllm_mixedq.schemes.targets import Target

# LoRA and MLA look for a tensor called `weight`.
_TENSOR_NAMES = (
    "weight",
    "weight_scale",
    "weight_zeros",
    "weight_global_scale",
    "input_scale",
    "column_order",
)


@functools.cache
def _tensor_names(suffix: str) -> tuple[str, ...]:
    return tuple(name + suffix for name in _TENSOR_NAMES)


class Matmul:
    """Multiplies by one weight. The tensors live on the module that owns it, as its parameters.

    A module that owns several gives each a `suffix` for its tensors' names.
    """

    def __init__(
        self,
        weight: QuantizedWeight,
        input: InputScheme | None,
        turns: tuple[ops.Turn, ...],
        target: Target,
        suffix: str = "",
        batch_invariant: bool = False,
    ) -> None:
        sizes = weight.rows, weight.cols, weight.block
        self.job = ops.Multiplication(turns, weight.scheme, input, target, *sizes, batch_invariant)
        self._description = str(self.job)
        self._shortcut = Shortcut(self._description) if has_shortcut(self.job) else None
        self._hadamard_block = weight.hadamard_block
        self._left_pad = weight.left_pad
        self._names = _tensor_names(suffix)

    def install(self, owner: nn.Module, weight: QuantizedWeight, input_scale: Tensor | None = None) -> None:
        """This uses `weight` up."""
        weight = ops.kernel_named(self.job.kernel).prepare_in_place(weight)
        tensors = weight.codes, weight.scales, weight.zeros, weight.global_scales, input_scale, weight.column_order
        for name, tensor in zip(self._names, tensors, strict=True):
            owner.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))

    def __call__(self, owner: nn.Module, x: Tensor, bias: Tensor | None) -> Tensor:
        tensors: dict[str, Any] = owner._parameters
        codes, scales, zeros, global_scales, input_scale, order = self._names
        is_flat = x.ndim == 2
        flat = x if is_flat else x.reshape(-1, x.shape[-1])
        flat = lay_out_input(flat, self._hadamard_block, self._left_pad, tensors[order])
        linear = ops.linear if torch.compiler.is_compiling() or self._shortcut is None else self._shortcut.multiply
        weight = tensors[codes], tensors[scales], tensors[zeros], tensors[global_scales]
        out = linear(flat, *weight, tensors[input_scale], bias, self._description)
        return out if is_flat else out.view(*x.shape[:-1], out.shape[1])

    def weight_of(self, owner: nn.Module) -> QuantizedWeight:
        codes, scales, zeros, global_scales, _, order = (getattr(owner, name) for name in self._names)
        prepared = self.job.weight_from(codes, scales, zeros, global_scales)
        return replace(
            ops.kernel_named(self.job.kernel).restore(prepared),
            hadamard_block=self._hadamard_block,
            left_pad=self._left_pad,
            column_order=order,
        )
