"""The interfaces of a family of vLLM's kernels: one for linear layers, and one for layers of experts."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import Enum
from types import ModuleType
from typing import TYPE_CHECKING, Generic, TypeVar

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels.linear import LinearKernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts, FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.quantization.utils import humming
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey

from vllm_mixedq.engine.compat import private_kernels, quant_keys
from vllm_mixedq.engine.compat.private import RoutingTables
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, ExpertWeights
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes import schema

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe import RoutedExperts as _ExpertsBase
else:
    _ExpertsBase = nn.Module

FP8 = torch.float8_e4m3fn
PREFIXES = ("w13", "w2")
"""vLLM's names for gate/up and down."""
WEIGHTS_AND_SCALES = ("w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale")
"""The order in which most of vLLM's converters return a layer's tensors."""

Backend = TypeVar("Backend", bound=Enum)
NamedTensors = Mapping[str, Tensor | None]


class LinearFamily(ABC):
    """The linear kernels of vLLM's that read one weight layout, applied to one case."""

    label: str
    """The family's name in `--linear-backend`."""
    usual_activations: schema.ActivationScheme = schema.FP8_TOKEN
    """What a kernel is asked about when the case has 16-bit activations, since vLLM's configs always name a scheme."""

    def __init__(self, case: GemmCase) -> None:
        self.case = case

    @abstractmethod
    def config(self) -> object:
        """Return the config that the family's kernels are built from. Each family has a class of its own."""

    @abstractmethod
    def tensors(self, weight: QuantizedWeight, input_scale: Tensor | None) -> NamedTensors:
        """Return the layer's tensors as vLLM's loader would leave them."""

    def fits(self) -> bool:
        """Say whether the layout holds a weight of this shape. Most need whole 32-bit words and whole groups."""
        case = self.case
        return not (case.cols % 32 or case.cols % case.block[1] or case.rows % 8) and case.block[0] == 1

    def classes(self) -> list[type[LinearKernel]]:
        """Return the kernels in the order in which vLLM tries them."""
        return private_kernels.linear_kernels(self.label)

    def output_scales(self, weight: QuantizedWeight) -> Tensor | None:
        """Return a factor for each output, where the kernels cannot take all of the weight's scales."""
        return None

    def runs_our_activations(self, kernel_class: type[LinearKernel]) -> bool:
        """Say whether the kernel runs the case's activation scheme. Some quietly keep 16 bits, and some quantize."""
        asked = self.activation_key()
        return kernel_class.executed_activation_key(asked) == (asked if self.case.input else None)

    def activation_key(self) -> QuantKey:
        return quant_keys.input_key(self.case.input or self.usual_activations)

    def build(self, kernel_class: type[LinearKernel]) -> LinearKernel:
        return kernel_class(self.config())

    def layer(self, weight: QuantizedWeight, input_scale: Tensor | None) -> nn.Module:
        """Return a module with what the kernels read of a linear layer."""
        case, layer = self.case, nn.Module()
        vars(layer).update(
            input_size=case.cols,
            output_size=case.rows,
            input_size_per_partition=case.cols,
            output_size_per_partition=case.rows,
            logical_widths=[case.rows],
            output_partition_sizes=[case.rows],
            params_dtype=case.dtype,
            orig_dtype=case.dtype,
            has_bias=False,
            prefix="",
            **self.layer_attributes(),
        )
        for name, tensor in {"bias": None, **self.tensors(weight, input_scale)}.items():
            if tensor is not None and not isinstance(tensor, nn.Parameter):
                tensor = nn.Parameter(tensor, requires_grad=False)
            layer.register_parameter(name, tensor)
        return layer

    def layer_attributes(self) -> dict[str, object]:
        """Return what only this family's kernels read of the layer."""
        return {}


class StockMoELayer(_ExpertsBase):
    """A plain module that stands in for `RoutedExperts`, with what vLLM's converters and kernels read of one."""

    w13_weight: Tensor
    w2_weight: Tensor
    w13_weight_scale: Tensor
    w2_weight_scale: Tensor
    w13_input_scale: Tensor
    w2_input_scale: Tensor
    w13_weight_scale_2: Tensor
    w2_weight_scale_2: Tensor
    w13_weight_zero_point: Tensor | None
    w2_weight_zero_point: Tensor | None

    def __init__(self) -> None:
        nn.Module.__init__(self)

    def set_tensors(self, tensors: NamedTensors) -> None:
        for name, tensor in tensors.items():
            self.register_parameter(name, None if tensor is None else nn.Parameter(tensor.data, requires_grad=False))


