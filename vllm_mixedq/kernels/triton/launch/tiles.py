"""How the GEMM's work is cut up, as a pure function of the problem, the batch and the card's size.

Each problem has a few default tilings, from the smallest batch to the largest, so serving compiles a few
kernels in all. The sizes come from register, shared memory and instruction counts, not from timings.
"""

import functools
from typing import NamedTuple

import torch

from vllm_mixedq.kernels.base import Config
from vllm_mixedq.kernels.triton.launch.devices import has_async_mma, has_hbm
from vllm_mixedq.kernels.triton.launch.problem import GemmProblem
from vllm_mixedq.schemes.schema import ceil_div

MAX_SPLITS = 8
# Partial results take `splits * M * N` floats, and a batch this large fills the card without them.
MAX_SPLIT_TOKENS = 256
MAX_CONFIGS = 12
MIDDLE_BLOCK_M = 64
MAX_DECODE_TOKENS = 16
# HBM's bandwidth times its latency under load, for each multiprocessor: with less on its way, the memory idles.
TARGET_BYTES_IN_FLIGHT = 32 << 10

_STEP = 128
# Every program quantizes its tokens anew, which costs less than a launch only while they are few. A scale for the
# whole token has it read them twice.
_MAX_FUSED_TOKENS, _MAX_FUSED_WHOLE_TOKENS = 16, 8
# Warps for each multiprocessor. Below the first, a split is worth its second launch; it aims at the second.
_MIN_WARPS_PER_SM, _TARGET_WARPS_PER_SM = 4, 12
_MIN_STEPS_PER_SPLIT = 4


class Tiles(NamedTuple):
    """One tiling of the GEMM. A `Config` is these numbers, and then the number of splits along K."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    swap: int = 0
    """The weight is the left operand: a small batch is then the MMA's short side."""
    quantizes: int = 0
    """The GEMM quantizes its input itself."""
    persistent: int = 0
    """One program for each multiprocessor loads its next tile while it stores the last."""

    def step_bytes(self, bits: int) -> int:
        """Return the bytes of codes that one program loads for one step."""
        return self.block_n * self.block_k * bits // 8


# There are no tensor cores for this, and a thread holds all of a step for each of its sums.
FLOAT32_TILINGS = Tiles(16, 32, 32, 4, 2), Tiles(32, 64, 32, 8, 2)


def choose(problem: GemmProblem, num_tokens: int, multiprocessors: int, batch_invariant: bool) -> tuple[Tiles, int]:
    """Return the tiles and the number of splits."""
    defaults = default_tilings(problem)
    tiles = tiling_for(defaults, MIDDLE_BLOCK_M if batch_invariant else num_tokens)
    if batch_invariant:
        return tiles, 1
    if tiles.block_m > MIDDLE_BLOCK_M and 3 * _num_tiles(problem, num_tokens, tiles) < 2 * multiprocessors:
        tiles = defaults[-2]
    return tiles, _splits(problem, num_tokens, tiles, multiprocessors)


