"""How one quantized layer lies on disk, and whether a set of tensors fits that."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal

from vllm_mixedq.errors import printable
from vllm_mixedq.recipes.headers import TensorInfo
from vllm_mixedq.schemes.elements import E4M3, E5M2, Scale
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import InputScheme, WeightScheme, ceil_div

Role = Literal["codes", "scales", "zeros", "global_scale", "column_groups", "input_scale", "shape", "unused"]

FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")
_BYTE_DTYPES = {E4M3: "F8_E4M3", E5M2: "F8_E5M2"}
_SCALE_DTYPES = {Scale.UE8M0: ("U8", "F8_E8M0", *FLOAT_DTYPES), Scale.E4M3: ("F8_E4M3",)}


class Packing(Enum):
    """Where a weight's codes are, for `b`-bit codes. Bit streams start at the lowest bit."""

    BYTES = auto()  # [N, K], one signed integer or FP8 value a byte
    NIBBLES = auto()  # [N, K / 2]
    WORDS = auto()  # int32 [N, K * b / 32]; zero points [N * b / 32, groups]
    GPTQ = auto()  # int32 [K * b / 32, N]; zero points [groups, N * b / 32]; scales [groups, N]
    AWQ = auto()  # int32 [K, N / 8], interleaved; zero points and scales as GPTQ's


@dataclass(frozen=True)
class Slot:
    """A tensor of a layer, and the names that it goes by."""

    role: Role
    names: tuple[str, ...]
    required: bool = True


@dataclass(frozen=True)
class Storage:
    weight: WeightScheme
    input: InputScheme | None
    packing: Packing
    slots: tuple[Slot, ...]
    zeros_minus_one: bool = False
    """GPTQ's first version stores each zero point less one."""
    inverse_globals: bool = False
    """compressed-tensors stores the reciprocals of its global scales."""
    hadamard_block: int = 1
    input_refusal: str | None = None
    """Why the checkpoint's own input scheme cannot be served, if it cannot."""

    @property
    def has_input_scale(self) -> bool:
        return any(slot.role == "input_scale" and slot.required for slot in self.slots)

    def role_of(self, tensor_name: str) -> Role | None:
        return next((slot.role for slot in self.slots if tensor_name in slot.names), None)

    def settled(self, tensors: Mapping[str, TensorInfo]) -> "Storage":
        """Fix what the config leaves open by what is really there."""
        slots = tuple(Slot(slot.role, (name,)) for slot in self.slots for name in slot.names if name in tensors)
        scales = next(tensors[slot.names[0]] for slot in slots if slot.role == "scales")
        is_wide = self.weight.scale is Scale.HALF and scales.dtype not in ("BF16", "F16")
        return replace(self, slots=slots, weight=replace(self.weight, wide_scales=is_wide))


def describe(module: str, leaf: str, info: TensorInfo | None = None) -> str:
    return printable(f"'{module}.{leaf}'" + (f" in {info.file}" if info and info.file else ""))


def why_not_16_bit(module: str, tensors: Mapping[str, TensorInfo]) -> str | None:
    for leaf, info in tensors.items():
        if leaf in ("weight", "qweight", "weight_packed") and info.dtype not in FLOAT_DTYPES:
            return f"{describe(module, leaf, info)} is {printable(info.dtype)}"
    for leaf, info in tensors.items():
        if leaf.startswith("weight_scale") or leaf == "scales":
            return f"{describe(module, leaf, info)} is a scale beside a weight that is not quantized"
    return None


def why_not_stored_as(
    storage: Storage, module: str, tensors: Mapping[str, TensorInfo], shape: tuple[int, int] | None
) -> str | None:
    """Return how a module's tensors contradict the storage, or None if they fit. `shape` is `(N, K)`."""
    scheme = name_of(storage.weight)
    for slot in storage.slots:
        present = [name for name in slot.names if name in tensors]
        if not present or slot.role == "unused":
            if slot.required and not present:
                return f"the tensor {describe(module, slot.names[0])} is missing, and {scheme} needs it"
            continue
        info = tensors[present[0]]
        tensor = describe(module, present[0], info)
        if len(present) > 1:
            return f"{tensor} and {describe(module, present[1])} are both there, and {scheme} has one of them"
        dtypes = _dtypes(storage, slot.role)
        if info.dtype not in dtypes:
            return f"{tensor} is {printable(info.dtype)}, where {scheme} has {' or '.join(dtypes[:3])}"
        if shape and _squeezed(info.shape) != _squeezed(expected := _shape(storage, slot.role, *shape)):
            return (
                f"{tensor} has shape {list(info.shape)}, where {scheme} of a {list(shape)} weight has {list(expected)}"
            )
    for leaf, info in tensors.items():
        if leaf.startswith(("weight_", "input_", "qzeros", "g_idx", "pre_quant")) and not storage.role_of(leaf):
            return f"{describe(module, leaf, info)} is no part of {scheme} with input {name_of(storage.input)}"
    return None


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)


def _dtypes(storage: Storage, role: Role) -> tuple[str, ...]:
    if role == "codes" and storage.packing is Packing.BYTES:
        return (_BYTE_DTYPES.get(storage.weight.element, "I8"),)
    if role == "codes" and storage.packing is Packing.NIBBLES:
        return ("U8", "I8")
    if role == "zeros" and storage.packing is Packing.BYTES:
        return ("I8",)
    if role in ("codes", "zeros"):
        return ("I32",)
    if role in ("column_groups", "shape"):
        return ("I32", "I64")
    return _SCALE_DTYPES.get(storage.weight.scale, FLOAT_DTYPES) if role == "scales" else FLOAT_DTYPES


def _shape(storage: Storage, role: Role, rows: int, cols: int) -> tuple[int, ...]:
    bits, packing = storage.weight.element.bits, storage.packing
    height, width = storage.weight.block_shape(rows, cols)
    grid = ceil_div(rows, height), ceil_div(cols, width)
    is_transposed = packing in (Packing.GPTQ, Packing.AWQ)
    if role == "codes":
        return {
            Packing.BYTES: (rows, cols),
            Packing.NIBBLES: (rows, ceil_div(cols, 2)),
            Packing.WORDS: (rows, ceil_div(cols * bits, 32)),
            Packing.GPTQ: (ceil_div(cols * bits, 32), rows),
            Packing.AWQ: (cols, ceil_div(rows * bits, 32)),
        }[packing]
    if role == "zeros" and packing is not Packing.BYTES and math.prod(grid) > 1:
        grid = ceil_div(grid[0] * bits, 32), grid[1]
    if role in ("scales", "zeros"):
        return grid[::-1] if is_transposed else grid
    return {"column_groups": (cols,), "shape": (2,)}.get(role, ())
