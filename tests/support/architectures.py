"""Tiny models of the less usual architectures, and references for engines that quantize them."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel

from tests.support.models import VOCAB_SIZE, load_reference, randomize, write_model, write_tokenizer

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


def write_vision_model(folder):
    """Qwen2-VL, whose language model is the one that `write_model` gives for "qwen2"."""
    from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration, Qwen2VLImageProcessor

    text = load_reference(write_model(folder, "qwen2"))
    settings = {key: value for key, value in text.config.to_dict().items() if key != "model_type"}
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
    vision = {"depth": 1, "embed_dim": 32, "num_heads": 2, "hidden_size": 128}
    # They take the place of the tokenizer's last three tokens.
    marks = {"vision_start": "<|vision_start|>", "image": "<|image_pad|>", "video": "<|video_pad|>"}
    ids = {f"{kind}_token_id": VOCAB_SIZE - len(marks) + number for number, kind in enumerate(marks)}
    config = Qwen2VLConfig(text_config=settings | {"rope_parameters": rope}, vision_config=vision, **ids)
    model = Qwen2VLForConditionalGeneration(config)
    randomize(model.model.visual)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.bfloat16().save_pretrained(folder)
    Qwen2VLImageProcessor().save_pretrained(folder)
    write_tokenizer(folder, marks.values())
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
