"""Each format's own matching rules, and configs or files that are wrong."""

import json

import pytest
import torch
from safetensors.torch import save_file

from vllm_mixedq import CheckpointError, RecipeError, UnsupportedError, explain
from vllm_mixedq.checkpoints.checkpoint import read_quantization
from vllm_mixedq.checkpoints.model_files import open_checkpoint
from vllm_mixedq.schemes.names import name_of

L0 = "model.layers.0"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128}
HUMMING = {"quant_method": "humming", "dtype": "uint4", "group_size": 128}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}}}
QUARK_BLOCKS = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
INT8_CHANNEL = {"num_bits": 8, "type": "int", "strategy": "channel"}


def compressed(*groups, **settings):
    config_groups = {f"group_{number}": group for number, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": config_groups, **settings}


def rotation(location, **step):
    return {"config_groups": {"v": {"apply": [{"targets": ["Linear"], "location": location, **step}]}}}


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
        (GPTQ | {"quant_method": "gptq_marlin"}, {"mlp.up_proj": "int4_g128"}),
        (GPTQ | {"quant_method": "auto_gptq"}, {"mlp.up_proj": "int4_g128"}),
        (GPTQ | {"quant_method": "awq_marlin"}, {"mlp.up_proj": "int4_g128_zp"}),
        (GPTQ | {"quant_method": "inc", "bits": 6}, {"mlp.up_proj": "int6_g128"}),
        (AUTO_ROUND | {"bits": 8, "data_type": "fp", "group_size": 0}, {"mlp.up_proj": "fp8_tensor"}),
        (FP8 | {"expert_dtype": "fp4"}, {"mlp.up_proj": "fp8_block", "mlp.experts.0.w1": "mxfp4"}),
        (FP8 | {"expert_dtype": "fp4", "moe_quant_algo": "NVFP4"}, {"mlp.experts.0.w1": "nvfp4"}),
        (
            mixed_modelopt(mlp__up_proj="W8A16_FP8", mlp__experts="FP8_BLOCK_SCALES"),
            {"mlp.up_proj": "fp8_tensor", "mlp.experts.3.w1": "fp8_block"},
        ),
        (
            QUARK | {"exclude": ["*mlp.fc", "re:.*o_proj"], "layer_quant_config": {"*down_proj": QUARK_BLOCKS}},
            {"mlp.up_proj": "fp8_tensor", "mlp.down_proj": "fp8_block", "mlp.fc": "none", "self_attn.o_proj": "none"},
        ),
        (QUARK | {"algo_config": [{"name": "rotation", "r1": True}]}, {"mlp.up_proj": "fp8_tensor"}),
        (
            compressed(
                {"targets": ["FalconLinear"], "weights": INT8_CHANNEL},
                {"targets": ["Embedding", "RoutedExperts"], "weights": INT8_CHANNEL | {"num_bits": 4}},
            ),
            {"mlp.up_proj": "int8_channel", "embed_tokens": "int4_channel", "mlp.experts.0.w1": "int4_channel"},
        ),
        (compressed({"targets": ["Linear"], "weights": NVFP4}, format="float-quantized"), {"mlp.up_proj": "nvfp4"}),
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
        ({"bits": 4}, "none is given"),
        (FP8 | {"fmt": "e4m3fnuz"}, "at quantization_config > fmt: 'e4m3fnuz' is not supported"),
        (FP8 | {"weight_block_size": [0, 128]}, "must be positive"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        (GPTQ | {"bits": 9}, "GPTQ packs integers of 1 to 8 bits"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "invalid regex"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemv"}, "'gemv' is not supported"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "'w4a8_awq' is not supported"),
        (compressed({"weights": INT8_CHANNEL}, format="marlin-24"), "'marlin-24' is not supported"),
        (compressed(transform_config=rotation("k_cache")), "'k_cache' is not supported"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotations at run time"),
        (QUARK | {"export": {"weight_format": "fake_quantized"}}, "'fake_quantized' is not supported"),
        ("fp8", "expected a mapping"),
    ],
)
def test_a_malformed_config_or_one_that_stock_cannot_serve_either_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(CheckpointError, match=f"config.json.*{message}"):
        stored(write(tmp_path, config), "mlp.up_proj")


INT8 = {"targets": ["Linear"], "weights": INT8_CHANNEL}


@pytest.mark.parametrize(
    ("config", "name", "reason"),
    [
        ({"quant_method": "torchao"}, "torchao", "no reader"),
        (FP8 | {"scale_fmt": "ue5m3"}, "fp8", "its scale_fmt is 'ue5m3'"),
        (QUARK | {"algo_config": [{"name": "rotation", "r4": True}]}, "quark", "rotated at run time"),
        (QUARK | {"global_quant_config": {"weight": {"dtype": "bfp16"}}}, "quark", "its dtype is 'bfp16'"),
        ({"quant_algo": "NVFP4", "weight_scale_encoding": "csf"}, "modelopt", "its scales are compressed"),
        (GPTQ | {"bits": 1}, "gptq", "1-bit integers"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP3"}, "modelopt", "its quant_algo is 'nvfp3'"),
        (AUTO_ROUND | {"data_type": "int_sym_dq"}, "auto-round", "its data_type is"),
        (HUMMING | {"dtype": "float8e3m4"}, "humming", "its weights are 'float8e3m4'"),
        (HUMMING | {"dtype": "uint1"}, "humming", "its weights are 'uint1'"),
        (HUMMING | {"scale_dtype": "float8e5m2"}, "humming", "'float8e5m2'"),
        (HUMMING | {"scale_2_type": "channel"}, "humming", "its scale_2_type is 'channel'"),
        (HUMMING | {"scale_2_type": "tensor"}, "humming", "half scales with a second scale"),
        (HUMMING | {"has_zero_point": True, "is_fp_zero_point": True}, "humming", "fractional"),
        (compressed(INT8 | {"output_activations": INT8_CHANNEL}), "compressed-tensors", "outputs are quantized"),
        (compressed(INT8, format="lut-quantized"), "compressed-tensors", "its format is 'lut-quantized'"),
        (compressed(INT8, transform_config=rotation("input")), "compressed-tensors", "rotated at run time"),
    ],
)
def test_what_our_schemes_cannot_hold_is_left_to_stock(tmp_path, config, name, reason):
    checkpoint = open_checkpoint(str(write(tmp_path, config)), fetch_headers=False)
    names = (f"{L0}.mlp.up_proj",)
    assert checkpoint.stock_only(names, ()).name == name
    with pytest.raises(UnsupportedError, match=f"up_proj is stored as {name}.*{reason}.*16-bit model"):
        checkpoint.storage_of(names, (), None)
    for skipped in ("lm_head", "model.embed_tokens", f"{L0}.mlp.gate"):
        assert checkpoint.stock_only((skipped,), ()) is checkpoint.storage_of((skipped,), (), None) is None


def left_to_stock(folder, *leaves):
    checkpoint = open_checkpoint(str(folder), fetch_headers=False)
    return [leaf for leaf in leaves if checkpoint.stock_only((f"{L0}.{leaf}",), ())]


def test_a_16_bit_layer_of_an_unknown_format_is_ours(tmp_path):
    config = {"quant_method": "torchao", "modules_to_not_convert": ["a", "c"]}
    assert left_to_stock(write(tmp_path, config), *"abc") == ["b"]
    tensors = {f"{L0}.{leaf}": torch.zeros(8, 8) for leaf in ("a.weight", "b.weight", "d._weight_qdata")}
    write(tmp_path, config, tensors | {f"{L0}.c.weight": torch.zeros(8, 8, dtype=torch.int8)})
    assert left_to_stock(tmp_path, *"abcd") == ["c", "d"]


def test_a_rotation_at_run_time_takes_its_own_targets_even_in_16_bits(tmp_path):
    config = compressed(INT8, ignore=["re:.*a$"], transform_config=rotation("input", ignore=["re:.*b$"]))
    write(tmp_path, config, {f"{L0}.{leaf}.weight": torch.zeros(8, 8) for leaf in "ab"})
    assert left_to_stock(tmp_path, *"ab") == ["a"]


def test_a_rotation_that_is_folded_into_the_weights_needs_nothing(tmp_path):
    write(tmp_path, compressed(INT8, transform_config=rotation("weight_input")))
    assert stored(tmp_path, "mlp.up_proj") == ["int8_channel"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "none"),
        ({"input_dtype": "int8", "input_scale_group_size": 0}, "int8_token"),
        ({"a_dtype": "float8e4m3"}, "fp8_g128"),
        ({"a_dtype": "float8e4m3", "input_quant_mode": "static_tensor"}, "fp8_static"),
        ({"a_dtype": "float4e2m1", "input_scale_group_size": 16, "quant_mode": "dynamic_group_token"}, "nvfp4"),
    ],
)
def test_hummings_input_scheme(settings, expected):
    (storage,) = read_quantization({"quantization_config": HUMMING | settings}).storages()
    assert (name_of(storage.input), storage.has_input_scale) == (expected, expected == "fp8_static")


@pytest.mark.parametrize(
    "config", [GPTQ | {"dynamic": {"+:.*fc": {"bits": 8}}}, AUTO_ROUND | {"extra_config": {"fc": {"bits": 8}}}]
)
def test_a_rule_for_a_layer_that_was_left_in_16_bits_gives_way_as_in_stock(tmp_path, config):
    assert stored(write(tmp_path, config), "fc") == ["int8_g128"]
    assert stored(write(tmp_path, config, {f"{L0}.fc.weight": torch.zeros(8, 8)}), "fc") == ["none"]


def test_an_index_with_the_16_bit_models_names_is_not_damage(tmp_path):
    write(tmp_path, FP8, block_fp8("fc"))
    names = dict.fromkeys(["lm_head.weight", f"{L0}.fc.old_name"], "model.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    assert stored(tmp_path, "fc") == ["fp8_block"]


def test_a_layer_that_fits_another_of_the_configs_schemes_is_not_damaged(tmp_path):
    """A class target can name a module that nothing in the headers tells apart."""
    floats = {"targets": ["Projector"], "weights": INT8_CHANNEL | {"type": "float"}, "format": "float-quantized"}
    tensors = {"weight": torch.zeros(8, 8, dtype=torch.float8_e4m3fn), "weight_scale": torch.ones(8, 1)}
    write(tmp_path, compressed(INT8, floats), {f"{L0}.fc.{leaf}": tensor for leaf, tensor in tensors.items()})
    assert stored(tmp_path, "fc") == ["fp8_channel"]


@pytest.mark.parametrize("file", ["quantize_config.json", "quant_config.json"])
def test_a_side_file_beside_16_bit_weights_is_not_believed(tmp_path, file):
    (write(tmp_path, None) / file).write_text(json.dumps({"w_bit": 4, "q_group_size": 64, "zero_point": True}))
    assert stored(tmp_path, "fc") == ["int4_g64_zp"]
    write(tmp_path, None, {f"{L0}.fc.weight": torch.zeros(8, 8)})
    assert not open_checkpoint(str(tmp_path), fetch_headers=False).is_quantized


def test_an_input_scheme_that_is_not_supported_can_be_replaced(tmp_path):
    inputs = {"num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": False}
    write(tmp_path, compressed({"targets": ["Linear"], "weights": INT8_CHANNEL, "input_activations": inputs}))
    with pytest.raises(RecipeError, match=r"its inputs have zero points\. Set `input`"):
        explain(tmp_path, target="cpu", layers=["a.b"])
    assert explain(tmp_path, target="sm90", layers=["a.b"]).layers[0].kernel == "stock"
    assert explain(tmp_path, {"input": "int8_token"}, layers=["a.b"]).layers[0].input == "int8_token"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated.*file not fully covered.*Download or copy the file again"),
        (lambda data: data + b"\n", "is truncated or damaged"),
        (lambda data: data[:20], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: data.replace(b'"shape"', b'"shapf"'), "damaged.*missing field `shape`"),
        (lambda data: data.replace(b"[8,256]", b"[9,256]"), "damaged.*invalid shape"),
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
