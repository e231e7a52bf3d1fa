"""The PyTorch reference: right on every device, and slow. The other kernels are tested against it."""

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import Kernel, Operands
from vllm_mixedq.numerics.inputs import rounded_input
from vllm_mixedq.numerics.weights import decoded_slabs


class ReferenceKernel(Kernel):
    def multiply(self, operands: Operands) -> Tensor:
        x, weight, bias = operands.x, operands.weight, operands.bias
        rounded = rounded_input(x, operands.input, operands.input_scale)
        out = x.new_empty(len(x), weight.rows)
        for rows, values in decoded_slabs(weight):
            out[:, rows] = torch.nn.functional.linear(rounded, values, None if bias is None else bias[rows].float())
        return out
