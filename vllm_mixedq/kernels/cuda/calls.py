"""A multiplication as the library's calls, planned once for its shapes. The operands have been checked."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import BoundMixed, MixedOperands, Part, Routing
from vllm_mixedq.kernels.cuda import layout, library
from vllm_mixedq.kernels.cuda.launches import GemmShape, LaunchConfig, Weights, block_rows, launch_for
from vllm_mixedq.kernels.cuda.library import FIVE_POINTERS, THREE_POINTERS, TWO_POINTERS, Library, address
from vllm_mixedq.kernels.slabs import multiply_slab, slabs_of
from vllm_mixedq.schemes.schema import FP8_G128, FP8_STATIC, ActivationScheme, ceil_div

Quantize = Callable[[Tensor, int], tuple[Tensor, Tensor | None]]
"""From `x` and a static scale's address, or 0, to the codes and any dynamic scales."""

_RUN_ROWS = 4


def shape_of(operands: MixedOperands, parts: Sequence[Part]) -> GemmShape:
    """Return the shape of the launch that runs these parts together."""
    schemes = [part.weight.scheme for part in parts]
    widths = frozenset(scheme.element.bits for scheme in schemes if layout.is_in_lane_order(scheme))
    rows = sum(rows for _, rows in {(part.first_row, part.weight.rows) for part in parts})
    num_experts = 0 if operands.routing is None else operands.routing.num_experts
    weights = Weights(widths, parts[0].input, is_grouped=num_experts > 0)
    return GemmShape(len(operands.out), rows, operands.x.shape[1], weights, num_experts)


def plan(lib: Library, operands: MixedOperands) -> BoundMixed:
    gpu, calls = lib.gpu_of(operands.x.device), []
    for numbers in _launch_groups(operands.parts):
        shape = shape_of(operands, [operands.parts[number] for number in numbers])
        launch = launch_for(operands.config, shape, gpu, operands.batch_invariant)
        if launch.slab_mib:
            calls += [_plan_slabs(lib, operands, run, launch) for run in _neighbours(operands.parts, numbers)]
        else:
            calls += _plan_gemms(lib, operands, numbers, shape, launch)

    def multiply(x: Tensor, bias: Tensor | None, out: Tensor, routing: Routing | None, addresses: list[int]) -> None:
        for call in calls:
            call(x, bias, out, routing, addresses)

    return calls[0] if len(calls) == 1 else multiply


def plan_quantization(lib: Library, x: Tensor, scheme: ActivationScheme) -> Quantize:
    (m, k), device, sizes = x.shape, x.device.index or 0, library.input_sizes(x, scheme, is_quantized=False)
    groups = ceil_div(k, layout.STEP_COLS) if scheme == FP8_G128 else 1

    def quantize(x: Tensor, static_scale: int) -> tuple[Tensor, Tensor | None]:
        codes = x.new_empty(m, k, dtype=torch.uint8)
        scales = None if static_scale else x.new_empty(m, groups, dtype=torch.float32)
        if m:
            source = TWO_POINTERS.pack(x.data_ptr(), static_scale) + sizes
            targets = TWO_POINTERS.pack(codes.data_ptr(), static_scale or address(scales))
            lib.launch(lib.quantize, source + targets, device)
        return codes, scales

    return quantize


def _launch_groups(parts: Sequence[Part]) -> list[list[int]]:
    """Return the numbers of the parts that one kernel and one input serve, in the order of their outputs."""
    groups: dict[object, list[int]] = {}
    for number, part in sorted(enumerate(parts), key=lambda entry: entry[1].first_row):
        # Each static scale gives other codes.
        key = layout.is_in_lane_order(part.weight.scheme), part.input, part.input == FP8_STATIC and number
        groups.setdefault(key, []).append(number)
    return list(groups.values())


def _neighbours(parts: Sequence[Part], numbers: list[int]) -> list[list[int]]:
    """Return the runs of these parts whose outputs follow one another."""
    runs = [numbers[:1]]
    for before, number in itertools.pairwise(numbers):
        if parts[before].first_row + parts[before].weight.rows != parts[number].first_row:
            runs.append([])
        runs[-1].append(number)
    return runs


def _offset_of(number: int) -> int:
    """Return where a part's six addresses start among those of `MixedOperands.tensors`."""
    return 5 + 6 * number


def _part_pointers(addresses: list[int], offset: int) -> bytes:
    codes, scales, zeros, global_scales, _, expert_indices = addresses[offset : offset + 6]
    return FIVE_POINTERS.pack(codes, scales, zeros, global_scales, expert_indices)


def _plan_gemms(
    lib: Library, operands: MixedOperands, numbers: list[int], shape: GemmShape, launch: LaunchConfig
) -> list[BoundMixed]:
    chunks = [numbers[first : first + library.MAX_PARTS] for first in range(0, len(numbers), library.MAX_PARTS)]
    return [_plan_gemm(lib, operands, chunk, shape, launch) for chunk in chunks]


