"""Offsets past 2**31. The tensors are reserved but mostly untouched, and the interpreter runs only the last program."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from tests.kernels.triton.cases import (
    DEVICE,
    ON_GPU,
    assert_close,
    check_grouped,
    gaussian,
    grouped_problem,
    operands_of,
    problem,
    quantized,
)
from vllm_mixedq.kernels.base import Routing
from vllm_mixedq.kernels.triton.launch.dequantization import plan_look_up
from vllm_mixedq.kernels.triton.launch.grouped_launch import Sorting
from vllm_mixedq.kernels.triton.launch.kernel import TritonKernel, plan_input_quantization, plan_launches, run
from vllm_mixedq.numerics.inputs import quantize_input
from vllm_mixedq.numerics.stacks import map_tensors
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.schemes.schema import INT8_TOKEN

pytestmark = pytest.mark.skipif(ON_GPU and torch.cuda.mem_get_info()[0] < 2**33, reason="needs 8 GiB of GPU memory")


def _run_last_program(launch):
    if ON_GPU:
        run(launch, DEVICE)
        return
    grid = (*launch.grid, 1, 1)[:3]
    set_size, set_index = interpreter_builder.set_grid_dim, interpreter_builder.set_grid_idx
    with mock.patch.multiple(
        interpreter_builder,
        set_grid_dim=lambda *_: set_size(*grid),
        set_grid_idx=lambda *_: set_index(*(size - 1 for size in grid)),
    ):
        run(launch._replace(grid=(1,)), DEVICE)


def _ending_with(last_rows, num_rows):
    tensor = last_rows.new_empty(num_rows, *last_rows.shape[1:])
    tensor[-len(last_rows) :] = last_rows
    return tensor


def test_the_last_token_of_a_huge_input_is_quantized():
    last = gaussian(1, 4096).bfloat16()
    codes, scales, launch = plan_input_quantization(_ending_with(last, 524416), INT8_TOKEN, None)
    _run_last_program(launch)
    values, expected_scales = quantize_input(last.cpu(), INT8_TOKEN)
    assert torch.equal(codes[-1].float().cpu(), values.flatten())
    assert scales[0, -1].item() == expected_scales.item()


def test_the_last_token_of_a_huge_input_is_multiplied():
    operands = problem("fp8_block", "none", 80, (1, 16, 4096))
    out, (launch,) = plan_launches(operands._replace(x=_ending_with(operands.x, 524417)))
    _run_last_program(launch)
    assert_close(out[-1:], operands)


@pytest.mark.parametrize(("tokens", "rows", "cols"), [(32769, 65536, 16), (1, 2**19 + 64, 4096)])
def test_the_last_tile_of_a_huge_output_or_weight(tokens, rows, cols):
    x, tail = gaussian(1, cols).bfloat16(), quantized(gaussian(16, cols), "fp8_channel")
    weight = replace(tail, rows=rows, codes=_ending_with(tail.codes, rows), scales=_ending_with(tail.scales, rows))
    out, (launch,) = plan_launches(operands_of(_ending_with(x, tokens), weight, "none", 80))
    _run_last_program(launch)
    assert_close(out[-1:, -16:], operands_of(x, tail, "none", 80))


@pytest.mark.parametrize("weight", ["fp8_channel", "int5_g64"])
def test_the_last_row_of_a_huge_embedding(weight):
    tail = quantized(gaussian(1, 4096), weight)
    rows = 2**31 // tail.packed_cols + 2
    table = replace(tail, rows=rows, codes=_ending_with(tail.codes, rows), scales=_ending_with(tail.scales, rows))
    ids = torch.tensor([rows - 1], dtype=torch.int32, device=DEVICE)
    assert torch.equal(TritonKernel().look_up(table, ids), dequantize(tail))


@pytest.mark.skipif(ON_GPU and torch.cuda.mem_get_info()[0] < 2**34, reason="needs 16 GiB of GPU memory")
def test_the_last_row_of_a_huge_lookup():
    weight = quantized(gaussian(1, 4096), "int5_g64")
    out, launch = plan_look_up(weight, torch.zeros(2**19 + 1, dtype=torch.int32, device=DEVICE))
    _run_last_program(launch)
    assert torch.equal(out[-1:, -256:], dequantize(weight)[:, -256:])


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("weight", "input"), [("fp8_block", "fp8_g128"), ("int8_g128_zp", "none")])
def test_the_last_expert_of_a_huge_stack(weight, input, is_sorted):
    num_experts = 2**31 // (32 * 1024) + 2
    alone = grouped_problem(weight, input, 90, (1, 32, 1024), [0])._replace(batch_invariant=is_sorted)
    routing = Routing(alone.routing.expert_ids + num_experts - 1, num_experts)
    starts = routing.expert_ids.new_zeros(num_experts + 1)
    starts[-1] = 1
    routing.sortings[Sorting] = Sorting(alone.routing.expert_ids, starts)
    stacked = map_tensors(alone.weight, lambda tensor: _ending_with(tensor, num_experts))
    assert stacked.codes[-1].storage_offset() > 2**31
    huge = alone._replace(weight=stacked, bias=_ending_with(alone.bias, num_experts), routing=routing)
    TritonKernel().multiply_grouped(huge)
    assert torch.equal(huge.out, check_grouped(alone))


@pytest.mark.parametrize("splits", [1, 2])
def test_the_last_pair_of_a_huge_input_and_output(splits):
    operands = grouped_problem("fp8_block", "none", 80, (1, 16, 256), [-1, -1, 0])
    operands = operands._replace(config=(*TritonKernel().grouped_configs(operands)[0][:-1], splits))
    memory = operands.x.new_empty(2**31 + 512).as_strided((3, 272), (2**30 + 16, 1))
    x, out = memory[:, :256].copy_(operands.x), memory[:, 256:272]
    TritonKernel().multiply_grouped(operands._replace(x=x, out=out))
    assert torch.equal(out[-1:], check_grouped(operands))
