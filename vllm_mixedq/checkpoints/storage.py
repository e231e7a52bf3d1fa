"""How one quantized layer is stored, and whether a set of tensors fits that."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Literal

from vllm_mixedq.checkpoints.headers import TensorInfo
from vllm_mixedq.errors import printable
from vllm_mixedq.schemes.elements import E4M3, E5M2, Scale
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import ActivationScheme, WeightScheme, ceil_div

TensorRole = Literal["codes", "scales", "zeros", "global_scale", "column_groups", "input_scale", "shape", "unused"]

FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")
_BYTE_DTYPES = {E4M3: "F8_E4M3", E5M2: "F8_E5M2"}
_SCALE_DTYPES = {
    Scale.FP32: (*FLOAT_DTYPES, "F8_E8M0"),
    Scale.UE8M0: ("U8", "F8_E8M0", *FLOAT_DTYPES),
    Scale.E4M3: ("F8_E4M3",),
}


class Packing(Enum):
    """How a weight's `b`-bit codes are laid out. Bit streams start at the lowest bit."""

    BYTES = auto()  # [N, K], one signed integer or FP8 value a byte
    BYTE_STREAM = auto()  # uint8 [N, K * b / 8]
    WORDS = auto()  # int32 [N, K * b / 32]; zero points [N * b / 32, groups]
    GPTQ = auto()  # int32 [K * b / 32, N]; zero points [groups, N * b / 32]; scales [groups, N]
    AWQ = auto()  # int32 [K, N / 8], interleaved; zero points and scales as GPTQ's
    AWQ_IN_ORDER = auto()  # the same, not interleaved


@dataclass(frozen=True)
class TensorSpec:
    """One of a stored layer's tensors: its role, and its possible names within the module."""

    role: TensorRole
    names: tuple[str, ...]
    required: bool = True
    in_files: tuple[str, ...] = ()
    """Further names that it has on disk, which the model changes into one of `names` as it loads."""

    @property
    def all_names(self) -> tuple[str, ...]:
        return self.names + self.in_files


@dataclass(frozen=True)
class Storage:
    """How a quantized layer is stored: its schemes, the packing of its codes, and its tensors."""

    weight: WeightScheme
    input: ActivationScheme | None
    packing: Packing
    specs: tuple[TensorSpec, ...]
    zeros_minus_one: bool = False
    """GPTQ's first version stores each zero point less one."""
    inverse_globals: bool = False
    """compressed-tensors stores the reciprocals of its global scales."""
    hadamard_block: int = 1
    input_refusal: str | None = None
    """Why the checkpoint's own input scheme cannot be served, if it cannot."""
    signed_codes: bool = False
    """Packed integers and their zero points are in two's complement, and not offset by the midpoint."""
    scale_dtype: str | None = field(default=None, compare=False)
    """As safetensors spells it, once the headers have been read."""

    @property
    def is_transposed(self) -> bool:
        return self.packing in (Packing.GPTQ, Packing.AWQ, Packing.AWQ_IN_ORDER)

    @property
    def has_input_scale(self) -> bool:
        return any(spec.role == "input_scale" and spec.required for spec in self.specs)

    def role_of(self, tensor_name: str) -> TensorRole | None:
        return next((spec.role for spec in self.specs if tensor_name in spec.all_names), None)

    def has_codes_among(self, tensors: Mapping[str, TensorInfo]) -> bool:
        """Say whether a module has this storage's tensor of codes, and not a 16-bit weight of the same name."""
        return any(self.role_of(leaf) == "codes" and info.dtype not in FLOAT_DTYPES for leaf, info in tensors.items())

    def with_tensors(self, tensors: Mapping[str, TensorInfo]) -> "Storage":
        """Return this storage with the names and the scale dtype that the module's tensors really have."""
        specs = tuple(
            TensorSpec(spec.role, (name,), required=spec.role != "unused")
            if name in spec.names
            else TensorSpec(spec.role, spec.names, in_files=(name,))
            for spec in self.specs
            for name in spec.all_names
            if name in tensors
        )
        scales = next(info for leaf, info in tensors.items() if self.role_of(leaf) == "scales")
        is_wide = self.weight.scale is Scale.HALF and scales.dtype not in ("BF16", "F16")
        return replace(self, specs=specs, weight=replace(self.weight, wide_scales=is_wide), scale_dtype=scales.dtype)


