"""Our CUDA kernel as a candidate beside vLLM's. `test_handover.py` runs this file as SM90."""

# ruff: noqa: E402
import contextlib
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor

from tests.support.pretend_gpu import eager_with_no_sync, fake_cuda_tensors, pretend

SM = int(os.environ["PRETEND_SM"])
pretend(SM)

from transformers import AutoConfig
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

from benchmarks import gemm_cases
from tests.support.mixing import as_cuda, in_one_launch
from tests.support.pretend_engine import CUDA, DTYPE, config_for, pretend_autotune
from tests.support.pretend_experts import COMMON, HIDDEN, QWEN, TOKENS, check_reload, run_experts
from vllm_mixedq import explain
from vllm_mixedq.engine.kernels.selector import KernelSelector
from vllm_mixedq.engine.tools.doctor import Doctor
from vllm_mixedq.kernels.autotune import case as cases
from vllm_mixedq.kernels.autotune import runner
from vllm_mixedq.kernels.autotune.candidates import OwnKernel
from vllm_mixedq.kernels.autotune.timing import Stopwatch, Timing
from vllm_mixedq.kernels.autotune.trial import Bench, TrialJob
from vllm_mixedq.kernels.cuda.kernel import CudaKernel
from vllm_mixedq.kernels.layers import embedding, mixed
from vllm_mixedq.kernels.machine import machine_for
from vllm_mixedq.schemes.kernel_support import STOCK_KERNELS
from vllm_mixedq.schemes.targets import gpu

