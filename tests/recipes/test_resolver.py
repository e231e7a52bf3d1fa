"""Matching, precedence and fused layers."""

import pytest
import yaml

from vllm_mixedq import RecipeError
from vllm_mixedq.checkpoints.checkpoint import Checkpoint, read_quantization
from vllm_mixedq.checkpoints.layers import Layer, Shard, usual_layer
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.kernel_support import Machine
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.targets import parse_target

QKV = "model.layers.1.self_attn.qkv_proj"
DOWN = "model.layers.1.mlp.down_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def resolver(recipe, target="sm90", stored=None, missing=None):
    target = parse_target(target)
    checkpoint = Checkpoint(read_quantization({"quantization_config": stored}))
    return Resolver(load_recipe(recipe), checkpoint, Machine(target, target, missing or {}))


def shards(recipe, name, **arguments):
    return resolver(recipe, **arguments).resolve(usual_layer(name, ())).shards


def weights(recipe, name, **arguments):
    return [name_of(shard.weight) for shard in shards(recipe, name, **arguments)]


@pytest.mark.parametrize(
    ("entry", "name", "is_ignored"),
    [
        ("model.layers.1", DOWN, True),
        ("model.layers.1", "model.layers.10.mlp.down_proj", False),
        ("layers.1", "model.layers.11.mlp.down_proj", False),
        ("layers.1.", DOWN, True),
        (f"{DOWN}.weight", DOWN, True),
        ("model.layers.0.mlp.gate", "model.layers.0.mlp.gate_up_proj", False),
        ("kv_proj", QKV, False),
        ("self_attn.qkv_proj", QKV, True),
        ("in_proj_ba", "model.layers.0.linear_attn.in_proj_b", True),
        ("re:model\\.layers\\.[12]\\.", DOWN, True),
        ("re:layers", DOWN, False),
        ("model.layers.*.mlp", DOWN, True),
        ("*.down_proj", DOWN, True),
        ("model.layers.1.*", "model.layers.10.mlp.down_proj", False),
        ("layers.?.ml", DOWN, False),
    ],
)
def test_ignore_entries(entry, name, is_ignored):
    assert set(weights({"ignore": [entry]}, name)) == {"none" if is_ignored else "fp8_block"}


def test_a_skip_wins_wherever_it_stands_and_then_the_first_rule():
    rules = {"+:.*down_proj": "int4_g32", "+:.*mlp": "int8_g32", r"-:.*\.2\.": {}}
    assert weights({"dynamic": rules}, DOWN) == ["int4_g32"]
    assert weights({"dynamic": rules}, "model.layers.2.mlp.down_proj") == ["none"]


def test_a_rule_is_merged_over_the_defaults():
    (plan,) = shards({"weight": "int4_g32", "input": "int8_token", "dynamic": {"+:.*": {"rounding": "clip"}}}, DOWN)
    assert (name_of(plan.weight), name_of(plan.input), plan.rounding) == ("int4_g32", "int8_token", "clip")


def test_sorting_keys_keeps_a_list_and_a_shadowed_rule_is_reported():
    rules = {"+:.*q_proj": "int8_g32", "+:.*proj": "int4_g32"}
    as_list = yaml.safe_load(yaml.safe_dump({"fused": "split", "dynamic": [{k: v} for k, v in rules.items()]}))
    assert weights(as_list, QKV) == ["int8_g32", "int4_g32", "int4_g32"]
    sorted_mapping = resolver(yaml.safe_load(yaml.safe_dump({"dynamic": rules})))
    sorted_mapping.resolve(usual_layer(QKV, ()))
    (unused,) = sorted_mapping.usage.unused()
    assert unused.rule.text == "+:.*q_proj" and "shadowed by '+:.*proj'" in unused.reason


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [(r".*\.(q|k|v)_proj$", "xxx"), (".*qkv_proj", "xxx"), (".*v_proj", "--x"), (r".*\.(q|qkv)_proj", "x--")],
)
def test_the_fused_name_counts_only_when_no_shard_matches(pattern, expected):
    found = weights({"weight": "int4_g128", "fused": "split", "dynamic": {f"+:{pattern}": "int4_g32"}}, QKV)
    assert "".join("x" if name == "int4_g32" else "-" for name in found) == expected


@pytest.mark.parametrize(
    ("q", "k", "v", "winner"),
    [
        ("int4_g32", "fp8_block", "int6_g32", "fp8_block"),
        ("fp8_tensor", "fp8_block", "fp8_channel", "fp8_channel"),
        ("int8_channel", "fp8_channel", "fp8_block", "int8_channel"),
        ("fp8_block", "none", "fp8_block", "none"),
    ],
)
def test_promotion_takes_the_most_precise_and_says_so(q, k, v, winner):
    plans = shards({"dynamic": {"+:.*q_proj": q, r"+:.*\.k_proj": k, r"+:.*\.v_proj": v}}, QKV)
    assert [name_of(plan.weight) for plan in plans] == [winner] * 3
    assert [f"promoted to {winner}" in "".join(map(str, plan.fallbacks)) for plan in plans] == [
        s != winner for s in (q, k, v)
    ]


