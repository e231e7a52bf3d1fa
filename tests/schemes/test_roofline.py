"""The estimate agrees with published and recorded measurements, and counts what it says that it does."""

import json
from pathlib import Path

import pytest

from vllm_mixedq.schemes.cards import CARDS, typical_card
from vllm_mixedq.schemes.kernel_costs import KernelCost, stock_cost, unquantized_cost
from vllm_mixedq.schemes.kernel_support import KERNEL_SPECS, NATIVE_CPU, GemmSpec
from vllm_mixedq.schemes.names import parse_input, parse_weight
from vllm_mixedq.schemes.roofline import GemmShape, Rates, estimate_microseconds
from vllm_mixedq.schemes.schema import FP8_BLOCK, FP8_G128
from vllm_mixedq.schemes.targets import CPU, KNOWN_SMS, gpu

H100 = Rates.of_target(gpu(90))
LARGE = GemmShape(28672, 8192)
INT4 = parse_weight("int4_g128")


# From DeepGEMM's README, on an H800: 2668 GB/s at 64 tokens, and 1127 to 1520 TFLOPS at 4096.
@pytest.mark.parametrize(
    ("num_tokens", "published"), [(64, 7168 * 16384 / 2668e3), (4096, 8192 * 7168 * 16384 / 1320e6)]
)
def test_the_estimate_is_near_deep_gemms_published_times(num_tokens, published):
    cost = stock_cost("deep_gemm", GemmSpec(FP8_BLOCK, FP8_G128), gpu(90))
    estimate = estimate_microseconds(cost, FP8_BLOCK, GemmShape(7168, 16384), num_tokens, H100)
    assert estimate == pytest.approx(published, rel=0.15)


def test_the_cpus_estimates_follow_the_recorded_benchmark():
    record = json.loads((Path(__file__).parents[2] / "benchmarks/results/cpu_report.json").read_text())
    rows = [row for row in record["results"]["kernels"] if row["shape"] == "14336x4096" and row["m"] == 1]
    measured = {row["kernel"]: row["microseconds"] for row in rows}
    shape, rates = GemmShape(14336, 4096), Rates.of_target(CPU)

    def estimate(name):
        weight, _, input = name.partition("+")
        gemm = GemmSpec(parse_weight(weight), parse_input(input or "none"))
        return estimate_microseconds(
            KERNEL_SPECS[NATIVE_CPU].cost(gemm, CPU, shape.rows, 1), gemm.weight, shape, 1, rates
        )

    # Ratios, since the record may be of another CPU.
    for name in ("fp8_block", "int6_g128", "int4_g128", "nvfp4", "int4_g128+int8_token"):
        ratio = estimate(name) / estimate("int8_channel")
        assert ratio == pytest.approx(measured[name] / measured["int8_channel"], rel=0.3), name
    assert estimate_microseconds(unquantized_cost(CPU), None, shape, 1, rates) > 2 * estimate("int8_channel")


def test_time_follows_the_tightest_limit():
    def time(cost, num_tokens=1):
        return estimate_microseconds(cost, INT4, LARGE, num_tokens, H100._replace(launch_microseconds=0))

    weights = LARGE.rows * LARGE.cols
    assert time(KernelCost()) == pytest.approx(weights * 4.125 / 8 / H100.memory_bytes, rel=0.01)
    assert time(KernelCost(instructions=40)) == pytest.approx(40 * weights / H100.instructions, rel=0.01)
    assert time(KernelCost(), 4096) == pytest.approx(8192 * weights / H100.flops, rel=0.01)
    assert time(KernelCost(tile_rows=1), 16) == pytest.approx(32 * weights / H100.l2_bytes, rel=0.01)
    decoded_four_times = time(KernelCost(instructions=40, tile_tokens=16), 64)
    assert decoded_four_times == pytest.approx(4 * time(KernelCost(instructions=40)), rel=0.01)
    assert time(KernelCost(scratch_bytes=2)) == pytest.approx(weights * (4.125 / 8 + 4) / H100.memory_bytes, rel=0.01)


def test_only_the_experts_that_get_tokens_are_read():
    experts = GemmShape(1536, 2048, num_experts=128, routed_share=8 / 128)
    assert (experts.num_active(1), experts.tokens_per_matrix(1)) == (8, 1)
    assert (experts.num_active(1024), experts.tokens_per_matrix(1024)) == pytest.approx((128, 64))
    stacked = estimate_microseconds(KernelCost(), INT4, GemmShape(8 * 1536, 2048), 1, H100)
    assert estimate_microseconds(KernelCost(), INT4, experts, 1, H100) == pytest.approx(stacked, rel=0.01)


def test_every_target_has_a_card_and_of_its_own_generation_if_one_is_listed():
    assert len({card.name for card in CARDS}) == len(CARDS)
    for sm in KNOWN_SMS:
        assert typical_card(gpu(sm)).sm == sm or sm not in {card.sm for card in CARDS}
    assert typical_card(gpu(87)).sm == 86
