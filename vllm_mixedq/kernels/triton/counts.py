"""What a planned GEMM costs, counted from its binary and its grid. Nothing here is a time."""

import math

from vllm_mixedq.kernels.triton.launch.devices import shared_memory_limit, typical_multiprocessors
from vllm_mixedq.kernels.triton.launch.runner import TritonLaunch
from vllm_mixedq.kernels.triton.offline import Binary
from vllm_mixedq.schemes.schema import ceil_div

_WARP = 32
# A multiprocessor is four quarters, each with its own registers, which it hands out eight at a time.
_QUARTERS, _REGISTERS_PER_LANE, _REGISTER_UNIT = 4, 512, 8
# The driver takes this much shared memory from each block, since SM80.
_RESERVED_SHARED_BYTES = 1024
_MOST_WARPS = {75: 32, 80: 64, 90: 64, 100: 64, 103: 64}


def gemm_of(launches: list[TritonLaunch]) -> TritonLaunch:
    """Return the launch of a plan that multiplies."""
    (launch,) = (launch for launch in launches if "TILES" in launch.arguments)
    return launch


def most_warps(sm: int) -> int:
    """Return the warps that a multiprocessor can hold."""
    return _MOST_WARPS.get(sm, 48)


def resident_blocks(binary: Binary, sm: int) -> int:
    """Return the blocks that a multiprocessor's registers and shared memory have room for."""
    reserved = _RESERVED_SHARED_BYTES if sm >= 80 else 0
    warps = _QUARTERS * (_REGISTERS_PER_LANE // (ceil_div(binary.registers, _REGISTER_UNIT) * _REGISTER_UNIT))
    by_shared = (shared_memory_limit(sm) + reserved) // (binary.shared_bytes + reserved)
    return min(min(warps, most_warps(sm)) // binary.num_warps, by_shared)


def instructions_per_weight(launch: TritonLaunch, binary: Binary) -> float:
    """Return the length of the main loop over a thread's share of a step's weights, for one tile of tokens."""
    tiles = launch.arguments["TILES"]
    return float(binary.main_loop.total() * _WARP * tiles.num_warps / (tiles.block_n * tiles.block_k))


def bytes_in_flight(launch: TritonLaunch, binary: Binary, sm: int) -> float:
    """Return the bytes of codes that the blocks on an average multiprocessor load ahead, in a dense GEMM."""
    tiles, splits = launch.arguments["TILES"], launch.grid[1]
    blocks = min(math.prod(launch.grid) / typical_multiprocessors(sm), resident_blocks(binary, sm))
    steps = min(tiles.num_stages - 1, ceil_div(launch.arguments["K"], tiles.block_k) // splits)
    return float(blocks * steps * tiles.step_bytes(launch.arguments["VARIANT"].bits))
