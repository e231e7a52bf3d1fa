"""Tiny models of the less usual architectures, and references for engines that quantize them."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel

from tests.support.models import VOCAB_SIZE, randomize, write_model, write_tokenizer

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
SHAPES = {
    "deepseek_v3": _EXPERTS
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 2, "first_k_dense_replace": 1, "num_key_value_heads": 4}
    | {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24}
    | {"head_dim": 16, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "qwen3_next": _EXPERTS | _DELTA_NET | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "qwen3_5_text": _DELTA_NET,
}

# The mean gap between a float16 engine's logprobs and a float32 reference's. FP8 rounding moves them by 0.03 or more.
HALF_TOLERANCE = 0.005
FP8_CHANNEL = {"weight": "fp8_channel"}


def write_architecture(folder, model_type, **overrides):
    path = write_model(folder, model_type, **SHAPES.get(model_type, {}) | overrides)
    tensors = {name: tensor.clone() for name, tensor in load_file(f"{path}/model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("A_log")]:
        # As initialised, linear attention forgets within a token or two, which would hide a lost state.
        tensors[name] = torch.linspace(-5, -1, len(tensors[name])).to(tensors[name].dtype)
    save_file(tensors, f"{path}/model.safetensors", {"format": "pt"})
    return path


def write_headless(folder, model_type):
    """A checkpoint with no output head, whose names lack the `model.` that vLLM's have."""
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(
        model_type, vocab_size=VOCAB_SIZE, max_position_embeddings=512, num_key_value_heads=4, **shape
    )
    model = AutoModel.from_config(config, dtype=torch.float32)
    randomize(model)
    model.bfloat16().save_pretrained(folder)
    write_tokenizer(folder)
    return str(folder)


@torch.no_grad()
def round_to_fp8(model, ignored=(), singled_out=()):
    """Do to a Transformers model what `fp8_channel` does, without the package. Returns the model."""
    kept = {"embed", "lm_head", "conv1d", "gate.weight", "kv_b_proj", "pooler", *ignored} - set(singled_out)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not any(part in name for part in kept):
            scales = weight.abs().amax(-1, keepdim=True) / 448
            weight.copy_((weight / scales).to(torch.float8_e4m3fn).float() * scales)
    return model
