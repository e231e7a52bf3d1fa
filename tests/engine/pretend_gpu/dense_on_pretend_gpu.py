"""Tests of the GPU's side of the Python. `test_cuda_platform.py` runs this file in a process for each PRETEND_SM."""

# ruff: noqa: E402
import os
from unittest import mock

import pytest
import torch

from tests.support.pretend_gpu import CudaOpsOnTheCpu, OpRecorder, fake_cuda_tensors, pretend

SM = int(os.environ["PRETEND_SM"])
pretend(SM)

from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from transformers import AutoConfig
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.support.pretend_engine import CUDA, DTYPE, config_for, pretend_autotune
from vllm_mixedq.checkpoints.checkpoint import read_quantization
from vllm_mixedq.engine.kernels import selector
from vllm_mixedq.engine.kernels.stock import linear as adapter
from vllm_mixedq.engine.kernels.stock.families import linear_family_of
from vllm_mixedq.engine.tools import tune
from vllm_mixedq.engine.tools.doctor import Doctor
from vllm_mixedq.kernels.autotune import case as cases
from vllm_mixedq.kernels.autotune import runner
from vllm_mixedq.kernels.autotune.candidates import OwnKernel
from vllm_mixedq.kernels.autotune.case import PLAIN_LAYOUT, GemmCase, scratch_copy
from vllm_mixedq.kernels.autotune.choice import DispatchTable
from vllm_mixedq.kernels.autotune.selection import Selection, select
from vllm_mixedq.kernels.autotune.table import TimingTable
from vllm_mixedq.kernels.autotune.trial import TrialJob
from vllm_mixedq.kernels.autotune.tuning import Tuner
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E4M3
from vllm_mixedq.schemes.names import parse_weight
from vllm_mixedq.schemes.targets import gpu
from vllm_mixedq.schemes.vllm_kernels import GemmSpec, adapted_kernel

SHAPE = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1, "vocab_size": 256}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 256}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {}
    for kind, architecture in (("llama", "LlamaForCausalLM"), ("qwen3", "Qwen3ForCausalLM")):
        folders[kind] = tmp_path_factory.mktemp(kind)
        AutoConfig.for_model(kind, architectures=[architecture], **SHAPE).save_pretrained(folders[kind])
    with pretend_autotune():
        yield folders


def run_mlp(config, choose):
    """Build the model, load its MLP with dummy weights and `choose`'s kernels, and return it and its custom ops."""
    config.quant_config.build = None
    config.compilation_config.static_forward_context.clear()
    with set_current_vllm_config(config), set_default_torch_dtype(DTYPE), fake_cuda_tensors():
        mlp = initialize_model(config).model.layers[0].mlp
        build = config.quant_config.build
        build.is_dummy, build.kernels.isolate = True, False
        build.methods = [layer.quant_method for layer in (mlp.gate_up_proj, mlp.down_proj)]
        with mock.patch.object(selector, "select", choose):
            for layer in (mlp.gate_up_proj, mlp.down_proj):
                layer.quant_method.process_weights_after_loading(layer)
        with OpRecorder() as recorder:
            out = mlp(torch.empty(5, 512))
    assert (out.shape, out.dtype, out.device) == ((5, 512), DTYPE, CUDA)
    return mlp, recorder.ops


def autotuned(config):
    """Return the last case's candidates, with their trials. With no timing, those after the first have None."""
    spy = mock.Mock(wraps=select)
    run_mlp(config, spy)
    case, candidates = list(spy.call_args.args[0].items())[-1]
    rows = TimingTable(CUDA).rows(case)
    return case, [(one, rows[one.name].trial if one.name in rows else None) for one in candidates]


def always(choice, only=None):
    fallback = DispatchTable.only(OwnKernel("triton"))
    return lambda listed, *_: Selection({case: choice if only in (None, case) else fallback for case in listed})


