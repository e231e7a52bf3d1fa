"""The PyTorch reference: right on every device, and slow. The other kernels are tested against it."""

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import GroupedOperands, Kernel, Operands
from vllm_mixedq.numerics.inputs import rounded_input
from vllm_mixedq.numerics.stacks import expert_of
from vllm_mixedq.numerics.weights import decoded_slabs


class ReferenceKernel(Kernel):
    def multiply(self, operands: Operands) -> Tensor:
        x, weight, bias = operands.x, operands.weight, operands.bias
        rounded = rounded_input(x, operands.input, operands.input_scale)
        out = x.new_empty(len(x), weight.rows)
        for rows, values in decoded_slabs(weight):
            out[:, rows] = torch.nn.functional.linear(rounded, values, None if bias is None else bias[rows].float())
        return out

    def multiply_grouped(self, operands: GroupedOperands) -> None:
        x, ids = operands.x, operands.routing.expert_ids
        rounded = rounded_input(x, operands.input, operands.input_scale)
        for expert in ids[ids >= 0].unique().tolist():
            pairs = (ids == expert).nonzero()[:, 0]
            inputs = rounded[pairs // (len(ids) // len(x))]
            slabs = decoded_slabs(expert_of(operands.weight, expert))
            product = torch.cat([inputs @ values.T for _, values in slabs], dim=1)
            if operands.bias is not None:
                product += operands.bias[expert]
            if operands.pair_scales is not None:
                product *= operands.pair_scales[pairs, None]
            operands.out[pairs] = product.to(x.dtype)
