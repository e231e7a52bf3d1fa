"""The custom op behind every quantized linear layer, and the spec that it shares with the grouped and lookup ops.

An op is opaque to torch.compile, so whatever depends on the batch size is decided inside it, at each call.
"""

import functools
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from vllm_mixedq.kernels.base import Bound, Config, GroupedOperands, Kernel, Operands
from vllm_mixedq.kernels.bound_calls import BoundCalls
from vllm_mixedq.numerics.packing import packed_length
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes import kernel_support
from vllm_mixedq.schemes.elements import Scale
from vllm_mixedq.schemes.names import name_of, parse_input, parse_weight
from vllm_mixedq.schemes.schema import ActivationScheme, WeightScheme, ceil_div
from vllm_mixedq.schemes.targets import Target, parse_target

_INPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SCALE_DTYPES = {Scale.FP32: (torch.float32,), Scale.HALF: _INPUT_DTYPES}


_KERNELS: dict[str, Kernel] = {}
_BOUND_CALLS: BoundCalls[Bound] = BoundCalls()


def kernel_named(name: str) -> Kernel:
    """Return this process's instance of a kernel."""
    if name not in _KERNELS:
        # Imported on first use, so that a CPU user never pays for importing Triton.
        _KERNELS[name] = pkgutil.resolve_name(kernel_support.KERNEL_SPECS[name].import_path)()
    return _KERNELS[name]


def add_kernel(name: str, kernel: Kernel) -> None:
    """Register a kernel that is not ours, so that the op can run it. The name has no spaces, colons or semicolons."""
    _KERNELS[name] = kernel


class KernelRange(NamedTuple):
    """A kernel's range of batch sizes: up to `max_tokens`, or with 0, all the rest."""

    kernel: str
    config: Config | None = None
    max_tokens: int = 0

    def __str__(self) -> str:
        return f"{self.kernel}:{','.join(map(str, self.config or ()))}:{self.max_tokens}"

    @staticmethod
    def parse(text: str) -> "KernelRange":
        kernel, config, max_tokens = text.split(":")
        return KernelRange(kernel, tuple(map(int, config.split(","))) if config else None, int(max_tokens))


@dataclass(frozen=True, kw_only=True)
class OpSpec:
    """An op's arguments other than its tensors. It reaches the op as text, so a saved graph describes itself."""

    ranges: tuple[KernelRange, ...]
    """The kernel for each batch size, in increasing order. They all read one layout."""
    weight: WeightScheme
    input: ActivationScheme | None
    target: Target
    rows: int
    cols: int
    block: tuple[int, int]
    batch_invariant: bool = False

    def __str__(self) -> str:
        words = ";".join(map(str, self.ranges)), name_of(self.weight), name_of(self.input), self.target.name
        return " ".join(map(str, (*words, self.rows, self.cols, *self.block, int(self.batch_invariant))))

    @staticmethod
    @functools.cache
    def parse(text: str) -> "OpSpec":
        ranges, weight_name, input_name, target, *numbers = text.split()
        rows, cols, height, width, batch_invariant = map(int, numbers)
        weight = parse_weight(weight_name)
        assert weight is not None
        return OpSpec(
            ranges=tuple(map(KernelRange.parse, ranges.split(";"))),
            weight=weight,
            input=parse_input(input_name),
            target=parse_target(target),
            rows=rows,
            cols=cols,
            block=(height, width),
            batch_invariant=bool(batch_invariant),
        )

    @staticmethod
    def for_weight(
        weight: QuantizedWeight,
        ranges: Iterable[KernelRange],
        *,
        input: ActivationScheme | None,
        target: Target,
        batch_invariant: bool = False,
    ) -> "OpSpec":
        """Return the spec that runs a matrix, or a stack of experts, on those kernels."""
        return OpSpec(
            ranges=tuple(ranges),
            weight=weight.scheme,
            input=input,
            target=target,
            rows=weight.rows,
            cols=weight.cols,
            block=weight.block,
            batch_invariant=batch_invariant,
        )

    @property
    def kernel(self) -> str:
        """The kernel that lays the weight out."""
        return self.ranges[0].kernel

    def range_for(self, num_tokens: int) -> KernelRange:
        for kernel_range in self.ranges:
            if num_tokens <= kernel_range.max_tokens:
                break
        return kernel_range

    def weight_from(
        self, codes: Tensor, scales: Tensor, zeros: Tensor | None, global_scales: Tensor | None
    ) -> QuantizedWeight:
        return QuantizedWeight(self.weight, self.rows, self.cols, self.block, codes, scales, zeros, global_scales)

    @functools.cached_property
    def _layouts(self) -> QuantizedWeight:
        """A weight with no values, as the kernel prepares it."""
        grid, bits = (ceil_div(self.rows, self.block[0]), ceil_div(self.cols, self.block[1])), self.weight.element.bits
        empty = functools.partial(torch.empty, dtype=torch.uint8, device="meta")
        scales = empty(grid, dtype=_SCALE_DTYPES.get(self.weight.scale, (torch.uint8,))[0])
        zeros = empty(grid[1], packed_length(grid[0], bits)) if self.weight.zero_point else None
        plain = self.weight_from(empty(self.rows, packed_length(self.cols, bits)), scales, zeros, None)
        return kernel_named(self.kernel).prepare(plain)

    def check(self, operands: Operands | GroupedOperands, experts: tuple[int, ...] = ()) -> None:
        """Raise unless the operands fit this spec, since kernels take raw pointers. A stack's `experts` is `(E,)`."""
        x, weight = operands.x, operands.weight
        if x.dtype not in _INPUT_DTYPES or x.ndim != 2 or x.shape[1] != self.cols:
            raise ValueError(f"the input must be bf16, fp16 or fp32 [M, {self.cols}], not {x.dtype} {list(x.shape)}")
        device = x.device
        if self.kernel == kernel_support.NATIVE_CPU and not x.is_cpu:
            raise ValueError(f"the cpu kernel cannot run on {device}; quantize the layer on that device")
        wanted = self._layouts
        require_tensor("codes", weight.codes, (*experts, *wanted.codes.shape), (torch.uint8,), device)
        scale_dtypes = _SCALE_DTYPES.get(self.weight.scale, (torch.uint8,))
        require_tensor("scales", weight.scales, (*experts, *wanted.scales.shape), scale_dtypes, device)
        if operands.bias is not None:
            require_tensor("bias", operands.bias, (*experts, self.rows), (x.dtype,), device)
        if wanted.zeros is not None:
            require_tensor("zero points", weight.zeros, (*experts, *wanted.zeros.shape), (torch.uint8,), device)
        elif weight.zeros is not None:
            raise ValueError(f"{name_of(self.weight)} has no zero points")
        if self.weight.global_scale or weight.global_scales is not None:
            count = 0 if weight.global_scales is None else weight.global_scales.shape[-1]
            shape = *experts, count if count and self.rows % count == 0 else 1
            require_tensor("global scales", weight.global_scales, shape, (torch.float32,), device)
        if operands.input_scale is not None or (self.input is not None and self.input.static):
            require_tensor("input scale", operands.input_scale, (1,), (torch.float32,), device)


