"""Two ranks hold exactly the values that one does, wherever the cut falls."""

import pytest
import torch

from tests.support.engines import prompt_logprobs
from tests.support.mixedq import CHECKPOINTS, as_fp8_checkpoint, held_weights, parameter_bytes, serve
from tests.support.models import random_token_ids, write_model
from vllm_mixedq import explain

TOKENS = [token % 64 for token in random_token_ids(16)]
# Halves of 192 and 416 cut every block and group here, and the one KV head is replicated.
SHAPE = {"hidden_size": 160, "intermediate_size": 416, "head_dim": 48, "num_key_value_heads": 1}
ONLINE = {
    "fused": "split",
    "dynamic": {
        r"+:.*0\.self_attn\.q_proj": "fp8_tensor",
        r"+:.*0\.self_attn\.o_proj": {"weight": "int4_g64_zp", "hadamard": True, "rounding": "mse"},
        r"+:.*0\.mlp\.(gate|up)_proj": {"weight": "nvfp4", "rounding": "mse"},
        r"+:.*0\.mlp\.down_proj": {"weight": "int3_g128", "rounding": "clip"},
        r"+:.*1\.self_attn\.o_proj": "fp8_channel",
        r"+:lm_head": "int8_channel",
    },
}


def chosen_kernels(model):
    return model.quant_config.build.kernels._choices


def online(folder):
    return write_model(folder, "qwen3", **SHAPE), ONLINE


def stored_blocks(folder):
    return as_fp8_checkpoint(write_model(folder / "plain", "llama", **SHAPE), folder / "fp8", [128, 128]), None


def act_order(folder):
    return CHECKPOINTS / "gptq_int4_act_order", None


@pytest.mark.parametrize("case", [online, stored_blocks, act_order])
def test_two_ranks_hold_slices_of_one_ranks_weights(case, tmp_path):
    model, recipe = case(tmp_path)
    with serve(model, recipe, dtype="float16") as llm:
        (whole,), alone = held_weights(llm), prompt_logprobs(llm, TOKENS)
    with serve(model, recipe, dtype="float16", tensor_parallel_size=2) as llm:
        ranks, together = held_weights(llm), prompt_logprobs(llm, TOKENS)
        choices = llm.apply_model(chosen_kernels)
        held_bytes = llm.apply_model(parameter_bytes)[0]
    assert choices[0] == choices[1]
    for name, expected in whole.items():
        first, second = (rank[name] for rank in ranks)
        if first.shape == expected.shape:
            assert torch.equal(first, expected) and torch.equal(second, expected), name
        else:
            assert torch.equal(torch.cat([first, second], dim=int(len(first) == len(expected))), expected), name
    assert (together - alone).abs().mean() < 0.003
    if case is not act_order:  # whose uneven groups are padded
        # The CPU kernel pads rows to whole panels, which shows at this size.
        assert explain(model, recipe, target="cpu", tp=2).total_bytes == pytest.approx(held_bytes, rel=0.04)


def test_a_size_that_cuts_a_rotation_or_a_head_is_refused(tmp_path):
    model = write_model(tmp_path, "qwen3", **SHAPE)
    with pytest.raises(ValueError, match=r"down_proj, tensor parallelism leaves 208 columns a rank, which cuts"):
        explain(model, {"hadamard": True}, tp=2)
    with pytest.raises(ValueError, match="4 heads and 1 KV heads, which 3 ranks cannot share"):
        explain(model, tp=3)
