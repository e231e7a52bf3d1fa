"""How the grouped GEMM's work is cut up: the dense tiles, chosen by the pairs that an expert can expect."""

import functools
import math
from typing import NamedTuple

from vllm_mixedq.kernels.base import Config
from vllm_mixedq.kernels.triton.launch import tiles as dense
from vllm_mixedq.kernels.triton.launch.devices import has_async_mma
from vllm_mixedq.kernels.triton.launch.problem import GemmProblem
from vllm_mixedq.kernels.triton.launch.tiles import Tiles
from vllm_mixedq.schemes.schema import ceil_div

# Up to here a launch counts for more than the work that it saves. So every program searches the ids itself and
# quantizes its own tokens, and only here is K split.
MAX_DECODE_PAIRS = 128
_MAX_UNSORTED_BLOCK_M = 16


class PairBatch(NamedTuple):
    """A batch of (token, expert) pairs, as the host knows it without reading the routing."""

    num_pairs: int
    num_experts: int
    is_invariant: bool

    @property
    def is_decode(self) -> bool:
        return self.num_pairs <= MAX_DECODE_PAIRS and not self.is_invariant

    @property
    def busy_expert_pairs(self) -> int:
        """The mean plus a standard deviation, under random routing. A second tile would read the weight again."""
        mean = self.num_pairs / self.num_experts
        return math.ceil(mean + math.sqrt(mean))

    def tiling_from(self, tilings: tuple[Tiles, ...]) -> Tiles:
        return dense.tiling_for(tilings, dense.MIDDLE_BLOCK_M if self.is_invariant else self.busy_expert_pairs)

    def needs_sort(self, tiles: Tiles) -> bool:
        return not self.is_decode or tiles.block_m > _MAX_UNSORTED_BLOCK_M

    def max_row_tiles(self, tiles: Tiles) -> int:
        """Return the most tiles along M that any routing needs: one for each expert's first pair, and full ones."""
        used = min(self.num_experts, self.num_pairs)
        return used + (self.num_pairs - used) // tiles.block_m


def choose(problem: GemmProblem, batch: PairBatch, multiprocessors: int) -> tuple[Tiles, int]:
    """Return the tiles and the number of splits."""
    tiles = _for_experts(problem, batch.tiling_from(dense.default_tilings(problem)))
    if not batch.is_decode:
        tiles = tiles._replace(quantizes=0)
    return tiles, _splits(problem, batch, tiles, multiprocessors)


def configs_for(problem: GemmProblem, batch: PairBatch, multiprocessors: int) -> list[Config]:
    """Return the configs worth timing for this batch, the default first."""
    chosen, splits = choose(problem, batch, multiprocessors)
    configs: list[Config] = [(*chosen, splits)]
    if batch.is_invariant:
        return configs
    # Under expert parallelism most pairs go to other ranks, so much shorter tiles can win.
    near = [tiles for tiles in every_tiling(problem) if chosen.block_m // 4 <= tiles.block_m <= chosen.block_m * 2]
    for tiles in sorted(near, key=lambda tiles: abs(math.log2(tiles.block_m / chosen.block_m))):
        if batch.is_decode or not tiles.quantizes:
            configs.append((*tiles, _splits(problem, batch, tiles, multiprocessors)))
            if tiles.block_m == chosen.block_m:
                configs.append((*tiles, 1))
    return list(dict.fromkeys(configs))[: dense.MAX_CONFIGS]


def parse_config(problem: GemmProblem, batch: PairBatch, config: Config) -> tuple[Tiles, int]:
    for tiles in every_tiling(problem):
        if tiles == tuple(config[:-1]) and config[-1] in range(1, dense.MAX_SPLITS + 1):
            return tiles, int(config[-1]) if batch.is_decode else 1
    raise ValueError(f"{config} is not a config of the Triton kernel for these experts on SM{problem.sm}")


@functools.lru_cache(maxsize=1024)
def every_tiling(problem: GemmProblem) -> tuple[Tiles, ...]:
    return tuple(dict.fromkeys(_for_experts(problem, tiles) for tiles in dense.every_tiling(problem)))


def _for_experts(problem: GemmProblem, tiles: Tiles) -> Tiles:
    if tiles.block_m > dense.MIDDLE_BLOCK_M and tiles.block_k > 128 and not has_async_mma(problem.sm):
        # With an address for each gathered row as well, FP4's long step overflows the registers.
        tiles = tiles._replace(block_k=128, num_stages=4)
    # A tile's loads wait for its pairs to be looked up, so a persistent program could not start them early.
    return tiles._replace(persistent=0)


def _splits(problem: GemmProblem, batch: PairBatch, tiles: Tiles, multiprocessors: int) -> int:
    if not batch.is_decode:
        return 1
    num_tiles = batch.max_row_tiles(tiles) * ceil_div(problem.rows, tiles.block_n)
    return dense.splits_for(problem, batch.busy_expert_pairs, tiles, num_tiles, multiprocessors)
