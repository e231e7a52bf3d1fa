"""vLLM's monolithic MoE kernels, which take the router's logits and choose the experts themselves."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel, UnfinalizedMoEOutput

from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase

if TYPE_CHECKING:
    from vllm_mixedq.engine.kernels.stock.families.base import StockMoELayer

_UNROUTED_LOGIT = -30.0
# The routing stage has a kernel for a few tokens, and others for many.
_ROUTING_CHECK_SIZES = (1, 33, 300)
# Routing weights are rounded to 16 bits on the way; a wrong expert is off by about 100%.
_ROUTING_TOLERANCE = 0.03


def apply_monolithic(
    kernel: FusedMoEKernel, layer: RoutedExperts, x: Tensor, router_logits: Tensor
) -> Tensor | UnfinalizedMoEOutput:
    """Run a layer of experts as stock vLLM's methods do."""
    return kernel.apply_monolithic(
        hidden_states=x,
        w1=cast(Tensor, layer.w13_weight),
        w2=cast(Tensor, layer.w2_weight),
        router_logits=router_logits,
        activation=layer.activation,
        global_num_experts=layer.global_num_experts,
        expert_map=layer.expert_map,
        apply_router_weight_on_input=layer.apply_router_weight_on_input,
        num_expert_group=layer.num_expert_group,
        topk_group=layer.topk_group,
        e_score_correction_bias=layer.e_score_correction_bias,
        routed_scaling_factor=layer.routed_scaling_factor,
        routing_sink=layer.routing_sink,
    )


def forcing_logits(ids: Tensor, weights: Tensor, num_experts: int) -> Tensor:
    """Return logits whose top experts are `ids`, and whose softmax over those is in proportion to `weights`."""
    relative = (weights / weights.amax(1, keepdim=True)).log().clamp(min=_UNROUTED_LOGIT / 2)
    return weights.new_full((len(ids), num_experts), _UNROUTED_LOGIT).scatter(1, ids.long(), relative)


def on_known_routes(
    kernel: FusedMoEKernel, tensors: "StockMoELayer", case: ExpertsCase, moe: FusedMoEConfig
) -> Callable[[Tensor], Tensor]:
    """Return the layer as a function of its input alone, routed as the case is.

    Other candidates are timed with no router, so it is too where it can be. Its own routing is checked against that.
    """

    def through_logits(x: Tensor) -> Tensor:
        ids, shares = case.routes(x)
        logits = forcing_logits(ids, shares, moe.num_experts).to(x.dtype)
        out = kernel.apply_monolithic(
            hidden_states=x,
            w1=tensors.w13_weight,
            w2=tensors.w2_weight,
            router_logits=logits,
            activation=moe.activation,
            global_num_experts=moe.num_experts,
            expert_map=None,
            apply_router_weight_on_input=False,
            routing_sink=None,
        )
        return (cast(Tensor, out) * shares.sum(1, keepdim=True)).to(x.dtype)

    def routed(x: Tensor) -> Tensor:
        ids, shares = case.routes(x)
        out = kernel.apply_monolithic_routed(
            hidden_states=x,
            w1=tensors.w13_weight,
            w2=tensors.w2_weight,
            topk_weights=shares,
            topk_ids=ids,
            activation=moe.activation,
            global_num_experts=moe.num_experts,
            routing_sink=None,
        )
        return cast(Tensor, out)

    if not kernel.supports_precomputed_routing():
        return through_logits
    for num_tokens in _ROUTING_CHECK_SIZES:
        x = case.sample_input(num_tokens, tensors.w13_weight.device)
        expected = routed(x).float()
        error = float(torch.dist(through_logits(x).float(), expected) / expected.norm())
        if not error <= _ROUTING_TOLERANCE:
            raise ArithmeticError(f"at {num_tokens} tokens its own routing is {error:.0%} off the given routes")
    return routed
