"""The parameters of a layer of experts, and one form for the several ways in which vLLM's models load them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts

from vllm_mixedq.engine.compat import private
from vllm_mixedq.engine.methods.base import Placeholder, our_loader


class ExpertTensor(NamedTuple):
    """One checkpoint tensor of one expert."""

    number: int
    """The expert's index on this rank."""
    tensor: Tensor
    shard_id: str | None = None
    """vLLM's `w1`, `w3` or `w2`, or None for a whole projection."""
    is_tp_slice: bool = False
    """Whether the model has already cut out this rank's part."""


class ExpertPlaceholder(Placeholder):
    """A placeholder that also loads what is copied into it, as gpt-oss copies its 16-bit experts."""

    def copy_(self, source: Tensor, non_blocking: bool = False) -> Tensor:
        self.weight_loader(self, source)
        return self


def expert_tensors(
    layer: RoutedExperts, leaf: str, tensor: Tensor, *, shard_id: str | None, expert_id: int | None
) -> list[ExpertTensor]:
    """Split what a model passes to a `weight_loader` by expert. An expert of another rank gives nothing."""
    if expert_id is None:
        # gpt-oss sends this rank's part of all its experts.
        return [ExpertTensor(number, expert, is_tp_slice=True) for number, expert in enumerate(tensor)]
    number = private.local_expert_id(layer, expert_id)
    if number < 0:
        return []
    if shard_id is not None and shard_id.startswith("gpt_oss"):
        is_16_bit = leaf == "weight" and tensor.element_size() > 1
        return [ExpertTensor(number, tensor.T if is_16_bit else tensor.flatten(1))]
    if tensor.ndim == 3:
        # Llama 4 sends all of this rank's experts under the number of the first.
        return [ExpertTensor(number, expert, shard_id) for number, expert in enumerate(tensor)]
    return [ExpertTensor(number, tensor, shard_id)]


def bias_parameter(layer: RoutedExperts, shape: tuple[int, int], dtype: torch.dtype) -> nn.Parameter:
    """Return a 16-bit bias for all of this rank's experts, which vLLM's own loader fills."""
    vllms_loader: Callable[..., Any] = layer.weight_loader

    @our_loader
    def weight_loader(param: Tensor, loaded_weight: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if "expert_id" in keywords and keywords["expert_id"] is None:
            return param.data.copy_(loaded_weight)
        return vllms_loader(param, loaded_weight, *arguments, **keywords)

    bias: Any = nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)
    bias.weight_loader = weight_loader
    return bias
