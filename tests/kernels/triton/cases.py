"""Operands for the Triton tests, and the comparison with the reference kernel."""

import re

import pytest
import torch
from torch import Tensor

from vllm_mixedq.kernels.base import GroupedOperands, Operands, Routing
from vllm_mixedq.kernels.reference import ReferenceKernel
from vllm_mixedq.kernels.triton.launch.kernel import TritonKernel
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.stacks import stack
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.fallback import why_not_native
from vllm_mixedq.schemes.names import parse_input, parse_weight
from vllm_mixedq.schemes.targets import Target, gpu

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")

# The largest and the RMS error that rounding to the output's type explains, relative to the result's size.
# Narrow groups round each operand to that type too.
_BOUNDS = {torch.bfloat16: (1e-2, 4.5e-3), torch.float16: (1.5e-3, 6e-4), torch.float32: (1e-5, 2e-6)}
# A GPU may sum FP8 products in 14 bits, and SM89 rounds twice on the way to FP8, which moves a few inputs by a code.
_QUANTIZED_INPUT_BOUNDS_ON_GPU = (3e-2, 1e-2)


def target_for(sm: int) -> Target:
    """Return the SM that the interpreter should stand in for, or the card if there is one."""
    if not ON_GPU:
        return gpu(sm)
    major, minor = torch.cuda.get_device_capability()
    return gpu(10 * major + minor)


def gaussian(*shape: int, seed: int = 0) -> Tensor:
    """Return a matrix whose rows and runs of 16 columns differ in size, so that a wrong scale shows."""
    generator = torch.Generator().manual_seed(seed)
    rows, cols = shape
    by_row = 2 ** torch.rand(rows, 1, generator=generator)
    by_run = 4 ** torch.rand(cols // 16 + 1, generator=generator).repeat_interleave(16)[:cols]
    return (torch.randn(rows, cols, generator=generator) * by_row * by_run / 4).to(DEVICE)


def quantized(values: Tensor, name: str) -> QuantizedWeight:
    scheme = parse_weight(name)
    assert scheme is not None
    return quantize(values, scheme)


def operands_of(x: Tensor, weight: QuantizedWeight, input: str, sm: int, bias: bool = False) -> Operands:
    scheme, target = parse_input(input), target_for(sm)
    if reason := why_not_native(weight.scheme, scheme, target):
        assert ON_GPU, reason
        pytest.skip(reason)
    stored_scale = torch.tensor([0.02], device=DEVICE) if scheme and scheme.static else None
    biases = gaussian(1, weight.rows, seed=3)[0].to(x.dtype) if bias else None
    return Operands(x, weight, biases, scheme, stored_scale, target)


def problem(
    weight: str,
    input: str,
    sm: int,
    shape: tuple[int, int, int],
    dtype: torch.dtype = torch.bfloat16,
    bias: bool = False,
) -> Operands:
    """Return random operands of shape (M, N, K)."""
    tokens, rows, cols = shape
    x = gaussian(tokens, cols, seed=1).to(dtype)
    return operands_of(x, quantized(gaussian(rows, cols, seed=2), weight), input, sm, bias)


def assert_close(out: Tensor, operands: Operands) -> None:
    _assert_within_bounds(out, ReferenceKernel().multiply(operands), operands)


def _assert_within_bounds(out: Tensor, expected: Tensor, operands: Operands | GroupedOperands) -> None:
    """Bound the largest error, which shows one bad tile, and the RMS error, which shows a small bias."""
    assert (out.shape, out.dtype) == (expected.shape, expected.dtype)
    max_bound, rms_bound = _QUANTIZED_INPUT_BOUNDS_ON_GPU if ON_GPU and operands.input else _BOUNDS[out.dtype]
    expected = expected.double()
    errors = (out.double() - expected).abs()
    worst = divmod(int(errors.argmax()), out.shape[1])
    assert errors.max() <= max_bound * expected.abs().max(), f"at {worst}: {out[worst]}, not {expected[worst]}"
    assert errors.norm() <= rms_bound * expected.norm(), f"RMS error {errors.norm() / expected.norm():.2e}"


def check(operands: Operands) -> Tensor:
    out = TritonKernel().multiply(operands)
    assert_close(out, operands)
    return out


def assert_no_wgmma_hazard(binary, label: str) -> None:
    """Require too that it is by design: a kernel whose `wgmma`s read registers never leaves one running."""
    assert not binary.wgmma_hazards, label
    if re.search(r"GMMA\S* R\d+, R\d+", binary.sass):
        assert set(re.findall(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", binary.sass)) == {"0x0"}, label


def shuffled_ids(*counts: int, unrouted: int = 0) -> list[int]:
    """Return so many pairs for each expert, and some for none."""
    ids = torch.tensor([-1 - turn for turn in range(unrouted)] + [e for e, n in enumerate(counts) for _ in range(n)])
    return ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].tolist()


def grouped_problem(
    weight: str,
    input: str,
    sm: int,
    shape: tuple[int, int, int],
    ids: list[int],
    pairs_per_row: int = 1,
    dtype: torch.dtype = torch.bfloat16,
) -> GroupedOperands:
    """Return random operands for experts of shape (E, N, K), with biases and pair scales."""
    num_experts, rows, cols = shape
    # Experts differ in size, so that another one's scales show.
    experts = [quantized(gaussian(rows, cols, seed=10 + e) * (1 + e % 4 / 2), weight) for e in range(num_experts)]
    dense = operands_of(gaussian(len(ids) // pairs_per_row, cols, seed=1).to(dtype), experts[0], input, sm)
    return GroupedOperands(
        dense.x,
        stack(experts),
        gaussian(num_experts, rows, seed=3).to(dtype),
        Routing(torch.tensor(ids, dtype=torch.int32, device=DEVICE), num_experts),
        0.5 + torch.rand(len(ids), generator=torch.Generator().manual_seed(4)).to(DEVICE),
        dense.x.new_empty(len(ids), rows),
        dense.input,
        dense.input_scale,
        dense.target,
    )


def check_grouped(operands: GroupedOperands) -> Tensor:
    """Multiply into a slice of a larger matrix, none of which may change but the pairs that have an expert."""
    is_routed, (num_pairs, rows) = operands.routing.expert_ids >= 0, operands.out.shape
    surround = operands.out.new_full((num_pairs + 1, rows + 32), torch.nan)
    out, expected = surround[:-1, 16:-16], torch.empty_like(operands.out)
    TritonKernel().multiply_grouped(operands._replace(out=out))
    ReferenceKernel().multiply_grouped(operands._replace(out=expected))
    result = out[is_routed]
    if len(result):
        _assert_within_bounds(result, expected[is_routed], operands)
    out[is_routed] = torch.nan
    assert surround.isnan().all(), "written outside the routed pairs"
    return result
