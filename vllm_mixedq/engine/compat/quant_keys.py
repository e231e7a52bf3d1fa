"""Schemes to vLLM's `QuantKey` and back, without loss. Where there is no counterpart, the error says why."""

import torch
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape, QuantKey, ScaleDesc
from vllm.scalar_type import ScalarType, scalar_types

from vllm_mixedq.errors import RecipeError, UnsupportedError
from vllm_mixedq.schemes.elements import E2M1, E2M3, E3M2, E4M3, E5M2, ELEMENTS, INT8, Element, Scale
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import WHOLE, ActivationScheme, WeightScheme

_FLOAT_DTYPES: dict[Element, torch.dtype | ScalarType] = {
    E4M3: torch.float8_e4m3fn,
    E5M2: torch.float8_e5m2,
    E2M3: scalar_types.float6_e2m3f,
    E3M2: scalar_types.float6_e3m2f,
    E2M1: torch.uint8,
}
_SCALE_DTYPES = {
    Scale.FP32: torch.float32,
    Scale.HALF: torch.float16,
    Scale.UE8M0: torch.uint8,
    Scale.E4M3: torch.float8_e4m3fn,
}
_SCALES = {dtype: scale for scale, dtype in _SCALE_DTYPES.items()} | {torch.float8_e8m0fnu: Scale.UE8M0}
_GLOBAL_SCALE = ScaleDesc(torch.float32, True, GroupShape.PER_TENSOR)


def weight_key(scheme: WeightScheme) -> QuantKey:
    if scheme.hadamard:
        raise UnsupportedError(f"{name_of(scheme)} has no QuantKey: a key cannot describe a rotation.")
    if scheme.block == (WHOLE, 1):
        raise UnsupportedError(f"{name_of(scheme)} has no QuantKey: vLLM reads that shape as per-channel.")
    # vLLM spells a per-channel scale as (-1, 1) with fp32 scales, and as a group of the whole row otherwise.
    is_per_channel = scheme.block == (1, WHOLE) and scheme.scale is Scale.FP32
    shape = GroupShape.PER_CHANNEL if is_per_channel else GroupShape(*scheme.block)
    is_block_ue8m0 = scheme.scale is Scale.UE8M0 and scheme.block[0] != 1
    scale = ScaleDesc(torch.float8_e8m0fnu if is_block_ue8m0 else _SCALE_DTYPES[scheme.scale], True, shape)
    dtype = _dtype(scheme.element, scheme.zero_point, is_signed=scheme.scale is Scale.FP32)
    return QuantKey(dtype, scale, _GLOBAL_SCALE if scheme.global_scale else None, not scheme.zero_point)


def input_key(scheme: ActivationScheme) -> QuantKey:
    shape = GroupShape.PER_TENSOR if scheme.static else GroupShape(1, scheme.group)
    scale = ScaleDesc(_SCALE_DTYPES[scheme.scale], scheme.static, shape)
    return QuantKey(
        _dtype(scheme.element, False, is_signed=True), scale, _GLOBAL_SCALE if scheme.global_scale else None
    )


def weight_from_key(key: QuantKey) -> WeightScheme:
    shape = key.scale.group_shape
    block = (1, WHOLE) if shape == GroupShape.PER_CHANNEL else (shape.row, shape.col)
    try:
        scheme = WeightScheme(_element(key), block, _SCALES[key.scale.dtype], not key.symmetric, key.scale2 is not None)
        if weight_key(scheme) == key:
            return scheme
    except (KeyError, RecipeError):
        pass
    raise UnsupportedError(f"no weight scheme is exactly {key}.")


def input_from_key(key: QuantKey) -> ActivationScheme:
    try:
        scheme = ActivationScheme(_element(key), key.scale.group_shape.col, _SCALES[key.scale.dtype], key.scale.static)
        if input_key(scheme) == key:
            return scheme
    except (KeyError, RecipeError):
        pass
    raise UnsupportedError(f"no input scheme is exactly {key}.")


def _dtype(element: Element, zero_point: bool, is_signed: bool) -> torch.dtype | ScalarType:
    if not element.is_integer:
        return _FLOAT_DTYPES[element]
    if element == INT8 and is_signed and not zero_point:
        return torch.int8
    return ScalarType.uint(element.bits, 0 if zero_point else element.midpoint)


def _element(key: QuantKey) -> Element:
    return {
        _dtype(element, zero_point, is_signed): element
        for element in ELEMENTS.values()
        for zero_point in (False, True)
        for is_signed in (False, True)
    }[key.dtype]
