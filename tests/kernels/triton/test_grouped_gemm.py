"""The grouped GEMM against the reference: in the interpreter, or on the card if there is one."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.triton.cases import (
    DEVICE,
    ON_GPU,
    check_grouped,
    gaussian,
    grouped_problem,
    quantized,
    shuffled_ids,
)
from tests.kernels.triton.schemes import HALVES, MAIN_PAIRS, ODD_WIDTHS, WEIGHTS, native_pairs
from tests.support.closeness import assert_within_rounding
from vllm_mixedq.kernels.base import Routing
from vllm_mixedq.kernels.triton.launch.grouped_launch import plan_grouped, plan_sort
from vllm_mixedq.kernels.triton.launch.grouped_tiles import every_tiling
from vllm_mixedq.kernels.triton.launch.kernel import TritonKernel, multiply_plain_experts, problem_of, run
from vllm_mixedq.numerics import sharding
from vllm_mixedq.numerics.stacks import map_tensors, stack

BLOCK_FP8 = MAIN_PAIRS[0]
FEW = shuffled_ids(2, 0, 3, unrouted=1)
# Enough to be sorted, and to take the tallest tiles. The interpreter is slow to quantize each row, so they share few.
MANY, TOP_K = shuffled_ids(1, 0, 131, unrouted=168), 100
_PAIRS = list(native_pairs())


def _is_sorted(operands):
    return plan_grouped(operands).sorting is not None


@pytest.mark.parametrize("weight", WEIGHTS)
def test_every_weight_with_16_bit_input(weight):
    sm, dtype = [(80, torch.bfloat16), (90, torch.float16)][len(weight) % 2]
    check_grouped(grouped_problem(weight, "none", sm, (3, 20, 296), FEW, 2, dtype))


@pytest.mark.parametrize(
    ("weight", "input", "sm"),
    [pytest.param(*pair, marks=[pytest.mark.slow] * bool(turn % 17)) for turn, pair in enumerate(_PAIRS)],
)
def test_every_native_pair(weight, input, sm):
    check_grouped(grouped_problem(weight, input, sm, (2, 20, 160), [1, -1, 1, 1], 2, HALVES[len(weight) % 2]))


@pytest.mark.parametrize(
    ("ids", "rows", "cols"), [(FEW, 70, 255), (MANY, 130, 256), ([2], 1, 1)], ids=["few", "many", "one"]
)
@pytest.mark.parametrize(("weight", "input", "sm"), [*MAIN_PAIRS, ("fp8_block", "none", 75)])
def test_shapes(weight, input, sm, ids, rows, cols):
    dtype = torch.float16 if sm == 75 else torch.bfloat16
    operands = grouped_problem(weight, input, sm, (3, rows, cols), ids, len(ids) // 3 or 1, dtype)
    assert _is_sorted(operands) == (ids is MANY)
    check_grouped(operands)


@pytest.mark.parametrize("weight", ODD_WIDTHS)
def test_odd_widths_in_a_64_token_tile(weight):
    operands = grouped_problem(weight, "none", 90, (2, 40, 128), shuffled_ids(66, 30), 2)
    assert plan_grouped(operands).launches[-1].arguments["TILES"].block_m == 64
    check_grouped(operands)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    "counts",
    [(0, 0, 0, 0, 0), (0, 0, 0, 0, 17), (8, 0, 16, 0, 0), (9, 1, 1, 1, 9), (0, 33, 0)],
    ids=str,
)
def test_experts_may_be_empty_full_or_a_pair_over(counts, is_sorted):
    ids = shuffled_ids(*counts, unrouted=129 if is_sorted else 3 * (not any(counts)))
    operands = grouped_problem("fp8_channel", "none", 80, (len(counts), 70, 32), ids)
    operands = operands._replace(config=(*every_tiling(problem_of(operands))[0], 1))
    assert _is_sorted(operands) == is_sorted
    assert len(check_grouped(operands)) == sum(counts)


def test_each_expert_has_its_own_words_of_scales_and_zero_points():
    operands = grouped_problem("int5_g64_zp", "none", 90, (3, 32, 256), FEW, 2)
    variant = plan_grouped(operands).launches[0].arguments["VARIANT"]
    assert variant.zeros_in_words and variant.scales_per_word
    check_grouped(operands)


def test_the_largest_batch_that_is_not_sorted():
    operands = grouped_problem("fp8_channel", "none", 80, (16, 8, 32), [0, *[-1] * 125, 15, 0])
    assert not _is_sorted(operands)
    check_grouped(operands)


def test_the_most_tiles_that_a_routing_can_need():
    operands = grouped_problem("fp8_channel", "none", 80, (3, 8, 32), shuffled_ids(1, 65, 65))
    for tiles in every_tiling(problem_of(operands)):
        if tiles.block_m == 32:
            check_grouped(operands._replace(config=(*tiles, 1)))


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("absent", ["bias", "pair_scales"])
def test_bias_and_pair_scales_are_optional(absent, splits):
    operands = grouped_problem(*BLOCK_FP8, (3, 24, 256), FEW)
    check_grouped(operands._replace(config=(*every_tiling(problem_of(operands))[0], splits), **{absent: None}))


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("weight", "input", "sm"), [MAIN_PAIRS[0], MAIN_PAIRS[2], MAIN_PAIRS[6]])
def test_unwritten_rows_of_a_strided_input_do_no_harm(weight, input, sm, is_sorted):
    """The second multiplication's input has a row for every pair, and the first one skipped some."""
    operands = grouped_problem(weight, input, sm, (3, 24, 128), [2, -1, 0, 2, -1])._replace(batch_invariant=is_sorted)
    is_routed = operands.routing.expert_ids >= 0
    view = torch.full((len(is_routed), 200), torch.nan, dtype=torch.bfloat16, device=DEVICE)[:, 3:131]
    view[is_routed] = operands.x[is_routed]
    assert torch.equal(check_grouped(operands._replace(x=view)), check_grouped(operands))


