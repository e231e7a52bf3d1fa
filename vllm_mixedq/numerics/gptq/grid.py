"""The values that a scheme can give a weight, and the scales that are worth trying for a group of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.numerics import codes, packing
from vllm_mixedq.numerics.quantizer import Blocks, qmax_of
from vllm_mixedq.numerics.weights import QuantizedWeight, in_groups, pack_zeros
from vllm_mixedq.schemes.elements import Scale
from vllm_mixedq.schemes.schema import WHOLE, WeightScheme


class Scales(NamedTuple):
    """Float32 scales that the scheme can store exactly, and zero points in the same shape."""

    steps: Tensor
    zeros: Tensor | None

    def at(self, index: object) -> "Scales":
        return Scales(self.steps[index], None if self.zeros is None else self.zeros[index])  # type: ignore[index]

    def put(self, index: object, other: "Scales") -> None:
        self.steps[index] = other.steps  # type: ignore[index]
        if self.zeros is not None:
            self.zeros[index] = other.zeros  # type: ignore[index, assignment]

    def transposed(self) -> "Scales":
        return Scales(self.steps.T, None if self.zeros is None else self.zeros.T)

    def pick(self, choices: Tensor) -> "Scales":
        """Return, for each place, the candidate that `choices` names. Candidates run along the first axis."""
        steps, zeros = (None if values is None else values.gather(0, choices[None])[0] for values in self)
        assert steps is not None
        return Scales(steps, zeros)

    def reciprocals(self) -> Tensor:
        # An e4m3 scale can round to zero. Its group is then all zeros.
        return self.steps.where(self.steps != 0, torch.inf).reciprocal_()


class Grid:
    """One weight's scheme. A level is a code's value before its scale, less any zero point.

    With `signed_scales`, a group of symmetric integers gets a negative scale where that puts its largest magnitude on
    the most negative code (-8 for INT4).
    """

    def __init__(self, weight: Tensor, scheme: WeightScheme, *, signed_scales: bool) -> None:
        self.scheme, self.element = scheme, scheme.element
        self._blocks = Blocks(weight, scheme, hadamard_block=1, device=weight.device, name="the weight")
        self.width = min(scheme.block_shape(*weight.shape)[1], weight.shape[1])
        is_fp8 = not self.element.is_integer and self.element.bits == 8 and scheme.scale is not Scale.UE8M0
        self.is_searched = scheme.block[0] == 1 and not is_fp8
        """Whether a row's scales are its own to choose, and the choice matters."""
        self.has_float_scales = scheme.scale in (Scale.HALF, Scale.FP32)
        is_symmetric = self.element.is_integer and not scheme.zero_point
        self._is_signed = signed_scales and is_symmetric and scheme.block[1] != WHOLE and self.has_float_scales

    def plain_scales(self) -> Scales:
        """Return the `[groups, N]` scales that rounding to nearest would have."""
        steps, zeros = self._blocks.for_rows(slice(0, self._blocks.shape[0]), *self._blocks.parameters(1.0))
        return Scales(steps[..., 0].T.contiguous(), None if zeros is None else zeros[..., 0].T.float().contiguous())

    def nearest(self, scaled: Tensor, zeros: Tensor | None) -> Tensor:
        """Return the nearest levels to values that are divided by their scales."""
        if zeros is None:
            return codes.round_to(self.element, scaled)
        return scaled.round().add_(zeros).clamp_(0, (1 << self.element.bits) - 1).sub_(zeros)

    def ratios(self, count: int, device: torch.device) -> Tensor:
        """Return the fractions of a group's range to try. Narrow types and long groups gain from deeper clipping."""
        if self.scheme.scale is Scale.UE8M0:
            return torch.tensor([1.0, 0.5], device=device)
        if not self.element.is_integer:
            return torch.linspace(0.8, 1.5, min(count, 14), device=device)
        depth = min(0.75, 0.7 * 0.66 ** (self.element.bits - 2) * (2 if self.scheme.block[1] == WHOLE else 1))
        return torch.linspace(1 + depth / 6, 1 - depth, count, device=device)

    def candidates(self, lowest: Tensor, highest: Tensor, ratios: Tensor) -> Scales:
        """Return scales for groups of these ranges, with a new first axis for the ratios."""
        ratios = ratios.view(-1, *[1] * lowest.ndim)
        lowest, highest = lowest.clamp(max=0), highest.clamp(min=0)
        if self.scheme.zero_point:
            top_code = (1 << self.element.bits) - 1
            steps = self.storable((highest / top_code - lowest / top_code) * ratios)
            return Scales(steps, (-lowest * ratios / steps).round_().clamp_(0, top_code))
        if self._is_signed:
            return Scales(
                self.storable(highest.where(highest > -lowest, lowest) / -self.element.midpoint * ratios), None
            )
        return Scales(self.storable(highest.maximum(-lowest) / qmax_of(self.scheme) * ratios), None)

    def storable(self, steps: Tensor) -> Tensor:
        """Return the nearest scales that the scheme can store."""
        decoded = codes.decode_scales(self.scheme.scale, self._stored(steps))
        return decoded if self._blocks.global_scale is None else decoded * self._blocks.global_scale

    def _stored(self, steps: Tensor) -> Tensor:
        sizes = steps.abs() if self._blocks.global_scale is None else steps.abs() / self._blocks.global_scale
        stored = codes.encode_scales(self.scheme.scale, sizes)
        return stored.where(steps >= 0, -stored) if self._is_signed else stored

    def values(self, levels: Tensor, scales: Scales) -> Tensor:
        """Return the weights that have these `[rows, K]` levels and `[groups, rows]` scales."""
        return (in_groups(levels, self.width) * scales.steps.T[..., None]).flatten(1)[:, : levels.shape[1]]

    def pack(self, levels: Tensor, scales: Scales) -> QuantizedWeight:
        """Return the weight that has these `[N, K]` levels and `[groups, N]` scales."""
        (rows, cols), bits = levels.shape, self.element.bits
        zeros = None if scales.zeros is None else scales.zeros.T
        packed = levels.new_empty(rows, packing.packed_length(cols, bits), dtype=torch.uint8)
        for slab in self._blocks.slabs:
            offsets = None if zeros is None else zeros[slab, :, None]
            slab_codes = codes.encode(self.element, in_groups(levels[slab], self.width), offsets)
            packed[slab] = packing.pack(slab_codes.flatten(1)[:, :cols], bits)
        if self.is_searched:
            stored = self._stored(scales.steps.T).contiguous(), None if zeros is None else zeros.to(torch.uint8)
        else:
            stored = self._blocks.parameters(1.0)
        return QuantizedWeight(
            scheme=self.scheme,
            rows=rows,
            cols=cols,
            block=self.scheme.block_shape(rows, cols),
            codes=packed,
            scales=stored[0],
            zeros=pack_zeros(stored[1], self.scheme),
            global_scales=self._blocks.global_scale,
        )
