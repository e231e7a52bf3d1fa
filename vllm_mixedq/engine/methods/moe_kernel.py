"""Our grouped GEMMs as one of vLLM's modular MoE kernels, which gives them its all-to-alls and LoRA."""

from typing import Any

import torch
from torch import Tensor
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase
from vllm.model_executor.layers.fused_moe import RoutedExperts, modular_kernel
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from vllm_mixedq.engine.compat import private
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.kernels.activations import Activation
from vllm_mixedq.kernels.base import Routing, renumbered
from vllm_mixedq.kernels.layers.split_experts import SplitExperts

_Shape = tuple[int, ...]


def activation_of(moe: FusedMoEConfig) -> Activation:
    """Return the function between an expert's two projections."""
    return Activation(
        name=moe.activation.value,
        limit=moe.swiglu_limit,
        alpha=1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha,
        beta=moe.swiglu_beta or 0.0,
        gate_cap=moe.activation_situ_beta,
        up_cap=moe.activation_situ_linear_beta,
    )


def own_kernel(
    layer: RoutedExperts, *, gate_up: SplitExperts, down: SplitExperts, interleaves: bool
) -> modular_kernel.FusedMoEKernel:
    """Return the kernel that runs a layer on its stacks, with vLLM's exchange of tokens between ranks."""
    moe, unquantized = layer.moe_config, FusedMoEQuantConfig.make()
    if moe.use_batched_activation_format:
        raise UnsupportedError(
            f"--all2all-backend {moe.moe_parallel_config.all2all_backend} batches tokens by expert, and no kernel "
            f"takes that form for the schemes of {layer.layer_name}. Use allgather_reducescatter or "
            "deepep_high_throughput."
        )
    exchange = maybe_make_prepare_finalize(
        moe, unquantized, private.expert_routing_tables(layer), allow_new_interface=True
    )
    assert exchange is not None
    return modular_kernel.FusedMoEKernel(
        exchange, MixedqExperts(layer, unquantized, gate_up, down, interleaves=interleaves)
    )


class MixedqExperts(private.SupportsEveryLayer, LoRAExpertsMixin, modular_kernel.FusedMoEExpertsModular):
    """The experts' part of a modular kernel: gate/up, the activation function, down, and the weighted sum."""

    def __init__(
        self,
        layer: RoutedExperts,
        quant_config: FusedMoEQuantConfig,
        gate_up: SplitExperts,
        down: SplitExperts,
        *,
        interleaves: bool,
    ) -> None:
        super().__init__(layer.moe_config, quant_config)
        self._layer, self._gate_up, self._down = layer, gate_up, down
        self._activation = activation_of(layer.moe_config)
        self._num_experts = layer.local_num_experts
        self._width = gate_up.rows
        self._interleaves = interleaves

    @staticmethod
    def activation_format() -> modular_kernel.FusedMoEActivationFormat:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def set_lora_context(self, ctx: Any) -> None:
        # vLLM's CPU build would raise a bare NotImplementedError at the first step.
        if type(ctx.punica_wrapper).add_lora_w13 is PunicaWrapperBase.add_lora_w13:
            raise UnsupportedError(
                f"this build of vLLM has no LoRA kernels for experts, such as {self._layer.layer_name}. "
                "Leave them out, as with --lora-target-modules qkv_proj o_proj."
            )
        super().set_lora_context(ctx)

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> tuple[int, int, int, int, int]:
        return self._num_experts, a1.shape[0], self._width, a1.shape[1], topk_ids.shape[1]

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> tuple[_Shape, _Shape, _Shape]:
        return (0,), (0,), (M, K)

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceNoOP:
        return TopKWeightAndReduceNoOP()

    def apply(  # type: ignore[override]
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: MoEActivation,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        (num_tokens, top_k), x = topk_ids.shape, hidden_states
        ids = topk_ids if expert_map is None else renumbered(topk_ids, expert_map)
        routing = Routing(ids.to(torch.int32).reshape(-1), self._num_experts)
        weights = None if apply_router_weight_on_input else topk_weights.float().reshape(-1)
        held = self._layer._parameters
        hidden = self._gate_up.project(x, routing, top_k=top_k, bias=held.get("w13_bias"))
        if self._interleaves:
            hidden = torch.stack(hidden.chunk(2, dim=1), dim=2).flatten(1)
        lora = private.lora_context(self)
        if lora is not None:
            shared = self._lora_arguments(num_tokens, top_k, x)
            y = hidden.view(num_tokens, top_k, -1)
            sorted_token_ids, expert_ids, num_tokens_post_padded, token_lora_mapping = self.apply_w13_lora(
                lora, y=y, x=x, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=expert_map, **shared
            )
        hidden = self._activate(activation, hidden)
        pairs = self._down.project(hidden, routing, top_k=top_k, bias=held.get("w2_bias"), pair_scales=weights)
        pairs = pairs.view(num_tokens, top_k, -1)
        if lora is not None:
            self.apply_w2_lora(
                lora,
                y=pairs,
                x=hidden,
                topk_weights=torch.ones_like(topk_weights) if weights is None else topk_weights,
                sorted_token_ids_lora=sorted_token_ids,
                expert_ids_lora=expert_ids,
                num_tokens_post_padded_lora=num_tokens_post_padded,
                token_lora_mapping=token_lora_mapping,
                **shared,
            )
        torch.sum(pairs, dim=1, out=output)

    def _activate(self, activation: MoEActivation, hidden: Tensor) -> Tensor:
        if not hidden.is_cuda:
            return self._activation(hidden)
        out = hidden.new_empty(len(hidden), self.adjust_N_for_activation(hidden.shape[1], activation))
        self.activation(activation, out, hidden)
        return out

    def _lora_arguments(self, num_tokens: int, top_k: int, x: Tensor) -> dict[str, Any]:
        """Return the keywords that both LoRA calls take. vLLM chooses their tiles by the 16-bit weights' shapes."""
        inner = self.moe_config.intermediate_size_per_partition
        w1, w2 = (
            torch.empty(self._num_experts, *shape, device="meta")
            for shape in ((self._width, x.shape[1]), (x.shape[1], inner))
        )
        return {"w1": w1, "w2": w2, "num_tokens": num_tokens, "top_k_num": top_k}
