"""Split layers and experts in one launch, in the real engine."""

from unittest import mock

import pytest
from vllm.config.utils import hash_factors

from tests.support.engines import prompt_logprobs
from tests.support.mixedq import held_weights, serve
from tests.support.mixing import addresses, cpu_kernel_that_mixes, in_one_launch
from tests.support.models import random_token_ids, reference_logprobs, write_model
from tests.support.moe import held_experts, reference_with_experts
from vllm_mixedq import explain
from vllm_mixedq.engine.kernels import selector
from vllm_mixedq.engine.tools.tune import tuner_for

TOKENS = [token % 250 for token in random_token_ids(12)]
# Every token takes every expert, so that a rounding error cannot change its route. The vocabulary needs padding.
SHAPE = {"num_experts_per_tok": 4, "attention_bias": True, "vocab_size": 250, "tie_word_embeddings": True}
RECIPE = {
    "weight": "int4_g32",
    "fused": "split",
    "dynamic": {
        r"+:.*\.0\..*k_proj": "int3_g32",
        r"+:.*\.0\..*v_proj": "int6_g32_zp",
        r"-:.*\.1\..*k_proj": {},
        r"+:.*\.1\..*v_proj": "fp8_channel",
        r"+:.*experts\.1\.up_proj": "int5_g32",
        r"+:.*experts\.0\.up_proj": "int6_g32",
        r"-:.*experts\.2\.": {},
        r"+:.*\.0\..*experts\.3\.down_proj": "int8_g32",
        r"+:.*\.1\..*experts\.3\.down_proj": {"weight": "int8_g32", "hadamard": True},
        r"+:.*(embed_tokens|lm_head)": "int8_g32",
    },
}
TOGETHER = {
    "model.embed_tokens",
    *(f"model.layers.{n}.{leaf}" for n in (0, 1) for leaf in ("self_attn.qkv_proj", "mlp.experts.gate_up_proj")),
    "model.layers.0.mlp.experts.down_proj",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "qwen3_moe", **SHAPE)


@pytest.fixture(autouse=True)
def empty_table(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))


def test_a_pinned_kernel_runs_the_weights_that_it_holds_in_one_graph_and_through_a_reload(model, tmp_path, log):
    new = write_model(tmp_path / "new", "qwen3_moe", seed=1, **SHAPE)
    compiled = {"mode": 3, "backend": "eager"}
    with serve(model, RECIPE | {"kernel": "reference"}, dtype="float16", compilation_config=compiled) as llm:
        assert llm.apply_model(in_one_launch) == [TOGETHER]
        before, old_logprobs = llm.apply_model(addresses), prompt_logprobs(llm, TOKENS)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": new})
        llm.reset_prefix_cache()
        reference = reference_with_experts(new, held_experts(llm)[0], held_weights(llm)[0])
        reference.lm_head.weight = reference.model.embed_tokens.weight
        for layer in reference.model.layers:
            layer.self_attn.o_proj.bias = None  # vLLM's model has none
        expected = reference_logprobs(reference, TOKENS)
        assert (prompt_logprobs(llm, TOKENS) - expected).abs().mean() < 0.004 < (old_logprobs - expected).abs().mean()
        assert llm.apply_model(addresses) == before
    assert "parts share one launch in 5 of 6 split layers" in log.text


def test_one_launch_is_checked_before_any_weight_loads_and_a_wrong_one_gives_way(model, tmp_path, monkeypatch, log):
    recipe, logprobs, keys, running = RECIPE | {"autotune": "check"}, [], [], []
    for fault in (None, "writes_everywhere"):
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / str(fault)))
        with (
            cpu_kernel_that_mixes(fault) as kernel,
            mock.patch.object(selector, "select_mixes", wraps=selector.select_mixes) as select_mixes,
            serve(model, recipe) as llm,
        ):
            assert [len(call.args[0]) for call in select_mixes.call_args_list] == [5]
            running += llm.apply_model(in_one_launch)
            kernel.num_calls = 0
            logprobs.append(prompt_logprobs(llm, TOKENS))
            assert bool(kernel.num_calls) == bool(running[-1])
            keys.append(hash_factors(llm.llm_engine.vllm_config.compile_factors()))
    # The fault is harmless only where the launch has all of the outputs.
    assert running == [TOGETHER, {"model.layers.0.self_attn.qkv_proj"}] and keys[0] != keys[1]
    assert (logprobs[0] - logprobs[1]).abs().max() < 0.05
    assert "the cpu kernel is dropped for 4 of 5 layer shapes" in log.text
    with (
        cpu_kernel_that_mixes("writes_everywhere"),
        pytest.raises(ValueError, match=r"the pinned kernel 'cpu' failed its check on .*int"),
        serve(model, recipe | {"kernel": "cpu"}),
    ):
        pass


def test_explain_gives_the_time_that_tune_measured_for_one_launch(tmp_path):
    folder = write_model(tmp_path / "model", "qwen3", num_hidden_layers=1)
    recipe = {"weight": "stored", "fused": "split", "dynamic": {"+:.*gate_proj": "int3_g32", "+:.*up_proj": "int5_g32"}}
    with cpu_kernel_that_mixes():
        verdicts = {str(job.case): trial.verdict for job, trial in tuner_for(str(folder), recipe, 1, False).run()}
        gate, up = (layer for layer in explain(folder, recipe).layers if layer.name.endswith("gate_up_proj"))
    assert set(verdicts.values()) == {"passed"} and sum(" + " in case for case in verdicts) == 1
    assert gate.decode_time == up.decode_time and gate.decode_time.endswith(" us with the layer's other parts")
