"""Quantize a weight on any device, in the CPU library where that is faster."""

import torch
from torch import Tensor

from vllm_mixedq.kernels.cpu.library import DTYPES, built_library
from vllm_mixedq.kernels.cpu.quantizer import quantize_natively
from vllm_mixedq.numerics import quantizer
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.schema import Rounding, WeightScheme


def quantize(
    weight: Tensor,
    scheme: WeightScheme,
    rounding: Rounding = "rtn",
    hadamard_block: int = 1,
    device: torch.device | None = None,
    name: str = "the weight",
) -> QuantizedWeight:
    """Return what `numerics.quantizer.quantize` does, bit for bit."""
    is_plain_rtn = rounding == "rtn" and hadamard_block == 1 and weight.dtype in DTYPES and weight.numel()
    if is_plain_rtn and weight.is_cpu and (device is None or device.type == "cpu") and (library := built_library()):
        return quantize_natively(library, weight, scheme, name)
    return quantizer.quantize(weight, scheme, rounding, hadamard_block, device, name)
