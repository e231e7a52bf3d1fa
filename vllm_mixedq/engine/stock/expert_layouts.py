"""For each family of vLLM's MoE kernels: which of them take a case, and how its oracle prepares their weights."""

from dataclasses import replace
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs
from torch import Tensor
from vllm.model_executor.layers.fused_moe.oracle import fp8, int8, int_wna16, mxfp4, mxfp8, nvfp4
from vllm.model_executor.layers.quantization.utils import fp8_utils, humming, quant_utils

from vllm_mixedq.engine import quant_keys
from vllm_mixedq.engine.stock.expert_family import PREFIXES, ExpertFamily, register
from vllm_mixedq.kernels.race.expert_case import ExpertsCase
from vllm_mixedq.numerics import codes
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E4M3, INT4, INT8, Scale
from vllm_mixedq.schemes.schema import WHOLE

_FP8 = torch.float8_e4m3fn
_CONVERTED = ("w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale")


class Fp8Rows(ExpertFamily):
    """A scale for each row. Experts, or their gate and up, that have one scale each are given as rows."""

    oracle = fp8

    def weight_key(self) -> Any:
        return quant_utils.kFp8StaticChannelSym

    def backends(self, moe: Any) -> list[Any]:
        return fp8._get_priority_backends(moe, self.weight_key(), self.input_key())

    def backends_named(self, name: str) -> list[Any]:
        return [fp8.map_fp8_backend(name)]

    def why_not(self, backend: Any, moe: Any) -> str | None:
        if "FLASHINFER" in backend.name and (self.down.rows % 256 or self.down.cols % 128):
            return "it would pad the layer"
        return None

    def tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {"weight": weight.codes.view(_FP8), "weight_scale": self._scales(weight)}

    def _scales(self, weight: QuantizedWeight) -> Tensor:
        return _by_row(weight)

    def _converted(self, backend: Any, experts_class: Any, layer: Any) -> tuple[Tensor, ...]:
        tensors = (getattr(layer, name) for name in (*_CONVERTED, "w13_input_scale", "w2_input_scale"))
        return fp8.convert_to_fp8_moe_kernel_format(experts_class, layer, *tensors)

    def convert(self, backend: Any, experts_class: Any, layer: Any) -> Any:
        register(layer, dict(zip(_CONVERTED, self._converted(backend, experts_class, layer), strict=True)))
        if backend.name == "HUMMING":
            return _humming_config(layer)
        moe, is_by_rows = layer.moe_config, self.weight_key() == quant_utils.kFp8StaticChannelSym
        return fp8.make_fp8_moe_quant_config(
            backend,
            *(layer.w13_weight_scale, layer.w2_weight_scale, layer.w13_input_scale, layer.w2_input_scale),
            block_shape=self.block_size,
            per_act_token_quant=self.down.input == schema.FP8_TOKEN,
            per_out_ch_quant=is_by_rows,
            swiglu_limit=moe.swiglu_limit,
            gemm1_alpha=moe.swiglu_alpha,
            gemm1_beta=moe.swiglu_beta,
            layer=layer,
        )

    def make_kernel(self, backend: Any, experts_class: Any, quant_config: Any, moe: Any, routing_tables: Any) -> Any:
        return fp8.make_fp8_moe_kernel(quant_config, moe, experts_class, backend, routing_tables)


class Fp8Tensors(Fp8Rows):
    """With a static input, the kernels take only one scale for all of an expert's gate and up."""

    def weight_key(self) -> Any:
        return quant_utils.kFp8StaticTensorSym

    def _scales(self, weight: QuantizedWeight) -> Tensor:
        return weight.scales.flatten().float()


class Fp8Blocks(Fp8Rows):
    block_size = [128, 128]  # noqa: RUF012

    def weight_key(self) -> Any:
        return quant_utils.kFp8Static128BlockSym

    def why_not(self, backend: Any, moe: Any) -> str | None:
        if backend.name == "DEEPGEMM" and self.down.target.sm >= 100 and self.down.weight.scale is not Scale.UE8M0:
            return "on this card it would round the weight again, to power-of-two scales"
        return super().why_not(backend, moe)

    def _scales(self, weight: QuantizedWeight) -> Tensor:
        return codes.decode_scales(weight.scheme.scale, weight.scales)

    def _converted(self, backend: Any, experts_class: Any, layer: Any) -> tuple[Tensor, ...]:
        if backend.name != "DEEPGEMM":
            return super()._converted(backend, experts_class, layer)
        # Left to itself, DeepGEMM rounds the weight again on Hopper too, which costs accuracy.
        (w13, w13_scale), (w2, w2_scale) = (
            fp8_utils.deepgemm_post_process_fp8_weight_block(weight, scales, (128, 128), use_e8m0=False)
            for weight, scales in ((layer.w13_weight, layer.w13_weight_scale), (layer.w2_weight, layer.w2_weight_scale))
        )
        return w13, w2, w13_scale, w2_scale


