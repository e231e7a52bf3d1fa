"""Block-FP8 experts whose width on a rank cuts their blocks, as the same values in smaller blocks.

vLLM's Triton kernel takes any square block, with the input's groups as wide as the block.
"""

from dataclasses import replace

import torch

from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, GroupedCase
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.vllm_kernels import WeightLayout, layout_of, refined_block


def refined_case(case: ExpertsCase, inner: int) -> ExpertsCase | None:
    """Return the case in blocks that divide `inner`, an expert's width on this rank, if it needs and has such."""
    gate_up, down = case.gate_up.case, case.down.case
    side = refined_block(inner, down.rows)
    is_block_w8a8 = (
        down.input == schema.FP8_G128 and layout_of(down.weight, down.input, is_grouped=True) is WeightLayout.FP8_BLOCK
    )
    if not is_block_w8a8 or (gate_up.weight, gate_up.input) != (down.weight, down.input) or side in (None, 128):
        return None
    assert side is not None
    if gate_up.block[0] % side:
        return None
    weight, input = replace(down.weight, block=(side, side)), replace(schema.FP8_G128, group=side)

    def refined(half: GroupedCase, cols: int) -> GroupedCase:
        return replace(half, case=replace(half.case, weight=weight, input=input, cols=cols, block=weight.block))

    return replace(case, gate_up=refined(case.gate_up, down.rows), down=refined(case.down, inner))


def in_blocks_of(stack: QuantizedWeight, block: tuple[int, int]) -> QuantizedWeight:
    """Return the same values with each scale repeated over smaller blocks, and no padding."""
    cols, device = stack.cols - stack.left_pad, stack.scales.device
    block_rows = torch.arange(0, stack.rows, block[0], device=device) // stack.block[0]
    block_cols = torch.arange(stack.left_pad, stack.cols, block[1], device=device) // stack.block[1]
    return replace(
        stack,
        scheme=replace(stack.scheme, block=block),
        cols=cols,
        block=block,
        codes=stack.codes[..., stack.left_pad :].contiguous(),
        scales=stack.scales.index_select(-2, block_rows).index_select(-1, block_cols),
        left_pad=0,
    )
