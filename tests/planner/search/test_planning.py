import json
import os
import re
import subprocess
import sys

import pytest
import torch
import yaml

from tests.benchmarks.test_benchmarks import results
from tests.planner.model.test_model import layer_by_layer
from tests.support.architectures import SHAPES, write_architecture
from tests.support.engines import generate
from tests.support.mixedq import as_fp8_checkpoint, built_layers, edited_copy, serve
from tests.support.models import random_token_ids, reference_distributions, write_model
from vllm_mixedq import MixedqError, evaluate, explain, plan
from vllm_mixedq.planner.export.portability import why_stock_refuses
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.targets import parse_target
from vllm_mixedq.utils.sizes import parse_size

FLAGS = ["--target", "sm80", "--windows", 8, "--length", 32]


@pytest.fixture
def common(text):
    return {"target": "sm80", "data": text, "windows": 8, "length": 32}


def resolved(folder, recipe):
    """What the recipe really gives each unit. Every rule must be used."""
    model = Model(folder)
    resolver = model.resolver(load_recipe(recipe), parse_target("sm80"))
    plans = model.outline().resolve(resolver)
    assert not resolver.usage.unused()
    return {unit: "+".join(dict.fromkeys(name_of(p.weight) for p in shards)) for unit, shards in plans.items()}


def test_a_planted_sensitive_layer_is_protected_within_the_budget(dense, common, tmp_path):
    def plant(tensors):
        # The function is the same, but four columns of V now set every group's scale and carry no signal.
        tensors["model.layers.1.input_layernorm.weight"][::32] /= 32
        for shard in "qkv":
            tensors[f"model.layers.1.self_attn.{shard}_proj.weight"][:, ::32] *= 32

    model, unit = edited_copy(dense, tmp_path / "planted", plant), "model.layers.1.self_attn.qkv_proj"
    result = plan(model, bits=6, **common)
    assert not plan(dense, bits=6, **common).schemes[unit].startswith(("int8", "fp8", "none"))
    assert result.schemes[unit].startswith(("int8", "fp8", "none"))
    result.save(tmp_path / "recipe.yaml")
    layers = [
        layer for layer in explain(model, tmp_path / "recipe.yaml", target="sm80").layers if "layers" in layer.name
    ]
    weights = sum(unit.num_weights for unit in Model(model).outline().counted)
    assert 5.95 < result.bits == 8 * sum(layer.bytes for layer in layers) / weights <= 6
    assert not any("promoted" in step for layer in layers for step in layer.fallbacks)
    with serve(model, str(tmp_path / "recipe.yaml")) as llm:
        built = {(name, weight) for name, weight, _, _ in built_layers(llm)}
        assert built == {(name, weight) for name, label in result.schemes.items() for weight in label.split("+")}
        assert len(generate(llm, [1, 2, 3], max_tokens=2, detokenize=False).outputs[0].token_ids) == 2
    assert evaluate(model, result.recipe, **common).kl < 0.5 * evaluate(model, "int6_g128_zp", **common).kl


@pytest.mark.parametrize("family", ["gpt2", "phi3", "qwen3_moe", "granitemoe"])
def test_the_recipe_means_the_plan_however_the_model_is_stored(family, common, tmp_path):
    folder = write_model(tmp_path, family, num_local_experts=4, num_experts_per_tok=2)
    result = plan(folder, bits=5.3, menu="int3_g32,int4_g64_zp,int6_g64,fp8_block", **common)
    assert len(set(result.schemes.values())) > 2
    assert resolved(folder, result.recipe) == result.schemes


@pytest.mark.slow
@pytest.mark.parametrize("family", SHAPES)
def test_unusual_architectures_are_sized_as_the_engine_sizes_them(family, common, tmp_path):
    folder = write_architecture(tmp_path, family)
    result = plan(folder, bits=5.3, **common)
    explained = explain(folder, result.recipe, target="sm80")
    assert explained.total_bytes == pytest.approx(result.total_bytes, rel=1e-3)
    assert not explained.unused_rules
    assert not any("promoted" in step for layer in explained.layers for step in layer.fallbacks)
    tokens = random_token_ids(24)
    torch.testing.assert_close(
        layer_by_layer(Model(folder), tokens), reference_distributions(folder, tokens), atol=2e-4, rtol=0
    )


