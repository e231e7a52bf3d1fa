"""Which kernel an estimate follows, and which layers are called slow."""

from dataclasses import replace

import pytest

from vllm_mixedq.checkpoints.checkpoint import Checkpoint
from vllm_mixedq.checkpoints.layers import Layer, Shard
from vllm_mixedq.kernels.autotune import choice
from vllm_mixedq.recipes import costs
from vllm_mixedq.recipes.costs import CostModel, Time, Workload
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.recipes.slowdowns import SlowdownFinder
from vllm_mixedq.schemes import kernel_costs
from vllm_mixedq.schemes.kernel_costs import KernelCost
from vllm_mixedq.schemes.kernel_support import KERNEL_SPECS, TRITON, Machine
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.targets import parse_target

NAME = "model.layers.0.mlp.down_proj"


def machine_of(target):
    return Machine(parse_target(target), parse_target(target), {"cuda": "it is not built"}, has_stock_kernels=True)


def workload_of(recipe, target, *, rows=8192, cols=8192, experts=0, name=NAME):
    shards = tuple(Shard((name,), rows, rows, expert=n if experts else None) for n in range(experts or 1))
    layer = Layer(name, shards, cols=cols, local_cols=cols)
    plan = Resolver(load_recipe(recipe), Checkpoint(), machine_of(target)).resolve(layer)
    return Workload.of(layer, plan.shards, top_k=2)


def warning_for(recipe, target, *, autotune="time", measurements=None, **sizes):
    finder = SlowdownFinder(CostModel(machine_of(target), autotune, measurements=measurements))
    return "".join(finder.warnings([(NAME, workload_of(recipe, target, **sizes))]))


def give_triton(monkeypatch, cost_at):
    spec = replace(KERNEL_SPECS[TRITON], cost=lambda *sizes: cost_at(sizes[-1]), tuned_cost=lambda *_: None)
    monkeypatch.setitem(KERNEL_SPECS, TRITON, spec)


@pytest.mark.parametrize("target", ["cpu", "sm75", "sm80", "sm86", "sm89", "sm90", "sm120"])
def test_ordinary_recipes_get_no_warning(target):
    recipes = "fp8_block", "FP8_DYNAMIC", "W8A8", "W4A16", "W4A16_ASYM", "W8A16", "mxfp4", "int3_g64_zp", "int5_g64_zp"
    for recipe in recipes:
        for sizes in ({}, {"rows": 512, "cols": 1024}, {"experts": 8}, {"rows": 1536, "cols": 2048, "experts": 128}):
            assert not warning_for(recipe, target, **sizes), (recipe, sizes)


def test_our_kernel_is_expected_only_where_autotuning_would_take_it(monkeypatch):
    def expected(recipe="int5_g64", autotune="time"):
        return CostModel(machine_of("sm90"), autotune).expected_kernel(workload_of(recipe, "sm90"))

    assert (costs._MIN_GAIN, costs._MAX_LOSS) == (choice._MIN_GAIN, choice._MAX_LOSS)
    give_triton(monkeypatch, lambda num_tokens: KernelCost())
    assert expected() == TRITON
    assert expected(autotune="check") == expected({"weight": "int5_g64", "kernel": "humming"}) == "humming"
    give_triton(monkeypatch, lambda num_tokens: KernelCost(flops_share=0.1 if num_tokens == 256 else 1))
    assert expected() == "humming"


def test_a_measurement_comes_before_the_estimate():
    asked = []

    def measurements(workload, num_tokens, kernel):
        asked.append(kernel)
        return 7.0 if num_tokens == 1 else None

    model, workload = CostModel(machine_of("sm90"), measurements=measurements), workload_of("int5_g64", "sm90")
    assert model.time(workload, 1) == Time(7.0, True)
    assert model.time(workload, 1024) == Time(model.estimate(workload, 1024), False)
    model.time(workload_of({"weight": "int5_g64", "kernel": "triton"}, "sm90"), 1)
    assert asked == [None, None, "triton"]


def test_a_slow_decode_names_a_wider_weight_that_ends_the_warning(monkeypatch):
    monkeypatch.setitem(kernel_costs._HUMMING_INSTRUCTIONS, "int3", 12.0)
    give_triton(monkeypatch, lambda num_tokens: KernelCost(instructions=20))
    warning = warning_for("int3_g64", "sm90")
    assert "int3_g64 on humming takes" in warning
    assert warning.endswith("the decode time of int4_g64 (estimate for H100 80GB), so use `weight: int4_g64`.")
    assert not warning_for("int4_g64", "sm90")
    assert not warning_for("int3_g64", "sm89"), "an L40S has instructions to spare"
    assert not warning_for("int3_g64", "sm90", rows=512, cols=512), "a launch is most of a small layer's time"


def test_another_kernel_is_the_first_fix(monkeypatch):
    monkeypatch.setitem(kernel_costs._HUMMING_INSTRUCTIONS, "int3", 12.0)
    give_triton(monkeypatch, lambda num_tokens: KernelCost())
    assert not warning_for("int3_g64", "sm90")
    assert warning_for("int3_g64", "sm90", autotune="check").endswith("so try `kernel: triton`.")
    assert warning_for({"weight": "int3_g64", "kernel": "reference"}, "sm90").endswith("so remove `kernel`.")


def test_a_slow_prefill_is_found_except_in_the_head():
    # With no tensor cores on a T4, only Triton takes groups that do not divide K.
    assert "the prefill time of" in warning_for("int8_g128", "sm75", cols=8256, autotune="check")
    assert not warning_for("int8_g128", "sm75", cols=8256), "autotuning would hand large batches to cuBLAS"
    head = {"dynamic": {"+:lm_head": "int8_g128"}}
    assert not warning_for(head, "sm75", cols=8256, name="lm_head", autotune="check")
    assert warning_for("W4A8", "sm75").endswith("so use `activations: auto`.")


def test_measurements_are_compared_only_with_each_other():
    def table(**times):
        return lambda workload, num_tokens, kernel: times.get(name_of(workload.weight))

    assert not warning_for("int3_g64", "sm90", measurements=table(int3_g64=1e6))
    assert not warning_for("int3_g64", "sm90", measurements=table(int3_g64=12, int6_g64=10))
    assert "2.0x the decode time of int6_g64 (measured)" in warning_for(
        "int3_g64", "sm90", measurements=table(int3_g64=20, int6_g64=10)
    )


def test_many_slow_schemes_make_one_short_warning():
    recipes = ({"weight": f"int{bits}_g64", "kernel": "reference"} for bits in range(2, 9))
    layers = [(f"layer{number}", workload_of(recipe, "sm90")) for number, recipe in enumerate(recipes)]
    (warning,) = SlowdownFinder(CostModel(machine_of("sm90"))).warnings(layers)
    assert "in 7 layers, such as layer0" in warning and warning.endswith("likewise 4 more schemes.")


def test_an_embedding_and_a_tower_cost_a_token_nothing():
    assert workload_of("int4_g64", "sm90", name="model.embed_tokens") is None
    assert workload_of("int4_g64", "sm90", name="visual.blocks.0.mlp.fc1") is None
