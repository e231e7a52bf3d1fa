"""The ways in which vLLM's models hand over an expert's tensors, made into one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vllm_mixedq.engine.lifecycle import Slot


class Delivery(NamedTuple):
    number: int
    """The expert's place on this rank."""
    tensor: Tensor
    shard_id: str | None
    is_cut: bool


class ExpertSlot(Slot):
    def copy_(self, source: Tensor, non_blocking: bool = False) -> Tensor:
        """gpt-oss copies its 16-bit experts straight into the parameter."""
        self.weight_loader(self, source)
        return self


def deliveries(layer: Any, leaf: str, tensor: Tensor, shard_id: str | None, expert_id: int | None) -> list[Delivery]:
    """Return nothing for an expert of another rank."""
    if expert_id is None:
        # gpt-oss sends this rank's part of all its experts.
        return [Delivery(number, expert, None, True) for number, expert in enumerate(tensor)]
    number = layer._map_global_expert_id_to_local_expert_id(expert_id)
    if number < 0:
        return []
    if shard_id is not None and shard_id.startswith("gpt_oss"):
        is_16_bit = leaf == "weight" and tensor.element_size() > 1
        return [Delivery(number, tensor.T if is_16_bit else tensor.flatten(1), None, False)]
    if tensor.ndim == 3:
        # Llama 4 sends all of this rank's experts under the number of the first.
        return [Delivery(number, expert, shard_id, False) for number, expert in enumerate(tensor)]
    return [Delivery(number, tensor, shard_id, False)]


def bias_parameter(layer: Any, shape: tuple[int, int], dtype: torch.dtype) -> nn.Parameter:
    vllms_loader = layer.weight_loader

    def weight_loader(param: Tensor, loaded_weight: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if "expert_id" in keywords and keywords["expert_id"] is None:
            return param.data.copy_(loaded_weight)
        return vllms_loader(param, loaded_weight, *arguments, **keywords)

    bias: Any = nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)
    bias.weight_loader = weight_loader
    return bias
