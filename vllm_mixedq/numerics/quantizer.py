"""Quantize a weight: round to nearest, with scales from each block's range or from a search over clipped ones."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mixedq.numerics import codes, hadamard, packing
from vllm_mixedq.numerics.checks import Checks, refuse_if
from vllm_mixedq.numerics.weights import QuantizedWeight, in_groups, pack_zeros, slabs
from vllm_mixedq.schemes.elements import E4M3, INT8, Scale
from vllm_mixedq.schemes.schema import WHOLE, Rounding, WeightScheme, ceil_div

_CLIP_RATIOS = tuple(1 - step / 40 for step in range(1, 21))
# A power-of-two scale has only one smaller neighbour worth trying.
_POWER_OF_TWO_CLIP_RATIOS = (0.5,)


def require_finite(values: Tensor, name: str, checks: Checks | None = None) -> None:
    """Raise if `values` holds NaN or infinity. On a GPU, `checks` defers the error."""
    if values.numel():
        problem = (
            f"{name} holds NaN or infinity. The checkpoint is damaged, or does not fit its dtype: "
            "download it again, or serve it in bfloat16."
        )
        refuse_if(~torch.stack(torch.aminmax(values)).isfinite().all(), problem, checks)


class Ranges(NamedTuple):
    """The lowest and the highest value of each block, in float32. Zero is always between them."""

    lowest: Tensor
    highest: Tensor


def ranges_of(weight: Tensor, block: tuple[int, int], hadamard_block: int, device: torch.device) -> Ranges:
    """Return the range of each block, after any Hadamard rotation."""
    if block == (WHOLE, WHOLE) and hadamard_block == 1 and weight.device == device and weight.is_contiguous():
        # One pass with no temporary, which on the host is ten times as fast.
        lowest, highest = torch.stack(torch.aminmax(weight)).float().view(2, 1, 1)
        return Ranges(lowest.clamp(max=0), highest.clamp(min=0))
    rows, cols = weight.shape
    height, width = (
        total if side == WHOLE else min(side, total) for side, total in zip(block, (rows, cols), strict=True)
    )
    lowest, highest = torch.empty(2, rows, ceil_div(cols, width), dtype=torch.float32, device=device)
    for slab in slabs(rows, cols, device):
        values = weight[slab].to(device)
        values = in_groups(hadamard.rotate(values, hadamard_block) if hadamard_block > 1 else values, width)
        lowest[slab], highest[slab] = values.amin(2), values.amax(2)
    return Ranges(_by_block(lowest, height).amin(1).clamp_(max=0), _by_block(highest, height).amax(1).clamp_(min=0))


def _by_block(per_row: Tensor, height: int) -> Tensor:
    return pad(per_row, (0, 0, 0, -len(per_row) % height)).unflatten(0, (-1, height))


def qmax_of(scheme: WeightScheme) -> float:
    """Return the code value that a block's largest magnitude is scaled to."""
    element = scheme.element
    # int8_channel keeps to +-127, as W8A8 kernels expect. Other integers also use their most negative code.
    if not element.is_integer or (element == INT8 and scheme.block[1] == WHOLE):
        return element.largest
    return element.largest + 0.5


def global_scale_of(largest: Tensor, scheme: WeightScheme) -> Tensor:
    """Return the float32 global scale of a weight whose largest magnitude is `largest`."""
    return codes.encode_scales(Scale.FP32, largest.reshape(1) / (qmax_of(scheme) * E4M3.largest))


@torch.no_grad()
def quantize(
    weight: Tensor,
    scheme: WeightScheme,
    rounding: Rounding = "rtn",
    hadamard_block: int = 1,
    device: torch.device | None = None,
    name: str = "the weight",
) -> QuantizedWeight:
    """Quantize an `[N, K]` weight on `device`, a slab at a time, so that no float32 copy of it exists."""
    return quantize_blocks(Blocks(weight, scheme, hadamard_block, device or weight.device, name), rounding)


