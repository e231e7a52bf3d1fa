"""How the GEMM's work is cut up, as a pure function of the problem, the batch and the card's size.

Each problem has a short ladder of tiles, from the smallest batch to the largest, so serving compiles a few
kernels in all. The sizes come from register, shared memory and instruction counts, not from timings.
"""

import functools
from typing import NamedTuple

import torch

from vllm_mixedq.kernels.base import Config
from vllm_mixedq.kernels.triton.devices import has_async_mma
from vllm_mixedq.kernels.triton.problem import Problem
from vllm_mixedq.schemes.schema import ceil_div

MOST_SPLITS = 8
# Partial results take `splits * M * N` floats, and a batch this large fills the card without them.
MOST_SPLIT_TOKENS = 256
MOST_CONFIGS = 12
MIDDLE_BLOCK_M = 64

_STEP = 128
# Every program quantizes its tokens anew, which costs less than a launch only while they are few.
_MOST_FUSED_TOKENS = 16
# Warps for each multiprocessor. Below the first, a split is worth its second launch; it aims at the second.
_STARVED_WARPS, _WANTED_WARPS = 4, 12
_FEWEST_STEPS_IN_A_SPLIT = 4


class Tiles(NamedTuple):
    """A `Config` is these numbers, and then the number of splits along K."""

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


# There are no tensor cores for this, and a thread holds all of a step for each of its sums.
FLOAT32_LADDER = Tiles(16, 32, 32, 4, 2), Tiles(32, 64, 32, 8, 2)


def choose(problem: Problem, num_tokens: int, multiprocessors: int, batch_invariant: bool) -> tuple[Tiles, int]:
    """Return the tiles and the number of splits."""
    rungs = ladder(problem)
    tiles = rung_for(rungs, MIDDLE_BLOCK_M if batch_invariant else num_tokens)
    if batch_invariant:
        return tiles, 1
    if tiles.block_m > MIDDLE_BLOCK_M and 3 * _num_tiles(problem, num_tokens, tiles) < 2 * multiprocessors:
        tiles = rungs[-2]
    return tiles, _splits(problem, num_tokens, tiles, multiprocessors)


