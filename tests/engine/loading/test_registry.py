"""vLLM's architectures, each built and loaded by vLLM's own loader from a checkpoint that Transformers wrote."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from vllm.config import replace, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import get_model

from tests.support.architectures import SHAPES
from tests.support.mixedq import edited_copy
from tests.support.models import randomize, write_model
from vllm_mixedq import explain, quantize
from vllm_mixedq.checkpoints.model_files import open_checkpoint
from vllm_mixedq.checkpoints.roles import protection_of
from vllm_mixedq.engine.compat.single_rank import single_rank
from vllm_mixedq.engine.tools.meta_model import _MetaArgs
from vllm_mixedq.schemes.names import name_of

RECIPE = {"weight": "fp8_channel", "dynamic": {r"+:.*\.(down_proj|o_proj)$": "int4_g32"}}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED_EXPERTS = EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16}
DENSE = [
    *("llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", "phi", "phi3", "granite", "olmo2"),
    *("cohere", "glm4", "smollm3", "starcoder2", "stablelm", "gpt2", "gpt_neox", "bloom", "exaone4", "nemotron"),
]
TEXT_MODELS = dict.fromkeys(DENSE, {}) | {  # noqa: RUF024 - never changed
    **SHAPES,
    "opt": {"ffn_dim": 256, "word_embed_proj_dim": 128},
    "qwen3_moe": {},
    "gpt_oss": {},
    "mixtral": LOCAL_EXPERTS,
    "granitemoe": LOCAL_EXPERTS,
    "phimoe": LOCAL_EXPERTS,
    "minimax_m2": LOCAL_EXPERTS | {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 128},
    "glm4_moe": ROUTED_EXPERTS,
    "deepseek_v2": SHAPES["deepseek_v3"] | {"topk_method": "greedy", "scoring_func": "softmax"},
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 256},
    # These give some layers a prefix that is not their name, or none.
    "granitemoehybrid": LOCAL_EXPERTS | MAMBA | {"layer_types": ["mamba", "attention"]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 256},
    "minicpm3": {"q_lora_rank": 96, "kv_lora_rank": 64, "num_key_value_heads": 4},
}
_TEXT = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT |= {"num_key_value_heads": 2, "head_dim": 32, "vocab_size": 320, "pad_token_id": None}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
_QWEN_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
MULTIMODAL_MODELS = {
    "qwen2_5_vl": (_MROPE, _QWEN_TOWER),
    "qwen3_vl": (_MROPE, _QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": (
        _MROPE | EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
        _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "gemma3": ({}, _TOWER),
    "paligemma": ({}, _TOWER),
}
IN_THE_USUAL_SUITE = {"phi3", "glm4_moe", "llama4_text", "qwen3_vl_moe", "granitemoehybrid"}


def write(folder, kind):
    if kind in TEXT_MODELS:
        return write_model(folder, kind, **TEXT_MODELS[kind])
    text, vision = MULTIMODAL_MODELS[kind]
    config = AutoConfig.for_model(kind, text_config=_TEXT | text, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    randomize(model)
    model.bfloat16().save_pretrained(folder / "saved")
    return str(edited_copy(folder / "saved", folder / "published", as_published))


def as_published(tensors):
    """Transformers now saves these otherwise than the checkpoints on the hub, which vLLM reads."""
    for name in list(tensors):
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            tensors[name] = tensors[name].mT.contiguous()
        elif name.startswith("vision_tower."):
            tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)


def loaded_layers(folder, recipe=RECIPE):
    """What each linear layer and stack of experts holds once vLLM has loaded it: its schemes and its bytes."""
    arguments = {"quantization": "mixedq", "hf_overrides": {"mixedq": recipe}, "skip_tokenizer_init": True}
    config = _MetaArgs(model=folder, enforce_eager=True, max_model_len=64, **arguments).create_engine_config()
    # The config was checked for the meta device, since the host cannot run every architecture that it can load.
    config.load_config = replace(config.load_config, device="cpu")
    with set_current_vllm_config(config), single_rank(config):
        model = get_model(vllm_config=config)
    held = {}
    for module in model.modules():
        if not isinstance(module, LinearBase | RoutedExperts):
            continue
        method = module.quant_method
        if not hasattr(method, "plans"):
            # vLLM quantizes no router, and no convolution that it keeps in a linear layer.
            is_exempt = len(module.weight) <= 8 or module.weight.ndim == 3 or protection_of(module.prefix)
            assert is_exempt, f"no rule reaches {module.prefix}"
            continue
        stacks = [projection.stacks for projection in getattr(method, "projections", None) or ()]
        runs = stacks or [getattr(method, "parts", [])] * len(method.plans)
        for plan, parts, prefix in zip(method.plans, runs, ("w13", "w2") if len(runs) > 1 else ("",), strict=True):
            tensors = (
                tensor for name, tensor in module.named_parameters() if name.startswith(prefix) and "part" in name
            )
            schemes = [name_of(part.spec.weight) for part in parts] or ["none"]
            held[plan.layer.name] = schemes, sum(tensor.nbytes for tensor in tensors)
    return held


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in IN_THE_USUAL_SUITE else pytest.mark.slow)
        for kind in (*TEXT_MODELS, *MULTIMODAL_MODELS)
    ],
)
def test_every_layer_resolves_and_explain_says_what_is_loaded(kind, tmp_path):
    folder = write(tmp_path, kind)
    # The reference holds a weight as it is packed, where the CPU kernel pads it to whole panels.
    recipe = RECIPE | {"kernel": "reference"}
    held, said = loaded_layers(folder, recipe), {layer.name: layer for layer in explain(folder, recipe).layers}
    assert {name: [said[name].weight] for name in held} == {name: schemes for name, (schemes, _) in held.items()}
    on_disk = open_checkpoint(folder, fetch_headers=False).tensors
    for name, (schemes, size) in held.items():
        assert ".experts" in name or all(shard in on_disk for shard in said[name].shards), name
        assert (schemes == ["none"]) == (protection_of(name) is not None), name
        assert schemes == ["none"] or size == said[name].bytes, name
    assert sum(schemes != ["none"] for schemes, _ in held.values()) >= 8


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "mixer"), [("granitemoehybrid", "mamba"), ("falcon_h1", "mamba.mamba")])
def test_a_quantized_checkpoint_reaches_layers_whose_prefix_is_not_their_name(kind, mixer, tmp_path):
    recipe = {"weight": "int4_g32", "ignore": ["mamba.out_proj"], "dynamic": {r"+:.*\.mamba\.in_proj": "fp8_channel"}}
    folder = quantize(write(tmp_path / "source", kind), recipe, tmp_path / "out").folder
    held = loaded_layers(str(folder), "stored")
    assert [held[f"model.layers.0.{mixer}.{leaf}_proj"][0] for leaf in ("in", "out")] == [["fp8_channel"], ["none"]]
