"""What the grouped GEMM launches. The tensors here have no values, so no plan can depend on one."""

import pytest
from torch._subclasses import FakeTensorMode

from vllm_mixedq.kernels.triton.launch.grouped_launch import plan_grouped
from vllm_mixedq.kernels.triton.launch.kernel import TritonKernel
from vllm_mixedq.kernels.triton.offline import empty_grouped_operands, empty_operands, specialize

PAIRS = [("fp8_block", "fp8_g128", 90), ("int4_g64_zp", "none", 80), ("nvfp4", "nvfp4", 100)]
BLOCK_FP8 = PAIRS[0]


def _experts(pair, tokens, shape=(128, 1536, 2048), device="meta"):
    num_experts, *size = shape
    return empty_grouped_operands(empty_operands(*pair, (tokens, *size), device=device), num_experts, 8)


def _names(operands):
    return [launch.function.__name__ for launch in plan_grouped(operands).launches]


def _binaries(operands):
    return {specialize(launch, operands.target.sm) for launch in plan_grouped(operands).launches}


def test_decode_is_one_launch_unless_the_card_would_starve():
    assert _names(_experts(BLOCK_FP8, 1)) == _names(_experts(BLOCK_FP8, 16)) == ["grouped_gemm"]
    assert _names(_experts(BLOCK_FP8, 1, (256, 512, 7168))) == ["grouped_gemm", "sum_splits"]
    assert _names(_experts(BLOCK_FP8, 17)) == ["quantize_input", "sort_pairs", "grouped_gemm"]


@pytest.mark.parametrize(("tokens", "block_m"), [(1, 8), (64, 8), (128, 16), (256, 32), (512, 64), (8192, 128)])
def test_tiles_follow_the_pairs_that_an_expert_gets(tokens, block_m):
    assert plan_grouped(_experts(BLOCK_FP8, tokens)).launches[-1].arguments["TILES"].block_m == block_m


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_serving_compiles_only_a_few_kernels(pair):
    assert len(set().union(*(_binaries(_experts(pair, m)) for m in (*range(1, 20), *range(20, 2000, 47))))) <= 9


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_a_batch_invariant_plan_ignores_the_batch(pair):
    batches = [_experts(pair, tokens, (256, 512, 7168))._replace(batch_invariant=True) for tokens in (1, 40, 9000)]
    assert len({frozenset(_binaries(batch)) for batch in batches}) == 1
    assert len({config for batch in batches for config in TritonKernel().grouped_configs(batch)}) == 1


@pytest.mark.parametrize("tokens", [1, 64, 4096])
@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_offered_configs_are_few_and_valid_at_any_batch(pair, tokens):
    operands = _experts(pair, tokens, (256, 512, 7168))
    configs = TritonKernel().grouped_configs(operands)
    assert 2 <= len(set(configs)) == len(configs) <= 12
    assert _binaries(operands._replace(config=configs[0])) == _binaries(operands)
    for config in configs:
        assert "grouped_gemm" in _names(_experts(pair, 1)._replace(config=config))
        assert _names(_experts(pair, 8192)._replace(config=config))[-2:] == ["sort_pairs", "grouped_gemm"]


@pytest.mark.parametrize("config", [(), (8, 64, 128, 4, 4, 1, 0, 0, 9), (128, 128, 128, 8, 4, 0, 0, 1, 1)], ids=str)
def test_an_invalid_config_is_refused(config):
    with pytest.raises(ValueError, match="is not a config"):
        TritonKernel().multiply_grouped(_experts(BLOCK_FP8, 1)._replace(config=config))


@pytest.mark.parametrize("tokens", [1, 4096])
@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_planning_works_on_fake_cuda_tensors(pair, tokens):
    with FakeTensorMode():
        names = _names(_experts(pair, tokens, device="cuda"))
    assert names == _names(_experts(pair, tokens))
