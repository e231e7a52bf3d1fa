"""Cut and join quantized weights without changing a value, wherever the cut falls."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mixedq.numerics import packing
from vllm_mixedq.numerics.weights import QuantizedWeight, pack_zeros
from vllm_mixedq.schemes.schema import WHOLE, WeightScheme, ceil_div

# The narrowest group that tensor cores multiply.
_NARROWEST_GROUP = 16


def height_after_cut(scheme: WeightScheme, height: int, start: int, stop: int) -> int:
    """Return the block height of the rows `start` to `stop` of a weight whose blocks are `height` tall."""
    if scheme.block[0] == WHOLE:
        return stop - start
    return height if start // height == (stop - 1) // height else math.gcd(height, start)


def height_after_join(shards: Sequence[tuple[int, int]]) -> int:
    """Return the tallest block height that ends where each shard does, given each one's rows and block height."""
    if len(shards) == 1:
        return shards[0][1]
    return math.gcd(*(height for rows, height in shards if rows > height), *(rows for rows, _ in shards[:-1]))


def take_rows(weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
    """Return the output rows `start` to `stop`."""
    if (start, stop) == (0, weight.rows):
        return weight
    new_height = height_after_cut(weight.scheme, weight.block[0], start, stop)
    scales, zeros = _scale_rows(weight, start, stop, new_height)
    global_scales = weight.global_scales
    assert global_scales is None or len(global_scales) == 1, "shards are cut before they are joined"
    return replace(
        weight,
        rows=stop - start,
        block=(new_height, weight.block[1]),
        codes=weight.codes[start:stop].clone(),
        scales=scales,
        zeros=pack_zeros(zeros, weight.scheme),
    )


def take_columns(weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
    """Keep the input columns `start` to `stop`. A cut inside a block is padded back to the block's start."""
    if weight.column_order is not None:
        return _take_ordered_columns(weight, start, stop)
    if (start, stop) == (0, weight.cols):
        return weight
    width = weight.block[1]
    is_whole = weight.scheme.block[1] == WHOLE
    left_pad = 0 if is_whole else start % width
    groups = torch.arange(start // width, ceil_div(stop, width), device=weight.codes.device)
    # The padding's codes can be anything, since they are multiplied by zeros.
    codes = weight.unpacked_codes()[:, start - left_pad : stop]
    return replace(_with_columns(weight, codes, groups, stop - start if is_whole else width), left_pad=left_pad)


def group_columns(weight: QuantizedWeight, column_groups: Tensor) -> QuantizedWeight:
    """Sort an act-order weight's columns by the group that each belongs to. `column_groups` may be on the host."""
    natural = torch.arange(weight.cols, device=column_groups.device)
    return _regrouped(weight, natural, column_groups, natural)


def can_join(first: QuantizedWeight, second: QuantizedWeight) -> bool:
    """Return whether two weights can share one multiplication."""
    if first.column_order is None or second.column_order is None:
        same_order = first.column_order is second.column_order
    else:
        same_order = torch.equal(first.column_order, second.column_order)
    first_layout, second_layout = (
        (weight.scheme, weight.cols, weight.block[1], weight.left_pad, weight.hadamard_block)
        for weight in (first, second)
    )
    return same_order and first_layout == second_layout


def join_rows(weights: Sequence[QuantizedWeight], codes_out: Tensor | None = None) -> QuantizedWeight:
    """Concatenate shards along their rows. Each keeps its scales. The codes go into `codes_out`, if it is given."""
    if len(weights) == 1:
        return weights[0]
    height = height_after_join([(weight.rows, weight.block[0]) for weight in weights])
    scales, zeros = zip(*(_scale_rows(weight, 0, weight.rows, height) for weight in weights), strict=True)
    first = weights[0]
    global_scales = None
    if first.global_scales is not None:
        run = math.gcd(*(weight.rows for weight in weights))
        global_scales = torch.cat(
            [w.global_scales.expand(w.rows // run) for w in weights if w.global_scales is not None]
        )
        # Most checkpoints give fused shards one global scale, which is all that vLLM's kernels take.
        if (global_scales == global_scales[0]).all():
            global_scales = global_scales[:1].clone()
    return replace(
        first,
        rows=sum(weight.rows for weight in weights),
        block=(height, first.block[1]),
        codes=torch.cat([weight.codes for weight in weights], out=codes_out),
        scales=torch.cat(scales),
        zeros=None if first.zeros is None else pack_zeros(torch.cat(zeros), first.scheme),
        global_scales=global_scales,
    )


def _scale_rows(weight: QuantizedWeight, start: int, stop: int, height: int) -> tuple[Tensor, Tensor | None]:
    block_rows = torch.arange(start, stop, height, device=weight.codes.device) // weight.block[0]
    zeros = weight.unpacked_zeros()
    return weight.scales[block_rows], None if zeros is None else zeros[block_rows]


def _with_columns(weight: QuantizedWeight, codes: Tensor, groups: Tensor, width: int) -> QuantizedWeight:
    zeros = weight.unpacked_zeros()
    return replace(
        weight,
        cols=codes.shape[1],
        block=(weight.block[0], width),
        codes=packing.pack(codes, weight.scheme.element.bits),
        scales=weight.scales[:, groups].contiguous(),
        zeros=pack_zeros(None if zeros is None else zeros[:, groups], weight.scheme),
    )


def _take_ordered_columns(weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
    assert weight.column_order is not None
    if (start, stop) == (0, weight.input_cols):
        return weight
    kept = ((weight.column_order >= start) & (weight.column_order < stop)).nonzero()[:, 0]
    return _regrouped(weight, kept, kept // weight.block[1], weight.column_order[kept].long() - start)


def _regrouped(weight: QuantizedWeight, columns: Tensor, groups: Tensor, inputs: Tensor) -> QuantizedWeight:
    """Return the weight with `columns`, which belong to `groups` and take `inputs`, laid side by side by group.

    Groups of uneven size, as a tensor-parallel rank has, are padded to whole narrow groups.
    """
    groups, by_group = groups.sort(stable=True)
    counts = torch.bincount(groups, minlength=weight.scales.shape[1])
    is_even = bool((counts[:-1] == weight.block[1]).all()) and int(counts[-1]) <= weight.block[1]
    width = weight.block[1] if is_even else _NARROWEST_GROUP
    runs = (counts + width - 1) // width
    padding_before = pad((runs * width - counts).cumsum(0), (1, 0))
    positions = torch.arange(len(groups), device=groups.device) + padding_before[groups]
    sources = groups.new_zeros(int(positions[-1]) + 1)
    order = torch.full_like(sources, -1, dtype=torch.int32)
    sources[positions], order[positions] = columns[by_group], inputs[by_group].int()
    regrouped = _with_columns(weight, weight.unpacked_codes()[:, sources], torch.repeat_interleave(runs), width)
    return replace(regrouped, column_order=order.to(weight.codes.device))
