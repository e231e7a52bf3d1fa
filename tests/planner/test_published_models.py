"""Models as they are published, quantized or multimodal, from `plan` to the engine."""

import json

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.planner.sources import write_fp8, write_gpt_oss
from tests.support.engines import prompt_logprobs
from tests.support.how_to import ROOT, code_blocks
from tests.support.mixedq import as_fp8_checkpoint, serve
from tests.support.popular import write_popular
from vllm_mixedq import evaluate, plan, quantize
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.model.layerwise import Model

SOURCES = {
    "deepseek_v3": lambda folder: write_fp8(folder, "deepseek_v3"),
    "gpt_oss": write_gpt_oss,
    "transposed_stacks": lambda folder: write_fp8(folder, "qwen3_vl_moe"),
    "qwen3_5": lambda folder: [write_popular(folder / "source", "qwen3_5")],
}


@pytest.fixture
def samples(text):
    return {"data": text, "windows": 4, "length": 48}


def assert_served_as_evaluated(folder, source, samples):
    measured = evaluate(folder, base=source, target="cpu", **samples)
    assert 0 < measured.kl < 0.2
    tokens = load_samples(Model(source), samples["data"], SampleSize(4, 48))
    with serve(folder, dtype="float16", language_model_only=True) as llm:
        loss = -torch.cat([prompt_logprobs(llm, sample) for sample in tokens.tolist()]).mean()
    assert loss.exp().item() == pytest.approx(measured.ppl, rel=0.005)
    return measured


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss", "transposed_stacks"])
def test_a_quantized_source_is_read_and_exported_with_its_own_values(tmp_path, name):
    source, twin = SOURCES[name](tmp_path)
    expected = Model(twin)
    weights = {matrix.name: expected.read(matrix).float() for matrix in expected.stored}
    for folder in (source, quantize(source, "stored", tmp_path / "out").folder):
        model = Model(folder)
        assert any(plans[0].storage for plans in model.stored.values())
        torch.testing.assert_close({m.name: model.read(m).float() for m in model.stored}, weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "bits", "options"),
    [("deepseek_v3", 6, {}), ("gpt_oss", 4.6, {}), ("gpt_oss", 4, {"requantize": True}), ("qwen3_5", 5, {})],
)
def test_the_engine_serves_what_was_planned_and_evaluated(tmp_path, samples, name, bits, options):
    source = SOURCES[name](tmp_path)[0]
    planned = plan(source, bits=bits, rounding="gptq", target="cpu", **options, measure=False, **samples)
    export = quantize(source, planned.recipe, tmp_path / "out", **samples)
    assert assert_served_as_evaluated(export.folder, source, samples).bits == pytest.approx(planned.bits)
    assert export.total_bytes == pytest.approx(planned.total_bytes, rel=0.005)


def test_a_wholly_quantized_model_keeps_some_layers_as_stored_and_widens_none(dense, tmp_path, samples):
    source = as_fp8_checkpoint(dense, tmp_path / "fp8")
    planned = plan(source, bits=7, menu="int4_g64,int8_g32,none", target="sm80", measure=False, **samples)
    layers = {scheme for unit, scheme in planned.schemes.items() if ".layers." in unit}
    assert layers == {"fp8_tensor", "int4_g64"} and "stored" in planned.text
    assert evaluate(source, planned.recipe, target="sm80", **samples).bits == pytest.approx(planned.bits)


def test_mtp_layers_follow_the_recipe_and_count_in_a_plans_size(tmp_path, samples):
    source, draft = write_popular(tmp_path / "source", "deepseek_v3"), "model.layers.2.mlp.experts.0.up_proj"
    export = quantize(source, {"weight": "int4_g32", "rounding": "gptq"}, tmp_path / "all", **samples)
    assert f"{draft}.weight_packed" in load_file(export.folder / "model.safetensors")
    assert any("MTP" in warning for warning in export.warnings) and any("eh_proj" in w for w in export.warnings)
    planned = plan(source, bits=5, strategy="snr", menu="int4_g32,int8_g32")
    export = quantize(source, planned.recipe, tmp_path / "planned")
    assert f"{draft}.weight" in load_file(export.folder / "model.safetensors")
    assert export.total_bytes == pytest.approx(planned.total_bytes, rel=0.001)


def test_a_quantized_tower_is_exported_in_16_bits_and_a_rule_for_it_is_warned_of(tmp_path):
    key = "model.visual.merger.linear_fc1.weight"
    source, twin = write_fp8(tmp_path, "qwen3_vl", also=[key])
    recipe = {"weight": "int4_g32", "ignore": ["audio_tower"], "dynamic": {"+:.*visual.*": "int8_g32"}}
    export = quantize(source, recipe, tmp_path / "out")
    tensors = load_file(export.folder / "model.safetensors")
    assert torch.equal(tensors[key], load_file(twin / "model.safetensors")[key]) and f"{key}_scale_inv" not in tensors
    said = "\n".join(export.warnings)
    assert "names a vision or audio tower" in said and "in 16 bits" in said and "audio_tower" not in said


def test_layers_that_no_gradient_reaches_get_the_most_bits(tmp_path, samples):
    planned = plan(
        write_popular(tmp_path, "deepseek_v32", index_n_heads=2), bits=5, menu="int3_g32,int8_g32", **samples
    )
    assert {scheme for unit, scheme in planned.schemes.items() if unit.endswith("indexer.wq_b")} == {"int8_g32"}
    assert any("no gradient reaches" in warning for warning in planned.warnings)


def test_a_portable_plan_for_several_ranks_is_one_that_stock_vllm_shards(dense, tmp_path):
    refusals = {}
    for tp in (1, 2):
        planned = plan(dense, bits=4.6, strategy="snr", menu="int4_g128,int3_g64", portable=True, tp=tp, target="sm90")
        refusals[tp] = quantize(dense, planned.recipe, tmp_path, tp=2, dry_run=True).stock_refuses
    assert refusals[1] and not refusals[2]


@pytest.mark.parametrize("command", [("plan", "--bits", "5"), ("quantize", "--recipe", "{rounding: gptq, bits: 4}")])
def test_a_dry_run_reads_no_weight_and_writes_nothing(mixedq, dense, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr("vllm_mixedq.planner.model.source.files.ModelFiles.read", None)
    code, out, _ = mixedq(command[0], dense, *command[1:], "--dry-run", "--json")
    estimate = json.loads(out)["run"]
    assert code == 0 and estimate["seconds"] > 0 and estimate["host_bytes"] > 0 and estimate["fits"]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert "give -o" in mixedq(command[0], dense, *command[1:])[2]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "name"), [("dense", "qwen3"), ("moe", "deepseek_v3"), ("multimodal", "qwen3_5")])
def test_the_manuals_recipes_for_large_models(tmp_path, samples, recipe, name):
    source = SOURCES[name](tmp_path)[0] if name in SOURCES else write_popular(tmp_path / "source", name)
    path = ROOT / "examples" / "large" / f"{recipe}.yaml"
    assert yaml.safe_load(path.read_text()) in map(yaml.safe_load, code_blocks("../large-models.md", "yaml"))
    export = quantize(source, path, tmp_path / "out", **samples)
    assert not [warning for warning in export.warnings if str(path) in warning]
    assert_served_as_evaluated(export.folder, source, samples)
