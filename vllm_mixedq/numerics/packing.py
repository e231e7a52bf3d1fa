"""Codes packed to their true width.

A width is split into planes of 8, 4, 2 and 1 bits, so that no code straddles a byte and a kernel reads
each plane with plain vector loads. A row holds its planes one after another, the codes' lowest bits first,
and within a byte the earlier code is lower. Rows of under 8 bits are padded to a multiple of 8 codes.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mixedq.schemes.schema import ceil_div


def packed_length(num_codes: int, bits: int) -> int:
    """Return the bytes that a row of `num_codes` codes takes."""
    return num_codes if bits == 8 else ceil_div(num_codes, 8) * bits


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 `[rows, count]` codes along their last axis."""
    if bits == 8:
        return codes.contiguous()
    codes = pad(codes, (0, -codes.shape[1] % 8))
    planes = []
    for width, shift in _planes(bits):
        fields = ((codes >> shift) & ((1 << width) - 1)).unflatten(1, (-1, 8 // width))
        plane = fields[..., 0].clone()
        for position in range(1, 8 // width):
            plane |= fields[..., position] << (position * width)
        planes.append(plane)
    return torch.cat(planes, dim=1)


def unpack(packed: Tensor, bits: int, num_codes: int) -> Tensor:
    """Return the uint8 `[rows, num_codes]` codes that `pack` packed."""
    if bits == 8:
        return packed
    octets = packed.shape[1] // bits
    codes = packed.new_zeros(packed.shape[0], octets * 8)
    for width, shift in _planes(bits):
        plane = packed[:, octets * shift : octets * (shift + width)]
        fields = [(plane >> offset) & ((1 << width) - 1) for offset in range(0, 8, width)]
        codes |= torch.stack(fields, dim=2).flatten(1) << shift
    return codes[:, :num_codes]


def take(packed: Tensor, bits: int, positions: Tensor) -> Tensor:
    """Return each row's codes at `positions`, without unpacking the rest."""
    if bits == 8:
        return packed[:, positions]
    octets = packed.shape[1] // bits
    codes = packed.new_zeros(packed.shape[0], len(positions))
    for width, shift in _planes(bits):
        offsets = positions * width
        fields = packed[:, octets * shift + offsets // 8] >> (offsets % 8).to(torch.uint8)
        codes |= (fields & ((1 << width) - 1)) << shift
    return codes


def pack_stream(codes: Tensor, bits: int) -> Tensor:
    """Pack each row of uint8 codes into the bytes of one little-endian bit stream."""
    octets = pad(codes, (0, -codes.shape[1] % 8)).unflatten(1, (-1, 8))
    data = codes.new_zeros(*octets.shape[:2], bits)
    for position in range(8):
        byte, offset = divmod(position * bits, 8)
        data[..., byte] |= octets[..., position] << offset
        if offset + bits > 8:
            data[..., byte + 1] |= octets[..., position] >> (8 - offset)
    return data.flatten(1)


def unpack_stream(stream: Tensor, bits: int, num_codes: int) -> Tensor:
    """Unpack rows that are one little-endian bit stream each, as most checkpoint formats store them."""
    data = stream.contiguous().flatten().view(torch.uint8).view(stream.shape[0], -1)
    if bits == 8:
        return data[:, :num_codes]
    # Eight codes fill exactly `bits` bytes.
    octets = pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits))
    fields = []
    for position in range(8):
        byte, offset = divmod(position * bits, 8)
        field = octets[..., byte] >> offset
        if offset + bits > 8:
            field = field | (octets[..., byte + 1] << (8 - offset))
        fields.append(field & ((1 << bits) - 1))
    return torch.stack(fields, dim=2).flatten(1)[:, :num_codes]


def _planes(bits: int) -> list[tuple[int, int]]:
    """Return each plane's width, and the position of its bits in the code."""
    widths = [width for width in (4, 2, 1) if bits & width]
    return [(width, sum(widths[:index])) for index, width in enumerate(widths)]
