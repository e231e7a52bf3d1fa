"""The estimates of `plan` and `quantize`. benchmarks/run_estimates.py compares them with real runs."""

import json
import random

import pytest
import torch

from tests.benchmarks.test_benchmarks import results
from tests.support.popular import ARCHITECTURES, write_popular
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.export.effort import BEST, FAST, NORMAL
from vllm_mixedq.planner.export.estimate import estimate_quantize
from vllm_mixedq.planner.model import memory
from vllm_mixedq.planner.model.costs.estimate import RunEstimate
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.memory import FreeMemory
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.planner.scoring.estimate import estimate_plan, scoring_needs
from vllm_mixedq.planner.scoring.scores import CacheChange, WeightChange, cache_unit
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.schemes.names import parse_weight
from vllm_mixedq.schemes.targets import gpu

SIZE = SampleSize(4, 16)


def requests_of(model, rounding="rtn"):
    change = WeightChange(parse_weight("int4_g32"), rounding)
    return {unit.name: [change] for unit in model.units if unit.layer_idx is not None}


def of_quantize(model, *, is_gptq, has_data=True, size=SIZE, effort=NORMAL):
    recipe = load_recipe({"weight": "int4_g32", "rounding": "gptq" if is_gptq else "rtn"})
    plans, data = model.resolve(model.resolver(recipe, gpu(100), for_export=True)), "a/b" if has_data else None
    return estimate_quantize(model, plans, size, effort=effort, is_calibrated=is_gptq, data=data)


@pytest.mark.parametrize("name", ["dense", "sparse"])
def test_an_estimate_reads_no_tensor_and_draws_no_random_number(name, request, monkeypatch):
    model = Model(request.getfixturevalue(name))
    monkeypatch.setattr(ModelFiles, "read", pytest.fail)
    states = torch.get_rng_state(), random.getstate()
    planned = estimate_plan(model, requests_of(model, "gptq"), SIZE, mode="auto", has_data=False)
    plain, fitted = of_quantize(model, is_gptq=False), of_quantize(model, is_gptq=True)
    assert torch.get_rng_state().equal(states[0])
    assert random.getstate() == states[1]
    assert (planned.memory_mode, planned.fits, planned.device_bytes) == ("full", True, None)
    assert planned.host_bytes > memory.process_bytes()
    assert 0 < plain.seconds < fitted.seconds
    assert json.loads(json.dumps(planned.to_dict()))["seconds"] == planned.seconds


def test_writing_text_counts_until_it_is_cached(dense, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    model = Model(dense)
    with_data, before = of_quantize(model, is_gptq=True), of_quantize(model, is_gptq=True, has_data=False)
    assert before.seconds > with_data.seconds
    assert "writes its own text" in before.lines()[1]
    load_samples(model, None, SIZE)
    assert of_quantize(model, is_gptq=True, has_data=False).seconds == with_data.seconds


def test_more_effort_is_announced_as_more_time(sparse):
    fast, normal, best = (of_quantize(Model(sparse), is_gptq=True, effort=one).seconds for one in (FAST, NORMAL, BEST))
    assert fast < normal < best


def test_a_second_sweep_for_the_kv_cache_counts(dense):
    model = Model(dense)
    once, twice = (
        estimate_plan(model, {cache_unit(0): changes}, SIZE, mode="full", has_data=True).seconds
        for changes in ([CacheChange("fp8")], [CacheChange("fp8"), CacheChange("fp8", 8)])
    )
    assert 1.2 * once < twice < 2 * once


def test_tokenizing_a_long_text_counts(dense, tmp_path):
    model, path = Model(dense), tmp_path / "long.txt"
    path.write_text("word " * 700_000)
    short, long = (
        estimate_plan(model, requests_of(model), SIZE, mode="auto", has_data=True, data=data) for data in (None, path)
    )
    assert long.host_bytes - short.host_bytes > 400 << 20


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_has_estimates(name, tmp_path):
    model = Model(write_popular(tmp_path, name))
    assert estimate_plan(model, requests_of(model, "gptq"), SIZE, mode="auto", has_data=False).fits
    assert 0 < of_quantize(model, is_gptq=False).seconds < of_quantize(model, is_gptq=True).seconds


def test_auto_leaves_room_for_gptqs_hessians(dense, monkeypatch):
    model, size = Model(dense), SampleSize(64, 256)
    plain, fitted = requests_of(model), requests_of(model, "gptq")
    room = scoring_needs(model, plain, size).full
    monkeypatch.setattr(memory, "free_memory", lambda device: FreeMemory(room))
    assert estimate_plan(model, plain, size, mode="auto", has_data=True).memory_mode == "full"
    assert estimate_plan(model, fitted, size, mode="auto", has_data=True).memory_mode != "full"
    forced = estimate_plan(model, fitted, size, mode="full", has_data=True)
    assert not forced.fits
    assert "more than can be used" in forced.lines()[-1]


@pytest.mark.parametrize(
    ("seconds", "words"), [(0.2, "a second"), (47.3, "47 seconds"), (1000, "17 minutes"), (9000, "2.5 hours")]
)
def test_an_estimate_says_that_it_is_one(seconds, words):
    estimate = RunEstimate(seconds=seconds, host_bytes=3 << 29, device_bytes=20 << 30, memory_mode="full", fits=True)
    assert estimate.lines() == [
        f"estimate: about {words}, and at its peak 20.00 GiB on a GPU and 1.50 GiB on the host, with --memory full"
    ]


@pytest.mark.slow
def test_the_benchmark_of_estimates_runs(tmp_path):
    (row,) = results(tmp_path, "run_estimates.py", "--only", "^1x experts: plan")["runs"]
    assert row["announced_mib"] > 0 < row["peak_mib"]
    assert row["cpu_seconds"] < row["whole_cpu_seconds"]