QKV, GATE_UP = "model.layers.0.self_attn.qkv_proj", "model.layers.0.mlp.experts.gate_up_proj"
SPLIT = {
    "weight": "stored",
    "activations": "none",
    "fused": "split",
    "dynamic": {
        r"+:.*q_proj": "mxfp4",
        r"+:.*[kv]_proj": "int3_g32_zp",
        r"+:.*experts\.[01]\.(gate|up)_proj": "int3_g128",
        r"+:.*experts\.": "int6_g64",
    },
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, shape = tmp_path_factory.mktemp("model"), COMMON | QWEN | {"tie_word_embeddings": True, "vocab_size": 250}
    AutoConfig.for_model("qwen3_moe", architectures=["Qwen3MoeForCausalLM"], **shape).save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def library(tmp_path):
    """Yield a library that launches nothing, so that all of the kernel's Python runs."""
    library = mock.Mock(
        **{f"mixedq_cuda_{name}.return_value": None for name in ("multiply", "sort", "decode", "quantize")}
    )
    library.mixedq_cuda_runs_on.return_value = SM
    cuda = mock.Mock(get_device_properties=torch.cuda.get_device_properties, current_device=lambda: 0)
    with (
        pretend_autotune(),
        as_cuda(CudaKernel(library, cuda)),
        mock.patch.object(cases, "_GPU_BATCH_SIZES", (1,)),
        mock.patch.object(FakeTensor, "data_ptr", lambda tensor: 1 << 20),
        mock.patch.dict(os.environ, VLLM_DISABLED_KERNELS="", VLLM_CACHE_ROOT=str(tmp_path)),
    ):
        yield library


@contextlib.contextmanager
def autotuned(config, is_fast=lambda job: False):
    """Yield the model with dummy weights after real trials, in which `is_fast` jobs take half the time."""
    run = Bench.run

    def run_at_its_speed(bench, job, heartbeat):
        def timed(stopwatch, calls):
            return Timing(2.0 if calls[0].func is torch.cat else 50.0 if is_fast(job) else 100.0, 0.0)

        with mock.patch.object(Stopwatch, "time", timed):
            trial = run(bench, job, heartbeat)
        assert trial.verdict == "passed", (job.candidate.name, str(job.case), trial.detail)
        return trial

    workspace.reset_workspace_manager()
    workspace.init_workspace_manager(CUDA)
    with set_current_vllm_config(config), set_default_torch_dtype(DTYPE), fake_cuda_tensors():
        model = initialize_model(config)
        build = config.quant_config.build
        build.is_dummy, build.kernels.isolate = True, False
        with mock.patch.object(Bench, "run", run_at_its_speed):
            process_weights_after_loading(model, config.model_config, CUDA)
        yield model


def kernels_of(plans):
    return {name: {shard.kernel for shard in plans[name].shards} for name in (QKV, GATE_UP)}


@pytest.mark.parametrize("wins", [False, True])
def test_stock_keeps_a_split_layer_until_one_launch_wins_and_experts_start_on_one_launch(model, library, wins):
    config = config_for(model, SPLIT)
    with autotuned(config, lambda job: wins and job.candidate.name == "cuda" and hasattr(job.case, "parts")) as built:
        assert in_one_launch(built) == ({QKV, GATE_UP} if wins else {GATE_UP})
        layer = built.model.layers[0]
        qkv = layer.self_attn.qkv_proj
        library.reset_mock()
        # On fake tensors the op only gives a shape, so its body is called directly.
        with eager_with_no_sync(), mock.patch.object(mixed, "linear", mixed._linear):
            assert qkv(torch.empty(TOKENS, HIDDEN))[0].shape == (TOKENS, 1024)
        assert library.mixedq_cuda_multiply.call_count == wins
        library.reset_mock()
        _, triton_kernels = run_experts(config, layer.mlp, tokens=300)
        launches = library.mixedq_cuda_multiply.call_count + triton_kernels.count("grouped_gemm")
        assert (launches, library.mixedq_cuda_sort.call_count) == (2, 1)
        check_reload(layer.mlp.experts.routed_experts, lambda: run_experts(config, layer.mlp))
        check_reload(qkv, lambda: None)
    served = kernels_of(config.quant_config.build.plans)
    assert served[GATE_UP] == {"cuda"} and served[QKV] <= ({"cuda"} if wins else set(STOCK_KERNELS))
    with mock.patch("vllm_mixedq.engine.tools.machines.detect_target", return_value=gpu(SM)):
        reports = explain(model, SPLIT).layers
    assert {name: {one.kernel for one in reports if one.name == name} for name in served} == served


def test_explain_expects_one_launch_for_experts_on_another_card(model):
    reports = explain(model, SPLIT, target="sm86").layers
    assert {one.kernel for one in reports if one.name == GATE_UP} == {"cuda"}
    assert "cuda" not in {one.kernel for one in reports if one.name == QKV}


def test_pinned_it_runs_linear_layers_experts_and_an_embedding_with_its_tied_head(model, library):
    recipe = {"weight": "int3_g64_zp", "kernel": "cuda", "dynamic": {"+:.*(embed_tokens|lm_head)": "int6_g128"}}
    config = config_for(model, recipe)
    with autotuned(config) as built:
        table, layer = built.model.embed_tokens, built.model.layers[0]
        library.reset_mock()
        with (
            eager_with_no_sync(),
            mock.patch.object(mixed, "linear", mixed._linear),
            mock.patch.object(embedding, "look_up", embedding._look_up),
        ):
            hidden = table(torch.empty(TOKENS, dtype=torch.long))
            assert built.lm_head.quant_method.apply(built.lm_head, hidden).shape == (TOKENS, 256)
        assert run_experts(config, layer.mlp)[1].count("grouped_gemm") == 0
        assert (library.mixedq_cuda_decode.call_count, library.mixedq_cuda_multiply.call_count) == (1, 3)
        assert not any(one.numel() for one in built.lm_head.parameters())
        assert layer.self_attn.o_proj.quant_method.dequantize_weight(layer.self_attn.o_proj).shape == (HIDDEN, 512)
        # Load balancing moves an expert as one contiguous row of each of these.
        assert {len(one) for one in layer.mlp.experts.routed_experts.get_expert_weights()} == {4}
        for one in (table, layer.self_attn.o_proj, layer.mlp.experts.routed_experts):
            check_reload(one, lambda: None)


def test_a_shard_whose_groups_were_cut_to_16_is_not_offered_to_it():
    whole = gemm_cases.case_for("int4_g128", 256, 512, gpu(SM))
    selector = KernelSelector(machine_for(gpu(SM), None, in_engine=True))
    for width, is_offered in ((128, True), (32, True), (16, False)):
        case = replace(whole, block=(1, width), is_looked_up=True)
        assert ("cuda" in {one.kernel for one in selector.candidates(case, None)}) == is_offered
        with fake_cuda_tensors():
            ((_, trial),) = runner.run_here([TrialJob(case, OwnKernel("cuda"), (1,), is_timed=False)], CUDA)
        assert (trial.verdict == "passed") == is_offered


def test_doctor_probes_packed_weights_experts_embeddings_and_one_launch():
    with fake_cuda_tensors():
        jobs = [job._replace(batch_sizes=(1,)) for job in Doctor().jobs if job.candidate.name == "cuda"]
        failed = [
            (str(job.case), trial.detail) for job, trial in runner.run_here(jobs, CUDA) if trial.verdict != "passed"
        ]
    assert failed == [] and any(getattr(job.case, "is_looked_up", False) for job in jobs)
    for words in ("int3_g64_zp 512x1024", "4 experts of nvfp4", "+ int5_g64 128x1024", "+ 1 experts of mxfp4"):
        assert any(words in str(job.case) for job in jobs), words
