"""Holds `portability.py` to stock vLLM's own config and `create_weights`. `test_portability.py` runs this file."""

# ruff: noqa: E402
import os
import re
from collections import Counter

import pytest
import torch

from tests.support.pretend_gpu import fake_cuda_tensors, pretend

pretend(int(os.environ["PRETEND_SM"]))

from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.support.models import write_model
from vllm_mixedq import quantize
from vllm_mixedq.engine.compat.single_rank import single_rank

EVEN = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
SHAPES = {
    "even": ("qwen3", EVEN),
    "ragged": ("qwen3", EVEN | {"hidden_size": 192, "intermediate_size": 320}),
    "tied": ("qwen3", EVEN | {"tie_word_embeddings": True}),
    "experts": ("qwen3_moe", EVEN),
    "ragged experts": ("qwen3_moe", EVEN | {"moe_intermediate_size": 192}),
}
WEIGHTS = ["int4_g128", "int4_g32_zp", "int3_g64", "int6_g32_zp", "int8_channel", "int4_g16", "int8_tensor"]
WEIGHTS += ["fp8_block", "fp8_channel", "fp8_tensor", "fp8_g32", "mxfp8", "mxfp4", "nvfp4"]
PAIRS = [("fp8_block", "none"), ("fp8_channel", "none"), ("fp8_tensor", "fp8_static"), ("fp8_channel", "fp8_static")]
PAIRS += [("int8_channel", "int8_token"), ("int4_g128", "int8_token"), ("int3_g64", "fp8_token"), ("nvfp4", "nvfp4")]
RECIPES = [{"weight": weight} for weight in WEIGHTS] + [{"weight": weight, "input": input} for weight, input in PAIRS]
CASES = [(shape, recipe) for shape in ("even", "experts") for recipe in RECIPES]
CASES += [(s, {"weight": w}) for s in ("ragged", "ragged experts") for w in ("int4_g128", "int5_g64", "fp8_block")]
CASES += [
    (shape, {"weight": "int4_g64", "fused": "split", "dynamic": {f"+:.*{names}": {"weight": weight}}})
    for shape, names, weight in [
        ("even", "v_proj", "int8_g64"),
        ("even", "down_proj", "fp8_channel"),
        ("even", "(embed_tokens|lm_head)", "int8_g64"),
        ("even", "embed_tokens", "fp8_channel"),
        ("tied", "lm_head", "int8_g64"),
        ("tied", "(embed_tokens|lm_head)", "int8_g64"),
        ("experts", "down_proj", "int8_g64"),
    ]
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: write_model(tmp_path_factory.mktemp("m"), kind, **shape) for name, (kind, shape) in SHAPES.items()}
    with single_rank():
        yield folders


def build_in_stock_vllm(folder):
    config = EngineArgs(model=str(folder), skip_tokenizer_init=True, dtype=torch.bfloat16).create_engine_config()
    assert config.quant_config.get_name() == "compressed-tensors"
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), fake_cuda_tensors():
        return dict(initialize_model(config).named_parameters())


@pytest.mark.parametrize(("shape", "recipe"), CASES, ids=str)
def test_stock_vllm_refuses_what_is_named_and_nothing_else(models, text, tmp_path, shape, recipe):
    is_static = recipe.get("input") in ("fp8_static", "nvfp4")
    calibration = {"data": text, "windows": 1, "length": 16} if is_static else {}
    result = quantize(models[shape], recipe, tmp_path / "out", **calibration)
    try:
        slots = build_in_stock_vllm(result.folder)
    except (ValueError, RuntimeError, AssertionError, AttributeError) as refusal:
        assert result.stock_refuses, repr(refusal)
        return
    # It gives a fused layer its first shard's scheme, and fails only as the others load.
    sizes = Counter()
    for name, tensor in load_file(result.folder / "model.safetensors").items():
        if ".o_proj." in name or re.search(r"\.[qkv]_proj\.weight(_packed)?$", name):
            sizes[re.sub(r"[qkv]_proj", "qkv_proj", name)] += tensor.numel()
    assert ({name: slots[name].numel() for name in sizes} == sizes) != bool(result.stock_refuses)
