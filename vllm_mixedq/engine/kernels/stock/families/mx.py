"""vLLM's kernels for the microscaling formats MXFP8 and MXFP4."""

from torch import Tensor
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear import LinearKernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
from vllm.model_executor.layers.fused_moe.oracle import mxfp4, mxfp8
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.quantization.utils import humming, quant_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey

from vllm_mixedq.engine.compat import differences, private_kernels, quant_keys
from vllm_mixedq.engine.kernels.stock.families.base import (
    FP8,
    WEIGHTS_AND_SCALES,
    LinearFamily,
    MoEFamily,
    NamedTensors,
    StockMoELayer,
)
from vllm_mixedq.engine.kernels.stock.families.fp8 import Fp8MoE
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes import schema


class Mxfp8Linear(LinearFamily):
    label = "mxfp8"
    usual_activations = schema.MXFP8_INPUT

    def config(self) -> linear.Mxfp8LinearLayerConfig:
        return linear.Mxfp8LinearLayerConfig(weight_shape=(self.case.rows, self.case.cols))

    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> NamedTensors:
        return {"weight": weight.codes.view(FP8), "weight_scale": weight.scales}


class Mxfp4Linear(LinearFamily):
    label = "mxfp4"

    def runs_our_activations(self, kernel_class: type[LinearKernel]) -> bool:
        asked = self.config().activation_quant_key
        is_supported = private_kernels.mxfp4_linear_supports(
            kernel_class, weight_key=quant_keys.weight_key(schema.MXFP4), activation_key=asked
        )
        return is_supported and kernel_class.executed_activation_key(asked) == asked

    def config(self) -> linear.MxFp4LinearLayerConfig:
        return linear.MxFp4LinearLayerConfig(activation_quant_key=self.activation_key() if self.case.input else None)

    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> NamedTensors:
        return {"weight": weight.codes, "weight_scale": weight.scales}


class Mxfp8MoE(Fp8MoE):
    """MXFP8 experts, which vLLM chooses a kernel for separately and then converts as it does FP8 ones."""

    block_size = [1, 32]  # noqa: RUF012

    def default_class(self, moe: FusedMoEConfig) -> type[FusedMoEExperts] | None:
        _, experts_class = mxfp8.select_mxfp8_moe_backend(moe)
        return experts_class

    def weight_key(self) -> QuantKey:
        return quant_utils.kMxfp8Static

    def backends(self, moe: FusedMoEConfig) -> list[Fp8MoeBackend]:
        return humming.prioritize_humming(private_kernels.mxfp8_moe_backends())

    def backends_named(self, name: str) -> list[Fp8MoeBackend]:
        backend = private_kernels.mxfp8_moe_backend_named(name)
        return [] if backend is None else [backend]

    def classes(self, backend: Fp8MoeBackend) -> list[type[FusedMoEExperts]]:
        return private_kernels.mxfp8_moe_classes(backend)

    def scales(self, weight: QuantizedWeight) -> Tensor:
        return weight.scales


class Mxfp4MoE(MoEFamily[Mxfp4MoeBackend]):
    """MXFP4 experts with 16-bit activations. The oracle's other backends take MXFP8 ones, or pad the layer."""

    oracle = mxfp4

    def fits(self) -> bool:
        return super().fits() and self.down.input is None

    def weight_key(self) -> QuantKey:
        return quant_utils.kMxfp4Static

    def backends(self, moe: FusedMoEConfig | None = None) -> list[Mxfp4MoeBackend]:
        return [backend for backend in private_kernels.mxfp4_moe_backends() if backend.name in ("MARLIN", "HUMMING")]

    def backends_named(self, name: str) -> list[Mxfp4MoeBackend]:
        return [backend for backend in self.backends() if backend.name == name.upper()]

    def why_not(self, backend: Mxfp4MoeBackend, moe: FusedMoEConfig) -> str | None:
        rounded = mxfp4.mxfp4_round_up_hidden_size_and_intermediate_size(
            backend=backend, hidden_size=self.down.rows, intermediate_size=self.down.cols
        )
        return None if rounded == (self.down.rows, self.down.cols) else "it would pad the layer"

    def tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {"weight": weight.codes, "weight_scale": weight.scales}

    def convert(
        self, backend: Mxfp4MoeBackend, experts_class: type[FusedMoEExperts], layer: StockMoELayer
    ) -> FusedMoEQuantConfig:
        converter = mxfp4.convert_weight_to_mxfp4_moe_kernel_format
        converted = converter(
            mxfp4_backend=backend,
            layer=layer,
            w13_weight=layer.w13_weight,
            w2_weight=layer.w2_weight,
            w13_weight_scale=layer.w13_weight_scale,
            w2_weight_scale=layer.w2_weight_scale,
            **differences.accepted_keywords(converter, experts_cls=experts_class),
        )
        layer.set_tensors(dict(zip(WEIGHTS_AND_SCALES, converted, strict=False)))  # biases follow
        config = mxfp4.make_mxfp4_moe_quant_config(
            mxfp4_backend=backend, w1_scale=layer.w13_weight_scale, w2_scale=layer.w2_weight_scale, layer=layer
        )
        assert config is not None
        return config
