"""A linear layer whose outputs come from several weights, as when Q, K and V differ in scheme."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.kernels.layers import mixed
from vllm_mixedq.kernels.layers.packed_weight import LinearWeight, PackedWeight, shared_input_layout
from vllm_mixedq.numerics import hadamard
from vllm_mixedq.numerics.weights import lay_out_input


class SplitLinear:
    """Runs a layer's parts, and then `padding_rows` of zeros, into one output.

    The quantized parts at the indices `together` share a launch, and write their outputs in place. With none, each
    part runs alone and the results are concatenated. It keeps no part, so that the layer remains their only owner.
    """

    def __init__(self, parts: Sequence[LinearWeight], together: Collection[int] = (), padding_rows: int = 0) -> None:
        self.together, self._padding_rows = sorted(together), padding_rows
        self._starts = [0, *itertools.accumulate(part.rows for part in parts)]
        if not together:
            return
        packed: dict[int, Any] = {index: part for index, part in enumerate(parts) if isinstance(part, PackedWeight)}
        self._hadamard_block, self._left_pad = shared_input_layout([packed[index] for index in self.together])
        is_input_unchanged = (self._hadamard_block, self._left_pad) == (1, 0)
        self._plain = [index for index, part in packed.items() if part.spec is None and is_input_unchanged]
        self._others = [index for index in range(len(parts)) if index not in (*together, *self._plain)]
        spec = mixed.MixedSpec(
            rows=self._starts[-1] + padding_rows,
            parts=tuple((self._starts[index], packed[index].spec) for index in self.together),
            plain_first_rows=tuple(self._starts[index] for index in self._plain),
            padding_rows=padding_rows,
        )
        self._description = str(spec)

    def multiply(self, parts: Sequence[Any], x: Tensor, bias: Tensor | None) -> Tensor:
        """Return the layer's output for `x` of shape `[..., K]`. `parts` are those that this was made from."""
        if not self.together:
            outputs = [self._multiply_alone(parts, index, x, bias) for index in range(len(parts))]
            padding = [x.new_zeros(*x.shape[:-1], self._padding_rows)] if self._padding_rows else []
            return torch.cat([*outputs, *padding], dim=-1)
        is_flat = x.ndim == 2
        flat = x if is_flat else x.reshape(-1, x.shape[-1])
        rotated, gains = hadamard.rotate_input(flat, self._hadamard_block)
        linear = mixed.linear if torch.compiler.is_compiling() else mixed.eager_linear
        out = linear(
            lay_out_input(rotated, self._left_pad, None),
            [tensor for index in self.together for tensor in parts[index].mixed_tensors()],
            [parts[index].weight for index in self._plain],
            bias,
            self._description,
        )
        out = hadamard.restore_output(out, gains, bias)
        for index in self._others:
            out[:, self._starts[index] : self._starts[index + 1]] = self._multiply_alone(parts, index, flat, bias)
        return out if is_flat else out.view(*x.shape[:-1], out.shape[1])

    def _multiply_alone(self, parts: Sequence[LinearWeight], index: int, x: Tensor, bias: Tensor | None) -> Tensor:
        return parts[index].multiply(x, None if bias is None else bias[self._starts[index] : self._starts[index + 1]])
