"""Exports whose tensors the model's own loader in vLLM would drop or spoil, in the real engine."""

from unittest import mock

import pytest

from tests.planner.sources import write_fp8, write_gpt_oss
from tests.support.batches import generate_batch
from tests.support.drafts import accepted_share, write_mtp
from tests.support.loaders import SERVED_TOLERANCE, served_error
from tests.support.mixedq import serve
from tests.support.popular import write_popular
from vllm_mixedq import UnsupportedError, quantize

slow = pytest.mark.slow
TABLES = {"weight": "int4_g64", "dynamic": {"+:.*(lm_head|embed_tokens)$": "int8_channel"}}
SPLIT_EXPERTS = {
    "weight": "nvfp4",
    "fused": "split",
    "dynamic": {r"+:.*0\.mlp\.experts\.1\.up_proj": "fp8_block", r"+:.*1\.mlp\.experts\.\d+\.down_proj": "none"},
}


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("gpt_oss", TABLES),
        ("llama4", "int4_g32_zp"),
        pytest.param("gpt_oss", SPLIT_EXPERTS, marks=slow),
        pytest.param("llama4", "fp8_block", marks=slow),
        pytest.param("llama4", {"weight": "int4_g64", "ignore": ["layers.0"]}, marks=slow),
        pytest.param("bloom", "int3_g32_zp", marks=slow),
        pytest.param("qwen3_5", TABLES, marks=slow),
        pytest.param("gemma2", {"weight": "none", "dynamic": {"+:lm_head": "int4_g32"}}, marks=slow),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_engine_computes_what_the_planner_does(tmp_path, name, recipe):
    export = quantize(write_popular(tmp_path / "source", name), recipe, tmp_path / "out")
    assert export.stock_refuses and served_error(export.folder) < SERVED_TOLERANCE


@slow
def test_blocks_that_a_reordering_of_rows_would_tear_are_refused(tmp_path):
    # `quantize` refuses to write this, but the release and other tools do not.
    with mock.patch("vllm_mixedq.checkpoints.vllm_models.tears_blocks", return_value=False):
        export = quantize(write_popular(tmp_path / "source", "bloom"), "fp8_block", tmp_path / "out")
    with pytest.raises(UnsupportedError, match=r"reorders the rows of h\.\d\.self_attention\.query_key_value"):
        served_error(export.folder)


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param({}, marks=slow),
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.exhaustive),
        pytest.param({"tensor_parallel_size": 2, "enable_expert_parallel": True}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_gpt_oss_is_served_with_its_published_experts_and_requantized_ones(tmp_path, arguments):
    source, _ = write_gpt_oss(tmp_path)
    recipe = {"weight": "int4_g64", "dynamic": {r"+:.*\.0\.mlp\.experts": "stored"}}
    assert served_error(quantize(source, recipe, tmp_path / "out").folder, **arguments) < SERVED_TOLERANCE


@slow
@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5"])
def test_an_export_of_an_fp8_model_is_served(tmp_path, name):
    source, _ = write_fp8(tmp_path, name)
    recipe = {"weight": "int4_g64", "dynamic": {r"+:.*\.self_attn\.": "stored"}}
    assert served_error(quantize(source, recipe, tmp_path / "out").folder) < SERVED_TOLERANCE


def stored_in_draft(worker):
    methods = (getattr(module, "quant_method", None) for module in worker.get_draft_model().modules())
    plans = (plan for method in methods for plan in getattr(method, "plans", ()))
    return {plan.layer.name: plan.shards[0].scheme_names[0] for plan in plans}


@slow
def test_a_quantized_mtp_layer_drafts_tokens_that_the_target_accepts(tmp_path):
    recipe = TABLES | {"dynamic": TABLES["dynamic"] | {r"+:model\.layers\.2\.": "int8_g32"}}
    folder = quantize(write_mtp(tmp_path), recipe, tmp_path / "out").folder
    speculation = {"method": "mtp", "num_speculative_tokens": 2}
    with serve(folder, speculative_config=speculation, dtype="float16", disable_log_stats=False) as llm:
        generate_batch(llm, [3, 10, 20], max_tokens=40, temperature=0)
        (stored,), share = llm.collective_rpc(stored_in_draft), accepted_share(llm)
    assert {stored[f"model.layers.2.{leaf}"] for leaf in ("self_attn.o_proj", "mlp.experts.down_proj")} == {"int8_g32"}
    assert 0.05 < share < 0.95
