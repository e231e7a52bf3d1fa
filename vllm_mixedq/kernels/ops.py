"""The one custom op behind every quantized layer.

It is opaque to torch.compile, so whatever depends on the batch size is decided inside it, at each call.
"""

import functools
import importlib
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import Config, GroupedOperands, Kernel, Operands
from vllm_mixedq.numerics.packing import packed_length
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes import kernels
from vllm_mixedq.schemes.elements import Scale
from vllm_mixedq.schemes.names import name_of, parse_input, parse_weight
from vllm_mixedq.schemes.schema import InputScheme, WeightScheme, ceil_div
from vllm_mixedq.schemes.targets import Target, parse_target

_INPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SCALE_DTYPES = {Scale.FP32: (torch.float32,), Scale.HALF: _INPUT_DTYPES}


# Each is imported on first use: a CPU user never pays for importing Triton.
_OWN_KERNELS = {
    kernels.TRITON: ("triton.launch", "TritonKernel"),
    kernels.CUDA: ("cuda", "CudaKernel"),
    kernels.NATIVE_CPU: ("cpu", "CpuKernel"),
    kernels.REFERENCE: ("reference", "ReferenceKernel"),
}
_KERNELS: dict[str, Kernel] = {}


def kernel_named(name: str) -> Kernel:
    if name not in _KERNELS:
        module, kernel_class = _OWN_KERNELS[name]
        _KERNELS[name] = getattr(importlib.import_module(f"vllm_mixedq.kernels.{module}"), kernel_class)()
    return _KERNELS[name]


def add_kernel(name: str, kernel: Kernel) -> None:
    """Let the op run a kernel from elsewhere. The name has no spaces, colons or semicolons."""
    _KERNELS[name] = kernel


class Turn(NamedTuple):
    """A kernel's range of batch sizes: up to `max_tokens`, or with 0, all the rest."""

    kernel: str
    config: Config | None = None
    max_tokens: int = 0

    def __str__(self) -> str:
        return f"{self.kernel}:{','.join(map(str, self.config or ()))}:{self.max_tokens}"

    @staticmethod
    def parse(text: str) -> "Turn":
        kernel, config, max_tokens = text.split(":")
        return Turn(kernel, tuple(map(int, config.split(","))) if config else None, int(max_tokens))


@dataclass(frozen=True)
class Multiplication:
    """All of a multiplication but its tensors. It reaches the op as text, so a saved graph describes itself."""

    turns: tuple[Turn, ...]
    """Their kernels all read one layout."""
    weight: WeightScheme
    input: InputScheme | None
    target: Target
    rows: int
    cols: int
    block: tuple[int, int]
    batch_invariant: bool = False

    def __str__(self) -> str:
        words = ";".join(map(str, self.turns)), name_of(self.weight), name_of(self.input), self.target.name
        return " ".join(map(str, (*words, self.rows, self.cols, *self.block, int(self.batch_invariant))))

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Multiplication":
        turns, weight_name, input_name, target, *numbers = text.split()
        rows, cols, height, width, batch_invariant = map(int, numbers)
        weight = parse_weight(weight_name)
        assert weight is not None
        schemes = weight, parse_input(input_name), parse_target(target)
        return Multiplication(
            tuple(map(Turn.parse, turns.split(";"))), *schemes, rows, cols, (height, width), bool(batch_invariant)
        )

    @property
    def kernel(self) -> str:
        """The kernel that lays the weight out."""
        return self.turns[0].kernel

    def turn_for(self, num_tokens: int) -> Turn:
        for turn in self.turns:
            if num_tokens <= turn.max_tokens:
                break
        return turn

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
        """Kernels take raw pointers, so nothing that does not fit may reach one. A stack has `experts`, as `(E,)`."""
        x, weight = operands.x, operands.weight
        if x.dtype not in _INPUT_DTYPES or x.ndim != 2 or x.shape[1] != self.cols:
            raise ValueError(f"the input must be bf16, fp16 or fp32 [M, {self.cols}], not {x.dtype} {list(x.shape)}")
        device = x.device
        if self.kernel == kernels.NATIVE_CPU and not x.is_cpu:
            raise ValueError(f"the cpu kernel cannot run on {device}; quantize the layer on that device")
        wanted = self._layouts
        _require("codes", weight.codes, (*experts, *wanted.codes.shape), (torch.uint8,), device)
        scale_dtypes = _SCALE_DTYPES.get(self.weight.scale, (torch.uint8,))
        _require("scales", weight.scales, (*experts, *wanted.scales.shape), scale_dtypes, device)
        if operands.bias is not None:
            _require("bias", operands.bias, (*experts, self.rows), (x.dtype,), device)
        if wanted.zeros is not None:
            _require("zero points", weight.zeros, (*experts, *wanted.zeros.shape), (torch.uint8,), device)
        elif weight.zeros is not None:
            raise ValueError(f"{name_of(self.weight)} has no zero points")
        if self.weight.global_scale or weight.global_scales is not None:
            count = 0 if weight.global_scales is None else weight.global_scales.shape[-1]
            shape = *experts, count if count and self.rows % count == 0 else 1
            _require("global scales", weight.global_scales, shape, (torch.float32,), device)
        if operands.input_scale is not None or (self.input is not None and self.input.static):
            _require("input scale", operands.input_scale, (1,), (torch.float32,), device)


def _require(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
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
    job = Multiplication.parse(description)
    weight = job.weight_from(codes, scales, zeros, global_scales)
    turn = job.turn_for(x.shape[0])
    x = x if x.stride(-1) == 1 else x.contiguous()
    operands = Operands(x, weight, bias, job.input, input_scale, job.target, job.batch_invariant, turn.config)
    job.check(operands)
    return kernel_named(turn.kernel).multiply(operands) if x.shape[0] else x.new_empty(0, job.rows)


def _fake_linear(x: Tensor, *arguments: object) -> Tensor:
    return x.new_empty(x.shape[0], Multiplication.parse(str(arguments[-1])).rows)


# `torch.library.custom_op` would add about 30 microseconds to each call.
_LIBRARY = torch.library.Library("mixedq", "DEF")
_LIBRARY.define(
    "linear(Tensor x, Tensor codes, Tensor scales, Tensor? zeros, Tensor? global_scales, "
    "Tensor? input_scale, Tensor? bias, str description) -> Tensor"
)
_LIBRARY.impl("linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake("mixedq::linear", _fake_linear, lib=_LIBRARY)

linear = torch.ops.mixedq.linear.default
