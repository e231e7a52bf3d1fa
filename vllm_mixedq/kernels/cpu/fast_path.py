"""A layer's eager call on the CPU, which goes to the native library without the op.

Dispatching the op and checking all its operands takes as long as multiplying a small layer. So the op runs only the
first time that a layer meets these tensors, and whenever something may be tracing it.
"""

from torch import Tensor
from torch.jit import is_tracing
from torch.overrides import has_torch_function_unary

from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.cpu.kernel import supports_input_natively
from vllm_mixedq.kernels.cpu.library import DTYPES, PROBLEM, describe, failure, shared_library
from vllm_mixedq.schemes.kernel_support import NATIVE_CPU


def has_fast_path(spec: ops.OpSpec) -> bool:
    """Return whether the CPU library alone runs this spec, at every batch size."""
    return all(kernel_range.kernel == NATIVE_CPU for kernel_range in spec.ranges) and supports_input_natively(
        spec.weight, spec.input
    )


class FastPath:
    """One layer's cached description of its weight, reused while its tensors' addresses, sizes and dtypes match.

    It holds no tensors. Streaming a weight evicts the caches, so each object that a call touches costs a
    trip to memory.
    """

    __slots__ = "_checked", "_job"

    def __init__(self, description: str) -> None:
        # Layers of one shape share it.
        self._job = ops.OpSpec.parse(description)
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
        spec = self._job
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
            self._checked = identity, describe(spec.weight_from(codes, scales, zeros, global_scales))
            return out
        out, dtype_code = x.new_empty(num_tokens, spec.rows), DTYPES[dtype]
        problem = PROBLEM.pack(
            x.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
            0,  # no expert ids
            0,  # no pair scales
            num_tokens,
            1,  # pairs per row of x
            1,  # experts
            x_stride,
            spec.rows,  # the stride of out
            dtype_code,
            dtype_code,
            spec.input is not None,
        )
        library, config = shared_library(), spec.range_for(num_tokens).config
        if status := library.multiply(library.runtime(config[0] if config else None), weight, problem):
            raise failure(status)
        return out
