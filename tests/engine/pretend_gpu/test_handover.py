"""Stock vLLM is the floor: what we cannot match goes to its own methods, and the models that it serves all load."""

from pathlib import Path

import pytest

from tests.support import published
from tests.support.nested import check_on_pretend_gpu
from vllm_mixedq import RecipeError, UnsupportedError, explain
from vllm_mixedq.cli.explain_text import render

AS_SM90 = sorted(Path(__file__).parent.glob("*_as_sm90.py"))
DOWN = "model.layers.0.mlp.down_proj"
UNKNOWN = {"quant_method": "next-years"}


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("file", AS_SM90, ids=lambda file: file.stem)
def test_on_a_pretend_h100(file):
    check_on_pretend_gpu(90, file, together_with=AS_SM90)


def test_a_format_that_only_stock_reads_is_explained_for_a_gpu_and_refused_for_the_cpu(tmp_path):
    folder = published.write_config(tmp_path, "Qwen3ForCausalLM", UNKNOWN)
    (layer,) = explain(folder, target="sm90", layers=[DOWN]).layers
    assert (layer.stored, layer.kernel, layer.why_stock) == (
        "next-years",
        "stock",
        "mixedq has no reader for that format",
    )
    assert "stock's method in 8 layers: mixedq has no reader" in render(explain(folder, target="sm90"))
    with pytest.raises(UnsupportedError, match="Serve it as stored on a GPU"):
        explain(folder, target="cpu", layers=[DOWN])
    with pytest.raises(RecipeError, match=r"only stock vLLM's own method can load.*Add the layer to `ignore`"):
        explain(folder, "int4_g128", target="sm90", layers=[DOWN])


def test_every_stored_layer_of_a_hand_tuned_model_is_explained_as_stocks(tmp_path):
    folder = published.write_config(tmp_path, "Qwen3_5MoeForConditionalGeneration", published.FP8_BLOCK)
    layers = [layer for layer in explain(folder, target="sm90").layers if layer.stored != "none"]
    assert len(layers) == 12 and {layer.kernel for layer in layers} == {"stock"}


@pytest.mark.parametrize(
    ("target", "recipe", "line"),
    [
        ("sm100", None, "`weight: fp8_block_ue8m0`"),
        ("sm90", {"kernel": "triton"}, "`kernel: auto` brings it back"),
        ("sm90", {"weight": "int6_g48"}, "`weight: stored` brings it back"),
        ("sm90", {"weight": "int3_g64", "input": "int8_token"}, "`input: auto` brings it back"),
        ("sm90", None, None),
    ],
)
def test_the_line_that_brings_stocks_kernel_back_is_named(tmp_path, target, recipe, line):
    folder = published.write_config(tmp_path, "Qwen3ForCausalLM", published.FP8_BLOCK)
    warnings = explain(folder, recipe, target=target).warnings
    assert [line in warning and "8 layers" in warning for warning in warnings] == [True] * bool(line)


@pytest.mark.parametrize(("target", "is_said"), [("sm89", True), ("sm90", False)])
def test_explain_says_when_the_default_kernel_keeps_activations_in_16_bits(tmp_path, target, is_said):
    folder = published.write_config(tmp_path, "Qwen3ForCausalLM", published.FP8_BLOCK)
    (layer,) = explain(folder, target=target, layers=[DOWN]).layers
    assert layer.input == "fp8_g128" and ("keeps the activations in 16 bits" in layer.why[-1]) == is_said
