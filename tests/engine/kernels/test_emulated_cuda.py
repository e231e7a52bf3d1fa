"""The real engine on the CUDA kernels' real source, which the emulator runs on CPU tensors."""

from unittest import mock

import pytest
import torch

from tests.kernels.cuda.emulation import build_emulated, emulated_card
from tests.support.engines import prompt_logprobs
from tests.support.mixedq import held_weights, serve
from tests.support.mixing import addresses, as_cuda, in_one_launch
from tests.support.models import random_token_ids, write_model
from tests.support.moe import held_experts
from vllm_mixedq.engine.tools.doctor import Doctor
from vllm_mixedq.kernels.autotune import case, runner
from vllm_mixedq.kernels.autotune.mixed_case import MixedCase
from vllm_mixedq.kernels.cuda.library import Library

pytestmark = pytest.mark.slow

TOKENS = [token % 250 for token in random_token_ids(6)]
# Six tokens leave some of the experts idle. The vocabulary needs padding.
SHAPE = {"num_hidden_layers": 1, "num_experts": 16, "num_experts_per_tok": 2, "attention_bias": True}
SHAPE |= {"vocab_size": 250, "tie_word_embeddings": True}
RECIPE = {
    "weight": "int4_g32",
    "activations": "none",
    "target": "sm80",
    "autotune": "check",
    "fused": "split",
    "dynamic": {
        r"+:.*k_proj": "int3_g64_zp",
        r"+:.*v_proj": "nvfp4",
        r"+:.*experts\.\d*[147]\.": "int5_g64",
        r"+:.*experts\.\d*[258]\.": "int6_g32_zp",
        r"+:.*experts\.3\.up_proj": "fp8_channel",
        r"+:.*(embed_tokens|lm_head)": "int7_g32",
    },
}


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    card = emulated_card(build_emulated(tmp_path_factory.mktemp("emulated"), 80), 80)
    with as_cuda(card.kernel, devices=("gpu", "cpu"), priority=lambda device: 30):
        yield card


def values_of(llm):
    return held_weights(llm)[0] | held_experts(llm)[0]


def test_a_mixed_model_gives_the_references_answer_before_and_after_a_reload(emulated, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(case, "_CPU_BATCH_SIZES", (3,))
    old, new = (write_model(tmp_path / str(seed), "qwen3_moe", seed=seed, **SHAPE) for seed in range(2))
    settings = {"dtype": "float16", "max_model_len": 8, "max_num_seqs": 1}
    with serve(old, RECIPE | {"kernel": "reference"}, **settings) as llm:
        old_expected = prompt_logprobs(llm, TOKENS)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": new})
        llm.reset_prefix_cache()
        new_expected, new_values = prompt_logprobs(llm, TOKENS), values_of(llm)
    with serve(old, RECIPE, **settings) as llm:
        assert len(*llm.apply_model(in_one_launch)) == 4
        before = llm.apply_model(addresses)
        with mock.patch.object(Library, "launch", autospec=True, side_effect=Library.launch) as launch:
            assert (prompt_logprobs(llm, TOKENS) - old_expected).abs().max() < 0.02
        launched = [call.args[1].__name__.removeprefix("mixedq_cuda_") for call in launch.call_args_list]
        # The lookup, QKV, o_proj, then the experts on one sort, where FP8 adds a launch. The head follows.
        assert launched[:7] == ["decode", "multiply", "multiply", "sort", "multiply", "multiply", "multiply"]
        assert launched[7:] == ["multiply"] * 2
        llm.collective_rpc("reload_weights", kwargs={"weights_path": new})
        llm.reset_prefix_cache()
        assert (
            (prompt_logprobs(llm, TOKENS) - new_expected).abs().max() < 0.02 < (old_expected - new_expected).abs().min()
        )
        assert llm.apply_model(addresses) == before
        assert all(values.equal(new_values[name]) for name, values in values_of(llm).items())


def test_doctors_probes_of_one_launch_pass(emulated):
    jobs = [job._replace(batch_sizes=(2,)) for job in Doctor().jobs if isinstance(job.case, MixedCase)]
    trials = [trial for _, trial in runner.run_here(jobs, torch.device("cpu"))]
    assert [(len(job.case.parts), trial.verdict) for job, trial in zip(jobs, trials, strict=True)] == [
        (10, "passed")
    ] * 2
