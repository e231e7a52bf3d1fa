"""The reference kernel, in PyTorch. It is slow, and runs on every device.

The other kernels are tested against it.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import GroupedOperands, Kernel, MixedOperands, Operands, Routing, renumbered
from vllm_mixedq.numerics.inputs import rounded_input
from vllm_mixedq.numerics.stacks import expert_of, map_tensors
from vllm_mixedq.numerics.weights import QuantizedWeight, decoded_slabs
from vllm_mixedq.schemes.schema import ceil_div


class ReferenceKernel(Kernel):
    """Dequantizes the weight a slab of rows at a time, and multiplies in float32."""

    def multiply(self, operands: Operands) -> Tensor:
        x, weight, bias = operands.x, operands.weight, operands.bias
        rounded = rounded_input(x, operands.input, operands.input_scale)
        out = x.new_empty(len(x), weight.rows)
        for rows, values in decoded_slabs(weight):
            out[:, rows] = torch.nn.functional.linear(rounded, values, None if bias is None else bias[rows].float())
        return out

    def multiply_grouped(self, operands: GroupedOperands) -> None:
        x, ids = operands.x, operands.routing.expert_ids
        if not x.is_cpu:
            multiply_grouped_without_sync(operands)
            return
        rounded = rounded_input(x, operands.input, operands.input_scale)
        for expert in ids[ids >= 0].unique().tolist():
            pairs = (ids == expert).nonzero()[:, 0]
            bias = None if operands.bias is None else operands.bias[expert]
            operands.out[pairs] = _results(operands, rounded, pairs, expert_of(operands.weight, expert), bias)

    def multiply_mixed(self, operands: MixedOperands) -> None:
        multiply_part_by_part(self, operands)


def multiply_part_by_part(kernel: Kernel, operands: MixedOperands) -> None:
    """Fill `operands.out` with a call of the kernel for each part. This defines `Kernel.multiply_mixed`."""
    for part in operands.parts:
        rows = slice(part.first_row, part.first_row + part.weight.rows)
        routing, bias = operands.routing, None if operands.bias is None else operands.bias[..., rows].contiguous()
        shared: dict[str, Any] = {
            "x": operands.x,
            "weight": part.weight,
            "input": part.input,
            "input_scale": part.input_scale,
            "target": operands.target,
            "batch_invariant": operands.batch_invariant,
            "config": operands.config,
        }
        if routing is None:
            operands.out[:, rows] = kernel.multiply(Operands(bias=bias, **shared))
            continue
        if (indices := part.expert_indices) is not None:
            routing = Routing(renumbered(routing.expert_ids, indices), len(part.weight.codes))
            # Sorting puts the other stacks' -1 first.
            bias = None if bias is None else bias[indices.argsort()[-routing.num_experts :]]
        out, pair_scales = operands.out[:, rows], operands.pair_scales
        kernel.multiply_grouped(GroupedOperands(bias=bias, routing=routing, pair_scales=pair_scales, out=out, **shared))


def multiply_grouped_without_sync(operands: GroupedOperands) -> None:
    """Fill `operands.out` without reading the routing on the host, so that a CUDA graph can capture it."""
    out, ids = operands.out, operands.routing.expert_ids
    rounded = rounded_input(operands.x, operands.input, operands.input_scale)
    experts, tiles = _tiles_of(operands.routing)
    # The last row takes the tiles' padding.
    results = out.new_empty(len(ids) + 1, out.shape[1])
    for expert, pairs in zip(experts.split(1), tiles, strict=True):
        take = functools.partial(torch.index_select, dim=0, index=expert)
        weight = expert_of(map_tensors(operands.weight, take), 0)
        bias = None if operands.bias is None else take(operands.bias)
        results.index_copy_(0, pairs, _results(operands, rounded, pairs.clamp(max=len(ids) - 1), weight, bias))
    out.copy_(results[:-1].where(ids[:, None] >= 0, out))


def _tiles_of(routing: Routing) -> tuple[Tensor, Tensor]:
    """Return each tile's expert, and its pairs `[tiles, height]`, padded with the number of pairs.

    There are as many tiles as any routing could need. Each decodes a weight, so they are twice as tall as an
    expert's mean share: that bounds the work at 1.5 times the weights and 3 times the products.
    """
    ids, num_experts = routing.expert_ids.long(), routing.num_experts
    num_pairs, max_experts_used = len(ids), min(len(ids), num_experts)
    height = ceil_div(2 * num_pairs, max_experts_used)
    numbers = functools.partial(torch.arange, device=ids.device)
    sorted_ids, order = ids.where(ids >= 0, num_experts).sort()
    starts = torch.searchsorted(sorted_ids, numbers(num_experts + 1))
    tile_counts = (starts.diff() + height - 1) // height
    tile_ends = tile_counts.cumsum(0)
    tiles = numbers(max_experts_used + (num_pairs - max_experts_used) // height)
    # Spare tiles fall to the last expert, past the end of its pairs.
    experts = torch.searchsorted(tile_ends, tiles, right=True).clamp(max=num_experts - 1)
    first_places = starts[experts] + (tiles - (tile_ends - tile_counts)[experts]) * height
    places = first_places[:, None] + numbers(height)
    return experts, order[places.clamp(max=num_pairs - 1)].where(places < starts[experts + 1, None], num_pairs)


def _results(
    operands: GroupedOperands, rounded: Tensor, pairs: Tensor, weight: QuantizedWeight, bias: Tensor | None
) -> Tensor:
    """Return the rows of `out` for some pairs of one expert."""
    inputs = rounded[pairs // (len(operands.out) // len(rounded))]
    product = torch.cat([inputs @ values.T for _, values in decoded_slabs(weight)], dim=1)
    if bias is not None:
        product += bias
    if operands.pair_scales is not None:
        product *= operands.pair_scales[pairs, None]
    return product.to(operands.out.dtype)
