"""The LoRA products of experts, which vLLM's CPU wrapper lacks. The arguments are those of its GPU wrapper."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

from vllm_mixedq.host.experts import grouped_linear, local_expert_ids


class HostPunicaWrapper(PunicaWrapperCPU):
    @property
    def token_mapping_meta(self) -> SimpleNamespace:
        """Where data-parallel experts look for each token's adapter, to send it along with the token."""
        return SimpleNamespace(token_lora_mapping=self.token_lora_indices)

    def add_lora_w13(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: tuple[Tensor, ...],
        lora_b_stacked: tuple[Tensor, ...],
        topk_ids: Tensor,
        topk_weights: Tensor,
        expert_map: Tensor | None,
        *_: Any,
        add_inputs: bool = True,
        token_lora_mapping: Tensor | None = None,
    ) -> tuple[None, Tensor, None, None]:
        """Add to gate and up. The result's second item numbers each (adapter, expert) pair for `add_lora_w2`."""
        adapters = (self.token_lora_indices if token_lora_mapping is None else token_lora_mapping)[: len(x), None]
        experts = local_expert_ids(topk_ids, expert_map)
        pairs = torch.where((adapters < 0) | (experts < 0), -1, adapters * lora_b_stacked[0].shape[1] + experts)
        deltas = [_delta(x, a, b, pairs) for a, b in zip(lora_a_stacked, lora_b_stacked, strict=True)]
        _add(y, torch.cat(deltas, dim=2), add_inputs)
        return None, pairs, None, None

    def add_lora_w2(  # type: ignore[override]
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: tuple[Tensor, ...],
        lora_b_stacked: tuple[Tensor, ...],
        topk_weights: Tensor,
        sorted_token_ids: None,
        pairs: Tensor,
        *_: Any,
        add_inputs: bool = True,
    ) -> None:
        """Add to down, whose rows have been weighted by the router."""
        delta = _delta(x.view(*pairs.shape, -1), lora_a_stacked[0], lora_b_stacked[0], pairs)
        _add(y, delta * topk_weights.unsqueeze(2), add_inputs)


def _delta(x: Tensor, a: Tensor, b: Tensor, pairs: Tensor) -> Tensor:
    """Return each token's LoRA product for its (adapter, expert) pairs. `a` and `b` are `[adapters, experts, N, K]`."""
    return grouped_linear(grouped_linear(x.to(a.dtype), a.flatten(0, 1), None, pairs), b.flatten(0, 1), None, pairs)


def _add(y: Tensor, delta: Tensor, keep_y: bool) -> None:
    (y.add_ if keep_y else y.copy_)(delta.view_as(y))