@pytest.mark.parametrize(
    ("kind", "weight", "input"),
    [
        ("llama", "fp8_block", "auto"),
        ("llama", "fp8_channel", "auto"),
        ("qwen3", "fp8_block", "auto"),
        ("qwen3", "fp8_block", "none"),
        ("qwen3", "fp8_block_ue8m0", "auto"),
        ("qwen3", "fp8_channel_hadamard", "none"),
        ("qwen3", "fp8_tensor", "auto"),
        ("qwen3", "int8_channel", "int8_token"),
        ("qwen3", "int3_g32_zp", "none"),
        ("qwen3", "mxfp8", "auto"),
        ("qwen3", "mxfp4", "none"),
        ("qwen3", "mxfp4", "mxfp4"),
    ],
)
def test_every_candidate_is_tried_prepared_and_traced(models, kind, weight, input):
    config = config_for(models[kind], {"weight": weight, "input": input})
    case, entries = autotuned(config)
    assert [(candidate.name, trial.detail) for candidate, trial in entries if trial.verdict != "passed"] == []
    expected = adapted_kernel(GemmSpec(case.weight, case.input, allows_16_bit_input=input == "auto"), gpu(SM))
    assert expected == (entries[0][0].kernel if entries[0][0].is_stock else None)
    for candidate, trial in entries:
        _, ops = run_mlp(config, always(DispatchTable.only(candidate)))
        assert ("mixedq::linear" in ops) != candidate.is_stock
        assert trial.layout != PLAIN_LAYOUT or candidate.kernel not in ("marlin", "humming")
        if candidate.is_stock and trial.layout == PLAIN_LAYOUT:
            mlp, ops = run_mlp(config, always(DispatchTable(((4, OwnKernel("triton")), (0, candidate))), only=case))
            assert ops.count("mixedq::linear") == 2
            check_the_inside_of_the_op(mlp.down_proj)


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [(lambda out: out[:, 1:], "wrong"), (torch.Tensor.float, "wrong"), (lambda out: 1 / 0, "raised")],
)
def test_a_trial_on_fake_tensors_fails_a_wrong_shape_dtype_or_call(models, fault, verdict):
    """That is all that `passed` means in this folder: fake tensors hold no values."""
    case = GemmCase(weight=schema.FP8_CHANNEL, input=None, target=gpu(SM), dtype=DTYPE, rows=64, cols=64, block=(1, 64))
    sound = OwnKernel("triton").prepare

    def prepare(case, weight):
        prepared = sound(case, weight)
        return prepared._replace(multiply=lambda x, bias: fault(prepared.multiply(x, bias)))

    faulty = mock.Mock(wraps=OwnKernel("triton"), prepare=prepare, keeps_16_bit_input=False, is_stock=False)
    with fake_cuda_tensors():
        ((_, trial),) = runner.run_here([TrialJob(case, faulty, (1,), is_timed=False)], CUDA)
    assert trial.verdict == verdict, trial.detail


def check_the_inside_of_the_op(layer):
    """On fake tensors the op only gives a shape, so its body is called directly."""
    from vllm_mixedq.kernels import ops

    with fake_cuda_tensors(layer.weight.fake_mode), mock.patch.object(ops, "linear", ops._linear):
        assert layer.quant_method.apply(layer, torch.empty(9, 1024, dtype=DTYPE, device=CUDA)).shape == (9, 512)


@pytest.mark.skipif(SM < 90, reason="only these have a stock block kernel that quantizes outside the GEMM")
def test_a_stock_kernel_leaves_the_ops_that_vllms_fusions_look_for(models):
    config = config_for(models["qwen3"], {"kernel": "cutlass"})
    passes = config.compilation_config.pass_config
    assert passes.fuse_norm_quant and passes.fuse_act_quant and "+quant_fp8" in config.compilation_config.custom_ops
    _, ops = run_mlp(config, select)
    assert ops[:2] == ["_C::per_token_group_fp8_quant", "_C::cutlass_scaled_mm"]
    assert "mixedq::linear" not in ops


@pytest.mark.parametrize("weight", ["fp8_block", "fp8_block_ue8m0"])
def test_deep_gemm_never_rounds_scales_again(models, weight):
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    config = config_for(models["qwen3"], weight)
    with mock.patch.object(fp8_utils, "requant_weight_ue8m0_inplace") as requantize:
        deep_gemms = [candidate for candidate, _ in autotuned(config)[1] if candidate.kernel == "deep_gemm"]
        for candidate in deep_gemms:
            run_mlp(config, always(DispatchTable.only(candidate)))
    assert not requantize.called
    assert bool(deep_gemms) == (SM == 90 or (SM >= 100 and weight.endswith("ue8m0") and SM != 110))


def test_settings_narrow_the_candidates(models):
    config = config_for(models["qwen3"], {"weight": "fp8_channel", "input": "none"})
    marlin = next(candidate.name for candidate, _ in autotuned(config)[1] if candidate.kernel == "marlin")
    with mock.patch.dict(os.environ, VLLM_DISABLED_KERNELS=f"{marlin},humming,cuda"):
        raced = ["triton(1)", "triton(2)"] if SM >= 90 else ["triton(2)"]
        assert [candidate.name for candidate, _ in autotuned(config)[1]] == ["triton", *raced]
    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        case, entries = autotuned(config)
    assert case.batch_invariant and entries[0][0].kernel == "triton"
    assert "marlin" not in [candidate.kernel for candidate, _ in entries]
    with pytest.raises(ValueError, match="kernel 'machete' cannot run fp8_channel"):
        autotuned(config_for(models["qwen3"], {"weight": "fp8_channel", "kernel": "machete"}))


