"""Unquantized mixture-of-experts layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

from vllm_mixedq.engine.compat import private
from vllm_mixedq.engine.methods.moe_kernel import activation_of


# A custom op, because Dynamo cannot trace a loop over whichever experts the router picked.
@torch.library.custom_op("mixedq_host::grouped_linear", mutates_args=[])
def grouped_linear(x: Tensor, weights: Tensor, biases: Tensor | None, expert_ids: Tensor) -> Tensor:
    """Multiply by `weights[id]`, an `[N, K]` matrix, for each id of `[tokens, top_k]`. An id of -1 gives zeros.

    `x` is `[tokens, K]` or `[tokens, top_k, K]`, and the result `[tokens, top_k, N]`.
    """
    ids, order = expert_ids.flatten().sort()
    rows = x[order // expert_ids.shape[1]] if x.ndim == 2 else x.flatten(0, 1)[order]
    experts, counts = ids.unique_consecutive(return_counts=True)
    products = []
    for expert, group in zip(experts.tolist(), rows.split(counts.tolist()), strict=True):
        if expert < 0:
            products.append(x.new_zeros(len(group), weights.shape[1]))
        else:
            products.append(F.linear(group, weights[expert], None if biases is None else biases[expert].to(x.dtype)))
    return torch.cat(products)[order.argsort()].view(*expert_ids.shape, -1)


@grouped_linear.register_fake
def _(x: Tensor, weights: Tensor, biases: Tensor | None, expert_ids: Tensor) -> Tensor:
    return x.new_empty(*expert_ids.shape, weights.shape[1])


def local_expert_ids(expert_ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """Return this rank's number for each expert. Another rank's expert is -1, as a padding token's already is."""
    return expert_ids if expert_map is None else torch.where(expert_ids < 0, -1, expert_map[expert_ids])


class HostExperts(LoRAExpertsMixin, CPUUnquantizedExperts):
    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """Leave the weights as they were loaded."""

    def apply(  # type: ignore[override]
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        """Write the weighted sum of each token's experts to `output`. `w1` is gate and up, and `w2` is down."""
        ids = local_expert_ids(topk_ids, expert_map)
        shares = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        lora = private.lora_context(self)
        num_tokens, top_k = ids.shape

        gate_up = grouped_linear(hidden_states, w1, self.w1_bias, ids)
        if lora is not None:
            lora_ids = self.apply_w13_lora(
                lora,
                y=gate_up,
                x=hidden_states,
                topk_ids=topk_ids,
                topk_weights=shares,
                expert_map=expert_map,
                w1=w1,
                w2=w2,
                num_tokens=num_tokens,
                top_k_num=top_k,
            )[1]
        gated = activation_of(self.moe_config)(gate_up.flatten(0, 1)).view(*ids.shape, -1)
        down = grouped_linear(gated, w2, self.w2_bias, ids).float() * shares.unsqueeze(2)
        if lora is not None:
            self.apply_w2_lora(
                lora,
                y=down,
                x=gated,
                expert_ids_lora=lora_ids,
                topk_weights=shares,
                sorted_token_ids_lora=None,
                num_tokens_post_padded_lora=None,
                token_lora_mapping=None,
                w1=w1,
                w2=w2,
                num_tokens=num_tokens,
                top_k_num=top_k,
            )
        output.copy_(down.sum(1))


def select_backend(moe_config: FusedMoEConfig) -> tuple[UnquantizedMoeBackend, type[HostExperts]]:
    return UnquantizedMoeBackend.CPU, HostExperts
