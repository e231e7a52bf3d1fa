"""The gated delta rule: the linear attention of Qwen3-Next and Qwen3.5, in float32."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import LayerNameType

from vllm_mixedq.host import patches

CHUNK_TOKENS = 64


def cpu_gdn_attention_core(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType
) -> None:
    """vLLM's custom op, whose schema comes from this signature. Decoding requests come first in the batch."""
    context = get_forward_context()
    if context.attn_metadata is None:
        # The warm-up pass has no state.
        return
    layer = context.no_compile_layers[patches.resolve_layer_name(layer_name)]
    step = cast(dict, context.attn_metadata)[layer.prefix]
    slots, starts = step.non_spec_state_indices_tensor.long(), step.non_spec_query_start_loc.tolist()

    def advance(first: int, last: int) -> None:
        tokens = slice(starts[first], starts[last])
        qkv, write_gates, decay_gates = (x[tokens].float().unflatten(0, (last - first, -1)) for x in (mixed_qkv, b, a))
        core_attn_out[tokens] = _advance(layer, slots[first:last], qkv, write_gates, decay_gates).flatten(0, 1)

    if step.num_decodes:
        advance(0, step.num_decodes)
    for request in range(step.num_decodes, step.num_decodes + step.num_prefills):
        if not step.has_initial_state[request]:
            for states in layer.kv_cache:
                states[slots[request]] = 0
        advance(request, request + 1)


def _advance(layer: Any, slots: Tensor, qkv: Tensor, write_gates: Tensor, decay_gates: Tensor) -> Tensor:
    """Run requests of equal length, given as `[requests, tokens, ...]`, and save their states."""
    histories, memories = layer.kv_cache
    if not is_conv_state_dim_first():
        histories = histories.mT
    window = torch.cat((histories[slots].float(), qkv.mT), dim=2)
    histories[slots] = window[..., -histories.shape[2] :].to(histories.dtype)
    taps = layer.conv1d.weight.float()
    qkv = F.silu((window.unfold(2, taps.shape[2], 1) * taps).sum(3)).mT

    num_heads, key_size = write_gates.shape[2], layer.key_dim // layer.tp_size
    queries, keys, values = qkv.tensor_split((key_size, 2 * key_size), dim=2)
    queries, keys = (_unit_heads(x, layer.head_k_dim, num_heads) for x in (queries, keys))
    values = values.unflatten(2, (num_heads, -1))
    log_decays = -layer.A_log.float().exp() * F.softplus(decay_gates + layer.dt_bias)
    inputs = (queries * layer.head_k_dim**-0.5, keys, values, write_gates.sigmoid()[..., None], log_decays[..., None])

    memory, outputs = memories[slots].float().mT, []
    for chunk in zip(*(x.transpose(1, 2).split(CHUNK_TOKENS, dim=2) for x in inputs), strict=True):
        output, memory = _delta_rule(memory, *chunk)
        outputs.append(output)
    memories[slots] = memory.mT.to(memories.dtype)
    return torch.cat(outputs, dim=2).transpose(1, 2)


def _unit_heads(x: Tensor, head_size: int, num_heads: int) -> Tensor:
    x = x.unflatten(2, (-1, head_size))
    x = x * torch.rsqrt(x.square().sum(3, keepdim=True) + 1e-6)
    return x.repeat_interleave(num_heads // x.shape[2], dim=2)


def _delta_rule(
    memory: Tensor, queries: Tensor, keys: Tensor, values: Tensor, rates: Tensor, log_decays: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a chunk's outputs and the memory after it, by the gated delta rule (Yang et al., arXiv:2412.06464).

    Each token decays the memory, moves what its key recalls towards its value, and reads with its query.
    A token's write depends linearly on the earlier ones, so one triangular solve finds them all.
    `memory` is `[..., key size, value size]`, and the rest `[..., tokens, size]`.
    """
    elapsed = log_decays.cumsum(-2)
    between = (elapsed - elapsed.mT).tril().exp().tril()
    errors = rates * (values - elapsed.exp() * (keys @ memory))
    writes = torch.linalg.solve_triangular(rates * between * (keys @ keys.mT), errors, upper=False, unitriangular=True)
    outputs = elapsed.exp() * (queries @ memory) + (between * (queries @ keys.mT)) @ writes
    total = elapsed[..., -1:, :]
    return outputs, total.exp() * memory + (keys * (total - elapsed).exp()).mT @ writes