def require_tensor(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    """Raise unless the tensor is contiguous, with this shape and device and one of these dtypes."""
    if tensor is None or not (
        tensor.shape == shape and tensor.dtype in dtypes and tensor.device == device and tensor.is_contiguous()
    ):
        found = "nothing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"the {name} must be contiguous {dtypes[0]} {list(shape)} on {device}, not {found}")


def _linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    global_scales: Tensor | None,
    input_scale: Tensor | None,
    bias: Tensor | None,
    description: str,
) -> Tensor:
    spec = OpSpec.parse(description)
    num_tokens = x.shape[0]
    kernel_range = spec.range_for(num_tokens)
    kernel = kernel_named(kernel_range.kernel)
    x = x if x.stride()[-1] == 1 else x.contiguous()
    tensors = x, codes, scales, zeros, global_scales, input_scale, bias
    if kernel.binds and num_tokens:
        bound, addresses = _BOUND_CALLS.find((description, kernel), tensors, _bind, spec, kernel_range, tensors)
        if bound is not None:
            return bound(x, bias, addresses)
    operands = _checked_operands(spec, kernel_range, tensors)
    return kernel.multiply(operands) if num_tokens else x.new_empty(0, spec.rows)


def _checked_operands(spec: OpSpec, kernel_range: KernelRange, tensors: tuple[Any, ...]) -> Operands:
    x, codes, scales, zeros, global_scales, input_scale, bias = tensors
    weight = spec.weight_from(codes, scales, zeros, global_scales)
    operands = Operands(
        x=x,
        weight=weight,
        bias=bias,
        input=spec.input,
        input_scale=input_scale,
        target=spec.target,
        batch_invariant=spec.batch_invariant,
        config=kernel_range.config,
    )
    spec.check(operands)
    return operands


def _bind(spec: OpSpec, kernel_range: KernelRange, tensors: tuple[Any, ...]) -> Bound | None:
    return kernel_named(kernel_range.kernel).bind(_checked_operands(spec, kernel_range, tensors))


def _fake_linear(x: Tensor, *arguments: object) -> Tensor:
    return x.new_empty(x.shape[0], OpSpec.parse(str(arguments[-1])).rows)


# `torch.library.custom_op` would add about 30 microseconds to each call.
_LIBRARY = torch.library.Library("mixedq", "DEF")
_LIBRARY.define(
    "linear(Tensor x, Tensor codes, Tensor scales, Tensor? zeros, Tensor? global_scales, "
    "Tensor? input_scale, Tensor? bias, str description) -> Tensor"
)
_LIBRARY.impl("linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake("mixedq::linear", _fake_linear, lib=_LIBRARY)

linear = torch.ops.mixedq.linear.default


def may_skip_dispatch(x: Tensor) -> bool:
    """Return whether an op's body can be called directly, since no tracer, mode or tensor subclass needs to see it."""
    is_plain = type(x) is Tensor and not (x.is_meta or x.requires_grad or has_torch_function_unary(x))
    return is_plain and not (is_in_torch_dispatch_mode() or torch.jit.is_tracing())


def eager_linear(x: Tensor, *arguments: Any) -> Tensor:
    """Return what `linear` does, bypassing the dispatcher where nothing needs it."""
    return (_linear if may_skip_dispatch(x) else linear)(x, *arguments)
