"""A layer's eager call, straight to the CPU library.

Dispatching the op and checking all its operands takes as long as multiplying a small layer. So the op runs only the
first time that a layer meets these tensors, and whenever something may be tracing it.
"""

import functools

from torch import Tensor
from torch.jit import is_tracing
from torch.overrides import has_torch_function_unary

from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.cpu import takes_as_it_is
from vllm_mixedq.kernels.cpu_library import DTYPES, PROBLEM, Library, describe, failure
from vllm_mixedq.schemes.kernels import NATIVE_CPU

_library = functools.cache(Library)


def has_shortcut(job: ops.Multiplication) -> bool:
    return all(turn.kernel == NATIVE_CPU for turn in job.turns) and takes_as_it_is(job.weight, job.input)


class Shortcut:
    """It holds addresses and no tensors, and uses them only for tensors that are still there.

    Streaming a weight evicts the caches, so each object that a call touches costs a trip to memory.
    """

    __slots__ = "_checked", "_job"

    def __init__(self, description: str) -> None:
        # Layers of one shape share it.
        self._job = ops.Multiplication.parse(description)
        self._checked: tuple[tuple[object, ...], bytes] = (), b""

    def multiply(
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
        if type(x) is not Tensor or not x.is_cpu or has_torch_function_unary(x) or is_tracing():
            return ops.linear(x, codes, scales, zeros, global_scales, input_scale, bias, description)
        (num_tokens, cols), (x_stride, col_stride), dtype = x.shape, x.stride(), x.dtype
        identity = (
            (dtype, cols),
            (codes.data_ptr(), codes.nbytes, codes.dtype, scales.data_ptr(), scales.nbytes, scales.dtype),
            None if zeros is None else (zeros.data_ptr(), zeros.nbytes, zeros.dtype),
            None if global_scales is None else (global_scales.data_ptr(), global_scales.nbytes, global_scales.dtype),
            None if bias is None else (bias.data_ptr(), bias.nbytes, bias.dtype),
        )
        checked, weight = self._checked
        if identity != checked or col_stride != 1 or not num_tokens or x.requires_grad:
            out = ops.linear(x, codes, scales, zeros, global_scales, input_scale, bias, description)
            self._checked = identity, describe(job.weight_from(codes, scales, zeros, global_scales))
            return out
        out, code = x.new_empty(num_tokens, job.rows), DTYPES[dtype]
        pointers = x.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr(), 0, 0
        problem = PROBLEM.pack(*pointers, num_tokens, 1, 1, x_stride, job.rows, code, code, job.input is not None)
        library, config = _library(), job.turn_for(num_tokens).config
        if status := library.multiply(library.runtime(config[0] if config else None), weight, problem):
            raise failure(status)
        return out
