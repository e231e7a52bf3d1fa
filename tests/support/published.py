"""The most used architectures, cut down to a few layers, with the quantization configs that they are published with."""

import json

FP8_BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
FP8_BLOCK["modules_to_not_convert"] = [
    f"model.{root}layers.0.linear_attn.in_proj_{end}" for root in ("", "language_model.") for end in ("ba", "a", "b")
]
FP8_BLOCK_UE8M0 = FP8_BLOCK | {"scale_fmt": "ue8m0"}
FP8_STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]}
MXFP8 = {"quant_method": "mxfp8"}


def _modelopt(algorithm):
    excluded = ["lm_head", "*.gate", "*.router*", "*conv1d*", "*vision*"]
    return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16, "ignore": excluded}


def compressed_tensors(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    ignored = ["re:.*lm_head", r"re:.*\.(gate|router|shared_expert_gate|conv1d)$", "re:.*(vision|visual|projector)"]
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}
    return config | {"ignore": ignored}


MODELOPT_FP8, NVFP4 = _modelopt("FP8"), _modelopt("NVFP4")
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
FP8_DYNAMIC = compressed_tensors(
    "float-quantized", _FP8 | {"strategy": "channel"}, _FP8 | {"strategy": "token", "dynamic": True}
)
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
W8A8 = compressed_tensors(
    "int-quantized", _INT8 | {"strategy": "channel"}, _INT8 | {"strategy": "token", "dynamic": True}
)
W4A16 = compressed_tensors("pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32})

TEXT = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "vocab_size": 512}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 512}
TEXT |= {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
_QWEN_MOE = _MOE | {"num_experts": 8, "norm_topk_prob": True}
_SHARED = {"shared_expert_intermediate_size": 256}
_LOCAL = {"num_local_experts": 8, "num_experts_per_tok": 2}
_ROUTED = _MOE | {"n_routed_experts": 8, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_MLA = _ROUTED | {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64, "q_lora_rank": 256}
_SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 24, 24]}}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
_KIMI_LINEAR = {"num_experts": 8, "num_experts_per_token": 2, "moe_intermediate_size": 256, "num_shared_experts": 1}
_KIMI_LINEAR |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_KIMI_LINEAR |= {"mla_use_nope": True, "num_key_value_heads": 4, "first_k_dense_replace": 1}
_KIMI_LINEAR["linear_attn_config"] = {
    "kda_layers": [1],
    "full_attn_layers": [2],
    "num_heads": 32,
    "head_dim": 128,
    "short_conv_kernel_size": 4,
}


def _wrapped(text, **others):
    return {"text_config": TEXT | text, **others}


