"""Tuning cases: the multiplications that kernels are tried on, with random operands for them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import Config, Kernel, Operands
from vllm_mixedq.kernels.ops import kernel_named
from vllm_mixedq.numerics import codes, packing, sharding
from vllm_mixedq.numerics.stacks import map_tensors
from vllm_mixedq.numerics.weights import QuantizedWeight, in_groups, pack_zeros, slabs
from vllm_mixedq.schemes.kernel_support import REFERENCE
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import WHOLE, ActivationScheme, WeightScheme, ceil_div
from vllm_mixedq.schemes.targets import Target

_GPU_BATCH_SIZES = (1, 4, 16, 32, 64, 256, 1024, 4096)
_CPU_BATCH_SIZES = (1, 16, 128)
# An output head is too wide for the largest batches, and never sees them.
_MAX_OUTPUTS = 1 << 28
# Kernels take another path above 256 tokens, which even such a head must be checked on.
_LARGE_BATCH = 272
_STORED_INPUT_SCALE = 2.0**-7
# On a CPU, a sample weight repeats after about this many rows, or this many blocks of rows. Both are odd, so that a
# kernel that is off by whole tiles or panels does not land on equal rows.
_PERIOD_ROWS, _MIN_PERIOD_BLOCKS = 509, 7


PLAIN_LAYOUT = "plain"
"""Codes and scales as `numerics` leaves them."""


class Prepared(NamedTuple):
    """A candidate with its weight laid out, ready to be called."""

    multiply: Callable[[Tensor, Tensor | None], Tensor]
    """Takes the input and the bias."""
    layout: str
    """Candidates with the same layout can share one copy of a weight, and be dispatched by batch size."""
    look_up: Callable[[Tensor], Tensor] | None = None
    """Takes row numbers. Only an embedding has it."""


def scratch_copy(weight: QuantizedWeight) -> QuantizedWeight:
    return map_tensors(weight, Tensor.clone)


class TuningCase(ABC):
    """Everything but the batch size that the choice of a kernel can depend on.

    Layers with equal cases are autotuned once.
    """

    batch_invariant: bool
    tolerance = 1.0
    """A multiplier on the bounds of the check's RMS and peak errors."""

    @abstractmethod
    def signature(self) -> dict[str, Any]:
        """Return the fields that identify it in the timing table."""

    @abstractmethod
    def batch_sizes(self, device: torch.device) -> tuple[int, ...]: ...

    @abstractmethod
    def sample_weight(self, device: torch.device) -> Any: ...

    @abstractmethod
    def sample_input(self, num_tokens: int, device: torch.device) -> Tensor: ...

    @abstractmethod
    def sample_bias(self, device: torch.device) -> Tensor | None: ...

    @abstractmethod
    def with_16_bit_input(self) -> "TuningCase":
        """Return the same case with no activation quantization."""

    @abstractmethod
    def prepared(self, kernel: Kernel, name: str, weight: Any, config: Config | None) -> Prepared:
        """Return the multiplication by a sample weight, laid out for one of our kernels."""

    def reference_output(self, weight: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        """Return what the reference kernel gives for the sample weight and the sample bias."""
        return self.prepared(kernel_named(REFERENCE), REFERENCE, weight, None).multiply(x, bias)

    def configs(self, kernel: Kernel, weight: Any, num_tokens: int) -> list[Config]:
        """Return the launch configurations worth timing, given a sample weight."""
        return []

    def sample_row_numbers(self, num_tokens: int, device: torch.device) -> Tensor:
        """Return the ids to look up, if the case is an embedding's."""
        raise NotImplementedError(f"{self} is not looked up")

    @property
    def has_fusable_input(self) -> bool:
        """Whether a compiled model could quantize the input in the op that makes it."""
        return False

    def copy_of(self, weight: Any) -> Any:
        """Return a copy of a sample weight, which a candidate may overwrite."""
        return scratch_copy(weight)

    def bytes_of(self, weight: Any) -> int:
        """Return the size of a sample weight's codes."""
        return weight.codes.nbytes


@dataclass(frozen=True, kw_only=True)
class GemmCase(TuningCase):
    """The GEMM of a linear layer or an embedding, on one rank."""

    weight: WeightScheme
    input: ActivationScheme | None
    target: Target
    dtype: torch.dtype
    rows: int
    cols: int
    block: tuple[int, int]
    has_input_scale: bool = False
    num_global_scales: int = 0
    batch_invariant: bool = False
    is_looked_up: bool = False
    has_bias: bool = False
    """It is part of the case because a JIT compiles another binary for a bias, as for each dtype of the scales."""
    scale_dtype: torch.dtype | None = None
    """The dtype of a checkpoint's group scales, where it is not the bfloat16 that our quantizer gives."""
    allows_16_bit_input: bool = False
    """The recipe did not ask for quantized activations, so weight-only kernels are candidates too."""
    source: str | None = None
    """The checkpoint's `quant_method`, if the weight is as stored. vLLM's order of kernels can depend on it."""

    def __str__(self) -> str:
        return f"{name_of(self.weight)} {self.rows}x{self.cols} with input {name_of(self.input)}"

    def signature(self) -> dict[str, Any]:
        return {
            "weight": name_of(self.weight).removesuffix("_hadamard"),
            "input": name_of(self.input),
            "dtype": str(self.dtype).removeprefix("torch."),
            "shape": [self.rows, self.cols],
            "block": list(self.block),
            "stored_input_scale": self.has_input_scale,
            "global_scales": self.num_global_scales,
            "batch_invariant": self.batch_invariant,
            "bias": self.has_bias,
            "scale_dtype": self.scale_dtype and str(self.scale_dtype).removeprefix("torch."),
            # A head of the same shape has not had its lookups checked.
            **({"looked_up": True} if self.is_looked_up else {}),
        }

    @property
    def has_fusable_input(self) -> bool:
        return self.input is not None

    def with_16_bit_input(self) -> "GemmCase":
        return replace(self, input=None, has_input_scale=False)

    def batch_sizes(self, device: torch.device, rows_per_token: int = 1) -> tuple[int, ...]:
        """Return the batch sizes to check and time."""
        sizes = _CPU_BATCH_SIZES if device.type == "cpu" else _GPU_BATCH_SIZES
        fitting = tuple(size for size in sizes if size == 1 or size * rows_per_token * self.rows <= _MAX_OUTPUTS)
        is_cut_short = rows_per_token == 1 and fitting[-1] < _LARGE_BATCH < sizes[-1]
        return (*fitting, _LARGE_BATCH) if is_cut_short else fitting

    def prepared(self, kernel: Kernel, name: str, weight: QuantizedWeight, config: Config | None) -> Prepared:
        ready = kernel.prepare(weight)
        operands = self.operands(torch.empty(0, device=weight.codes.device), ready, None, config)
        layout = PLAIN_LAYOUT if ready is weight else name
        look_up = functools.partial(kernel.look_up, ready) if self.is_looked_up else None
        return Prepared(lambda x, bias: kernel.multiply(operands._replace(x=x, bias=bias)), layout, look_up)

    def reference_output(self, weight: QuantizedWeight, x: Tensor, bias: Tensor | None) -> Tensor:
        period = self._period(x.device)
        out = super().reference_output(
            sharding.take_rows(weight, 0, period), x, None if bias is None else bias[:period]
        )
        return _repeated(out, self.rows, dim=1)

    def _period(self, device: torch.device) -> int:
        """Return the number of rows after which the sample weight and bias repeat.

        On a CPU, drawing and dequantizing every row would take most of a first start.
        """
        if device.type != "cpu" or self.num_global_scales > 1:
            return self.rows
        height = self.block[0] if self.block[0] < self.rows else 1
        return min(self.rows, height * max(_MIN_PERIOD_BLOCKS, (_PERIOD_ROWS // height) | 1))

    def configs(self, kernel: Kernel, weight: QuantizedWeight, num_tokens: int) -> list[Config]:
        x = self.sample_input(num_tokens, weight.codes.device)
        return kernel.configs(self.operands(x, kernel.prepare(weight), None))

    def operands(
        self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, config: Config | None = None
    ) -> Operands:
        input_scale = self.sample_input_scale(x.device)
        return Operands(
            x=x,
            weight=weight,
            bias=bias,
            input=self.input,
            input_scale=input_scale,
            target=self.target,
            batch_invariant=self.batch_invariant,
            config=config,
        )

    def sample_weight(self, device: torch.device) -> QuantizedWeight:
        """Return random codes under scales that vary fourfold, so that reading a wrong scale shows."""
        scheme, element = self.weight, self.weight.element
        generator = torch.Generator(device).manual_seed(0)
        period, num_block_rows = self._period(device), ceil_div(self.rows, self.block[0])
        grid = ceil_div(period, self.block[0]), ceil_div(self.cols, self.block[1])
        packed = torch.empty(period, packing.packed_length(self.cols, element.bits), dtype=torch.uint8, device=device)
        for rows in slabs(period, self.cols, device):
            values = _uniform(generator, -element.largest - 1, element.largest + 1, rows.stop - rows.start, self.cols)
            packed[rows] = packing.pack(codes.encode(element, values), element.bits)
        # This size gives outputs near one, which no dtype overflows.
        size = 1 / (element.largest * self.cols**0.5)
        global_scales = None
        if scheme.global_scale:
            global_scales, size = size / 100 * _uniform(generator, 0.5, 2, self.num_global_scales), 100
        scales = size * _uniform(generator, 0.5, 2, *grid)
        scales = scales.to(self.scale_dtype) if self.scale_dtype else codes.encode_scales(scheme.scale, scales)
        zeros = _uniform(generator, 0, 1 << element.bits, *grid).to(torch.uint8) if scheme.zero_point else None
        return QuantizedWeight(
            scheme=scheme,
            rows=self.rows,
            cols=self.cols,
            block=self.block,
            codes=_repeated(packed, self.rows),
            scales=_repeated(scales, num_block_rows),
            zeros=None if zeros is None else pack_zeros(_repeated(zeros, num_block_rows), scheme),
            global_scales=global_scales,
        )

    def sample_input_scale(self, device: torch.device) -> Tensor | None:
        return (
            torch.full((1,), _STORED_INPUT_SCALE, dtype=torch.float32, device=device) if self.has_input_scale else None
        )

    def sample_input(self, num_tokens: int, device: torch.device) -> Tensor:
        """Return an input that its scheme holds exactly, so that kernels that break ties differently still agree."""
        generator = torch.Generator(device).manual_seed(num_tokens)
        values = _uniform(generator, -1, 1, num_tokens, self.cols)
        if self.input is None:
            return values.to(self.dtype)
        max_code = self.input.element.largest
        groups = in_groups(
            codes.round_to(self.input.element, values * max_code),
            self.cols if self.input.group == WHOLE else self.input.group,
        )
        groups[..., 0] = max_code
        if self.input.static:
            return (groups.flatten(1) * _STORED_INPUT_SCALE).to(self.dtype)
        step = 2.0 ** -int(max_code).bit_length()
        scales = step * _uniform(generator, 0, 3, *groups.shape[:2], 1).floor().exp2()
        return (groups * scales).flatten(1)[:, : self.cols].to(self.dtype).contiguous()

    def sample_row_numbers(self, num_tokens: int, device: torch.device) -> Tensor:
        """Return rows that are spread from the last, which can lie in a partial tile, to the first."""
        steps = torch.arange(num_tokens, device=device)
        return (self.rows - 1) - steps * (self.rows - 1) // max(1, num_tokens - 1)

    def sample_bias(self, device: torch.device) -> Tensor | None:
        if not self.has_bias:
            return None
        bias = _uniform(torch.Generator(device).manual_seed(1), -1, 1, self._period(device))
        return _repeated(bias.to(self.dtype), self.rows)


def _repeated(tensor: Tensor, length: int, dim: int = 0) -> Tensor:
    """Return the tensor repeated along `dim`, and cut to `length`."""
    count, rest = divmod(length, tensor.shape[dim])
    return tensor if (count, rest) == (1, 0) else torch.cat([*[tensor] * count, tensor.narrow(dim, 0, rest)], dim)


def _uniform(generator: torch.Generator, low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=generator.device).uniform_(low, high, generator=generator)
