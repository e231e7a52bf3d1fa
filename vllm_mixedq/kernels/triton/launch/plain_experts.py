"""The grouped GEMM for experts that are not quantized, which a layer can have beside ones that are."""

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import Routing
from vllm_mixedq.kernels.triton.launch.devices import FIRST_TENSOR_CORE_SM
from vllm_mixedq.kernels.triton.launch.grouped_launch import GroupedPlan, check_stack, plan_routed
from vllm_mixedq.kernels.triton.launch.grouped_tiles import PairBatch
from vllm_mixedq.kernels.triton.launch.planning import INTERPRETER_SM, tile_arguments
from vllm_mixedq.kernels.triton.launch.tiles import FLOAT32_TILINGS, Tiles
from vllm_mixedq.kernels.triton.launch.variants import plain_variant

# A step moves as many of the weight's bytes as it does for FP8.
_HALF_TILINGS = (*(Tiles(block_m, 64, 64, 4, 4, swap=1) for block_m in (16, 32, 64)), Tiles(128, 128, 64, 8, 3))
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
    """Fill `out` as `Kernel.multiply_grouped` does, from a contiguous `[E, N, K]` weight in the dtype of `x`."""
    plan_plain_experts(x, weight, bias, routing, pair_scales, out, batch_invariant, sm_of(x)).run()


def sm_of(x: Tensor) -> int:
    major, minor = torch.cuda.get_device_capability(x.device) if x.is_cuda else divmod(INTERPRETER_SM, 10)
    return 10 * major + minor


def plan_plain_experts(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing: Routing,
    pair_scales: Tensor | None,
    out: Tensor,
    batch_invariant: bool,
    sm: int,
) -> GroupedPlan:
    check_stack({"weights": weight}, routing)
    _, rows, cols = weight.shape
    if (weight.dtype, cols) != (x.dtype, x.shape[1]):
        raise ValueError(f"{weight.dtype} experts {list(weight.shape)} cannot multiply {x.dtype} {list(x.shape)}")
    batch = PairBatch(len(routing.expert_ids), routing.num_experts, batch_invariant)
    operand = x.dtype if sm >= FIRST_TENSOR_CORE_SM else torch.float32
    tiles = batch.tiling_from(FLOAT32_TILINGS if operand == torch.float32 else _HALF_TILINGS)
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
        "VARIANT": plain_variant(x.dtype, operand, cols, tiles.block_k),
        **tile_arguments(tiles),
    }
    return plan_routed(arguments, routing, batch, splits=1)
