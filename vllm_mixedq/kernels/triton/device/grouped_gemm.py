"""The GEMM for a stack of experts, and the sort that groups its (token, choice) pairs.

A tile is up to `block_m` pairs of one expert. The host never learns how many each expert has, so it launches
as many programs as any routing could need, and those with no tile return at once.
"""

import triton
import triton.language as tl

from vllm_mixedq.kernels.triton.device.main_loop import multiply_tile, store_tile, tile_origin


@triton.jit(do_not_specialize=["M", "P"])
def grouped_gemm(
    X,  # these three are as `multiply_tile` takes them
    GroupScales,
    TokenScales,
    Codes,  # [experts * N, packed K]
    Scales,  # these three are as for one weight, under a first dimension of experts
    Zeros,
    GlobalScales,
    Bias,  # [experts, N], or None
    PairScales,  # [P], or None
    Out,  # [P, N], or [splits, P, N]
    ExpertIds,  # [P], or None if the pairs are sorted
    Order,  # these two are what `sort_pairs` wrote, or None
    Starts,
    M,
    P,
    N,
    K,
    num_experts,
    pairs_per_row,
    stride_x,
    stride_codes,
    stride_scales,
    stride_zeros,
    stride_expert_scales,
    stride_expert_zeros,
    stride_out,
    block_height,
    global_rows,
    SEARCH: tl.constexpr,  # a power of two that covers the experts if the pairs are sorted, and otherwise the pairs
    VARIANT: tl.constexpr,
    TILES: tl.constexpr,
):
    """Multiply each pair by its expert. Programs along axis 0 share the tiles, and those along axis 1 share K."""
    BLOCK_M: tl.constexpr = TILES.block_m
    tile, tiles_across = tl.program_id(0), tl.cdiv(N, TILES.block_n)
    if Order is None:
        # Every `block_m`-th pair of an expert leads a tile, which the expert's next pairs join.
        leader, first_n = tile // tiles_across, tile % tiles_across * TILES.block_n
        every_pair = tl.arange(0, SEARCH)
        expert = tl.load(ExpertIds + leader)
        is_alike = tl.load(ExpertIds + every_pair, mask=every_pair < P, other=-1) == expert
        num_earlier = tl.sum((is_alike & (every_pair < leader)).to(tl.int32))
        if (expert < 0) | (expert >= num_experts) | (num_earlier % BLOCK_M != 0):
            return
        pairs = _first_positions(is_alike & (every_pair >= leader), BLOCK_M)
    else:
        expert, tile_of_expert = _find_expert(tile, Starts, num_experts, tiles_across, BLOCK_M, SEARCH)
        if expert >= num_experts:
            return
        start = tl.load(Starts + expert)
        count = tl.load(Starts + expert + 1) - start
        first_m, first_n = tile_origin(tile_of_expert, count, N, BLOCK_M, TILES.block_n)
        places = first_m + tl.arange(0, BLOCK_M)
        pairs = tl.load(Order + start + places, mask=places < count, other=P)

    wide_expert = expert.to(tl.int64)
    result = multiply_tile(
        X,
        GroupScales,
        TokenScales,
        Codes,
        None if Scales is None else Scales + wide_expert * stride_expert_scales,
        None if Zeros is None else Zeros + wide_expert * stride_expert_zeros,
        None if GlobalScales is None else GlobalScales + wide_expert * (N // global_rows),
        pairs // pairs_per_row,
        first_n,
        expert * N,
        M,
        N,
        K,
        stride_x,
        stride_codes,
        stride_scales,
        stride_zeros,
        block_height,
        global_rows,
        VARIANT,
        TILES,
    )
    bias = None if Bias is None else Bias + wide_expert * N
    out = Out + tl.program_id(1).to(tl.int64) * P * N
    store_tile(result, bias, PairScales, out, pairs, first_n, P, N, stride_out, TILES)


@triton.jit(do_not_specialize=["P"])
def sort_pairs(
    ExpertIds,  # [P]
    Order,  # [P]: the pairs that have an expert, by expert and then by number
    Starts,  # [experts + 1]: where each expert's pairs start in `Order`
    P,
    BLOCK: tl.constexpr,
):
    """Sort the pairs by expert. Axis 0 is the expert, and each program reads all the ids, so none waits."""
    expert = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, P, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        ids = tl.load(ExpertIds + pairs, mask=pairs < P, other=-1)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(Starts + expert, place)

    for first in range(0, P, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        is_mine = tl.load(ExpertIds + pairs, mask=pairs < P, other=-1) == expert
        tl.store(Order + place + tl.cumsum(is_mine.to(tl.int32), 0) - 1, pairs, mask=is_mine)
        place += tl.sum(is_mine.to(tl.int32))
    if expert == tl.num_programs(0) - 1:
        tl.store(Starts + expert + 1, place)


@triton.jit
def _first_positions(flags, COUNT: tl.constexpr):
    """Return where the first `COUNT` flags are set. The length of `flags` stands for those that are lacking."""
    seen = tl.cumsum(flags.to(tl.int32), 0)
    return tl.sum((seen[None, :] <= tl.arange(0, COUNT)[:, None]).to(tl.int32), axis=1)


@triton.jit
def _find_expert(tile, Starts, num_experts, tiles_across, BLOCK_M: tl.constexpr, SEARCH: tl.constexpr):
    """Return the tile's expert, and its number among that one's tiles. Past the last tile, the expert is too high."""
    experts = tl.arange(0, SEARCH)
    exists = experts < num_experts
    counts = tl.load(Starts + experts + 1, mask=exists, other=0) - tl.load(Starts + experts, mask=exists, other=0)
    num_tiles = tl.cdiv(counts, BLOCK_M) * tiles_across
    is_before = tl.cumsum(num_tiles, 0) <= tile
    return tl.sum(is_before.to(tl.int32)), tile - tl.sum(tl.where(is_before, num_tiles, 0))
