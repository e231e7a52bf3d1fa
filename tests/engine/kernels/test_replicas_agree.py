"""Data-parallel ranks run each layer of experts on one kernel. Run as a script, this file is two such ranks."""

import multiprocessing
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig

from tests.support.planted import Planted, PlantedStock
from vllm_mixedq.engine.kernels import selector
from vllm_mixedq.engine.kernels.expert_agreement import agreed_choices
from vllm_mixedq.engine.kernels.selector import KernelSelector
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.kernels.activations import Activation
from vllm_mixedq.kernels.autotune.candidates import OwnKernel
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.choice import DispatchTable
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, GroupedCase
from vllm_mixedq.kernels.autotune.selection import Selection
from vllm_mixedq.kernels.machine import machine_for
from vllm_mixedq.schemes.schema import FP8_BLOCK, FP8_G128
from vllm_mixedq.schemes.targets import CPU

DENSE = GemmCase(weight=FP8_BLOCK, input=None, target=CPU, dtype=torch.bfloat16, rows=128, cols=128, block=(128, 128))
DEFAULT, CHALLENGER = PlantedStock("default"), PlantedStock("challenger")


def experts(count, input=FP8_G128):
    case = GemmCase(
        weight=FP8_BLOCK, input=input, target=CPU, dtype=torch.bfloat16, rows=128, cols=128, block=(128, 128)
    )
    return ExpertsCase(GroupedCase(case, count, 1, False), GroupedCase(case, count, 1, True), Activation()), None


def run_rank(rank, folder):
    """Each rank's own autotuning would give another winner, and so would each number of experts."""

    def select(candidates, *_):
        winners = {case: CHALLENGER if case.gate_up.num_experts % 2 == rank else DEFAULT for case in candidates}
        choices = {case: DispatchTable.only(winner) for case, winner in winners.items()}
        return Selection(choices, defaults=dict.fromkeys(candidates, DispatchTable.only(DEFAULT)))

    config = VllmConfig()
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(2, rank, f"file://{folder}/store", rank, "gloo")
        config.parallel_config.data_parallel_size, config.parallel_config.data_parallel_rank = 2, rank
        distributed.initialize_model_parallel(1, 1)
    assert distributed.get_tp_group().world_size == 1
    chooser = KernelSelector(machine_for(CPU, None, in_engine=True))
    parallel = FusedMoEParallelConfig.make(1, 1, 2, 1, config.parallel_config)
    chooser.config, chooser.moe = config, SimpleNamespace(moe_parallel_config=parallel)
    layers = {"even": [experts(2)], "uneven": [experts(4 + rank)]}
    with mock.patch.object(selector, "select", select), mock.patch.object(chooser, "candidates"):
        chooser.choose_together(layers)
        chosen = {name: str(chooser.choice(*request)) for name, (request,) in layers.items()}
    Path(folder, str(rank)).write_bytes(pickle.dumps(chosen))


@pytest.mark.slow
def test_two_replicas_take_the_first_ones_choice(tmp_path):
    module = "tests.engine.kernels.test_replicas_agree"
    subprocess.run([sys.executable, "-m", module, tmp_path], cwd=Path(__file__).parents[3], check=True, timeout=600)
    chosen = [pickle.loads((tmp_path / rank).read_bytes()) for rank in "01"]
    assert chosen == [{"even": "challenger", "uneven": "default"}] * 2


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [([experts(3)], "default"), ([], "triton"), ([experts(2, input=None)], "triton")],
    ids=["fewer experts", "mixed schemes", "another input"],
)
def test_ranks_with_unlike_shares_of_a_layer_send_the_same_things(theirs, expected):
    ours, untouched = experts(2), experts(8)
    ranks = [{"a": [ours], "b": [untouched]}, {"a": theirs, "b": [untouched]}]
    defaults = dict.fromkeys([ours, untouched, *theirs], DispatchTable.only(DEFAULT))
    agreed = agreed_choices(
        ranks, defaults | dict.fromkeys([ours, untouched], DispatchTable.only(CHALLENGER)), defaults
    )
    assert {str(agreed[request]) for request in (ours, *theirs)} == {expected}
    assert str(agreed[untouched]) == "challenger"


def test_under_elastic_scaling_a_rank_takes_the_first_kernel_or_stops(tmp_path, monkeypatch):
    def choice_among(*candidates, is_elastic):
        chooser = KernelSelector(machine_for(CPU, None, in_engine=True))
        chooser.config = VllmConfig()
        chooser.config.parallel_config.enable_elastic_ep = is_elastic
        with mock.patch.object(chooser, "candidates", return_value=candidates):
            return str(chooser.choice(DENSE, None))

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    assert choice_among(Planted("slow"), OwnKernel("cpu"), is_elastic=False) == "cpu"
    assert choice_among(Planted("slow"), OwnKernel("cpu"), is_elastic=True) == "slow"
    with pytest.raises(UnsupportedError, match="add raises to VLLM_DISABLED_KERNELS on every rank"):
        choice_among(Planted("raises"), OwnKernel("cpu"), is_elastic=True)


if __name__ == "__main__":
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(n, sys.argv[1])) for n in range(2)]
    for process in ranks:
        process.daemon = True
        process.start()
    for process in ranks:
        process.join(300)
    sys.exit(any(process.exitcode != 0 for process in ranks))
