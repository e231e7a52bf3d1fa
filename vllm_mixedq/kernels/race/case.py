"""A problem that kernels are tried on, and made-up operands for it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import Config, Operands
from vllm_mixedq.numerics import codes, packing
from vllm_mixedq.numerics.weights import QuantizedWeight, in_groups, pack_zeros, slabs
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import WHOLE, InputScheme, WeightScheme, ceil_div
from vllm_mixedq.schemes.targets import Target

_GPU_BATCH_SIZES = (1, 4, 16, 32, 64, 256, 1024, 4096)
_CPU_BATCH_SIZES = (1, 16, 128)
# An output head is too wide for the largest batches, and never sees them.
_MAX_OUTPUTS = 1 << 28
_STORED_INPUT_SCALE = 2.0**-7


@dataclass(frozen=True)
class Case:
    """All that a kernel's choice can depend on, but the batch size. Layers that agree in this share one race."""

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

    def __str__(self) -> str:
        return f"{name_of(self.weight)} {self.rows}x{self.cols} with input {name_of(self.input)}"

    def batch_sizes(self, device: torch.device) -> tuple[int, ...]:
        sizes = _CPU_BATCH_SIZES if device.type == "cpu" else _GPU_BATCH_SIZES
        return tuple(size for size in sizes if size == 1 or size * self.rows <= _MAX_OUTPUTS)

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
