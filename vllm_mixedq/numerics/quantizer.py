"""Quantize a weight: round to nearest, with scales from each block's range or from a search for better ones."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mixedq.numerics import codes, hadamard, packing
from vllm_mixedq.numerics.checks import Checks, refuse_if
from vllm_mixedq.numerics.weights import QuantizedWeight, in_groups, pack_zeros, slabs
from vllm_mixedq.schemes.elements import E4M3, INT8, Element, Scale
from vllm_mixedq.schemes.schema import WHOLE, Rounding, WeightScheme, ceil_div

_CLIP_RATIOS = tuple(1 - step / 40 for step in range(1, 21))
# A power-of-two scale has only one smaller neighbour worth trying.
_POWER_OF_TWO_CLIP_RATIOS = (0.5,)
# For `mse`, the codes of a one-byte scale to try, as offsets from `rtn`'s. Eight e4m3 codes are a factor of two.
_SCALE_CODE_OFFSETS = {Scale.E4M3: (*range(-8, 0), *range(1, 8)), Scale.UE8M0: (-1, -2)}
_LARGEST_SCALE_CODE = {Scale.E4M3: 0x7E, Scale.UE8M0: 0xFE}
_NUM_MSE_RATIOS = 14

Parameters = tuple[Tensor, Tensor | None]
"""Each block's scale as it is stored, and its zero point if the scheme has them."""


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
    """Quantize a weight with the scales and zero points that `rounding` chooses."""
    scheme = blocks.scheme
    if rounding == "rtn":
        scales, zeros = blocks.parameters(1.0)
    else:
        scales, zeros = _search_clipped(blocks) if rounding == "clip" else _search_widely(blocks)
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


def _search_clipped(blocks: "Blocks") -> Parameters:
    """Return `clip`'s choice for each block: the narrowed range with the least squared error."""
    best = _Best(blocks.squared_error, blocks.parameters(1.0))
    for ratio in _POWER_OF_TWO_CLIP_RATIOS if blocks.scheme.scale is Scale.UE8M0 else _CLIP_RATIOS:
        best.consider(*blocks.parameters(ratio))
    return best.scales, best.zeros


def _search_widely(blocks: "Blocks") -> Parameters:
    """Return `mse`'s choice for each block. It tries all that `rtn` and `clip` do, so it is never worse.

    Scales stay positive, since Marlin with 8-bit activations reads them as unsigned. The global scale stays `rtn`'s,
    since under a larger one the smallest e4m3 scales would lose their last bit.
    """
    scheme, (plain_scales, plain_zeros) = blocks.scheme, blocks.parameters(1.0)
    best = _Best(blocks.error_norm, (plain_scales, plain_zeros))
    if scheme.scale in _SCALE_CODE_OFFSETS:
        for offset in _SCALE_CODE_OFFSETS[scheme.scale]:
            best.consider(_shifted(plain_scales, offset, 1, _LARGEST_SCALE_CODE[scheme.scale]), None)
        return best.scales, None
    for ratio in _CLIP_RATIOS:
        best.consider(*blocks.parameters(ratio))
    for ratio in _mse_ratios(scheme.element):
        best.consider(*blocks.fitted_parameters(ratio))
    if best.zeros is not None:
        # This clips one end of the range more, and the other less.
        scales, zeros = best.scales, best.zeros
        for offset in (-1, 1):
            best.consider(scales, _shifted(zeros, offset, 0, (1 << scheme.element.bits) - 1))
    return best.scales, best.zeros


def _mse_ratios(element: Element) -> list[float]:
    """Return the multiples of a block's range to try. Above 1 nothing is clipped, but the grid may fit better."""
    if not element.is_integer:
        # A float's grid repeats when its scale doubles.
        return [2 ** (step / (_NUM_MSE_RATIOS + 1)) for step in range(1, _NUM_MSE_RATIOS + 1)]
    widest, narrowest = 1.1, 1 - min(0.6, 3 / 2**element.bits)
    return [narrowest + (widest - narrowest) * step / (_NUM_MSE_RATIOS - 1) for step in range(_NUM_MSE_RATIOS)]


def _shifted(stored: Tensor, offset: int, least: int, most: int) -> Tensor:
    """Return uint8 codes plus `offset`, kept between `least` and `most`."""
    return stored.to(torch.int16).add_(offset).clamp_(least, most).to(torch.uint8)


class _Best:
    """For each block, the scale and zero point with the least error so far. The earlier wins a tie."""

    def __init__(self, error_of: Callable[[Tensor, Tensor | None], Tensor], first: Parameters) -> None:
        self._error_of = error_of
        self.scales, self.zeros = first
        self._least = error_of(*first)

    def consider(self, scales: Tensor, zeros: Tensor | None) -> None:
        error = self._error_of(scales, zeros)
        is_better = error < self._least
        self._least = torch.minimum(error, self._least)
        self.scales = scales.where(is_better, self.scales)
        if self.zeros is not None and zeros is not None:
            self.zeros = zeros.where(is_better, self.zeros)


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

    def parameters(self, ratio: float) -> Parameters:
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

    def fitted_parameters(self, ratio: float) -> Parameters:
        """As `parameters`, but an integer grid is laid over both ends of the range. Not for e4m3 scales."""
        scheme, element = self.scheme, self.scheme.element
        if not element.is_integer:
            return self.parameters(ratio)
        if not scheme.zero_point:
            scales = torch.maximum(self._highest / element.largest, self._lowest / -element.midpoint)
            return codes.encode_scales(scheme.scale, scales * ratio), None
        top_code = (1 << element.bits) - 1
        stored = codes.encode_scales(scheme.scale, (self._highest / top_code - self._lowest / top_code) * ratio)
        middle = (self._highest + self._lowest) / 2
        return stored, (top_code / 2 - middle / stored.float()).round_().clamp_(0, top_code).to(torch.uint8)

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

    def error_norm(self, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """Return the square root of `squared_error` in about half the time. It is 0 where an e4m3 scale is.

        It makes no codes, and works in units of the scale, where squares cannot overflow.
        """
        element, errors = self.scheme.element, self._per_row()
        steps = codes.decode_scales(self.scheme.scale, scales)
        steps = steps if self.global_scale is None else steps * self.global_scale
        divisors = steps.where(steps > 0, torch.inf)
        for slab in self.slabs:
            own = slab if self._height == 1 else torch.arange(slab.start, slab.stop, device=self.device) // self._height
            scaled = self.values(slab) / divisors[own, :, None]
            if zeros is None:
                rounded = codes.round_to(element, scaled)
            else:
                lowest = zeros[own, :, None].float().neg_()
                rounded = scaled.round().clamp_(min=lowest).clamp_(max=lowest + ((1 << element.bits) - 1))
            torch.sum(rounded.sub_(scaled).square_(), 2, out=errors[slab])
        return _by_block(errors, self._height).sum(1).sqrt_().mul_(steps)