def quantize_blocks(blocks: "Blocks", rounding: Rounding) -> QuantizedWeight:
    """Quantize a weight from its blocks' ranges. With `clip`, each block takes the clipping with the least error."""
    scheme = blocks.scheme
    scales, zeros = blocks.parameters(1.0)
    if rounding != "rtn":
        least_error = blocks.squared_error(scales, zeros)
        for ratio in _POWER_OF_TWO_CLIP_RATIOS if scheme.scale is Scale.UE8M0 else _CLIP_RATIOS:
            other_scales, other_zeros = blocks.parameters(ratio)
            error = blocks.squared_error(other_scales, other_zeros)
            is_better = error < least_error
            least_error = torch.minimum(error, least_error)
            scales = other_scales.where(is_better, scales)
            if zeros is not None and other_zeros is not None:
                zeros = other_zeros.where(is_better, zeros)
    rows, cols = blocks.shape
    bits = scheme.element.bits
    packed = torch.empty(rows, packing.packed_length(cols, bits), dtype=torch.uint8, device=blocks.device)
    for slab in blocks.slabs:
        slab_scales, slab_zeros = blocks.for_rows(slab, scales, zeros)
        slab_codes = blocks.encode(blocks.values(slab), slab_scales, slab_zeros)
        packed[slab] = packing.pack(slab_codes.flatten(1)[:, :cols], bits)
    return QuantizedWeight(
        scheme=scheme,
        rows=rows,
        cols=cols,
        block=scheme.block_shape(rows, cols),
        codes=packed,
        scales=scales,
        zeros=pack_zeros(zeros, scheme),
        global_scales=blocks.global_scale,
        hadamard_block=blocks.hadamard_block,
    )


class Blocks:
    """A weight seen as blocks, with each block's range.

    For a part of a weight, `ranges` has those of the whole blocks, and `overall` that of the whole weight.
    """

    def __init__(
        self,
        weight: Tensor,
        scheme: WeightScheme,
        hadamard_block: int,
        device: torch.device,
        name: str,
        *,
        ranges: Ranges | None = None,
        overall: Ranges | None = None,
        checks: Checks | None = None,
    ) -> None:
        self._weight = weight
        self.scheme = scheme
        self.hadamard_block = hadamard_block
        self.device = device
        self.shape = rows, cols = weight.shape
        height, width = scheme.block_shape(rows, cols)
        self._height, self._width = min(height, rows), min(width, cols)
        self.slabs = list(slabs(rows, cols, device))
        bounds = torch.stack(ranges or ranges_of(weight, scheme.block, hadamard_block, device))
        require_finite(bounds, name, checks)
        self._lowest, self._highest = bounds.to(device)
        self.global_scale = None
        if scheme.global_scale:
            largest = (bounds if overall is None else torch.stack(overall)).abs().max()
            require_finite(largest, name, checks)
            self.global_scale = global_scale_of(largest.to(device), scheme)

    def _per_row(self) -> Tensor:
        rows, cols = self._weight.shape
        return torch.empty(rows, ceil_div(cols, self._width), dtype=torch.float32, device=self.device)

    def values(self, slab: slice) -> Tensor:
        """Return a slab's rotated float32 values as `[rows, groups, width]`."""
        return in_groups(hadamard.rotate(self._weight[slab].to(self.device), self.hadamard_block), self._width)

    def parameters(self, ratio: float) -> tuple[Tensor, Tensor | None]:
        """Return stored scales and zero points for blocks whose range is cut to `ratio` of its size."""
        scheme = self.scheme
        if not scheme.zero_point:
            scales = torch.maximum(self._highest, -self._lowest).abs_() * ratio / qmax_of(scheme)
            if self.global_scale is not None:
                scales = scales / self.global_scale
            return codes.encode_scales(scheme.scale, scales), None
        top_code = (1 << scheme.element.bits) - 1
        stored = codes.encode_scales(scheme.scale, (self._highest / top_code - self._lowest / top_code) * ratio)
        zeros = (-self._lowest * ratio / stored.float()).round_().clamp_(0, top_code)
        return stored, zeros.to(torch.uint8)

    def for_rows(self, slab: slice, scales: Tensor, zeros: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return float32 scales and zero points that broadcast over a slab's groups."""
        block_rows = torch.arange(slab.start, slab.stop, device=self.device) // self._height
        decoded = codes.decode_scales(self.scheme.scale, scales[block_rows])[..., None]
        if self.global_scale is not None:
            decoded = decoded * self.global_scale
        return decoded, None if zeros is None else zeros[block_rows][..., None]

    def encode(self, values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        # An e4m3 scale can round to zero; its block is then all zeros.
        return codes.encode(self.scheme.element, values / scales.where(scales > 0, torch.inf), zeros)

    def squared_error(self, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """Return each block's squared rounding error under these scales and zero points."""
        errors = self._per_row()
        for slab in self.slabs:
            values = self.values(slab)
            slab_scales, slab_zeros = self.for_rows(slab, scales, zeros)
            rounded = codes.decode(self.scheme.element, self.encode(values, slab_scales, slab_zeros), slab_zeros)
            errors[slab] = rounded.mul_(slab_scales).sub_(values).square_().sum(2)
        return _by_block(errors, self._height).sum(1)
