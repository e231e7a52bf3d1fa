"""The lookup equals `decoded_rows` exactly, and slabs on cuBLAS give the reference's result."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.kernels.triton.cases import DEVICE, ON_GPU, assert_close, check, gaussian, problem, quantized
from tests.kernels.triton.schemes import HALVES, WEIGHTS
from vllm_mixedq.kernels.triton.launch import dequantization
from vllm_mixedq.kernels.triton.launch.kernel import SLABS, TritonKernel
from vllm_mixedq.kernels.triton.offline import compile_launch, empty_operands
from vllm_mixedq.numerics import packing, sharding
from vllm_mixedq.numerics.weights import decoded_rows


def _ids(*numbers, dtype=torch.int64):
    return torch.tensor(numbers, dtype=dtype, device=DEVICE)


def _assert_looks_up_exactly(weight, ids):
    rows, expected = TritonKernel().look_up(weight, ids), decoded_rows(weight, ids.long())
    assert rows.dtype == torch.float32
    assert torch.equal(rows.view(torch.int32), expected.contiguous().view(torch.int32))


@pytest.mark.parametrize("cols", [301, 512])
@pytest.mark.parametrize("weight", WEIGHTS)
def test_every_weight_is_looked_up_exactly(weight, cols):
    _assert_looks_up_exactly(quantized(gaussian(139, cols), weight), _ids(138, 0, 7, 7, 129, 50))


@pytest.mark.parametrize("name", ["fp8", "fp8_e5m2", "fp6_e2m3", "fp6_e3m2", "fp4", *(f"int{n}" for n in range(2, 9))])
def test_every_code_is_looked_up_exactly(name):
    weight = quantized(gaussian(8, 256), f"{name}_channel")
    bits = weight.scheme.element.bits
    # Each code comes at each place in an octet. e5m2's NaNs, whose bits a GPU may change, are left out.
    every = (torch.arange(256) + torch.arange(8)[:, None]) % (1 << bits)
    every = every.where(every % 128 <= 0x7C, 0) if name == "fp8_e5m2" else every
    _assert_looks_up_exactly(replace(weight, codes=packing.pack(every.byte().to(DEVICE), bits)), _ids(*range(8)))


@pytest.mark.parametrize("weight", ["nvfp4", "fp8_block", "int3_32x32_zp"])
def test_joined_shards_are_looked_up_with_their_own_scales(weight):
    shards = [quantized(gaussian(rows, 256, seed=rows) * rows / 50, weight) for rows in (144, 24, 48)]
    _assert_looks_up_exactly(sharding.join_rows(shards), _ids(*range(0, 216, 5), dtype=torch.int32))


def test_ids_may_be_strided_or_absent():
    weight = quantized(gaussian(20, 64), "int5_g32_zp")
    _assert_looks_up_exactly(weight, _ids(3, 99, 19, 99)[::2])
    assert TritonKernel().look_up(weight, _ids()).shape == (0, 64)


def test_a_row_that_the_weight_lacks_is_nan_and_is_not_read():
    rows = TritonKernel().look_up(quantized(gaussian(20, 64), "int5_g32_zp"), _ids(-1, 19, 20, 2**32 + 1))
    assert rows[[0, 2, 3]].isnan().all() and rows[1].isfinite().all()


def test_ids_that_would_be_misread_are_refused():
    weight = quantized(gaussian(20, 64), "int4_g32")
    for ids in (_ids(1, dtype=torch.float32), _ids(1, 2)[None], _ids(1).to("meta")):
        with pytest.raises(ValueError, match="must be a vector of int32 or int64"):
            TritonKernel().look_up(weight, ids)


@pytest.mark.parametrize(
    ("weight", "cols", "sm"),
    [
        ("int5_g64_zp", 4096, 90),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("fp8_block", 4096, 75), ("nvfp4", 4096, 120), ("int3_g32", 576, 80)]
        ),
    ],
)
def test_both_kernels_compile_and_store_vectors(weight, cols, sm):
    operands = empty_operands(weight, "none", sm, (512, 4096, cols), torch.float16)
    _, look_up = dequantization.plan_look_up(operands.weight, operands.x.new_empty(3, dtype=torch.int64))
    for launch in (look_up, *dequantization.plan_slabs(operands).launches):
        binary = compile_launch(launch, sm)
        assert binary.stack_bytes == 0
        assert {opcode.removesuffix(".SYS") for opcode in binary.opcodes if opcode.startswith("STG")} == {"STG.E.128"}


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("weight", ["int5_g64_zp", "nvfp4"])
def test_slabs_fill_their_slices_of_the_output(weight, dtype, bias, monkeypatch):
    monkeypatch.setattr(dequantization, "MAX_SLAB_BYTES", 2 * 200 * 30)
    operands = problem(weight, "none", 90, (257, 70, 200), dtype, bias)._replace(config=SLABS)
    plan = dequantization.plan_slabs(operands)
    assert [rows.stop for rows in plan.slabs] == [30, 60, 70]
    assert torch.equal(check(operands), plan.run(operands.x, operands.bias))

    plan.launches[2].arguments["first_row"] -= 1
    with pytest.raises(AssertionError):
        assert_close(plan.run(operands.x, operands.bias), operands)


@pytest.mark.parametrize(
    ("rows", "cols", "heights"),
    [(4096, 4096, [4096]), (28672, 4096, [14336] * 2), (8192, 28672, [2048] * 4), (16400, 4096, [8448, 7952])],
)
def test_slabs_are_even_and_share_one_bounded_buffer(rows, cols, heights):
    plan = dequantization.plan_slabs(empty_operands("int5_g64_zp", "none", 90, (4096, rows, cols)))
    assert [slab.stop - slab.start for slab in plan.slabs] == heights
    assert plan.buffer.nbytes <= 128 << 20
    assert all(launch.arguments["Out"]._base is plan.buffer for launch in plan.launches)


@pytest.mark.parametrize(("tokens", "is_invariant"), [(3, False), (257, True)])
def test_small_and_invariant_batches_keep_the_default(tokens, is_invariant, monkeypatch):
    monkeypatch.setattr(dequantization, "multiply_slab", None)
    operands = problem("int5_g64_zp", "none", 90, (tokens, 8, 64))._replace(batch_invariant=is_invariant)
    assert torch.equal(check(operands._replace(config=SLABS)), check(operands))


def test_slabs_and_the_lookup_read_no_value_on_the_host(monkeypatch):
    launches = []
    for module in ("kernel", "dequantization"):
        monkeypatch.setattr(
            f"vllm_mixedq.kernels.triton.launch.{module}.run", lambda launch, _: launches.append(launch)
        )
    with FakeTensorMode():
        operands = empty_operands("int5_g64_zp", "none", 90, (512, 28672, 4096))._replace(config=SLABS)
        out = TritonKernel().multiply(operands)
        rows = TritonKernel().look_up(operands.weight, operands.x.new_empty(3, dtype=torch.int64))
    assert (out.shape, rows.shape) == ((512, 28672), (3, 4096))
    assert [launch.function.__name__ for launch in launches] == ["dequantize_rows"] * 3


def test_slabs_refuse_activations_that_are_not_16_bit():
    for input, dtype in (("fp8_token", torch.bfloat16), ("none", torch.float32)):
        with pytest.raises(ValueError, match="needs 16-bit activations"):
            check(problem("fp8_channel", input, 90, (3, 8, 64), dtype)._replace(config=SLABS))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_slabs_and_the_lookup_replay_in_a_cuda_graph(monkeypatch):
    monkeypatch.setattr(dequantization, "MAX_SLAB_BYTES", 1 << 20)
    operands, kernel = problem("int5_g64_zp", "none", 90, (300, 1200, 1024))._replace(config=SLABS), TritonKernel()
    x, ids, graph = torch.zeros_like(operands.x), _ids(0, 0), torch.cuda.CUDAGraph()
    expected = check(operands)
    _assert_looks_up_exactly(operands.weight, ids)
    with torch.cuda.graph(graph):
        out, rows = kernel.multiply(operands._replace(x=x)), kernel.look_up(operands.weight, ids)
    x.copy_(operands.x)
    ids.copy_(_ids(1199, 5))
    graph.replay()
    assert torch.equal(out, expected)
    assert torch.equal(rows, decoded_rows(operands.weight, ids))
