import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from vllm_mixedq import MixedqError, evaluate, plan
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.planner.model import memory
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.memory import FreeMemory, MemoryNeeds, choose_placement
from vllm_mixedq.planner.scoring import run as scoring
from vllm_mixedq.planner.scoring import sensitivity
from vllm_mixedq.planner.scoring.data_free import is_picked_layer
from vllm_mixedq.planner.scoring.parts import shrunk
from vllm_mixedq.planner.scoring.scores import WeightChange, load_scores
from vllm_mixedq.schemes.names import parse_weight

GIB = 1 << 30


def scored(model, text, path, **arguments):
    settings = {"menu": "int4_g32,fp8_block", "target": "sm90", "windows": 4, "length": 16} | arguments
    plan(model, bits=6, data=text, scores=path, measure=False, **settings)
    return json.loads(Path(path).read_text())["damage"]


@pytest.mark.parametrize(
    ("model", "recipe"),
    [
        ("dense", {"weight": "int5_g32_zp"}),
        ("dense", {"weight": "int4_g64", "rounding": "clip", "hadamard": True}),
        ("dense", {"weight": "int8_channel", "input": "int8_token"}),
        ("dense", {"weight": "fp8_block"}),
        ("dense", {"weight": "nvfp4", "rounding": "mse"}),
        ("sparse", {"weight": "int5_g32_zp", "ignore": ["self_attn", "layers.0"]}),
    ],
)
def test_predicted_kl_is_near_measured(model, recipe, text, request):
    model, common = request.getfixturevalue(model), {"target": "sm90", "data": text, "windows": 16, "length": 32}
    planned = plan(model, bits=16, menu=recipe["weight"], recipe=recipe, **common)
    assert planned.predicted_kl == pytest.approx(evaluate(model, planned.recipe, **common).kl, rel=0.25)


def test_experts_scores_move_toward_their_mean_and_more_so_with_few_tokens():
    scores = shrunk([8, 8, 1, 3, 0], [1000, 4, 1000, 1000, 0])
    assert sum(scores) == pytest.approx(20) and scores[4] == 4
    assert 1 < scores[2] < scores[3] < scores[4] < scores[1] < scores[0] < 8
    assert shrunk([6, 2], [10**6, 10**6]) == pytest.approx([5.4, 2.6], rel=1e-4)


def test_each_of_q_k_and_v_is_predicted_near_its_measured_kl(dense, text):
    common = {"target": "sm90", "data": text, "windows": 16, "length": 32}
    scores = plan(dense, bits=16, menu="int5_g32_zp", **common)._problem.scores
    unit, change = "model.layers.0.self_attn", WeightChange(parse_weight("int5_g32_zp"), "rtn")
    predicted = scores.of_parts(f"{unit}.qkv_proj", [change], 3)
    assert predicted.sum() == pytest.approx(scores.of(f"{unit}.qkv_proj", {change: 1}))
    assert predicted.max() > 2 * predicted.min()
    for leaf, kl in zip("qkv", predicted, strict=True):
        recipe = {"weight": "none", "fused": "split", "dynamic": {f"+:{unit}.{leaf}_proj": "int5_g32_zp"}}
        assert kl == pytest.approx(evaluate(dense, recipe, **common).kl, rel=0.15)


def test_sampled_rows_stand_for_all():
    importance = torch.randn(1000, generator=torch.Generator().manual_seed(0)).mul(2).exp()
    rows, stands_for = sensitivity.sample_rows(importance, 50)
    assert len(rows.unique()) == 50
    assert stands_for[rows == importance.argmax()] == 1
    assert float(importance[rows] @ stands_for) == pytest.approx(float(importance.sum()), rel=1e-4)


def test_gptq_is_scored_by_part_and_the_releases_scores_for_it_are_kept_unread(sparse, text, tmp_path):
    path, options = tmp_path / "scores", {"menu": "int4_g32", "rounding": "gptq"}
    fresh = scored(sparse, text, path, **options)
    scores = load_scores(path)
    assert {len(shares["int4_g32 gptq-fisher"]) for shares in scores.part_shares.values()} == {3, 4}
    scores.sensitivity = {unit: {"int4_g32 gptq": 7.0} for unit, own in fresh.items() if own}
    scores.save(path)
    again = scored(sparse, text, path, **options)
    assert again == {unit: own | {"int4_g32 gptq": 7.0} for unit, own in fresh.items() if own}


@pytest.mark.parametrize("model", ["dense", "sparse"])
def test_every_memory_mode_gives_the_same_scores(model, text, tmp_path, request, monkeypatch):
    model = request.getfixturevalue(model)
    most_held, load = {}, Model.load

    def counting_load(self, *arguments):
        load(self, *arguments)
        most_held[mode] = max(most_held.get(mode, 0), len(self._devices))

    monkeypatch.setattr(Model, "load", counting_load)
    # With no GPUs, `multi_gpu` is given two devices that are both the CPU.
    monkeypatch.setattr(memory, "free_memory", lambda device: FreeMemory(GIB, [GIB, GIB]))
    results = []
    for mode in ("full", "multi_gpu", "low_memory", "offload"):
        results.append(scored(model, text, tmp_path / mode, memory=mode))
    assert all(result == results[0] for result in results)
    assert most_held["offload"] == most_held["low_memory"] == 1 < most_held["full"]
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(most_held)


