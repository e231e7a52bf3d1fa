"""What a kernel spends on a GEMM, and the table of that for vLLM's kernels and for 16 bits.

Our own kernels declare theirs in `kernel_support.OWN_KERNELS`. `roofline` turns these counts into a time.
"""

import math
from typing import NamedTuple

from vllm_mixedq.schemes.elements import E4M3
from vllm_mixedq.schemes.targets import CPU, Target
from vllm_mixedq.schemes.vllm_kernels import GemmSpec

_HOPPER = 90
_DATA_CENTER_BLACKWELL = range(100, 120)


class KernelCost(NamedTuple):
    """A kernel's costs at one batch size. The defaults are those of a library's GEMM that decodes nothing."""

    instructions: float = 0.0
    """Of the main loop, for each weight. If over half are integer ones, twice those: their pipe has half the rate."""
    tile_tokens: float = math.inf
    """The tokens that share one decoding of a weight."""
    tile_rows: float = math.inf
    """The weight's rows that share one read of the activations from L2, if they are few enough to matter."""
    flops_share: float = 1.0
    """Its rate of products, as a share of cuBLAS's in 16 bits. Narrow activations can take it above 1."""
    bandwidth_share: float = 1.0
    """Its rate of reading, as a share of a copy's."""
    scratch_bytes: float = 0.0
    """What it writes for each weight in a pass before the GEMM, which then reads that in place of the codes."""
    num_launches: int = 1


def mma_sync_share(device: Target) -> float:
    """Return the share of cuBLAS's rate that `mma.sync` can reach. Hopper and Blackwell have a faster instruction."""
    return 0.6 if device.sm == _HOPPER else 0.3 if device.sm in _DATA_CENTER_BLACKWELL else 1.0


def input_gain(gemm: GemmSpec) -> float:
    """Return how much faster the tensor cores multiply this GEMM's activations than 16-bit ones."""
    return 16 / gemm.input.element.bits if gemm.input else 1.0


def unquantized_cost(device: Target) -> KernelCost:
    """Return the cost of torch's 16-bit linear, which on a CPU with no bf16 instructions is far below both rates."""
    return KernelCost(bandwidth_share=0.35, flops_share=0.08) if device == CPU else KernelCost()


# Counted in the SASS for one token and bf16: Humming 0.1.20's for SM90, with zero points in groups of 64, and
# Marlin's in vLLM 0.35. Other types take the figure of 4 bits.
_HUMMING_INSTRUCTIONS = {"int3": 3.5, "int4": 3.4, "int5": 4.1, "int6": 3.5, "int7": 7.6, "int8": 5.8}
_MARLIN_INSTRUCTIONS = {"int4": 2.75, "int8": 4.2, E4M3.name: 2.5}
_MARLIN_ZERO_POINT_INSTRUCTIONS = 0.25


def stock_cost(kernel: str, gemm: GemmSpec, device: Target) -> KernelCost:
    """Return the cost of one of vLLM's kernels. `gemm.input` is what that kernel multiplies."""
    element = gemm.weight.element
    if gemm.input is not None and gemm.input.element == element:
        return KernelCost(flops_share=(0.5 if kernel == "vllm" else 0.8) * input_gain(gemm))
    if kernel == "humming":
        instructions = _HUMMING_INSTRUCTIONS.get(element.name, _HUMMING_INSTRUCTIONS["int4"])
        return KernelCost(instructions=instructions, tile_tokens=176, flops_share=0.85 * input_gain(gemm))
    instructions = _MARLIN_INSTRUCTIONS.get(element.name, _MARLIN_INSTRUCTIONS["int4"])
    instructions += _MARLIN_ZERO_POINT_INSTRUCTIONS * gemm.weight.zero_point
    if kernel == "marlin":
        return KernelCost(instructions=instructions, tile_tokens=64, flops_share=0.85 * mma_sync_share(device))
    # The rest were not counted. Those in CUDA decode as Marlin does, and vLLM's Triton is taken to need twice that.
    if kernel == "vllm":
        return KernelCost(instructions=2 * instructions, tile_tokens=64, flops_share=0.5)
    return KernelCost(instructions=instructions, tile_tokens=256, flops_share=0.85 * input_gain(gemm))
