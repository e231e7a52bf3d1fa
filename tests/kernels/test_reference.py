"""The reference's grouped form for a GPU, which may not read the routing on the host."""

import pytest
import torch

from tests.kernels.triton.cases import grouped_problem, shuffled_ids
from vllm_mixedq.kernels.base import Routing
from vllm_mixedq.kernels.reference import ReferenceKernel, multiply_grouped_without_sync
from vllm_mixedq.kernels.triton.offline import empty_grouped_operands, empty_operands
from vllm_mixedq.numerics.stacks import map_tensors


@pytest.mark.parametrize(
    ("counts", "unrouted"),
    [
        ((0, 0, 0, 0), 2),
        ((0, 1, 0, 0, 0, 0, 1), 0),
        ((0, 0, 0, 0, 0, 4), 0),
        ((40, 0, 0, 0), 0),
        ((0, 0, 0, 40), 0),
        ((1, 1, 1, 37), 0),
        ((21, 1, 1, 1), 16),
        ((5, 5, 5, 5), 0),
        ((6,), 2),
    ],
    ids=str,
)
def test_it_equals_the_form_that_reads_the_routing(counts, unrouted):
    ids = shuffled_ids(*counts, unrouted=unrouted)
    operands = grouped_problem("int5_g32_zp", "int8_token", 80, (len(counts), 24, 64), ids, 2, torch.float32)
    operands.out.fill_(7)
    on_cpu = operands._replace(
        weight=map_tensors(operands.weight, torch.Tensor.cpu),
        routing=Routing(operands.routing.expert_ids.cpu(), len(counts)),
        **{name: getattr(operands, name).to("cpu", copy=True) for name in ("x", "bias", "pair_scales", "out")},
    )
    ReferenceKernel().multiply_grouped(on_cpu)
    multiply_grouped_without_sync(operands)
    torch.testing.assert_close(operands.out.cpu(), on_cpu.out, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("weight", "input"),
    [("fp8_block", "fp8_g128"), ("int5_g64_zp", "none"), ("nvfp4", "nvfp4"), ("mxfp4", "fp8_static")],
)
def test_it_reads_no_value(weight, input):
    """A meta tensor has no values, so any read of one raises."""
    operands = empty_grouped_operands(empty_operands(weight, input, 100, (2, 128, 128)), 2, 2)
    with pytest.raises(RuntimeError):
        operands.routing.expert_ids.tolist()
    ReferenceKernel().multiply_grouped(operands)
