"""However a model is spread over ranks, it gives one process's logprobs. No worker can read the recipe file."""

import re
from functools import cache, partial

import pytest
import torch

from tests.support.adapters import write_adapter
from tests.support.architectures import HALF_TOLERANCE, write_architecture
from tests.support.local_ray import local_ray
from tests.support.mixedq import edited_copy
from tests.support.processes import user_environment
from tests.support.ranks import driver_process, scores_from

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


@pytest.fixture(scope="module")
def in_driver(tmp_path_factory):
    with driver_process(user_environment(), tmp_path_factory.mktemp("driver") / "log") as remote_scores:
        yield remote_scores


@pytest.fixture
def spread(request, layout):
    """`scores_from`, over the layout's ranks."""
    return partial(request.getfixturevalue("in_driver") if "dp" in layout else scores_from, **LAYOUTS[layout])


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
def test_worker_processes_match(models, spread, model_type):
    model = models(model_type)
    assert gap(spread(model, RECIPE), one_process(model)) < HALF_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp+ep"])
def test_16_bit_experts_match(models, spread):
    model, recipe = models("qwen3_moe"), RECIPE | {"ignore": ["experts"]}
    assert gap(spread(model, recipe), scores_from(model, recipe)) < HALF_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp", "dp+ep"])
def test_an_adapter_is_spread_like_its_layers(models, spread, tmp_path):
    model = models("qwen3_moe")
    lora = {"adapter": write_adapter(model, tmp_path / "adapter", 0)[0].lora_path, "enable_lora": True}
    alone = scores_from(model, RECIPE, **lora)
    assert gap(spread(model, RECIPE, **lora), alone) < HALF_TOLERANCE
    assert gap(alone, one_process(model)) > 10 * HALF_TOLERANCE


def with_nan(model, folder, name):
    return str(edited_copy(model, folder, lambda tensors: tensors[name][0, 0].fill_(float("nan"))))


def assert_names_the_nan(log, name):
    assert re.search(rf"{re.escape(name.removesuffix('.weight'))}.*NaN", log), log


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "name"), SECOND_RANKS_TENSOR.items())
def test_one_ranks_error_ends_the_start(models, spread, tmp_path, capfd, name):
    model = with_nan(models("qwen3_moe"), tmp_path / "broken", name)
    with pytest.raises(Exception, match=r"initialization failed|NaN") as failure:
        spread(model, RECIPE)
    assert_names_the_nan("".join(capfd.readouterr()) + str(failure.value), name)


@pytest.fixture(scope="module")
def on_ray(tmp_path_factory):
    log_path = tmp_path_factory.mktemp("ray") / "log"
    with local_ray(num_cpus=2) as environment, driver_process(environment, log_path) as remote_scores:
        yield partial(remote_scores, distributed_executor_backend="ray")


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "layout", "start"), [("qwen3", "pp", "fork"), ("qwen3_moe", "tp+ep", "spawn")])
def test_ray_workers_match(models, on_ray, model_type, layout, start):
    model = models(model_type)
    assert gap(on_ray(model, RECIPE, start, **LAYOUTS[layout]), one_process(model)) < HALF_TOLERANCE


@pytest.mark.slow
def test_one_ray_workers_error_ends_the_start(models, on_ray, tmp_path):
    name = SECOND_RANKS_TENSOR["pp"]
    with pytest.raises(RuntimeError) as failure:
        on_ray(with_nan(models("qwen3"), tmp_path / "broken", name), RECIPE, **PP)
    assert_names_the_nan(str(failure.value), name)
