"""A quantized weight as compressed-tensors stores it. `numerics/stored.py` reads it back."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mixedq.checkpoints.formats.compressed_tensors_writer import format_of
from vllm_mixedq.numerics import packing
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.elements import E2M1, Element, Scale
from vllm_mixedq.schemes.schema import WHOLE, ActivationScheme, ceil_div


def module_tensors(
    weight: QuantizedWeight, input: ActivationScheme | None, input_scale: Tensor | None
) -> dict[str, Tensor]:
    """Return a module's tensors by their names within it."""
    scheme, element, codes = weight.scheme, weight.scheme.element, weight.unpacked_codes()
    scales = weight.scales.view(torch.float8_e4m3fn) if scheme.scale is Scale.E4M3 else weight.scales
    tensors = {"weight_scale": scales.reshape(1) if scheme.block == (WHOLE, WHOLE) else scales}
    if format_of(scheme, input) == "pack-quantized":
        tensors["weight_packed"] = _in_words(codes, element)
        tensors["weight_shape"] = torch.tensor([weight.rows, weight.cols])
        if (zeros := weight.unpacked_zeros()) is not None:
            tensors["weight_zero_point"] = _in_words(zeros.T, element).T
    elif element == E2M1:
        tensors["weight_packed"] = packing.pack(codes, element.bits)[:, : ceil_div(weight.cols, 2)]
    else:
        tensors["weight"] = _signed(codes, element) if element.is_integer else codes.view(torch.float8_e4m3fn)
    if weight.global_scales is not None:
        tensors["weight_global_scale"] = 1 / weight.global_scales
    if input is not None and input_scale is not None:
        tensors |= {"input_scale": input_scale} if input.static else {"input_global_scale": 1 / input_scale}
    return tensors


def _signed(codes: Tensor, element: Element) -> Tensor:
    return (codes - element.midpoint).view(torch.int8)


def _in_words(codes: Tensor, element: Element) -> Tensor:
    """Return each row as a bit stream in int32 words."""
    words = packing.pack_stream(pad(codes, (0, -codes.shape[1] % 32)), element.bits).contiguous().view(torch.int32)
    return words[:, : ceil_div(codes.shape[1] * element.bits, 32)].contiguous()
