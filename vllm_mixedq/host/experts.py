"""Unquantized mixture-of-experts layers."""

import torch
import torch.nn.functional as F
from torch import Tensor

# The constants of gpt-oss's clamped SwiGLU.
OAI_LIMIT = 7.0
OAI_ALPHA = 1.702


# A custom op, because Dynamo cannot trace a loop over whichever experts the router picked.
@torch.library.custom_op("mixedq_host::run_experts", mutates_args=["out"])
def run_experts(
    out: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    router_weights: Tensor,
    expert_ids: Tensor,
    activation: str,
    isa: str,
    input_is_weighted: bool,
) -> None:
    """Write the weighted sum of each token's experts to `out`.

    `x` and `out` are `[tokens, hidden]`, the weights `[experts, N, K]`, and the routing `[tokens, top_k]`.
    """
    total = torch.zeros(x.shape, dtype=torch.float32)
    for expert in expert_ids.unique().tolist():
        # The router marks a padding token with -1.
        if expert < 0:
            continue
        tokens, choices = torch.where(expert_ids == expert)
        hidden = F.linear(x[tokens], gate_up[expert], _bias(gate_up_bias, expert, x.dtype))
        result = F.linear(_gate(hidden, activation), down[expert], _bias(down_bias, expert, x.dtype)).float()
        if not input_is_weighted:
            result *= router_weights[tokens, choices, None]
        total.index_add_(0, tokens, result)
    out.copy_(total)


def _bias(biases: Tensor | None, expert: int, dtype: torch.dtype) -> Tensor | None:
    return None if biases is None else biases[expert].to(dtype)


def _gate(hidden: Tensor, activation: str) -> Tensor:
    if activation == "swigluoai":
        gate, up = hidden[:, ::2].clamp(max=OAI_LIMIT), hidden[:, 1::2].clamp(-OAI_LIMIT, OAI_LIMIT)
        return gate * torch.sigmoid(OAI_ALPHA * gate) * (up + 1)
    gate, up = hidden.chunk(2, dim=1)
    if activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate={"gelu": "none", "gelu_tanh": "tanh"}[activation]) * up
