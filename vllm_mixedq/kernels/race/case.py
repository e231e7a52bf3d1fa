"""A problem that kernels are tried on, and made-up operands for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import Config, Kernel, Operands
from vllm_mixedq.numerics import codes, packing
from vllm_mixedq.numerics.stacks import map_tensors
from vllm_mixedq.numerics.weights import QuantizedWeight, in_groups, pack_zeros, slabs
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import WHOLE, InputScheme, WeightScheme, ceil_div
from vllm_mixedq.schemes.targets import Target

_GPU_BATCH_SIZES = (1, 4, 16, 32, 64, 256, 1024, 4096)
_CPU_BATCH_SIZES = (1, 16, 128)
# An output head is too wide for the largest batches, and never sees them.
_MAX_OUTPUTS = 1 << 28
_STORED_INPUT_SCALE = 2.0**-7


PLAIN_LAYOUT = "plain"
"""Codes and scales as `numerics` leaves them."""


class Prepared(NamedTuple):
    multiply: Callable[[Tensor, Tensor | None], Tensor]
    """Takes the input and the bias."""
    layout: str
    """Candidates with the same layout can take turns on one copy of a weight."""


def scratch_copy(weight: QuantizedWeight) -> QuantizedWeight:
    return map_tensors(weight, Tensor.clone)


class Problem(ABC):
    """All that a kernel's choice can depend on, but the batch size. Layers that agree in this share one race."""

    batch_invariant: bool
    tolerance = 1.0
    """How many times the usual error a sound kernel can show."""

    @abstractmethod
    def signature(self) -> dict[str, Any]:
        """Return its part of a timing's signature."""

    @abstractmethod
    def batch_sizes(self, device: torch.device) -> tuple[int, ...]: ...

    @abstractmethod
    def sample_weight(self, device: torch.device) -> Any: ...

    @abstractmethod
    def sample_input(self, num_tokens: int, device: torch.device) -> Tensor: ...

    @abstractmethod
    def sample_bias(self, device: torch.device) -> Tensor | None: ...

    @abstractmethod
    def prepared(self, kernel: Kernel, name: str, weight: Any, config: Config | None) -> Prepared:
        """Make a sample weight ready for one of our kernels."""

    def configs(self, kernel: Kernel, weight: Any, num_tokens: int) -> list[Config]:
        """Return the launch configurations worth timing, given a sample weight."""
        return []

    def copy_of(self, weight: Any) -> Any:
        return scratch_copy(weight)

    def bytes_of(self, weight: Any) -> int:
        return weight.codes.nbytes


@dataclass(frozen=True)
class Case(Problem):
    """A dense multiplication."""

    weight: WeightScheme
    input: InputScheme | None
    target: Target
    dtype: torch.dtype
    rows: int
    cols: int
    block: tuple[int, int]
    has_input_scale: bool = False
    num_global_scales: int = 0
    batch_invariant: bool = False
    is_looked_up: bool = False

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
        }

    def batch_sizes(self, device: torch.device, rows_a_token: int = 1) -> tuple[int, ...]:
        sizes = _CPU_BATCH_SIZES if device.type == "cpu" else _GPU_BATCH_SIZES
        return tuple(size for size in sizes if size == 1 or size * rows_a_token * self.rows <= _MAX_OUTPUTS)

    def prepared(self, kernel: Kernel, name: str, weight: QuantizedWeight, config: Config | None) -> Prepared:
        ready = kernel.prepare(weight)
        operands = self.operands(torch.empty(0, device=weight.codes.device), ready, None, config)
        layout = PLAIN_LAYOUT if ready is weight else name
        return Prepared(lambda x, bias: kernel.multiply(operands._replace(x=x, bias=bias)), layout)

    def configs(self, kernel: Kernel, weight: QuantizedWeight, num_tokens: int) -> list[Config]:
        x = self.sample_input(num_tokens, weight.codes.device)
        return kernel.configs(self.operands(x, kernel.prepare(weight), None))

    def operands(
        self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, config: Config | None = None
    ) -> Operands:
        input_scale = self.sample_input_scale(x.device)
        return Operands(x, weight, bias, self.input, input_scale, self.target, self.batch_invariant, config)

    def sample_weight(self, device: torch.device) -> QuantizedWeight:
        """Return random codes under scales that vary fourfold, so that reading a wrong one shows."""
        scheme, element = self.weight, self.weight.element
        generator = torch.Generator(device).manual_seed(0)
        grid = ceil_div(self.rows, self.block[0]), ceil_div(self.cols, self.block[1])
        packed = torch.empty(
            self.rows, packing.packed_length(self.cols, element.bits), dtype=torch.uint8, device=device
        )
        for rows in slabs(self.rows, self.cols, device):
            values = _uniform(generator, -element.largest - 1, element.largest + 1, rows.stop - rows.start, self.cols)
            packed[rows] = packing.pack(codes.encode(element, values), element.bits)
        # This size gives outputs near one, which no dtype overflows.
        size = 1 / (element.largest * self.cols**0.5)
        global_scales = None
        if scheme.global_scale:
            global_scales, size = size / 100 * _uniform(generator, 0.5, 2, self.num_global_scales), 100
        scales = codes.encode_scales(scheme.scale, size * _uniform(generator, 0.5, 2, *grid))
        zeros = _uniform(generator, 0, 1 << element.bits, *grid).to(torch.uint8) if scheme.zero_point else None
        return QuantizedWeight(
            scheme, self.rows, self.cols, self.block, packed, scales, pack_zeros(zeros, scheme), global_scales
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
        top = self.input.element.largest
        groups = in_groups(
            codes.round_to(self.input.element, values * top),
            self.cols if self.input.group == WHOLE else self.input.group,
        )
        groups[..., 0] = top
        if self.input.static:
            return (groups.flatten(1) * _STORED_INPUT_SCALE).to(self.dtype)
        step = 2.0 ** -int(top).bit_length()
        scales = step * _uniform(generator, 0, 3, *groups.shape[:2], 1).floor().exp2()
        return (groups * scales).flatten(1)[:, : self.cols].to(self.dtype).contiguous()

    def sample_bias(self, device: torch.device) -> Tensor:
        return _uniform(torch.Generator(device).manual_seed(1), -1, 1, self.rows).to(self.dtype)


def _uniform(generator: torch.Generator, low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=generator.device).uniform_(low, high, generator=generator)