def configs_for(problem: GemmProblem, num_tokens: int, multiprocessors: int, batch_invariant: bool) -> list[Config]:
    """Return the configs worth timing at this batch size, the default first."""
    chosen, splits = choose(problem, num_tokens, multiprocessors, batch_invariant)
    configs: list[Config] = [(*chosen, splits)]
    if batch_invariant:
        # A second config would sum in another order.
        return configs
    block_m = tiling_for(default_tilings(problem), num_tokens).block_m
    near = [tiles for tiles in every_tiling(problem) if block_m // 2 <= tiles.block_m <= block_m * 2]
    for tiles in sorted(near, key=lambda tiles: tiles.block_m != block_m):
        splits = _splits(problem, num_tokens, tiles, multiprocessors)
        configs.append((*tiles, splits))
        if tiles.block_m == block_m and _can_split(num_tokens, tiles):
            configs += [(*tiles, other) for other in (1, max(2, splits // 2))]
    return list(dict.fromkeys(configs))[:MAX_CONFIGS]


def parse_config(problem: GemmProblem, config: Config) -> tuple[Tiles, int]:
    """Return a config's tiles and splits. Only those of `every_tiling` are known to fit the SM, so others raise."""
    for tiles in every_tiling(problem):
        if tiles == tuple(config[:-1]) and config[-1] in range(1, 2 if tiles.persistent else MAX_SPLITS + 1):
            return tiles, int(config[-1])
    raise ValueError(f"{config} is not a config of the Triton kernel for this layer on SM{problem.sm}")


@functools.lru_cache(maxsize=1024)
def default_tilings(problem: GemmProblem) -> tuple[Tiles, ...]:
    """Return the default tiles, by rising `block_m`."""
    if problem.is_block_scaled:
        return _block_scaled_tilings(problem)
    if problem.operand(_STEP) == torch.float32:
        return FLOAT32_TILINGS
    small = tuple(_small_tiles(problem, block_m) for block_m in (8, 16, 32))
    large = _large_tiles(problem)
    middle = Tiles(MIDDLE_BLOCK_M, 64, large.block_k, 4, 4, swap=1)
    # Several planes, narrow loads and zero points that wait for the sums need too many registers for large tiles.
    fits_large = problem.reads_whole_vectors and not problem.has_late_zeros(large.block_k)
    return (*small, middle, large) if fits_large else (*small, middle)


@functools.lru_cache(maxsize=1024)
def every_tiling(problem: GemmProblem) -> tuple[Tiles, ...]:
    """Return the default tilings, and the alternatives that could win on a real card."""
    defaults = default_tilings(problem)
    alternatives = [tiles._replace(quantizes=0) for tiles in defaults]
    if problem.has_token_scales and problem.operand(_STEP).itemsize == 1:
        alternatives += [tiles._replace(quantizes=1) for tiles in defaults if tiles.block_m <= _MAX_FUSED_TOKENS]
    if problem.reads_whole_vectors and not problem.is_block_scaled:
        alternatives += [tiles._replace(block_n=2 * tiles.block_n) for tiles in defaults if tiles.block_m <= 16]
    largest = defaults[-1]
    if largest.block_m > MIDDLE_BLOCK_M and has_async_mma(problem.sm):
        if largest.persistent or not (problem.input_group and _scales_vary_by_row(problem)):
            alternatives.append(largest._replace(persistent=1 - largest.persistent))
        if not problem.is_block_scaled:
            # Two of these share a multiprocessor, and one multiplies while the other scales.
            halved = {"block_n": 64} if largest.swap else {"block_m": 64}
            alternatives.append(largest._replace(num_warps=4, persistent=0, **halved))
    return tuple(dict.fromkeys((*defaults, *alternatives)))


def _small_tiles(problem: GemmProblem, block_m: int) -> Tiles:
    if problem.has_token_scales:
        # Rounding to integers inside the GEMM would make its loop several times as long.
        can_fuse = block_m <= _MAX_FUSED_WHOLE_TOKENS and problem.operand(_STEP) != torch.int8
    else:
        can_fuse = block_m <= _MAX_FUSED_TOKENS and problem.can_quantize_a_step(_STEP)
    quantizes = int(can_fuse and problem.operand(_STEP).itemsize == 1)
    # A step of the narrowest codes is so few bytes that one more has to be on its way.
    is_decode = block_m <= MAX_DECODE_TOKENS
    stages = 5 if is_decode and has_hbm(problem.sm) and problem.weight.element.bits < 4 else 4
    if has_async_mma(problem.sm) and problem.is_decoded(_STEP) and is_decode:
        # Two warps are too few for the asynchronous MMA, and get `mma.sync`, with its wide loads of shared memory.
        return Tiles(block_m, 32, _STEP, 2, stages, swap=1, quantizes=quantizes)
    return Tiles(block_m, 64, _STEP, 4, stages, swap=1, quantizes=quantizes)


def _large_tiles(problem: GemmProblem) -> Tiles:
    step = _STEP if problem.operand(_STEP).itemsize == 1 else _STEP // 2
    if not has_async_mma(problem.sm):
        return Tiles(128, 128, step, 8, 3)
    # Only the left operand can come from registers, which is where a decoded weight is. A thread also holds
    # few of that operand's rows, and so needs few of its scales.
    swap = problem.is_decoded(step) or _scales_vary_by_row(problem)
    return Tiles(128, 128, step, 8, 4, swap=int(swap), persistent=int(not swap))


def _scales_vary_by_row(problem: GemmProblem) -> bool:
    return problem.weight_group != 0 and not problem.has_one_block_row(128)


def _block_scaled_tilings(problem: GemmProblem) -> tuple[Tiles, ...]:
    step = _STEP * 8 // problem.weight.element.bits
    if has_async_mma(problem.sm):
        # The block-scaled instruction takes 128 rows on its left, and no fewer.
        block_n, largest = 128, Tiles(128, 256, step, 8, 3, persistent=1)
    else:
        block_n, largest = 64, Tiles(128, 128, step, 8, 3)
    small = tuple(Tiles(block_m, block_n, step, 4, 4, swap=1) for block_m in (16, 32, MIDDLE_BLOCK_M))
    return (*small, largest) if problem.reads_whole_vectors else small


def tiling_for(defaults: tuple[Tiles, ...], num_tokens: int) -> Tiles:
    """Return the smallest tiling that holds the batch, or else the largest."""
    return next((tiles for tiles in defaults if tiles.block_m >= num_tokens), defaults[-1])


def _num_tiles(problem: GemmProblem, num_tokens: int, tiles: Tiles) -> int:
    return ceil_div(num_tokens, tiles.block_m) * ceil_div(problem.rows, tiles.block_n)


def _can_split(num_tokens: int, tiles: Tiles) -> bool:
    return num_tokens <= MAX_SPLIT_TOKENS and tiles.block_m <= MIDDLE_BLOCK_M


def _splits(problem: GemmProblem, num_tokens: int, tiles: Tiles, multiprocessors: int) -> int:
    return splits_for(problem, num_tokens, tiles, _num_tiles(problem, num_tokens, tiles), multiprocessors)


def splits_for(problem: GemmProblem, num_tokens: int, tiles: Tiles, num_tiles: int, multiprocessors: int) -> int:
    """Return the number of splits along K, for `num_tokens` tokens that share one weight."""
    if not _can_split(num_tokens, tiles):
        return 1
    warps, wanted = num_tiles * tiles.num_warps, 1
    if warps < _MIN_WARPS_PER_SM * multiprocessors:
        wanted = _TARGET_WARPS_PER_SM * multiprocessors // warps
    if has_hbm(problem.sm) and tiles.block_m <= MAX_DECODE_TOKENS:
        in_flight = num_tiles * (tiles.num_stages - 1) * tiles.step_bytes(problem.weight.element.bits)
        wanted = max(wanted, ceil_div(TARGET_BYTES_IN_FLIGHT * multiprocessors, in_flight))
    by_length = problem.cols // (tiles.block_k * _MIN_STEPS_PER_SPLIT)
    # Writing and reading the partial results, 8 bytes each, should move no more than half as much as the weight.
    by_traffic = problem.row_bytes // (16 * num_tokens)
    return max(1, min(wanted, by_length, by_traffic, MAX_SPLITS))
