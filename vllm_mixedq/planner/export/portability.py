"""What stock vLLM and Transformers refuse in a compressed-tensors checkpoint that this plugin serves.

The tests hold these rules to both loaders' own code. For vLLM they describe one GPU, and are tested as SM90.
"""

from collections.abc import Sequence
from dataclasses import replace

from vllm_mixedq.checkpoints.formats.compressed_tensors_writer import format_of, is_ragged, why_not_exportable
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E4M3, Scale
from vllm_mixedq.schemes.named import NAMED_WEIGHTS
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import ActivationScheme, WeightScheme
from vllm_mixedq.schemes.targets import gpu
from vllm_mixedq.schemes.vllm_kernels import COMPRESSED_TENSORS, GemmSpec, stock_choice

Schemes = tuple[WeightScheme | None, ActivationScheme | None]

_TESTED_TARGET = gpu(90)


def why_stock_refuses(
    weight: WeightScheme | None,
    input: ActivationScheme | None,
    shard_rows: Sequence[int],
    cols: int,
    is_experts: bool = False,
) -> str | None:
    """Return why stock vLLM refuses a layer of this scheme, or None. For experts, `shard_rows` are one expert's."""
    if weight is None:
        return None
    if reason := why_not_exportable(weight, input):
        return f"compressed-tensors cannot hold {name_of(weight)}: {reason}"
    height = weight.block[0]
    # An export says nothing of how wide an integer weight's scales are.
    exported = replace(weight, scale=Scale.HALF) if weight.element.is_integer else weight
    choice = stock_choice(GemmSpec(exported, input, is_grouped=is_experts, source=COMPRESSED_TENSORS), _TESTED_TARGET)
    if choice is None or not choice.loads_export:
        what = f"experts in {name_of(weight)}" if is_experts else name_of(weight)
        return f"it has no kernel for {what} with input {name_of(input)}"
    is_block = weight.element == E4M3 and height > 1
    if is_ragged(weight, cols) and (is_experts or not is_block):
        return f"{name_of(weight)} does not divide {cols} columns"
    if is_block and (ragged := [rows for rows in (shard_rows if is_experts else shard_rows[:-1]) if rows % height]):
        return f"{name_of(weight)} does not divide a shard of {ragged[0]} rows"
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


def why_transformers_refuses_experts(schemes: Sequence[Schemes], are_stacked_on_disk: bool) -> str | None:
    """Return why Transformers refuses a model's experts, or None. `schemes` has all of them, some quantized."""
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
