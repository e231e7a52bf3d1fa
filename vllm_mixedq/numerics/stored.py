"""Turn a checkpoint's tensors for one module into a `QuantizedWeight`, with every value unchanged."""

import math
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mixedq.checkpoints.checkpoint import DAMAGED
from vllm_mixedq.checkpoints.headers import TensorInfo
from vllm_mixedq.checkpoints.storage import Packing, Storage, TensorRole, describe, why_not_stored_as
from vllm_mixedq.errors import CheckpointError
from vllm_mixedq.numerics import codes, packing, sharding
from vllm_mixedq.numerics.checks import Checks, refuse_if
from vllm_mixedq.numerics.quantizer import require_finite
from vllm_mixedq.numerics.weights import QuantizedWeight, pack_zeros, slabs
from vllm_mixedq.schemes.elements import E4M3, Scale
from vllm_mixedq.schemes.schema import WHOLE, ceil_div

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
_AWQ_PACKINGS = (Packing.AWQ, Packing.AWQ_IN_ORDER)


def info_of(tensor: Tensor) -> TensorInfo:
    return TensorInfo(DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape))


class StoredModule:
    """One module's tensors, by their names within it, checked against how they should be stored.

    They are sliced before they are copied, so that the device gets only the part that is asked for.
    """

    def __init__(
        self,
        storage: Storage,
        name: str,
        tensors: Mapping[str, Tensor],
        shape: tuple[int, int],
        device: torch.device,
        checks: Checks | None = None,
    ) -> None:
        if problem := why_not_stored_as(storage, name, {leaf: info_of(t) for leaf, t in tensors.items()}, shape):
            raise CheckpointError(f"{problem}. {DAMAGED}")
        self.rows, self.cols = shape
        self.hadamard_block = storage.hadamard_block
        self._storage = storage
        self._device = device
        self._checks = checks
        self._tensors = {storage.role_of(leaf): tensor for leaf, tensor in tensors.items()}
        self._names = {storage.role_of(leaf): describe(name, leaf) for leaf in tensors}
        self._block = storage.weight.block_shape(*shape)
        self._grid = ceil_div(self.rows, self._block[0]), ceil_div(self.cols, self._block[1])

    def weight(self, rows: slice | None = None, cols: slice | None = None) -> QuantizedWeight:
        """Return the part `rows` by `cols`, laid out as `sharding` would cut it from the whole."""
        rows, cols = rows or slice(0, self.rows), cols or slice(0, self.cols)
        scheme, (height, width), order = self._storage.weight, self._block, self._column_groups
        new_height = sharding.height_after_cut(scheme, height, rows.start, rows.stop)
        block_rows = torch.arange(rows.start, rows.stop, new_height, device="cpu") // height
        groups, left_pad = slice(None), 0
        if scheme.block[1] == WHOLE:
            width = cols.stop - cols.start
        elif order is None:
            groups, left_pad = slice(cols.start // width, ceil_div(cols.stop, width)), cols.start % width
        zeros = None if self._zeros is None else pack_zeros(self._zeros[:, groups][block_rows], scheme)
        weight = QuantizedWeight(
            scheme=scheme,
            rows=rows.stop - rows.start,
            cols=left_pad + cols.stop - cols.start,
            block=(new_height, width),
            codes=self._codes(rows, cols, left_pad),
            scales=self._scales(block_rows, groups).to(self._device),
            zeros=None if zeros is None else zeros.to(self._device),
            global_scales=self._global_scale.to(self._device, copy=True) if scheme.global_scale else None,
            hadamard_block=self.hadamard_block,
            left_pad=left_pad,
        )
        return weight if order is None else sharding.group_columns(weight, order[cols])

    def input_scale(self, *, may_be_zero: bool = False) -> Tensor:
        """Return the checkpoint's static or global activation scale, on the device."""
        input = self._storage.input
        scale = self._single_scale("input_scale", self._storage.inverse_globals and not (input and input.static))
        self._refuse_if(scale[0] < 0 if may_be_zero else scale[0] <= 0, "input_scale", "is not positive")
        return scale.to(self._device, copy=True)

    def extremes(self, rows: slice) -> Tensor | None:
        """Return a few values of each row, its lowest and highest among them, if they are quick to find."""
        scheme, width = self._storage.weight, self._block[1]
        is_simple = not (scheme.zero_point or scheme.global_scale or "column_groups" in self._tensors)
        if self._storage.packing is not Packing.BYTES or not is_simple or self.cols % width:
            return None
        signed = self._tensors["codes"][rows].view(torch.int8).unflatten(1, (-1, width))
        if scheme.element.is_integer:
            values = torch.stack([signed.amin(2), signed.amax(2)], dim=2).float()
        else:
            # A float's code is a sign and a magnitude, so the most negative one is the highest unsigned byte.
            ends = torch.stack([signed.view(torch.uint8).amax(2), signed.amax(2).view(torch.uint8)], dim=2)
            values = codes.decode(scheme.element, ends, None)
        scales = self._scales(torch.arange(rows.start, rows.stop, device="cpu") // self._block[0], slice(None))
        return (values * codes.decode_scales(scheme.scale, scales)[..., None]).flatten(1)

    def require_no_effect(self) -> None:
        """Raise if the tensors hold an act-order or zero points that the config does not declare."""
        if self._column_groups is not None:
            raise CheckpointError(
                f"{self._names['column_groups']} reorders the columns, where the config has no act-order. Set "
                '`desc_act: true` or `actorder: "group"` in the config, or load the weights from safetensors files.'
            )
        _ = self._zeros  # reading a symmetric weight's zero points checks them

    def _refuse_if(self, is_wrong: Tensor, role: TensorRole, problem: str) -> None:
        refuse_if(is_wrong, f"{self._names[role]} {problem}. {DAMAGED}", self._checks)

    @cached_property
    def _global_scale(self) -> Tensor:
        return self._single_scale("global_scale", self._storage.inverse_globals)

    def _single_scale(self, role: TensorRole, is_inverse: bool) -> Tensor:
        scale = self._tensors[role].float().reshape(1)
        scale = 1 / scale if is_inverse else scale
        require_finite(scale, self._names[role], self._checks)
        return scale

    @cached_property
    def _column_groups(self) -> Tensor | None:
        """Each column's group (`g_idx`), on the host, or None if the columns are in their natural order."""
        if "column_groups" not in self._tensors:
            return None
        groups = self._tensors["column_groups"].flatten().cpu().long()
        # compressed-tensors fills an order that it does not use with -1.
        if torch.equal(groups, torch.arange(self.cols, device="cpu") // self._block[1]) or (groups == -1).all():
            return None
        is_outside = (groups < 0) | (groups >= self._grid[1])
        self._refuse_if(is_outside.any(), "column_groups", f"names a group outside 0 to {self._grid[1] - 1}")
        return groups

    def _codes(self, rows: slice, cols: slice, left_pad: int) -> Tensor:
        element, count = self._storage.weight.element, cols.stop - cols.start
        packed = None if left_pad else self._codes_without_repacking(rows, cols)
        if packed is None:
            size = rows.stop - rows.start, packing.packed_length(left_pad + count, element.bits)
            packed = torch.empty(size, dtype=torch.uint8, device=self._device)
            for slab in slabs(size[0], count, self._device, multiple=8):
                unpacked = self._unpacked(slice(rows.start + slab.start, rows.start + slab.stop), cols)
                packed[slab] = packing.pack(pad(unpacked, (left_pad, 0)) if left_pad else unpacked, element.bits)
        self._refuse_if(codes.has_non_finite(element, packed), "codes", "holds NaN or infinity")
        return packed

    def _codes_without_repacking(self, rows: slice, cols: slice) -> Tensor | None:
        """Return a copy of the codes if the checkpoint packs them as we do, or else None."""
        element, layout, source = self._storage.weight.element, self._storage.packing, self._tensors["codes"]
        bits = 8 if layout is Packing.BYTES else element.bits
        unit = max(8 * source.element_size() // bits, 1 if bits == 8 else 8)
        if layout in _AWQ_PACKINGS or 8 % bits or bits != element.bits or cols.start % unit or cols.stop % unit:
            return None
        per_item = 8 * source.element_size() // bits
        part = (source.T if layout is Packing.GPTQ else source)[rows, cols.start // per_item : cols.stop // per_item]
        copy = part.to(self._device, copy=True).contiguous()
        packed = copy.flatten().view(torch.uint8).view(len(copy), (cols.stop - cols.start) * bits // 8)
        if self._storage.signed_codes or (layout is Packing.BYTES and element.is_integer):
            packed ^= sum(element.midpoint << shift for shift in range(0, 8, bits))
        return packed

    def _unpacked(self, rows: slice, cols: slice) -> Tensor:
        element, layout, source = self._storage.weight.element, self._storage.packing, self._tensors["codes"]
        if layout is Packing.BYTES:
            part = source[rows, cols].to(self._device).view(torch.uint8)
            return part + element.midpoint if element.is_integer else part
        if layout in _AWQ_PACKINGS:
            words = source[cols, rows.start // 8 : ceil_div(rows.stop, 8)].to(self._device)
            part = _unpack_awq(words, layout)[:, rows.start % 8 :][:, : rows.stop - rows.start].T
        else:
            item_bits = 8 * source.element_size()
            start = cols.start - cols.start % (item_bits // math.gcd(item_bits, element.bits))
            items = slice(start * element.bits // item_bits, ceil_div(cols.stop * element.bits, item_bits))
            stream = (source.T if layout is Packing.GPTQ else source)[rows, items].to(self._device)
            part = packing.unpack_stream(stream, element.bits, cols.stop - start)[:, cols.start - start :]
        return part ^ element.midpoint if self._storage.signed_codes else part

    def _scales(self, block_rows: Tensor, groups: slice) -> Tensor:
        kind, scales = self._storage.weight.scale, self._tensors["scales"]
        is_exponents = scales.dtype == torch.float8_e8m0fnu
        scales = scales.view(torch.uint8) if scales.element_size() == 1 else scales
        scales = scales.reshape(self._grid[::-1]).T if self._storage.is_transposed else scales.reshape(self._grid)
        scales = scales[:, groups].index_select(0, block_rows.to(scales.device))
        if not scales.numel():
            return scales
        if scales.element_size() == 1:
            is_nan = codes.has_non_finite(E4M3, scales) if kind is Scale.E4M3 else scales.max() == 255
            self._refuse_if(is_nan, "scales", "holds NaN")
            return codes.decode_scales(Scale.UE8M0, scales) if is_exponents and kind is Scale.FP32 else scales
        require_finite(scales, self._names["scales"], self._checks)
        if kind is Scale.UE8M0:
            exponents = codes.encode_scales(kind, scales.float())
            differs = (codes.decode_scales(kind, exponents) != scales) & (scales.abs() >= codes.SMALLEST_SCALE)
            problem = (
                f"{self._names['scales']} is not made of powers of two, as the config's ue8m0 says. If the model "
                "was quantized again with plain scales, remove `scale_fmt` from its config."
            )
            refuse_if(differs.any(), problem, self._checks)
            return exponents
        return scales if kind is Scale.HALF and scales.element_size() == 2 else scales.float()

    @cached_property
    def _zeros(self) -> Tensor | None:
        """The zero point of every block, or None if the weight is symmetric."""
        if "zeros" not in self._tensors:
            return None
        scheme, layout, zeros = self._storage.weight, self._storage.packing, self._tensors["zeros"]
        bits, num_rows, midpoint = scheme.element.bits, self._grid[0], scheme.element.midpoint
        if layout is Packing.BYTES:
            zeros = (zeros.reshape(self._grid).int() + midpoint).to(torch.uint8)
        else:
            is_transposed = self._storage.is_transposed
            by_group = zeros.reshape(self._grid[1], -1) if is_transposed else zeros.reshape(-1, self._grid[1]).T
            if self._storage.zeros_minus_one:
                zeros = _unpack_zeros_plus_one(by_group, bits, num_rows, has_borrowed=scheme.zero_point).T
            elif layout in _AWQ_PACKINGS:
                zeros = _unpack_awq(by_group, layout)[:, :num_rows].T
            else:
                zeros = packing.unpack_stream(by_group, bits, num_rows).T
            zeros = zeros ^ midpoint if self._storage.signed_codes else zeros
        if scheme.zero_point:
            return zeros
        # Some writers of symmetric GPTQ fill the tensor with another constant, which stock vLLM never reads.
        is_used = zeros != (zeros[0, 0] if layout is Packing.GPTQ else midpoint)
        self._refuse_if(is_used.any(), "zeros", "holds zero points, where the config says that the weight is symmetric")
        return None


def _unpack_awq(words: Tensor, layout: Packing) -> Tensor:
    nibbles = packing.unpack_stream(words, 4, 8 * words.shape[1])
    # An AWQ word holds its four even rows, then its four odd ones.
    return nibbles.unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1) if layout is Packing.AWQ else nibbles


def _unpack_zeros_plus_one(words: Tensor, bits: int, count: int, has_borrowed: bool) -> Tensor:
    """Unpack GPTQ v1 zero points, which are stored less one."""
    if 32 % bits or not has_borrowed:
        return (packing.unpack_stream(words, bits, count) + 1) & ((1 << bits) - 1)
    # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
    ones = sum(1 << shift for shift in range(0, 32, bits))
    return packing.unpack_stream(words + ones, bits, count)
