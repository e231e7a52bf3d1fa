"""The benchmarks' baselines are called as their libraries expect, and are given the weight that ours is.

Their kernels need a GPU. So each call is made twice: on fake CUDA tensors, which meet the library's own checks of
shapes, strides and dtypes, and on real values, with the kernel's documented arithmetic in its place.
"""

import json
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._pytree import tree_map_only

from benchmarks import gemm_cases, humming_offline
from benchmarks.gpu import humming_baseline, plan, torch_baselines
from benchmarks.gpu.lineup import case_of
from benchmarks.gpu.plan import Layer
from vllm_mixedq.kernels.autotune import expert_case
from vllm_mixedq.kernels.autotune.trial import Bench, TrialJob
from vllm_mixedq.kernels.triton.launch import kernel as launch
from vllm_mixedq.numerics import codes, packing
from vllm_mixedq.numerics.inputs import rounded_input
from vllm_mixedq.numerics.stacks import map_tensors
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E4M3

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
WEIGHTS = list(dict.fromkeys(run.layer.weight for run in plan.FULL.dense if "+" not in run.layer.weight))
LAYERS = [
    *(Layer(weight, 256, 512) for weight in WEIGHTS),
    *(Layer(weight, 256, 128, experts=4, top_k=2) for weight in ("int5_g64_zp", "fp8_block", "fp8_channel")),
]
PAIRS = [
    pytest.param(baseline, case_of(layer, 90), id=f"{name}, {layer}")
    for layer in LAYERS
    for name, baseline in gemm_cases.OUTSIDE.items()
    if not baseline.why_not(case_of(layer, 90), CUDA) and (name != "16-bit" or layer.weight == "fp8_block")
]


@pytest.fixture
def humming_on_an_h100():
    with humming_offline.pretend_card(90):
        yield


@pytest.fixture(autouse=True)
def forget_routings():
    yield
    for cached in (expert_case.sample_routes, torch_baselines._sorted_pairs, humming_baseline._padded_pairs):
        cached.cache_clear()


def test_every_planned_weight_has_a_quantized_baseline():
    for layer in {run.layer for run in [*plan.FULL.dense, *plan.FULL.experts] if "+" not in run.layer.weight}:
        able = {name for name, baseline in gemm_cases.OUTSIDE.items() if not baseline.why_not(case_of(layer, 90), CUDA)}
        assert {"16-bit", "humming"} <= able, layer


@pytest.fixture
def no_launches(humming_on_an_h100, monkeypatch):
    """Humming's launcher needs the driver. Its kernels still check their configs, and write their source."""
    import humming.ops
    from humming.kernel.humming import HummingKernel

    def gemm(layer_config, compute_config, tuning_config, inputs, top_k, **_):
        with unset_fake_temporarily():
            HummingKernel.prepare_kernels(layer_config, compute_config, tuning_config, inputs.device)
        return inputs.new_empty(len(inputs) * top_k, json.loads(layer_config)["shape_n"], dtype=torch.bfloat16)

    for cache in ("_instances", "_str2kernel_cache"):
        monkeypatch.setattr(HummingKernel, cache, {})
    monkeypatch.setattr(HummingKernel, "prepare", lambda kernel: None)
    monkeypatch.setattr(HummingKernel, "register_kernel", lambda kernel: setattr(kernel, "kernel_id", 0))
    monkeypatch.setattr(humming.ops, "humming_gemm", gemm)
    monkeypatch.setattr(humming.ops.input, "init_humming_launcher", lambda: None)
    quantization = SimpleNamespace(default=lambda *_: None)
    monkeypatch.setitem(vars(torch.ops.humming), "launch_process_input", quantization)
    monkeypatch.setattr(launch, "run", lambda *_: None)


@pytest.mark.parametrize(("baseline", "case"), PAIRS)
def test_the_librarys_own_checks_accept_the_call(baseline, case, no_launches, monkeypatch):
    weight, one = case.sample_weight(CPU), gemm_cases.one_weight(case)
    padded_pairs = humming_baseline._padded_pairs

    def with_real_values(*arguments):
        with unset_fake_temporarily():
            routing = padded_pairs(*arguments[:-1], CPU)
        return {name: on_the_gpu(tensor) for name, tensor in routing.items()}

    def on_the_gpu(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CUDA)

    monkeypatch.setattr(humming_baseline, "_padded_pairs", with_real_values)
    for tokens in (1, 64):
        shape = case.sample_input(tokens, CPU).shape
        with FakeTensorMode(allow_non_fake_inputs=True):
            fake = tree_map_only(QuantizedWeight, lambda each: map_tensors(each, on_the_gpu), weight)
            out = baseline.prepare(case, fake).multiply(torch.empty(shape, dtype=one.dtype, device=CUDA), None)
        assert (out.shape, out.dtype, out.device) == ((tokens, one.rows), one.dtype, CUDA)


