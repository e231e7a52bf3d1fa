"""Each format's own matching rules, and configs or files that are wrong."""

import json

import pytest
import torch
from safetensors.torch import save_file

from vllm_mixedq import CheckpointError, RecipeError, explain

L0 = "model.layers.0"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128}
HUMMING = {"quant_method": "humming", "dtype": "uint4", "group_size": 128}
INT8_CHANNEL = {"num_bits": 8, "type": "int", "strategy": "channel"}


def compressed(*groups, **settings):
    config_groups = {f"group_{number}": group for number, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": config_groups, **settings}


def mixed_modelopt(**layers):
    listed = {f"{L0}.{name.replace('__', '.')}": {"quant_algo": algorithm} for name, algorithm in layers.items()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": listed}


def write(folder, config, tensors=None):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    return folder


def stored(folder, *names):
    return [layer.stored for layer in explain(folder, target="sm90", layers=[f"{L0}.{name}" for name in names]).layers]


def block_fp8(name):
    weight = torch.zeros(8, 256, dtype=torch.float8_e4m3fn)
    return {f"{L0}.{name}.weight": weight, f"{L0}.{name}.weight_scale_inv": torch.ones(1, 2)}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (FP8 | {"modules_to_not_convert": [f"{L0}.mlp.gate"]}, {"mlp.gate": "none", "mlp.gate_proj": "fp8_block"}),
        (FP8 | {"ignored_layers": [f"{L0}.self_attn.qkv_proj"]}, {"self_attn.k_proj": "none"}),
        (FP8 | {"scale_fmt": "ue8m0", "ignored_layers": None}, {"mlp.up_proj": "fp8_block_ue8m0"}),
        (
            GPTQ | {"dynamic": {".*down": {"bits": 8}, "-:.*mlp": {}}},
            {"mlp.down_proj": "int8_g128", "mlp.up_proj": "none", "self_attn.o_proj": "int4_g128"},
        ),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"]]}, {"mlp.up_proj": "int4_g128", "mlp.fc": "none"}),
        (
            HUMMING | {"dynamic": {"+:.*down": {"dtype": "uint8"}, "-:.*mlp": {}, ".*o_proj": {"dtype": "uint2"}}},
            {"mlp.down_proj": "none", "self_attn.o_proj": "int4_g128"},
        ),
        (
            AUTO_ROUND | {"extra_config": {"mlp.up_proj": {"bits": 2}, r"o_pro.$": {"bits": 16}, "down": {"bits": 8}}},
            {"mlp.up_proj": "int2_g128", "self_attn.o_proj": "none", "mlp.down_proj": "int4_g128"},
        ),
        (
            compressed({"targets": ["Linear"], "weights": INT8_CHANNEL}, ignore=[f"{L0}.mlp", "re:.*o_proj", "*.fc"]),
            {"mlp.up_proj": "int8_channel", "self_attn.o_proj": "none", "mlp.fc": "int8_channel"},
        ),
        (
            mixed_modelopt(linear_attn__in_proj_qkv="FP8", linear_attn__in_proj_z="FP8", mlp__experts="NVFP4"),
            {"linear_attn.in_proj_z": "fp8_tensor", "linear_attn.in_proj_a": "none", "mlp.experts.3.w1": "nvfp4"},
        ),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.0*"]}, {"mlp.up_proj": "none"}),
    ],
)
def test_matching(tmp_path, config, expected):
    assert stored(write(tmp_path, config), *expected) == list(expected.values())


def test_the_tensors_decide_where_the_config_is_silent_or_excludes(tmp_path):
    tensors = block_fp8("mlp.down_proj") | {f"{L0}.self_attn.o_proj.weight": torch.zeros(8, 8)}
    write(tmp_path, GPTQ | {"dynamic": {"-:.*down_proj": {}}}, tensors)
    assert stored(tmp_path, "mlp.down_proj", "self_attn.o_proj") == ["fp8_block", "none"]


def test_tensors_that_contradict_a_named_scheme_are_an_error(tmp_path):
    write(tmp_path, mixed_modelopt(mlp__down_proj="FP8"), {f"{L0}.mlp.down_proj.weight": torch.zeros(8, 8)})
    with pytest.raises(CheckpointError, match=r"down_proj.weight' in model.safetensors is F32, where fp8_tensor has"):
        stored(tmp_path, "mlp.down_proj")


def test_an_absent_shard_is_not_taken_for_an_unquantized_one(tmp_path):
    write(tmp_path, FP8, block_fp8("self_attn.q_proj") | block_fp8("self_attn.k_proj"))
    (layer,) = explain(tmp_path, {"fused": "error"}, layers=[f"{L0}.self_attn.q_proj"]).layers
    assert (layer.weight, len(layer.shards)) == ("fp8_block", 2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "the format 'bitsandbytes' is not supported"),
        ({"bits": 4}, "none is given"),
        (FP8 | {"fmt": "e4m3fnuz"}, "at quantization_config > fmt: 'e4m3fnuz' is not supported"),
        (FP8 | {"weight_block_size": [0, 128]}, "must be positive"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        (GPTQ | {"bits": 5}, "GPTQ packing at 5 bits"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "invalid regex"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemv"}, "'gemv' is not supported"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "'w4a8_awq' is not supported"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "'mx_fp' is not supported"),
        (HUMMING | {"dtype": "float8e3m4"}, "Humming's e3m4"),
        (compressed({"weights": INT8_CHANNEL}, format="marlin-24"), "'marlin-24' is not supported"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "stored transforms"),
        ("fp8", "expected a mapping"),
    ],
)
def test_an_unknown_format_or_variant_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(CheckpointError, match=f"config.json.*{message}"):
        stored(write(tmp_path, config), "mlp.up_proj")


def test_an_input_scheme_that_is_not_supported_can_be_replaced(tmp_path):
    inputs = {"num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": False}
    write(tmp_path, compressed({"targets": ["Linear"], "weights": INT8_CHANNEL, "input_activations": inputs}))
    with pytest.raises(RecipeError, match=r"its inputs have zero points\. Set `input`"):
        stored(tmp_path, "mlp.up_proj")
    assert explain(tmp_path, {"input": "int8_token"}, layers=["a.b"]).layers[0].input == "int8_token"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated: it ends inside the tensor 'model.layers.0.fc.weight'"),
        (lambda data: data[:20], "is truncated, or is not a safetensors file"),
        (lambda data: b"", "is truncated, or is not a safetensors file"),
        (lambda data: data.replace(b'"shape"', b'"shapf"'), "has a damaged safetensors header"),
        (lambda data: data.replace(b"[8,256]", b"[9,256]"), "the tensor 'model.layers.0.fc.weight' takes 2048 bytes"),
        (lambda data: b"version https://git-lfs", "Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    path = write(tmp_path, FP8, block_fp8("fc")) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=f"model.safetensors.*{message}"):
        stored(tmp_path, "fc")


@pytest.mark.parametrize(
    ("file", "message"),
    [("model.safetensors", "lacks the tensor 'other.weight'"), ("two.safetensors", "cannot read .*two")],
)
def test_files_that_do_not_match_their_index(tmp_path, file, message):
    write(tmp_path, FP8, block_fp8("fc"))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"other.weight": file}}))
    with pytest.raises(CheckpointError, match=message):
        stored(tmp_path, "fc")
