"""Sound checkpoints that differ from what their format's library usually writes, or that come with no headers."""

import json
import re

import pytest
import torch
from compressed_tensors.compressors.mxfp6.helpers import unpack_fp6_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from safetensors.torch import load_file

from tests.engine.loading.test_bad_input import as_pytorch_file
from tests.engine.loading.test_moe_checkpoints import MLP, as_two_experts
from tests.support.engines import prompt_logprobs
from tests.support.mixedq import CHECKPOINTS, edited_copy, held_weights, serve
from tests.support.moe import held_experts
from vllm_mixedq.checkpoints.checkpoint import Checkpoint, read_quantization
from vllm_mixedq.checkpoints.headers import TensorIndex
from vllm_mixedq.engine.compat import checkpoint_files
from vllm_mixedq.numerics.stored import StoredModule, info_of
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.schemes.names import name_of

DOWN = f"{MLP}.down_proj"


def assert_loads_as(folder, name):
    expected = load_file(CHECKPOINTS / name / "expected/values.st")
    with serve(folder, {"input": "none"}) as llm:
        (held,) = held_weights(llm)
    for module in expected.keys() - {"token_ids", "logprobs"}:
        torch.testing.assert_close(held[module][::16], expected[module], rtol=1e-6, atol=0, msg=module)


def changed_config(**settings):
    return lambda config: config["quantization_config"].update(settings)


def changed_weights(**settings):
    return lambda config: config["quantization_config"]["config_groups"]["group_0"]["weights"].update(settings)


def filled_zeros(tensors):
    for name in [name for name in tensors if name.endswith("qzeros")]:
        tensors[name].zero_()


def with_input_zeros(tensors):
    for name in [name for name in tensors if name.endswith("weight_scale")]:
        tensors[name.replace("weight_scale", "input_zero_point")] = torch.zeros(1, dtype=torch.int8)


@pytest.mark.parametrize(
    ("name", "tensors", "config"),
    [
        ("gptq_int4", filled_zeros, None),
        ("ct_int8_w8a8", with_input_zeros, None),
        ("ct_int4_act_order", None, changed_weights(actorder="dynamic")),
    ],
    ids=["symmetric GPTQ with other zeros", "symmetric INT8 with input zeros", "dynamic act-order"],
)
@pytest.mark.parametrize("has_headers", [True, False], ids=["safetensors", "pytorch file"])
def test_a_variant_has_the_same_weights(name, tensors, config, has_headers, tmp_path):
    folder = edited_copy(CHECKPOINTS / name, tmp_path / "model", tensors, config)
    assert_loads_as(folder if has_headers else as_pytorch_file(folder), name)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("gptq_int4_act_order", changed_config(desc_act=False), "g_idx' reorders the columns.*desc_act: true"),
        ("gptq_int4_zp_v1", changed_config(sym=True), "qzeros' holds zero points"),
        ("ct_int4_g32_zp", changed_weights(symmetric=True), "weight_zero_point' holds zero points"),
    ],
)
def test_without_headers_no_tensor_that_matters_is_dropped(name, config, message, tmp_path):
    folder = as_pytorch_file(edited_copy(CHECKPOINTS / name, tmp_path / "model", config=config))
    with pytest.raises(ValueError, match=message), serve(folder):
        pass


@pytest.mark.parametrize("name", ["gptq_int4_act_order", "awq_int4_gemm"])
def test_a_config_that_is_only_in_a_side_file(name, tmp_path):
    block = json.loads((CHECKPOINTS / name / "config.json").read_text())["quantization_config"]
    folder = edited_copy(CHECKPOINTS / name, tmp_path / "model", config=lambda c: c.pop("quantization_config"))
    del block["quant_method"]
    (folder / "quantize_config.json").write_text(json.dumps(block))
    assert_loads_as(folder, name)


