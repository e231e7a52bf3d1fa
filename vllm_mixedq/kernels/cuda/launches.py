"""The CUDA kernels' launch configurations, and the default for a shape. No threshold here has been timed."""

import functools
import math
from typing import NamedTuple

from vllm_mixedq.kernels.base import Config
from vllm_mixedq.kernels.cuda.layout import STEP_COLS, TILE_ROWS
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import FP8_TOKEN, ActivationScheme, ceil_div

FIRST_EARLY_SM = 90
_FIRST_PIPELINED_SM = 80
_DATA_CENTER_SMS = range(90, 120)
_STREAMING_TOKENS = (8, 16)
_TILED_ROWS = 128
_MAX_SPLITS = 16
# Past this, decoding a weight once for cuBLAS costs less than decoding it for every 64 tokens.
_MAX_FUSED_TOKENS = 256
# The smaller slab can stay in L2. The larger gives cuBLAS enough tiles to fill a GPU even where K is long.
_SLAB_MIB = (128, 32)


class LaunchConfig(NamedTuple):
    """The numbers of this kernel's `Config`, by name."""

    tokens: int
    """A tile's tokens: 8 or 16 for the streaming kernel; 32, 64 or 128 for the tiled one; 0 for the default launch."""
    depth: int
    """The streaming kernel's warps, or the tiled one's stages."""
    splits: int = 1
    """Blocks that share K. More than one costs a workspace and a second launch."""
    fused: int = 0
    """1 if the streaming kernel quantizes the input itself."""
    row_warps: int = 1
    """How many of the streaming kernel's warps lie side by side along N. The rest take turns along K."""
    early: int = 0
    """1 for a programmatic dependent launch, which starts reading weights before the previous kernel has ended."""
    slab_mib: int = 0
    """If not 0, the weight is decoded to 16 bits in slabs of at most this size, and cuBLAS multiplies."""

    @property
    def is_streaming(self) -> bool:
        return self.tokens in _STREAMING_TOKENS


EARLY_DEFAULT = LaunchConfig(0, 0, early=1)


class Weights(NamedTuple):
    """What a launch's choice of kernel and its shared memory depend on."""

    widths: frozenset[int] = frozenset()
    """The bits of its parts, if they are in lane order. Empty for FP8."""
    input: ActivationScheme | None = None
    is_grouped: bool = False


