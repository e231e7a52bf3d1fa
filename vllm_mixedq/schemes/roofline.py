"""Estimate a GEMM's time from the bytes, instructions and products that it takes, and a device's rates."""

import math
from typing import NamedTuple

from vllm_mixedq.schemes.cards import Card, typical_card
from vllm_mixedq.schemes.kernel_costs import KernelCost
from vllm_mixedq.schemes.schema import WeightScheme, size_in_bytes
from vllm_mixedq.schemes.targets import CPU, Target

# An H100 copies at 3.0 of its 3.35 TB/s, and cuBLAS reaches about 800 of its 989 TFLOPS.
_SUSTAINED_BANDWIDTH, _SUSTAINED_FLOPS = 0.9, 0.8
_SUSTAINED_ISSUE = 0.8
_LANES_PER_MULTIPROCESSOR = 128
_L2_BYTES_PER_CLOCK = 21
# Published FP8 times on an H100 are this much above their bytes at a copy's rate.
_LAUNCH_MICROSECONDS = 2.5
# The limits overlap, but not perfectly. Under this norm two equal ones take 1.26 times as long as either.
_OVERLAP_NORM = 3
_ACTIVATION_BYTES = 2


class Rates(NamedTuple):
    """What a device sustains in a microsecond."""

    name: str
    memory_bytes: float
    l2_bytes: float
    instructions: float
    """Summed over the lanes of a warp or a vector."""
    flops: float
    launch_microseconds: float

    @staticmethod
    def of_card(card: Card) -> "Rates":
        clocks = card.num_multiprocessors * card.gigahertz * 1e3
        return Rates(
            name=card.name,
            memory_bytes=_SUSTAINED_BANDWIDTH * card.gigabytes_per_second * 1e3,
            l2_bytes=_L2_BYTES_PER_CLOCK * clocks,
            instructions=_SUSTAINED_ISSUE * _LANES_PER_MULTIPROCESSOR * clocks,
            flops=_SUSTAINED_FLOPS * card.teraflops * 1e6,
            launch_microseconds=_LAUNCH_MICROSECONDS,
        )

    @staticmethod
    def of_target(target: Target) -> "Rates":
        return _CPU_RATES if target == CPU else Rates.of_card(typical_card(target))


# From benchmarks/cpu_report.py. An "instruction" is the work of decoding one weight.
_CPU_RATES = Rates(
    name="2 Zen 3 cores", memory_bytes=57e3, l2_bytes=math.inf, instructions=110e3, flops=300e3, launch_microseconds=25
)


class GemmShape(NamedTuple):
    """An `[N, K]` weight on one rank, or a stack of experts of that shape."""

    rows: int
    cols: int
    num_experts: int = 1
    routed_share: float = 1.0
    """The share of the tokens that go to each expert."""

    def num_active(self, num_tokens: int) -> float:
        """Return the expected number of experts that get a token, if routing is uniform."""
        return self.num_experts * (1 - (1 - self.routed_share) ** num_tokens)

    def tokens_per_matrix(self, num_tokens: int) -> float:
        return num_tokens * self.routed_share * self.num_experts / self.num_active(num_tokens)


def estimate_microseconds(
    cost: KernelCost, weight: WeightScheme | None, shape: GemmShape, num_tokens: int, rates: Rates
) -> float:
    """Return the estimated time of one GEMM whose weight is in no cache."""
    tokens, num_weights = shape.tokens_per_matrix(num_tokens), shape.rows * shape.cols
    bandwidth = cost.bandwidth_share * rates.memory_bytes
    weight_bytes = size_in_bytes(weight, shape.rows, shape.cols)
    scratch_bytes = cost.scratch_bytes * num_weights
    first_pass = (weight_bytes + scratch_bytes) / bandwidth if scratch_bytes else 0.0
    limits = (
        ((scratch_bytes or weight_bytes) + _ACTIVATION_BYTES * tokens * (shape.rows + shape.cols)) / bandwidth,
        _ACTIVATION_BYTES * tokens * num_weights / cost.tile_rows / rates.l2_bytes,
        cost.instructions * num_weights * max(1.0, tokens / cost.tile_tokens) / rates.instructions,
        2 * tokens * num_weights / (cost.flops_share * rates.flops),
    )
    gemm = sum(limit**_OVERLAP_NORM for limit in limits) ** (1 / _OVERLAP_NORM)
    return cost.num_launches * rates.launch_microseconds + shape.num_active(num_tokens) * (first_pass + gemm)
