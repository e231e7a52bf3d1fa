"""Random multiplications, and the comparison with the reference kernel."""

from dataclasses import replace

import torch

from tests.support.closeness import assert_within_rounding
from vllm_mixedq.kernels.base import Operands
from vllm_mixedq.kernels.cuda.launches import Weights, unsplit_launches
from vllm_mixedq.kernels.reference import ReferenceKernel
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.schema import FP8_BLOCK, FP8_G128, FP8_STATIC, FP8_TOKEN, ceil_div
from vllm_mixedq.schemes.targets import CPU

FP8_INPUTS = (FP8_G128, FP8_TOKEN, FP8_STATIC)
FINITE_CODES = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)


def dtypes_of(sm):
    return [torch.float16] if sm < 80 else [torch.bfloat16, torch.float16]


def inputs_of(sm):
    return [None, *FP8_INPUTS] if sm >= 89 else [None]


def random_input(m, k, dtype, generator):
    """Every token and group has a size of its own, so that a wrong scale shows."""
    sizes = (0.5 + 2 * torch.rand(m, ceil_div(k, 128), generator=generator)).repeat_interleave(128, 1)[:, :k]
    return (torch.randn(m, k, generator=generator) * sizes).to(dtype)


def problem(m, n, k, dtype=torch.float16, input=None, block=(128, 128), bias=True):
    generator = torch.Generator().manual_seed(m + 1000 * n + k)
    codes = FINITE_CODES[torch.randint(len(FINITE_CODES), (n, k), generator=generator)]
    scales = (0.5 + torch.rand(ceil_div(n, block[0]), ceil_div(k, block[1]), generator=generator)) / (100 * k**0.5)
    return Operands(
        random_input(m, k, dtype, generator),
        QuantizedWeight(FP8_BLOCK, n, k, block, codes, scales),
        torch.randn(n, generator=generator).to(dtype) if bias else None,
        input,
        torch.tensor([0.013]) if input == FP8_STATIC else None,
        CPU,
    )


def moved(operands, device):
    def move(tensor):
        return None if tensor is None else tensor.to(device)

    weight = replace(operands.weight, codes=move(operands.weight.codes), scales=move(operands.weight.scales))
    return operands._replace(
        x=move(operands.x), weight=weight, bias=move(operands.bias), input_scale=move(operands.input_scale)
    )


def multiply(card, operands, config=None):
    return card.kernel.multiply(moved(operands, card.device)._replace(config=config)).cpu()


def reference(operands):
    """In float32, and on the CPU, whose division is exact."""
    operands = moved(operands, "cpu")
    return ReferenceKernel().multiply(operands._replace(x=operands.x.float()))


def check(card, operands, config=None):
    out = multiply(card, operands, config)
    assert out.dtype == operands.x.dtype
    assert_within_rounding(out, reference(operands))


def check_every_launch(card, dtype, input):
    """Every edge is ragged, and K is long enough to go round the deepest pipeline."""
    for index, launch in enumerate(unsplit_launches(card.sm, Weights(input=input))):
        is_streaming = launch.tokens <= 16
        n, steps = (37, 2 * launch.depth // launch.row_warps + 1) if is_streaming else (133, 6)
        block = [(24, 128), (1, 1 << 20), (128, 128)][index % 3]
        operands = problem(launch.tokens + 3, n + 3 * (index % 2), 128 * steps + 80, dtype, input, block)
        for splits in (1, 3) if launch.row_warps == 1 else (1 + index % 2,):
            check(card, operands, tuple(launch._replace(splits=splits)))
