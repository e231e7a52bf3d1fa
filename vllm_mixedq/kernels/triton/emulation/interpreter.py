"""Run a Triton kernel on CPU tensors, with the GPU's FP8 and bf16 rounding and with every access checked.

Triton's own interpreter rounds to those types wrongly, multiplies bf16 as raw bits, and works only if it
was chosen before Triton was imported. The corrections hold for one launch, so compiled kernels are untouched.
"""

import contextlib
import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from vllm_mixedq.kernels.triton.emulation import ptx
from vllm_mixedq.numerics import codes, packing
from vllm_mixedq.schemes.elements import E2M1, Scale

# The types that NumPy lacks. The interpreter keeps them as unsigned integers.
_TORCH_DTYPES = {
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
}
_BUILDER = interpreter.interpreter_builder
_PLAIN_BINARY_OP = _BUILDER.binary_op
_PLAIN_PATCH_TENSOR_CLASS = interpreter._patch_lang_tensor
_INTERPRETER_LOCK = threading.Lock()
# These change no value where launches run one after another, with no cache.
_SCHEDULING_PTX = ("prefetch.", "griddepcontrol.")


def interpret(function: JITFunction, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    """Run one launch of a Triton kernel on CPU tensors."""
    values = [value.base if isinstance(value, TensorDescriptor) else value for value in arguments.values()]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    with _INTERPRETER_LOCK, _corrections(tensors), np.errstate(all="ignore"):
        # Under inference mode, the interpreter's copying of results back onto themselves is refused.
        detached = {name: _detached(value) for name, value in arguments.items()}
        _interpreted(function.fn).run(grid=grid, warmup=False, **detached)


def _detached(value: Any) -> Any:
    if isinstance(value, TensorDescriptor):
        return dataclasses.replace(value, base=value.base.data)
    return value.data if isinstance(value, torch.Tensor) else value


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function)


def _call_device_function(function: JITFunction, *arguments: Any, **keywords: Any) -> Any:
    return _interpreted(function.fn).rewrite()(*arguments, **keywords)


