"""For each family of vLLM's kernels: which of them take a case, and the layer that they expect to be given."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor import parameter
from vllm.model_executor.kernels import linear as registry

from vllm_mixedq.engine.quant_keys import input_key, weight_key
from vllm_mixedq.engine.single_rank import single_rank
from vllm_mixedq.kernels.race.case import Case
from vllm_mixedq.numerics import codes
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E4M3, INT4, INT8, Scale
from vllm_mixedq.schemes.schema import WHOLE

_FP8 = torch.float8_e4m3fn


class Family(ABC):
    """`kernels` is vLLM's list in its order of preference, and `label` its name in `--linear-backend`."""

    kernels: Any
    label: str

    def __init__(self, case: Case) -> None:
        self.case = case

    @abstractmethod
    def config(self) -> Any: ...

    @abstractmethod
    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> dict[str, Tensor | None]: ...

    def runs_our_input(self, kernel_class: Any) -> bool:
        """Some kernels quietly keep the input in 16 bits, and others quietly quantize it."""
        asked = input_key(self.case.input or self._usual_input())
        return kernel_class.executed_activation_key(asked) == (asked if self.case.input else None)

    def _usual_input(self) -> schema.InputScheme:
        return schema.FP8_TOKEN

    def build(self, kernel_class: Any) -> Any:
        return kernel_class(self.config())

    def layer(self, weight: QuantizedWeight, input_scale: Tensor | None) -> nn.Module:
        case, layer = self.case, nn.Module()
        sizes = {"input_size": case.cols, "output_size": case.rows}
        vars(layer).update(
            sizes,
            **{f"{name}_per_partition": size for name, size in sizes.items()},
            logical_widths=[case.rows],
            output_partition_sizes=[case.rows],
            params_dtype=case.dtype,
            orig_dtype=case.dtype,
            has_bias=False,
            prefix="",
            **self._attributes(),
        )
        for name, tensor in {"bias": None, **self.tensors(weight, input_scale)}.items():
            is_ready = tensor is None or isinstance(tensor, nn.Parameter)
            layer.register_parameter(name, tensor if is_ready else nn.Parameter(tensor, requires_grad=False))  # type: ignore[arg-type]
        return layer

    def _attributes(self) -> dict[str, Any]:
        return {}


class Fp8Rows(Family):
    """One scale for the tensor, or for each row. Shards with a scale each are given as rows."""

    kernels, label = registry._POSSIBLE_FP8_KERNELS, "fp8_w8a8"

    def config(self) -> Any:
        case = self.case
        weight = weight_key(self._weight_scheme())
        activation = input_key(case.input or self._usual_input())
        return registry.FP8ScaledMMLinearLayerConfig(weight, activation, (case.rows, case.cols), case.dtype, case.dtype)

    def _weight_scheme(self) -> schema.WeightScheme:
        return schema.FP8_TENSOR if self.case.block[0] >= self.case.rows else schema.FP8_CHANNEL

    def build(self, kernel_class: Any) -> Any:
        if issubclass(kernel_class, registry.FP8ScaledMMLinearKernel):
            return kernel_class(self.config(), ["weight", "weight_scale", "input_scale", "input_scale_ub"])
        return kernel_class(self.config())

    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> dict[str, Tensor | None]:
        scales = (weight.scales.view(()) if len(weight.scales) == 1 else _by_row(weight)).float()
        return {"weight": weight.codes.view(_FP8).T, "weight_scale": scales, "input_scale": input_scale}

    def _attributes(self) -> dict[str, Any]:
        return {"weight_block_size": None, "processed_weight_dims": (0, 1)}


