"""Experts that are quantized on disk, in every format, as 2-D tensors and as stacks."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engines import prompt_logprobs
from tests.support.mixedq import CHECKPOINTS, edited_copy, fp8_rounded, serve
from tests.support.models import random_token_ids, reference_logprobs, write_model
from tests.support.moe import experts_of, held_experts, reference_with_experts
from vllm_mixedq import explain

TOKENS = random_token_ids(24)
FORMATS = [
    *("fp8_block", "fp8_block_ue8m0", "ct_fp8_tensor_static", "ct_int4_g32_zp", "ct_int8_w8a8", "ct_mxfp4", "ct_nvfp4"),
    *("gptq_int3_zp_v1", "gptq_int4_act_order", "awq_int4_gemm", "modelopt_nvfp4", "autoround_int3"),
    "autoround_nvfp4",
]
MLP = "model.layers.0.mlp"
MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def as_two_experts(source, folder):
    """Two copies of a library's MLP, each with half the weight, compute what it does."""
    is_llama = '"llama"' in (source / "config.json").read_text()
    block = "model.layers.0.block_sparse_moe" if is_llama else MLP

    def copy_the_mlp(tensors):
        for name in [name for name in tensors if name.startswith(MLP)]:
            tensor, (projection, leaf) = tensors.pop(name), name.split(".")[-2:]
            projection = MIXTRAL_NAMES[projection] if is_llama else projection
            tensors |= {f"{block}.experts.{number}.{projection}.{leaf}": tensor.clone() for number in range(2)}
        tensors[f"{block}.gate.weight"] = torch.zeros(2, 128, dtype=torch.bfloat16)

    def describe(config):
        kind, architecture = ("mixtral", "Mixtral") if is_llama else ("qwen3_moe", "Qwen3Moe")
        config.update(model_type=kind, architectures=[f"{architecture}ForCausalLM"], norm_topk_prob=True)
        config.update(num_local_experts=2, num_experts_per_tok=2, moe_intermediate_size=config["intermediate_size"])

    return edited_copy(source, folder, copy_the_mlp, describe)


@pytest.mark.parametrize("name", FORMATS)
def test_experts_load_as_the_formats_own_library_reads_them(name, tmp_path):
    expected = load_file(CHECKPOINTS / name / "expected/values.st")
    folder, token_ids = as_two_experts(CHECKPOINTS / name, tmp_path / name), expected["token_ids"]
    with serve(folder, {"input": "none"}, dtype="float16", kv_cache_dtype="float16") as llm:
        (gate_up, down), logprobs = held_experts(llm)[0].values(), prompt_logprobs(llm, token_ids.tolist())
    for held, leaf in zip((*gate_up[1].chunk(2), down[1]), MIXTRAL_NAMES, strict=True):
        torch.testing.assert_close(held[::16], expected[f"{MLP}.{leaf}"], rtol=1e-6, atol=0)
    assert (logprobs - expected["logprobs"][:-1].gather(1, token_ids[1:, None])[:, 0]).abs().mean() < 0.004


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A block of scales lies across the middle of gate and up."""
    return write_model(tmp_path_factory.mktemp("source"), "qwen3_moe", moe_intermediate_size=160, num_experts_per_tok=4)


def as_fp8_stacks(source, folder):
    stacks = experts_of(source)

    def stack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        for (layer, leaf), values in stacks.items():
            scales = torch.nn.functional.max_pool2d(values.abs(), 128, ceil_mode=True) / 448
            spread = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, : values.shape[1], : values.shape[2]]
            tensors[f"model.layers.{layer}.mlp.experts.{leaf}"] = (values / spread).to(torch.float8_e4m3fn)
            tensors[f"model.layers.{layer}.mlp.experts.{leaf}_scale_inv"] = scales

    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return edited_copy(source, folder, stack, lambda config: config.update(quantization_config=settings))


def test_stacks_are_served_as_stored_or_with_a_recipe_on_top(source, tmp_path):
    folder, recipe = as_fp8_stacks(source, tmp_path / "stacks"), {"dynamic": {r"+:.*\.1\.mlp\.experts$": "int4_g32"}}
    with serve(folder, recipe, dtype="float16") as llm:
        (held,), logprobs = held_experts(llm), prompt_logprobs(llm, TOKENS)
    stored = torch.stack([fp8_rounded(expert, 128, 128) for expert in experts_of(source)["0", "gate_up_proj"]])
    torch.testing.assert_close(held[f"{MLP}.experts.gate_up_proj"], stored, rtol=1e-6, atol=0)
    assert (logprobs - reference_logprobs(reference_with_experts(source, held), TOKENS)).abs().mean() < 0.004
    rows = [(layer.stored, layer.weight) for layer in explain(folder, recipe).layers if layer.name in held]
    assert rows == [("fp8_block", "fp8_block")] * 2 + [("fp8_block", "int4_g32")] * 2


def test_a_stack_without_its_scales_is_named(source, tmp_path):
    folder = as_fp8_stacks(source, tmp_path / "stacks")
    folder = edited_copy(folder, tmp_path / "bad", lambda tensors: tensors.pop(f"{MLP}.experts.down_proj_scale_inv"))
    with pytest.raises(ValueError, match=r"experts\.down_proj.*scale_inv' is missing"), serve(folder):
        pass


def test_gpt_oss_is_served_from_its_mxfp4_blocks(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source, generator, expected = (
        write_model(tmp_path / "source", "gpt_oss", num_experts_per_tok=4),
        torch.Generator(),
        {},
    )

    def pack(tensors):
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, cols, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, cols // 32, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            expected[name] = convert_moe_packed_tensors(blocks, scales).float().transpose(1, 2)

    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    folder = edited_copy(source, tmp_path / "mxfp4", pack, lambda config: config.update(quantization_config=settings))
    with serve(folder, dtype="float16") as llm:
        (held,), logprobs = held_experts(llm), prompt_logprobs(llm, TOKENS)
    torch.testing.assert_close(held, expected, rtol=0, atol=0)
    assert (logprobs - reference_logprobs(reference_with_experts(source, expected), TOKENS)).abs().mean() < 0.004
