"""The dense GEMM, and the sum that ends a split multiplication."""

import triton
import triton.language as tl

from vllm_mixedq.kernels.triton.device.main_loop import multiply_tile, share_of_steps, store_tile, tile_origin

_PREFETCHED_STEPS = tl.constexpr(4)


@triton.jit(do_not_specialize=["M"])
def gemm(
    X,  # these seven are as `multiply_tile` takes them
    GroupScales,
    TokenScales,
    Codes,
    Scales,
    Zeros,
    GlobalScales,
    Bias,  # [N], or None
    Out,  # [splits, M, N]
    M,
    N,
    K,
    stride_x,
    stride_codes,
    stride_scales,
    stride_zeros,
    block_height,
    global_rows,
    VARIANT: tl.constexpr,
    TILES: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,  # it may start before the kernel ahead of it ends
):
    """Compute `X @ W.T + Bias`. Programs along axis 0 share the output's tiles, and those along axis 1 share K."""
    PERSISTENT: tl.constexpr = TILES.persistent == 1
    first_tile = tl.program_id(0)
    if IS_DEPENDENT:
        _, first_row = tile_origin(first_tile, M, N, TILES.block_m, TILES.block_n)
        _prefetch_codes(Codes, first_row, N, K, stride_codes, TILES)
        _wait_for_previous_kernel()
    end_tile = tl.cdiv(M, TILES.block_m) * tl.cdiv(N, TILES.block_n) if PERSISTENT else first_tile + 1

    for tile in tl.range(first_tile, end_tile, tl.num_programs(0) if PERSISTENT else 1, flatten=PERSISTENT):
        first_m, first_n = tile_origin(tile, M, N, TILES.block_m, TILES.block_n)
        result = multiply_tile(
            X,
            GroupScales,
            TokenScales,
            Codes,
            Scales,
            Zeros,
            GlobalScales,
            first_m,
            first_n,
            0,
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
        out = Out + tl.program_id(1).to(tl.int64) * M * N
        store_tile(result, Bias, None, out, first_m + tl.arange(0, TILES.block_m), first_n, M, N, N, TILES)


@triton.jit(do_not_specialize=["M", "num_splits"])
def sum_splits(
    Partials,  # [splits, M, N]
    Bias,  # [N], or [experts, N]; or None
    Out,  # [M, N]
    M,
    N,
    stride_out,
    num_splits,
    ExpertIds,  # [M] after a grouped GEMM, or None
    PairScales,  # [M], or None
    num_experts,
    BLOCK: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
):
    """Add partial results in a fixed order. Axis 0 is the row."""
    if IS_DEPENDENT:
        _wait_for_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    off_n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, expert = off_n < N, 0
    if ExpertIds is not None:
        expert = tl.load(ExpertIds + row).to(tl.int64)
        mask &= (expert >= 0) & (expert < num_experts)
    total = tl.zeros((BLOCK,), tl.float32)
    # Unrolled, so that all the loads are in flight at once.
    for split in tl.static_range(MAX_SPLITS):
        total += tl.load(Partials + (split * M + row) * N + off_n, mask=mask & (split < num_splits), other=0.0)
    if Bias is not None:
        total += tl.load(Bias + expert * N + off_n, mask=mask, other=0.0).to(tl.float32)
    if PairScales is not None:
        total *= tl.load(PairScales + row)
    tl.store(Out + row * stride_out + off_n, total.to(Out.dtype.element_ty), mask=mask)


@triton.jit
def _prefetch_codes(Codes, first_n, N, K, stride, TILES: tl.constexpr):
    """Start the first steps' 8-bit codes on their way to L2. That is coherent, so a later write to them still shows."""
    rows = tl.minimum(first_n + tl.arange(0, TILES.block_n), N - 1).to(tl.int64)
    steps = share_of_steps(K, TILES)[0] + tl.arange(0, _PREFETCHED_STEPS)
    addresses = Codes + rows[:, None] * stride + tl.minimum(steps * TILES.block_k, K - 1)[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, False, 1)


@triton.jit
def _wait_for_previous_kernel():
    """Wait until the kernel ahead has ended and its writes show. Then let the next one start, if it waits likewise."""
    PTX: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0"
    tl.inline_asm_elementwise(PTX, "=r", [], tl.int32, False, 1)
