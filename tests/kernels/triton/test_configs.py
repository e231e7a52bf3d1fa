"""Every launch configuration gives the reference's result, and the choice among them is sound."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.kernels.triton.cases import ON_GPU, check, problem, target_for
from vllm_mixedq.kernels.triton.launch import variants
from vllm_mixedq.kernels.triton.launch.kernel import DEPENDENT_LAUNCH, SLABS, TritonKernel, plan_launches, problem_of
from vllm_mixedq.kernels.triton.launch.tiles import choose, default_tilings, every_tiling
from vllm_mixedq.kernels.triton.offline import empty_operands, specialize
from vllm_mixedq.schemes.kernel_support import GemmSpec
from vllm_mixedq.schemes.names import parse_input, parse_weight
from vllm_mixedq.schemes.targets import CPU, KNOWN_SMS, gpu

PAIRS = [
    ("fp8_block", "fp8_g128", 90),
    ("fp8_tensor", "fp8_static", 100),
    ("int4_g64_zp", "none", 90),
    ("int4_g64", "int8_token", 80),
    ("int8_g128_zp", "int8_g128", 89),
    ("mxfp4", "mxfp4", 100),
    ("nvfp4", "nvfp4", 120),
]


def _names(operands):
    return [launch.function.__name__ for launch in plan_launches(operands)[1]]


@pytest.mark.slow
@pytest.mark.parametrize(("weight", "input", "sm"), PAIRS)
def test_every_tiling_is_right(weight, input, sm):
    operands = problem(weight, input, sm, (19, 72, 352), torch.float16, bias=True)
    for turn, tiles in enumerate(every_tiling(problem_of(operands))):
        check(operands._replace(config=(*tiles, 1 if tiles.persistent else 1 + turn % 2)))


@pytest.mark.parametrize("splits", [3, 8])
def test_splits_may_be_uneven_or_empty(splits):
    operands = problem("fp8_block", "fp8_g128", 90, (3, 40, 600), bias=True)
    operands = operands._replace(config=(*default_tilings(problem_of(operands))[0], splits))
    assert torch.equal(check(operands), check(operands))


def test_a_few_persistent_programs_cover_a_full_and_a_short_band(monkeypatch):
    monkeypatch.setattr("vllm_mixedq.kernels.triton.launch.devices.num_multiprocessors", lambda x, sm: 4)
    operands = problem("fp8_block", "none", 90, (1100, 136, 128))
    tiles = next((tiles for tiles in every_tiling(problem_of(operands)) if tiles.persistent), None)
    if tiles is None:
        pytest.skip("the card has no persistent tiling")
    operands = operands._replace(config=(*tiles, 1))
    assert plan_launches(operands)[1][-1].grid == (4, 1)
    check(operands)


@pytest.mark.parametrize(("weight", "input"), [("fp8_channel", "fp8_token"), ("int8_channel", "int8_token")])
def test_a_long_sum_keeps_its_precision(weight, input):
    operands = problem(weight, input, 90, (1, 8, 32768), torch.float16)
    check(operands._replace(x=operands.x.abs(), batch_invariant=True))


@pytest.mark.parametrize(("cols", "method"), [(2**17 - 128, variants.SCALE_RESULT), (2**17, variants.SCALE_SUMS)])
def test_an_int8_sum_too_long_for_int32_goes_through_float32(cols, method):
    _, launches = plan_launches(empty_operands("int8_channel", "int8_token", 80, (1, 64, cols)))
    assert launches[1].arguments["VARIANT"].method == method


@pytest.mark.parametrize(("weight", "input", "sm"), [PAIRS[0], PAIRS[2], PAIRS[6]])
def test_a_batch_invariant_token_has_one_result(weight, input, sm):
    operands = problem(weight, input, sm, (66, 24, 1024))._replace(batch_invariant=True)
    assert torch.equal(check(operands)[-1:], check(operands._replace(x=operands.x[-1:])))


@pytest.mark.parametrize(("weight", "input", "sm"), PAIRS)
def test_a_batch_invariant_plan_ignores_the_batch(weight, input, sm):
    batches = [empty_operands(weight, input, sm, (m, 2048, 8192))._replace(batch_invariant=True) for m in (1, 40, 9000)]
    assert len({tuple(specialize(launch, sm) for launch in plan_launches(batch)[1]) for batch in batches}) == 1
    assert len({config for batch in batches for config in TritonKernel().configs(batch)}) == 1


@pytest.mark.parametrize(("weight", "input", "sm"), PAIRS)
def test_serving_compiles_only_a_few_kernels(weight, input, sm):
    batches = [*range(1, 70), *range(70, 9000, 61)]
    plans = [plan_launches(empty_operands(weight, input, sm, (tokens, 4096, 4096)))[1] for tokens in batches]
    keys = [{specialize(launch, sm) for launch in launches} for launches in plans]
    assert len(set().union(*keys)) <= 9
    # A warm-up over the batch sizes of CUDA graphs, and one large batch, leaves nothing to compile.
    warmed = [key for tokens, key in zip(batches, keys, strict=True) if tokens <= 512 or tokens == batches[-1]]
    assert set().union(*warmed) == set().union(*keys)


@pytest.mark.parametrize("tokens", [1, 16, 32, 100, 4096])
@pytest.mark.parametrize(("weight", "input", "sm"), PAIRS)
def test_offered_configs_are_few_and_valid_at_any_batch(weight, input, sm, tokens):
    operands = empty_operands(weight, input, sm, (tokens, 4096, 4096))
    configs = TritonKernel().configs(operands)
    assert 2 <= len(set(configs)) == len(configs) <= 12
    assert plan_launches(operands._replace(config=configs[0]))[1][-1].grid == plan_launches(operands)[1][-1].grid
    large = empty_operands(weight, input, sm, (8192, 4096, 4096))
    for config in configs:
        assert "sum_splits" not in _names(large._replace(config=config))


@pytest.mark.parametrize(
    "config",
    [
        (),
        (16, 64),
        (16, 64, 128, 4, 40, 1, 0, 0, 1),
        (16, 64, 128, 4, 4, 1, 0, 0, 0),
        (16, 64, 128, 4, 4, 1, 0, 0, 9),
        (32, 64, 128, 4, 4, 1, 1, 0, 1),  # too many tokens for every program to quantize
        (3,),
        (128, 128, 128, 8, 4, 0, 0, 1, 2),
    ],
    ids=str,
)
def test_an_invalid_config_is_refused(config):
    operands = empty_operands("fp8_channel", "fp8_token", 90, (4, 256, 1024))
    assert _names(operands._replace(config=(16, 64, 128, 4, 4, 1, 0, 0, 1))) == ["quantize_input", "gemm"]
    with pytest.raises(ValueError, match="is not a config"):
        TritonKernel().multiply(operands._replace(config=config))


@pytest.mark.parametrize(("weight", "input"), [("fp8_block", "fp8_g128"), ("fp8_tensor", "fp8_static")])
def test_decode_quantizes_inside_the_gemm_and_splits_narrow_layers(weight, input):
    assert _names(empty_operands(weight, input, 90, (16, 28672, 4096))) == ["gemm"]
    assert _names(empty_operands(weight, input, 90, (16, 2112, 7168))) == ["gemm", "sum_splits"]
    assert _names(empty_operands(weight, input, 90, (4096, 2112, 7168))) == ["quantize_input", "gemm"]


def test_a_few_fp8_tokens_get_their_own_scales_inside_the_gemm():
    few, more = (empty_operands("fp8_channel", "fp8_token", 90, (tokens, 28672, 4096)) for tokens in (8, 16))
    assert (_names(few), _names(more)) == (["gemm"], ["quantize_input", "gemm"])
    assert ["gemm"] in [_names(more._replace(config=config)) for config in TritonKernel().configs(more)]


@pytest.mark.parametrize(
    ("input", "dtype", "splits"),
    [
        ("fp8_token", torch.bfloat16, 3),
        ("fp8_token_ue8m0", torch.float16, 1),
        ("fp8_token", torch.float32, 2),
        ("int8_token", torch.bfloat16, 2),
    ],
    ids=str,
)
def test_fused_token_scales_give_what_a_separate_launch_gives(input, dtype, splits):
    operands = problem(f"{input.partition('_')[0]}_channel", input, 90, (5, 24, 1100), dtype)
    # Each token's largest value lies in another share of K. The last token is all zeros.
    operands.x[range(4), [0, 511, 512, 1099]] = torch.tensor([90, -70, 50, -30]).to(operands.x)
    operands.x[4] = 0
    tiles = default_tilings(problem_of(operands))[0]
    fused, apart = (operands._replace(config=(*tiles._replace(quantizes=flag), splits)) for flag in (1, 0))
    assert torch.equal(check(fused), check(apart))


@pytest.mark.parametrize(
    ("weight", "input", "target", "is_grouped", "expected"),
    [
        ("fp8_block", "fp8_g128", gpu(90), False, [DEPENDENT_LAUNCH]),
        ("fp8_channel", "none", gpu(120), False, [DEPENDENT_LAUNCH, SLABS]),
        ("fp8_block", "fp8_g128", gpu(89), False, []),
        ("int5_g64_zp", "none", gpu(90), False, [SLABS]),
        ("fp8_block", "none", gpu(90), True, []),
        ("int5_g64_zp", "none", CPU, False, []),
    ],
)
def test_a_start_tries_only_the_configs_that_apply(weight, input, target, is_grouped, expected):
    kernel, layer = (
        TritonKernel(),
        GemmSpec(weight=parse_weight(weight), input=parse_input(input), is_grouped=is_grouped),
    )
    offered = kernel.startup_configs(torch.bfloat16)
    assert [config for config in offered if kernel.suits(config, layer, target)] == expected


@pytest.mark.skipif(target_for(90).sm < 90, reason="the card has no dependent launch")
@pytest.mark.parametrize(("weight", "input"), [("fp8_block", "fp8_g128"), ("fp8_channel", "none")])
def test_a_dependent_launch_changes_no_value_and_is_never_the_default(weight, input):
    def is_dependent(operands):
        return [launch.arguments.get("launch_pdl", False) for launch in plan_launches(operands)[1]]

    operands = problem(weight, input, 90, (3, 40, 1100), bias=True)
    raced = operands._replace(config=DEPENDENT_LAUNCH)
    assert (is_dependent(operands), is_dependent(raced)) == ([False, False], [True, True])
    assert not any(is_dependent(raced._replace(x=operands.x.repeat(6, 1))))
    assert torch.equal(check(raced), check(operands))


@pytest.mark.parametrize(("weight", "sm"), [("fp8_block", 89), ("int5_g64_zp", 90)])
def test_a_dependent_launch_is_refused_where_it_does_not_apply(weight, sm):
    with pytest.raises(ValueError, match="needs FP8 weights and SM90"):
        plan_launches(empty_operands(weight, "none", sm, (1, 256, 1024))._replace(config=DEPENDENT_LAUNCH))


@pytest.mark.skipif(not ON_GPU or target_for(90).sm < 90, reason="needs a GPU of SM90 or later")
def test_a_chain_of_dependent_launches_sees_each_result():
    operands, kernel = problem("fp8_block", "fp8_g128", 90, (4, 4096, 4096)), TritonKernel()
    operands.weight.scales.div_(64)

    def chain(config):
        x = operands.x
        for _ in range(8):
            x = kernel.multiply(operands._replace(x=x, config=config))
        return x

    expected, graph = chain(None), torch.cuda.CUDAGraph()
    assert expected.isfinite().all() and expected.any()
    assert torch.equal(chain(DEPENDENT_LAUNCH), expected)
    with torch.cuda.graph(graph):
        out = chain(DEPENDENT_LAUNCH)
    for _ in range(50):
        graph.replay()
        assert torch.equal(out, expected)


@pytest.mark.parametrize("multiprocessors", [1, 23, 500])
@pytest.mark.parametrize("sm", [*KNOWN_SMS, 88, 101])
def test_an_unseen_card_gets_tiles_that_follow_the_batch(sm, multiprocessors):
    layer = problem_of(empty_operands("fp8_block", "none", sm, (1, 5008, 3024)))
    (small, _), (large, splits) = (choose(layer, tokens, multiprocessors, False) for tokens in (1, 8192))
    assert small.block_m <= 16 < large.block_m
    assert splits == 1


@pytest.mark.parametrize("tokens", [1, 4096])
@pytest.mark.parametrize(("weight", "input", "sm"), PAIRS)
def test_planning_works_on_fake_cuda_tensors(weight, input, sm, tokens):
    with FakeTensorMode():
        operands = empty_operands(weight, input, sm, (tokens, 1024, 2048), device="cuda")
        out, _ = plan_launches(operands)
        names = _names(operands)
    assert (out.shape, out.dtype, out.device.type) == ((tokens, 1024), torch.bfloat16, "cuda")
    assert names == _names(empty_operands(weight, input, sm, (tokens, 1024, 2048)))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_split_gemm_replays_in_a_cuda_graph():
    operands = problem("fp8_block", "none", 90, (4, 256, 4096))
    assert "sum_splits" in _names(operands)
    expected = check(operands)
    x, graph = torch.zeros_like(operands.x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = TritonKernel().multiply(operands._replace(x=x))
    x.copy_(operands.x)
    for _ in range(2):
        graph.replay()
        assert torch.equal(out, expected)
