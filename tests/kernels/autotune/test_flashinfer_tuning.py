"""FlashInfer's own autotuner is on for a timed trial's first calls, and keeps nothing afterwards."""

from unittest import mock

import pytest
import torch

from tests.support.planted import PlantedStock
from vllm_mixedq.kernels.autotune import flashinfer_tuning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sm", "expected"), [("flashinfer", (10, 0), [True]), ("flashinfer", (8, 9), []), ("cutlass", (10, 0), [])]
)
def test_flashinfer_is_tuned_where_vllm_would_tune_it(name, sm, expected):
    tuner = pytest.importorskip("flashinfer.autotuner").AutoTuner.get()
    modes = []

    def run_each_size():
        modes.append(tuner.is_tuning_mode)
        tuner.profiling_cache["a shape"] = "a tactic"

    with (
        mock.patch.object(torch.cuda, "get_device_capability", return_value=sm),
        flashinfer_tuning.tuned(PlantedStock(name), torch.device("cuda"), run_each_size),
    ):
        assert (modes, tuner.is_tuning_mode, len(tuner.profiling_cache)) == (expected, False, len(expected))
    assert not tuner.profiling_cache


def test_the_ops_that_vllm_leaves_untuned_stay_so(monkeypatch):
    cute = PlantedStock("FlashInferCuteDslNvFp4LinearKernel")
    assert [flashinfer_tuning.skipped_ops(one) for one in (cute, PlantedStock("flashinfer"))] == [{"fp4_gemm"}, set()]
    monkeypatch.setenv("VLLM_FLASHINFER_AUTOTUNE_SKIP_OPS", "a, b,")
    assert flashinfer_tuning.skipped_ops(cute) == {"a", "b"}