def _plan_gemm(
    lib: Library, operands: MixedOperands, numbers: list[int], shape: GemmShape, launch: LaunchConfig
) -> BoundMixed:
    x, out, parts = operands.x, operands.out, [operands.parts[number] for number in numbers]
    device, scheme, first_row = x.device.index or 0, shape.weights.input, parts[0].first_row
    n = max(part.first_row + part.weight.rows for part in parts) - first_row
    # The second launch of a split adds up every output from the first to the last, four at a time.
    is_aligned = not any((part.first_row - first_row) % _RUN_ROWS for part in parts)
    splits = launch.splits if is_aligned and len(_neighbours(operands.parts, numbers)) == 1 else 1

    first_blocks: dict[tuple[int, int], int] = {}
    row_blocks, tiles, part_fields = 0, shape.tiles(launch.tokens), []
    for number, part in zip(numbers, parts, strict=True):
        if (outputs := (part.first_row, part.weight.rows)) not in first_blocks:
            first_blocks[outputs] = row_blocks
            row_blocks += ceil_div(part.weight.rows, block_rows(launch, shape.weights))
        sizes = library.part_sizes(part.weight, part.first_row - first_row, first_blocks[outputs])
        part_fields.append((_offset_of(number), sizes))

    quantize = plan_quantization(lib, x, scheme) if scheme is not None and not launch.fused else None
    sort = _plan_sort(lib, shape, launch.tokens, device) if shape.needs_sort else None
    static_scale = _offset_of(numbers[0]) + 4 if scheme == FP8_STATIC else None
    input_sizes = library.input_sizes(x, scheme, is_quantized=quantize is not None)
    routing_sizes = library.ROUTING_SIZES.pack(shape.num_experts, shape.m // len(x))
    problem_sizes = library.PROBLEM_SIZES.pack(
        *(out.stride(0), out.shape[1], n, tiles, row_blocks),
        *(launch.tokens, launch.depth, launch.row_warps, splits, launch.early, 0, len(parts)),
    )
    no_parts = bytes((library.MAX_PARTS - len(parts)) * library.PART_BYTES)
    skipped, partials_shape = first_row * x.itemsize, (splits, shape.m, ceil_div(n, _RUN_ROWS), _RUN_ROWS)

    def multiply(x: Tensor, bias: Tensor | None, out: Tensor, routing: Routing | None, addresses: list[int]) -> None:
        values, biases, tile_experts, pair_scales, outputs = addresses[:5]
        scales, tile_pairs = addresses[static_scale] if static_scale else 0, 0
        if sort is not None and routing is not None:
            tile_experts, tile_pairs = sort(routing)
        if quantize is not None:
            quantized, own_scales = quantize(x, scales)
            values, scales = quantized.data_ptr(), scales or address(own_scales)
        partial_sums = x.new_empty(partials_shape, dtype=torch.float32) if splits > 1 else None
        fields = [
            TWO_POINTERS.pack(values, scales),
            input_sizes,
            THREE_POINTERS.pack(tile_experts, tile_pairs, pair_scales),
            routing_sizes,
            THREE_POINTERS.pack(biases and biases + skipped, outputs + skipped, address(partial_sums)),
            problem_sizes,
        ]
        for offset, sizes in part_fields:
            fields += _part_pointers(addresses, offset), sizes
        fields.append(no_parts)
        lib.launch(lib.multiply, b"".join(fields), device)

    return multiply


def _plan_sort(lib: Library, shape: GemmShape, tokens: int, device: int) -> Callable[[Routing], tuple[int, int]]:
    """Return a function to the addresses of the tiles' experts and pairs. A routing is sorted once for a tile size."""
    tiles, key = shape.tiles(tokens), ("cuda", tokens)

    def sort(routing: Routing) -> tuple[int, int]:
        ids, table = routing.expert_ids, routing.sortings.get(key)
        is_sorted = table is not None
        if table is None:
            table = routing.sortings[key] = ids.new_empty(tiles * (1 + tokens))
        tile_experts = table.data_ptr()
        tile_pairs = tile_experts + tiles * table.itemsize
        if not is_sorted:
            sizes = shape.m, shape.num_experts, tiles, tokens
            lib.launch(lib.sort, library.SORTING.pack(ids.data_ptr(), tile_experts, tile_pairs, *sizes), device)
        return tile_experts, tile_pairs

    return sort


def _plan_slabs(lib: Library, operands: MixedOperands, numbers: list[int], launch: LaunchConfig) -> BoundMixed:
    """Return the multiplication by neighbouring parts that decodes a slab of rows, calls cuBLAS, and goes on."""
    x, parts = operands.x, [operands.parts[number] for number in numbers]
    device, k, dtype = x.device.index or 0, x.shape[1], library.DTYPES[x.dtype]
    first_row, end_row = parts[0].first_row, parts[-1].first_row + parts[-1].weight.rows
    padded_k = ceil_div(k, layout.STEP_COLS) * layout.STEP_COLS
    row_bytes = padded_k * x.itemsize

    slabs = []
    for rows in slabs_of(range(first_row, end_row), row_bytes, launch.slab_mib << 20):
        start, stop, decodings = rows.start, rows.stop, []
        for number, part in zip(numbers, parts, strict=True):
            low, high = max(start, part.first_row), min(stop, part.first_row + part.weight.rows)
            if low < high:
                where = (low - start) * row_bytes, low - part.first_row, high - low
                decodings.append((_offset_of(number), library.part_sizes(part.weight), *where))
        slabs.append((rows, decodings))
    height = slabs[0][0].stop - first_row

    def multiply(x: Tensor, bias: Tensor | None, out: Tensor, routing: Routing | None, addresses: list[int]) -> None:
        buffer = x.new_empty(height, padded_k)
        for rows, decodings in slabs:
            for offset, sizes, skipped, first, count in decodings:
                tail = library.DECODING_TAIL.pack(0, buffer.data_ptr() + skipped, first, count, k, dtype)
                lib.launch(lib.decode, _part_pointers(addresses, offset) + sizes + tail, device)
            multiply_slab(x, buffer, bias, rows, out)

    return multiply