class Mxfp8(Fp8Rows):
    block_size = [1, 32]  # noqa: RUF012

    def weight_key(self) -> Any:
        return quant_utils.kMxfp8Static

    def backends(self, moe: Any) -> list[Any]:
        return humming.prioritize_humming(list(mxfp8._SUPPORTED_BACKENDS))

    def backends_named(self, name: str) -> list[Any]:
        return [backend for known, backend in mxfp8._BACKEND_NAME_MAP.items() if known == name]

    def classes(self, backend: Any) -> list[Any]:
        return mxfp8._mxfp8_backend_to_kernel_cls(backend)

    def _scales(self, weight: QuantizedWeight) -> Tensor:
        return weight.scales


class Int8Rows(ExpertFamily):
    oracle = int8

    def weight_key(self) -> Any:
        return quant_utils.kInt8StaticChannelSym

    def backends(self, moe: Any) -> list[Any]:
        return [int8.Int8MoeBackend.TRITON]

    def backends_named(self, name: str) -> list[Any]:
        return self.backends(None) if name == "triton" else []

    def tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {"weight": (weight.codes ^ INT8.midpoint).view(torch.int8), "weight_scale": _by_row(weight)}

    def convert(self, backend: Any, experts_class: Any, layer: Any) -> Any:
        scales = layer.w13_weight_scale, layer.w2_weight_scale
        return int8.make_int8_moe_quant_config(backend, *scales, per_act_token_quant=True, per_out_ch_quant=True)


class IntegerGroups(ExpertFamily):
    """4- and 8-bit weights with 16-bit inputs, laid out as compressed-tensors does, which is also our layout."""

    oracle = int_wna16

    def weight_key(self) -> Any:
        # vLLM's keys for experts name no group but 32.
        scheme = self.down.weight
        group = 32 if (scheme.element, scheme.block[1]) == (INT4, 32) else WHOLE
        return quant_keys.weight_key(replace(scheme, block=(1, group), hadamard=False))

    def _arguments(self) -> Any:
        scheme = self.down.weight
        groups = {"strategy": "channel"} if scheme.block[1] == WHOLE else {"group_size": scheme.block[1]}
        return QuantizationArgs(num_bits=scheme.element.bits, symmetric=not scheme.zero_point, **groups)

    def backends(self, moe: Any) -> list[Any]:
        return int_wna16._get_priority_backends()

    def backends_named(self, name: str) -> list[Any]:
        return [int_wna16.map_wna16_backend(name)]

    def why_not(self, backend: Any, moe: Any) -> str | None:
        scheme = self.down.weight
        if backend.name == "TRITON" and scheme.block[1] == WHOLE:
            return "it needs groups"
        return int_wna16._backend_incompatibility_reason(
            backend, moe, self._arguments(), scheme.zero_point, False, True
        )

    def tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        tensors = {"weight_packed": weight.codes.view(torch.int32), "weight_scale": weight.scales.to(self.down.dtype)}
        if weight.zeros is not None:
            tensors["weight_zero_point"] = weight.zeros.view(torch.int32).mT.contiguous()
        return tensors

    def convert(self, backend: Any, experts_class: Any, layer: Any) -> Any:
        zero_points = "w13_weight_zero_point", "w2_weight_zero_point"
        names = "w13_weight_packed", "w2_weight_packed", "w13_weight_scale", "w2_weight_scale", *zero_points
        tensors = (getattr(layer, name, None) for name in names)
        converted = int_wna16.convert_to_wna16_moe_kernel_format(backend, layer, self._arguments(), *tensors)
        if backend.name == "HUMMING":
            return _humming_config(layer)
        del layer.w13_weight_packed, layer.w2_weight_packed
        register(layer, dict(zip((*_CONVERTED, *zero_points), converted, strict=False)))
        scheme = self.down.weight
        return int_wna16.make_wna16_moe_quant_config(
            *(layer.w13_weight_scale, layer.w2_weight_scale, scheme.block[1], scheme.element.bits),
            *(layer.w13_weight_zero_point, layer.w2_weight_zero_point),
        )


class Mxfp4(ExpertFamily):
    """With 16-bit inputs. The oracle's other backends take MXFP8 inputs, or pad the layer."""

    oracle = mxfp4

    def weight_key(self) -> Any:
        return quant_utils.kMxfp4Static

    def backends(self, moe: Any) -> list[Any]:
        return [backend for backend in mxfp4._get_priority_backends() if backend.name in ("MARLIN", "HUMMING")]

    def backends_named(self, name: str) -> list[Any]:
        return [backend for backend in self.backends(None) if backend.name == name.upper()]

    def why_not(self, backend: Any, moe: Any) -> str | None:
        sizes = self.down.rows, self.down.cols
        is_padded = mxfp4.mxfp4_round_up_hidden_size_and_intermediate_size(backend, *sizes) != sizes
        return "it would pad the layer" if is_padded else None

    def tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {"weight": weight.codes, "weight_scale": weight.scales}

    def convert(self, backend: Any, experts_class: Any, layer: Any) -> Any:
        tensors = (getattr(layer, name) for name in _CONVERTED)
        converted = mxfp4.convert_weight_to_mxfp4_moe_kernel_format(backend, layer, *tensors)
        register(layer, dict(zip(_CONVERTED, converted, strict=False)))
        return mxfp4.make_mxfp4_moe_quant_config(backend, layer.w13_weight_scale, layer.w2_weight_scale, layer=layer)


