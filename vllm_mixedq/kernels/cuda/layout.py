"""Lane order: the layout in which the CUDA kernels read integer and FP4 weights. `csrc/cuda/codes.cuh` draws it."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mixedq.numerics import packing
from vllm_mixedq.numerics.weights import QuantizedWeight, pack_zeros, slabs
from vllm_mixedq.schemes.elements import E4M3
from vllm_mixedq.schemes.schema import WeightScheme, ceil_div

TILE_ROWS, STEP_COLS, PIECE_COLS = 32, 128, 16

_QUADS, _QUAD_LANES, _LANE_ROWS, _LANE_PAIRS = 8, 4, 4, 16
# A step's pieces of 16 columns, in the order of the lanes that take them. Swapping twice gives the plain order back.
_PIECE_ORDER = (0, 1, 2, 3, 5, 4, 7, 6)
# A slab's temporaries then take about 100 MiB.
_GPU_SLAB_FACTOR = 8

Shape = tuple[int, ...]


class Shapes(NamedTuple):
    """The shapes of a prepared weight's tensors."""

    codes: Shape
    scales: Shape
    zeros: Shape | None


def is_in_lane_order(scheme: WeightScheme) -> bool:
    return scheme.element != E4M3


def has_groups(weight: QuantizedWeight) -> bool:
    """Return whether a weight in lane order is scaled as it is decoded. Whole rows are scaled afterwards, in fp32."""
    return not weight.scheme.element.is_integer or weight.block[1] < weight.cols


def num_groups(weight: QuantizedWeight) -> int:
    """Return the scales in a row of a prepared weight. In lane order they cover the padding too."""
    if is_in_lane_order(weight.scheme) and has_groups(weight):
        return ceil_div(ceil_div(weight.cols, STEP_COLS) * STEP_COLS, weight.block[1])
    return ceil_div(weight.cols, weight.block[1])


