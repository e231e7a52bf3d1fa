"""vLLM's NVFP4 kernels, with 4-bit or 16-bit activations."""

import contextlib

from torch import Tensor
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear import LinearKernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts, FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle import nvfp4
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.quantization.utils import humming, quant_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey

from vllm_mixedq.engine.compat.private import RoutingTables
from vllm_mixedq.engine.kernels.stock.families.base import (
    FP8,
    PREFIXES,
    LinearFamily,
    MoEFamily,
    NamedTensors,
    StockMoELayer,
    humming_quant_config,
)
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes import schema

_MOE_BACKENDS = ("FLASHINFER_TRTLLM", "FLASHINFER_CUTLASS", "VLLM_CUTLASS", "MARLIN", "HUMMING")
_CONVERTED = [
    f"{prefix}_{leaf}" for prefix in PREFIXES for leaf in ("weight", "weight_scale", "weight_scale_2", "input_scale")
]
"""The order in which vLLM's converter returns a layer's tensors."""


class Nvfp4Linear(LinearFamily):
    usual_activations = schema.NVFP4_INPUT

    def __init__(self, case: GemmCase) -> None:
        super().__init__(case)
        self.label = "nvfp4_w4a4" if case.input else "nvfp4_w4a16"

    def runs_our_activations(self, kernel_class: type[LinearKernel]) -> bool:
        # Humming quantizes activations only if the layer has a scale for them.
        is_weight_only_humming = self.case.input is None and "Humming" in kernel_class.__name__
        return super().runs_our_activations(kernel_class) or is_weight_only_humming

    def fits(self) -> bool:
        has_scales = self.case.input is None or (self.case.has_input_scale and self.case.num_global_scales == 1)
        return super().fits() and has_scales

    def classes(self) -> list[type[LinearKernel]]:
        classes = super().classes()
        # With 16-bit activations, vLLM does not go by its list.
        with contextlib.suppress(ValueError):
            first = type(linear.init_nvfp4_linear_kernel(use_a16=self.case.input is None, act_dtype=self.case.dtype))
            classes.sort(key=lambda kernel_class: kernel_class is not first)
        return classes

    def output_scales(self, weight: QuantizedWeight) -> Tensor | None:
        scales = weight.global_scales
        assert scales is not None
        return None if len(scales) == 1 else (scales / scales.amax()).repeat_interleave(weight.rows // len(scales))

    def config(self) -> linear.NvFp4LinearLayerConfig:
        return linear.NvFp4LinearLayerConfig(act_dtype=self.case.dtype)

    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> NamedTensors:
        assert weight.global_scales is not None
        global_scale = weight.global_scales.amax()
        tensors = {"weight": weight.codes, "weight_scale": weight.scales.view(FP8), "weight_global_scale": global_scale}
        if input_scale is not None:
            scale = input_scale.view(())
            tensors |= {"input_global_scale": scale, "input_global_scale_inv": 1 / scale, "alpha": scale * global_scale}
        return tensors


class Nvfp4MoE(MoEFamily[NvFp4MoeBackend]):
    """NVFP4 experts with one global scale for all of an expert's gate and up, as ModelOpt and llm-compressor write."""

    oracle = nvfp4

    def fits(self) -> bool:
        has_scales = all(
            one.num_global_scales == 1 and (one.has_input_scale or not one.input) for one in self.projections
        )
        return super().fits() and has_scales

    def weight_key(self) -> QuantKey:
        return quant_utils.kNvfp4Static

    def backends(self, moe: FusedMoEConfig | None = None) -> list[NvFp4MoeBackend]:
        return humming.prioritize_humming([NvFp4MoeBackend[name] for name in _MOE_BACKENDS])

    def backends_named(self, name: str) -> list[NvFp4MoeBackend]:
        return [backend for backend in self.backends() if backend == nvfp4.map_nvfp4_backend(name)]

    def why_not(self, backend: NvFp4MoeBackend, moe: FusedMoEConfig) -> str | None:
        if backend.name in ("MARLIN", "HUMMING"):
            return "it would run other schemes" if self.down.input else None
        return "it would pad the layer" if self.down.rows % 256 or self.down.cols % 128 else None

    def tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        assert weight.global_scales is not None
        # The kernels multiply the activations' scale into this one, in place.
        global_scales = weight.global_scales.flatten().clone()
        return {"weight": weight.codes, "weight_scale": weight.scales.view(FP8), "weight_scale_2": global_scales}

    def convert(
        self, backend: NvFp4MoeBackend, experts_class: type[FusedMoEExperts], layer: StockMoELayer
    ) -> FusedMoEQuantConfig:
        moe = layer.moe_config
        if self.down.input:
            # vLLM's loader leaves an activation scale for each expert, and gives gate/up's an axis of shards.
            layer.set_tensors(
                {
                    "w13_input_scale": layer.w13_input_scale.repeat(layer.local_num_experts)[:, None],
                    "w2_input_scale": layer.w2_input_scale.repeat(layer.local_num_experts),
                }
            )
        converted = nvfp4.convert_to_nvfp4_moe_kernel_format(
            nvfp4_backend=backend,
            layer=layer,
            w13=layer.w13_weight,
            w13_scale=layer.w13_weight_scale,
            w13_scale_2=layer.w13_weight_scale_2,
            a13_scale=layer.w13_input_scale,
            w2=layer.w2_weight,
            w2_scale=layer.w2_weight_scale,
            w2_scale_2=layer.w2_weight_scale_2,
            a2_scale=layer.w2_input_scale,
            is_act_and_mul=moe.is_act_and_mul,
        )
        if backend.name == "HUMMING":
            return humming_quant_config(layer)
        layer.set_tensors(dict(zip(_CONVERTED, converted, strict=True)))
        return nvfp4.make_nvfp4_moe_quant_config(
            backend=backend,
            w13_scale=layer.w13_weight_scale,
            w2_scale=layer.w2_weight_scale,
            w13_scale_2=layer.w13_weight_scale_2,
            w2_scale_2=layer.w2_weight_scale_2,
            a13_scale=layer.w13_input_scale,
            a2_scale=layer.w2_input_scale,
            swiglu_limit=moe.swiglu_limit,
            swiglu_alpha=moe.swiglu_alpha,
            swiglu_beta=moe.swiglu_beta,
            layer=layer,
        )

    def make_kernel(
        self,
        backend: NvFp4MoeBackend,
        *,
        experts_class: type[FusedMoEExperts],
        quant_config: FusedMoEQuantConfig,
        moe: FusedMoEConfig,
        routing_tables: RoutingTables | None,
    ) -> FusedMoEKernel:
        return nvfp4.make_nvfp4_moe_kernel(
            moe_quant_config=quant_config,
            moe_config=moe,
            experts_cls=experts_class,
            backend=backend,
            routing_tables=routing_tables,
        )