class MoEFamily(ABC, Generic[Backend]):
    """The MoE kernels of one of vLLM's oracles, applied to one case. Gate/up and down have the same schemes.

    An oracle is vLLM's module that chooses among them, and a backend is a member of its enum.
    """

    oracle: ModuleType
    block_size: list[int] | None = None

    def __init__(self, case: ExpertsCase) -> None:
        self.case, self.down = case, case.down.case
        self.projections = case.gate_up.case, case.down.case

    @abstractmethod
    def weight_key(self) -> QuantKey: ...

    def weight_key_for(self, backend: Backend) -> QuantKey:
        """Return the weight's key as this backend is asked about it."""
        return self.weight_key()

    def activation_key(self) -> QuantKey | None:
        return quant_keys.input_key(self.down.input) if self.down.input else None

    def fits(self) -> bool:
        """Say whether the layout holds weights of these shapes. Most need whole 32-bit words and whole blocks."""
        height = self.down.weight.block[0]
        return not any(one.cols % 32 or one.cols % one.block[1] or one.block[0] != height for one in self.projections)

    def default_class(self, moe: FusedMoEConfig) -> type[FusedMoEExperts] | None:
        """Return vLLM's own pick, for an oracle that does not simply follow the order of `backends`."""
        return None

    @abstractmethod
    def backends(self, moe: FusedMoEConfig) -> list[Backend]:
        """Return the backends in vLLM's order of preference."""

    @abstractmethod
    def backends_named(self, name: str) -> list[Backend]:
        """Return the backends that a value of `--moe-backend` selects. An oracle can raise ValueError for none."""

    def classes(self, backend: Backend) -> list[type[FusedMoEExperts]]:
        return self.oracle.backend_to_kernel_cls(backend)

    def why_not(self, backend: Backend, moe: FusedMoEConfig) -> str | None:
        """Return a reason not to use the backend, beyond those that its classes give."""
        return None

    @abstractmethod
    def tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        """Return the tensors of gate/up, or of down, as vLLM's loader would leave them."""

    @abstractmethod
    def convert(
        self, backend: Backend, experts_class: type[FusedMoEExperts], layer: StockMoELayer
    ) -> FusedMoEQuantConfig:
        """Lay out the layer's tensors for the backend, and return the config that describes them."""

    def make_kernel(
        self,
        backend: Backend,
        *,
        experts_class: type[FusedMoEExperts],
        quant_config: FusedMoEQuantConfig,
        moe: FusedMoEConfig,
        routing_tables: RoutingTables | None,
    ) -> FusedMoEKernel:
        return make_moe_kernel(
            moe_quant_config=quant_config, moe_config=moe, experts_cls=experts_class, routing_tables=routing_tables
        )

    def layer(self, weights: ExpertWeights, moe: FusedMoEConfig) -> StockMoELayer:
        """Return the weights as vLLM's loader would leave them on a layer of experts."""
        down, layer = self.down, StockMoELayer()
        vars(layer).update(
            num_experts=len(weights.down.codes),
            local_num_experts=len(weights.down.codes),
            params_dtype=down.dtype,
            orig_dtype=down.dtype,
            moe_config=moe,
            activation=moe.activation,
            hidden_size=down.rows,
            intermediate_size_per_partition=down.cols,
            weight_block_size=self.block_size,
            layer_name="",
        )
        for prefix, weight, input_scale in (
            ("w13", weights.gate_up, weights.gate_up_input_scale),
            ("w2", weights.down, weights.down_input_scale),
        ):
            tensors = {**self.tensors(weight), "input_scale": input_scale if down.has_input_scale else None}
            layer.set_tensors({f"{prefix}_{name}": tensor for name, tensor in tensors.items()})
        return layer


def humming_quant_config(layer: StockMoELayer) -> FusedMoEQuantConfig:
    """Return the config of a layer that Humming has converted in place."""
    moe = layer.moe_config
    return humming.get_humming_moe_quant_config(
        layer=layer, gemm1_alpha=moe.swiglu_alpha, gemm1_beta=moe.swiglu_beta, gemm1_clamp_limit=moe.swiglu_limit
    )


def per_channel_scales(weight: QuantizedWeight) -> Tensor:
    """Return an fp32 scale for each output channel, of a matrix or of a stack of them."""
    if weight.block[0] == 1 and weight.scales.ndim == 2:
        return weight.scales.float()  # no copy, so that a linear kernel can share the layer's tensors with ours
    blocks = torch.arange(weight.rows, device=weight.scales.device) // weight.block[0]
    return weight.scales[..., blocks, :].float()
