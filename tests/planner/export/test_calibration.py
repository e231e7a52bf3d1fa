"""GPTQ on whole models: its efforts, and statistics that cannot be used."""

import pytest
import torch
from safetensors.torch import load_file

from tests.planner.export.test_export import distance, held_out_error
from tests.support.mixedq import edited_copy
from tests.support.models import write_model
from tests.support.popular import write_popular
from vllm_mixedq import plan, quantize
from vllm_mixedq.errors import MixedqError
from vllm_mixedq.planner.export.calibration import expert_fit
from vllm_mixedq.planner.export.calibration.statistics import InputSums
from vllm_mixedq.planner.model.forward import start_batches
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.scoring.gradients import GradientSweep

RECIPE = {"weight": "int4_g32", "rounding": "gptq"}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("small"), "llama", num_hidden_layers=2)


def assert_no_worse_than_nearest(source, export, warning):
    assert any(warning in text for text in export.warnings), export.warnings
    assert all(tensor.float().isfinite().all() for tensor in load_file(export.folder / "model.safetensors").values())
    assert held_out_error(source, export.folder) <= held_out_error(source, source, "int4_g32")


def test_more_effort_gives_less_error_on_the_same_text(small, text, tmp_path):
    fast, normal = (
        quantize(small, RECIPE, tmp_path / effort, effort=effort, data=text, windows=32, length=64)
        for effort in ("fast", "normal")
    )
    assert not fast.warnings and not normal.warnings
    assert held_out_error(small, normal.folder) < 0.97 * held_out_error(small, fast.folder)
    assert "--effort normal" in (normal.folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("recipe", "effort", "words"), [(RECIPE, "bets", "Did you mean 'best'"), ("int4_g32", "best", "--rounding gptq")]
)
def test_an_effort_that_means_nothing_is_refused(small, tmp_path, recipe, effort, words):
    with pytest.raises(MixedqError, match=words):
        quantize(small, recipe, tmp_path / "out", effort=effort)


def test_very_little_text(small, tmp_path):
    (tmp_path / "tiny.txt").write_text("Hello there.")
    export = quantize(small, RECIPE, tmp_path / "out", data=tmp_path / "tiny.txt")
    assert_no_worse_than_nearest(small, export, "is singular")


def test_a_layer_whose_input_and_gradients_are_zero(small, text, tmp_path):
    def silence(tensors):
        for leaf in ("up_proj", "down_proj"):
            tensors[f"model.layers.0.mlp.{leaf}.weight"].zero_()

    source = edited_copy(small, tmp_path / "source", silence)
    export = quantize(source, RECIPE, tmp_path / "out", data=text, windows=8, length=64)
    assert_no_worse_than_nearest(source, export, "the Hessian of 1 matrix, such as 'model.layers.0.mlp.down_proj'")
    assert any("the Fisher matrix of" in text for text in export.warnings)


@pytest.mark.parametrize("exponent", [66, 70])
def test_a_hessian_that_overflows(small, text, tmp_path, exponent):
    def rescale(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"].mul_(2.0**exponent)
        tensors["model.layers.1.mlp.down_proj.weight"].mul_(2.0**-exponent)

    source = edited_copy(small, tmp_path / "source", rescale)
    export = quantize(source, RECIPE, tmp_path / "out", data=text, windows=8, length=64)
    assert_no_worse_than_nearest(source, export, "is not finite, so")
    planned = plan(
        source, bits=7.8, menu="int4_g32,int8_g32", rounding="gptq", data=text, windows=2, length=32, measure=False
    )
    assert planned.schemes["model.layers.1.mlp.down_proj"] == "int8_g32" and planned.warnings


def test_the_callers_modes_are_left_as_they_were(small, text, tmp_path):
    options = {"data": text, "windows": 2, "length": 32}
    usual = quantize(small, RECIPE, tmp_path / "usual", **options)
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        with torch.inference_mode():
            other = quantize(small, RECIPE, tmp_path / "other", **options)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
    assert (usual.folder / "model.safetensors").read_bytes() == (other.folder / "model.safetensors").read_bytes()


def test_batches_share_their_masks(tmp_path):
    model = Model(write_popular(tmp_path, "gpt_oss"))
    first, second, shorter = start_batches(model, torch.arange(40).view(5, 8), 16)
    masks = [batch.calls[0][1]["attention_mask"] for batch in (first, second, shorter)]
    assert masks[0] is masks[1] and len(masks[2]) == 1


def test_gradients_that_are_not_finite(small, text, tmp_path, monkeypatch):
    monkeypatch.setattr(GradientSweep, "_probe", lambda self, hidden, seed: torch.full_like(hidden, torch.inf))
    export = quantize(small, RECIPE, tmp_path / "out", data=text, windows=8, length=64)
    assert_no_worse_than_nearest(small, export, "the Fisher matrix of 14 matrices")


def test_without_fold_only_the_matrices_change(small, text, tmp_path):
    """So an adapter that was trained on the base model reads and writes the same activations."""
    export = quantize(small, RECIPE | {"weight": "int8_g32"}, tmp_path / "out", data=text, windows=8, length=64)
    before, after = load_file(f"{small}/model.safetensors"), load_file(export.folder / "model.safetensors")
    assert all(after[name].equal(tensor) for name, tensor in before.items() if "_proj" not in name)
    base, rounded = Model(small), Model(export.folder)
    for matrix, its_copy in zip(base.stored, rounded.stored, strict=True):
        assert distance(rounded.read(its_copy).float(), base.read(matrix).float()) < 0.02


def test_experts_are_refitted(tmp_path, text, monkeypatch):
    """Every token takes every expert, so that no route changes. Experts at 8 bits can only undo attention's error."""
    source = write_model(
        tmp_path / "source", "granitemoe", num_hidden_layers=1, num_local_experts=2, num_experts_per_tok=2
    )
    recipe = {"weight": "int8_g32", "rounding": "gptq", "dynamic": {"+:.*self_attn": {"weight": "int3_g32"}}}

    class NoRefit(InputSums):
        def refit(self, factored):
            return None

    options = {"data": text, "windows": 60, "length": 128, "effort": "fast"}
    refitted = quantize(source, recipe, tmp_path / "refitted", **options)
    monkeypatch.setattr(expert_fit, "InputSums", NoRefit)
    plain = quantize(source, recipe, tmp_path / "plain", **options)
    assert held_out_error(source, refitted.folder) < 0.98 * held_out_error(source, plain.folder)