class Fp8Blocks(Fp8Rows):
    kernels, label = registry._POSSIBLE_FP8_BLOCK_KERNELS, "fp8_block_w8a8"

    def _weight_scheme(self) -> schema.WeightScheme:
        return schema.FP8_BLOCK

    def _usual_input(self) -> schema.InputScheme:
        return schema.FP8_G128

    @property
    def _needs_powers_of_two(self) -> bool:
        """DeepGEMM on Blackwell reads only ue8m0 scales."""
        return self.case.target.sm >= 100

    def runs_our_input(self, kernel_class: Any) -> bool:
        is_deep_gemm = "deepgemm" in kernel_class.__name__.lower()
        if is_deep_gemm and self._needs_powers_of_two and self.case.weight.scale is not Scale.UE8M0:
            return False
        return super().runs_our_input(kernel_class)

    def build(self, kernel_class: Any) -> Any:
        kernel = super().build(kernel_class)
        # Left to itself, DeepGEMM rounds the weight again to power-of-two scales, which costs accuracy.
        for deep_gemm in (kernel, getattr(kernel, "fallback", None)):
            if deep_gemm is not None and hasattr(deep_gemm, "use_deep_gemm_e8m0"):
                deep_gemm.use_deep_gemm_e8m0 = deep_gemm.quant_fp8.use_ue8m0 = self._needs_powers_of_two
        self._keeps_ue8m0 = getattr(getattr(kernel, "fallback", kernel), "use_deep_gemm_e8m0", False)
        return kernel

    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> dict[str, Tensor | None]:
        scales = weight.scales if self._keeps_ue8m0 else codes.decode_scales(weight.scheme.scale, weight.scales)
        return {"weight": weight.codes.view(_FP8), "weight_scale": scales, "input_scale": None}

    def _attributes(self) -> dict[str, Any]:
        return {"weight_block_size": [128, 128]}


class Int8Rows(Family):
    kernels, label = registry._POSSIBLE_INT8_KERNELS, "int8_w8a8"

    def config(self) -> Any:
        is_static = self.case.has_input_scale
        return registry.Int8ScaledMMLinearLayerConfig(
            is_static_input_scheme=is_static, is_channelwise=True, input_symmetric=True
        )

    def build(self, kernel_class: Any) -> Any:
        return kernel_class(self.config(), ["weight", "weight_scale", "input_scale", "input_zero_point", "azp_adj"])

    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> dict[str, Tensor | None]:
        signed = (weight.codes ^ INT8.midpoint).view(torch.int8)
        unused = dict.fromkeys(("input_zero_point", "azp_adj"))
        return {"weight": signed, "weight_scale": _by_row(weight).float(), "input_scale": input_scale, **unused}


class IntegerGroups(Family):
    """4- and 8-bit weights with 16-bit inputs, laid out as compressed-tensors does, which is also our layout."""

    kernels, label = registry._POSSIBLE_KERNELS, "mixed_precision"

    def config(self) -> Any:
        case, shape = self.case, (self.case.cols, self.case.rows)
        element_type = weight_key(replace(case.weight, scale=Scale.HALF, hadamard=False)).dtype
        group = WHOLE if case.block[1] >= case.cols else case.block[1]
        return registry.MPLinearLayerConfig(shape, shape, element_type, case.dtype, group, case.weight.zero_point)

    def runs_our_input(self, kernel_class: Any) -> bool:
        return True

    def build(self, kernel_class: Any) -> Any:
        return kernel_class(self.config(), "weight_packed", "weight_scale", "weight_zero_point")

    @single_rank()
    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> dict[str, Tensor | None]:
        axes = {"input_dim": 1, "output_dim": 0, "weight_loader": None}
        per_word = 32 // weight.scheme.element.bits

        def packed(words: Tensor, axis: int) -> Tensor:
            return parameter.PackedvLLMParameter(data=words, packed_factor=per_word, packed_dim=axis, **axes)

        tensors: dict[str, Tensor | None] = {
            "weight_packed": packed(weight.codes.view(torch.int32), 1),
            "weight_scale": parameter.GroupQuantScaleParameter(data=weight.scales.to(self.case.dtype), **axes),
        }
        if weight.zeros is not None:
            tensors["weight_zero_point"] = packed(weight.zeros.view(torch.int32).T.contiguous(), 0)
        return tensors


