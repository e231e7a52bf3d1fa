"""An FP8 KV cache holds keys and values rounded with the checkpoint's scales."""

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.qwen3.modeling_qwen3 import eager_attention_forward
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention

from tests.support.architectures import FP8_CHANNEL, round_to_fp8, write_architecture
from tests.support.batches import generate_batch, mean_error
from tests.support.mixedq import CHECKPOINTS, as_fp8_checkpoint, edited_copy, held_weights, reference_with, serve
from tests.support.models import load_reference
from vllm_mixedq.engine.compat.single_rank import single_rank
from vllm_mixedq.engine.tools.meta_model import _MetaArgs

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# (key, value) for each layer. The small ones saturate, so that a scale which is dropped or swapped shows plainly.
SCALES = [(0.003, 0.3), (0.7, 0.002)]
# A float16 key now and then rounds to another FP8 code than its float32 twin.
TOLERANCE = 0.015


def with_rounded_cache(model, dtype, scales=((1, 1), (1, 1))):
    def attend(module, query, key, value, *arguments, **keywords):
        largest = torch.finfo(dtype).max
        pairs = zip((key, value), scales[module.layer_idx], strict=True)
        rounded = [(x / scale).clamp(-largest, largest).to(dtype).float() * scale for x, scale in pairs]
        return eager_attention_forward(module, query, *rounded, *arguments, **keywords)

    AttentionInterface.register("rounded_cache", attend)
    AttentionMaskInterface.register("rounded_cache", eager_mask)
    model.set_attn_implementation("rounded_cache")
    return model


def run(llm):
    return generate_batch(llm, [3, 30, 45], prompt_logprobs=0)


@pytest.mark.parametrize(("name", "dtype", "other"), [("fp8", E4M3, E5M2), ("fp8_e5m2", E5M2, E4M3)])
def test_the_cache_is_rounded_to_the_type_asked_for(qwen, name, dtype, other):
    with serve(qwen, FP8_CHANNEL, dtype="float16", kv_cache_dtype=name) as llm:
        outputs = run(llm)
        assert llm.collective_rpc(lambda worker: worker.model_runner.kv_caches[0].element_size()) == [1]
    reference = round_to_fp8(load_reference(qwen))
    unrounded = mean_error(outputs, reference)
    error = mean_error(outputs, with_rounded_cache(reference, dtype))
    assert error < min(TOLERANCE, unrounded / 2)
    assert mean_error(outputs, with_rounded_cache(reference, other)) > 2 * TOLERANCE


@pytest.mark.parametrize(
    "spelling",
    [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("k_proj.output_scale", "v_proj.output_scale")],
    ids=["attention's", "ModelOpt's", "AutoFP8's"],
)
def test_a_checkpoints_scales_reach_attention(qwen, tmp_path, spelling):
    def add_scales(tensors):
        for layer, pair in enumerate(SCALES):
            for leaf, scale in zip(spelling, pair, strict=True):
                tensors[f"model.layers.{layer}.self_attn.{leaf}"] = torch.tensor(scale)

    folder = edited_copy(as_fp8_checkpoint(qwen, tmp_path / "fp8"), tmp_path / "scaled", add_scales)
    with serve(folder, dtype="float16", kv_cache_dtype="fp8") as llm:
        outputs, (weights,) = run(llm), held_weights(llm)
    reference = reference_with(qwen, weights)
    assert mean_error(outputs, with_rounded_cache(reference, E4M3, SCALES)) < TOLERANCE
    assert mean_error(outputs, with_rounded_cache(reference, E4M3)) > 10 * TOLERANCE


def with_cache_scheme(source, folder, scales=(), **scheme):
    """A compressed-tensors checkpoint that quantizes nothing but its cache."""

    def add_scales(tensors):
        for layer, pair in enumerate(scales):
            for leaf, scale in zip(("k_scale", "v_scale"), pair, strict=True):
                tensors[f"model.layers.{layer}.self_attn.{leaf}"] = scale

    scheme = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False, "strategy": "tensor"} | scheme
    settings = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}, "kv_cache_scheme": scheme}
    return edited_copy(source, folder, add_scales, lambda config: config.update(quantization_config=settings))


def cache_of_first_layer(llm):
    def look(model):
        attention = model.model.layers[0].self_attn.attn
        return attention.kv_cache_dtype, attention._k_scale.flatten().tolist()

    return llm.apply_model(look)[0]


def test_a_checkpoints_scheme_turns_on_the_fp8_cache_with_a_scale_for_each_head(qwen, tmp_path):
    by_head = [[torch.tensor(pair[::step]).view(2, 1, 1) for step in (1, -1)] for pair in SCALES]
    with serve(with_cache_scheme(qwen, tmp_path / "model", by_head, strategy="attn_head"), dtype="float16") as llm:
        assert cache_of_first_layer(llm) == ("fp8", pytest.approx(SCALES[0]))
        outputs, (weights,) = run(llm), held_weights(llm)
    reference = reference_with(qwen, weights)
    assert mean_error(outputs, with_rounded_cache(reference, E4M3, by_head)) < TOLERANCE
    assert mean_error(outputs, with_rounded_cache(reference, E4M3, SCALES)) > 10 * TOLERANCE


def test_a_scheme_that_vllm_refuses_leaves_the_cache_in_16_bits_with_a_warning(qwen, tmp_path, log):
    with serve(with_cache_scheme(qwen, tmp_path / "model", type="int"), {"weight": "int8_channel"}) as llm:
        assert cache_of_first_layer(llm) == ("auto", [1.0])
    assert log.text.count("kv_cache_scheme and cache scales are not used") == 1


@pytest.mark.parametrize("checkpoint", ["modelopt_nvfp4", "gptq_int4"])
def test_an_nvfp4_cache_takes_the_stored_scales(tmp_path, checkpoint):
    """The checkpoints store no scales, so one layer is built and given them."""

    def ask_for_nvfp4(config):
        config["quantization_config"]["kv_cache_scheme"] = {"type": "float", "num_bits": 4, "dynamic": False}

    is_modelopt = checkpoint.startswith("modelopt")
    folder = edited_copy(CHECKPOINTS / checkpoint, tmp_path / "model", config=ask_for_nvfp4 if is_modelopt else None)
    dtype = "auto" if is_modelopt else "nvfp4"
    config = _MetaArgs(str(folder), quantization="mixedq", kv_cache_dtype=dtype, skip_tokenizer_init=True)
    config = config.create_engine_config()
    with single_rank(config), set_current_vllm_config(config):
        attention = Attention(4, 32, 1.0, cache_config=config.cache_config, quant_config=config.quant_config)
        for scale in (attention.k_scale, attention.v_scale):
            scale.weight_loader(scale, torch.tensor(0.25))
        attention.quant_method.process_weights_after_loading(attention)
    assert (attention.kv_cache_dtype, attention._k_scale.item()) == ("nvfp4", 0.25)


def test_latent_attention_rounds_its_cache(tmp_path):
    folder = write_architecture(tmp_path, "deepseek_v3", first_k_dense_replace=2)
    with serve(folder, FP8_CHANNEL, dtype="float16", kv_cache_dtype="fp8") as llm:
        outputs = run(llm)
    reference = round_to_fp8(load_reference(folder))
    unrounded = mean_error(outputs, reference)
    for layer in reference.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda _, __, latents: latents.to(E4M3).float())
    # The reference leaves the keys' rotary part unrounded.
    assert mean_error(outputs, reference) < 0.7 * unrounded < 0.05
