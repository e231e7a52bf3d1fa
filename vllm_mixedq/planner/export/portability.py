"""What stock vLLM and Transformers refuse in a compressed-tensors checkpoint that this plugin serves.

The tests hold these rules to both loaders' own code. For vLLM they are tested as SM90.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from vllm_mixedq.checkpoints import vllm_models
from vllm_mixedq.checkpoints.formats.compressed_tensors_writer import format_of, is_ragged, why_not_exportable
from vllm_mixedq.checkpoints.roles import LayerKind
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E4M3, Scale
from vllm_mixedq.schemes.named import NAMED_WEIGHTS
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import ActivationScheme, WeightScheme
from vllm_mixedq.schemes.targets import gpu
from vllm_mixedq.schemes.vllm_kernels import COMPRESSED_TENSORS, GemmSpec, stock_choice

Schemes = tuple[WeightScheme | None, ActivationScheme | None]

_TESTED_TARGET = gpu(90)
_USUAL_HEAD_SIZE = 128
_DECODED_EXPERTS = (schema.FP8_TENSOR, schema.FP8_CHANNEL, schema.MXFP4)
# Tensor parallelism splits the columns of a block's last projection, and the rows of the others, but for a few.
_ROW_PARALLEL = re.compile(r"(^|\.)(o_proj|out_proj|down_proj|c_proj|dense|dense_4h_to_h|fc2|w2|wo|output_linear)$")
_REPLICATED = re.compile(r"(^|\.)(fused_qkv_a_proj|q_a_proj|kv_a_proj_with_mqa|indexer\.\w+|eh_proj|per_layer_\w+)$")


def why_stock_refuses(
    weight: WeightScheme | None,
    input: ActivationScheme | None,
    shard_rows: Sequence[int],
    cols: int,
    is_experts: bool = False,
    *,
    tp: int = 1,
    name: str = "",
    head_size: int = _USUAL_HEAD_SIZE,
) -> str | None:
    """Return why stock vLLM refuses a layer of this scheme, or None. For experts, `shard_rows` are one expert's.

    `name`, the unit's, tells how `tp` ranks share the layer. A rank holds at least `head_size` rows of K and of V.
    """
    if weight is None:
        return None
    if reason := why_not_exportable(weight, input):
        return f"compressed-tensors cannot hold {name_of(weight)}: {reason}"
    # An export says nothing of how wide an integer weight's scales are.
    exported = replace(weight, scale=Scale.HALF) if weight.element.is_integer else weight
    choice = stock_choice(GemmSpec(exported, input, is_grouped=is_experts, source=COMPRESSED_TENSORS), _TESTED_TARGET)
    if choice is None or not choice.loads_export:
        what = f"experts in {name_of(weight)}" if is_experts else name_of(weight)
        return f"it has no kernel for {what} with input {name_of(input)}"
    is_block = _is_fp8_block(weight)
    if is_ragged(weight, cols) and (is_experts or not is_block):
        return f"{name_of(weight)} does not divide {cols} columns"
    whole_shards = shard_rows if is_experts else shard_rows[:-1]
    if is_block and (ragged := [rows for rows in whole_shards if rows % weight.block[0]]):
        return f"{name_of(weight)} does not divide a shard of {ragged[0]} rows"
    if tp > 1 and (share := _undivided_share(weight, shard_rows, cols, tp=tp, name=name, head_size=head_size)):
        remedy = ", unless it is served with --enable-expert-parallel" if is_experts else ""
        return f"{name_of(weight)} does not divide the {share} that each of {tp} ranks holds{remedy}"
    return None


def _is_fp8_block(weight: WeightScheme) -> bool:
    return weight.element == E4M3 and weight.block[0] > 1


def _undivided_share(
    weight: WeightScheme, shard_rows: Sequence[int], cols: int, *, tp: int, name: str, head_size: int
) -> str | None:
    """Return a rank's share of the layer, in words, if it ends inside a group or a block."""
    if _REPLICATED.search(name):
        return None
    if _ROW_PARALLEL.search(name):
        return f"{cols // tp} columns" if is_ragged(weight, cols // tp) else None
    shares = [rows // tp for rows in shard_rows]
    if name.endswith("qkv_proj"):
        shares = [max(rows, head_size) for rows in shares]
    ragged = [rows for rows in shares if _is_fp8_block(weight) and rows % weight.block[0]]
    return f"{ragged[0]} rows" if ragged else None


def why_stock_refuses_kind(weight: WeightScheme | None, kind: LayerKind | None, model_type: str) -> str | None:
    """Return why stock vLLM refuses a quantized layer of a kind that catch-all rules spare, or None.

    `model_type` is the language model's.
    """
    if weight is None:
        return None
    if kind is LayerKind.EMBEDDING:
        if model_type not in vllm_models.QUANTIZE_THEIR_EMBEDDING:
            return "it is not known to take a quantized embedding in this architecture"
        if not weight.element.is_integer or weight.zero_point or 32 % weight.element.bits:
            return "it takes only 2-, 4- and 8-bit integer embeddings, with no zero points"
    if kind is LayerKind.HEAD and model_type in vllm_models.KEEP_A_16_BIT_HEAD:
        return "it takes no quantized output head in this architecture"
    if kind is LayerKind.ROUTER or kind is LayerKind.READ_BY_THE_MODEL:
        return f"it takes {kind.value} only in 16 bits"
    return None


def why_stock_refuses_mix(schemes: Sequence[Schemes], is_experts: bool = False) -> str | None:
    """Return why stock vLLM refuses these schemes among a fused layer's shards or a layer's experts, or None."""
    if len(set(schemes)) == 1:
        return None
    return "a layer's experts must have one scheme" if is_experts else "a fused layer's shards must have one scheme"


def why_transformers_refuses(weight: WeightScheme | None, input: ActivationScheme | None, cols: int) -> str | None:
    """Return why Transformers refuses a linear layer of this scheme, or None."""
    if weight is None:
        return None
    if weight.zero_point:
        return "it fails on the format's packed zero points"
    has_groups_only = weight in NAMED_WEIGHTS.values()
    for scheme in (weight if has_groups_only else None, input):
        if scheme is not None and is_ragged(scheme, cols):
            return f"{name_of(scheme)} does not divide {cols} columns"
    return None


def why_transformers_refuses_experts(experts: Sequence[tuple[Schemes, int]]) -> str | None:
    """Return why Transformers does not decode a model's experts into its stacks, or None.

    `experts` has the schemes and the columns of every projection.
    """
    first = experts[0][0][0]
    for (weight, _), cols in dict.fromkeys(experts):
        # One scale for a whole row broadcasts over any groups.
        spans_rows = weight and first and weight.element == first.element and weight.block_shape(1, cols)[1] >= cols
        if weight != first and not spans_rows:
            return "it decodes all of a model's experts by one scheme"
    for weight, input in dict.fromkeys(schemes for schemes, _ in experts):
        if weight is None:
            return "it drops 16-bit experts from a compressed-tensors checkpoint"
        if weight not in _DECODED_EXPERTS and format_of(weight, input) != "pack-quantized":
            return f"it does not decode experts in {name_of(weight)} with input {name_of(input)}"
    return None