def configs_for(problem: Problem, num_tokens: int, multiprocessors: int, batch_invariant: bool) -> list[Config]:
    """Return the choice for this batch, and then its rivals."""
    chosen, splits = choose(problem, num_tokens, multiprocessors, batch_invariant)
    configs: list[Config] = [(*chosen, splits)]
    if batch_invariant:
        # A second config would sum in another order.
        return configs
    block_m = rung_for(ladder(problem), num_tokens).block_m
    near = [tiles for tiles in every_tiling(problem) if block_m // 2 <= tiles.block_m <= block_m * 2]
    for tiles in sorted(near, key=lambda tiles: tiles.block_m != block_m):
        splits = _splits(problem, num_tokens, tiles, multiprocessors)
        configs.append((*tiles, splits))
        if tiles.block_m == block_m and _can_split(num_tokens, tiles):
            configs += [(*tiles, other) for other in (1, max(2, splits // 2))]
    return list(dict.fromkeys(configs))[:MOST_CONFIGS]


def parse_config(problem: Problem, config: Config) -> tuple[Tiles, int]:
    """Only the tilings listed here are taken: they are the ones known to fit the SM."""
    for tiles in every_tiling(problem):
        if tiles == tuple(config[:-1]) and config[-1] in range(1, 2 if tiles.persistent else MOST_SPLITS + 1):
            return tiles, int(config[-1])
    raise ValueError(f"{config} is not a config of the Triton kernel for this layer on SM{problem.sm}")


@functools.lru_cache(maxsize=1024)
def ladder(problem: Problem) -> tuple[Tiles, ...]:
    """Return the default tiles, by rising `block_m`."""
    if problem.is_block_scaled:
        return _block_scaled_ladder(problem)
    if problem.operand(_STEP) == torch.float32:
        return FLOAT32_LADDER
    small = tuple(_small_tiles(problem, block_m) for block_m in (8, 16, 32))
    large = _large_tiles(problem)
    middle = Tiles(MIDDLE_BLOCK_M, 64, large.block_k, 4, 4, swap=1)
    # Several planes, narrow loads and zero points that wait for the sums need too many registers for large tiles.
    fits_large = problem.reads_whole_vectors and not problem.has_late_zeros(large.block_k)
    return (*small, middle, large) if fits_large else (*small, middle)


@functools.lru_cache(maxsize=1024)
def every_tiling(problem: Problem) -> tuple[Tiles, ...]:
    """Return the ladder, and the variants that could win on a real card."""
    rungs = ladder(problem)
    variants = [tiles._replace(quantizes=0) for tiles in rungs]
    if problem.reads_whole_vectors and not problem.is_block_scaled:
        variants += [tiles._replace(block_n=2 * tiles.block_n) for tiles in rungs if tiles.block_m <= 16]
    largest = rungs[-1]
    if largest.block_m > MIDDLE_BLOCK_M and has_async_mma(problem.sm):
        if largest.persistent or not (problem.input_group and _scales_vary_by_row(problem)):
            variants.append(largest._replace(persistent=1 - largest.persistent))
        if not problem.is_block_scaled:
            # Two of these share a multiprocessor, and one multiplies while the other scales.
            halved = {"block_n": 64} if largest.swap else {"block_m": 64}
            variants.append(largest._replace(num_warps=4, persistent=0, **halved))
    return tuple(dict.fromkeys((*rungs, *variants)))


def _small_tiles(problem: Problem, block_m: int) -> Tiles:
    takes_codes = problem.operand(_STEP).itemsize == 1
    quantizes = takes_codes and block_m <= _MOST_FUSED_TOKENS and problem.can_quantize_a_step(_STEP)
    if has_async_mma(problem.sm) and problem.is_decoded(_STEP) and block_m <= 16:
        # Two warps cannot use those, and get `mma.sync`, whose operands leave shared memory in wide pieces.
        return Tiles(block_m, 32, _STEP, 2, 4, swap=1, quantizes=int(quantizes))
    return Tiles(block_m, 64, _STEP, 4, 4, swap=1, quantizes=int(quantizes))


def _large_tiles(problem: Problem) -> Tiles:
    step = _STEP if problem.operand(_STEP).itemsize == 1 else _STEP // 2
    if not has_async_mma(problem.sm):
        return Tiles(128, 128, step, 8, 3)
    # Only the left operand can come from registers, which is where a decoded weight is. A thread also holds
    # few of that operand's rows, and so needs few of its scales.
    swap = problem.is_decoded(step) or _scales_vary_by_row(problem)
    return Tiles(128, 128, step, 8, 4, swap=int(swap), persistent=int(not swap))


def _scales_vary_by_row(problem: Problem) -> bool:
    return problem.weight_group != 0 and not problem.has_one_block_row(128)


def _block_scaled_ladder(problem: Problem) -> tuple[Tiles, ...]:
    step = _STEP * 8 // problem.weight.element.bits
    if has_async_mma(problem.sm):
        # The block-scaled instruction takes 128 rows on its left, and no fewer.
        block_n, largest = 128, Tiles(128, 256, step, 8, 3, persistent=1)
    else:
        block_n, largest = 64, Tiles(128, 128, step, 8, 3)
    small = tuple(Tiles(block_m, block_n, step, 4, 4, swap=1) for block_m in (16, 32, MIDDLE_BLOCK_M))
    return (*small, largest) if problem.reads_whole_vectors else small


def rung_for(rungs: tuple[Tiles, ...], num_tokens: int) -> Tiles:
    return next((tiles for tiles in rungs if tiles.block_m >= num_tokens), rungs[-1])


def _num_tiles(problem: Problem, num_tokens: int, tiles: Tiles) -> int:
    return ceil_div(num_tokens, tiles.block_m) * ceil_div(problem.rows, tiles.block_n)


def _can_split(num_tokens: int, tiles: Tiles) -> bool:
    return num_tokens <= MOST_SPLIT_TOKENS and tiles.block_m <= MIDDLE_BLOCK_M


def _splits(problem: Problem, num_tokens: int, tiles: Tiles, multiprocessors: int) -> int:
    return splits_for(problem, num_tokens, tiles, _num_tiles(problem, num_tokens, tiles), multiprocessors)


def splits_for(problem: Problem, num_tokens: int, tiles: Tiles, num_tiles: int, multiprocessors: int) -> int:
    """`num_tokens` are those that meet one weight."""
    warps = num_tiles * tiles.num_warps
    if warps >= _STARVED_WARPS * multiprocessors or not _can_split(num_tokens, tiles):
        return 1
    by_length = problem.cols // (tiles.block_k * _FEWEST_STEPS_IN_A_SPLIT)
    # Writing and reading the partial results, 8 bytes each, should move no more than half as much as the weight.
    by_traffic = problem.row_bytes // (16 * num_tokens)
    return max(1, min(_WANTED_WARPS * multiprocessors // warps, by_length, by_traffic, MOST_SPLITS))
