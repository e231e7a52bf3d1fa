"""However a model is spread over ranks, it gives one process's logprobs. No worker can read the recipe file."""

import json
import re
import subprocess
import sys
from functools import cache

import pytest
import torch

from tests.support.adapters import write_adapter
from tests.support.architectures import HALF_TOLERANCE, write_architecture
from tests.support.local_ray import local_ray
from tests.support.mixedq import edited_copy
from tests.support.ranks import scores_from

RECIPE = {"weight": "fp8_block", "dynamic": {r"+:.*layers\.1\..*(down|o)_proj": "int4_g32"}}
TP, PP, DP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}, {"data_parallel_size": 2}
EP = {"enable_expert_parallel": True}
LAYOUTS = {"tp": TP, "pp": PP, "tp+ep": TP | EP, "dp": DP, "dp+ep": DP | EP, "dp+tp+ep": DP | TP | EP}
# For each layout, a tensor that only the second rank loads.
SECOND_RANKS_TENSOR = {
    "pp": "model.layers.1.self_attn.o_proj.weight",
    "tp+ep": "model.layers.0.mlp.experts.3.down_proj.weight",
    "dp+ep": "model.layers.0.mlp.experts.3.down_proj.weight",
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda model_type: write_architecture(tmp_path_factory.mktemp(model_type), model_type))


@cache
def one_process(model):
    return scores_from(model, RECIPE)


def gap(scores, expected):
    return (torch.tensor(scores) - torch.tensor(expected)).abs().mean()


def test_the_tolerance_catches_another_recipe(models):
    model = models("qwen3_moe")
    assert gap(scores_from(model, RECIPE | {"dynamic": {}}), one_process(model)) > 4 * HALF_TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [
        ("qwen3_moe", "tp+ep"),
        ("qwen3_moe", "pp"),
        *(slow("qwen3", layout) for layout in ("tp", "pp", "dp")),
        *(slow("qwen3_moe", layout) for layout in ("tp", "dp", "dp+ep", "dp+tp+ep")),
        *(slow("deepseek_v3", layout) for layout in ("tp", "dp+ep")),
        slow("qwen3_next", "tp+ep"),
    ],
)
def test_worker_processes_match(models, model_type, layout):
    model = models(model_type)
    assert gap(scores_from(model, RECIPE, **LAYOUTS[layout]), one_process(model)) < HALF_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp", "dp+ep"])
def test_an_adapter_is_spread_like_its_layers(models, tmp_path, layout):
    model = models("qwen3_moe")
    lora = {"lora_request": write_adapter(model, tmp_path / "adapter", 0)[0], "enable_lora": True}
    alone = scores_from(model, RECIPE, **lora)
    assert gap(scores_from(model, RECIPE, **lora, **LAYOUTS[layout]), alone) < HALF_TOLERANCE
    assert gap(alone, one_process(model)) > 10 * HALF_TOLERANCE


def with_nan(model, folder, name):
    return str(edited_copy(model, folder, lambda tensors: tensors[name][0, 0].fill_(float("nan"))))


def assert_names_the_nan(log, name):
    assert re.search(rf"{re.escape(name.removesuffix('.weight'))}.*NaN", log), log


@pytest.mark.slow
@pytest.mark.timeout(180)
@pytest.mark.parametrize(("layout", "name"), SECOND_RANKS_TENSOR.items())
def test_one_ranks_error_ends_the_start(models, tmp_path, capfd, layout, name):
    model = with_nan(models("qwen3_moe"), tmp_path / "broken", name)
    with pytest.raises(Exception, match=r"initialization failed|NaN") as failure:
        scores_from(model, RECIPE, **LAYOUTS[layout])
    assert_names_the_nan("".join(capfd.readouterr()) + str(failure.value), name)


@pytest.fixture(scope="module")
def on_ray():
    def run(model, layout, **settings):
        arguments = {"model": model, "recipe": RECIPE, "distributed_executor_backend": "ray", **LAYOUTS[layout]}
        command = [sys.executable, "-m", "tests.support.ranks", json.dumps(arguments)]
        return subprocess.run(command, env=environment | settings, capture_output=True, text=True, timeout=400)

    with local_ray(num_cpus=2) as environment:
        yield run


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "layout", "start"), [("qwen3", "pp", "fork"), ("qwen3_moe", "tp+ep", "spawn")])
def test_ray_workers_match(models, on_ray, model_type, layout, start):
    result = on_ray(models(model_type), layout, VLLM_WORKER_MULTIPROC_METHOD=start)
    scores = re.search(r"^scores (.*)", result.stdout, re.MULTILINE)
    assert scores, result.stdout + result.stderr
    assert gap(json.loads(scores[1]), one_process(models(model_type))) < HALF_TOLERANCE


@pytest.mark.slow
def test_one_ray_workers_error_ends_the_start(models, on_ray, tmp_path):
    name = SECOND_RANKS_TENSOR["pp"]
    result = on_ray(with_nan(models("qwen3"), tmp_path / "broken", name), "pp")
    assert result.returncode != 0
    assert_names_the_nan(result.stdout + result.stderr, name)
