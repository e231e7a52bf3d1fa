"""vLLM's kernels for 2- to 8-bit integer weights, which start from the int32 words that compressed-tensors stores."""

from dataclasses import replace
from fractions import Fraction

import torch
from compressed_tensors.quantization import QuantizationArgs
from torch import Tensor
from vllm.model_executor import parameter
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear import LinearKernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
from vllm.model_executor.layers.fused_moe.oracle import int_wna16, w4a8
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.oracle.w4a8 import W4A8MoeBackend
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey
from vllm.scalar_type import ScalarType

from vllm_mixedq.engine.compat import private_kernels, quant_keys
from vllm_mixedq.engine.compat.single_rank import single_rank
from vllm_mixedq.engine.kernels.stock.families.base import (
    WEIGHTS_AND_SCALES,
    LinearFamily,
    MoEFamily,
    NamedTensors,
    StockMoELayer,
    humming_quant_config,
)
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.numerics import packing
from vllm_mixedq.numerics.weights import QuantizedWeight, slabs
from vllm_mixedq.schemes.elements import INT4, Scale
from vllm_mixedq.schemes.schema import WHOLE
from vllm_mixedq.schemes.vllm_kernels import COMPRESSED_TENSORS


class WNA16Linear(LinearFamily):
    """Integer weights in groups, with 16-bit activations."""

    label = "mixed_precision"
    _is_humming = False

    def fits(self) -> bool:
        return super().fits() and _zero_points_fill_words(self.case)

    def config(self) -> linear.MPLinearLayerConfig:
        case = self.case
        weight_type = quant_keys.weight_key(replace(case.weight, scale=Scale.HALF, hadamard=False)).dtype
        assert isinstance(weight_type, ScalarType)
        return linear.MPLinearLayerConfig(
            full_weight_shape=(case.cols, case.rows),
            partition_weight_shape=(case.cols, case.rows),
            weight_type=weight_type,
            act_type=case.dtype,
            group_size=WHOLE if case.block[1] >= case.cols else case.block[1],
            zero_points=case.weight.zero_point,
        )

    def runs_our_activations(self, kernel_class: type[LinearKernel]) -> bool:
        return True

    def build(self, kernel_class: type[LinearKernel]) -> LinearKernel:
        assert issubclass(kernel_class, linear.MPLinearKernel)
        self._is_humming = "Humming" in kernel_class.__name__
        return kernel_class(
            self.config(),
            w_q_param_name="weight_packed",
            w_s_param_name="weight_scale",
            w_zp_param_name="weight_zero_point",
        )

    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> NamedTensors:
        tensors = _packed_tensors(weight, self.case.dtype)
        return tensors if self._is_humming else self._with_axes(tensors)

    @single_rank()
    def _with_axes(self, tensors: dict[str, Tensor]) -> NamedTensors:
        """Return the tensors in vLLM's parameter classes, which tell the other kernels how to permute them."""
        codes_per_word = Fraction(32, self.case.weight.element.bits)
        packed_axes = {"weight_packed": 1, "weight_zero_point": 0}
        return {
            name: parameter.PackedvLLMParameter(
                data=data,
                packed_factor=codes_per_word,
                packed_dim=packed_axes[name],
                input_dim=1,
                output_dim=0,
                weight_loader=None,
            )
            if name in packed_axes
            else parameter.GroupQuantScaleParameter(data=data, input_dim=1, output_dim=0, weight_loader=None)
            for name, data in tensors.items()
        }