@pytest.mark.parametrize(("weight", "input", "sm"), [MAIN_PAIRS[0], MAIN_PAIRS[3], MAIN_PAIRS[6]])
def test_gate_and_up_keep_their_own_scales(weight, input, sm):
    operands = grouped_problem(weight, input, sm, (3, 48, 128), FEW)
    shards = [[quantized(gaussian(24, 128, seed=size) * size, weight) for size in (e + 1, e + 3)] for e in range(3)]
    check_grouped(operands._replace(weight=stack([sharding.join_rows(pair) for pair in shards])))


@pytest.mark.parametrize(
    ("weight", "input", "sm"),
    [
        BLOCK_FP8,
        *(pytest.param(*pair, marks=pytest.mark.slow) for pair in (*MAIN_PAIRS[1:], ("nvfp4", "nvfp4", 100))),
    ],
)
def test_every_tiling_is_right(weight, input, sm):
    operands = grouped_problem(weight, input, sm, (2, 24, 352), shuffled_ids(0, 10, unrouted=2), 2, torch.float16)
    for turn, tiles in enumerate(every_tiling(problem_of(operands))):
        check_grouped(operands._replace(config=(*tiles, 1 + turn % 2)))


@pytest.mark.parametrize("splits", [3, 8])
def test_splits_may_be_uneven_or_empty(splits):
    operands = grouped_problem(*BLOCK_FP8, (3, 24, 600), FEW)
    operands = operands._replace(config=(*every_tiling(problem_of(operands))[0], splits))
    assert torch.equal(check_grouped(operands), check_grouped(operands))


@pytest.mark.parametrize(("num_pairs", "splits"), [(3, 1), (3, 2), (200, 1)])
def test_an_id_past_the_last_expert_is_skipped(num_pairs, splits):
    operands = grouped_problem(*BLOCK_FP8, (2, 8, 256), [2] * (num_pairs - 1) + [1], num_pairs)
    operands.out.fill_(torch.nan)
    TritonKernel().multiply_grouped(operands._replace(config=(*every_tiling(problem_of(operands))[0], splits)))
    assert operands.out[:-1].isnan().all()
    assert operands.out[-1].isfinite().all()


