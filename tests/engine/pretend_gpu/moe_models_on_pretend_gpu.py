"""Models with experts, on the GPU's side of the Python. `test_cuda_platform.py` runs this file for each PRETEND_SM."""

# ruff: noqa: E402
import os
from unittest import mock

import pytest
import torch

from tests.support.pretend_gpu import (
    OpRecorder,
    eager_with_no_sync,
    fake_cuda_tensors,
    pretend,
    triton_launches,
)

SM = int(os.environ["PRETEND_SM"])
pretend(SM)

from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention.mla_attention import _get_kv_b_proj_input_dtype
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.offloader import UVAOffloader, uva

from tests.support.pretend_engine import CUDA, DTYPE, config_for, pretend_autotune
from tests.support.pretend_experts import HIDDEN, MODELS, TOKENS, layer_candidates, loaded, run_experts, write_configs
from vllm_mixedq.engine.compat import offload
from vllm_mixedq.engine.methods.linear import MixedqLinearMethod
from vllm_mixedq.engine.methods.moe import MixedqMoEMethod


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    with pretend_autotune():
        yield write_configs(tmp_path_factory)


def test_experts_that_differ_run_split_with_no_sync(models):
    rules = {r"+:.*experts\.0\.": {"weight": "int4_g64"}, r"+:.*experts\.1\.down_proj": {"weight": "none"}}
    config = config_for(models["qwen3_moe"], {"weight": "fp8_block", "fused": "split", "dynamic": rules})
    with loaded(config) as (model, _):
        assert run_experts(config, model.layers[0].mlp)[1].count("grouped_gemm") == 2 + 3


def test_the_check_for_a_sync_notices_one():
    with fake_cuda_tensors(), eager_with_no_sync():
        ids = torch.empty(4, dtype=torch.int32)
        for sync in (lambda: bool(ids.any()), ids.max().item, ids.tolist, ids.cpu, lambda: ids[ids > 0]):
            with pytest.raises((RuntimeError, AssertionError)):
                sync()


@pytest.mark.parametrize("kind", MODELS)
def test_every_quantized_layer_runs_through_our_methods(models, kind):
    recipe = {"weight": "fp8_block", "dynamic": {r"+:.*\.kv_b_proj": {"weight": "int8_channel"}}}
    config = config_for(models[kind], recipe)
    with loaded(config) as (model, _):
        linears = {name: module for name, module in model.named_modules() if isinstance(module, LinearBase)}
        plain = {name for name, one in linears.items() if not isinstance(one.quant_method, MixedqLinearMethod)}
        assert {name.rpartition(".")[2] for name in plain} <= {"gate", "shared_expert_gate", "conv1d"}
        for name in linears.keys() - plain:
            with eager_with_no_sync(), triton_launches() as kernels, OpRecorder() as recorder:
                linears[name](torch.empty(TOKENS, linears[name].input_size))
            assert recorder.ops == ["mixedq::linear"] or "gemm" in kernels, name
        for layer in model.layers:
            assert isinstance(layer.mlp.experts.routed_experts.quant_method, MixedqMoEMethod)
            assert run_experts(config, layer.mlp)[1].count("grouped_gemm") == 2
        if kind == "deepseek_v3":
            attention = model.layers[0].self_attn
            assert attention.mla_attn.mla_attn.W_UV.shape == (4, 512, 128)
            assert _get_kv_b_proj_input_dtype(attention.kv_b_proj, use_fp8_prefill=True) in (None, DTYPE)


def graph_of(module, inputs):
    compiler = mock.Mock(side_effect=NotImplementedError("traced"), __name__="compiler")
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="traced"):
        torch.compile(module, fullgraph=True, backend=lambda graph, _: compiler(graph))(**inputs)
    return compiler.call_args.args[0].graph


@pytest.mark.parametrize("kind", MODELS)
def test_a_decoder_layer_is_one_graph_that_calls_our_op_for_each_linear(models, kind):
    config = config_for(models[kind], "fp8_block")
    with (
        loaded(config) as (model, _),
        set_forward_context(None, config),
        mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"),
    ):
        for layer in model.layers:
            x = torch.empty(TOKENS, config.model_config.get_hidden_size())
            inputs = {"positions": torch.empty(TOKENS, dtype=torch.long), "hidden_states": x, "residual": x.clone()}
            called = [str(node.target) for node in graph_of(layer, inputs).nodes]
            # vLLM runs the shared experts inside its op for the routed ones.
            outside = [
                name
                for name, one in layer.named_modules()
                if "shared_expert" not in name and isinstance(getattr(one, "quant_method", None), MixedqLinearMethod)
            ]
            assert sum("mixedq.linear" in name for name in called) == len(outside), outside
            assert sum("moe_forward" in name for name in called) == 1


@pytest.mark.parametrize("is_stock", [False, True])
def test_offloading_moves_every_tensor_that_a_kernel_reads(models, is_stock):
    config = config_for(models["qwen3_moe"], "fp8_block")
    winner = layer_candidates(config)[1][0] if is_stock else None
    offloader = UVAOffloader(1 << 30)
    offloader.pin_memory, offloader.uva_offloading = False, True
    # vLLM 0.35 imports the function, and later releases ask the platform.
    view_maker = uva if hasattr(uva, "get_accelerator_view_from_cpu_tensor") else uva.current_platform
    with (
        mock.patch.object(offload, "get_offloader", return_value=offloader),
        mock.patch.object(view_maker, "get_accelerator_view_from_cpu_tensor", lambda tensor: tensor.to(CUDA)),
        loaded(config, winner) as (model, _),
    ):
        block = model.layers[0].mlp
        layer = block.experts.routed_experts
        scales = layer.quant_method.moe_quant_config.w1_scale, layer.quant_method.moe_quant_config.w2_scale
        tensors = dict(layer.named_parameters()) | (dict(enumerate(scales)) if is_stock else {})
        left = [name for name, one in tensors.items() if one.numel() and not hasattr(one, "_vllm_is_uva_offloaded")]
        assert left == []
        assert offloader.cpu_offload_bytes > 4 * 3 * 256 * HIDDEN
        run_experts(config, block)
