"""Experts leave vLLM's kernel only for the kernel that was measured to beat it."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from vllm.config import VllmConfig

from tests.support.planted import Planted, PlantedStock
from vllm_mixedq.engine.kernels.selector import KernelSelector
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.kernels.activations import Activation
from vllm_mixedq.kernels.autotune.candidates import OwnKernel
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, GroupedCase
from vllm_mixedq.kernels.autotune.table import TimingTable
from vllm_mixedq.kernels.autotune.timing import Timing
from vllm_mixedq.kernels.autotune.trial import Trial
from vllm_mixedq.kernels.machine import machine_for
from vllm_mixedq.schemes.schema import FP8_BLOCK
from vllm_mixedq.schemes.targets import CPU

GEMM = GemmCase(weight=FP8_BLOCK, input=None, target=CPU, dtype=torch.bfloat16, rows=128, cols=128, block=(128, 128))
GATE_UP, DOWN = GroupedCase(replace(GEMM, rows=256), 2, 1, False), GroupedCase(GEMM, 2, 1, True)
LAYER = ExpertsCase(GATE_UP, DOWN, Activation())
STOCK, TRITON, CUDA = PlantedStock("stock"), OwnKernel("triton"), OwnKernel("cuda")


@pytest.fixture
def chooser(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    return KernelSelector(machine_for(CPU, None, in_engine=True))


@pytest.mark.parametrize(("verdict", "expected"), [("passed", ["cuda"] * 3), ("wrong", ["stock", "triton", "triton"])])
def test_projections_run_on_the_kernel_that_won_the_layer_or_stock_keeps_it(chooser, verdict, expected):
    # Only `cuda` beats stock at both sizes. Alone, a projection would stay on `triton`, whose mean is no worse.
    table, times = TimingTable(torch.device("cpu")), {STOCK: (10, 100), TRITON: (12, 60), CUDA: (8, 95)}
    listed = {LAYER: [STOCK, TRITON, CUDA], GATE_UP: [TRITON, CUDA], DOWN: [TRITON, CUDA]}
    for case, candidates in listed.items():
        for one in candidates:
            timings = {size: Timing(time, 0.0) for size, time in zip((1, 128), times[one], strict=True)}
            its_verdict = verdict if (case, one) == (DOWN, CUDA) else "passed"
            table.add(case, one, Trial(its_verdict, layout=one.kernel, timings=timings))
    with (
        mock.patch.object(chooser, "candidates", lambda case, pinned: listed[case]),
        mock.patch("vllm_mixedq.engine.kernels.selector.get_tp_group", return_value=mock.Mock(world_size=1)),
    ):
        chooser.choose_together({"layer": [(case, None) for case in listed]})
    assert [str(chooser.choice(case, None)) for case in listed] == expected


def test_under_elastic_scaling_a_stack_takes_its_first_kernel_or_stops_since_layouts_differ(chooser):
    chooser.config = VllmConfig()
    chooser.config.parallel_config.enable_elastic_ep = True
    with (
        mock.patch.object(chooser, "candidates", return_value=[Planted("raises"), OwnKernel("cpu")]),
        pytest.raises(UnsupportedError, match="add raises to VLLM_DISABLED_KERNELS on every rank"),
    ):
        chooser.choice(DOWN, None)