def test_fused_error_names_the_shards_and_their_rules():
    recipe = {"fused": "error", "dynamic": {"+:.*gate_proj": "int4_g32", r"+:.*\.up_proj": "int8_g32"}}
    with pytest.raises(RecipeError, match=r"gate_proj gets int4_g32.*'\+:\.\*gate_proj'.*up_proj gets int8_g32"):
        weights(recipe, "model.layers.0.mlp.gate_up_proj")


def test_promotion_never_changes_a_shard_that_is_quantized_on_disk():
    assert weights({"dynamic": {"+:.*q_proj": "int8_g32"}}, QKV, stored=GPTQ) == ["int8_g32", "int4_g128", "int4_g128"]


def test_a_quantized_checkpoint_stays_as_stored_unless_a_weight_is_named():
    assert (
        weights(None, DOWN, stored=GPTQ)
        == weights({"ignore": "mlp", "weight": "none"}, DOWN, stored=GPTQ)
        == ["int4_g128"]
    )
    assert weights("none", DOWN, stored=GPTQ) == ["none"]
    assert weights(None, DOWN, stored=GPTQ | {"dynamic": {"-:.*down": {}}}) == ["none"]


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("lm_head", "lm_head"),
        ("model.embed_tokens", ".*embed_tokens"),
        ("model.layers.0.mlp.gate", r".*\.gate$"),
        ("model.layers.0.feed_forward.router", r".*\brouter"),
        ("model.layers.0.self_attn.kv_b_proj", ".*(q_b_proj|kv_b_proj)"),
        ("vision_tower.encoder.layers.0.self_attn.out_proj", "vision_tower.*"),
        ("model.audio_tower.layers.0.fc1", ".*audio_tower"),
    ],
)
def test_protected_layers_need_a_rule_that_spells_them(name, rule):
    catch_alls = {"+:.*_proj": "int4_g32", r"+:.*\.(out_proj|fc1)": "int4_g32", "+:.*": "int4_g32"}
    assert weights({"dynamic": catch_alls}, name) == ["none"]
    assert weights({"dynamic": catch_alls | {f"+:{rule}": "int8_g32"}}, name) == ["int8_g32"]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"strict": True}, f"for {DOWN}, `strict` forbids the fallback .fp8_g128: SM80 has no FP8"),
        ({"input": "fp8_static"}, "needs calibrated input scales"),
        ({"input": ["fp8_token"]}, "no input of the chain runs on SM80"),
        ({"kernel": "cpu"}, "kernel 'cpu' cannot run fp8_block with input none: it runs only on a CPU"),
    ],
)
def test_what_cannot_be_served_is_an_error(recipe, message):
    with pytest.raises(RecipeError, match=message):
        shards(recipe, DOWN, target="sm80")


def test_a_missing_kernel_is_a_fallback_with_its_reason():
    (plan,) = shards({"input": "none"}, DOWN, target="cpu", missing={"cpu": "no compiler"})
    assert (plan.kernel, *map(str, plan.fallbacks)) == ("reference", "kernel cpu: no compiler")


@pytest.mark.parametrize(
    ("other", "missing", "kernels"),
    [
        ("int5_g64", {}, ["humming", "humming"]),
        ("int3_g64", {}, ["cuda", "cuda"]),
        ("int3_g16", {}, ["cuda", "triton"]),
        ("int3_g64", {"cuda": "it was not built"}, ["triton", "triton"]),
    ],
)
def test_experts_that_differ_are_expected_on_our_kernels(other, missing, kernels):
    name, target = "model.layers.0.mlp.experts", parse_target("sm90")
    experts = tuple(Shard((f"{name}.{expert}.down_proj",), 256, 256, expert=expert) for expert in range(2))
    recipe = load_recipe({"weight": "int5_g64", "fused": "split", "dynamic": {r"+:.*experts\.1\.": other}})
    layer = Layer(f"{name}.down_proj", experts, cols=256, local_cols=256)
    plan = Resolver(recipe, Checkpoint(), Machine(target, target, missing, has_stock_kernels=True)).resolve(layer)
    assert [shard.kernel for shard in plan.shards] == kernels


def test_gptq_in_a_recipe_clips_at_load_with_a_warning():
    recipe = {"weight": "int4_g64", "rounding": "gptq", "dynamic": {"+:.*qkv_proj": {"rounding": "rtn"}}}
    served = resolver(recipe)
    plain = served.resolve(usual_layer(QKV, ())).shards[0]
    assert (plain.rounding, plain.is_gptq, served.warnings()) == ("rtn", False, [])
    fitted = served.resolve(usual_layer(DOWN, ())).shards[0]
    assert (fitted.rounding, fitted.is_gptq) == ("clip", True)
    assert "Run `mixedq quantize`" in served.warnings()[0]


def test_mse_is_served_with_no_warning_and_its_typo_is_named():
    served = resolver({"weight": "nvfp4", "dynamic": {"+:.*down_proj": {"rounding": "mse"}}})
    (plan,) = served.resolve(usual_layer(DOWN, ())).shards
    assert (plan.rounding, plan.is_gptq, served.warnings()) == ("mse", False, [])
    with pytest.raises(RecipeError, match="Did you mean 'mse'"):
        resolver({"rounding": "msee"})


def test_gptq_asks_nothing_of_a_layer_that_stays_as_stored():
    served = resolver({"rounding": "gptq"}, stored=GPTQ)
    assert not served.resolve(usual_layer(DOWN, ())).shards[0].is_gptq
    assert served.warnings() == []