def test_a_portable_plan_has_nothing_that_stock_vllm_refuses(common, tmp_path):
    def make_gate_up_sensitive(tensors):
        for name, weight in tensors.items():
            if re.search(r"0\.mlp\.experts.*(gate|up)_proj", name):
                weight[:, ::32] *= 8
        tensors["model.layers.0.post_attention_layernorm.weight"][::32] /= 8

    plain = write_model(tmp_path / "plain", "qwen3_moe", hidden_size=192, moe_intermediate_size=96)
    folder = edited_copy(plain, tmp_path / "planted", make_gate_up_sensitive)

    def refusals(result):
        model = Model(folder)
        plans = model.outline().resolve(model.resolver(load_recipe(result.recipe), parse_target("sm80")))
        for unit in model.outline().counted:
            first, rows = plans[unit.name][0], [shard.rows for shard in unit.layer.shards[:3]]
            yield why_stock_refuses(first.weight, first.input, rows, unit.cols, bool(unit.num_experts))
            if unit.num_experts and first.weight != plans[unit.name.rpartition(".")[0] + ".down_proj"][0].weight:
                yield "mixed experts"

    assert "mixed experts" in set(refusals(plan(folder, bits=5, **common)))
    portable = plan(folder, bits=5, portable=True, **common)
    assert set(refusals(portable)) == {None}
    assert 4.9 < portable.bits <= 5
    assert any("does not divide 192 columns" in warning for warning in portable.warnings)


def test_each_budget_is_met(dense, common):
    by_bits = plan(dense, bits=5, **common)
    as_stored = {"ignore": ["embed_tokens", "lm_head"]}
    assert plan(dense, size=by_bits.total_bytes, recipe=as_stored, **common).schemes == by_bits.schemes
    assert plan(dense, size=by_bits.total_bytes - 1, **common).total_bytes < by_bits.total_bytes
    assert plan(dense, max_kl=by_bits.predicted_kl * 1.000001, **common).bits == by_bits.bits


@pytest.mark.parametrize("budget", [{"bits": 2}, {"size": "1KiB"}, {"speedup": 9}, {"max_kl": 1e-9}])
def test_an_impossible_budget_names_the_nearest_possible(budget, dense, common):
    common |= {"menu": "int3_g128,int8_channel"}
    with pytest.raises(MixedqError, match="the nearest is") as failure:
        plan(dense, **budget, **common)
    (key,), nearest = budget, str(failure.value).split()[-1].rstrip(".")
    nearest = parse_size(nearest) if key == "size" else float(nearest)
    plan(dense, **{key: nearest}, **common)
    with pytest.raises(MixedqError):
        plan(dense, **{key: nearest * (1.002 if key == "speedup" else 0.998)}, **common)


def test_the_users_rules_are_locked(dense, common):
    rules = {r"+:.*0\.mlp\.down_proj": "int2_g32", r"+:.*1\.self_attn\.v_proj": "int3_g32", "+:lm_head": "int8_channel"}
    result = plan(dense, bits=9, recipe={"ignore": ["layers.2.mlp"], "dynamic": rules}, **common)
    assert resolved(dense, result.recipe) == result.schemes
    assert result.schemes["model.layers.0.mlp.down_proj"] == "int2_g32"
    assert result.schemes["model.layers.1.self_attn.qkv_proj"] == "int3_g32"
    assert result.schemes["model.layers.2.mlp.gate_up_proj"] == "none"
    assert result.schemes["lm_head"] == "int8_channel"
    assert result.bits <= 9
    assert any("leaves out lm_head" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    "written",
    [
        "\ufeffWeight: fp8_block\r\nDynamic: ['-:.*\\.0\\.mlp']\r\n",
        "bits: 4\ngroup_size: 32\nmodules_to_not_convert: layers.0.mlp\n",
        "weight: &a [int4_g32]\ndynamic:\n  '.*0.mlp.(gate|up)': &b {weight: none}\n  '.*0.mlp.down': *b\n",
    ],
)
def test_any_spelling_of_the_starting_recipe_carries_over(written, dense, common, tmp_path):
    (tmp_path / "start.yaml").write_text(written)
    result = plan(dense, bits=8, recipe=tmp_path / "start.yaml", **common)
    result.save(tmp_path / "start.yaml", force=True)
    assert resolved(dense, tmp_path / "start.yaml") == result.schemes
    assert result.schemes == plan(dense, bits=8, recipe={"ignore": ["layers.0.mlp"]}, **common).schemes


def test_layers_that_are_quantized_on_disk_are_locked(dense, common, tmp_path):
    free = [f"model.layers.{number}.mlp.down_proj" for number in range(3)]
    partly = as_fp8_checkpoint(dense, tmp_path / "partly", ignored=free)
    result = plan(partly, bits=7.3, **common)
    assert resolved(partly, result.recipe) == result.schemes
    assert [unit for unit, scheme in result.schemes.items() if scheme not in ("fp8_tensor", "none")] == free
    with pytest.raises(MixedqError, match="nothing to plan"):
        plan(partly, bits=7.3, recipe={"ignore": free}, **common)
    for unlocking in ({"requantize": True}, {"menu": "stored,int4_g64"}):
        assert plan(partly, bits=5, **unlocking, **common).bits <= 5