def read(config, tensors, shape):
    index = TensorIndex({f"fc.{leaf}": info_of(tensor) for leaf, tensor in tensors.items()})
    storage = Checkpoint(read_quantization({"quantization_config": config}), index).storage_of(("fc",), (), shape)
    return storage, dequantize(StoredModule(storage, "fc", tensors, shape, torch.device("cpu")).weight())


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_mxfp6_as_compressed_tensors_unpacks_it():
    weights = {"num_bits": 6, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": "mxfp6-pack-quantized", "config_groups": groups}
    codes, scales = random_bytes(8, 48), random_bytes(8, 2) % 8 + 120
    expected = unpack_fp6_from_uint8(codes, 8, 64, torch.float32) * 2.0 ** (scales - 127.0).repeat_interleave(32, 1)
    assert torch.equal(read(config, {"weight_packed": codes, "weight_scale": scales}, (8, 64))[1], expected)


def test_modelopts_int8_as_stock_vllm_packs_it():
    from vllm.model_executor.layers.quantization.modelopt import _pack_int8_pb_wo

    codes, scales = random_bytes(8, 64).view(torch.int8), random_bytes(8, 4).bfloat16()
    config = {"quant_method": "modelopt", "quant_algo": "INT8_PB_WO", "group_size": 16}
    expected = unpack_from_int32(_pack_int8_pb_wo(codes), 8, codes.shape) * scales.float().repeat_interleave(16, 1)
    assert torch.equal(read(config, {"weight": codes, "weight_scale": scales}, (8, 64))[1], expected)


@pytest.mark.parametrize("scale_fmt", ["ue8m0", None])
def test_deepseek_v4s_name_for_scales(scale_fmt):
    """The model renames them as it loads, so a slot has to take both of the usual names."""
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": scale_fmt}
    codes, scales = torch.ones(8, 256).to(torch.float8_e4m3fn), torch.tensor([[0.5, 4]])
    storage, values = read(config, {"weight": codes, "scale": scales.to(torch.float8_e8m0fnu)}, (8, 256))
    assert torch.equal(values, scales.repeat_interleave(128, 1).expand(8, -1))
    assert [slot.names for slot in storage.specs] == [("weight",), ("weight_scale_inv", "weight_scale")]


def test_w4afp8_as_stock_vllm_repacks_it(tmp_path):
    from vllm.model_executor.layers.quantization.w4afp8 import _repack_signed_int4_to_uint4b8

    source = edited_copy(
        CHECKPOINTS / "fp8_block_ue8m0", tmp_path / "dense", config=changed_config(quant_method="w4afp8")
    )

    def to_int4(tensors):
        for name in [name for name in tensors if re.search(r"experts.*weight$", name)]:
            rows, cols = tensors[name].shape
            tensors[name] = random_bytes(rows, cols // 2).view(torch.int8)
            tensors[f"{name}_scale_inv"] = random_bytes(rows, cols // 128).bfloat16() / 4096
            tensors[re.sub(r"\w+_proj.weight", "w1.input_scale", name)] = torch.ones(1, dtype=torch.bfloat16)

    folder = edited_copy(as_two_experts(source, tmp_path / "experts"), tmp_path / "model", to_int4)
    with serve(folder) as llm:
        _, down = held_experts(llm)[0].values()
    name, tensors = f"{MLP}.experts.1.down_proj.weight", load_file(folder / "model.safetensors")
    ((_, words),) = _repack_signed_int4_to_uint4b8([(name, tensors[name])])
    scales = tensors[f"{name}_scale_inv"].float().repeat_interleave(128, 1)
    assert torch.equal(down[1], unpack_from_int32(words, 4, scales.shape) * scales)


def test_an_expert_that_no_calibration_token_reached(tmp_path):
    source = as_two_experts(CHECKPOINTS / "ct_fp8_tensor_static", tmp_path / "experts")

    def without_scales(pattern):
        def edit(tensors):
            for name in filter(re.compile(pattern + r".*input_scale").search, tensors):
                tensors[name].zero_()

        return edited_copy(source, tmp_path / str(len(pattern)), edit)

    with serve(source, {"target": "sm90"}) as llm:
        expected = prompt_logprobs(llm, [1, 2, 3])
    with serve(without_scales(r"experts\.0"), {"target": "sm90"}) as llm:
        assert torch.equal(prompt_logprobs(llm, [1, 2, 3]), expected)
    with pytest.raises(ValueError, match="no expert of"), serve(without_scales("experts"), {"target": "sm90"}):
        pass


def test_an_embedding_that_is_quantized_by_its_class(tmp_path):
    name, codes = "model.embed_tokens.weight", random_bytes(64, 128).view(torch.int8)

    def quantize(tensors):
        del tensors[name]
        tensors |= {f"{name}_packed": pack_to_int32(codes, 8), f"{name}_scale": torch.full((64, 1), 2.0**-10)}

    def target(config):
        weights = {"num_bits": 8, "strategy": "channel"}
        config["quantization_config"]["config_groups"]["more"] = {"targets": ["Embedding"], "weights": weights}

    with serve(edited_copy(CHECKPOINTS / "ct_int4_g32", tmp_path / "model", quantize, target)) as llm:
        assert torch.equal(held_weights(llm)[0]["model.embed_tokens"], codes / 1024)


def hub_snapshot(cache, revision, files):
    repository, commit = cache / "models--org--model", revision.encode().hex().ljust(40, "0")
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / revision).write_text(commit)
    (folder := repository / "snapshots" / commit).mkdir(parents=True)
    for name, data in files.items():
        (folder / name).write_text(json.dumps(data))
    return folder


MIXED = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}}


def side_file(algorithm):
    layers = {DOWN: {"quant_algo": algorithm}}
    return {"hf_quant_config.json": {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}}


def stored_scheme(checkpoint):
    storage = checkpoint.storage_of((DOWN,), (), None)
    return name_of(storage and storage.weight)


def test_a_side_file_comes_from_the_revision_and_the_cache_that_were_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_files.constants, "HF_HUB_OFFLINE", True)
    for revision, algorithm in (("main", "FP8"), ("v2", "NVFP4")):
        hub_snapshot(tmp_path, revision, side_file(algorithm))
    found = [checkpoint_files.read_checkpoint("org/model", MIXED, one, str(tmp_path)) for one in (None, "v2")]
    assert list(map(stored_scheme, found)) == ["fp8_tensor", "nvfp4"]


def test_a_side_file_comes_from_modelscope_when_vllm_uses_that(tmp_path, monkeypatch):
    folder = hub_snapshot(tmp_path, "v2", side_file("NVFP4"))
    mirror = {("org/model", "v2", "there"): str(folder)}
    monkeypatch.setattr(checkpoint_files, "maybe_download_from_modelscope", lambda *where, **_: mirror[where])
    assert stored_scheme(checkpoint_files.read_checkpoint("org/model", MIXED, "v2", "there")) == "nvfp4"


def test_the_hub_is_asked_for_the_headers_of_a_model_that_is_not_cached(tmp_path, monkeypatch):
    """They show a 16-bit layer that the config does not list."""
    headers = {("org/model", "v2"): {f"{DOWN}.weight": {"dtype": "BF16", "shape": [8, 8]}}}
    monkeypatch.setattr(checkpoint_files.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(checkpoint_files, "get_safetensors_params_metadata", lambda m, revision: headers[m, revision])
    config = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
    assert stored_scheme(checkpoint_files.read_checkpoint("org/model", config, "v2", str(tmp_path))) == "none"
