"""The experts of a layer as one `QuantizedWeight`, whose tensors each have the expert as a first dimension."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vllm_mixedq.numerics.weights import QuantizedWeight


def tensors_of(weight: QuantizedWeight) -> dict[str, Tensor]:
    """Return a weight's tensors by field name."""
    return {name: value for name, value in vars(weight).items() if isinstance(value, Tensor)}


def map_tensors(weight: QuantizedWeight, change: Callable[[Tensor], Tensor]) -> QuantizedWeight:
    """Return the weight with `change` applied to each of its tensors."""
    return replace(weight, **{name: change(tensor) for name, tensor in tensors_of(weight).items()})  # type: ignore[arg-type]


def stack(experts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Stack weights of one scheme, shape and block. `rows` and `cols` stay those of one expert."""
    tensors = {name: torch.stack([getattr(expert, name) for expert in experts]) for name in tensors_of(experts[0])}
    return replace(experts[0], **tensors)  # type: ignore[arg-type]


def expert_of(stacked: QuantizedWeight, number: int) -> QuantizedWeight:
    """Return one expert's weight, as views of the stack."""
    return map_tensors(stacked, lambda tensor: tensor[number])
