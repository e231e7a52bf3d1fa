"""What decoding costs, counted from the compiler's output: instructions for each weight, and bytes in flight."""

import itertools

import pytest

from benchmarks.triton_resources import LLAMA_SHAPES, decode_on_llama, gemm_launch
from vllm_mixedq.kernels.triton import counts
from vllm_mixedq.kernels.triton.launch.devices import typical_multiprocessors
from vllm_mixedq.kernels.triton.offline import compile_launch

# What an H100 or an A100 can spend on a 5-bit weight and still read at its full bandwidth.
MAX_INSTRUCTIONS = 7
MIN_BYTES_IN_FLIGHT = 32 << 10
WEIGHTS = [f"int{bits}_g{group}{zeros}" for bits in (3, 4, 5, 6) for group in (32, 64, 128) for zeros in ("", "_zp")]
# The most work on scales and zero points, and the scales that are applied to the sums.
SAMPLE = [("int3_g32_zp", 80), ("int5_g32_zp", 90), ("int6_g128_zp", 90)]


def _sample_first(sample, marks=()):
    rest = [pair for pair in itertools.product(WEIGHTS, (80, 90)) if pair not in sample]
    return [
        *(pytest.param(*pair, marks=marks) for pair in sample),
        *(pytest.param(*pair, marks=pytest.mark.exhaustive) for pair in rest),
    ]


def _opcodes_in_loop(binary, *names):
    return [opcode for opcode in binary.main_loop if opcode.partition(".")[0] in names]


@pytest.mark.parametrize(("weight", "sm"), _sample_first(SAMPLE))
def test_decode_is_short_and_waits_for_no_load(weight, sm):
    launch = gemm_launch(sm, weight, "none", (1, 4096, 4096))
    binary = compile_launch(launch, sm)
    assert 2 < counts.instructions_per_weight(launch, binary) <= MAX_INSTRUCTIONS
    assert binary.stack_bytes == 0
    # A plain load is one that was not prefetched. A store to shared memory is a tile that changes its layout.
    assert not _opcodes_in_loop(binary, "LDG", "STS")


def test_the_check_sees_zero_points_that_are_not_prefetched():
    launch = gemm_launch(90, "int5_g64_zp", "none", (1, 4096 + 8, 4096))
    assert not launch.arguments["VARIANT"].zeros_in_words
    assert _opcodes_in_loop(compile_launch(launch, 90), "LDG")


@pytest.mark.parametrize(("weight", "sm"), _sample_first(SAMPLE[:2], pytest.mark.slow))
def test_llamas_layers_keep_enough_in_flight_with_no_spills(weight, sm):
    in_flight, spills = decode_on_llama(sm, weight, "none")
    assert in_flight >= MIN_BYTES_IN_FLIGHT
    assert spills == 0


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("bits", [3, 4, 5, 6, 8])
def test_the_grid_asks_for_enough_bytes_at_once(bits, sm):
    for shape in LLAMA_SHAPES:
        launch = gemm_launch(sm, f"int{bits}_g64", "none", (1, *shape))
        tiles, (num_tiles, splits) = launch.arguments["TILES"], launch.grid
        ahead = num_tiles * splits * (tiles.num_stages - 1) * tiles.step_bytes(bits)
        assert ahead >= MIN_BYTES_IN_FLIGHT * typical_multiprocessors(sm), shape


def test_a_card_with_less_bandwidth_is_spared_the_split():
    assert [gemm_launch(sm, "int4_g64", "none", (1, 10240, 8192)).grid[1] for sm in (89, 90)] == [1, 3]