ARCHITECTURES = {
    "LlamaForCausalLM": ("llama", TEXT, [MODELOPT_FP8, FP8_DYNAMIC, AWQ, NVFP4, W8A8]),
    "Llama4ForCausalLM": ("llama4_text", TEXT | {"num_local_experts": 4, "intermediate_size_mlp": 512}, [FP8_DYNAMIC]),
    "MistralForCausalLM": ("mistral", TEXT, [FP8_STATIC]),
    "Mistral3ForConditionalGeneration": ("mistral3", _wrapped({"model_type": "mistral"}), [FP8_STATIC]),
    "MixtralForCausalLM": ("mixtral", TEXT | _LOCAL, [FP8_STATIC, AWQ]),
    "Qwen2ForCausalLM": ("qwen2", TEXT, [AWQ, GPTQ]),
    "Qwen2MoeForCausalLM": ("qwen2_moe", TEXT | _QWEN_MOE | _SHARED, [GPTQ]),
    "Qwen2_5_VLForConditionalGeneration": ("qwen2_5_vl", _wrapped(_MROPE), [AWQ]),
    "Qwen3ForCausalLM": ("qwen3", TEXT, [FP8_BLOCK, AWQ]),
    "Qwen3MoeForCausalLM": ("qwen3_moe", TEXT | _QWEN_MOE, [FP8_BLOCK, GPTQ, NVFP4]),
    "Qwen3NextForCausalLM": ("qwen3_next", TEXT | _QWEN_MOE | _SHARED | _DELTA_NET, [FP8_BLOCK]),
    "Qwen3VLForConditionalGeneration": ("qwen3_vl", _wrapped(_MROPE), [FP8_BLOCK]),
    "Qwen3VLMoeForConditionalGeneration": ("qwen3_vl_moe", _wrapped(_MROPE | _QWEN_MOE), [FP8_BLOCK]),
    "Qwen3_5ForConditionalGeneration": ("qwen3_5", _wrapped(_DELTA_NET), [FP8_BLOCK]),
    "Qwen3_5MoeForConditionalGeneration": ("qwen3_5_moe", _wrapped(_DELTA_NET | _QWEN_MOE | _SHARED), [FP8_BLOCK]),
    "Gemma2ForCausalLM": ("gemma2", TEXT, [FP8_DYNAMIC]),
    "Gemma3ForConditionalGeneration": ("gemma3", _wrapped(_SLIDING), [FP8_DYNAMIC, W4A16]),
    "Gemma4ForCausalLM": ("gemma4_text", TEXT | _SLIDING | {"hidden_size_per_layer_input": 0}, [NVFP4]),
    "Phi3ForCausalLM": ("phi3", TEXT, [MODELOPT_FP8]),
    "GptOssForCausalLM": ("gpt_oss", TEXT | _LOCAL | _SLIDING | {"head_dim": 64}, [MXFP4]),
    "DeepseekV2ForCausalLM": ("deepseek_v2", TEXT | _MLA, [FP8_STATIC]),
    "DeepseekV3ForCausalLM": ("deepseek_v3", TEXT | _MLA | _SIGMOID, [FP8_BLOCK, NVFP4]),
    "DeepseekV32ForCausalLM": ("deepseek_v32", TEXT | _MLA | _SIGMOID, [FP8_BLOCK_UE8M0]),
    "DeepseekV4ForCausalLM": ("deepseek_v4", {"num_hidden_layers": 1, "n_routed_experts": 8}, [FP8_BLOCK_UE8M0]),
    "Glm4ForCausalLM": ("glm4", TEXT, [GPTQ]),
    "Glm4MoeForCausalLM": ("glm4_moe", TEXT | _ROUTED, [FP8_DYNAMIC]),
    "Glm4MoeLiteForCausalLM": ("glm4_moe_lite", TEXT | _MLA | _SIGMOID, [FP8_DYNAMIC]),
    "GlmMoeDsaForCausalLM": ("glm_moe_dsa", TEXT | _MLA | _SIGMOID, [FP8_BLOCK]),
    "KimiK25ForConditionalGeneration": ("kimi_k25", _wrapped(_MLA | _SIGMOID), [W4A16]),
    "MiniMaxM2ForCausalLM": (
        "minimax_m2",
        TEXT | _LOCAL | {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
        [FP8_BLOCK],
    ),
    "NemotronHForCausalLM": (
        "nemotron_h",
        TEXT
        | _ROUTED
        | {"layers_block_type": ["mamba", "moe", "attention"], "num_hidden_layers": 3}
        | {"moe_shared_expert_intermediate_size": 256},
        [MODELOPT_FP8, NVFP4],
    ),
    "GraniteForCausalLM": ("granite", TEXT, [FP8_DYNAMIC]),
    "GraniteMoeHybridForCausalLM": (
        "granitemoehybrid",
        TEXT | _LOCAL | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 16},
        [FP8_DYNAMIC],
    ),
    "Olmo3ForCausalLM": ("olmo3", TEXT, [FP8_DYNAMIC]),
    "Cohere2ForCausalLM": ("cohere2", TEXT | _SLIDING, [FP8_DYNAMIC]),
    "SeedOssForCausalLM": ("seed_oss", TEXT, [AWQ]),
    "Exaone4ForCausalLM": ("exaone4", TEXT | _SLIDING, [FP8_BLOCK]),
    "Ernie4_5_MoeForCausalLM": ("ernie4_5_moe", TEXT | {"moe_num_experts": 8, "moe_k": 2} | _MOE, [FP8_DYNAMIC]),
    "HunYuanMoEV1ForCausalLM": ("hunyuan_v1_moe", TEXT | {"num_experts": 8, "moe_topk": 2}, [FP8_STATIC]),
    "KimiLinearForCausalLM": ("kimi_linear", TEXT | _KIMI_LINEAR, [W4A16]),
}
"""By vLLM's name: the model type, its config, and its formats."""


def write_config(folder, architecture, quantization, **changes):
    """Fields that are left out take the defaults of the model's config class."""
    kind, shape, _ = ARCHITECTURES[architecture]
    config = {"model_type": kind, "architectures": [architecture], "dtype": "bfloat16"} | shape | changes
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": quantization} if quantization else config)
    )
    return folder
