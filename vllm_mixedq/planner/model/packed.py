"""Weights that stay small while a whole model runs, on whichever device has room for them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from vllm_mixedq.kernels.layers.packed_weight import PackedWeight
from vllm_mixedq.kernels.machine import detect_target, machine_for
from vllm_mixedq.kernels.ops import KernelRange, OpSpec
from vllm_mixedq.numerics.weights import QuantizedWeight, slabs
from vllm_mixedq.schemes.kernel_support import GemmSpec, Machine, choose_kernel


def pack(weight: QuantizedWeight) -> PackedWeight:
    """Return a weight in the layout of our first kernel that runs it on its device, with unquantized activations."""
    machine = _machine_of(weight.codes.device)
    kernel, _ = choose_kernel(GemmSpec(weight=weight.scheme, input=None, cols=weight.cols), machine)
    return PackedWeight(weight, OpSpec.for_weight(weight, [KernelRange(kernel)], input=None, target=machine.target))


@functools.cache
def _machine_of(device: torch.device) -> Machine:
    return machine_for(detect_target(device.type, device.index or 0), None)


class CompactWeight(Tensor):
    """A matrix that looks like a plain tensor on the model's device, and is held in fewer bits, or elsewhere.

    Multiplying by it and looking up its rows send the activations to the weight. Anything else dequantizes it first.
    """

    held: PackedWeight

    @staticmethod
    def __new__(cls, held: PackedWeight, cols: int, dtype: torch.dtype, device: torch.device) -> "CompactWeight":
        weight = Tensor._make_wrapper_subclass(cls, (held.rows, cols), dtype=dtype, device=device)
        weight.held = held
        return weight

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (functional.linear, functional.embedding) and isinstance(weight := args[1], cls):
            if function is functional.embedding:
                return weight._look_up(args[0])
            return weight._multiply(args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._dequantize, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _dequantize(self) -> Tensor:
        return self.held.dequantize().to(self.device, self.dtype)

    def _look_up(self, ids: Tensor) -> Tensor:
        return self.held.look_up(ids.to(self.held.get_parameter("weight").device)).to(self.device, self.dtype)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        held = self.held
        values = held._parameters["weight"]
        # Not every CPU is quick at 16-bit arithmetic.
        there = x.to(values.device, torch.float32 if values.is_cpu else x.dtype)
        if held.spec is not None or values.dtype == there.dtype:
            y = held.multiply(there, None)
        else:
            parts = (values[rows].to(there.dtype) for rows in slabs(held.rows, values.shape[1], values.device))
            y = torch.cat([functional.linear(there, part) for part in parts], -1)
        y = y.to(x.device, x.dtype)
        return y if bias is None else y + bias
