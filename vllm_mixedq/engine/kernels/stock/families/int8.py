"""vLLM's INT8 W8A8 kernels, with per-channel scales."""

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear import LinearKernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
from vllm.model_executor.layers.fused_moe.oracle import int8
from vllm.model_executor.layers.fused_moe.oracle.int8 import Int8MoeBackend
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey

from vllm_mixedq.engine.compat import differences
from vllm_mixedq.engine.kernels.stock.families.base import (
    LinearFamily,
    MoEFamily,
    NamedTensors,
    StockMoELayer,
    per_channel_scales,
)
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.elements import INT8


class Int8PerChannelLinear(LinearFamily):
    label = "int8_w8a8"

    def fits(self) -> bool:
        return True

    def config(self) -> differences.Int8LinearLayerConfig:
        return differences.Int8LinearLayerConfig(
            is_static_input_scheme=self.case.has_input_scale, is_channelwise=True, input_symmetric=True
        )

    def build(self, kernel_class: type[LinearKernel]) -> LinearKernel:
        assert issubclass(kernel_class, differences.Int8LinearKernel)
        names = ["weight", "weight_scale", "input_scale", "input_zero_point", "azp_adj"]
        return kernel_class(self.config(), layer_param_names=names)

    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> NamedTensors:
        return {**_signed_tensors(weight), "input_scale": input_scale, "input_zero_point": None, "azp_adj": None}


class Int8PerChannelMoE(MoEFamily[Int8MoeBackend]):
    oracle = int8

    def fits(self) -> bool:
        return True

    def weight_key(self) -> QuantKey:
        return quant_utils.kInt8StaticChannelSym

    def backends(self, moe: FusedMoEConfig) -> list[Int8MoeBackend]:
        return [Int8MoeBackend.TRITON]

    def backends_named(self, name: str) -> list[Int8MoeBackend]:
        return [Int8MoeBackend.TRITON] if name == "triton" else []

    def tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return _signed_tensors(weight)

    def convert(
        self, backend: Int8MoeBackend, experts_class: type[FusedMoEExperts], layer: StockMoELayer
    ) -> FusedMoEQuantConfig:
        return int8.make_int8_moe_quant_config(
            int8_backend=backend,
            w1_scale=layer.w13_weight_scale,
            w2_scale=layer.w2_weight_scale,
            per_act_token_quant=True,
            per_out_ch_quant=True,
        )


def _signed_tensors(weight: QuantizedWeight) -> dict[str, Tensor]:
    """Return the weight in two's complement, with its scales. Our codes are offset by the midpoint."""
    return {"weight": (weight.codes ^ INT8.midpoint).view(torch.int8), "weight_scale": per_channel_scales(weight)}
