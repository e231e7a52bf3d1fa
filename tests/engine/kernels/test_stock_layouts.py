"""The tensors that we hand to vLLM's kernels, read back on real values by vLLM's and compressed-tensors' own code."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize as dequantize_integers
from vllm.model_executor.layers.quantization.utils import mxfp4_utils, mxfp8_utils, nvfp4_emulation_utils, quant_utils

from vllm_mixedq.engine.compat.releases import UnsupportedReleaseError
from vllm_mixedq.engine.kernels.stock import monolithic
from vllm_mixedq.engine.kernels.stock.families import linear_family_of, moe_family_of
from vllm_mixedq.engine.kernels.stock.families.fp8 import Fp8PerChannelLinear
from vllm_mixedq.engine.kernels.stock.linear import StockKernel, StockWeight
from vllm_mixedq.engine.kernels.stock.moe import lone_config, stock_expert_candidates
from vllm_mixedq.engine.kernels.stock.refined import in_blocks_of, refined_case
from vllm_mixedq.kernels.activations import Activation
from vllm_mixedq.kernels.autotune.candidates import OwnKernel
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, ExpertWeights, GroupedCase
from vllm_mixedq.numerics import sharding, stacks
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E2M1
from vllm_mixedq.schemes.names import parse_input, parse_weight
from vllm_mixedq.schemes.targets import gpu

HIDDEN, INNER, NUM_EXPERTS = 256, 128, 4
CPU = torch.device("cpu")
FLOATS = ["fp8_tensor", "fp8_channel", "fp8_block", "fp8_block_ue8m0", "mxfp8", "mxfp4", "nvfp4"]
INTEGERS = [f"int{bits}_g64{zero_point}" for bits in range(2, 9) for zero_point in ("", "_zp")] + ["int3_channel"]
PAIRS = [*((weight, "none") for weight in FLOATS + INTEGERS), ("int8_channel", "int8_token")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_weight(scheme, rows, cols):
    """Rows and groups differ in size, so that a scale in the wrong place shows."""
    sizes = torch.rand(rows, 1).add(0.2) * torch.rand(cols // 16).add(0.2).repeat_interleave(16)
    return quantize(torch.randn(rows, cols).add(0.3) * sizes, scheme)


def case_of(weight, input=None, **facts):
    facts["num_global_scales"] = 0 if weight.global_scales is None else weight.global_scales.shape[-1]
    return GemmCase(
        weight=weight.scheme,
        input=input,
        target=gpu(90),
        dtype=torch.bfloat16,
        rows=weight.rows,
        cols=weight.cols,
        block=weight.block,
        **facts,
    )


def read_back(tensors, scheme, shape):
    """Dequantize one matrix's tensors, which go by vLLM's names."""
    codes, scales = tensors.get("weight_packed", tensors.get("weight")), tensors["weight_scale"]
    if scheme == schema.NVFP4:
        above = tensors.get("weight_global_scale", tensors.get("weight_scale_2"))
        return nvfp4_emulation_utils.dequantize_to_dtype(codes, scales, above, torch.float32, swizzle=False)
    if scheme == schema.MXFP8:
        return mxfp8_utils.dequant_mxfp8_to_bf16(codes, scales).float()
    if scheme.element == E2M1:
        return mxfp4_utils.dequantize_mxfp4_e8m0(codes, scales, torch.float32)
    if codes.dtype != torch.int32:
        return quant_utils.scaled_dequantize(codes, scales)
    bits, zeros = scheme.element.bits, tensors.get("weight_zero_point")
    if zeros is not None:
        zeros = unpack_from_int32(zeros, bits, scales.shape, packed_dim=0)
    arguments = QuantizationArgs(num_bits=bits, symmetric=zeros is None, group_size=shape[1] // scales.shape[1])
    return dequantize_integers(unpack_from_int32(codes, bits, torch.Size(shape)), scales.float(), zeros, arguments)


def assert_holds(tensors, weight):
    expected = dequantize(weight)
    torch.testing.assert_close(read_back(tensors, weight.scheme, expected.shape), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("name", "input"), PAIRS)
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_linear_layers_tensors_hold_its_weight(name, input, is_fused):
    num_shards = 2 if is_fused and name != "nvfp4" else 1
    weight = sharding.join_rows([random_weight(parse_weight(name), INNER, HIDDEN) for _ in range(num_shards)])
    family = linear_family_of(case_of(weight, parse_input(input)))
    layer = family.layer(weight, None)
    tensors = {name: tensor.data for name, tensor in layer.named_parameters()}
    if type(family) is Fp8PerChannelLinear:
        tensors["weight"] = tensors["weight"].T  # these kernels take `[K, N]`
    assert_holds(tensors, weight)


class Nvfp4OnTheCpu:
    def __init__(self, config):
        self.process_weights_after_loading = lambda layer: None

    def apply_weights(self, layer, x, bias):
        return torch.nn.functional.linear(x, read_back(dict(layer.named_parameters()), schema.NVFP4, None), bias)


def test_nvfp4_shards_with_a_global_scale_each_are_scaled_after_the_kernel():
    shards = [quantize(torch.randn(rows, HIDDEN) * size, schema.NVFP4) for rows, size in ((128, 1), (64, 3), (64, 0.2))]
    weight, x, bias = sharding.join_rows(shards), torch.randn(5, HIDDEN), torch.randn(256)
    ready = StockWeight(StockKernel("flashinfer", kernel_class=Nvfp4OnTheCpu), case_of(weight), weight, None)
    torch.testing.assert_close(ready.multiply(x, bias), x @ dequantize(weight).T + bias, rtol=1e-4, atol=1e-4)


def experts_of(gate_up, down, input):
    halves = (GroupedCase(case_of(half, input), NUM_EXPERTS, 2, half is down) for half in (gate_up, down))
    return ExpertsCase(*halves, Activation())


def test_a_private_name_that_vllm_drops_does_not_pass_for_a_kernel_that_cannot_run(monkeypatch):
    gate_up, down = (quantize(torch.randn(shape), schema.MXFP8) for shape in ((2 * INNER, HIDDEN), (HIDDEN, INNER)))
    case = experts_of(gate_up, down, schema.MXFP8_INPUT)
    monkeypatch.delattr("vllm.model_executor.layers.fused_moe.oracle.mxfp8._mxfp8_backend_to_kernel_cls")
    with pytest.raises(UnsupportedReleaseError, match="_mxfp8_backend_to_kernel_cls"):
        stock_expert_candidates(case, lone_config(case, CPU))


def assert_experts_hold(case, given, originals):
    layer = moe_family_of(case).layer(given, lone_config(case, CPU))
    for prefix, stack in zip(("w13_", "w2_"), originals, strict=True):
        held = {name.removeprefix(prefix): one for name, one in layer.named_parameters() if name.startswith(prefix)}
        for number in range(NUM_EXPERTS):
            assert_holds({name: one.data[number] for name, one in held.items()}, stacks.expert_of(stack, number))


@pytest.mark.parametrize(("name", "input"), [*PAIRS, ("int4_g128", "fp8_token")])
def test_the_tensors_of_experts_hold_their_weights(name, input):
    gate_up, down = (
        stacks.stack([random_weight(parse_weight(name), *shape) for _ in range(NUM_EXPERTS)])
        for shape in ((2 * INNER, HIDDEN), (HIDDEN, INNER))
    )
    assert_experts_hold(experts_of(gate_up, down, parse_input(input)), ExpertWeights(gate_up, down), (gate_up, down))


@pytest.mark.parametrize(("inner", "rank", "side"), [(192, 0, 64), (192, 1, 64), (96, 1, 32), (96, 3, 32)])
def test_refined_blocks_hold_a_ranks_share_of_the_experts(inner, rank, side):
    span = rank * inner, (rank + 1) * inner

    def rows():
        return sharding.take_rows(random_weight(schema.FP8_BLOCK, 384, HIDDEN), *span)

    def columns():
        return sharding.take_columns(random_weight(schema.FP8_BLOCK, HIDDEN, 384), *span)

    gate_up = stacks.stack([sharding.join_rows([rows(), rows()]) for _ in range(NUM_EXPERTS)])
    down = stacks.stack([columns() for _ in range(NUM_EXPERTS)])
    case = refined_case(experts_of(gate_up, down, schema.FP8_G128), inner)
    assert (case.down.case.block, case.down.case.cols, case.down.case.input.group) == ((side, side), inner, side)
    refined = ExpertWeights(*(in_blocks_of(stack, (side, side)) for stack in (gate_up, down)))
    assert_experts_hold(case, refined, (gate_up, down))


def test_nvfp4s_input_scales_mean_what_vllms_emulation_takes_them_to():
    case = case_of(weight := random_weight(schema.NVFP4, INNER, HIDDEN), schema.NVFP4_INPUT, has_input_scale=True)
    case = replace(case, target=gpu(100))
    # An outlier saturates its group's scale, so the result depends on the global one.
    x = case.sample_input(8, CPU) * torch.tensor([64.0, *[1.0] * 7], dtype=case.dtype)[:, None]
    layer = linear_family_of(case).layer(weight, case.sample_input_scale(CPU))
    scales = layer.weight_scale, layer.weight_global_scale
    out = nvfp4_emulation_utils.run_nvfp4_emulations(
        x.float(), layer.input_global_scale_inv, layer.weight, *scales, False
    )
    expected = OwnKernel("reference").prepare(case, weight).multiply(x, None).float()
    assert torch.dist(out, expected) < 0.005 * expected.norm()
    assert torch.equal(layer.alpha, layer.input_global_scale * layer.weight_global_scale)


class Monolithic:
    """Stands in for a kernel that needs a B200. Each expert multiplies by its own number."""

    def __init__(self, takes_routes, first_expert=0):
        self.supports_precomputed_routing, self._first = lambda: takes_routes, first_expert

    def apply_monolithic(self, hidden_states, router_logits, **_):
        logits, ids = router_logits.float().topk(2)
        return self.apply_monolithic_routed(hidden_states, logits.softmax(1), ids + self._first)

    def apply_monolithic_routed(self, hidden_states, topk_weights, topk_ids, **_):
        return (hidden_states * (topk_weights * (1 + topk_ids)).sum(1, keepdim=True)).to(hidden_states.dtype)


def test_a_monolithic_kernel_is_checked_through_logits_that_force_the_routes():
    stack = stacks.stack([random_weight(schema.FP8_BLOCK, HIDDEN, HIDDEN)])
    case = experts_of(stack, replace(stack), None)
    arguments = SimpleNamespace(w13_weight=stack.codes, w2_weight=stack.codes), case, lone_config(case, CPU)
    x = case.sample_input(64, CPU)
    ids, shares = case.routes(x)
    for takes_routes in (False, True):
        out = monolithic.on_known_routes(Monolithic(takes_routes), *arguments)(x)
        torch.testing.assert_close(out, Monolithic(True).apply_monolithic_routed(x, shares, ids))
    with pytest.raises(ArithmeticError, match="its own routing is"):
        monolithic.on_known_routes(Monolithic(True, first_expert=1), *arguments)