def test_the_card_is_the_target_whatever_the_recipe_says(models):
    config = config_for(models["qwen3"], {"target": "cpu"})
    assert autotuned(config)[0].input == (schema.FP8_G128 if SM >= 89 else None)
    assert f"the recipe's target is cpu, but SM{SM} is what runs it." in config.quant_config.build.warnings()


def on_real_tensors(name):
    """Return a weight's case and vLLM's candidates for it, after running those that need no driver.

    These kernels read their scales' values, or insist on vLLM's parameter classes, so fake tensors will not do.
    """
    scheme = parse_weight(name)
    weight = quantize(torch.randn(256, 512), scheme)
    case = cases.GemmCase(
        weight=scheme,
        input=None,
        target=gpu(SM),
        dtype=DTYPE,
        rows=256,
        cols=512,
        block=weight.block,
        num_global_scales=int(scheme.global_scale),
    )
    with adapter.outside_a_graph(case):
        candidates, _ = adapter.stock_candidates(case)
    for candidate in candidates:
        if candidate.kernel in ("marlin", "machete"):
            with CudaOpsOnTheCpu():
                prepared = candidate.prepare(case, scratch_copy(weight))
                assert prepared.multiply(torch.ones(5, 512, dtype=DTYPE), torch.ones(256, dtype=DTYPE)).shape == (
                    5,
                    256,
                )
    return case, weight, [candidate.kernel for candidate in candidates]


@pytest.mark.parametrize("name", ["int4_g128", "int4_g64_zp", "int8_g128"])
def test_integer_kernels_are_given_what_compressed_tensors_stores(models, name):
    case, weight, kernels = on_real_tensors(name)
    element, layer = case.weight.element, linear_family_of(case).layer(weight, None)

    def as_the_library_packs(codes, axis):
        return pack_to_int32((codes.int() - element.midpoint).to(torch.int8), element.bits, axis)

    assert torch.equal(layer.weight_packed, as_the_library_packs(weight.unpacked_codes(), 1))
    if case.weight.zero_point:
        assert torch.equal(layer.weight_zero_point, as_the_library_packs(weight.unpacked_zeros(), 0))
    assert kernels[0] == adapted_kernel(GemmSpec(case.weight, None), gpu(SM))


def test_nvfp4_with_16_bit_inputs(models):
    assert {"marlin", "humming"} <= set(on_real_tensors("nvfp4")[2])


def test_doctor_runs(models):
    def runs_on_fake_tensors(case):
        return isinstance(case, GemmCase) and (case.input is not None or case.weight.element == E4M3)

    with fake_cuda_tensors():
        doctor = Doctor()
        jobs = [job._replace(batch_sizes=(1,)) for job in doctor.jobs if runs_on_fake_tensors(job.case)]
        failed = [(j.candidate.name, t.detail) for j, t in runner.run_here(jobs, CUDA) if t.verdict != "passed"]
    assert jobs and failed == [] and f"SM{SM}" in doctor.facts()["device"]


def test_tune_searches_tritons_configurations(models):
    with mock.patch("vllm_mixedq.kernels.autotune.tuning.Tuner") as made:
        tune.tuner_for(str(models["qwen3"]), "fp8_channel", 1, False)
    candidates = dict([next(iter(made.call_args.args[0].items()))])
    with fake_cuda_tensors():
        tuner = Tuner(candidates, CUDA, isolate=False)
        verdicts = {job.candidate.name: trial.verdict for job, trial in tuner.run()}
    assert set(verdicts.values()) == {"passed"} and sum(name.startswith("triton(") for name in verdicts) > 1
    assert {outcome.winner for outcome in tuner.results()} == {next(iter(candidates.values()))[0]}


@pytest.mark.parametrize(("cache", "loads_scales"), [("fp8", True), ("fp8_e5m2", False)])
def test_an_fp8_cache_beside_a_quantized_checkpoint(models, cache, loads_scales):
    config = config_for(models["qwen3"], None)
    config.quant_config.checkpoint.reader = read_quantization({"quantization_config": {"quant_method": "fp8"}})
    with set_current_vllm_config(config):
        method = config.quant_config.get_quant_method(mock.Mock(kv_cache_dtype=cache), "attn")
    assert (method is not None) == loads_scales
