"""Reloading weights, as RL trainers do, through vLLM's own entry points."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engines import prompt_logprobs
from tests.support.mixedq import as_fp8_checkpoint, serve
from tests.support.models import random_token_ids, write_model

TOKENS = random_token_ids(12)
RECIPE = {"fused": "split", "dynamic": {r"+:.*\.(v_proj|1\.up_proj)": "int4_g32_zp", r"-:.*\.1\.self_attn\.o_proj": {}}}
LATE = "model.layers.1.mlp.experts.2.up_proj.weight"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("old"), "qwen3_moe")


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("new"), "qwen3_moe", seed=1)


@pytest.fixture(scope="module")
def new_logprobs(new):
    with serve(new, RECIPE) as llm:
        return prompt_logprobs(llm, TOKENS)


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in model.named_parameters() if tensor.numel()}


def reload(llm, tensors):
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})
    llm.reset_prefix_cache()


def tensors_of(folder):
    return dict(sorted(load_file(f"{folder}/model.safetensors").items()))


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_it_equals_a_fresh_start_and_keeps_its_storage(old, new, new_logprobs, mode, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    with serve(old, RECIPE) as llm:
        before, old_logprobs = llm.apply_model(addresses), prompt_logprobs(llm, TOKENS)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": new})
        assert torch.equal(prompt_logprobs(llm, TOKENS), new_logprobs)
        reload(llm, reversed(tensors_of(old).items()))
        assert torch.equal(prompt_logprobs(llm, TOKENS), old_logprobs)
        assert llm.apply_model(addresses) == before


def test_a_trainer_can_send_buckets_straight_to_the_model(old, new, new_logprobs):
    tensors = [(name, tensor) for name, tensor in tensors_of(new).items() if "1.self_attn.o_proj" not in name]
    # vLLM frees a 16-bit linear's weight on a CPU, so that one takes no part.
    with serve(new, RECIPE) as llm:
        for source in (tensors_of(old), dict(tensors)):
            for first in range(0, len(tensors), 5):
                bucket = [(name, source[name]) for name, _ in tensors[first : first + 5]]
                llm.apply_model(lambda model, bucket=bucket: model.load_weights(bucket))
            assert torch.equal(prompt_logprobs(llm, TOKENS), new_logprobs) == (len(source) == len(tensors))


def test_a_quantized_checkpoint_reloads_with_its_scales(old, new, tmp_path):
    first, second = (as_fp8_checkpoint(source, tmp_path / str(n), [128, 128]) for n, source in enumerate((old, new)))
    with serve(second) as llm:
        expected = prompt_logprobs(llm, TOKENS)
    with serve(first) as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        assert torch.equal(prompt_logprobs(llm, TOKENS), expected)


def without_one(tensors):
    return [(name, tensor) for name, tensor in tensors.items() if name != LATE]


def with_nan(tensors):
    return (tensors | {LATE: tensors[LATE] * torch.nan}).items()


def cut_off(tensors):
    yield from list(tensors.items())[:20]
    raise ConnectionError("the trainer went away")


@pytest.mark.parametrize(
    ("damage", "message"), [(without_one, f"'{LATE}' is missing"), (with_nan, "holds NaN"), (cut_off, "went away")]
)
def test_a_failed_reload_is_never_served_and_can_be_done_again(old, new, new_logprobs, damage, message):
    with serve(old, RECIPE) as llm:
        with pytest.raises((ValueError, ConnectionError), match=message):
            reload(llm, damage(tensors_of(new)))
        with pytest.raises(ValueError, match="a mix of old and new weights"):
            llm.apply_model(lambda model: model.compute_logits(torch.zeros(1, 128, dtype=torch.bfloat16)))
        reload(llm, tensors_of(new).items())
        assert torch.equal(prompt_logprobs(llm, TOKENS), new_logprobs)
