"""mixedq's defaults against stock vLLM's own. `test_cuda_platform.py` runs this file for each PRETEND_SM."""

# ruff: noqa: E402
import os
import pickle
from unittest import mock

import pytest
import torch

from tests.support.pretend_gpu import OpRecorder, pretend

SM = int(os.environ["PRETEND_SM"])
pretend(SM)

from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fusion.fused_act_quant import maybe_fused_act_quant
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, get_input_quant_key
from vllm.model_executor.layers.quantization.utils.nvfp4_utils import nvfp4_weight_padding_bytes
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym, kNvfp4Dynamic

from tests.support.pretend_engine import config_for, pretend_autotune
from tests.support.pretend_experts import HIDDEN, TOKENS, check_reload
from tests.support.pretend_stock import (
    built,
    compressed_tensors,
    kernel_class_of,
    linear_kernel_of,
    stock_config,
    write_config,
)
from vllm_mixedq import explain
from vllm_mixedq.engine.kernels import selector
from vllm_mixedq.engine.methods.base import QuantizedMethod
from vllm_mixedq.kernels.autotune.choice import DispatchTable
from vllm_mixedq.kernels.autotune.selection import Selection

pytestmark = pytest.mark.skipif(SM not in (80, 89, 90, 100, 120), reason="the table's test covers the others")


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head", "*.gate"], **settings}


CHECKPOINTS = {
    "16-bit": None,
    "block FP8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "block FP8, compressed-tensors": compressed_tensors("fp8_block", "fp8_g128"),
    "FP8 channel and token": compressed_tensors("fp8_channel", "fp8_token"),
    "FP8 static": compressed_tensors("fp8_tensor", "fp8_static"),
    "FP8 static, ModelOpt": modelopt("FP8"),
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    "GPTQ": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
    "NVFP4": compressed_tensors("nvfp4", "nvfp4"),
    "NVFP4, ModelOpt": modelopt("NVFP4", group_size=16),
    "MXFP8": modelopt("MXFP8"),
    "FP8_PB_WO": modelopt("FP8_PB_WO"),
    "W4A8": compressed_tensors("int4_g128", "fp8_token"),
    "3 bits": compressed_tensors("int3_g64"),
    "5 bits": compressed_tensors("int5_g128_zp"),
    "6 bits": compressed_tensors("int6_g128"),
    "gpt-oss": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
}
# Stock has no kernel for these, so there is nothing to match.
REFUSED = {"W4A8"} if SM != 90 else set()
# Stock builds these with room for one scale a matrix.
REFUSED_AT_LOAD = {("FP8_PB_WO", "experts")}
NAMES = {"fused": "self_attn.q_proj", "single": "self_attn.o_proj", "experts": "mlp.experts.0.down_proj"}


@pytest.fixture(scope="module", autouse=True)
def autotune():
    with pretend_autotune():
        yield


def layers_of(model, checkpoint):
    block = model.model.layers[0]
    experts = {"experts": block.mlp.experts.routed_experts}
    if checkpoint == "gpt-oss":
        return experts
    return {"fused": block.self_attn.qkv_proj, "single": block.self_attn.o_proj} | experts


def is_the_exception(checkpoint, stock_class):
    """On Blackwell, stock rounds stored block-FP8 weights again so that DeepGEMM can run them. We never do."""
    return SM >= 100 and CHECKPOINTS[checkpoint] is not None and "DeepGemm" in stock_class.__name__


def default_of(layer, config):
    """Return the class of the layer's default kernel, and what `explain` should call it."""
    if not isinstance(layer.quant_method, QuantizedMethod):
        return kernel_class_of(layer), "stock"
    first, *_ = config.quant_config.build.kernels.candidates(layer.quant_method.expected_cases()[-1].case, None)
    assert first.is_stock
    return getattr(first, "kernel_class", None) or first.experts_class, first.kernel


def fusions_of(config):
    return {name for name, is_on in vars(config.compilation_config.pass_config).items() if is_on is True}


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_with_no_recipe_every_layer_starts_on_stocks_kernel_with_its_fusions(checkpoint, tmp_path):
    folder = write_config(tmp_path, CHECKPOINTS[checkpoint], "gpt_oss" if checkpoint == "gpt-oss" else "qwen3_moe")
    theirs = stock_config(folder, quantization="fp8_per_block" if checkpoint == "16-bit" else None)
    ours = config_for(folder, None)
    assert fusions_of(theirs) <= fusions_of(ours)
    if checkpoint in REFUSED:
        with pytest.raises(NotImplementedError), built(theirs):
            pass
        with built(ours) as model:
            assert all(isinstance(one.quant_method, QuantizedMethod) for one in layers_of(model, checkpoint).values())
        return
    with built(theirs) as model:
        stock = layers_of(model, checkpoint)
    with built(ours) as model:
        for place, layer in layers_of(model, checkpoint).items():
            expected = kernel_class_of(stock[place])
            kernel_class, name = default_of(layer, ours)
            if (checkpoint, place) in REFUSED_AT_LOAD:
                assert stock[place].w2_weight_scale.ndim == 1 and name != "stock"
            else:
                assert (kernel_class is expected) != is_the_exception(checkpoint, expected), (place, kernel_class)
            (report,) = explain(folder, target=f"sm{SM}", layers=[f"model.layers.0.{NAMES[place]}"]).layers
            assert report.kernel == name, place
            if name == "stock":
                assert type(layer.quant_method) is type(stock[place].quant_method)
            elif place != "experts" and (key := linear_kernel_of(stock[place]).input_quant_key()):
                check_fused_input(layer, ours, key)


def check_fused_input(layer, config, key):
    """The layer must take an input that the layer before has quantized, by the scales that it finds on this one."""
    build, method = config.quant_config.build, layer.quant_method
    build.is_dummy, build.methods[:], build._has_finished = True, [method], False

    def defaults(candidates, *_, **__):
        return Selection({case: DispatchTable.only(its[0]) for case, its in candidates.items()})

    with mock.patch.object(selector, "select", defaults):
        method.process_weights_after_loading(layer)
    assert get_input_quant_key(layer) == key
    if key not in (kFp8StaticTensorSym, kNvfp4Dynamic):
        return
    assert key != kNvfp4Dynamic or nvfp4_weight_padding_bytes(layer) == 0

    def run():
        with OpRecorder() as recorder:
            x = maybe_fused_act_quant(SiluAndMul(), torch.empty(TOKENS, 2 * HIDDEN), layer)
            assert isinstance(x, QuantizedActivation) and method.apply(layer, x).shape == (TOKENS, layer.output_size)
        assert [op for op in recorder.ops if "quant" in op] == recorder.ops[:1] and "silu" in recorder.ops[0]

    scale = layer.input_scale if key == kFp8StaticTensorSym else layer.input_global_scale_inv
    assert scale.numel() == 1 and all(callable(getattr(layer, name).weight_loader) for name in method._placeholders)
    check_reload(layer, run)


def test_the_nvfp4_fusion_obeys_vllms_settings(tmp_path):
    folder = write_config(tmp_path, CHECKPOINTS["NVFP4, ModelOpt"])
    assert "fuse_act_quant" in fusions_of(config := config_for(folder, None))
    assert pickle.loads(pickle.dumps(config.model_config)).is_nvfp4_quantized()
    turned_off = {"pass_config": {"fuse_act_quant": False}}
    assert "fuse_act_quant" not in fusions_of(config_for(folder, None, compilation_config=turned_off))
