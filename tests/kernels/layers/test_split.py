"""Split linear layers and experts in one launch, against the product with their dequantized weights."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.base import Routing
from vllm_mixedq.kernels.layers import mixed
from vllm_mixedq.kernels.layers.packed_weight import PackedWeight
from vllm_mixedq.kernels.layers.split_experts import ExpertStack, SplitExperts
from vllm_mixedq.kernels.layers.split_linear import SplitLinear
from vllm_mixedq.kernels.ops import KernelRange, OpSpec
from vllm_mixedq.kernels.reference import ReferenceKernel
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.stacks import stack
from vllm_mixedq.schemes.names import parse_weight
from vllm_mixedq.schemes.targets import CPU

COLS, NUM_EXPERTS = 64, 6
REFERENCE = (KernelRange("reference"),)
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def weight_and_spec(name, rows, count=None, ranges=REFERENCE, dtype=torch.float32):
    values = torch.randn(count or 1, rows, COLS) / 8
    if name == "none":
        return (values if count else values[0]).to(dtype), None
    matrices = [quantize(one, parse_weight(name), "rtn", 32 if "hadamard" in name else 1) for one in values]
    weight = stack(matrices) if count else matrices[0]
    return weight, OpSpec.for_weight(weight, ranges, input=None, target=CPU)


def parts_of(*names, **settings):
    torch.manual_seed(0)
    return [PackedWeight(*weight_and_spec(name, 24 + 7 * n, **settings)) for n, name in enumerate(names)]


def product(parts, x, bias, padding=0):
    values = x.float() @ torch.cat([part.dequantize() for part in parts]).T
    return torch.nn.functional.pad(values if bias is None else values + bias[: values.shape[-1]], (0, padding))


def one_graph(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.names.append(op.name())
        return op(*arguments, **keywords or {})


@pytest.mark.parametrize(
    ("names", "together", "padding"),
    [
        (("int3_g32", "nvfp4", "fp8_channel"), (0, 1, 2), 0),
        (("none", "int5_g32_zp", "none"), (1,), 5),
        (("int4_g32", "int8_g32_hadamard", "int6_g32"), (0, 2), 0),
        (("int4_g32_hadamard", "none", "int8_g32_hadamard"), (0, 2), 3),
        (("int4_g32", "none"), (), 3),
    ],
    ids=["three widths", "16 bits and padding", "one rotated", "two rotated", "part by part"],
)
def test_a_split_layer_gives_the_product_with_its_weights(names, together, padding):
    parts = parts_of(*names)
    split = SplitLinear(parts, together, padding)
    bias = torch.randn(sum(part.rows for part in parts) + padding)
    for shape, its_bias in (((2, 3), bias), ((1,), None), ((0,), bias)):
        x = torch.randn(*shape, 2 * COLS)[..., ::2]
        torch.testing.assert_close(split.multiply(parts, x, its_bias), product(parts, x, its_bias, padding), **CLOSE)
    x = torch.randn(5, COLS)
    torch.compiler.reset()
    torch.testing.assert_close(one_graph(split.multiply)(parts, x, bias), product(parts, x, bias, padding), **CLOSE)


def test_16_bit_parts_and_padding_are_in_the_one_op_and_nothing_is_concatenated():
    parts = parts_of("int3_g32", "none", "int5_g32")
    split, x = SplitLinear(parts, (0, 2), padding_rows=4), torch.randn(2, COLS)
    with Ops() as outside:
        split.multiply(parts, x, None)
    assert outside.names == ["mixedq::mixed_linear"]
    with mock.patch.object(ReferenceKernel, "multiply_mixed") as launch, Ops() as inside:
        mixed._linear(
            x, parts[0].mixed_tensors() + parts[2].mixed_tensors(), [parts[1].weight], None, split._description
        )
    assert launch.call_count == 1 and "aten::mm.out" in inside.names
    assert not {"aten::cat", "aten::copy_"} & set(inside.names)


def test_a_rotated_float16_token_that_would_overflow_is_restored_in_every_part():
    parts = parts_of("int8_g32_hadamard", "none", "int6_g32_hadamard", dtype=torch.float16)
    for part in parts:
        (part.weight if part.spec is None else part.weight_scale).data /= 64
    x, bias = torch.tensor([[30000.0], [1.0]]).expand(2, COLS).half(), torch.randn(93).half()
    out = SplitLinear(parts, (0, 2)).multiply(parts, x, bias)
    torch.testing.assert_close(out.float(), product(parts, x, bias), atol=0.05, rtol=0.01)


class Binding(ReferenceKernel):
    """Counts its plans, and records what its bound calls are given."""

    binds = True

    def __init__(self):
        self.plans, self.calls = [], []

    def bind_mixed(self, operands):
        self.plans.append(operands)
        return lambda x, bias, out, routing, addresses: self.calls.append((len(x), addresses))


def test_the_kernel_is_chosen_by_batch_size_inside_the_op_and_each_size_is_planned_once():
    small, large = Binding(), Binding()
    with mock.patch.dict(ops._KERNELS, small=small, large=large):
        ranges = KernelRange("small", (7,), 4), KernelRange("large")
        first, second = (parts_of("int3_g32_zp", "nvfp4", ranges=ranges) for _ in range(2))
        multiply = one_graph(SplitLinear(first, (0, 1)).multiply)
        for parts, num_tokens in ((first, 4), (first, 5), (second, 4)):
            multiply(parts, torch.randn(num_tokens, COLS), None)
    assert [[size for size, _ in kernel.calls] for kernel in (small, large)] == [[4, 4], [5]]
    (plan,) = small.plans
    assert plan.config == (7,) and [part.first_row for part in plan.parts] == [0, 24]
    assert small.calls[0][1] == [0 if tensor is None else tensor.data_ptr() for tensor in plan.tensors]
    assert small.calls[1][1][5] == second[0].weight.data_ptr() != first[0].weight.data_ptr()


def test_what_cannot_share_a_launch_is_refused():
    with pytest.raises(ValueError, match="rotated and padded alike"):
        SplitLinear(parts_of("int4_g32", "int8_g32_hadamard"), (0, 1))
    weight, spec = weight_and_spec("int4_g32", 8)
    reordered = PackedWeight(replace(weight, column_order=torch.randperm(COLS).int()), spec)
    with pytest.raises(ValueError, match="no act-order"):
        SplitLinear([reordered, reordered], (0, 1))
    with pytest.raises(ValueError, match="need the same kernels"):
        SplitLinear([*parts_of("int4_g32"), *parts_of("int3_g32", ranges=[KernelRange("cpu")])], (0, 1))
    parts, x = parts_of("int4_g32", "int3_g32"), torch.randn(2, COLS)
    split = SplitLinear(parts, (0, 1))
    with pytest.raises(ValueError, match="the codes must be"):
        split.multiply(parts[::-1], x, None)
    with pytest.raises(ValueError, match="the bias must be"):
        split.multiply(parts, x, torch.zeros(24))


def stacks_of(layout, **settings):
    torch.manual_seed(0)
    return [
        ExpertStack(
            *weight_and_spec(name, rows, len(members), **settings),
            None,
            first_row=first_row,
            members=members,
            num_local_experts=NUM_EXPERTS,
        )
        for name, first_row, rows, members in layout
    ]


def experts_product(stacks, x, ids, bias, pair_scales):
    weights = torch.zeros(NUM_EXPERTS, bias.shape[1], COLS)
    for one in stacks:
        for index, expert in enumerate(one.members):
            weights[expert, one.first_row : one.first_row + one.rows] = one.dequantize(index)
    rows = x.float().repeat_interleave(len(ids) // max(1, len(x)), 0)
    products = torch.einsum("pk,pnk->pn", rows, weights[ids.long()]) + bias[ids.long()]
    return products * pair_scales[:, None] * (ids >= 0)[:, None]


@pytest.mark.parametrize("suffix", ["", "_hadamard"])
def test_experts_of_several_widths_give_each_pair_its_own_product(suffix):
    # Expert 4 has gate and up at different widths, expert 2 is in 16 bits, and experts 1 and 5 get no token.
    layout = [("int3_g32", 0, 32, (0, 3)), ("int5_g32_zp", 0, 32, (1, 5)), ("int4_g32", 0, 16, (4,))]
    layout = [(name + suffix, *rest) for name, *rest in (*layout, ("int8_g32", 16, 16, (4,)))]
    stacks = stacks_of([("none", 0, 32, (2,)), *layout])
    split, bias = SplitExperts(stacks, together=(1, 2, 3, 4)), torch.randn(NUM_EXPERTS, 32)

    def project(x, ids, pair_scales):
        return split.project(x, Routing(ids, NUM_EXPERTS), top_k=2, bias=bias, pair_scales=pair_scales)

    torch.compiler.reset()
    for run, listed in ((project, [3, 4, -1, 2, 0, 3]), (project, []), (one_graph(project), [4, 0, 2, -1])):
        ids, x, scales = (
            torch.tensor(listed, dtype=torch.int32),
            torch.randn(len(listed) // 2, COLS),
            torch.rand(len(listed)),
        )
        with mock.patch.object(
            ReferenceKernel, "multiply_mixed", autospec=True, side_effect=ReferenceKernel.multiply_mixed
        ) as launch:
            torch.testing.assert_close(run(x, ids, scales), experts_product(stacks, x, ids, bias, scales), **CLOSE)
        assert launch.call_count == bool(listed)