class Mxfp8(Family):
    kernels, label = registry._POSSIBLE_MXFP8_KERNELS, "mxfp8"

    def _usual_input(self) -> schema.InputScheme:
        return schema.MXFP8_INPUT

    def config(self) -> Any:
        return registry.Mxfp8LinearLayerConfig((self.case.rows, self.case.cols))

    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> dict[str, Tensor | None]:
        return {"weight": weight.codes.view(_FP8), "weight_scale": weight.scales}


class Mxfp4(Family):
    kernels, label = registry._POSSIBLE_MXFP4_KERNELS, "mxfp4"

    def runs_our_input(self, kernel_class: Any) -> bool:
        asked = self.config().activation_quant_key
        takes_it = kernel_class._supports_quant_scheme(weight_key(schema.MXFP4), asked)
        return takes_it and kernel_class.executed_activation_key(asked) == asked

    def config(self) -> Any:
        return registry.MxFp4LinearLayerConfig(self.case.input and input_key(self.case.input))

    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> dict[str, Tensor | None]:
        return {"weight": weight.codes, "weight_scale": weight.scales}


class Nvfp4(Family):
    kernels, label = registry._POSSIBLE_NVFP4_KERNELS, "nvfp4_w4a4"

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.label = self.label if case.input else "nvfp4_w4a16"

    def _usual_input(self) -> schema.InputScheme:
        return schema.NVFP4_INPUT

    def runs_our_input(self, kernel_class: Any) -> bool:
        # Humming quantizes the input only if the layer has a scale for it.
        return super().runs_our_input(kernel_class) or (self.case.input is None and "Humming" in kernel_class.__name__)

    def config(self) -> Any:
        return registry.NvFp4LinearLayerConfig(self.case.dtype)

    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> dict[str, Tensor | None]:
        assert weight.global_scales is not None
        above = weight.global_scales.view(())
        tensors: dict[str, Tensor | None] = {
            "weight": weight.codes,
            "weight_scale": weight.scales.view(_FP8),
            "weight_global_scale": above,
        }
        if input_scale is not None:
            scale = input_scale.view(())
            tensors |= {"input_global_scale": scale, "input_global_scale_inv": 1 / scale, "alpha": scale * above}
        return tensors


def _by_row(weight: QuantizedWeight) -> Tensor:
    if weight.block[0] == 1:
        return weight.scales
    return weight.scales[torch.arange(weight.rows, device=weight.scales.device) // weight.block[0]]


def family_of(case: Case) -> Family | None:
    """Return the family whose layout holds this weight exactly and whose kernels take this input, if any does."""
    weight, input = replace(case.weight, hadamard=False), case.input
    is_by_rows = weight.block[1] == WHOLE and weight.scale in (Scale.FP32, Scale.HALF)
    if weight.element == E4M3 and is_by_rows:
        return Fp8Rows(case) if input in (None, schema.FP8_TOKEN, schema.FP8_STATIC) else None
    if weight.element == E4M3 and case.block == (128, 128) and not weight.global_scale:
        return Fp8Blocks(case) if input in (None, schema.FP8_G128) else None
    if weight.element == INT8 and is_by_rows and not weight.zero_point and input is not None:
        return Int8Rows(case) if replace(input, static=False) == schema.INT8_TOKEN else None
    # The rest read whole words of whole groups.
    if case.cols % 32 or case.cols % case.block[1] or case.rows % 8 or case.block[0] != 1:
        return None
    if weight.element in (INT4, INT8) and weight.scale is Scale.HALF and input is None:
        return IntegerGroups(case)
    if weight == schema.MXFP8 and input in (None, schema.MXFP8_INPUT):
        return Mxfp8(case)
    if weight == schema.MXFP4 and input in (None, schema.MXFP4_INPUT):
        return Mxfp4(case)
    takes_input = input is None or (input == schema.NVFP4_INPUT and case.has_input_scale)
    return Nvfp4(case) if weight == schema.NVFP4 and case.num_global_scales == 1 and takes_input else None
