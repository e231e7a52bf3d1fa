"""Turn a checkpoint's tensors for one module into a `QuantizedWeight`, with every value unchanged."""

from collections.abc import Mapping

import torch
from torch import Tensor

from vllm_mixedq.errors import CheckpointError
from vllm_mixedq.numerics import codes, packing, sharding
from vllm_mixedq.numerics.quantizer import require_finite
from vllm_mixedq.numerics.weights import QuantizedWeight, pack_zeros, slabs
from vllm_mixedq.recipes.checkpoint import DAMAGED
from vllm_mixedq.recipes.headers import TensorInfo
from vllm_mixedq.recipes.storage import Packing, Role, Storage, describe, why_not_stored_as
from vllm_mixedq.schemes.elements import E4M3, Scale
from vllm_mixedq.schemes.schema import ceil_div

DTYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.int32: "I32",
    torch.int64: "I64",
}
# The nibble of an AWQ word that holds each of its eight rows.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def info_of(tensor: Tensor) -> TensorInfo:
    return TensorInfo(DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape))


class StoredModule:
    """One module's tensors, by their names within it, checked against how they should be stored."""

    def __init__(
        self,
        storage: Storage,
        name: str,
        tensors: Mapping[str, Tensor],
        shape: tuple[int, int],
        device: torch.device,
    ) -> None:
        if problem := why_not_stored_as(storage, name, {leaf: info_of(t) for leaf, t in tensors.items()}, shape):
            raise CheckpointError(f"{problem}. {DAMAGED}")
        self._storage = storage
        self._rows, self._cols = shape
        self._device = device
        self._tensors = {storage.role_of(leaf): tensor for leaf, tensor in tensors.items()}
        self._names = {storage.role_of(leaf): describe(name, leaf) for leaf in tensors}
        self._block = storage.weight.block_shape(*shape)
        self._grid = ceil_div(self._rows, self._block[0]), ceil_div(self._cols, self._block[1])
        self._is_transposed = storage.packing in (Packing.GPTQ, Packing.AWQ)

    def weight(self) -> QuantizedWeight:
        scheme = self._storage.weight
        weight = QuantizedWeight(
            scheme,
            self._rows,
            self._cols,
            self._block,
            self._codes(),
            self._scales(),
            pack_zeros(self._zeros(), scheme),
            self._single_scale("global_scale", self._storage.inverse_globals) if scheme.global_scale else None,
            self._storage.hadamard_block,
        )
        if "column_groups" not in self._tensors:
            return weight
        groups = self._take("column_groups").flatten().long()
        if groups.min() < 0 or groups.max() >= self._grid[1]:
            raise self._error("column_groups", f"names a group outside 0 to {self._grid[1] - 1}")
        return sharding.group_columns(weight, groups)

    def input_scale(self) -> Tensor:
        input = self._storage.input
        return self._single_scale("input_scale", self._storage.inverse_globals and not (input and input.static))

    def _take(self, role: Role) -> Tensor:
        return self._tensors[role].to(self._device, copy=True)

    def _error(self, role: Role, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._names[role]} {problem}. {DAMAGED}")

    def _single_scale(self, role: Role, is_inverse: bool) -> Tensor:
        scale = self._take(role).float().reshape(1)
        scale = 1 / scale if is_inverse else scale
        require_finite(scale, self._names[role])
        if role == "input_scale" and scale <= 0:
            raise self._error(role, "is not positive")
        return scale

    def _codes(self) -> Tensor:
        element = self._storage.weight.element
        size = self._rows, packing.packed_length(self._cols, element.bits)
        packed = torch.empty(size, dtype=torch.uint8, device=self._device)
        for rows in slabs(self._rows, self._cols, self._device, multiple=8):
            slab = self._unpacked_rows(rows)
            if codes.has_non_finite(element, slab):
                raise self._error("codes", "holds NaN or infinity")
            packed[rows] = packing.pack(slab, element.bits)
        return packed

    def _unpacked_rows(self, rows: slice) -> Tensor:
        element, layout, source = self._storage.weight.element, self._storage.packing, self._tensors["codes"]
        if layout is Packing.AWQ:
            return _unpack_awq(source[:, rows.start // 8 : ceil_div(rows.stop, 8)].to(self._device)).T
        slab = (source.T if layout is Packing.GPTQ else source)[rows].to(self._device)
        if layout is not Packing.BYTES:
            return packing.unpack_stream(slab, element.bits, self._cols)
        return slab.view(torch.uint8) + element.midpoint if element.is_integer else slab.view(torch.uint8)

    def _scales(self) -> Tensor:
        kind, scales = self._storage.weight.scale, self._take("scales")
        scales = (
            scales.reshape(self._grid[::-1]).T if self._is_transposed else scales.reshape(self._grid)
        ).contiguous()
        if scales.element_size() == 1:
            scales = scales.view(torch.uint8)
            if codes.has_non_finite(E4M3, scales) if kind is Scale.E4M3 else (scales == 255).any():
                raise self._error("scales", "holds NaN")
            return scales
        require_finite(scales, self._names["scales"])
        if kind is Scale.UE8M0:
            exponents = codes.encode_scales(kind, scales.float())
            if ((codes.decode_scales(kind, exponents) != scales) & (scales.abs() >= codes.SMALLEST_SCALE)).any():
                raise self._error("scales", "is not made of powers of two, as the config's ue8m0 says")
            return exponents
        return scales if kind is Scale.HALF and scales.element_size() == 2 else scales.float()

    def _zeros(self) -> Tensor | None:
        if "zeros" not in self._tensors:
            return None
        scheme, layout, zeros = self._storage.weight, self._storage.packing, self._take("zeros")
        bits, num_rows = scheme.element.bits, self._grid[0]
        if layout is Packing.BYTES:
            zeros = zeros.reshape(self._grid).view(torch.uint8) + scheme.element.midpoint
        else:
            by_group = zeros.reshape(self._grid[1], -1) if self._is_transposed else zeros.reshape(-1, self._grid[1]).T
            if self._storage.zeros_minus_one:
                zeros = _unpack_zeros_plus_one(by_group, bits, num_rows).T
            elif layout is Packing.AWQ:
                zeros = _unpack_awq(by_group)[:, :num_rows].T
            else:
                zeros = packing.unpack_stream(by_group, bits, num_rows).T
        if scheme.zero_point:
            return zeros
        if (zeros != scheme.element.midpoint).any():
            raise self._error("zeros", "holds zero points, where the config says that the weight is symmetric")
        return None


def _unpack_awq(words: Tensor) -> Tensor:
    nibbles = packing.unpack_stream(words, 4, 8 * words.shape[1])
    return nibbles.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)


def _unpack_zeros_plus_one(words: Tensor, bits: int, count: int) -> Tensor:
    if 32 % bits:
        return (packing.unpack_stream(words, bits, count) + 1) & ((1 << bits) - 1)
    # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
    ones = sum(1 << shift for shift in range(0, 32, bits))
    return packing.unpack_stream(words + ones, bits, count)