class Nvfp4(ExpertFamily):
    """The kernels take one global scale for all of an expert's gate and up, as ModelOpt and llm-compressor write."""

    oracle = nvfp4
    _BACKENDS = ("FLASHINFER_TRTLLM", "FLASHINFER_CUTLASS", "VLLM_CUTLASS", "MARLIN", "HUMMING")
    _LEAVES = ("weight", "weight_scale", "weight_scale_2", "input_scale")

    def weight_key(self) -> Any:
        return quant_utils.kNvfp4Static

    def backends(self, moe: Any) -> list[Any]:
        return humming.prioritize_humming([nvfp4.NvFp4MoeBackend[name] for name in self._BACKENDS])

    def backends_named(self, name: str) -> list[Any]:
        return [backend for backend in self.backends(None) if backend == nvfp4.map_nvfp4_backend(name)]

    def why_not(self, backend: Any, moe: Any) -> str | None:
        if backend.name in ("MARLIN", "HUMMING"):
            return "it would run other schemes" if self.down.input else None
        return "it would pad the layer" if self.down.rows % 256 or self.down.cols % 128 else None

    def tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        assert weight.global_scales is not None
        # The kernels multiply the input's scale into this one, in place.
        global_scales = weight.global_scales.flatten().clone()
        return {"weight": weight.codes, "weight_scale": weight.scales.view(_FP8), "weight_scale_2": global_scales}

    def convert(self, backend: Any, experts_class: Any, layer: Any) -> Any:
        moe, names = layer.moe_config, [f"{prefix}_{leaf}" for prefix in PREFIXES for leaf in self._LEAVES]
        if self.down.input:
            first, second = (getattr(layer, name).repeat(layer.num_experts) for name in names[3::4])
            register(layer, {"w13_input_scale": first[:, None], "w2_input_scale": second})
        tensors = (getattr(layer, name) for name in names)
        converted = nvfp4.convert_to_nvfp4_moe_kernel_format(backend, layer, *tensors, moe.is_act_and_mul)
        if backend.name == "HUMMING":
            return _humming_config(layer)
        register(layer, dict(zip(names, converted, strict=True)))
        scales = (getattr(layer, f"{prefix}_{leaf}") for leaf in self._LEAVES[1:] for prefix in PREFIXES)
        return nvfp4.make_nvfp4_moe_quant_config(
            backend, *scales, moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta, layer
        )

    def make_kernel(self, backend: Any, experts_class: Any, quant_config: Any, moe: Any, routing_tables: Any) -> Any:
        return nvfp4.make_nvfp4_moe_kernel(quant_config, moe, experts_class, backend, routing_tables)


def _humming_config(layer: Any) -> Any:
    moe = layer.moe_config
    return humming.get_humming_moe_quant_config(layer, None, moe.swiglu_alpha, moe.swiglu_beta, moe.swiglu_limit)


def _by_row(weight: QuantizedWeight) -> Tensor:
    return weight.scales[:, torch.arange(weight.rows, device=weight.scales.device) // weight.block[0]].float()


def family_of(case: ExpertsCase) -> ExpertFamily | None:
    """Return the family whose layout holds both halves exactly and whose kernels take their input, if any does."""
    halves = gate_up, down = case.gate_up.case, case.down.case
    weight, input = down.weight, down.input
    if (gate_up.weight, gate_up.input) != (weight, input) or gate_up.cols != down.rows or weight.hadamard:
        return None
    is_by_rows = weight.block[1] == WHOLE and weight.scale in (Scale.FP32, Scale.HALF) and not weight.zero_point
    if weight.element == E4M3 and is_by_rows:
        if input == schema.FP8_STATIC:
            return Fp8Tensors(case) if all(half.block[0] >= half.rows for half in halves) else None
        return Fp8Rows(case) if input in (None, schema.FP8_TOKEN) else None
    if weight.element == INT8 and is_by_rows and input == schema.INT8_TOKEN:
        return Int8Rows(case)
    # The rest read whole words of whole blocks.
    if any(half.cols % 32 or half.cols % half.block[1] or half.block[0] != weight.block[0] for half in halves):
        return None
    if weight.element == E4M3 and weight.block == (128, 128) and not weight.global_scale:
        return Fp8Blocks(case) if input in (None, schema.FP8_G128) else None
    if weight == schema.MXFP8 and input in (None, schema.MXFP8_INPUT):
        return Mxfp8(case)
    if weight == schema.NVFP4:
        takes_input = input is None or (input == schema.NVFP4_INPUT and all(half.has_input_scale for half in halves))
        return Nvfp4(case) if takes_input and all(half.num_global_scales == 1 for half in halves) else None
    if input is not None or weight.block[0] != 1:
        return None
    if weight.element in (INT4, INT8) and weight.scale is Scale.HALF:
        return IntegerGroups(case)
    return Mxfp4(case) if weight == schema.MXFP4 else None
