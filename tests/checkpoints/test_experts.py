"""Rules reach experts by the same names however a checkpoint holds them."""

import pytest

from vllm_mixedq.checkpoints.checkpoint import Checkpoint
from vllm_mixedq.checkpoints.experts import ExpertSizes, UsualExperts, expert_layers
from vllm_mixedq.checkpoints.headers import TensorIndex, TensorInfo
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.kernel_support import Machine
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.targets import gpu

BLOCK = "model.layers.1.moe"
LAYOUTS = {
    "no tensors": [],
    "2-D": [f"experts.{n}.{leaf}_proj.weight" for n in range(3) for leaf in ("gate", "up", "down")],
    "Mixtral": [f"experts.{n}.w{leaf}.weight" for n in range(3) for leaf in (1, 2, 3)],
    "fused": [f"experts.{n}.{leaf}_proj.weight" for n in range(3) for leaf in ("gate_up", "down")],
    "stacked": ["experts.gate_up_proj", "experts.down_proj"],
    "Granite": ["input_linear.weight", "output_linear.weight"],
}


def index_of(layout):
    shape = (3, 64, 64) if layout in ("stacked", "Granite") else (64, 64)
    return TensorIndex({f"{BLOCK}.{name}": TensorInfo("BF16", shape) for name in LAYOUTS[layout]})


def resolved(layout, rules, local_experts=None, **settings):
    tensors, recipe = index_of(layout), load_recipe({"weight": "int4_g32", "dynamic": rules, **settings})
    resolver = Resolver(recipe, Checkpoint(None, tensors), Machine(gpu(90), gpu(90)))
    layers = expert_layers(f"{BLOCK}.experts", range(3), tensors, ExpertSizes(64, 64, 64, local_experts))
    return [resolver.resolve(layer) for layer in layers]


def bits(plans):
    return ["".join(name_of(shard.weight)[3] for shard in plan.shards).replace("e", "-") for plan in plans]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (r"+:model\.layers\.1\..*", ["888888", "888"]),
        (r"+:model\.layers\.11\..*", ["444444", "444"]),
        (r"+:.*\.experts$", ["888888", "888"]),
        (r"+:.*\.down_proj", ["444444", "888"]),
        (r"+:.*\.w2", ["444444", "888"]),
        (r"+:.*\.gate_up_proj", ["888888", "444"]),
        (r"+:.*\.up_proj", ["484848", "444"]),
        (r"+:.*\.experts\.1\.", ["448844", "484"]),
        (r"-:.*\.experts\.2\.gate_proj", ["4444-4", "444"]),
        (r"+:.*shared_experts", ["444444", "444"]),
    ],
)
def test_a_rule_takes_the_same_experts_in_every_layout(layout, rule, expected):
    assert bits(resolved(layout, {rule: "int8_g32" if rule[0] == "+" else {}}, fused="split")) == expected


def test_a_rule_can_use_the_name_on_disk():
    assert bits(resolved("Granite", {"+:.*output_linear": "int8_g32"})) == ["444444", "888"]


def test_one_expert_promotes_the_rest_on_every_rank():
    gate_up, down = resolved("2-D", {r"+:.*\.experts\.2\.down_proj": "int8_g32"}, local_experts=[0])
    assert bits([gate_up, down]) == ["444444", "888"]
    assert "to match down_proj of expert 2" in down.shards[0].fallbacks[0].reason
    assert down.bytes_of(down.shards) == 64 * 64 + 64 * 2 * 2


def test_a_pinned_kernel_that_cannot_run_the_experts_is_refused():
    with pytest.raises(ValueError, match=r"kernel 'cuda' cannot run int4_g16.*a power of two, from 32"):
        resolved("2-D", {}, weight="int4_g16", kernel="cuda")


@pytest.mark.parametrize(
    ("layout", "name"), [("Mixtral", "experts.1.w2"), ("stacked", "experts.down_proj"), ("Granite", "output_linear")]
)
def test_a_name_alone_finds_all_the_experts(layout, name):
    layer = UsualExperts(index_of(layout)).layer_of(f"{BLOCK}.{name}")
    assert (layer.name, len(layer.shards)) == (f"{BLOCK}.experts.down_proj", 3)
