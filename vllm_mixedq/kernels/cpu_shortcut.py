"""A layer's eager call, straight to the CPU library.

Dispatching the op and checking all its operands takes as long as multiplying a small layer. So the op runs only the
first time that a layer meets these tensors, and whenever something may be tracing it.
"""

from typing import cast

import torch
from torch import Tensor

from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.cpu import CpuKernel, takes_as_it_is
from vllm_mixedq.kernels.cpu_library import DTYPES, PROBLEM, describe, failure
from vllm_mixedq.schemes.kernels import NATIVE_CPU


def has_shortcut(job: ops.Multiplication) -> bool:
    return all(turn.kernel == NATIVE_CPU for turn in job.turns) and takes_as_it_is(job.weight, job.input)


class Shortcut:
    """It holds addresses and no tensors, and uses them only for tensors that are still there."""

    def __init__(self, job: ops.Multiplication) -> None:
        self._job = job
        self._checked: tuple[list[object], bytes] = [], b""

    def __call__(
        self,
        x: Tensor,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        global_scales: Tensor | None,
        input_scale: Tensor | None,
        bias: Tensor | None,
        description: str,
    ) -> Tensor:
        job = self._job
        if (
            type(x) is not Tensor
            or not x.is_cpu
            or torch.overrides.has_torch_function_unary(x)
            or torch.jit.is_tracing()
        ):
            return ops.linear(x, codes, scales, zeros, global_scales, input_scale, bias, description)
        (num_tokens, cols), (x_stride, col_stride), dtype = x.shape, x.stride(), x.dtype
        identity: list[object] = [dtype, cols]
        for tensor in (codes, scales, zeros, global_scales, bias):
            identity.append(None if tensor is None else (tensor.data_ptr(), tensor.nbytes, tensor.dtype))
        checked, weight = self._checked
        if identity != checked or col_stride != 1 or not num_tokens or x.requires_grad:
            out = ops.linear(x, codes, scales, zeros, global_scales, input_scale, bias, description)
            self._checked = identity, describe(job.weight_from(codes, scales, zeros, global_scales))
            return out
        out, code = x.new_empty(num_tokens, job.rows), DTYPES[dtype]
        pointers = x.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr(), 0, 0
        problem = PROBLEM.pack(*pointers, num_tokens, 1, 1, x_stride, job.rows, code, code, job.input is not None)
        library, config = cast(CpuKernel, ops.kernel_named(NATIVE_CPU)).library, job.turn_for(num_tokens).config
        if status := library.multiply(library.runtime(config[0] if config else None), weight, problem):
            raise failure(status)
        return out
