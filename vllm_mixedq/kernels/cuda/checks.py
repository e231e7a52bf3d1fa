"""What the CUDA kernels refuse. The library takes raw pointers, so every tensor is checked here first."""

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import MixedOperands, Part
from vllm_mixedq.kernels.cuda import layout
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.elements import Scale
from vllm_mixedq.schemes.kernel_support import CUDA, GemmSpec, Machine, why_not
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import FP8_STATIC, ActivationScheme, WeightScheme
from vllm_mixedq.schemes.targets import gpu as gpu_target

ALIGNMENT = 16

_FIRST_BF16_SM = 80
# Offsets into tensors are 64-bit. Sizes, and offsets within a row, are not.
_MAX_SIZE = 1 << 29
# The tiled kernel holds each token's offset in 32 bits, as a count of 16-byte chunks.
_MAX_INPUT_BYTES = 1 << 36
# The sort keeps a counter for each expert in shared memory.
_MAX_EXPERTS = 8192
_SCALE_DTYPES = {Scale.FP32: (torch.float32,), Scale.HALF: (torch.bfloat16, torch.float16, torch.float32)}


def check_input(x: Tensor, sm: int) -> None:
    if x.dtype not in (torch.bfloat16, torch.float16) or x.ndim != 2:
        raise ValueError(f"the cuda kernel takes a bf16 or fp16 [M, K] input, not {x.dtype} {list(x.shape)}")
    if x.dtype == torch.bfloat16 and sm < _FIRST_BF16_SM:
        raise ValueError(f"SM{sm} has no bf16 tensor cores; use float16")
    if not x.shape[1] or max(x.shape) > _MAX_SIZE:
        raise ValueError(f"the cuda kernel takes K above 0, and sizes up to 2^29, not {list(x.shape)}")
    if len(x) * max(x.stride(0), x.shape[1] + layout.PIECE_COLS) * x.itemsize > _MAX_INPUT_BYTES:
        raise ValueError("the cuda kernel takes an input whose rows lie within 64 GiB; pass fewer tokens at a time")


def check_schemes(weight: WeightScheme, input: ActivationScheme | None, cols: int, sm: int) -> None:
    target = gpu_target(sm)
    if reason := why_not(CUDA, GemmSpec(weight=weight, input=input, cols=cols), Machine(target, target)):
        raise ValueError(f"the cuda kernel cannot run {name_of(weight)} with input {name_of(input)}: {reason}")


def check_input_scale(input: ActivationScheme | None, scale: Tensor | None, device: torch.device) -> None:
    if input == FP8_STATIC:
        _require("input scale", scale, (1,), (torch.float32,), device)


def check_weight(weight: QuantizedWeight, device: torch.device, experts: tuple[int, ...] = ()) -> None:
    """Raise unless this is a prepared weight of a scheme that `check_schemes` passed. A stack's `experts` is `(E,)`."""
    scheme, (height, width) = weight.scheme, weight.block
    if not (0 < weight.rows <= _MAX_SIZE and 0 < weight.cols <= _MAX_SIZE):
        raise ValueError(f"the cuda kernel takes sizes from 1 to 2^29, not a {[weight.rows, weight.cols]} weight")
    if not layout.is_in_lane_order(scheme):
        if height < 1 or (width != layout.STEP_COLS and width < weight.cols):
            raise ValueError(f"the cuda kernel needs blocks that are 128 wide or as wide as K, not {[height, width]}")
    elif not _fits_lane_order(weight):
        raise ValueError(f"the cuda kernel cannot run {name_of(scheme)} in blocks of {[height, width]}")
    shapes = layout.shapes_of(weight)
    _require("codes", weight.codes, (*experts, *shapes.codes), (torch.uint8,), device)
    scale_dtypes = _SCALE_DTYPES.get(scheme.scale, (torch.uint8,))
    _require("scales", weight.scales, (*experts, *shapes.scales), scale_dtypes, device)
    if shapes.zeros is not None:
        _require("zero points", weight.zeros, (*experts, *shapes.zeros), (torch.uint8,), device)
    elif weight.zeros is not None:
        raise ValueError(f"{name_of(scheme)} has no zero points")
    if scheme.global_scale:
        count = 0 if weight.global_scales is None else weight.global_scales.shape[-1]
        shape = *experts, count if count and weight.rows % count == 0 else 1
        _require("global scales", weight.global_scales, shape, (torch.float32,), device)
    elif weight.global_scales is not None:
        raise ValueError(f"{name_of(scheme)} has no global scales")
    copies_scales = layout.is_in_lane_order(scheme) and layout.has_groups(weight)
    for name, tensor, alignment in (
        ("codes", weight.codes, ALIGNMENT),
        ("scales", weight.scales, 8 if copies_scales else 1),
        ("zero points", weight.zeros, 4),
    ):
        if tensor is not None and tensor.data_ptr() % alignment:
            raise ValueError(f"the {name} must start on a {alignment}-byte boundary; clone them")