def shapes_of(weight: QuantizedWeight) -> Shapes:
    plain_scales = ceil_div(weight.rows, weight.block[0]), ceil_div(weight.cols, weight.block[1])
    if not is_in_lane_order(weight.scheme):
        return Shapes((weight.rows, weight.cols), plain_scales, None)
    tiles, groups, bits = ceil_div(weight.rows, TILE_ROWS), num_groups(weight), weight.scheme.element.bits
    return Shapes(
        codes=(tiles, ceil_div(weight.cols, STEP_COLS), TILE_ROWS * STEP_COLS * bits // 8),
        scales=(tiles, groups, TILE_ROWS) if has_groups(weight) else plain_scales,
        zeros=(tiles, groups, TILE_ROWS * bits // 8) if weight.scheme.zero_point else None,
    )


def to_lane_order(weight: QuantizedWeight, *, in_place: bool = False) -> QuantizedWeight:
    """Return a plain weight, or a stack, in lane order. `in_place` overwrites its codes unless they need padding."""
    bits, experts = weight.scheme.element.bits, weight.codes.shape[:-2]
    shape, has_whole_tiles = (*experts, *shapes_of(weight).codes), not weight.rows % TILE_ROWS
    fits = has_whole_tiles and not weight.cols % STEP_COLS and weight.codes.is_contiguous()
    codes = weight.codes.view(shape) if in_place and fits else weight.codes.new_empty(shape)
    # Experts of whole tiles are one tall matrix, which takes far fewer launches than each on its own.
    count = 1 if has_whole_tiles else experts.numel()
    sources, targets = weight.codes.reshape(count, -1, weight.packed_cols), codes.view(count, -1, *shape[-2:])
    for source, target in zip(sources, targets, strict=True) if not codes.is_meta else ():
        for rows in _slabs(source, weight.cols):
            target[_tiles_of(rows)] = _pack_tiles(packing.unpack(source[rows], bits, weight.cols), bits)
    scales, zeros = weight.scales, weight.zeros
    if has_groups(weight):
        scales = _by_tile(scales, num_groups(weight))
    if zeros is not None:
        by_group = packing.unpack(zeros.flatten(0, -2), bits, weight.rows).unflatten(0, zeros.shape[:-1])
        by_tile = _by_tile(by_group.mT, num_groups(weight))
        zeros = packing.pack_stream(by_tile.flatten(0, -2), bits).unflatten(0, by_tile.shape[:-1])
    return replace(weight, codes=codes, scales=scales, zeros=zeros)


def from_lane_order(weight: QuantizedWeight) -> QuantizedWeight:
    """Return the plain weight that `to_lane_order` was given."""
    bits, grid = weight.scheme.element.bits, (weight.rows, ceil_div(weight.cols, weight.block[1]))
    codes = weight.codes.new_empty(weight.rows, weight.packed_cols)
    for rows in _slabs(codes, weight.cols):
        unpacked = _unpack_tiles(weight.codes[_tiles_of(rows)], bits)
        codes[rows] = packing.pack(unpacked[: rows.stop - rows.start, : weight.cols], bits)
    scales, zeros = weight.scales, weight.zeros
    if has_groups(weight):
        scales = _by_row(scales, *grid)
    if zeros is not None:
        by_tile = packing.unpack_stream(zeros.flatten(0, 1), bits, TILE_ROWS).unflatten(0, zeros.shape[:2])
        zeros = pack_zeros(_by_row(by_tile, *grid), weight.scheme)
    return replace(weight, codes=codes, scales=scales, zeros=zeros)


def _slabs(codes: Tensor, cols: int) -> Iterator[slice]:
    """Yield runs of whole tiles. On a GPU they are taller than usual, since launches are most of the time."""
    return slabs(len(codes), cols if codes.is_cpu else cols // _GPU_SLAB_FACTOR, codes.device, TILE_ROWS)


def _tiles_of(rows: slice) -> slice:
    return slice(rows.start // TILE_ROWS, ceil_div(rows.stop, TILE_ROWS))


def _by_tile(values: Tensor, groups: int) -> Tensor:
    """Return `[..., rows, groups]` values as `[..., tiles, groups, 32]`, padded with zeros."""
    padded = pad(values, (0, groups - values.shape[-1], 0, -values.shape[-2] % TILE_ROWS))
    return padded.unflatten(-2, (-1, TILE_ROWS)).mT.contiguous()


def _by_row(values: Tensor, rows: int, groups: int) -> Tensor:
    return values.transpose(1, 2).flatten(0, 1)[:rows, :groups].contiguous()


def _swap_pieces(codes: Tensor) -> Tensor:
    pieces = codes.unflatten(1, (-1, len(_PIECE_ORDER), PIECE_COLS))
    return torch.stack([pieces[:, :, piece] for piece in _PIECE_ORDER], dim=2).flatten(1)


class _Field(NamedTuple):
    """A run of bits that a pair of codes has in each half of a word."""

    word: int
    word_shift: int
    pair: int
    pair_shift: int
    width: int


@functools.cache
def _spare_fields(bits: int) -> list[_Field]:
    """Return the fields of the pairs that are made of the bits left at the top of each half."""
    whole, spare = divmod(16, bits)
    fields = []
    for pair in range(whole * bits, _LANE_PAIRS):
        first = (pair - whole * bits) * bits
        for word in range(bits):
            start, stop = max(first, word * spare), min(first + bits, (word + 1) * spare)
            if start < stop:
                fields.append(_Field(word, whole * bits + start - word * spare, pair, start - first, stop - start))
    return fields


def _mask(width: int) -> int:
    return ((1 << width) - 1) * 0x10001


def _pack_tiles(codes: Tensor, bits: int) -> Tensor:
    """Return uint8 `[rows, cols]` codes as the bytes of `[tiles, steps]`."""
    codes = _swap_pieces(pad(codes, (0, -codes.shape[1] % STEP_COLS, 0, -len(codes) % TILE_ROWS)))
    pairs = codes.to(torch.int16).view(torch.int32).unflatten(1, (-1, _QUAD_LANES, _LANE_PAIRS))
    whole = 16 // bits
    words = pairs[..., : whole * bits : whole].clone()
    for place in range(1, whole):
        words |= pairs[..., place : whole * bits : whole] << place * bits
    for field in _spare_fields(bits):
        words[..., field.word] |= (pairs[..., field.pair] >> field.pair_shift & _mask(field.width)) << field.word_shift
    # From [tile, quad, row, step, quad lane, word] to [tile, step, word, quad, quad lane, row].
    return words.unflatten(0, (-1, _QUADS, _LANE_ROWS)).permute(0, 3, 5, 1, 4, 2).flatten(2).view(torch.uint8)


def _unpack_tiles(tiles: Tensor, bits: int) -> Tensor:
    words = tiles.view(torch.int32).unflatten(2, (bits, _QUADS, _QUAD_LANES, _LANE_ROWS))
    words = words.permute(0, 3, 5, 1, 4, 2).flatten(0, 2)
    whole = 16 // bits
    pairs = words.new_zeros(*words.shape[:-1], _LANE_PAIRS)
    for place in range(whole):
        pairs[..., place : whole * bits : whole] = words >> place * bits & _mask(bits)
    for field in _spare_fields(bits):
        pairs[..., field.pair] |= (words[..., field.word] >> field.word_shift & _mask(field.width)) << field.pair_shift
    return _swap_pieces(pairs.flatten(1).view(torch.int16).to(torch.uint8))
