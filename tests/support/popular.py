"""Tiny random checkpoints of the 50 most used architectures, laid out on disk as they are published."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import EOS_TOKEN_ID, VOCAB_SIZE, randomize, write_tokenizer

_SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"bos_token_id": EOS_TOKEN_ID, "eos_token_id": EOS_TOKEN_ID, "pad_token_id": None}
_TEXT = _SIZES | {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 512}
_TIED = {"tie_word_embeddings": True}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}

_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_MOE = _MOE | {"num_experts": 4, "norm_topk_prob": True}
_SHARED = {"shared_expert_intermediate_size": 128}
_ROUTED = _MOE | {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1}
_ROUTED |= {"topk_group": 1}
# vLLM's kernels for latent attention take only the published sizes of a head.
_MLA = _ROUTED | {"num_key_value_heads": 4, "head_dim": 64, "q_lora_rank": 128, "kv_lora_rank": 512}
_MLA |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_INDEXER = {"index_n_heads": 32, "index_head_dim": 128}
_MTP = {"num_nextn_predict_layers": 1}

_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
_NEMOTRON_H = _ROUTED | {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "num_hidden_layers": 4}
_NEMOTRON_H |= {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
_NEMOTRON_H |= {"moe_shared_expert_intermediate_size": 128}
_SHARED_KV = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": _SLIDING["layer_types"] * 2}
_SHARED_KV |= {"sliding_window": 16, "vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 64}
_GEMMA4 = {"global_head_dim": 64, "pad_token_id": 0}
_GEMMA4_MOE = _SLIDING | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
_GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}


def _mrope(*section, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section), **more}}


_QWEN3_ROPE = _mrope(6, 5, 5, mrope_interleaved=True)
_QWEN3_5 = _DELTA_NET | _mrope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.25)
_QWEN3_5 |= {"mtp_num_hidden_layers": 1}
_QWEN_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
_TOWER |= {"image_size": 56, "patch_size": 14}
_GEMMA4_TOWER = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
_GEMMA4_TOWER |= {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 16}
_LLAMA4_TOWER = _TOWER | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 64)


def _wrapped(text, vision, **others):
    return {"text_config": _TEXT | text, "vision_config": vision, **others}


# By name: the config of each. A name is a model type, and after a dash, which of its published shapes.
_CONFIGS = {
    "llama": _TEXT,
    "llama4": _wrapped({"num_local_experts": 4, "intermediate_size_mlp": 256}, _LLAMA4_TOWER),
    "llava": _wrapped({"model_type": "llama"}, _TOWER | {"model_type": "clip_vision_model"}, vision_feature_layer=-1),
    "mistral": _TEXT,
    "mistral3": _wrapped({"model_type": "mistral"}, _TOWER, tie_word_embeddings=False),
    "mixtral": _TEXT | _LOCAL,
    "qwen2": _TEXT | _TIED,
    "qwen2_moe": _TEXT | _QWEN_MOE | _SHARED,
    "qwen2_vl": _wrapped(_mrope(4, 6, 6), {"depth": 1, "embed_dim": 64, "num_heads": 2, "hidden_size": 128}),
    "qwen2_5_vl": _wrapped(_mrope(4, 6, 6), _QWEN_TOWER),
    "qwen3": _TEXT,
    "qwen3_moe": _TEXT | _QWEN_MOE,
    "qwen3_next": _TEXT | _QWEN_MOE | _SHARED | _DELTA_NET,
    "qwen3_vl": _wrapped(_QWEN3_ROPE, _QWEN3_TOWER),
    # Transformers tells a transposed stack by its shape, so no expert may be square.
    "qwen3_vl_moe": _wrapped(_QWEN3_ROPE | _QWEN_MOE | {"moe_intermediate_size": 256}, _QWEN3_TOWER),
    "qwen3_5": _wrapped(_QWEN3_5, _QWEN_TOWER | {"num_position_embeddings": 16}),
    "qwen3_5_moe": _wrapped(_QWEN3_5 | _QWEN_MOE | _SHARED, _QWEN_TOWER | {"num_position_embeddings": 16}),
    "gemma2": _TEXT | _SLIDING | {"query_pre_attn_scalar": 32},
    "gemma3": _wrapped(_SLIDING | {"query_pre_attn_scalar": 32}, _TOWER, mm_tokens_per_image=4),
    # Its image tower needs timm, so this is the language model alone.
    "gemma3n_text": _TEXT | _SHARED_KV | {"laurel_rank": 64, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4": _wrapped(_SHARED_KV | _GEMMA4, _GEMMA4_TOWER),
    "gemma4-moe": _wrapped(_GEMMA4_MOE | _GEMMA4, _GEMMA4_TOWER),
    "phi": _TEXT,
    "phi3": _TEXT,
    "gpt2": _SIZES | {"max_position_embeddings": 512},
    "gpt_neox": _SIZES | {"intermediate_size": 256, "max_position_embeddings": 512},
    "gpt_oss": _TEXT | _LOCAL | _SLIDING | {"head_dim": 64},
    "opt": _SIZES | {"ffn_dim": 256, "word_embed_proj_dim": 128, "max_position_embeddings": 512},
    "bloom": _SIZES,
    "falcon": _SIZES | {"max_position_embeddings": 512, "new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon_h1": _TEXT | _MAMBA | {"mamba_d_ssm": 256},
    "starcoder2": _TEXT,
    "deepseek_v2": _TEXT | _MLA | {"q_lora_rank": None, "topk_method": "greedy", "scoring_func": "softmax"},
    "deepseek_v3": _TEXT | _MLA | _SIGMOID | _MTP,
    "deepseek_v32": _TEXT | _MLA | _SIGMOID | _INDEXER,
    "glm4": _TEXT,
    "glm4_moe": _TEXT | _ROUTED | _MTP,
    "glm4_moe_lite": _TEXT | _MLA | _SIGMOID,
    "glm_moe_dsa": _TEXT | _MLA | _SIGMOID | _INDEXER,
    "minimax_m2": _TEXT | _LOCAL | {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron_h": _TEXT | _NEMOTRON_H,
    "granite": _TEXT | _TIED,
    "granitemoe": _TEXT | _LOCAL | _TIED,
    "granitemoehybrid": _TEXT | _LOCAL | _MAMBA | {"layer_types": ["mamba", "attention"]},
    "olmo3": _TEXT | _SLIDING,
    "cohere2": _TEXT | _SLIDING,
    "smollm3": _TEXT,
    "exaone4": _TEXT | _SLIDING,
    "ernie4_5_moe": _TEXT | _MOE | {"moe_num_experts": 4, "moe_k": 2},
    "lfm2": _TEXT | {"layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128},
}
ARCHITECTURES = tuple(_CONFIGS)


def write_popular(folder, name, **overrides):
    """Write a seeded random checkpoint of one of `ARCHITECTURES` and a tokenizer, and return the folder as a string.

    `overrides` change the config of the language model.
    """
    settings = json.loads(json.dumps(_CONFIGS[name]))
    text = settings.get("text_config", settings)
    text |= overrides
    model = _random_model(name.partition("-")[0], settings)
    model.save_pretrained(folder)
    path = Path(folder) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    if text.get("mtp_num_hidden_layers"):
        tensors |= _qwen_draft_layer(tensors, text["num_hidden_layers"])
    if text.get("num_nextn_predict_layers"):
        tensors |= _draft_layer(tensors, text["num_hidden_layers"])
    _lay_out_as_published(name, tensors, model.state_dict())
    save_file(tensors, path, {"format": "pt"})
    write_tokenizer(folder)
    return str(folder)


def auto_class(config):
    """Return the class that a user of Transformers loads this model with."""
    is_multimodal = getattr(config, "vision_config", None) is not None
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


@torch.no_grad()
def _random_model(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto_class(config).from_config(config, dtype=torch.float32)
    randomize(model)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # As initialised, a recurrent layer forgets within a token or two, which would hide a lost state.
            parameter.copy_(torch.linspace(-5, -1, len(parameter)))
        elif model_type == "gemma3n_text" and "embed_tokens_per_layer" in name:
            parameter.zero_()  # vLLM looks these up only in the multimodal model
    return model.bfloat16()


def _lay_out_as_published(name, tensors, in_memory):
    """Transformers now saves these otherwise than the checkpoints on the hub, which vLLM reads."""
    for key in list(tensors):
        if name == "qwen3_vl_moe" and key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            tensors[key] = tensors[key].mT.contiguous()
        elif name in ("gemma3", "llava") and key.startswith("vision_tower.") and ".vision_model." not in key:
            tensors[key.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(key)
        elif name in ("gpt2", "bloom"):
            tensors[key.removeprefix("transformer.")] = tensors.pop(key)
        elif name == "qwen3_5_moe" and key.startswith("model.") and ".experts." in key:
            del tensors[key]
    if name == "qwen3_5_moe":
        tensors |= {key: tensor for key, tensor in in_memory.items() if ".experts." in key}


def _draft_layer(tensors, layer_idx):
    """Return an MTP layer as DeepSeek and GLM store it: one more decoder layer, with an embedding and a head."""
    norm = tensors["model.norm.weight"]
    layer = _another_layer(tensors, f"model.layers.{layer_idx - 1}.")
    layer |= dict.fromkeys(("enorm.weight", "hnorm.weight", "shared_head.norm.weight"), norm)
    layer |= {"eh_proj.weight": _mixer(norm), "embed_tokens.weight": tensors["model.embed_tokens.weight"]}
    layer["shared_head.head.weight"] = tensors["lm_head.weight"]
    return {f"model.layers.{layer_idx}.{key}": tensor.clone() for key, tensor in layer.items()}


def _qwen_draft_layer(tensors, num_layers):
    """Return an MTP layer as Qwen stores it, under `mtp`."""
    norm = tensors["model.language_model.norm.weight"]
    layer = _another_layer(tensors, f"model.language_model.layers.{num_layers - 1}.")
    draft = {f"layers.0.{key}": tensor for key, tensor in layer.items()} | {"fc.weight": _mixer(norm)}
    draft |= dict.fromkeys(("norm.weight", "pre_fc_norm_embedding.weight", "pre_fc_norm_hidden.weight"), norm)
    return {f"mtp.{key}": tensor.clone() for key, tensor in draft.items()}


def _another_layer(tensors, prefix):
    return {key.removeprefix(prefix): tensor.flip(-1) for key, tensor in tensors.items() if key.startswith(prefix)}


def _mixer(norm):
    """Return the matrix that joins a token's embedding to the hidden state before it."""
    noise = torch.randn(len(norm), 2 * len(norm), generator=torch.Generator().manual_seed(1))
    return (noise * (2 * len(norm)) ** -0.5).to(norm.dtype)
