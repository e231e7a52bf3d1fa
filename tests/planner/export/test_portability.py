"""The export's verdicts on stock vLLM, held to stock's own loaders on a pretend GPU."""

import functools
from pathlib import Path

import pytest

from tests.support.nested import check_on_pretend_gpu
from vllm_mixedq.planner.export.portability import why_stock_refuses
from vllm_mixedq.schemes.names import parse_weight


@pytest.mark.slow
def test_the_rules_are_stock_vllms_own():
    check_on_pretend_gpu(90, Path(__file__).with_name("stock_on_pretend_gpu.py"))


def test_experts_that_ranks_would_cut_inside_a_group_are_said_to_need_expert_parallelism():
    """Qwen3-235B's experts are 1536 wide."""
    down = functools.partial(why_stock_refuses, parse_weight("int4_g128"), None, [4096], 1536, True, name="down_proj")
    assert down(tp=4) is None
    assert "192 columns that each of 8 ranks holds, unless it is served with --enable-expert-parallel" in down(tp=8)
