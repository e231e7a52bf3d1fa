"""Weights as the CPU kernels read them: in panels of 32 rows, which `csrc/cpu/problem.h` describes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mixedq.kernels.cpu.library import OUT_OF_RANGE, Library, built_library, describe, failure, was_allocated_here
from vllm_mixedq.numerics import packing, sharding
from vllm_mixedq.numerics.weights import QuantizedWeight, pack_zeros
from vllm_mixedq.schemes.schema import ceil_div

_PANEL_ROWS = 32


def join_rows(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Return what `sharding.join_rows` does. On a CPU the codes go into memory that `in_panels` can reuse."""
    if len(weights) == 1 or not weights[0].codes.is_cpu or (library := built_library()) is None:
        return sharding.join_rows(weights)
    return sharding.join_rows(weights, library.empty_bytes(sum(w.rows for w in weights), weights[0].packed_cols))


def in_panels(library: Library, weight: QuantizedWeight, may_overwrite: bool = False) -> QuantizedWeight:
    """Return the weight laid out in panels."""
    codes, scales, zeros = weight.codes.contiguous(), weight.scales, weight.unpacked_zeros()
    if weight.block[0] == 1:
        if zeros is not None:
            by_panel = _by_panel(zeros)
            packed = packing.pack(by_panel.flatten(0, 1), weight.scheme.element.bits)
            weight = replace(weight, zeros=packed.unflatten(0, by_panel.shape[:2]))
        scales = _by_panel(scales)
    weight = replace(
        weight, scales=scales.contiguous(), zeros=None if weight.zeros is None else weight.zeros.contiguous()
    )
    if codes.is_meta:
        return replace(weight, codes=codes.new_empty(_codes_shape(weight)))
    _require_codes(codes, (weight.rows, weight.packed_cols))
    shape = _codes_shape(weight)
    # Touching fresh pages costs more than the transposing does.
    in_place = may_overwrite and was_allocated_here(codes) and shape[0] * shape[1] == codes.numel()
    weight = replace(weight, codes=codes.view(shape) if in_place else library.empty_bytes(*shape))
    if status := library.lay_out(library.runtime(), describe(weight), codes.data_ptr()):
        raise failure(status)
    return weight


def in_rows(library: Library, weight: QuantizedWeight) -> QuantizedWeight:
    """Return a weight that is in panels in the plain layout."""
    if weight.codes.is_meta:
        codes = weight.codes.new_empty(weight.rows, weight.packed_cols)
    else:
        on_cpu = replace(weight, codes=weight.codes.cpu())
        codes = _codes_of_rows(library, on_cpu, torch.arange(weight.rows, device="cpu")).to(weight.codes.device)
    if weight.block[0] != 1:
        return replace(weight, codes=codes)
    scales, zeros = _scales_of_rows(weight, torch.arange(weight.rows, device=codes.device))
    return replace(weight, codes=codes, scales=scales, zeros=pack_zeros(zeros, weight.scheme))


def look_up(library: Library, weight: QuantizedWeight, row_numbers: Tensor) -> Tensor:
    """Return those rows of a weight in panels, in float32."""
    _require_scales(weight)
    out = weight.codes.new_empty(row_numbers.numel(), weight.cols, dtype=torch.float32)
    return _read_into(out, library.look_up, library, weight, row_numbers.to("cpu", torch.int64).contiguous())


def _codes_shape(weight: QuantizedWeight) -> tuple[int, int]:
    bits = weight.scheme.element.bits
    unit_cols = 32 if bits % 2 else 16
    return ceil_div(weight.rows, _PANEL_ROWS), ceil_div(weight.cols, unit_cols) * unit_cols * bits * _PANEL_ROWS // 8


def _require_codes(codes: Tensor, shape: tuple[int, int]) -> None:
    if not (codes.is_cpu and codes.dtype == torch.uint8 and codes.shape == shape and codes.is_contiguous()):
        raise ValueError(
            f"the codes must be contiguous torch.uint8 {list(shape)} on cpu, "
            f"not {codes.dtype} {list(codes.shape)} on {codes.device}"
        )


def _by_panel(by_row: Tensor) -> Tensor:
    """Turn `[rows, groups]` into `[panels, groups, 32]`."""
    if ragged := -len(by_row) % _PANEL_ROWS:
        by_row = pad(by_row, (0, 0, 0, ragged))
    return by_row.unflatten(0, (-1, _PANEL_ROWS)).transpose(1, 2).contiguous()


def _require_scales(weight: QuantizedWeight) -> None:
    """Raise unless the scales, zero points and global scales are all that the library will read."""
    height, num_groups = weight.block[0], ceil_div(weight.cols, weight.block[1])
    num_runs, run = (
        (ceil_div(weight.rows, _PANEL_ROWS), _PANEL_ROWS) if height == 1 else (1, ceil_div(weight.rows, height))
    )
    wanted = [("scales", weight.scales, num_runs * num_groups * run)]
    if weight.zeros is not None:
        packed_run = packing.packed_length(run, weight.scheme.element.bits)
        wanted.append(("zero points", weight.zeros, num_runs * num_groups * packed_run))
    for name, tensor, count in wanted:
        if not (tensor.is_cpu and tensor.numel() == count and tensor.is_contiguous()):
            raise ValueError(f"the {name} must be {count} contiguous values on cpu, not {list(tensor.shape)}")
    scales = weight.global_scales
    if scales is not None and not (
        scales.is_cpu and scales.dtype == torch.float32 and scales.is_contiguous() and weight.rows % len(scales) == 0
    ):
        raise ValueError(f"the global scales must be contiguous float32 on cpu, and divide {weight.rows} rows")


def _codes_of_rows(library: Library, weight: QuantizedWeight, row_numbers: Tensor) -> Tensor:
    out = weight.codes.new_empty(row_numbers.numel(), weight.packed_cols)
    return _read_into(out, library.read_rows, library, weight, row_numbers)


def _read_into(
    out: Tensor, read: Callable[..., int], library: Library, weight: QuantizedWeight, row_numbers: Tensor
) -> Tensor:
    _require_codes(weight.codes, _codes_shape(weight))
    status = read(library.runtime(), describe(weight), row_numbers.data_ptr(), row_numbers.numel(), out.data_ptr())
    if status == OUT_OF_RANGE:
        raise IndexError(f"a row number is outside 0 to {weight.rows - 1}")
    if status:
        raise failure(status)
    return out


def _scales_of_rows(weight: QuantizedWeight, row_numbers: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return `[M, groups]` scales, and the zero points unpacked to a byte each."""
    bits, zeros = weight.scheme.element.bits, weight.zeros
    if weight.block[0] != 1:
        block_rows = row_numbers // weight.block[0]
        return weight.scales[block_rows], None if zeros is None else packing.take(zeros, bits, block_rows).T
    panels, offsets = row_numbers // _PANEL_ROWS, row_numbers % _PANEL_ROWS
    if zeros is not None:
        needed, positions = (panels, torch.arange(len(panels))) if zeros.is_meta else panels.unique(return_inverse=True)
        unpacked = packing.unpack(zeros[needed].flatten(0, 1), bits, _PANEL_ROWS)
        zeros = unpacked.unflatten(0, (len(needed), zeros.shape[1]))[positions, :, offsets]
    return weight.scales[panels, :, offsets].contiguous(), zeros