class GemmShape(NamedTuple):
    """The sizes of one GEMM. For experts, `m` counts (token, choice) pairs."""

    m: int
    n: int
    k: int
    weights: Weights
    num_experts: int = 0

    @property
    def busy_tokens(self) -> int:
        """The tokens of a weight. For experts, the mean plus a standard deviation under random routing."""
        mean = self.m / (self.num_experts or 1)
        return math.ceil(mean + math.sqrt(mean)) if self.num_experts else self.m

    @property
    def needs_sort(self) -> bool:
        """Whether enough pairs are likely to share an expert to pay for the launch that gathers them."""
        return self.num_experts > 0 and self.m > max(8, self.num_experts // 8)

    def tiles(self, tokens: int) -> int:
        """Return the tiles along M. For experts, that is the most that any routing needs."""
        if not self.num_experts:
            return ceil_div(max(self.m, 1), tokens)
        used = min(self.num_experts, self.m) if self.needs_sort else self.m
        return used + (self.m - used) // tokens


class GpuProperties(NamedTuple):
    sm: int
    sm_count: int
    code_sm: int
    """The SM that the library's code for it was compiled for."""


def shared_limit(sm: int) -> int:
    """Return the bytes of shared memory that a block can have. An unknown SM gets the least of any since SM80."""
    return 1024 * (227 if sm in _DATA_CENTER_SMS else {75: 64, 80: 163, 87: 163}.get(sm, 99))


def streamed_steps(bits: int) -> int:
    """Return the steps that a warp of the streaming kernel keeps in flight, for a weight in lane order."""
    return max(2, ceil_div(8, bits))


def block_rows(launch: LaunchConfig, weights: Weights) -> int:
    if not launch.is_streaming:
        return _TILED_ROWS
    return launch.row_warps * (TILE_ROWS if weights.widths else 2 * launch.tokens)


def block_threads(launch: LaunchConfig, weights: Weights) -> int:
    return 32 * launch.depth if launch.is_streaming else 128 if weights.widths or launch.tokens == 32 else 256


def shared_bytes(launch: LaunchConfig, weights: Weights) -> int:
    """Return the shared memory that one block of the launch uses."""
    slots = {bits: TILE_ROWS * 16 * (bits + 2) for bits in weights.widths}
    if launch.is_streaming:
        sums = 4 * launch.tokens * (block_rows(launch, weights) // launch.row_warps + 1)
        return launch.depth * max([sums, *(streamed_steps(bits) * slot for bits, slot in slots.items())])
    stage = _TILED_ROWS // TILE_ROWS * max(slots.values()) if slots else _TILED_ROWS * (STEP_COLS + 4)
    return launch.depth * (stage + launch.tokens * (STEP_COLS * (1 if weights.input else 2) + 4))


@functools.cache
def unsplit_launches(sm: int, weights: Weights) -> tuple[LaunchConfig, ...]:
    """Return every launch of a GEMM kernel that this SM can run. Each can be split too, and from SM90 be early."""
    streaming = [
        LaunchConfig(tokens, warps, fused=fused, row_warps=row_warps)
        for tokens in _STREAMING_TOKENS
        for warps in (4, 8, 16)
        for row_warps in (1, 2, 4)
        for fused in range(1 + (weights.input is not None))
        if warps <= _resident_warps(tokens, weights)
    ]
    is_pipelined = sm >= _FIRST_PIPELINED_SM
    tiles = (32, 64, 128) if is_pipelined and not weights.widths and not weights.is_grouped else (32, 64)
    tiled = [LaunchConfig(tokens, stages) for tokens in tiles for stages in ((2, 3, 4) if is_pipelined else (1,))]
    return tuple(launch for launch in (*streaming, *tiled) if shared_bytes(launch, weights) <= shared_limit(sm))


@functools.lru_cache(maxsize=4096)
def default_launch(shape: GemmShape, gpu: GpuProperties, batch_invariant: bool) -> LaunchConfig:
    """Return the launch that reasoning about occupancy and traffic favours."""
    # A kernel of cuBLAS's, or a streaming or split launch, adds a sum's terms in an order of its own.
    if shape.weights.widths and shape.m > _MAX_FUSED_TOKENS and _can_use_slabs(shape, batch_invariant):
        return LaunchConfig(0, 0, slab_mib=_SLAB_MIB[0])
    return _default_gemm(shape, gpu, batch_invariant)


def configs_for(shape: GemmShape, gpu: GpuProperties, batch_invariant: bool) -> list[Config]:
    """Return the launches worth timing, the default first. Under `batch_invariant` all give the same bits."""
    gemm = _default_gemm(shape, gpu, batch_invariant)
    tiles = {gemm.tokens // 2, gemm.tokens, gemm.tokens * 2} - ({16} if shape.busy_tokens <= 8 else set())
    near = [
        launch
        for launch in unsplit_launches(gpu.sm, shape.weights)
        if launch.tokens in tiles
        and not (launch.is_streaming and batch_invariant)
        and (launch.row_warps in (1, gemm.row_warps) or launch.tokens == 16)
    ]
    launches = [default_launch(shape, gpu, batch_invariant), gemm, gemm._replace(splits=1)]
    if gemm.is_streaming and gpu.code_sm >= FIRST_EARLY_SM:
        launches.append(gemm._replace(early=1))
    if shape.m > _MAX_FUSED_TOKENS // 2 and _can_use_slabs(shape, batch_invariant):
        launches += [LaunchConfig(0, 0, slab_mib=mib) for mib in _SLAB_MIB]
    launches += near if batch_invariant else [_split_to_fill(launch, shape, gpu) for launch in near]
    return [tuple(launch) for launch in dict.fromkeys(launches)]


def launch_for(config: Config | None, shape: GemmShape, gpu: GpuProperties, batch_invariant: bool) -> LaunchConfig:
    """Return the launch that a config stands for, or raise if this GPU has none for these weights."""
    default = default_launch(shape, gpu, batch_invariant)
    if config is None:
        return default
    if 2 <= len(config) <= len(LaunchConfig._fields):
        launch = LaunchConfig(*config)
        if launch == LaunchConfig(0, 0, slab_mib=launch.slab_mib) and launch.slab_mib > 0:
            is_known = _can_use_slabs(shape, batch_invariant)
        else:
            is_gemm = launch._replace(splits=1, early=0) in unsplit_launches(gpu.sm, shape.weights)
            is_known = is_gemm and 1 <= launch.splits <= (1 if shape.num_experts else _MAX_SPLITS)
            is_known = (is_known or launch == EARLY_DEFAULT) and launch.early in (0, gpu.code_sm >= FIRST_EARLY_SM)
        if is_known:
            return default._replace(early=int(default.is_streaming)) if launch == EARLY_DEFAULT else launch
    raise ValueError(f"the cuda kernel has no config {config} for input {name_of(shape.weights.input)} on SM{gpu.sm}")


def _can_use_slabs(shape: GemmShape, batch_invariant: bool) -> bool:
    # cuBLAS would need each expert's count of tokens on the host.
    return shape.weights.input is None and not shape.num_experts and not batch_invariant


def _resident_warps(tokens: int, weights: Weights) -> int:
    """Return the streaming kernel's warps that an SM's registers hold."""
    return 16 if weights.widths else 128 // tokens


def _default_gemm(shape: GemmShape, gpu: GpuProperties, batch_invariant: bool) -> LaunchConfig:
    launches = unsplit_launches(gpu.sm, shape.weights)
    tiles = sorted({launch.tokens for launch in launches if not (launch.is_streaming and batch_invariant)})
    tokens = next((tile for tile in tiles if tile >= shape.busy_tokens), tiles[-1])
    if tokens == 128 and _blocks(shape, LaunchConfig(tokens, 1)) < gpu.sm_count:
        tokens = 64
    launches = tuple(launch for launch in launches if launch.tokens == tokens)
    if tokens in _STREAMING_TOKENS:
        launch = _default_streaming(shape, gpu, launches)
    else:
        # A third stage hides the latency of memory. A fourth takes the room of a second block.
        launch = max(launch for launch in launches if launch.depth <= 3)
    return launch if batch_invariant else _split_to_fill(launch, shape, gpu)


def _default_streaming(shape: GemmShape, gpu: GpuProperties, launches: tuple[LaunchConfig, ...]) -> LaunchConfig:
    """Return the launch with the most warps along K that still runs in one wave, and so has the most in flight."""
    tokens, weights = launches[0].tokens, shape.weights
    warps_a_turn = _blocks(shape, LaunchConfig(tokens, 1))
    most = min(gpu.sm_count * _resident_warps(tokens, weights) // warps_a_turn, ceil_div(shape.k, STEP_COLS))
    # An FP8 warp has only one step in flight, and up to four times as many of them are needed.
    fewest = 1 if weights.widths or shape.num_experts else 4
    fitting = [launch for launch in launches if launch.depth // launch.row_warps <= max(most, fewest)]
    launch = max(fitting, key=lambda launch: (launch.depth // launch.row_warps, -launch.depth))
    return launch._replace(fused=int(_fusing_pays(shape, gpu)))


def _blocks(shape: GemmShape, launch: LaunchConfig) -> int:
    return shape.tiles(launch.tokens) * ceil_div(shape.n, block_rows(launch, shape.weights))


def _fusing_pays(shape: GemmShape, gpu: GpuProperties) -> bool:
    """Return whether the GEMM should quantize its own input.

    That saves a launch, but every block quantizes the whole input, and reads it twice for a per-token scale.
    """
    input = shape.weights.input
    if input is None or shape.busy_tokens > (4 if input == FP8_TOKEN else 8):
        return False
    # These have few instructions to spare for each byte of bandwidth, so it pays only where a launch counts most.
    return gpu.sm not in _DATA_CENTER_SMS or shape.tiles(8) * shape.n * shape.k <= 1 << 25


def _split_to_fill(launch: LaunchConfig, shape: GemmShape, gpu: GpuProperties) -> LaunchConfig:
    """Return the launch with K split until every SM has a block, while each keeps enough steps to be worth it."""
    if shape.num_experts:
        return launch
    steps = ceil_div(shape.k, STEP_COLS)
    min_steps = launch.depth if launch.is_streaming else 4
    # A tiled block in lane order has only four warps, and an SM needs two of them to keep its tensor cores busy.
    wanted = gpu.sm_count * (2 if shape.weights.widths and not launch.is_streaming else 1)
    splits = max(1, min(wanted // _blocks(shape, launch), steps // min_steps, _MAX_SPLITS))
    return launch._replace(splits=ceil_div(steps, ceil_div(steps, splits)))
