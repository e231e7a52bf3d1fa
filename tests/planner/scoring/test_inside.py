"""2 bits are scored again inside a quantized model, if a plan wants them."""

import json

import pytest

from vllm_mixedq import plan
from vllm_mixedq.planner.scoring import run


@pytest.mark.parametrize(("rounding", "key"), [("clip", "int2_g32 clip"), ("gptq", "int2_g32 gptq-fisher")])
def test_2_bits_keep_the_worse_of_their_two_scores(dense, text, tmp_path, monkeypatch, rounding, key):
    path = tmp_path / "scores.json"
    options = {"menu": "int2_g32,int3_g32,int8_g32", "rounding": rounding, "target": "sm80", "measure": False}
    options |= {"data": text, "windows": 4, "length": 32, "scores": path}

    plan(dense, bits=8.4, **options)
    before = json.loads(path.read_text())["damage"]
    assert not any(name.endswith("inside") for scores in before.values() for name in scores)

    narrow = plan(dense, bits=3, **options)
    after = json.loads(path.read_text())["damage"]
    wholes = [unit for unit in before if unit.endswith(("o_proj", "down_proj"))]
    for unit in wholes:
        usual, inside = before[unit][key], after[unit][f"{key} inside"]
        assert after[unit] == before[unit] | {key: pytest.approx(max(usual, inside)), f"{key} inside": inside}
    # The model is another, and the weights that are rounded are the same.
    ratios = [after[unit][f"{key} inside"] / before[unit][key] for unit in wholes]
    assert ratios != pytest.approx([1] * len(ratios), rel=0.01) and 0.4 < min(ratios) < max(ratios) < 2.5

    monkeypatch.setattr(run, "score", pytest.fail)
    assert plan(dense, bits=3, **options).text == narrow.text
