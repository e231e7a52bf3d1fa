"""vLLM's FP8 kernels, with per-tensor, per-channel or block scales."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm.model_executor.kernels.linear import LinearKernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts, FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle import fp8
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.quantization.utils import fp8_utils, quant_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey

from vllm_mixedq.engine.compat import differences, private_kernels, quant_keys
from vllm_mixedq.engine.compat.private import RoutingTables
from vllm_mixedq.engine.kernels.stock.families.base import (
    FP8,
    WEIGHTS_AND_SCALES,
    LinearFamily,
    MoEFamily,
    NamedTensors,
    StockMoELayer,
    humming_quant_config,
    per_channel_scales,
)
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase
from vllm_mixedq.numerics import codes
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import Scale
from vllm_mixedq.schemes.vllm_kernels import COMPRESSED_TENSORS


class Fp8PerChannelLinear(LinearFamily):
    """FP8 with per-channel or per-tensor scales. Fused shards that have one scale each are given as per-channel."""

    label = "fp8_w8a8"

    def __init__(self, case: GemmCase) -> None:
        super().__init__(case)
        if case.input is None and case.source == COMPRESSED_TENSORS:
            self.label = "w8a16_fp8"

    def fits(self) -> bool:
        return True

    def config(self) -> differences.Fp8LinearLayerConfig:
        case = self.case
        return differences.Fp8LinearLayerConfig(
            weight_quant_key=quant_keys.weight_key(self._weight_scheme()),
            activation_quant_key=self.activation_key(),
            weight_shape=(case.rows, case.cols),
            input_dtype=case.dtype,
            out_dtype=case.dtype,
        )

    def _weight_scheme(self) -> schema.WeightScheme:
        return schema.FP8_TENSOR if self.case.block[0] >= self.case.rows else schema.FP8_CHANNEL

    def build(self, kernel_class: type[LinearKernel]) -> LinearKernel:
        if issubclass(kernel_class, differences.Fp8LinearKernel):
            names = ["weight", "weight_scale", "input_scale", "input_scale_ub"]
            return kernel_class(self.config(), layer_param_names=names)
        return kernel_class(self.config())

    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> NamedTensors:
        scales = weight.scales.view(()).float() if len(weight.scales) == 1 else per_channel_scales(weight)
        return {"weight": weight.codes.view(FP8).T, "weight_scale": scales, "input_scale": input_scale}

    def layer_attributes(self) -> dict[str, object]:
        return {"weight_block_size": None, "processed_weight_dims": (0, 1)}


class Fp8BlockLinear(Fp8PerChannelLinear):
    """FP8 with a scale for each block of 128 by 128."""

    label = "fp8_block_w8a8"
    usual_activations = schema.FP8_G128
    _keeps_ue8m0 = False

    def fits(self) -> bool:
        return self.case.block == (128, 128)

    def _weight_scheme(self) -> schema.WeightScheme:
        return schema.FP8_BLOCK

    @property
    def _deep_gemm_needs_ue8m0(self) -> bool:
        return self.case.target.sm >= 100

    def runs_our_activations(self, kernel_class: type[LinearKernel]) -> bool:
        is_deep_gemm = "deepgemm" in kernel_class.__name__.lower()
        if is_deep_gemm and self._deep_gemm_needs_ue8m0 and self.case.weight.scale is not Scale.UE8M0:
            return False
        return super().runs_our_activations(kernel_class)

    def build(self, kernel_class: type[LinearKernel]) -> LinearKernel:
        kernel = super().build(kernel_class)
        # Left to itself, DeepGEMM rounds the weight again to power-of-two scales, which costs accuracy.
        holders: tuple[Any, ...] = kernel, getattr(kernel, "fallback", None)
        for deep_gemm in holders:
            if deep_gemm is not None and hasattr(deep_gemm, "use_deep_gemm_e8m0"):
                deep_gemm.use_deep_gemm_e8m0 = deep_gemm.quant_fp8.use_ue8m0 = self._deep_gemm_needs_ue8m0
        self._keeps_ue8m0 = getattr(getattr(kernel, "fallback", kernel), "use_deep_gemm_e8m0", False)
        return kernel

    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> NamedTensors:
        scales = weight.scales if self._keeps_ue8m0 else codes.decode_scales(weight.scheme.scale, weight.scales)
        return {"weight": weight.codes.view(FP8), "weight_scale": scales, "input_scale": None}

    def layer_attributes(self) -> dict[str, object]:
        return {"weight_block_size": [128, 128]}


class Fp8MoE(MoEFamily[Fp8MoeBackend]):
    """The families of vLLM's FP8 oracle, which differ in the shape of their scales."""

    oracle = fp8

    @abstractmethod
    def scales(self, weight: QuantizedWeight) -> Tensor: ...

    def default_class(self, moe: FusedMoEConfig) -> type[FusedMoEExperts] | None:
        _, experts_class = fp8.select_fp8_moe_backend(
            config=moe,
            weight_key=self.weight_key(),
            activation_key=self.activation_key(),
            # Of stock's methods, only that for `quant_method: fp8` keeps CUTLASS out.
            allow_vllm_cutlass=self.down.source != "fp8",
        )
        return experts_class

    def backends(self, moe: FusedMoEConfig) -> list[Fp8MoeBackend]:
        return private_kernels.fp8_moe_backends(moe, weight_key=self.weight_key(), activation_key=self.activation_key())

    def backends_named(self, name: str) -> list[Fp8MoeBackend]:
        return [fp8.map_fp8_backend(name)]

    def why_not(self, backend: Fp8MoeBackend, moe: FusedMoEConfig) -> str | None:
        if "FLASHINFER" in backend.name and (self.down.rows % 256 or self.down.cols % 128):
            return "it would pad the layer"
        return None

    def tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {"weight": weight.codes.view(FP8), "weight_scale": self.scales(weight)}

    def _converted(
        self, backend: Fp8MoeBackend, experts_class: type[FusedMoEExperts], layer: StockMoELayer
    ) -> tuple[Tensor, ...]:
        return fp8.convert_to_fp8_moe_kernel_format(
            experts_cls=experts_class,
            layer=layer,
            w13=layer.w13_weight,
            w2=layer.w2_weight,
            w13_scale=layer.w13_weight_scale,
            w2_scale=layer.w2_weight_scale,
            w13_input_scale=layer.w13_input_scale,
            w2_input_scale=layer.w2_input_scale,
        )

    def convert(
        self, backend: Fp8MoeBackend, experts_class: type[FusedMoEExperts], layer: StockMoELayer
    ) -> FusedMoEQuantConfig:
        layer.set_tensors(dict(zip(WEIGHTS_AND_SCALES, self._converted(backend, experts_class, layer), strict=True)))
        if backend.name == "HUMMING":
            return humming_quant_config(layer)
        moe = layer.moe_config
        return fp8.make_fp8_moe_quant_config(
            fp8_backend=backend,
            w1_scale=layer.w13_weight_scale,
            w2_scale=layer.w2_weight_scale,
            a1_scale=layer.w13_input_scale,
            a2_scale=layer.w2_input_scale,
            block_shape=self.block_size,
            per_act_token_quant=self.down.input == schema.FP8_TOKEN,
            per_out_ch_quant=self.weight_key() == quant_utils.kFp8StaticChannelSym,
            swiglu_limit=moe.swiglu_limit,
            gemm1_alpha=moe.swiglu_alpha,
            gemm1_beta=moe.swiglu_beta,
            layer=layer,
        )

    def make_kernel(
        self,
        backend: Fp8MoeBackend,
        *,
        experts_class: type[FusedMoEExperts],
        quant_config: FusedMoEQuantConfig,
        moe: FusedMoEConfig,
        routing_tables: RoutingTables | None,
    ) -> FusedMoEKernel:
        return fp8.make_fp8_moe_kernel(
            moe_quant_config=quant_config,
            moe_config=moe,
            experts_cls=experts_class,
            fp8_backend=backend,
            routing_tables=routing_tables,
        )


