"""vLLM's MoE kernels as candidates. `test_cuda_platform.py` runs this file for each PRETEND_SM."""

# ruff: noqa: E402
import importlib
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.pretend_gpu import (
    CudaOpsOnTheCpu,
    OpRecorder,
    fake_cuda_tensors,
    pretend,
)

SM = int(os.environ["PRETEND_SM"])
pretend(SM)

from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.oracle import fp8
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.warmup import deep_gemm_warmup
from vllm.v1.worker import workspace

from tests.support.pretend_engine import CUDA, DTYPE, config_for, pretend_autotune
from tests.support.pretend_experts import (
    TOKENS,
    check_reload,
    layer_candidates,
    loaded,
    made_up_experts,
    run_experts,
    write_configs,
)
from tests.support.pretend_stock import write_config
from vllm_mixedq.engine.kernels.stock import linear as adapter
from vllm_mixedq.engine.kernels.stock import moe as experts
from vllm_mixedq.engine.kernels.stock.families import moe_family_of
from vllm_mixedq.kernels.autotune.trial import Bench, TrialJob
from vllm_mixedq.numerics.stacks import expert_of
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.names import name_of, parse_weight
from vllm_mixedq.schemes.targets import gpu
from vllm_mixedq.schemes.vllm_kernels import GemmSpec, adapted_kernel


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    with pretend_autotune():
        yield write_configs(tmp_path_factory)


@pytest.mark.parametrize(
    ("weight", "input"),
    [
        ("fp8_block", "auto"),
        ("fp8_block", "none"),
        ("fp8_block_ue8m0", "auto"),
        ("fp8_channel", "auto"),
        ("fp8_tensor", "none"),
        ("int8_channel", "int8_token"),
        ("int4_g128", "none"),
        ("int8_g64", "none"),
        ("int5_g64_zp", "none"),
        ("int4_g128", "fp8_token" if SM >= 89 else "none"),
        ("mxfp8", "mxfp8" if SM == 100 else "none"),
        ("mxfp4", "none"),
    ],
)
def test_every_candidate_is_tried_installed_and_run_with_no_sync(models, weight, input):
    config = config_for(models["qwen3_moe"], {"weight": weight, "input": input})
    case, candidates = layer_candidates(config)
    need = GemmSpec(case.down.case.weight, case.down.case.input, is_grouped=True, allows_16_bit_input=input == "auto")
    assert adapted_kernel(need, gpu(SM)) == candidates[0].kernel
    # Kernels that keep a 16-bit input are tried where it is asked for, and the first of them here too.
    repeats = [candidate for candidate in candidates if candidate.keeps_16_bit_input][weight == "fp8_block" :]
    for candidate in candidates:
        if candidate not in repeats or candidate == candidates[0]:
            check_candidate(config, case, candidate)


def check_candidate(config, case, candidate):
    with loaded(config, candidate) as (model, _):
        trial = Bench(CUDA).run(TrialJob(case, candidate, (4,), is_timed=False))
        assert trial.verdict == "passed", (candidate.name, trial.detail)
        block = model.layers[0].mlp
        for tokens in (TOKENS, 300):
            _, kernels = run_experts(config, block, tokens)
            assert kernels.count("grouped_gemm") == (0 if candidate.is_stock else 2), candidate.name
        check_reload(block.experts.routed_experts, lambda: run_experts(config, block))


def test_a_linear_layer_with_a_stock_kernel_reloads(models):
    config = config_for(models["qwen3_moe"], {"weight": "fp8_block", "input": "none"})
    with loaded(config) as (_, listed):
        marlin = next(one for its in listed.values() for one in its if one.name.lower().startswith("marlinfp8"))
    with loaded(config, marlin) as (model, _), OpRecorder() as recorder:
        layer = model.layers[0].self_attn.o_proj
        check_reload(layer, lambda: layer(torch.empty(TOKENS, 512)))
    assert recorder.ops[-1].endswith("marlin_gemm")


@pytest.mark.skipif(SM < 89, reason="needs FP8 inputs")
def test_experts_whose_width_cuts_their_blocks_run_on_vllms_kernel_with_smaller_ones(models, tmp_path):
    config = config_for(write_config(tmp_path, None, moe_intermediate_size=192), None)
    case, (first, *_) = layer_candidates(config)
    assert (first.name, case.down.case.block) == ("TritonExperts", (64, 64))
    check_candidate(config, case, first)


def test_vllms_own_choice_comes_first(models):
    config = config_for(models["qwen3_moe"], "fp8_channel")
    case, candidates = layer_candidates(config)
    family, moe = moe_family_of(case), config.quant_config.build.kernels.moe
    with set_current_vllm_config(config):
        _, theirs = fp8.select_fp8_moe_backend(
            moe, family.weight_key(), family.activation_key(), allow_vllm_cutlass=True
        )
    assert candidates[0].experts_class is theirs


@pytest.mark.parametrize("weight", ["fp8_block", "fp8_block_ue8m0"])
def test_deep_gemm_never_rounds_scales_again(models, weight):
    config = config_for(models["qwen3_moe"], weight)
    deep_gemms = [candidate for candidate in layer_candidates(config)[1] if candidate.kernel == "deep_gemm"]
    assert bool(deep_gemms) == (SM == 90 or (SM >= 100 and weight.endswith("ue8m0")))
    for candidate in deep_gemms:
        with (
            mock.patch.object(fp8_utils, "requant_weight_ue8m0_inplace") as requantize,
            loaded(config, candidate) as (model, _),
        ):
            runner = model.layers[0].mlp.experts
            assert deep_gemm_warmup._fused_moe_grouped_gemm_may_use_deep_gemm(runner)
            assert [len(tensor) for tensor in deep_gemm_warmup._extract_data_from_fused_moe_module(runner)[:4]] == [
                4
            ] * 4
        assert not requantize.called


