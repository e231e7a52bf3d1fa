"""Logprobs against Transformers', for every kind of layer that the host implements."""

import pytest
import torch
from PIL import Image

from tests.support.architectures import write_architecture, write_vision_model
from tests.support.batches import generate_batch, worst_error
from tests.support.engines import generate, prompt_logprobs, start_engine
from tests.support.models import (
    VOCAB_SIZE,
    load_reference,
    random_token_ids,
    reference_distributions,
    reference_logprobs,
    write_model,
)

# In float32 only the order of additions differs, and the errors are near 1e-6.
EXACT = 1e-4

GEMMA4 = {"global_head_dim": 64, "sliding_window": 24, "vocab_size_per_layer_input": VOCAB_SIZE}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}

MODELS = {
    "grouped queries": ("qwen3", {}),
    "one KV head of odd size": ("qwen3", {"num_key_value_heads": 1, "head_dim": 22}),
    "Transformers backend": ("llama", {}),
    "learned positions": ("gpt2", {}),
    "ALiBi": ("bloom", {}),
    "window": ("mistral", {"sliding_window": 24}),
    "soft cap, mixed windows": (
        "gemma2",
        {"sliding_window": 24, "attn_logit_softcapping": 1.0, "num_hidden_layers": 5},
    ),
    "two head sizes, shared KV, per-layer inputs": (
        "gemma4_text",
        GEMMA4 | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32, "use_double_wide_mlp": True},
    ),
    "keys as values, experts beside an MLP": (
        "gemma4_text",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "sinks, biased experts": ("gpt_oss", {"sliding_window": 24}),
    "experts": ("qwen3_moe", {}),
    "latent attention": ("deepseek_v3", {}),
    "linear attention, experts": ("qwen3_next", {}),
    "linear attention, dense": ("qwen3_5_text", {}),
}


@pytest.mark.parametrize(("model_type", "overrides"), MODELS.values(), ids=MODELS)
def test_a_mixed_batch_matches(tmp_path, model_type, overrides):
    folder = write_architecture(tmp_path, model_type, **overrides)
    # The longest prompt spans two steps and several tiles, while the others decode beside it.
    with start_engine(folder, dtype="float32", max_num_batched_tokens=384) as llm:
        outputs = generate_batch(llm, [1, 17, 40, 450], prompt_logprobs=0)
    reference = load_reference(folder)
    if model_type == "bloom":
        # vLLM's Bloom has the exact GELU, and Transformers' the tanh approximation.
        for block in reference.transformer.h:
            block.mlp.gelu_impl = torch.nn.GELU()
    assert worst_error(outputs, reference) < EXACT


@pytest.mark.parametrize(
    ("model_type", "feature", "without"),
    [
        ("mistral", {"sliding_window": 24}, {"sliding_window": 25}),
        ("gemma2", {"attn_logit_softcapping": 1.0}, {"attn_logit_softcapping": None}),
    ],
)
def test_the_tolerance_catches_a_wrong_variant(tmp_path, model_type, feature, without):
    folder = write_model(tmp_path, model_type, **feature)
    with start_engine(folder, dtype="float32") as llm:
        outputs = generate_batch(llm, [40])
    assert worst_error(outputs, load_reference(folder, **without)) > 100 * EXACT


@pytest.mark.parametrize("model_type", ["qwen3", "llama", "gpt2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.02), ("float16", 0.003)])
def test_16_bit_types_match(tmp_path, model_type, dtype, tolerance):
    folder, token_ids = write_model(tmp_path, model_type), random_token_ids(100)
    with start_engine(folder, dtype=dtype) as llm:
        actual = prompt_logprobs(llm, token_ids)
    reference = load_reference(folder)
    assert (actual - reference_logprobs(reference, token_ids)).abs().mean() < tolerance

    last_matrix = [weight for weight in reference.base_model.parameters() if weight.ndim == 2][-1]
    last_matrix.data.zero_()
    assert (actual - reference_logprobs(reference, token_ids)).abs().mean() > 3 * tolerance


@pytest.mark.parametrize("model_type", ["qwen3", "deepseek_v3", "qwen3_next"])
def test_a_cached_prefix_gives_the_same_logprobs(tmp_path, model_type):
    folder = write_architecture(tmp_path, model_type)
    with start_engine(folder, dtype="float32", block_size=16, enable_prefix_caching=True) as llm:
        generate_batch(llm, [100])
        outputs = generate_batch(llm, [100, 30], max_tokens=40)
    assert outputs[0].num_cached_tokens == 96
    assert worst_error(outputs, load_reference(folder)) < EXACT


def test_preemption_changes_no_token(qwen3):
    def run(**cache):
        with start_engine(qwen3, dtype="float32", max_model_len=96, disable_log_stats=False, **cache) as llm:
            outputs = generate_batch(llm, [20, 21, 22], max_tokens=50, frequency_penalty=0.5)
            counts = [metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions"]
        return [output.outputs[0].token_ids for output in outputs], sum(counts)

    roomy, _ = run()
    cramped, num_preemptions = run(block_size=16, num_gpu_blocks_override=9)
    assert num_preemptions > 0
    assert cramped == roomy


def test_a_request_can_fill_the_context(qwen3):
    token_ids = random_token_ids(63)
    with start_engine(qwen3, dtype="float32", max_model_len=64) as llm:
        output = generate(llm, token_ids, max_tokens=9, prompt_logprobs=0)
    assert output.outputs[0].token_ids == [reference_distributions(qwen3, token_ids)[-1].argmax()]


def test_a_vision_model_serves_text_and_refuses_images(tmp_path):
    text = load_reference(write_model(tmp_path / "text", "qwen2"))
    folder = write_vision_model(tmp_path / "vision")
    with start_engine(folder, dtype="float32", limit_mm_per_prompt={"image": 1, "video": 0}) as llm:
        with pytest.raises(ValueError, match="does not implement image"):
            llm.generate(
                {"prompt": "<|vision_start|><|image_pad|>", "multi_modal_data": {"image": Image.new("RGB", (56, 56))}}
            )
        outputs = generate_batch(llm, [5, 40], prompt_logprobs=0)
    # On text alone every rotary axis has the same position, so the text model is the reference.
    assert worst_error(outputs, text) < EXACT
