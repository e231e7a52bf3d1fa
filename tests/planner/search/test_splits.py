"""Q, K and V, and each expert, in schemes of their own."""

import itertools
import json
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest

from tests.planner.sources import write_gpt_oss
from tests.support.loaders import SERVED_TOLERANCE, served_error
from tests.support.mixedq import edited_copy
from tests.support.models import write_model
from tests.support.popular import write_popular
from vllm_mixedq import evaluate, explain, plan, quantize
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.search.splits import MAX_SCHEMES, best_mixes
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.targets import parse_target
from vllm_mixedq.utils.cache import json_digest

RELEASED = Path(__file__).parents[2] / "released/stored"
MENU = "int3_g32,int4_g32,int5_g32,int6_g32,int8_g32"
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture
def common(text):
    return {"target": "sm80", "data": text, "windows": 8, "length": 32, "menu": MENU}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """An MoE model in which expert 4 has a large output, and V matters far more than Q and K."""

    def plant(tensors):
        tensors[f"{EXPERTS}.4.down_proj.weight"] *= 8
        tensors["model.layers.0.self_attn.q_norm.weight"] *= 0.4

    folder = tmp_path_factory.mktemp("planted")
    plain = write_model(folder / "plain", "qwen3_moe", num_experts=6, num_hidden_layers=1)
    return edited_copy(plain, folder / "model", plant)


def split_units(result):
    return [unit for unit, scheme in result.schemes.items() if "+" in scheme]


def shard_weights(folder, result):
    """Return each shard's weight under the recipe, which must be what the solver picked."""
    model = Model(folder)
    resolver = model.resolver(load_recipe(result.recipe), parse_target("sm80"))
    resolved, picked = model.outline().resolve(resolver), result._problem.resolved(result._picks)
    assert not resolver.usage.unused()
    for unit, plans in resolved.items():
        assert [(p.weight, p.input) for p in plans] == [(p.weight, p.input) for p in picked[unit]]
    assert model.outline().bits(resolved) == result.bits
    return {p.shard.name: p.weight for plans in resolved.values() for p in plans}


def test_a_sensitive_expert_gets_more_bits_and_the_plan_measures_better(planted, common):
    split, whole = (plan(planted, bits=5, recipe={"fused": fused}, **common) for fused in (None, "promote"))
    weights = shard_weights(planted, split)
    for leaf in ("gate_proj", "down_proj"):
        bits = [weights[f"{EXPERTS}.{number}.{leaf}"].element.bits for number in range(6)]
        assert bits[4] == max(bits) > statistics.median(bits)
    assert all(weights[f"{EXPERTS}.{n}.gate_proj"] == weights[f"{EXPERTS}.{n}.up_proj"] for n in range(6))
    assert split.bits <= 5 and split.recipe["fused"] == "split"
    assert any("the experts of 1 layer" in line and "--portable" in line for line in split.summary)
    assert not split_units(whole) and whole.recipe["fused"] == "promote"
    del common["menu"]
    measured = evaluate(planted, split.recipe, **common).kl
    assert measured < 0.9 * evaluate(planted, whole.recipe, **common).kl
    assert split.predicted_kl < whole.predicted_kl


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "gemma4"])
def test_the_recipe_resolves_to_the_picks_in_the_planner_and_in_the_engine(name, common, tmp_path):
    folder = write_popular(tmp_path, name)
    result = plan(folder, bits=5, **common)
    assert split_units(result) and shard_weights(folder, result)
    explained = explain(folder, result.recipe, target="sm80")
    assert not explained.unused_rules
    served = {}
    for layer in explained.layers:
        served.setdefault(layer.name, set()).add(layer.weight)
    qkv = [unit for unit in result.schemes if unit.endswith("qkv_proj")]
    assert [schemes for unit, schemes in served.items() if unit.endswith("qkv_proj")] == [
        set(result.schemes[unit].split("+")) for unit in qkv
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": {"fused": "error"}},
        {"recipe": {"kernel": "triton"}},
        {"recipe": {"dynamic": {"+:.*q_proj": "int3_g32", "+:.*k_proj": "int8_g32"}}},
        {"portable": True},
        {"menu": "int4_g32,fp8_channel,none"},
        {"bits": None, "speedup": 1},
    ],
    ids=str,
)
def test_nothing_is_split_where_that_is_forbidden_or_slow(options, planted, common):
    result = plan(planted, **{"bits": 6} | common | options)
    assert not split_units(result) and result.recipe.get("fused") != "split"
    assert shard_weights(planted, result)


def test_a_tensor_that_is_fused_on_disk_keeps_one_scheme(common, tmp_path):
    assert not split_units(plan(write_model(tmp_path, "phi3"), bits=5, **common))