@pytest.mark.parametrize(
    ("asked", "host", "cards", "mode", "why"),
    [
        ("auto", 40, [], "full", "needs 35.00 GiB, and 40.00 GiB can be used"),
        ("auto", 25, [], "low_memory", "as it is stored it needs 20.00 GiB"),
        ("auto", 18, [], "offload", "of the host's 18.00 GiB"),
        ("auto", 1, [40, 40], "full", "on the first GPU"),
        ("auto", 1, [24, 24], "multi_gpu", "24.00 GiB can be used"),
        ("auto", 18, [12, 12], "low_memory", "17.00 GiB of the host's"),
        ("multi_gpu", 1, [40], "full", "fewer than two GPUs"),
        ("multi_gpu", 1, [12, 12], "offload", "the GPUs together are too small"),
        ("offload", 99, [], "offload", "as asked"),
    ],
)
def test_the_mode_follows_free_memory(asked, host, cards, mode, why):
    needs = MemoryNeeds(outside=2 * GIB, layers=[GIB] * 32, working=GIB, as_stored=17 * GIB)
    layout = choose_placement(asked, needs, FreeMemory(host * GIB, [card * GIB for card in cards]), "cuda")
    assert layout.mode == mode
    assert why in layout.why
    if mode == "multi_gpu":
        numbers = [device.index for device in layout.devices]
        assert numbers == sorted(numbers)
        assert len(numbers) == 32
        assert numbers.count(0) + 3 <= 24 >= numbers.count(1) + 1


@pytest.mark.parametrize("zeroed_bytes", [0, 4096])
def test_a_stopped_run_resumes_with_the_same_scores(dense, text, tmp_path, monkeypatch, zeroed_bytes):
    whole = scored(dense, text, tmp_path / "whole")
    predict, layer_idxs = sensitivity.predict, []

    def interrupted(unit, *arguments):
        layer_idxs.append(unit.layer_idx)
        if len(layer_idxs) == 6:
            raise KeyboardInterrupt
        return predict(unit, *arguments)

    monkeypatch.setattr(scoring, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(sensitivity, "predict", interrupted)
    with pytest.raises(KeyboardInterrupt):
        scored(dense, text, tmp_path / "scores")
    assert not (tmp_path / "scores").exists()
    left = (tmp_path / "scores.resume").read_bytes()
    (tmp_path / "scores.resume").write_bytes(left[: len(left) - zeroed_bytes] + bytes(zeroed_bytes))
    assert scored(dense, text, tmp_path / "scores") == whole
    assert layer_idxs[6:] == [2] * (4 if zeroed_bytes else 0) + [1] * 4 + [0] * 4
    assert not (tmp_path / "scores.resume").exists()


def test_a_wider_menu_adds_to_saved_scores(dense, text, tmp_path):
    scored(dense, text, tmp_path / "grown", menu="int4_g32")
    assert scored(dense, text, tmp_path / "grown") == scored(dense, text, tmp_path / "at once")


@pytest.mark.parametrize("strategy", ["snr", "snr_relative", "iqe", "iqe_relative"])
def test_data_free_scores_follow_their_formulas(strategy, dense, tmp_path):
    plan(dense, bits=5, menu="int4_g32", strategy=strategy, scores=tmp_path / "scores")
    damage = json.loads((tmp_path / "scores").read_text())["damage"]["model.layers.1.self_attn.qkv_proj"]
    tensors = load_file(f"{dense}/model.safetensors")
    weight = torch.cat([tensors[f"model.layers.1.self_attn.{shard}_proj.weight"] for shard in "qkv"]).float()

    def noise(name):
        squares = (dequantize(quantize(weight, parse_weight(name))) - weight).square()
        return squares.mean(1).max() if strategy.startswith("iqe") else squares.sum() / weight.square().sum()

    expected = noise("int4_g32") / (noise("int8_g128") if strategy.endswith("relative") else 1)
    assert damage["int4_g32 rtn"] == pytest.approx(weight.numel() * float(expected), rel=0.05)


def test_a_model_that_does_not_fit_is_not_loaded_to_write_text(dense, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: FreeMemory(1000))
    with pytest.raises(MixedqError, match="Give a file of text as --data"):
        plan(dense, bits=5, length=9)


def test_k_quant_picks_llama_cpps_layers(dense):
    assert [n for n in range(32) if is_picked_layer(n, 32)] == [
        0,
        1,
        2,
        3,
        6,
        9,
        12,
        15,
        18,
        21,
        24,
        27,
        28,
        29,
        30,
        31,
    ]
    schemes = plan(dense, bits=4.67, menu="int4_g32,int6_g32", strategy="k_quant_down", target="sm80").schemes
    assert [unit for unit, scheme in schemes.items() if scheme == "int6_g32"] == ["model.layers.2.mlp.down_proj"]
