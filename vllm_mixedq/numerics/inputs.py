"""Quantize a layer's input activations."""

import torch
from torch import Tensor

from vllm_mixedq.numerics import codes
from vllm_mixedq.numerics.weights import in_groups
from vllm_mixedq.schemes.elements import E4M3, Scale
from vllm_mixedq.schemes.schema import WHOLE, ActivationScheme


def quantize_input(x: Tensor, scheme: ActivationScheme, stored_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return an `[M, K]` input's rounded values as `[M, groups, width]`, and float32 scales `[M, groups, 1]`.

    `stored_scale` is the checkpoint's static scale, or its global one. The scales returned include it.
    """
    values = in_groups(x.float(), x.shape[1] if scheme.group == WHOLE else scheme.group)
    top = scheme.element.largest
    if scheme.static:
        assert stored_scale is not None
        scales = stored_scale.reshape(1, 1, 1).expand(x.shape[0], 1, 1)
    else:
        largest = values.abs().amax(2, keepdim=True)
        above: Tensor | float = 1.0
        if scheme.global_scale:
            per_token = codes.encode_scales(Scale.FP32, largest.amax(1, keepdim=True) / (top * E4M3.largest))
            above = per_token if stored_scale is None else stored_scale
        scales = codes.decode_scales(scheme.scale, codes.encode_scales(scheme.scale, largest / top / above)) * above
    return codes.round_to(scheme.element, values / scales.where(scales > 0, torch.inf)), scales


def rounded_input(x: Tensor, scheme: ActivationScheme | None, stored_scale: Tensor | None = None) -> Tensor:
    """Return the float32 input that a quantized one stands for."""
    if scheme is None:
        return x.float()
    values, scales = quantize_input(x, scheme, stored_scale)
    return values.mul_(scales).flatten(1)[:, : x.shape[1]]