def _scaled_mm(x, columns, x_scales, scales, out_dtype):
    def spread(grid, like):
        heights = (size // count for size, count in zip(like.shape, grid.shape, strict=True))
        return grid.repeat_interleave(next(heights), 0).repeat_interleave(next(heights), 1)

    if x_scales.shape[1] > 1:
        # cuBLAS's rules for blocks, which the fake tensors' checks leave out.
        assert len(x) % 4 == 0 and x_scales.stride() == (1, len(x)) and scales.stride() == (1, len(scales))
    return ((x.float() * spread(x_scales, x)) @ (columns.float() * spread(scales, columns))).to(out_dtype)


def _scaled_grouped_mm(x, columns, x_scales, scales, ends, out_dtype):
    experts = torch.bucketize(torch.arange(len(x)), ends, right=True)
    products = torch.bmm(x.float()[:, None], columns.float()[experts])[:, 0]
    return (products * x_scales[:, None] * scales[experts]).to(out_dtype)


@pytest.fixture
def arithmetic_on_the_cpu(humming_on_an_h100, monkeypatch):
    """Stand in for each kernel. Humming's weights are read by its own dequantizer."""
    import humming.forward
    import humming.ops
    import humming.transform
    import humming.tune

    def unpack(words, bits, dtype):
        return packing.unpack_stream(words.flatten(0, -2), bits, words.shape[-1] * 32 // bits).view(
            *words.shape[:-1], -1
        )

    def prepare_config(**arguments):
        config = prepare_layer_config(**arguments | {"device": 0})
        weight_schemas[config] = arguments["weight_schema"]
        return config

    def forward(config, inputs, tuning_config, top_k=1, sorted_ids=None, expert_ids=None, **tensors):
        values = weight_schemas[config].dequant_tensors(tensors)
        scheme = {0: "FP8_TOKEN", 128: "FP8_G128"}[config.input_scale_group_size]
        x = rounded_input(inputs, getattr(schema, scheme) if config.a_dtype.num_bits == 8 else None, None)
        if sorted_ids is None:
            return (x @ values.T).to(inputs.dtype)
        out = inputs.new_full((len(x) * top_k, config.shape_n), torch.nan)
        for expert, pairs in zip(
            expert_ids, sorted_ids.split(json.loads(tuning_config)["block_shape"][0]), strict=True
        ):
            pairs = pairs[pairs < len(out)]
            out[pairs] = (x[pairs // top_k] @ values[expert].T).to(out.dtype)
        return out

    weight_schemas, prepare_layer_config = {}, humming.transform.prepare_layer_config
    monkeypatch.setattr(humming.transform, "prepare_layer_config", prepare_config)
    monkeypatch.setattr(humming.transform, "transform_humming_tensors", humming.transform.check_and_pad_tensors)
    monkeypatch.setattr(humming.forward, "humming_forward", forward)
    monkeypatch.setattr(humming.ops, "unpack_weight", unpack)
    monkeypatch.setattr(humming.ops, "dequant_weight", lambda values, *_: codes.decode(E4M3, values))
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr(torch, "_scaled_mm", _scaled_mm)
    monkeypatch.setattr(torch, "_scaled_grouped_mm", _scaled_grouped_mm)


@pytest.mark.parametrize(("baseline", "case"), PAIRS)
def test_a_baseline_computes_what_the_reference_does(baseline, case, arithmetic_on_the_cpu):
    trial = Bench(CPU).run(TrialJob(case, baseline, (4,), is_timed=False))
    assert (trial.verdict, trial.detail) == ("passed", "")


def test_zero_points_in_another_order_would_show(arithmetic_on_the_cpu, monkeypatch):
    unpacked = QuantizedWeight.unpacked_zeros
    monkeypatch.setattr(QuantizedWeight, "unpacked_zeros", lambda weight: unpacked(weight).flip(0))
    case = case_of(Layer("int4_g64_zp", 256, 512), 90)
    for name in ("humming", "tinygemm"):
        assert Bench(CPU).run(TrialJob(case, gemm_cases.OUTSIDE[name], (1,), is_timed=False)).verdict == "wrong"
