"""What differs between the families of vLLM's MoE kernels, each of which has an oracle of its own."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.oracle import base

from vllm_mixedq.engine import quant_keys
from vllm_mixedq.kernels.race.expert_case import ExpertsCase, ExpertWeights
from vllm_mixedq.numerics.weights import QuantizedWeight

PREFIXES = ("w13", "w2")
"""vLLM's names for gate/up and down."""


class ExpertFamily(ABC):
    """Both halves of its case have the same schemes. A backend is a member of the oracle's enum."""

    oracle: Any
    block_size: list[int] | None = None

    def __init__(self, case: ExpertsCase) -> None:
        self.case, self.down = case, case.down.case

    @abstractmethod
    def weight_key(self) -> Any: ...

    def input_key(self) -> Any:
        return self.down.input and quant_keys.input_key(self.down.input)

    @abstractmethod
    def backends(self, moe: Any) -> list[Any]:
        """Return them in vLLM's order of preference."""

    @abstractmethod
    def backends_named(self, name: str) -> list[Any]:
        """Take a value of `--moe-backend`. Raise ValueError if the oracle has no such backend."""

    def classes(self, backend: Any) -> list[Any]:
        return self.oracle.backend_to_kernel_cls(backend)

    def why_not(self, backend: Any, moe: Any) -> str | None:
        """Add to what the backend's classes say of themselves."""
        return None

    @abstractmethod
    def tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        """Return one half's tensors as vLLM's loader would leave them."""

    @abstractmethod
    def convert(self, backend: Any, experts_class: Any, layer: Any) -> Any:
        """Lay out the layer's tensors for the backend, and return its `FusedMoEQuantConfig`."""

    def make_kernel(self, backend: Any, experts_class: Any, quant_config: Any, moe: Any, routing_tables: Any) -> Any:
        return base.make_moe_kernel(quant_config, moe, experts_class, routing_tables)

    def layer(self, weights: ExpertWeights, moe: Any) -> nn.Module:
        down, layer = self.down, nn.Module()
        vars(layer).update(
            dict.fromkeys(("num_experts", "local_num_experts"), len(weights.down.codes)),
            **dict.fromkeys(("params_dtype", "orig_dtype"), down.dtype),
            moe_config=moe,
            activation=moe.activation,
            hidden_size=down.rows,
            intermediate_size_per_partition=down.cols,
            weight_block_size=self.block_size,
            layer_name="",
        )
        for prefix, weight, input_scale in zip(PREFIXES, weights[:2], weights[2:], strict=True):
            tensors: Any = self.tensors(weight) | {"input_scale": input_scale if down.has_input_scale else None}
            register(layer, {f"{prefix}_{name}": tensor for name, tensor in tensors.items()})
        return layer


def register(layer: nn.Module, tensors: dict[str, Any]) -> None:
    for name, tensor in tensors.items():
        layer.register_parameter(name, None if tensor is None else nn.Parameter(tensor.data, requires_grad=False))