@dataclass(frozen=True)
class StockOnly:
    """A way of storing a layer that stock vLLM reads and that our schemes cannot hold."""

    name: str
    """What `explain` shows in place of a scheme, such as `torchao`."""
    reason: str
    """A clause that says what our schemes lack, such as "its outputs are quantized"."""


def describe(module: str, leaf: str, info: TensorInfo | None = None) -> str:
    """Return a tensor's name, and its file if that is known, for a message."""
    return printable(f"'{module}.{leaf}'" + (f" in {info.file}" if info and info.file else ""))


def is_plain(tensors: Mapping[str, TensorInfo]) -> bool:
    """Say whether a module is 16-bit whatever its format: it has a floating weight, and at most a bias."""
    return "weight" in tensors and tensors["weight"].dtype in FLOAT_DTYPES and tensors.keys() <= {"weight", "bias"}


def why_not_16_bit(module: str, tensors: Mapping[str, TensorInfo]) -> str | None:
    """Return which tensor shows that the module is quantized, or None if none does."""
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
    for spec in storage.specs:
        present = [name for name in spec.all_names if name in tensors]
        if not present or spec.role == "unused":
            if spec.required and not present:
                return f"the tensor {describe(module, spec.names[0])} is missing, and {scheme} needs it"
            continue
        info = tensors[present[0]]
        tensor = describe(module, present[0], info)
        if len(present) > 1:
            return f"{tensor} and {describe(module, present[1])} are both there, and {scheme} has one of them"
        dtypes = _dtypes(storage, spec.role)
        if info.dtype not in dtypes:
            return f"{tensor} is {printable(info.dtype)}, where {scheme} has {' or '.join(dtypes[:3])}"
        if shape and _squeezed(info.shape) != _squeezed(expected := _shape(storage, spec.role, shape)):
            return (
                f"{tensor} has shape {list(info.shape)}, where {scheme} of a {list(shape)} weight has {list(expected)}"
            )
    for leaf, info in tensors.items():
        if leaf.startswith(("weight_", "input_", "qzeros", "g_idx", "pre_quant")) and not storage.role_of(leaf):
            return f"{describe(module, leaf, info)} is no part of {scheme} with input {name_of(storage.input)}"
    return None


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)


def _dtypes(storage: Storage, role: TensorRole) -> tuple[str, ...]:
    if role == "codes" and storage.packing is Packing.BYTES:
        return (_BYTE_DTYPES.get(storage.weight.element, "I8"),)
    if role == "codes" and storage.packing is Packing.BYTE_STREAM:
        return ("U8", "I8")
    if role == "zeros" and storage.packing is Packing.BYTES:
        return ("I8", "I32")
    if role in ("codes", "zeros"):
        return ("I32",)
    if role in ("column_groups", "shape"):
        return ("I32", "I64")
    return _SCALE_DTYPES.get(storage.weight.scale, FLOAT_DTYPES) if role == "scales" else FLOAT_DTYPES


def _shape(storage: Storage, role: TensorRole, shape: tuple[int, int]) -> tuple[int, ...]:
    rows, cols = shape
    bits, packing = storage.weight.element.bits, storage.packing
    height, width = storage.weight.block_shape(rows, cols)
    grid = ceil_div(rows, height), ceil_div(cols, width)
    if role == "codes":
        return {
            Packing.BYTES: (rows, cols),
            Packing.BYTE_STREAM: (rows, ceil_div(cols * bits, 8)),
            Packing.WORDS: (rows, ceil_div(cols * bits, 32)),
            Packing.GPTQ: (ceil_div(cols * bits, 32), rows),
        }.get(packing, (cols, ceil_div(rows * bits, 32)))
    if role == "zeros" and packing is not Packing.BYTES and math.prod(grid) > 1:
        grid = ceil_div(grid[0] * bits, 32), grid[1]
    if role in ("scales", "zeros"):
        return grid[::-1] if storage.is_transposed else grid
    return {"column_groups": (cols,), "shape": (2,)}.get(role, ())
