"""The grouped GEMM for experts that are not quantized, which a layer can have beside ones that are."""

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import Routing
from vllm_mixedq.kernels.triton.devices import FIRST_TENSOR_CORE_SM
from vllm_mixedq.kernels.triton.forms import plain_form
from vllm_mixedq.kernels.triton.grouped_launch import Plan, check_stack, plan_routed
from vllm_mixedq.kernels.triton.grouped_tiles import Batch
from vllm_mixedq.kernels.triton.planning import SM_OF_A_CPU, tile_arguments
from vllm_mixedq.kernels.triton.tiles import FLOAT32_LADDER, Tiles

# A step moves as many of the weight's bytes as it does for FP8.
_HALF_LADDER = (*(Tiles(block_m, 64, 64, 4, 4, swap=1) for block_m in (16, 32, 64)), Tiles(128, 128, 64, 8, 3))
_UNUSED_ARGUMENTS = (
    *("GroupScales", "TokenScales", "Scales", "Zeros", "GlobalScales", "block_height", "global_rows"),
    *("stride_scales", "stride_zeros", "stride_expert_scales", "stride_expert_zeros"),
)


def multiply_plain_experts(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing: Routing,
    pair_scales: Tensor | None,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    """Do as `multiply_grouped` does, for a contiguous `[E, N, K]` weight in the dtype of `x`."""
    major, minor = torch.cuda.get_device_capability(x.device) if x.is_cuda else divmod(SM_OF_A_CPU, 10)
    plan_plain_experts(x, weight, bias, routing, pair_scales, out, batch_invariant, 10 * major + minor).run()


def plan_plain_experts(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing: Routing,
    pair_scales: Tensor | None,
    out: Tensor,
    batch_invariant: bool,
    sm: int,
) -> Plan:
    check_stack({"weights": weight}, routing)
    _, rows, cols = weight.shape
    if (weight.dtype, cols) != (x.dtype, x.shape[1]):
        raise ValueError(f"{weight.dtype} experts {list(weight.shape)} cannot multiply {x.dtype} {list(x.shape)}")
    batch = Batch(len(routing.expert_ids), routing.num_experts, batch_invariant)
    operand = x.dtype if sm >= FIRST_TENSOR_CORE_SM else torch.float32
    tiles = batch.rung_of(FLOAT32_LADDER if operand == torch.float32 else _HALF_LADDER)
    arguments = {
        **dict.fromkeys(_UNUSED_ARGUMENTS),
        "X": x,
        "Codes": weight,
        "Bias": bias,
        "PairScales": pair_scales,
        "Out": out,
        "M": len(x),
        "N": rows,
        "K": cols,
        "stride_x": x.stride(0),
        "stride_codes": cols,
        "FORM": plain_form(x.dtype, operand, cols, tiles.block_k),
        **tile_arguments(tiles),
    }
    return plan_routed(arguments, routing, batch, splits=1)