class WNA16MoE(MoEFamily[WNA16MoEBackend]):
    """Integer experts in groups, with 16-bit activations."""

    oracle = int_wna16

    def fits(self) -> bool:
        return super().fits() and all(map(_zero_points_fill_words, self.projections))

    def weight_key(self) -> QuantKey:
        # For 4 and 8 bits, vLLM's keys name no group but 32.
        scheme = self.down.weight
        group = 32 if (scheme.element, scheme.block[1]) == (INT4, 32) else WHOLE
        return quant_keys.weight_key(replace(scheme, block=(1, group)))

    def weight_key_for(self, backend: WNA16MoEBackend) -> QuantKey:
        # Humming knows a weight by its real groups. compressed-tensors' method keeps 4-bit ones from it.
        scheme = self.down.weight
        if backend.name != "HUMMING" or (scheme.element == INT4 and self.down.source == COMPRESSED_TENSORS):
            return self.weight_key()
        key = quant_keys.weight_key(scheme)
        per_channel = replace(key.scale, group_shape=quant_utils.GroupShape.PER_CHANNEL)
        return replace(key, scale=per_channel) if scheme.block[1] == WHOLE else key

    def _quantization_args(self) -> QuantizationArgs:
        scheme = self.down.weight
        groups = {"strategy": "channel"} if scheme.block[1] == WHOLE else {"group_size": scheme.block[1]}
        return QuantizationArgs(num_bits=scheme.element.bits, symmetric=not scheme.zero_point, **groups)

    def backends(self, moe: FusedMoEConfig) -> list[WNA16MoEBackend]:
        return private_kernels.wna16_moe_backends()

    def backends_named(self, name: str) -> list[WNA16MoEBackend]:
        return [int_wna16.map_wna16_backend(name)]

    def why_not(self, backend: WNA16MoEBackend, moe: FusedMoEConfig) -> str | None:
        if backend.name == "TRITON" and self.down.weight.block[1] == WHOLE:
            return "it needs groups"
        return private_kernels.why_wna16_moe_backend_refuses(backend, moe, self._quantization_args())

    def tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return _packed_tensors(weight, self.down.dtype)

    def convert(
        self, backend: WNA16MoEBackend, experts_class: type[FusedMoEExperts], layer: StockMoELayer
    ) -> FusedMoEQuantConfig:
        converted = int_wna16.convert_to_wna16_moe_kernel_format(
            backend=backend,
            layer=layer,
            quant_config=self._quantization_args(),
            w13=layer.get_parameter("w13_weight_packed"),
            w2=layer.get_parameter("w2_weight_packed"),
            w13_scale=layer.w13_weight_scale,
            w2_scale=layer.w2_weight_scale,
            w13_qzeros=getattr(layer, "w13_weight_zero_point", None),
            w2_qzeros=getattr(layer, "w2_weight_zero_point", None),
        )
        if backend.name == "HUMMING":
            return humming_quant_config(layer)
        assert converted is not None
        del layer.w13_weight_packed, layer.w2_weight_packed
        names = *WEIGHTS_AND_SCALES, "w13_weight_zero_point", "w2_weight_zero_point"
        layer.set_tensors(dict(zip(names, converted, strict=False)))  # biases follow
        return int_wna16.make_wna16_moe_quant_config(
            w1_scale=layer.w13_weight_scale,
            w2_scale=layer.w2_weight_scale,
            group_size=self.down.weight.block[1],
            num_bits=self.down.weight.element.bits,
            w1_zp=layer.w13_weight_zero_point,
            w2_zp=layer.w2_weight_zero_point,
        )


class W4A8MoE(MoEFamily[W4A8MoeBackend]):
    """INT4 experts in groups, with FP8 activations."""

    oracle = w4a8

    def weight_key(self) -> QuantKey:
        return quant_utils.kInt4Static

    def backends(self, moe: FusedMoEConfig) -> list[W4A8MoeBackend]:
        return list(W4A8MoeBackend)

    def backends_named(self, name: str) -> list[W4A8MoeBackend]:
        return [backend for backend in W4A8MoeBackend if backend.name == name.upper()]

    def why_not(self, backend: W4A8MoeBackend, moe: FusedMoEConfig) -> str | None:
        return None if backend.name == "HUMMING" else "it would round the weight's scales again, to FP8"

    def tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {"weight": _packed_codes(weight), "weight_scale": weight.scales.to(self.down.dtype)}

    def convert(
        self, backend: W4A8MoeBackend, experts_class: type[FusedMoEExperts], layer: StockMoELayer
    ) -> FusedMoEQuantConfig:
        w4a8.convert_to_w4a8_moe_kernel_format(
            backend=backend,
            layer=layer,
            group_size=self.down.block[1],
            w13_weight=layer.w13_weight,
            w2_weight=layer.w2_weight,
            w13_weight_scale=layer.w13_weight_scale,
            w2_weight_scale=layer.w2_weight_scale,
        )
        return humming_quant_config(layer)


def _zero_points_fill_words(case: GemmCase) -> bool:
    return not (case.weight.zero_point and case.rows * case.weight.element.bits % 32)


def _packed_tensors(weight: QuantizedWeight, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the weight as compressed-tensors stores it. Zero points are `[..., words, groups]`, packed along rows."""
    tensors = {"weight_packed": _packed_codes(weight), "weight_scale": weight.scales.to(dtype)}
    if weight.zeros is not None:
        tensors["weight_zero_point"] = _as_words(weight.zeros, weight.scheme.element.bits, weight.rows).mT.contiguous()
    return tensors


def _packed_codes(weight: QuantizedWeight) -> Tensor:
    """Return `[..., rows, words]`, packed along the columns."""
    return _as_words(weight.codes, weight.scheme.element.bits, weight.cols)


def _as_words(planes: Tensor, bits: int, num_codes: int) -> Tensor:
    if bits.bit_count() == 1:
        return planes.view(torch.int32)  # a single plane is a bit stream already
    flat = planes.flatten(0, -2)
    stream = torch.empty_like(flat)
    for rows in slabs(len(flat), num_codes, flat.device):
        stream[rows] = packing.pack_stream(packing.unpack(flat[rows], bits, num_codes), bits)
    return stream.view(planes.shape).view(torch.int32)