def check_operands(operands: MixedOperands, sm: int) -> None:
    x, out, routing = operands.x, operands.out, operands.routing
    check_input(x, sm)
    lines = len(x) if routing is None else routing.expert_ids.numel()
    if out.ndim != 2 or (len(out), out.dtype, out.device) != (lines, x.dtype, x.device) or not _has_own_rows(out):
        raise ValueError(
            f"the output must be {x.dtype} [{lines}, N] with unit stride, not {out.dtype} {list(out.shape)}"
        )
    experts: tuple[int, ...] = ()
    if routing is not None:
        experts = (routing.num_experts,)
        if not 0 < routing.num_experts <= _MAX_EXPERTS or lines > _MAX_SIZE:
            raise ValueError(f"the cuda kernel takes 1 to {_MAX_EXPERTS} experts, and up to 2^29 pairs")
        if lines and (not len(x) or lines % len(x)):
            raise ValueError(f"{lines} pairs cannot share {len(x)} rows of input")
        _require("expert ids", routing.expert_ids, (lines,), (torch.int32,), x.device)
    if operands.pair_scales is not None:
        if routing is None:
            raise ValueError("pair scales need a routing")
        _require("pair scales", operands.pair_scales, (lines,), (torch.float32,), x.device)
    for part in operands.parts:
        _check_part(part, operands, sm)
    if operands.bias is not None:
        _require("bias", operands.bias, (*experts, out.shape[1]), (x.dtype,), x.device)


def _check_part(part: Part, operands: MixedOperands, sm: int) -> None:
    x, weight, routing = operands.x, part.weight, operands.routing
    check_schemes(weight.scheme, part.input, x.shape[1], sm)
    check_input_scale(part.input, part.input_scale, x.device)
    if weight.cols != x.shape[1]:
        raise ValueError(
            f"the cuda kernel cannot multiply a {list(x.shape)} input by a {[weight.rows, weight.cols]} weight"
        )
    if not 0 <= part.first_row <= min(operands.out.shape[1], _MAX_SIZE) - weight.rows:
        raise ValueError(f"{weight.rows} outputs from {part.first_row} on do not fit in {operands.out.shape[1]}")
    if routing is None:
        if part.expert_indices is not None:
            raise ValueError("expert indices need a routing")
        check_weight(weight, x.device)
    elif part.expert_indices is None:
        check_weight(weight, x.device, (routing.num_experts,))
    else:
        _require("expert indices", part.expert_indices, (routing.num_experts,), (torch.int32,), x.device)
        check_weight(weight, x.device, (len(weight.codes),))


def _fits_lane_order(weight: QuantizedWeight) -> bool:
    """Return whether the weight's own block is one that the kernels read. A shard's can differ from its scheme's."""
    scheme, (height, width) = weight.scheme, weight.block
    if not scheme.element.is_integer:
        return weight.block == scheme.block
    if layout.has_groups(weight):
        return height == 1 and width >= 32 and not width & (width - 1)
    return height == 1 or (height > 1 and not scheme.zero_point)


def _has_own_rows(out: Tensor) -> bool:
    lines, cols = out.shape
    return (cols <= 1 or out.stride(1) == 1) and (lines <= 1 or out.stride(0) >= cols)


def _require(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    if tensor is None or not (
        tensor.shape == shape and tensor.dtype in dtypes and tensor.device == device and tensor.is_contiguous()
    ):
        raise ValueError(f"the {name} must be contiguous {dtypes[0]} {list(shape)} on {device}")
