"""What stock vLLM and Transformers refuse in a compressed-tensors checkpoint that this plugin serves.

The tests hold these rules to both loaders' own code. For vLLM they describe one GPU, and are tested as SM90.
"""

from collections.abc import Sequence

from vllm_mixedq.planner.ct_config import format_of, is_ragged, why_not_exportable
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E4M3, INT8
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import WHOLE, InputScheme, WeightScheme

Schemes = tuple[WeightScheme | None, InputScheme | None]

_STOCK_INPUTS = {
    schema.FP8_TENSOR: (None, schema.FP8_TOKEN, schema.FP8_STATIC),
    schema.FP8_CHANNEL: (None, schema.FP8_TOKEN, schema.FP8_STATIC),
    schema.FP8_BLOCK: (None, schema.FP8_G128),
    schema.MXFP8: (None, schema.MXFP8_INPUT),
    schema.MXFP4: (None, schema.MXFP4_INPUT),
    schema.NVFP4: (None, schema.NVFP4_INPUT),
}
_STOCK_EXPERT_INPUTS = _STOCK_INPUTS | {
    schema.FP8_TENSOR: (schema.FP8_STATIC,),
    schema.FP8_CHANNEL: (schema.FP8_TOKEN,),
    schema.FP8_BLOCK: (schema.FP8_G128,),
}


def why_stock_refuses(
    weight: WeightScheme | None,
    input: InputScheme | None,
    shard_rows: Sequence[int],
    cols: int,
    is_experts: bool = False,
) -> str | None:
    """Take a layer whose shards all have this scheme. For experts, `shard_rows` are one expert's."""
    if weight is None:
        return None
    if reason := why_not_exportable(weight, input):
        return f"compressed-tensors cannot hold {name_of(weight)}: {reason}"
    height, width = weight.block
    if weight.element.is_integer:
        is_w8a8 = weight.element == INT8 and width == WHOLE and not weight.zero_point
        inputs = (None, schema.INT8_TOKEN) if is_w8a8 or not is_experts else (None,)
        # With 16-bit inputs, Hopper's kernel for experts needs groups.
        is_known = height == 1 and input in inputs and not (is_experts and width == WHOLE and input is None)
    else:
        is_known = input in (_STOCK_EXPERT_INPUTS if is_experts else _STOCK_INPUTS).get(weight, ())
    if not is_known:
        return f"it has no kernel for {'experts in ' * is_experts}{name_of(weight)} with input {name_of(input)}"
    is_block = weight.element == E4M3 and height > 1
    if is_ragged(weight, cols) and (is_experts or not is_block):
        return f"{name_of(weight)} does not divide {cols} columns"
    if is_block and (ragged := [rows for rows in (shard_rows if is_experts else shard_rows[:-1]) if rows % height]):
        return f"{name_of(weight)} does not divide a shard of {ragged[0]} rows"
    return None


def why_stock_refuses_mix(schemes: Sequence[Schemes], is_experts: bool = False) -> str | None:
    """Take the schemes of a fused layer's shards, or of every matrix of a layer's experts."""
    if len(set(schemes)) == 1:
        return None
    return "a layer's experts must have one scheme" if is_experts else "a fused layer's shards must have one scheme"


def why_transformers_refuses(weight: WeightScheme | None, input: InputScheme | None, cols: int) -> str | None:
    if weight is None:
        return None
    if weight.zero_point:
        return "it fails on the format's packed zero points"
    has_groups_only = weight in (schema.MXFP8, schema.MXFP4, schema.NVFP4)
    for scheme in (weight if has_groups_only else None, input):
        if scheme is not None and is_ragged(scheme, cols):
            return f"{name_of(scheme)} does not divide {cols} columns"
    return None


def why_transformers_refuses_experts(schemes: Sequence[Schemes], are_stacked_on_disk: bool) -> str | None:
    """Take the schemes of all of a model's experts, some of which are quantized."""
    weights = {weight for weight, _ in schemes}
    weight = next(filter(None, weights))
    if are_stacked_on_disk:
        return "it reads this architecture's experts only as stacked 16-bit tensors"
    if len(weights) > 1:
        return "it decodes all of a model's experts by one scheme"
    input = schemes[0][1]
    if weight in (schema.FP8_TENSOR, schema.FP8_CHANNEL) or format_of(weight, input) == "pack-quantized":
        return None
    return f"it does not decode experts in {name_of(weight)} with input {name_of(input)}"