def test_settings_narrow_the_candidates(models):
    def kernels(recipe, **arguments):
        config = config_for(models["qwen3_moe"], {"weight": "int4_g128"} | recipe, **arguments)
        return [candidate.kernel for candidate in layer_candidates(config)[1]]

    assert {"marlin", "humming", "vllm", "triton"} == set(kernels({}))
    assert kernels({}, moe_backend="marlin") == ["marlin", "triton"]
    with mock.patch.dict(os.environ, VLLM_DISABLED_KERNELS="MarlinExperts,humming,cuda"):
        assert kernels({}) == ["vllm", "triton"]
    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        invariant = kernels({})
    assert invariant[0] == "triton" and "marlin" not in invariant


@pytest.mark.skipif(SM != 90, reason="FlashInfer's CUTLASS kernel takes block FP8 only on Hopper")
def test_flashinfer_is_compiled_only_where_vllm_would_choose_it(models):
    assert "flashinfer" not in [one.kernel for one in layer_candidates(config_for(models["qwen3_moe"], "fp8_block"))[1]]
    config = config_for(models["qwen3_moe"], "fp8_block", moe_backend="flashinfer_cutlass")
    case, (flashinfer, _) = layer_candidates(config)
    check_candidate(config, case, flashinfer)


def made_up_case(weight, input=None, num_global_scales=0):
    facts = {"has_input_scale": input is not None, "num_global_scales": num_global_scales}
    case = made_up_experts(parse_weight(weight), input, **facts)
    with adapter.outside_a_graph(case.down.case):
        return case, experts.stock_expert_candidates(case, None)[0]


@pytest.mark.skipif(SM < 89, reason="needs FP8 inputs")
def test_static_fp8_inputs(models):
    case, candidates = made_up_case("fp8_tensor", schema.FP8_STATIC)
    workspace.reset_workspace_manager()
    with fake_cuda_tensors():
        trials = {one.name: Bench(CUDA).run(TrialJob(case, one, (4,), is_timed=False)) for one in candidates}
    assert "TritonExperts" in trials and {trial.verdict for trial in trials.values()} == {"passed"}, trials


@pytest.mark.parametrize("input", [None, schema.NVFP4_INPUT][: 1 + (SM >= 100)], ids=name_of)
def test_nvfp4_experts_whose_gate_and_up_share_a_global_scale(models, input):
    assert made_up_case("nvfp4", input, num_global_scales=2)[1] == []
    case, candidates = made_up_case("nvfp4", input, num_global_scales=1)
    workspace.reset_workspace_manager()
    assert ("cutlass" if input else "marlin") in [candidate.kernel for candidate in candidates]
    for candidate in candidates:
        if candidate.kernel == "marlin":  # it reads the scales' values, so fake tensors will not do
            weights = case.sample_weight(torch.device("cpu"))
            with adapter.outside_a_graph(case.down.case), CudaOpsOnTheCpu():
                kernel, _ = candidate.build(case, weights, experts.lone_config(case, CUDA), None)
            assert kernel.fused_experts.quant_config.use_nvfp4_w4a16
        else:
            with fake_cuda_tensors():
                trial = Bench(CUDA).run(TrialJob(case, candidate, (4,), is_timed=False))
            assert trial.verdict == "passed", (candidate.name, trial.detail)


def test_integer_kernels_are_given_what_compressed_tensors_stores(models):
    """Marlin reads the zero points' values, so fake tensors will not do."""
    case, candidates = made_up_case("int4_g32_zp")
    weights, moe = case.sample_weight(torch.device("cpu")), experts.lone_config(case, CUDA)
    layer, last = moe_family_of(case).layer(weights, moe), expert_of(weights.gate_up, 3)
    assert torch.equal(
        layer.w13_weight_packed[3], pack_to_int32((last.unpacked_codes().int() - 8).to(torch.int8), 4, 1)
    )
    assert torch.equal(
        layer.w13_weight_zero_point[3], pack_to_int32((last.unpacked_zeros().int() - 8).to(torch.int8), 4, 0)
    )
    converted = [candidate for candidate in candidates if candidate.kernel != "humming"]
    assert [candidate.kernel for candidate in converted] == ["marlin", "vllm"]
    for candidate in converted:
        with adapter.outside_a_graph(case.down.case), CudaOpsOnTheCpu():
            kernel, _ = candidate.build(case, case.copy_of(weights), moe, None)
        assert kernel.fused_experts.w1_zp.nbytes == weights.gate_up.zeros.nbytes


def test_the_benchmark_sets_the_dispatcher_against_stock(models, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    benchmark = importlib.import_module("grouped_gemm")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(benchmark.gemm_cases, "outside_baselines", lambda *_: [])
    workspace.reset_workspace_manager()
    with mock.patch.multiple(benchmark.gemm_cases, DEVICE=CUDA, TARGET=gpu(SM), DTYPE=DTYPE), fake_cuda_tensors():
        case = benchmark.gemm_cases.experts_case_for("fp8_channel", benchmark.SHAPES["tiny"], gpu(SM))
        (row,) = benchmark.measure(case, (1,))
    assert {"triton", row["dispatcher"]} <= row["microseconds"].keys() and row["dispatcher"] != "triton"
    assert row["dispatcher_over_stock"] == row["ours_over_best_stock"] == 1
