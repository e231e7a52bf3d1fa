import re
from unittest import mock

import pytest
import torch

from tests.support.mixedq import as_fp8_checkpoint, edited_copy
from vllm_mixedq import compare, evaluate
from vllm_mixedq.planner.evaluation import by_layer
from vllm_mixedq.planner.model.layerwise import Model

SIZES = {"windows": 16, "length": 24, "target": "sm90"}
# The estimate has the noise of one probe for each sample. Leaving out the activations' error would halve it.
TOLERANCE = 0.2


def only(pattern, **settings):
    return {"weight": "none", "dynamic": {f"+:{pattern}": settings}}


def estimates(result):
    return {layer.name: layer.kl for layer in result.by_layer}


def test_each_estimate_is_the_kl_of_quantizing_that_part_alone(dense, text, monkeypatch):
    monkeypatch.setattr(by_layer, "TOKENS_PER_SWEEP", 10 * 24)
    rules = {
        "model.layers.0.self_attn.qkv_proj": (r".*\.0\..*[qkv]_proj", {"weight": "int5_g32"}),
        "model.layers.1.mlp.down_proj": (r".*\.1\..*down_proj", {"weight": "fp8_channel", "input": "fp8_token"}),
        "model.layers.2.mlp.gate_up_proj": (r".*\.2\..*(gate|up)_proj", {"weight": "int4_g32"}),
        "model.embed_tokens": (".*embed_tokens", {"weight": "int8_channel"}),
        "lm_head": ("lm_head", {"weight": "int4_g32"}),
    }
    cache = {"weight": "none", "kv_cache": {"default": "none", "1": "fp8"}}
    alone = {name: only(pattern, **settings) for name, (pattern, settings) in rules.items()}
    alone["layer 1: KV cache"] = cache
    together = cache | {"dynamic": {f"+:{pattern}": settings for pattern, settings in rules.values()}}
    rows = compare(dense, alone.values(), baseline=None, data=text, **SIZES).rows
    result = evaluate(dense, together, data=text, by_layer=True, **SIZES)
    assert estimates(result) == pytest.approx({n: row.kl for n, row in zip(alone, rows, strict=True)}, rel=TOLERANCE)
    assert [layer.kl for layer in result.by_layer] == sorted(estimates(result).values(), reverse=True)


def test_it_holds_for_experts(sparse, text):
    result = evaluate(sparse, only(r".*\.1\..*experts.*", weight="int4_g32"), data=text, by_layer=True, **SIZES)
    assert [layer.layer_idx for layer in result.by_layer] == [1, 1]
    assert sum(estimates(result).values()) == pytest.approx(result.kl, rel=TOLERANCE)


def test_a_checkpoint_scores_as_its_recipe_in_a_few_passes(dense, text, tmp_path):
    stored = as_fp8_checkpoint(dense, tmp_path / "fp8", block=(128, 128))
    with mock.patch.object(Model, "advance", autospec=True, side_effect=Model.advance) as calls:
        rows = compare(stored, base=dense, baseline="fp8_block", data=text, by_layer=True, **SIZES).rows
    assert len(rows[0].by_layer) == 3 * 4 and estimates(rows[0]) == pytest.approx(estimates(rows[1]), rel=0.02)
    # Three models forward, the base forward and backward, and the base and the checkpoint by whole layers.
    assert calls.call_count == 3 * 7


def test_a_layer_with_folded_scales_is_shown_whole(dense, text, tmp_path):
    def fold(tensors):
        factors = 2.0 ** (torch.arange(256) % 3 - 1)
        tensors["model.layers.0.post_attention_layernorm.weight"] /= factors[:128]
        for name in ("0.mlp.gate_proj", "0.mlp.up_proj", "1.mlp.down_proj"):
            weight = tensors[f"model.layers.{name}.weight"]
            weight *= factors[: weight.shape[1]]
        tensors["model.layers.1.mlp.up_proj.weight"] /= factors[:, None]

    folded = edited_copy(dense, tmp_path / "folded", fold)
    result = evaluate(folded, "int5_g32", base=dense, data=text, by_layer=True, **SIZES)
    assert {layer.layer_idx for layer in result.by_layer if layer.part == "whole layer"} == {0, 1}
    assert len(result.by_layer) == 2 + 4 and not result.warnings
    alone = evaluate(folded, only(r".*\.1\..*_proj", weight="int5_g32"), base=dense, data=text, **SIZES)
    assert estimates(result)["layer 1: whole layer"] == pytest.approx(alone.kl, rel=TOLERANCE)


def test_a_model_in_another_basis_gets_a_warning(dense, text, tmp_path):
    def negate(tensors):
        for name in filter(re.compile("embed|_proj|lm_head").search, tensors):
            tensors[name] *= -1

    negated = edited_copy(dense, tmp_path / "negated", negate)
    (warning,) = evaluate(negated, "int8_channel", base=dense, data=text, by_layer=True, **SIZES).warnings
    assert "do not rely on them" in warning