class Fp8PerChannelMoE(Fp8MoE):
    """FP8 experts with per-channel scales. Those with a scale for each tensor or shard are given as per-channel."""

    def fits(self) -> bool:
        return True

    def weight_key(self) -> QuantKey:
        return quant_utils.kFp8StaticChannelSym

    def scales(self, weight: QuantizedWeight) -> Tensor:
        return per_channel_scales(weight)


class Fp8PerTensorMoE(Fp8MoE):
    """FP8 experts with static activations. Those kernels take only one scale for all of an expert's gate and up."""

    def fits(self) -> bool:
        return all(one.block[0] >= one.rows for one in self.projections)

    def weight_key(self) -> QuantKey:
        return quant_utils.kFp8StaticTensorSym

    def scales(self, weight: QuantizedWeight) -> Tensor:
        return weight.scales.flatten().float()


class Fp8BlockMoE(Fp8MoE):
    """FP8 experts in square blocks: of 128, or of the smaller sides that only vLLM's Triton kernel takes."""

    def __init__(self, case: ExpertsCase) -> None:
        super().__init__(case)
        self.block_size = list(self.down.weight.block)

    def weight_key(self) -> QuantKey:
        return quant_keys.weight_key(replace(self.down.weight, scale=Scale.FP32))

    def activation_key(self) -> QuantKey | None:
        # The kernels take the groups' width from the blocks, and vLLM asks for 128 whatever that is.
        return quant_utils.kFp8Dynamic128Sym if self.down.input else None

    def why_not(self, backend: Fp8MoeBackend, moe: FusedMoEConfig) -> str | None:
        if backend.name == "DEEPGEMM" and self.down.target.sm >= 100 and self.down.weight.scale is not Scale.UE8M0:
            return "on this card it would round the weight again, to power-of-two scales"
        return super().why_not(backend, moe)

    def scales(self, weight: QuantizedWeight) -> Tensor:
        return codes.decode_scales(weight.scheme.scale, weight.scales)

    def _converted(
        self, backend: Fp8MoeBackend, experts_class: type[FusedMoEExperts], layer: StockMoELayer
    ) -> tuple[Tensor, ...]:
        if backend.name != "DEEPGEMM":
            return super()._converted(backend, experts_class, layer)
        # Left to itself, DeepGEMM rounds the weight again on Hopper too, which costs accuracy.
        (w13, w13_scale), (w2, w2_scale) = (
            fp8_utils.deepgemm_post_process_fp8_weight_block(
                wq=weight, ws=scales, quant_block_shape=(128, 128), use_e8m0=False
            )
            for weight, scales in ((layer.w13_weight, layer.w13_weight_scale), (layer.w2_weight, layer.w2_weight_scale))
        )
        return w13, w2, w13_scale, w2_scale