def test_a_new_budget_needs_no_torch(dense, text, tmp_path, mixedq):
    arguments = ["plan", dense, "--data", text, *FLAGS, "--scores", tmp_path / "scores.json"]
    code, out, err = mixedq(*arguments, "--bits", 5, "-o", tmp_path / "5.yaml", "--plot", tmp_path / "5.svg")
    assert code == 0
    assert "predicted KL" in out
    assert "memory: full (the whole model needs" in err
    assert "int4_g128_zp" in (tmp_path / "5.svg").read_text()
    script = "import sys; sys.modules['torch'] = None; from vllm_mixedq.cli.main import main; main()"
    arguments += ["--bits", 4, "-o", tmp_path / "4.json"]
    subprocess.run([sys.executable, "-c", script, *map(str, arguments)], check=True, capture_output=True)
    assert json.loads((tmp_path / "4.json").read_text()) != yaml.safe_load((tmp_path / "5.yaml").read_text())


def test_mistakes_are_named_and_nothing_is_lost(dense, text, tmp_path, mixedq):
    scores, mine = tmp_path / "scores.json", tmp_path / "mine.yaml"
    usual = ["--data", text, *FLAGS, "--bits", 5, "--menu", "int4_g32,none", "-o", tmp_path / "new.yaml"]
    assert mixedq("plan", dense, *usual, "--scores", scores, "-o", mine)[0] == 0
    tuned = edited_copy(dense, tmp_path / "tuned", lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].mul_(2))
    (tmp_path / "edited.json").write_text(re.sub(r'rtn": \d', 'rtn": 7', scores.read_text()))
    (tmp_path / "newer.json").write_text(scores.read_text().replace('"version": 1', '"version": 2'))
    (tmp_path / "cut.json").write_text(scores.read_text().rpartition(",")[0] + ",")
    (tmp_path / "empty.txt").touch()
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    for model, arguments, message in (
        (dense, ["-o", mine], "mine.yaml exists"),
        (dense, ["-o", tmp_path / "nowhere/new.yaml"], "its folder does not exist"),
        (dense, ["-o", scores, "--scores", scores, "--force"], "a file of its own"),
        (tuned, ["--scores", scores], "scores of another model"),
        (dense, ["--scores", scores, "--windows", 4], "scored another way: by gradients on 8 x 32 tokens"),
        (dense, ["--scores", tmp_path / "edited.json"], "is damaged"),
        (dense, ["--scores", tmp_path / "cut.json"], "is damaged, or is not a file of scores. Give --scores another"),
        (dense, ["--scores", tmp_path / "newer.json"], "version '2'"),
        (dense, ["--data", tmp_path / "empty.txt"], "empty.txt"),
        (dense, ["--data", tmp_path / "absent.txt"], "absent.txt does not exist"),
        (dense, ["--windows", 1000], "too short"),
        (dense, ["--bits", "nan"], "a finite number"),
        (dense, ["--menu", "int4_g32,fp8_blok"], "Did you mean 'fp8_block'"),
        (dense, ["--memory", "ofload"], "Did you mean 'offload'"),
        (dense, ["--strategy", "snr"], "reads no text"),
        (dense, ["--plot", tmp_path / "plan.bmp"], ".png"),
    ):
        code, out, err = mixedq("plan", model, *usual, *arguments)
        assert (code, out) == (2, "")
        assert message in err
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before
    assert mixedq("plan", tuned, *usual, "--scores", scores, "-o", mine, "--force")[0] == 0
    assert scores.read_bytes() != before[scores]


def test_a_full_disk_keeps_the_old_recipe(dense, common, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    result, path = plan(dense, bits=5, **common), tmp_path / "recipe.yaml"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(MixedqError, match="No space left"):
        result.save(path, force=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_missing_library_is_named_before_any_work(dense, tmp_path, mixedq, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    code, _, err = mixedq("plan", dense, "--bits", 5, "-o", tmp_path / "r.yaml", "--plot", tmp_path / "r.png")
    assert code == 2
    assert "pip install matplotlib" in err


@pytest.mark.slow
def test_the_cost_benchmark_runs(sparse, text, tmp_path):
    rows = results(tmp_path, "planner_cost.py", "--model", sparse, "--data", text, "--length", 16, "--modes", "offload")
    assert [row["run"] for row in rows] == ["offload", "a second budget"]
    assert rows[1]["peak_mib"] < rows[0]["peak_mib"] / 2
