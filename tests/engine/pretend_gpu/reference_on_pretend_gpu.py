"""Experts for which no kernel passed its check. `test_cuda_platform.py` runs this file for each PRETEND_SM."""

# ruff: noqa: E402
import os
from unittest import mock

import pytest

from tests.support.pretend_gpu import pretend

pretend(int(os.environ["PRETEND_SM"]))

from tests.support import pretend_experts
from tests.support.pretend_engine import config_for, pretend_autotune
from vllm_mixedq.kernels import reference
from vllm_mixedq.kernels.autotune.selection import Selection


@pytest.mark.parametrize("weight", ["fp8_block", "int5_g64_zp"])
def test_the_fallback_runs_with_no_sync(weight, tmp_path_factory):
    with (
        pretend_autotune(),
        mock.patch.object(pretend_experts, "Selection", lambda choices: Selection()),
        mock.patch.object(reference, "_tiles_of", wraps=reference._tiles_of) as tiles_of,
    ):
        config = config_for(pretend_experts.write_configs(tmp_path_factory)["qwen3_moe"], weight)
        with pretend_experts.loaded(config) as (model, _):
            _, kernels = pretend_experts.run_experts(config, model.layers[0].mlp)
    assert tiles_of.call_count == 2 and "grouped_gemm" not in kernels
