"""Triton's real JIT and launcher, over a driver that runs nothing. `test_launch.py` gives this file its own process.

A bound call must hand the driver just what the JIT would, for tensors other than those that it was bound with.
"""

import ctypes
import gc
import re
import weakref
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks import stand_in_driver
from tests.support.pretend_gpu import OpRecorder
from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.layers import experts
from vllm_mixedq.kernels.layers.packed_weight import PackedWeight
from vllm_mixedq.kernels.triton.launch import dequantization
from vllm_mixedq.kernels.triton.launch import kernel as triton_launch
from vllm_mixedq.kernels.triton.launch.grouped_launch import plan_grouped
from vllm_mixedq.kernels.triton.launch.kernel import DEPENDENT_LAUNCH, SLABS, TritonKernel, plan_launches
from vllm_mixedq.kernels.triton.launch.plain_experts import plan_plain_experts
from vllm_mixedq.kernels.triton.offline import empty_grouped_operands, empty_operands

SM, ROWS, COLS = 90, 256, 1024
_PARAMETER = re.compile(r"\.param [^,)]*?\.[a-z](\d+) [^,)\[]*(?:\[(\d+)\])?\s*[,)]")


class LaunchConfig(ctypes.Structure):
    _fields_ = (("grid_and_block", ctypes.c_uint * 6), ("shared_bytes", ctypes.c_uint), ("stream", ctypes.c_void_p))
    _fields_ += (("attributes", ctypes.c_void_p), ("num_attributes", ctypes.c_uint))


class Received(NamedTuple):
    """What the driver was given. A parameter is a list of words, of which only a TMA descriptor has several."""

    function: int
    config: tuple
    parameters: list[list[int]]


@pytest.fixture(scope="module")
def received_from(tmp_path_factory):
    """Return a function that makes a call, and returns its launches."""

    library = stand_in_driver.install(tmp_path_factory.mktemp("driver"), SM)
    sizes, log = {}, []

    def on_load(module, function, name, files, *_):
        with open(files[f"{name}.ptx"]) as file:
            header = file.read().partition(".entry")[2].partition("{")[0]
        sizes[function] = [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(header)]

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(LaunchConfig), ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(config, function, parameters):
        values = [ctypes.string_at(parameters[index], size) for index, size in enumerate(sizes[function])]
        words = [[int.from_bytes(value[at : at + 8], "little") for at in range(0, len(value), 8)] for value in values]
        log.append(
            Received(
                function,
                (*config[0].grid_and_block, config[0].shared_bytes, config[0].num_attributes, config[0].stream),
                words,
            )
        )

    triton.knobs.runtime.kernel_load_end_hook.add(on_load)
    ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value

    def received(call):
        log.clear()
        call()
        return list(log)

    received.keep_alive = on_launch
    return received


def assert_launches_as_planned(received_from, call, launches, given):
    """`call` may put each tensor that is not `given` wherever it has allocated room that nothing else uses."""
    expected = received_from(lambda: [function[grid](**arguments) for function, grid, arguments in launches])
    values = [value for launch in launches for value in launch.arguments.values()]
    tensors = [value.base if isinstance(value, TensorDescriptor) else value for value in values]
    own = {tensor.data_ptr(): tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor)}
    for tensor in given:
        own.pop(None if tensor is None else tensor.data_ptr(), None)

    allocated, new_empty = [], torch.Tensor.new_empty

    def allocate(*arguments, **keywords):
        allocated.append(new_empty(*arguments, **keywords))
        return allocated[-1]

    with mock.patch.object(torch.Tensor, "new_empty", allocate):
        got = received_from(call)
    assert len(got) == len(expected) == len(launches)
    moved = {}
    for one, other in zip(got, expected, strict=True):
        assert (one.function, one.config) == (other.function, other.config)
        assert one.config[-1] == stand_in_driver.STREAM and len(one.parameters) > 4
        for words, planned in zip(one.parameters, other.parameters, strict=True):
            first = moved.setdefault(planned[0], words[0]) if planned[0] in own else planned[0]
            assert words == [first, *planned[1:]]
    assert moved.keys() == own.keys()
    end = 0
    for start, size in sorted((moved[address], size) for address, size in own.items()):
        assert start >= end and start % 16 == 0
        end = start + size
        assert any(room.data_ptr() <= start and end <= room.data_ptr() + room.nbytes for room in allocated)


