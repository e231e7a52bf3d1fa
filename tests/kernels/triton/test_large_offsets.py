"""Offsets past 2**31. The tensors are reserved but mostly untouched, and the interpreter runs only the last program."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from tests.kernels.triton.cases import DEVICE, ON_GPU, assert_close, gaussian, operands_of, problem, quantized
from vllm_mixedq.kernels.triton.launch import plan_input_quantization, plan_launches, run
from vllm_mixedq.numerics.inputs import quantize_input
from vllm_mixedq.schemes.schema import INT8_TOKEN

pytestmark = pytest.mark.skipif(ON_GPU and torch.cuda.mem_get_info()[0] < 2**33, reason="needs 8 GiB of GPU memory")


def _run_last_program(launch):
    if ON_GPU:
        run(launch, DEVICE)
        return
    grid = (*launch.grid, 1)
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