def test_a_portable_plan_says_what_it_costs(planted, common, tmp_path):
    common |= {"menu": None, "scores": tmp_path / "scores.json"}
    portable = plan(planted, bits=5, portable=True, **common)
    saved = common["scores"].read_bytes()
    free = plan(planted, bits=5, **common)
    assert common["scores"].read_bytes() == saved
    excess = portable.predicted_kl / free.predicted_kl - 1
    line = f"--portable costs {excess:.1%} more predicted KL: without it, the plan has {free.predicted_kl:.3g}"
    assert excess > 0.1 and line in portable.summary
    portable, free = (plan(planted, max_kl=free.predicted_kl, portable=one, **common) for one in (True, False))
    assert any(line.startswith(f"--portable costs {portable.bits - free.bits:.3f} bits") for line in portable.summary)


def test_the_releases_scores_plan_whole_units_with_no_new_scores(tmp_path):
    scores, said = Path(shutil.copy(RELEASED / "scores.json", tmp_path)), []
    options = {"data": RELEASED / "text.txt", "windows": 2, "length": 32, "target": "sm80", "scores": scores}
    result = plan(RELEASED / "model", bits=6.5, menu="int4_g32,int8_channel", say=said.append, **options)
    assert not split_units(result) and any("for whole layers" in line for line in said)
    assert scores.read_bytes() == (RELEASED / "scores.json").read_bytes()


def test_scores_of_the_releases_default_menu_need_none_for_2_bits(dense, common, tmp_path):
    common |= {"menu": None, "scores": tmp_path / "scores.json"}
    plan(dense, bits=5, **common)
    saved = json.loads(common["scores"].read_text())
    del saved["part_shares"], saved["checksum"], saved["version"]
    saved["damage"] = {unit: {k: v for k, v in own.items() if "int2" not in k} for unit, own in saved["damage"].items()}
    common["scores"].write_text(old := json.dumps({"version": 1, "checksum": json_digest(saved)} | saved))
    assert plan(dense, bits=3.5, **common).bits <= 3.5 and common["scores"].read_text() == old
    assert "int2" in plan(dense, bits=2.8, **common).text


def test_gptq_takes_more_samples_and_still_accepts_a_file_with_the_usual_number(dense, text, tmp_path):
    options = {"bits": 5, "menu": "int4_g32", "data": text, "length": 8, "target": "sm80"}
    assert "on 32 x 8 tokens" in plan(dense, rounding="gptq", **options).text
    assert "on 8 x 8 tokens" in plan(dense, scores=tmp_path / "scores", **options).text
    assert "on 8 x 8 tokens" in plan(dense, rounding="gptq", scores=tmp_path / "scores", **options).text
    (tmp_path / "short.txt").write_text(text.read_text()[:100])
    assert "on 8 x 8 tokens" in plan(dense, rounding="gptq", **options | {"data": tmp_path / "short.txt"}).text


def mixes_of(sensitivities):
    bits = np.arange(2, 9)[:, None]
    damage, sizes = np.array(sensitivities) * 4.0**-bits, bits.repeat(len(sensitivities), 1)
    return best_mixes(damage, sizes, np.column_stack([sizes.sum(1), damage.sum(1)])), damage, sizes


def test_parts_that_are_nearly_alike_are_not_split_and_many_take_few_schemes():
    assert not mixes_of([1, 1.1, 0.95])[0]
    assert max(len(set(mix)) for mix in mixes_of(np.geomspace(1, 1e5, 256))[0]) == MAX_SCHEMES


def test_no_other_mix_of_a_size_does_less_damage():
    mixes, damage, sizes = mixes_of([1, 5, 40])
    assert len(mixes) > 5
    for mix, other in itertools.product(mixes, itertools.product(range(7), repeat=3)):
        if sizes[other, range(3)].sum() <= sizes[mix, range(3)].sum():
            assert damage[other, range(3)].sum() >= damage[mix, range(3)].sum()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["planted", "mxfp4"])
def test_a_split_plan_is_exported_and_served(source, planted, common, tmp_path):
    folder, options = (planted, {"bits": 5}) if source == "planted" else (write_gpt_oss(tmp_path)[0], {"bits": 4.1})
    result = plan(folder, requantize=True, **options, **common | {"menu": f"int2_g32,{MENU}"})
    assert {unit.rpartition(".")[2] for unit in split_units(result)} >= {"qkv_proj", "gate_up_proj"}
    export = quantize(folder, result.recipe, tmp_path / "out", target="sm80")
    assert export.bits == result.bits and served_error(export.folder) < SERVED_TOLERANCE
    if source == "mxfp4":
        assert "mxfp4" in {name_of(weight) for weight in shard_weights(folder, result).values()}