def dense(weight, input, tokens):
    return empty_operands(weight, input, SM, (tokens, ROWS, COLS), device="cpu")


def spec_of(operands):
    return ops.OpSpec.for_weight(
        operands.weight, [ops.KernelRange("triton")], input=operands.input, target=operands.target
    )


def linear(operands):
    return ops.linear(*operands.tensors, str(spec_of(operands)))


def names(launches):
    return [launch.function.__name__ for launch in launches]


@pytest.mark.parametrize("multiply", [linear, TritonKernel().multiply], ids=["op", "kernel"])
@pytest.mark.parametrize(
    ("weight", "input", "tokens", "functions"),
    [
        ("int5_g64_zp", "none", 1, ["gemm", "sum_splits"]),
        ("fp8_block", "fp8_g128", 600, ["quantize_input", "gemm"]),
    ],
)
def test_a_dense_call(received_from, multiply, weight, input, tokens, functions):
    first, second = dense(weight, input, tokens), dense(weight, input, tokens)
    multiply(first)
    _, launches = plan_launches(second)
    assert names(launches) == functions
    assert isinstance(launches[-1].arguments.get("X"), TensorDescriptor) == (tokens == 600)
    with mock.patch.object(triton_launch, "plan_launches", side_effect=AssertionError("planned again")):
        assert_launches_as_planned(received_from, lambda: multiply(second), launches, second.tensors)


def test_only_a_dependent_launch_asks_the_driver_for_one(received_from):
    def num_attributes(operands):
        return [launch.config[-2] for launch in received_from(lambda: kernel.multiply(operands))]

    kernel, operands = TritonKernel(), dense("fp8_channel", "fp8_token", 1)
    raced = operands._replace(config=DEPENDENT_LAUNCH)
    assert [count + 1 for count in num_attributes(operands)] == num_attributes(raced)
    assert_launches_as_planned(received_from, lambda: kernel.multiply(raced), plan_launches(raced)[1], raced.tensors)


def test_slabs_go_through_a_new_buffer_at_each_call(received_from, monkeypatch):
    monkeypatch.setattr(dequantization, "MAX_SLAB_BYTES", ROWS * COLS)
    first, second = (dense("int5_g64_zp", "none", 300)._replace(bias=None, config=SLABS) for _ in range(2))
    kernel, launches = TritonKernel(), dequantization.plan_slabs(second).launches
    kernel.multiply(first)
    with mock.patch.object(triton_launch, "plan_slabs", None), mock.patch.object(torch, "mm") as mm:
        assert_launches_as_planned(received_from, lambda: kernel.multiply(second), launches, second.tensors)
    assert [call.kwargs["out"].storage_offset() for call in mm.call_args_list] == [0, ROWS // 2]


def test_a_lookup_is_one_launch(received_from):
    kernel, (first, weight) = TritonKernel(), (dense("int5_g64_zp", "none", 1).weight for _ in range(2))
    kernel.look_up(first, torch.arange(3))
    ids = torch.arange(3)
    _, launch = dequantization.plan_look_up(weight, ids)
    given = ids, weight.codes, weight.scales, weight.zeros
    with mock.patch.object(triton_launch, "plan_look_up", None):
        assert_launches_as_planned(received_from, lambda: kernel.look_up(weight, ids), [launch], given)


@pytest.mark.parametrize(
    "change",
    [
        lambda operands: operands._replace(x=operands.x.new_empty(2, COLS)),
        lambda operands: operands._replace(x=operands.x.new_empty(1, COLS + 16)[:, :COLS]),
        lambda operands: operands._replace(bias=operands.bias.new_empty(ROWS + 1)[1:]),
    ],
    ids=["batch", "stride", "alignment"],
)
def test_other_operands_get_their_own_plan(received_from, change):
    operands = dense("int5_g64_zp", "none", 1)
    linear(operands)
    changed = change(operands)
    plan, bind = plan_launches(changed)[1], TritonKernel.bind
    with mock.patch.object(TritonKernel, "bind", autospec=True, side_effect=bind) as binding:
        linear(changed)
    assert binding.call_count == 1
    assert_launches_as_planned(received_from, lambda: linear(changed), plan, changed.tensors)


def test_a_bound_layer_still_refuses_what_does_not_fit(received_from):
    operands = dense("int5_g64_zp", "none", 1)
    linear(operands)
    for bias in (operands.bias[:-16], operands.bias.half(), operands.bias.new_empty(ROWS, 2)[:, 0]):
        with pytest.raises(ValueError, match="the bias must be"):
            linear(operands._replace(bias=bias))


def test_operands_that_share_an_address_are_not_bound(received_from):
    operands = dense("int5_g64_zp", "none", 1)
    assert TritonKernel().bind(operands._replace(bias=operands.x[0, :ROWS])) is None


def test_a_bound_call_keeps_no_tensor(received_from):
    operands = dense("fp8_block", "fp8_g128", 601)
    linear(operands)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in operands.tensors if tensor is not None]
    del operands
    gc.collect()
    assert [storage() for storage in storages] == [None] * 4


