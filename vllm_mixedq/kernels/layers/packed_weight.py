"""The module that holds a weight in its kernel's layout. Linear layers, experts and embeddings are all made of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.base import Routing
from vllm_mixedq.kernels.cpu.fast_path import FastPath, has_fast_path
from vllm_mixedq.kernels.layers import embedding, experts
from vllm_mixedq.numerics import hadamard
from vllm_mixedq.numerics.stacks import expert_of
from vllm_mixedq.numerics.weights import QuantizedWeight, dequantize, lay_out_input
from vllm_mixedq.schemes.kernel_support import CUDA, TRITON


class LinearWeight(nn.Module, ABC):
    """What a linear layer needs of a `[rows, K]` weight, whether our kernels or vLLM's hold it."""

    rows: int

    @abstractmethod
    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Return `x @ weight.T + bias`, for `x` of shape `[..., K]`."""

    @abstractmethod
    def dequantize(self) -> Tensor:
        """Return the float32 `[rows, K]` values."""

    def look_up(self, ids: Tensor) -> Tensor:
        """Return the rows at `ids`, as an embedding does: `[*ids.shape, K]`, in float32 unless the weight is 16-bit."""
        return functional.embedding(ids, self.dequantize())


class PackedWeight(LinearWeight):
    """One matrix or a stack of experts' matrices, with the choice of kernels. It holds one copy, in one layout.

    A quantized `weight` comes with a `spec`, whose first kernel lays it out and may overwrite the codes that were
    passed in. A 16-bit one is a tensor, `[rows, K]` or `[experts, rows, K]`, and has no `spec`.
    """

    # Calls read their tensors from these, since `nn.Module.__getattr__` takes half a microsecond for each.
    _parameters: dict[str, Any]
    _buffers: dict[str, Any]

    def __init__(
        self, weight: QuantizedWeight | Tensor, spec: ops.OpSpec | None = None, input_scale: Tensor | None = None
    ) -> None:
        super().__init__()
        if isinstance(weight, Tensor) != (spec is None):
            raise ValueError("a quantized weight needs a spec, and a 16-bit weight takes none")
        self.spec = spec
        self._description = "" if spec is None else str(spec)
        self._eager_linear = None if spec is None else _eager_linear_for(spec)
        self._hadamard_block, self._left_pad = 1, 0
        is_stack = (weight if isinstance(weight, Tensor) else weight.codes).ndim == 3
        scales = zeros = global_scales = column_order = None
        if isinstance(weight, Tensor):
            self.rows, values = weight.shape[-2], weight
        else:
            assert spec is not None
            self.rows, self._hadamard_block, self._left_pad = weight.rows, weight.hadamard_block, weight.left_pad
            kernel = ops.kernel_named(spec.kernel)
            weight = experts.prepare_stack(kernel, weight) if is_stack else kernel.prepare_in_place(weight)
            values, scales, zeros, global_scales = weight.codes, weight.scales, weight.zeros, weight.global_scales
            column_order = weight.column_order
        self._hold(weight=values, weight_scale=scales, weight_zeros=zeros, weight_global_scale=global_scales)
        if is_stack:
            # vLLM's expert load balancing takes every parameter to have a row for each expert. They share this one.
            self.register_buffer("input_scale", input_scale)
        else:
            self._hold(input_scale=input_scale)
        self._hold(column_order=column_order)

    def _hold(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            self.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))

    @property
    def input_layout(self) -> tuple[int, int] | None:
        """The input's rotation block and left padding, or None with act-order. Weights alike in it share an input."""
        return (self._hadamard_block, self._left_pad) if self._parameters["column_order"] is None else None

    def mixed_tensors(self) -> list[Tensor | None]:
        """Return this weight's share of `MixedOperands.tensors`."""
        held = self._parameters
        input_scale = held["input_scale"] if "input_scale" in held else self._buffers["input_scale"]
        return [
            held["weight"],
            held["weight_scale"],
            held["weight_zeros"],
            held["weight_global_scale"],
            input_scale,
            self._buffers.get("expert_indices"),
        ]

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        held, description = self._parameters, self._description
        if not description:
            return functional.linear(x, held["weight"], bias)
        is_flat = x.ndim == 2
        flat, gains = hadamard.rotate_input(x if is_flat else x.reshape(-1, x.shape[-1]), self._hadamard_block)
        linear = ops.linear if torch.compiler.is_compiling() or self._eager_linear is None else self._eager_linear
        out = linear(
            lay_out_input(flat, self._left_pad, held["column_order"]),
            held["weight"],
            held["weight_scale"],
            held["weight_zeros"],
            held["weight_global_scale"],
            held["input_scale"],
            bias,
            description,
        )
        out = hadamard.restore_output(out, gains, bias)
        return out if is_flat else out.view(*x.shape[:-1], out.shape[1])

    def multiply_grouped(
        self, x: Tensor, routing: Routing, *, top_k: int, bias: Tensor | None, pair_scales: Tensor | None, out: Tensor
    ) -> None:
        """Write each (token, choice) pair's product with its expert into `out`, as `GroupedOperands` defines it."""
        held, ids = self._parameters, routing.expert_ids
        x, gains = hadamard.rotate_input(x, self._hadamard_block)
        x = lay_out_input(x, self._left_pad, None)
        if (column_order := held["column_order"]) is not None:
            x = experts.in_column_order(x, column_order, ids)
        # On a GPU all of this runs inside vLLM's own op. Outside a compiler, the kernel's sorting can be shared.
        multiply = experts.multiply_through_op if torch.compiler.is_compiling() else experts.multiply
        multiply(
            out,
            x,
            routing,
            pair_scales,
            held["weight"],
            held["weight_scale"],
            held["weight_zeros"],
            held["weight_global_scale"],
            self._buffers["input_scale"],
            bias,
            top_k,
            self._description,
        )
        if gains is not None and len(ids):
            experts.restore_pairs(out, gains, ids, bias, pair_scales)

    def look_up(self, ids: Tensor) -> Tensor:
        held = self._parameters
        if not self._description:
            return functional.embedding(ids, held["weight"])
        rows = embedding.look_up(
            ids.flatten(),
            held["weight"],
            held["weight_scale"],
            held["weight_zeros"],
            held["weight_global_scale"],
            self._description,
        )
        return hadamard.rotate(rows, self._hadamard_block).view(*ids.shape, rows.shape[1])

    def unpack(self, expert: int | None = None) -> QuantizedWeight | Tensor:
        """Return the matrix as it was passed in, out of its kernel's layout. Of a stack, name one `expert`."""
        held = self._parameters
        if self.spec is None:
            return held["weight"] if expert is None else held["weight"][expert]
        weight = self.spec.weight_from(
            held["weight"], held["weight_scale"], held["weight_zeros"], held["weight_global_scale"]
        )
        column_order = held["column_order"]
        if expert is not None:
            weight, column_order = expert_of(weight, expert), None if column_order is None else column_order[expert]
        return replace(
            ops.kernel_named(self.spec.kernel).restore(weight),
            hadamard_block=self._hadamard_block,
            left_pad=self._left_pad,
            column_order=column_order,
        )

    def dequantize(self, expert: int | None = None) -> Tensor:
        """Return the float32 `[rows, K]` values. Of a stack, name one `expert`."""
        weight = self.unpack(expert)
        return weight.float() if isinstance(weight, Tensor) else dequantize(weight)


def shared_input_layout(weights: Sequence[PackedWeight]) -> tuple[int, int]:
    """Return the `input_layout` of quantized weights that are to run in one launch, or raise if they cannot."""
    layout, *others = {weight.input_layout if weight.spec else None for weight in weights}
    if layout is None or others:
        raise ValueError("weights in one launch must be quantized, rotated and padded alike, and have no act-order")
    return layout


def _eager_linear_for(spec: ops.OpSpec) -> Callable[..., Tensor] | None:
    """Return a function to call in place of the op outside a compiler, where dispatch would be much of the time."""
    if has_fast_path(spec):
        return FastPath(str(spec)).multiply
    return ops.eager_linear if all(one.kernel in (TRITON, CUDA) for one in spec.ranges) else None