@pytest.mark.parametrize(("num_pairs", "num_experts"), [(1, 1), (2048, 5), (4500, 7), (130, 40)])
def test_the_sort_is_stable(num_pairs, num_experts):
    ids = torch.randint(-2, num_experts, (num_pairs,), generator=torch.Generator().manual_seed(0)).int().to(DEVICE)
    (order, starts), launch = plan_sort(Routing(ids, num_experts))
    run(launch, DEVICE)
    routed = ids[ids >= 0]
    assert starts.tolist() == [0, *routed.bincount(minlength=num_experts).cumsum(0).tolist()]
    assert order[: len(routed)].tolist() == ids.argsort(stable=True)[num_pairs - len(routed) :].tolist()


def test_one_sort_serves_both_multiplications():
    first = grouped_problem(*BLOCK_FP8, (3, 24, 128), MANY, TOP_K)
    second = grouped_problem("int4_g32", "none", 90, (3, 16, 32), MANY)._replace(routing=first.routing)
    second = second._replace(config=(*every_tiling(problem_of(second))[-1], 1))
    assert plan_grouped(second).launches[0].function.__name__ == "sort_pairs"
    check_grouped(first)
    assert [launch.function.__name__ for launch in plan_grouped(second).launches] == ["grouped_gemm"]
    check_grouped(second)


@pytest.mark.parametrize(("weight", "input", "sm"), [MAIN_PAIRS[0], MAIN_PAIRS[3], MAIN_PAIRS[6]])
def test_a_batch_invariant_pair_has_one_result(weight, input, sm):
    batch = grouped_problem(weight, input, sm, (3, 24, 512), [*MANY[1:], 2], TOP_K)._replace(batch_invariant=True)
    routing = Routing(batch.routing.expert_ids[-1:], 3)
    alone = batch._replace(x=batch.x[-1:], routing=routing, pair_scales=batch.pair_scales[-1:], out=batch.out[-1:])
    assert torch.equal(check_grouped(batch)[-1:], check_grouped(alone))


@pytest.mark.parametrize(("ids", "rows", "cols"), [(FEW, 70, 100), (MANY, 130, 64)], ids=["few", "many"])
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
def test_experts_that_are_not_quantized(dtype, ids, rows, cols):
    x, _, bias, routing, pair_scales, out, *_ = grouped_problem(
        "fp8_tensor", "none", 80, (3, rows, cols), ids, 2, dtype
    )
    weight = gaussian(3 * rows, cols).to(dtype).view(3, rows, cols)
    multiply_plain_experts(x, weight, bias, routing, pair_scales, out.fill_(torch.nan))
    experts, is_routed = routing.expert_ids.clamp(min=0), routing.expert_ids >= 0
    products = (weight.double()[experts] @ x.double().repeat_interleave(2, 0)[..., None])[..., 0]
    assert_within_rounding(out[is_routed], ((products + bias[experts]) * pair_scales[:, None])[is_routed])
    assert out[~is_routed].isnan().all()
    with pytest.raises(ValueError, match="cannot multiply"):
        multiply_plain_experts(x[:, 1:], weight, bias, routing, pair_scales, out)


def test_a_stack_that_would_be_misread_is_refused():
    operands = grouped_problem(*BLOCK_FP8, (4, 8, 256), [0, 1])
    halved = map_tensors(operands.weight, lambda tensor: tensor[::2])
    with pytest.raises(ValueError, match="for 4 experts, but there are codes for 2"):
        TritonKernel().multiply_grouped(operands._replace(weight=halved))
    with pytest.raises(ValueError, match="codes must be contiguous"):
        TritonKernel().multiply_grouped(
            operands._replace(weight=halved, routing=replace(operands.routing, num_experts=2))
        )


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("ids", [FEW, MANY], ids=["few", "many"])
def test_a_cuda_graph_follows_a_new_routing(ids):
    operands = grouped_problem(*BLOCK_FP8, (3, 256, 4096), ids)
    expected, graph = check_grouped(operands), torch.cuda.CUDAGraph()
    TritonKernel().multiply_grouped(operands)
    captured = Routing(torch.zeros_like(operands.routing.expert_ids), 3)
    with torch.cuda.graph(graph):
        TritonKernel().multiply_grouped(operands._replace(routing=captured))
    captured.expert_ids.copy_(operands.routing.expert_ids)
    operands.out.zero_()
    graph.replay()
    assert torch.equal(operands.out[captured.expert_ids >= 0], expected)