def test_an_eager_call_skips_the_op_only_while_nothing_watches(received_from):
    operands = dense("int5_g64_zp", "none", 1)
    packed = PackedWeight(operands.weight, spec_of(operands))
    with mock.patch.object(ops, "linear", side_effect=AssertionError("dispatched")):
        assert len(received_from(lambda: packed.multiply(operands.x, operands.bias))) == 2
    with OpRecorder() as recorder:
        packed.multiply(operands.x, operands.bias)
    assert recorder.ops == ["mixedq::linear"]


def grouped(operands):
    x, *stack, _, pair_scales, out = operands.tensors
    experts.multiply(out, x, operands.routing, pair_scales, *stack, 2, str(spec_of(operands)))


@pytest.mark.parametrize("multiply", [grouped, TritonKernel().multiply_grouped], ids=["layer", "kernel"])
@pytest.mark.parametrize(
    ("tokens", "functions"),
    [(1, ["grouped_gemm", "sum_splits"]), (600, ["quantize_input", "sort_pairs", "grouped_gemm"])],
)
def test_a_grouped_call_sorts_once_for_a_routing(received_from, multiply, tokens, functions):
    first, second = (empty_grouped_operands(dense("fp8_block", "fp8_g128", tokens), 4, 2) for _ in range(2))
    multiply(first)
    launches = plan_grouped(second).launches
    assert names(launches) == functions
    assert_launches_as_planned(received_from, lambda: multiply(second), launches, second.tensors)

    plan = plan_grouped(second)
    assert names(plan.launches) == [name for name in functions if name != "sort_pairs"]
    given = *second.tensors, *(plan.sorting or ())
    assert_launches_as_planned(received_from, lambda: multiply(second), plan.launches, given)


def test_experts_that_are_not_quantized(received_from):
    def tensors_and_routing():
        x, _, bias, routing, pair_scales, out, *_ = empty_grouped_operands(dense("fp8_block", "none", 3), 4, 2)
        weight = x.new_empty(4, ROWS, COLS)
        return (x, weight, None, None, None, None, bias, routing.expert_ids, pair_scales, out), routing

    first, routing = tensors_and_routing()
    bound = experts._bind(None, None, routing, first)
    second, routing = tensors_and_routing()
    x, weight, *_, bias, _, pair_scales, out = second
    launches = plan_plain_experts(x, weight, bias, routing, pair_scales, out, True, 80).launches
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in second]
    assert_launches_as_planned(received_from, lambda: bound(x, routing, addresses), launches, second)
