"""Our grouped multiplications as one of vLLM's modular MoE kernels, which gives them its all-to-alls and LoRA."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.kernels.activations import Activation
from vllm_mixedq.kernels.base import Routing
from vllm_mixedq.kernels.experts import GroupedMatmul


class Group(NamedTuple):
    """One stack: it gives the outputs `first` to `last` of the experts in `members`."""

    matmul: GroupedMatmul
    first: int
    last: int
    members: tuple[int, ...]
    numbering: str | None
    """Unless it has every expert: the layer's buffer with each expert's place in the stack, or -1."""


def activation_of(moe: Any) -> Activation:
    alpha, beta = 1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha, moe.swiglu_beta or 0.0
    caps = moe.activation_situ_beta, moe.activation_situ_linear_beta
    return Activation(moe.activation.value, moe.swiglu_limit, alpha, beta, *caps)


def own_kernel(layer: Any, gate_up: list[Group], down: list[Group]) -> Any:
    moe, unquantized = layer.moe_config, FusedMoEQuantConfig.make()
    if moe.use_batched_activation_format:
        raise UnsupportedError(
            f"--all2all-backend {moe.moe_parallel_config.all2all_backend} batches tokens by expert, and no kernel "
            f"takes that form for the schemes of {layer.layer_name}. Use allgather_reducescatter or "
            "deepep_high_throughput."
        )
    exchange = maybe_make_prepare_finalize(moe, unquantized, layer._expert_routing_tables(), allow_new_interface=True)
    return modular_kernel.FusedMoEKernel(exchange, MixedqExperts(layer, unquantized, gate_up, down))


class MixedqExperts(LoRAExpertsMixin, modular_kernel.FusedMoEExpertsModular):
    def __init__(self, layer: Any, quant_config: Any, gate_up: list[Group], down: list[Group]) -> None:
        super().__init__(layer.moe_config, quant_config)
        self._layer, self._gate_up, self._down = layer, gate_up, down
        self._activation = activation_of(layer.moe_config)
        self._num_experts = layer.local_num_experts
        self._width = max(group.last for group in gate_up)

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    # vLLM asks these only of the kernels that it chooses among itself.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_quant_scheme = _supports_activation = _supports_parallel_config = staticmethod(lambda *_: True)

    def set_lora_context(self, ctx: Any) -> None:
        # vLLM's CPU build would raise a bare NotImplementedError at the first step.
        if type(ctx.punica_wrapper).add_lora_w13 is PunicaWrapperBase.add_lora_w13:
            raise UnsupportedError(
                f"this build of vLLM has no LoRA kernels for experts, such as {self._layer.layer_name}. "
                "Leave them out, as with --lora-target-modules qkv_proj o_proj."
            )
        super().set_lora_context(ctx)

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> tuple[int, ...]:
        return self._num_experts, a1.shape[0], self._width, a1.shape[1], topk_ids.shape[1]

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        (num_tokens, top_k), x = topk_ids.shape, hidden_states
        ids = topk_ids if expert_map is None else _renumbered(topk_ids, expert_map)
        routing = Routing(ids.to(torch.int32).reshape(-1), self._num_experts)
        weights = None if apply_router_weight_on_input else topk_weights.float().reshape(-1)
        hidden = self._project(self._gate_up, "w13_bias", x, routing, top_k, None, self._width)
        lora = self._lora_context
        if lora is not None:
            shared = self._lora_arguments(num_tokens, top_k, x)
            y = hidden.view(num_tokens, top_k, -1)
            sorting = self.apply_w13_lora(
                lora, y=y, x=x, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=expert_map, **shared
            )
        hidden = self._activate(activation, hidden)
        pairs = self._project(self._down, "w2_bias", hidden, routing, top_k, weights, x.shape[1])
        pairs = pairs.view(num_tokens, top_k, -1)
        if lora is not None:
            names = "sorted_token_ids_lora", "expert_ids_lora", "num_tokens_post_padded_lora", "token_lora_mapping"
            scales = torch.ones_like(topk_weights) if weights is None else topk_weights
            self.apply_w2_lora(
                lora, y=pairs, x=hidden, topk_weights=scales, **dict(zip(names, sorting, strict=True)), **shared
            )
        torch.sum(pairs, dim=1, out=output)

    def _project(
        self,
        groups: list[Group],
        bias_name: str,
        x: Tensor,
        routing: Routing,
        top_k: int,
        pair_scales: Tensor | None,
        width: int,
    ) -> Tensor:
        layer: nn.Module = self._layer
        # Pairs whose expert is on another rank, and padding tokens, add nothing.
        out = x.new_zeros(routing.expert_ids.shape[0], width)
        for matmul, first, last, members, numbering in groups:
            its_routing, bias = routing, layer._parameters.get(bias_name)
            if numbering is not None:
                places = getattr(layer, numbering)
                its_routing = Routing(_renumbered(routing.expert_ids, places), len(members))
                # Sorting puts the other stacks' -1 first.
                bias = None if bias is None else bias[places.argsort()[-len(members) :]]  # type: ignore[assignment]
            its_bias = None if bias is None else bias[:, first:last].contiguous()
            matmul(
                layer,
                x,
                its_routing,
                top_k,
                its_bias,
                pair_scales,
                out if last - first == width else out[:, first:last],
            )
        return out

    def _activate(self, activation: Any, hidden: Tensor) -> Tensor:
        if not hidden.is_cuda:
            return self._activation(hidden)
        out = hidden.new_empty(len(hidden), self.adjust_N_for_activation(hidden.shape[1], activation))
        self.activation(activation, out, hidden)
        return out

    def _lora_arguments(self, num_tokens: int, top_k: int, x: Tensor) -> dict[str, Any]:
        """vLLM's LoRA kernels choose their tiles by the shapes of the 16-bit weights."""
        inner = self.moe_config.intermediate_size_per_partition
        w1, w2 = (
            torch.empty(self._num_experts, *shape, device="meta")
            for shape in ((self._width, x.shape[1]), (x.shape[1], inner))
        )
        return {"w1": w1, "w2": w2, "num_tokens": num_tokens, "top_k_num": top_k}


def _renumbered(ids: Tensor, numbers: Tensor) -> Tensor:
    return numbers[ids.long()].masked_fill_(ids < 0, -1)
