"""An export's `targets` and `ignore`, as the compressed-tensors library matches them."""

import pytest
from compressed_tensors.utils.match import match_name

from vllm_mixedq.checkpoints.formats.compressed_tensors_targets import targets_by_group

LAYER = "language_model.model.layers"
GROUPS = {
    "narrow": [
        (f"{LAYER}.1.mamba.in_proj", "model.language_model.layers.1.mamba.in_proj"),
        *[(f"{LAYER}.1.self_attn.{leaf}_proj",) for leaf in "qk"],
        (f"{LAYER}.1.moe.shared_experts.down_proj",),
        ("language_model.lm_head",),
    ],
    "wide": [(f"{LAYER}.11.mamba.in_proj",), ("mtp.layers.1.self_attn.q_proj",), (f"{LAYER}.2.moe.experts.1.w2",)],
    "experts": [(f"{LAYER}.1.moe.experts.0.down_proj",), (f"{LAYER}.2.moe.experts.0.w2",)],
    "ignored": [("vision_tower.encoder.layers.1.self_attn.q_proj",)],
}


@pytest.mark.parametrize(
    ("name", "group"),
    [
        *[(name, group) for group, modules in GROUPS.items() for names in modules for name in names],
        ("model.layers.1.mixer.in_proj", "narrow"),
        ("model.layers.1.self_attn.v_proj", "narrow"),
        ("model.layers.1.attn.qkv_proj", "narrow"),
        ("model.layers.1.mtp_block.mlp.shared_experts.down_proj", "narrow"),
        ("lm_head", "narrow"),
        ("model.mtp.layers.1.self_attn.q_proj", "wide"),
        ("model.layers.1.mlp.experts.0.w1", "experts"),
        ("model.layers.0.mamba.in_proj", None),
        ("visual.layers.1.self_attn.q_proj", None),
    ],
)
def test_a_loaders_name_for_a_module_matches_its_group_and_no_other(name, group):
    matched = [one for one, targets in targets_by_group(GROUPS).items() if any(match_name(name, t) for t in targets)]
    assert matched == ([group] if group else [])


def test_shared_experts_do_not_pass_for_routed_ones_in_transformers():
    assert not any("experts" in target for target in targets_by_group(GROUPS)["narrow"] if target.startswith("re:"))


def test_the_patterns_do_not_grow_in_number_with_layers_or_experts():
    modules = [(f"model.layers.{layer}.mlp.experts.{expert}.w2",) for layer in range(60) for expert in range(32)]
    assert len(targets_by_group({"experts": modules})["experts"]) == 1
