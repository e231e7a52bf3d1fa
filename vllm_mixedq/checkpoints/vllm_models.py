"""What some of vLLM's model classes do with a checkpoint, which no config or tensor shows.

Models go by the `model_type` of their language model. The sweep of popular architectures holds all this to vLLM.
"""

from typing import Any

from vllm_mixedq.schemes.schema import WHOLE, WeightScheme

QUANTIZE_THEIR_EMBEDDING = frozenset(
    {"llama", "llama4_text", "mistral", "ministral3", "phi", "phi3", "gpt2", "gpt_neox", "starcoder2", "smollm3"}
    | {"qwen2", "qwen2_moe", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3", "qwen3_moe", "qwen3_vl_text"}
    | {"qwen3_vl_moe_text", "deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4", "glm4_moe_lite", "glm_moe_dsa"}
    | {"gemma3_text", "gemma4_text", "granite", "minimax_m2", "nemotron_h", "olmo3", "exaone4", "ernie4_5_moe"}
)
"""These are known to give their embedding the quantization config. Many others do not."""
KEEP_A_16_BIT_HEAD = frozenset(
    {"bloom", "cohere", "cohere2", "cohere2_moe", "deepseek_v4", "falcon_h1", "gemma2", "gemma3n_text", "gpt2"}
    | {"gpt_oss", "lfm2", "lfm2_moe", "mamba2", "opt", "qwen3_next", "zamba2"}
)
"""These build their head with no quantization config, or always use the embedding for it."""
INTERLEAVE_THEIR_EXPERTS = frozenset({"gpt_oss"})
"""These read an expert's gate and up only as one tensor, with their rows alternating."""
READ_ALL_EXPERTS_ALIKE = frozenset({"llama4_text"})
"""Once these have read a layer's experts from stacks, they read no other layer's one by one."""
DO_NOT_REPORT_EXPERTS = frozenset({"granitemoehybrid"})
"""These leave experts that they read one by one out of their list of loaded parameters."""


def prefix_of(config: Any, name: str) -> str | None:
    """Return the name under which vLLM asks for a module's scheme, where even its layer's number differs."""
    *_, number, block, leaf = ["", "", *name.split(".")]
    if config.model_type == "falcon_h1" and block == "mamba":
        return f"model.{config.num_hidden_layers + int(number)}.mixer.{leaf}"
    return None


def row_order(config: Any, name: str, rows: int) -> list[int] | None:
    """Return the checkpoint's row for each of vLLM's, if the model reorders this module's rows as it loads them."""
    leaf = name.rpartition(".")[2]
    if config.model_type == "llama4_text" and leaf in ("q_proj", "k_proj"):
        # Each head's rotary pairs become its two halves.
        size = config.head_dim
        return [row for head in range(0, rows, size) for half in (0, 1) for row in range(head + half, head + size, 2)]
    if config.model_type in ("bloom", "falcon") and leaf == "query_key_value":
        # Each KV head is stored with its queries, and vLLM has all the queries, then the keys, then the values.
        size = config.hidden_size // config.num_attention_heads
        kv_heads = (rows - config.hidden_size) // (2 * size)
        run = rows // kv_heads
        order = sorted(range(rows), key=lambda row: max(0, (row % run - run) // size + 3))
        return order if kv_heads > 1 else None
    return None


def tears_blocks(order: list[int] | None, weight: WeightScheme) -> bool:
    """Say whether a `row_order` puts rows of different blocks of scales into one block."""
    height = weight.block[0]
    if order is None or height == WHOLE:
        return False
    return any(row // height != order[place - place % height] // height for place, row in enumerate(order))


def survives_reordering(config: Any, weight: WeightScheme, *, has_other_tensors: bool) -> bool:
    """Say whether the model's own reordering of rows is right for a module in this scheme.

    `has_other_tensors` is for any but its codes and their scales, such as its shape.
    """
    height = weight.block[0]
    if config.model_type == "bloom":  # It takes every tensor to have a row for each output.
        return height == 1 and not has_other_tensors
    # Llama 4 leaves zero points where they were.
    return height in (1, WHOLE) and not (weight.zero_point and config.model_type == "llama4_text")