@contextlib.contextmanager
def _corrections(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Patch the interpreter, inside this block, to round as a GPU does and to stay within `tensors`."""
    load, store = _BUILDER.create_masked_load, _BUILDER.create_masked_store
    extents = [_extent(tensor) for tensor in tensors]

    def checked_load(pointers: Any, mask: Any, *rest: Any, **keywords: Any) -> Any:
        _check_access(pointers, mask, extents)
        return load(pointers, mask, *rest, **keywords)

    def checked_store(pointers: Any, values: Any, mask: Any, *rest: Any, **keywords: Any) -> Any:
        _check_access(pointers, mask, extents)
        return store(pointers, values, mask, *rest, **keywords)

    replacements: dict[str, Any] = {
        "cast_impl": _cast,
        "create_fp_to_fp": lambda source, dtype, rounding: _cast(source, dtype),
        "binary_op": _binary_op,
        "create_clampf": _clamp,
        "create_dot": _dot,
        "create_dot_scaled": _dot_scaled,
        "create_fma": _fma,
        "create_inline_asm": _inline_asm,
        "create_masked_load": checked_load,
        "create_masked_store": checked_store,
    }
    # Triton's library functions see the language as `core`, which a launch patches only if it is imported so.
    scope = interpreter._patch_lang(tl.standard.zeros.fn)
    try:
        with (
            mock.patch.multiple(_BUILDER, create=True, **replacements),
            mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor_class),
            mock.patch.object(JITFunction, "__call__", _call_device_function),
        ):
            yield
    finally:
        scope.restore()


def _patch_tensor_class(tensor_class: type, scope: Any) -> None:
    _PLAIN_PATCH_TENSOR_CLASS(tensor_class, scope)
    # Triton 3.6 reads a loop's bound in a way that new NumPy releases refuse.
    scope.set_attr(tensor_class, "__index__", lambda tensor: int(tensor.handle.data.item()))


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize


def _check_access(pointers: Any, mask: Any, extents: list[tuple[int, int]]) -> None:
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size:
        lowest, highest = int(addresses.min()), int(addresses.max())
        if not any(first <= lowest and highest <= last for first, last in extents):
            raise IndexError("a Triton kernel reached outside its tensors")


def _values(handle: Any) -> np.ndarray:
    dtype = _TORCH_DTYPES.get(handle.dtype.scalar)
    if dtype is None:
        return handle.data
    return torch.from_numpy(np.array(handle.data, order="C")).view(dtype).float().numpy()


def _cast(source: Any, dtype: Any) -> Any:
    values, scalar = _values(source), dtype.scalar
    stored = interpreter._get_np_dtype(scalar)
    narrow = _TORCH_DTYPES.get(scalar)
    if narrow is None:
        return interpreter.TensorHandle(values.astype(stored), scalar)
    wide = torch.from_numpy(np.array(values, dtype=np.float32, order="C"))
    if scalar.is_fp8():
        wide = wide.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    bits = wide.to(narrow).view(torch.uint8 if scalar.is_fp8() else torch.uint16)
    return interpreter.TensorHandle(bits.numpy(), scalar)


def _clamp(values: Any, low: Any, high: Any, propagate_nan: Any) -> Any:
    larger, smaller = (np.maximum, np.minimum) if propagate_nan == tl.PropagateNan.ALL else (np.fmax, np.fmin)
    return interpreter.TensorHandle(smaller(larger(values.data, low.data), high.data), values.dtype.scalar)


def _dot(left: Any, right: Any, total: Any, *_: Any) -> Any:
    product = _values(left).astype(np.float64) @ _values(right).astype(np.float64)
    return interpreter.TensorHandle((product + total.data).astype(total.data.dtype), total.dtype.scalar)


def _binary_op(left: Any, right: Any, operation: Callable[..., np.ndarray]) -> Any:
    if left.dtype.scalar != tl.bfloat16:
        return _PLAIN_BINARY_OP(left, right, operation)
    result = operation(_values(left), _values(right))
    if result.dtype == bool:
        return interpreter.TensorHandle(result, tl.int1)
    return _cast(interpreter.TensorHandle(result, tl.float32), tl.bfloat16)


def _fma(left: Any, right: Any, addend: Any) -> Any:
    exact = left.data.astype(np.float64) * right.data + addend.data
    return interpreter.TensorHandle(exact.astype(addend.data.dtype), addend.dtype.scalar)


def _dot_scaled(left: Any, left_scales: Any, _: Any, right: Any, right_scales: Any, *rest: Any) -> Any:
    columns = interpreter.TensorHandle(right.data.T, right.dtype)
    product = _block_scaled(left, left_scales) @ _block_scaled(columns, right_scales).T
    return interpreter.TensorHandle((product + rest[-1].data).astype(np.float32), tl.float32)


def _block_scaled(rows: Any, scales: Any) -> np.ndarray:
    values = _values(rows)
    if rows.dtype.scalar == tl.uint8:
        values = codes.decode(E2M1, packing.unpack(torch.tensor(values), 4, 2 * values.shape[1])).numpy()
    kind = Scale.UE8M0 if scales.dtype.scalar == tl.uint8 else Scale.E4M3
    factors = codes.decode_scales(kind, torch.tensor(scales.data)).double().numpy()
    return values * factors.repeat(values.shape[1] // factors.shape[1], axis=1)


def _inline_asm(text: str, _: str, operands: list[Any], result_types: list[Any], is_pure: bool, pack: int) -> Any:
    scalar = result_types[0].scalar
    if text.startswith(_SCHEDULING_PTX):
        return types.SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(np.zeros(1, np.int32), scalar))
    operand = operands[0]
    assert all(pack * each.data.itemsize == 4 for each in operands), "an operand fills one register"
    width = max(1, pack * scalar.primitive_bitwidth // 32)
    words = [np.ascontiguousarray(each.data).reshape(-1).view(np.uint32) for each in operands]
    registers = ptx.execute(text, words, num_results=width * len(result_types))

    def result(index: int) -> Any:
        values = np.stack(registers[index * width : (index + 1) * width], axis=1)
        return interpreter.TensorHandle(
            values.view(interpreter._get_np_dtype(scalar)).reshape(operand.data.shape), scalar
        )

    return types.SimpleNamespace(get_result=result)
