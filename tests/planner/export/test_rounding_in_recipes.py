"""A recipe's rounding is the one that ships, and the export says which that was."""

import pytest
import torch
from safetensors.torch import load_file

from vllm_mixedq import evaluate, plan, quantize
from vllm_mixedq.planner.export import run


@pytest.fixture
def samples(text):
    return {"data": text, "windows": 4, "length": 32}


def tensors_of(export):
    return load_file(export.folder / "model.safetensors")


def test_a_gptq_plan_is_exported_with_gptq_unless_a_flag_says_otherwise(dense, tmp_path, samples):
    path = tmp_path / "plan.yaml"
    plan(dense, bits=4.5, rounding="gptq", **samples).save(path)
    unasked, asked = (quantize(dense, path, tmp_path / str(r), rounding=r, **samples) for r in (None, "gptq"))
    torch.testing.assert_close(tensors_of(unasked), tensors_of(asked), rtol=0, atol=0)
    copy = (quantize(dense, path, tmp_path / "rtn", rounding="rtn").folder / "mixedq_recipe.yaml").read_text()
    assert "with rounding rtn." in copy and "predicted KL" not in copy
    clipped = evaluate(dense, path, **samples)
    assert "rounded with `clip`" in clipped.warnings[0]
    assert evaluate(unasked.folder, base=dense, **samples).kl < clipped.kl


def test_a_rule_can_have_another_rounding(dense, tmp_path, samples):
    recipe = {"weight": "int4_g32", "rounding": "gptq", "dynamic": {"+:.*o_proj": {"rounding": "rtn"}}}
    mixed = tensors_of(quantize(dense, recipe, tmp_path / "mixed", **samples))
    plain = tensors_of(quantize(dense, "int4_g32", tmp_path / "plain"))
    same = {name.split(".")[-2] for name in plain if "packed" in name and torch.equal(mixed[name], plain[name])}
    assert same == {"o_proj"}


def test_a_plan_that_has_gptq_only_in_a_comment_is_warned_of(dense, tmp_path):
    path = tmp_path / "plan.yaml"
    path.write_text("# planned for `mixedq quantize --rounding gptq`: rounded at load, it does worse\nbits: 4\n")
    assert "Add `rounding: gptq`" in quantize(dense, path, tmp_path / "out").warnings[0]


def test_warnings_about_rules_come_before_the_work_and_once(dense, tmp_path, monkeypatch):
    said, write_layers = [], run.write_layers
    monkeypatch.setattr(run, "write_layers", lambda *a, **k: (said.append("work"), write_layers(*a, **k)))
    quantize(dense, {"weight": "int4_g32", "ignore": ["atention"]}, tmp_path / "out", say=said.append)
    assert ["matches no layer" in line for line in said] == [True] + [False] * (len(said) - 1) and said[-1] == "work"


def test_fold_says_when_it_does_nothing(dense, tmp_path, samples):
    for weight, is_warned in (("int4_g32", False), ("fp8_channel", True)):
        export = quantize(dense, weight, tmp_path / weight, rounding="gptq", fold=True, **samples)
        assert any("--fold did nothing" in warning for warning in export.warnings) == is_warned


def test_eval_writes_its_kl_into_the_card(mixedq, dense, text, tmp_path):
    folder = quantize(dense, "int4_g32", tmp_path / "out").folder
    flags = "--data", text, "--windows", 2, "--length", 32, "--update-card"
    code, out, _ = mixedq("eval", folder, "--base", dense, *flags)
    assert code == 0 and f"| {out.split()[1]} ±" in (folder / "README.md").read_text()
    assert "no --recipe" in mixedq("eval", folder, "--recipe", "int3_g32", *flags)[2]
