"""The native CPU kernels, in each form that this machine can run. `test_cpu_builds.py` has the others."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import cpu_cases as cases
from tests.support.closeness import assert_within_rounding
from tests.support.cpu_cases import DTYPES, SCHEMES, multiply, uneven_weight
from tests.support.strategies import quick, weight_schemes
from vllm_mixedq.errors import CheckpointError, UnsupportedError
from vllm_mixedq.kernels.base import GroupedOperands, Operands, Routing
from vllm_mixedq.kernels.cpu import layout
from vllm_mixedq.kernels.cpu.kernel import ISAS, CpuKernel
from vllm_mixedq.kernels.quantize import quantize as quantize_on_any_device
from vllm_mixedq.numerics import sharding
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.stacks import map_tensors, stack, tensors_of
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.schemes.elements import ELEMENTS
from vllm_mixedq.schemes.names import parse_weight
from vllm_mixedq.schemes.schema import INT8_TOKEN, size_in_bytes
from vllm_mixedq.schemes.targets import CPU


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=ISAS, scope="module")
def kernel(request):
    if request.param not in CpuKernel().isas:
        pytest.skip("this CPU lacks the instructions")
    return CpuKernel(request.param)


@pytest.mark.parametrize("name", SCHEMES)
def test_ragged_shapes(kernel, name):
    cases.check_ragged_shapes(kernel, name)


@pytest.mark.parametrize("name", SCHEMES)
def test_experts(kernel, name):
    cases.check_experts(kernel, name)
    cases.check_experts(kernel, name, INT8_TOKEN)


@pytest.mark.parametrize("element", ELEMENTS)
def test_every_finite_code_is_decoded_exactly(kernel, element):
    cases.check_every_code(kernel, ELEMENTS[element])


@pytest.mark.parametrize(
    "name", ["int8_channel", "int8_channel_zp", *(f"int{bits}_channel" for bits in (5, 4, 3)), "fp4_channel"]
)
def test_the_largest_sums_do_not_overflow(kernel, name):
    cases.check_largest_sums(kernel, name)


def test_subnormal_codes_survive_a_program_that_flushes_subnormals(kernel):
    try:
        torch.set_flush_denormal(True)
        cases.check_every_code(kernel, ELEMENTS["fp8_e4m3"])
    finally:
        torch.set_flush_denormal(False)


def test_every_float16_value_passes_through(kernel):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)[:, None]
    weight = quantize(torch.tensor([[448.0], [1.0], [0.75]]), parse_weight("fp8_tensor"))
    expected = (x.float() * torch.tensor([448, 1, 0.75])).half()
    torch.testing.assert_close(multiply(kernel, x, weight), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["int4_g128", "fp8_block"])
def test_inputs_of_any_size_are_kept_beside_outliers(kernel, name, dtype, size):
    weight, x = uneven_weight(name, 64, 1024), torch.randn(5, 1024) * torch.randn(5, 1024).exp()
    x[:, 7] *= 3000
    x = (x * size).to(dtype)
    for actual, row in zip(multiply(kernel, x, weight), x, strict=True):
        assert_within_rounding(actual, dequantize(weight).double() @ row.double())


@pytest.mark.parametrize("input", [None, INT8_TOKEN])
@pytest.mark.parametrize("name", ["fp8_block", "int4_g32", "int8_channel"])
def test_an_input_that_is_not_finite_spoils_its_own_token_only(kernel, name, input):
    weight, x = uneven_weight(name, 40, 200), torch.randn(4, 200).bfloat16()
    clean = multiply(kernel, x, weight, input=input)
    x[0, 3], x[2, 199] = torch.inf, torch.nan
    out = multiply(kernel, x, weight, input=input)
    assert not out[::2].isfinite().any() and torch.equal(out[1::2], clean[1::2])


@pytest.mark.parametrize("input", [None, INT8_TOKEN])
@pytest.mark.parametrize("name", ["fp8_block", "int4_g32_zp", "nvfp4", "int8_tensor"])
def test_results_depend_on_neither_batch_nor_threads(kernel, name, input):
    weight = sharding.join_rows([uneven_weight(name, rows, 640) for rows in (576, 200)])
    threads = torch.get_num_threads()
    for dtype in (torch.bfloat16, torch.float32):
        cases.check_product(kernel, weight, 5, dtype, input)
        x = torch.randn(150, 640).to(dtype)
        together = multiply(kernel, x, weight, input=input)
        try:
            for count in (1, 3):
                torch.set_num_threads(count)
                parts = [multiply(kernel, part, weight, input=input) for part in x.split([1, 2, 9, 138])]
                assert torch.equal(torch.cat(parts), together)
        finally:
            torch.set_num_threads(threads)


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("name", SCHEMES)
def test_one_token_gets_the_same_bits_as_in_a_batch(kernel, name):
    cases.check_one_token(kernel, name)
    cases.check_one_token(kernel, name, INT8_TOKEN)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("name", ["int4_g32_zp", "fp8_block"])
def test_experts_with_one_token_beside_experts_with_several(kernel, name):
    experts = [uneven_weight(name, 5 * 32, 64) for _ in range(4)]
    ids, x = torch.tensor([3, 0, 1, 0, 2, 0], dtype=torch.int32), torch.randn(6, 64).bfloat16()
    weight, out = stack([kernel.prepare(expert) for expert in experts]), x.new_empty(6, 5 * 32)
    kernel.multiply_grouped(GroupedOperands(x, weight, None, Routing(ids, 4), None, out, None, None, CPU))
    expected = [dequantize(experts[expert]).double() @ row.double() for expert, row in zip(ids, x, strict=True)]
    assert_within_rounding(out, torch.stack(expected))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["int4_g32", "int4_8x32_zp"])
def test_half_scales_in_any_dtype(kernel, name, dtype):
    weight = quantize(cases.uneven_values(70, 130) / 1000, parse_weight(name))
    weight = replace(weight, scales=(weight.scales * torch.randn(weight.scales.shape).sign()).to(dtype))
    assert_within_rounding(multiply(kernel, torch.eye(130), weight), dequantize(weight).T)


@settings(quick, max_examples=60)
@given(weight_schemes(), st.integers(1, 150), st.integers(2, 300), st.integers(1, 20), st.data())
def test_any_cut_and_join(scheme, rows, cols, tokens, data):
    torch.manual_seed(0)
    top, left = data.draw(st.integers(0, rows - 1)), data.draw(st.integers(0, cols - 1))
    shards = [quantize(cases.uneven_values(rows, cols), scheme) for _ in range(2)]
    shards = [sharding.take_columns(sharding.take_rows(shard, top, rows), left, cols) for shard in shards]
    weight = replace(sharding.join_rows(shards), left_pad=0)
    cases.check_product(CpuKernel(), weight, tokens, torch.float32)
    cases.check_layout(CpuKernel(), weight)


@pytest.mark.parametrize("name", SCHEMES)
def test_the_layout_is_undone_and_is_known_without_values(name):
    kernel, weight = CpuKernel(), uneven_weight(name, 70, 131)
    cases.check_layout(kernel, weight)
    on_meta = map_tensors(weight, lambda tensor: tensor.to("meta"))
    for expected, actual in [
        (kernel.prepare(weight), kernel.prepare(on_meta)),
        (weight, kernel.restore(kernel.prepare(on_meta))),
    ]:
        assert [t.shape for t in tensors_of(actual).values()] == [t.shape for t in tensors_of(expected).values()]


@pytest.mark.parametrize("name", SCHEMES)
def test_the_layout_is_the_same_in_place(name):
    cases.check_layout_in_place(CpuKernel(), name)
    cases.check_layout_of_whole_panels(CpuKernel(), name)


def test_joined_shards_are_laid_out_in_place():
    kernel, shards = CpuKernel(), [uneven_weight("int4_g32_zp", rows, 2048) for rows in (1000, 24)]
    joined = layout.join_rows(shards)
    prepared = kernel.prepare_in_place(joined)
    assert prepared.codes.data_ptr() == joined.codes.data_ptr()
    assert torch.equal(dequantize(kernel.restore(prepared)), torch.cat([dequantize(shard) for shard in shards]))


def test_codes_from_elsewhere_are_never_overwritten():
    weight = uneven_weight("int8_channel", 64, 64)
    before = weight.codes.clone()
    CpuKernel().prepare_in_place(layout.join_rows([weight]))
    assert torch.equal(weight.codes, before)


@pytest.mark.parametrize("name", ["fp8_block", "int3_g32_zp", "int5_g128", "fp6_e2m3_g32_ue8m0", "nvfp4"])
def test_a_prepared_weight_takes_its_schemes_exact_size(name):
    prepared = CpuKernel().prepare(uneven_weight(name, 128, 256))
    assert sum(t.nbytes for t in tensors_of(prepared).values()) == size_in_bytes(prepared.scheme, 128, 256)


@pytest.mark.parametrize("name", SCHEMES)
def test_the_native_quantizer_gives_numerics_bits(kernel, name):
    cases.check_quantizer_on_hard_values(kernel, parse_weight(name))


@given(weight_schemes(), st.integers(1, 150), st.integers(1, 300), st.sampled_from(DTYPES))
@quick
def test_the_native_quantizer_on_any_scheme(scheme, rows, cols, dtype):
    torch.manual_seed(0)
    cases.check_quantizer(CpuKernel(), cases.uneven_values(rows, cols + 3).to(dtype)[:, :cols], scheme)


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["fp8_block", "int4_g32_zp", "nvfp4"])
def test_the_native_quantizer_names_a_damaged_weight(name, bad):
    values = torch.randn(300, 203)
    values[299, 202] = bad
    with pytest.raises(CheckpointError, match="down_proj holds NaN or infinity"):
        quantize_on_any_device(values, parse_weight(name), name="down_proj")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"routing": Routing(torch.tensor([0, 2], dtype=torch.int32), 3)}, "past the last expert, 1"),
        ({"routing": Routing(torch.tensor([0, 1]), 2)}, "contiguous int32"),
        ({"routing": Routing(torch.zeros(3, dtype=torch.int32), 2)}, "as many for each of 2 rows"),
        ({"pair_scales": torch.ones(1)}, "the pair scales must be"),
        ({"out": torch.empty(2, 7)}, "the output must be"),
        ({"out": torch.empty(8, 2).T}, "the output must be"),
    ],
)
def test_routing_that_does_not_fit_is_refused(change, message):
    kernel, routing = CpuKernel(), Routing(torch.tensor([0, 1], dtype=torch.int32), 2)
    weight = stack([kernel.prepare(uneven_weight("int4_g32", 8, 32))] * 2)
    operands = GroupedOperands(torch.ones(2, 32), weight, None, routing, None, torch.empty(2, 8), None, None, CPU)
    with pytest.raises(ValueError, match=message):
        kernel.multiply_grouped(operands._replace(**change))


@pytest.mark.parametrize("row", [-1, 8])
def test_a_row_outside_the_weight_is_refused(row):
    kernel = CpuKernel()
    with pytest.raises(IndexError, match="outside 0 to 7"):
        kernel.look_up(kernel.prepare(uneven_weight("int4_g32", 8, 32)), torch.tensor([row]))


@pytest.mark.parametrize(
    ("name", "tensor"), [("int4_g32", "scales"), ("int5_g32_zp", "zeros"), ("fp8_block", "scales")]
)
def test_a_lookup_refuses_scales_that_are_too_few(name, tensor):
    kernel = CpuKernel()
    weight = kernel.prepare(uneven_weight(name, 200, 64))
    with pytest.raises(ValueError, match="contiguous values on cpu"):
        kernel.look_up(replace(weight, **{tensor: getattr(weight, tensor)[1:]}), torch.tensor([199]))


def test_a_form_that_the_cpu_lacks_never_runs():
    kernel = CpuKernel()
    with pytest.raises(UnsupportedError, match="cannot run the amx kernels"):
        CpuKernel("amx")
    operands = Operands(torch.ones(1, 32), kernel.prepare(uneven_weight("int4_g32", 8, 32)), None, None, None, CPU)
    with pytest.raises(RuntimeError, match="the cpu kernel failed"):
        kernel.multiply(operands._replace(config=(len(kernel.isas),)))


@pytest.mark.parametrize(
    ("name", "fault"),
    list(itertools.product(["fp8_block", "int4_g32"], ["one scale", "one code", "the last column", "an 8-bit input"])),
)
def test_the_tolerance_fails_on_a_wrong_kernel(name, fault):
    weight, x, input = uneven_weight(name, 200, 391), torch.randn(8, 391).bfloat16(), None
    expected = x.double() @ dequantize(weight).double().T
    if fault == "one scale":
        weight.scales[:, 2] *= 1.05
    elif fault == "one code":
        weight.codes[weight.scales[:, -2].argmax(), -9] ^= 0x88
    elif fault == "the last column":
        x[:, -1] = 0
    else:
        input = INT8_TOKEN
    with pytest.raises(AssertionError):
        assert_within_rounding(multiply(CpuKernel(), x, weight, input=input), expected)
