"""Support for `--cpu-offload-gb`. vLLM offloads a layer as it is built, when a quantized one has no tensors yet."""

from typing import TypeVar

import torch
from torch import Tensor, nn
from vllm.model_executor.offloader import NoopOffloader, UVAOffloader, get_offloader

from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.numerics.stacks import map_tensors
from vllm_mixedq.numerics.weights import QuantizedWeight

Weight = TypeVar("Weight", bound=QuantizedWeight | Tensor)


def waiting_place(device: torch.device) -> torch.device:
    """Return where weights wait for the end of loading. A model that is offloaded may not fit on its GPU."""
    offloader = get_offloader()
    if isinstance(offloader, NoopOffloader):
        return device
    if not isinstance(offloader, UVAOffloader) or not offloader.uva_offloading:
        raise UnsupportedError(
            "mixedq offloads weights only to memory that the GPU reads in place. Use --cpu-offload-gb in place "
            "of --offload-group-size, and leave VLLM_WEIGHT_OFFLOADING_DISABLE_UVA unset."
        )
    return torch.device("cpu")


def moved(weight: Weight, device: torch.device) -> Weight:
    if isinstance(weight, Tensor):
        return weight.to(device)  # type: ignore[return-value]
    return map_tensors(weight, lambda tensor: tensor.to(device))  # type: ignore[return-value]


def offer(layer: nn.Module, name: str) -> None:
    """Offload a layer's tensors while vLLM's budget lasts."""
    offloader = get_offloader()
    if isinstance(offloader, UVAOffloader):
        offloader._maybe_offload_to_cpu(layer, f"{name}.")
