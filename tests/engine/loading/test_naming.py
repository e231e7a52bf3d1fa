"""Rules reach layers by the checkpoint's names, whatever vLLM calls them. The models are vLLM's own."""

import pickle

import pytest
from transformers import AutoConfig
from vllm.model_executor.models.utils import WeightsMapper

from vllm_mixedq import explain
from vllm_mixedq.checkpoints.checkpoint import Checkpoint
from vllm_mixedq.checkpoints.experts import expert_layers
from vllm_mixedq.checkpoints.headers import TensorIndex, TensorInfo
from vllm_mixedq.engine.loading.naming import CheckpointNames
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.kernel_support import Machine
from vllm_mixedq.schemes.targets import CPU

SMALL_TEXT = {"num_hidden_layers": 4, "vocab_size": 1024}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def config_only(folder, model_type, architecture, **settings):
    AutoConfig.for_model(model_type, architectures=[architecture], **settings).save_pretrained(folder)
    return folder


def by_name(explanation):
    return {layer.name: layer for layer in explanation.layers}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Qwen3.5 has a vision tower, linear attention, and names that vLLM changes."""
    folder = tmp_path_factory.mktemp("hybrid")
    return config_only(
        folder, "qwen3_5", "Qwen3_5ForConditionalGeneration", text_config=SMALL_TEXT, vision_config={"depth": 2}
    )


def test_a_tower_is_left_alone_unless_a_rule_names_it(hybrid):
    rules = {r"-:model\.visual\.blocks\.0\..*": {}, r"+:.*visual.*qkv": "int8_channel", "+:.*": "fp8_channel"}
    layers = by_name(explain(hybrid, {"dynamic": rules}))
    assert layers["visual.blocks.0.attn.qkv"].weight == "none"
    assert layers["visual.blocks.1.attn.qkv"].weight == "int8_channel"
    assert layers["visual.blocks.1.mlp.linear_fc1"].weight == "none"
    assert layers["language_model.model.layers.0.mlp.down_proj"].weight == "fp8_channel"


def test_linear_attention_is_fused_from_the_checkpoints_tensors(hybrid):
    root = "model.language_model.layers.0.linear_attn"
    recipe = {"ignore": [f"{root}.in_proj_a", f"{root}.in_proj_b"], "dynamic": {r"+:.*\.in_proj_z": "fp8_channel"}}
    explanation = explain(hybrid, recipe, target="sm90")
    layers = by_name(explanation)
    qkvz, ba = (layers[f"language_model.model.layers.0.linear_attn.in_proj_{name}"] for name in ("qkvz", "ba"))
    assert (qkvz.shards, qkvz.weight) == ([f"{root}.in_proj_qkv", f"{root}.in_proj_z"], "fp8_channel")
    assert (ba.shards, ba.weight) == ([f"{root}.in_proj_b", f"{root}.in_proj_a"], "none")
    assert explanation.unused_rules == []
    for layer in explanation.layers:
        assert {named.weight for named in explain(hybrid, recipe, layers=layer.shards).layers} == {layer.weight}


def test_latent_attention_keeps_kv_b_proj_and_fuses_the_down_projections(tmp_path):
    folder = config_only(tmp_path, "deepseek_v3", "DeepseekV3ForCausalLM", **SMALL_TEXT)
    layers = by_name(explain(folder, {"ignore": ["experts"], "dynamic": {r"+:.*\.q_a_proj": "fp8_channel"}}))
    assert layers["model.layers.0.self_attn.kv_b_proj"].weight == "none"
    assert layers["model.layers.0.self_attn.fused_qkv_a_proj"].weight == "fp8_channel"
    assert layers["model.layers.3.mlp.shared_experts.down_proj"].weight == "fp8_block"


def test_a_tower_whose_layers_are_not_named_after_it_is_left_alone(tmp_path):
    layers = by_name(explain(config_only(tmp_path, "blip-2", "Blip2ForConditionalGeneration")))
    assert layers["vision_model.encoder.layers.0.mlp.fc1"].weight == "none"
    assert layers["language_model.model.decoder.layers.0.fc1"].weight == "fp8_block"


@pytest.mark.parametrize(
    ("model_type", "architecture", "mixer"),
    [("granitemoehybrid", "GraniteMoeHybridForCausalLM", "mamba"), ("falcon_h1", "FalconH1ForCausalLM", "mamba.mamba")],
)
def test_a_rule_reaches_a_layer_whose_prefix_is_not_its_name(tmp_path, model_type, architecture, mixer):
    folder = config_only(tmp_path, model_type, architecture, **SMALL_TEXT)
    explanation = explain(folder, {"ignore": ["model.layers.1.mamba"]})
    weights = [by_name(explanation)[f"model.layers.{number}.{mixer}.in_proj"].weight for number in range(3)]
    assert weights == ["fp8_block", "none", "fp8_block"] and explanation.unused_rules == []


def test_a_mapping_that_ends_in_a_dot_reaches_a_module():
    naming = CheckpointNames(TensorIndex())
    naming.add_mapper(
        WeightsMapper(orig_to_new_substr={".mlp.fc1.": ".fc1."}, orig_to_new_prefix={"lm_head.": "text.lm_head."})
    )
    assert "tower.0.mlp.fc1" in naming.names_of("tower.0.fc1")
    assert "lm_head" in naming.names_of("text.lm_head")


def test_the_language_model_inside_compiles_under_the_recipe_and_the_kernels(hybrid):
    from vllm.config.utils import hash_factors

    from vllm_mixedq.engine.tools.meta_model import _MetaArgs

    keys = []
    for recipe in ("int4_g128", "int8_g64"):
        arguments = {"quantization": "mixedq", "hf_overrides": {"mixedq": recipe}, "skip_tokenizer_init": True}
        config = pickle.loads(pickle.dumps(_MetaArgs(model=str(hybrid), **arguments).create_engine_config()))
        inner = config.with_hf_config(config.model_config.hf_config.text_config, ["Qwen3_5ForCausalLM"])
        keys.append(hash_factors(inner.compile_factors()))
        config.quant_config.compile_key.add("kernels", "chosen in the worker")
        keys.append(hash_factors(inner.compile_factors()))
    assert len(set(keys)) == 4


def test_an_output_head_is_left_alone_whatever_it_is_called(tmp_path):
    folder = config_only(tmp_path, "whisper", "WhisperForConditionalGeneration")
    assert by_name(explain(folder, {"dynamic": {"+:.*proj": "fp8_channel"}}))["proj_out"].weight == "none"


def test_an_exclusion_by_the_checkpoints_name_reaches_a_draft_with_another_root():
    names = [
        f"language_model.mtp.layers.{n}.mixer.experts.0.{leaf}_proj.weight" for n in (0, 1) for leaf in ("up", "down")
    ]
    tensors = TensorIndex(dict.fromkeys(names, TensorInfo("BF16", (64, 64))))
    naming, recipe = CheckpointNames(tensors), load_recipe({"ignore": ["language_model.mtp.layers.0*"]})
    naming.search_under_other_roots()
    resolver = Resolver(recipe, Checkpoint(None, tensors), Machine(CPU, CPU))
    for number, is_skipped in ((0, True), (1, False)):
        name = f"mtp.layers.{number}.mixer.experts"
        layers = expert_layers(name, [0], tensors, is_gated=False, names_of=naming.names_of)
        assert [resolver.resolve(layer).is_untouched_16_bit for layer in layers] == [is_skipped] * 2
