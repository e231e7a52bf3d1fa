"""add-a-format.md and add-a-scheme.md work as written: their code blocks are applied to a copy of the package."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.how_to import code_blocks, commands, follow, run_python

FORMAT_PAGE, SCHEME_PAGE = "add-a-format.md", "add-a-scheme.md"
UP = "model.layers.0.mlp.up_proj"


def explained(checkout, page, config, *fields):
    (checkout / "config.json").write_text(config)
    program = "from vllm_mixedq.cli.main import main; main()"
    report = json.loads(run_python(checkout, "-c", program, *commands(page, MODEL=checkout, OUTPUT="")[0]))
    return [tuple(layer[field] for field in fields) for layer in report["layers"]]


def test_two_files_add_a_format(tmp_path):
    assert follow(tmp_path, FORMAT_PAGE) == {"checkpoints/formats/toy.py", "checkpoints/formats/__init__.py"}
    (config,) = code_blocks(FORMAT_PAGE, "json")
    assert explained(tmp_path, FORMAT_PAGE, config, "stored") == [("int8_channel",), ("none",)]


def test_four_files_add_a_scheme_that_runs_on_a_kernel_of_vllms(tmp_path):
    families = "engine/kernels/stock/families"
    touched = {"schemes/named.py", "schemes/vllm_kernels.py", f"{families}/toy.py", f"{families}/__init__.py"}
    assert follow(tmp_path, SCHEME_PAGE) == touched
    assert explained(tmp_path, SCHEME_PAGE, "{}", "weight", "kernel") == [("toyfp4", "marlin")]


@pytest.mark.slow
def test_the_toy_format_and_the_toy_scheme_load_real_values(tmp_path):
    """One process does both, since importing vLLM takes most of the time."""
    follow(tmp_path, FORMAT_PAGE, SCHEME_PAGE)
    assert "both toys hold their values" in run_python(tmp_path, __file__)


def check_the_format(model):
    import torch

    from tests.support.mixedq import edited_copy, held_weights, serve

    expected = {}

    def quantize(tensors):
        for module in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
            if not module.endswith("down_proj"):
                weight = tensors.pop(f"{module}.weight")
                scales = tensors[f"{module}.qscale"] = weight.abs().amax(1, keepdim=True) / 120
                codes = tensors[f"{module}.qdata"] = (weight.float() / scales).round().to(torch.int8)
                expected[module] = codes * scales.float()

    (settings,) = map(json.loads, code_blocks(FORMAT_PAGE, "json"))
    with serve(edited_copy(model, Path("toy"), quantize, lambda config: config.update(settings))) as llm:
        torch.testing.assert_close(held_weights(llm)[0], expected, rtol=0, atol=0)


def check_the_scheme(model):
    import torch
    from safetensors.torch import load_file

    from tests.support.mixedq import held_weights, serve
    from vllm_mixedq.cli.main import main
    from vllm_mixedq.engine.kernels.stock.families import linear_family_of
    from vllm_mixedq.kernels.autotune.case import GemmCase
    from vllm_mixedq.kernels.quantize import quantize
    from vllm_mixedq.schemes.names import parse_weight
    from vllm_mixedq.schemes.targets import gpu

    def decoded(packed, exponents, group):
        codes = torch.stack([packed & 15, packed >> 4], dim=2).flatten(1).long()
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7]
        return magnitudes * (1 - 2 * (codes >> 3)) * 2 ** (exponents.float() - 127).repeat_interleave(group, dim=1)

    sys.argv[1:] = commands(SCHEME_PAGE, MODEL=model, OUTPUT="exported")[1]
    with pytest.raises(SystemExit, match="0"):
        main()
    original, exported = (load_file(f"{folder}/model.safetensors") for folder in (model, "exported"))
    weight = original[f"{UP}.weight"]
    values = decoded(exported[f"{UP}.weight_packed"], exported[f"{UP}.weight_scale"], group=64)
    assert 0.05 < (values - weight).norm() / weight.float().norm() < 0.2  # FP4 rounds by about an eighth
    with serve("exported") as llm:
        assert torch.equal(held_weights(llm)[0][UP], values)

    scheme, (rows, cols) = parse_weight("toyfp4"), weight.shape
    case = GemmCase(weight=scheme, input=None, target=gpu(80), dtype=weight.dtype, rows=rows, cols=cols, block=(1, 64))
    for_vllm = linear_family_of(case).tensors(quantize(weight, scheme), None)
    assert torch.equal(decoded(for_vllm["weight"], for_vllm["weight_scale"], group=32), values)


if __name__ == "__main__":
    from tests.support.models import write_model

    source = write_model("model", num_hidden_layers=1)
    check_the_format(source)
    check_the_scheme(source)
    print("both toys hold their values")
