"""ModelOpt checkpoints, calibrated by mtq.quantize and saved by export_hf_checkpoint."""

import copy
import json

import common
import modelopt.torch.quantization as mtq
import torch
from common import DOWN, GATE, UP, K, Q, V, body
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from transformers import AutoModelForCausalLM


def mixed_config():
    config = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    config["quant_cfg"] += [
        {"quantizer_name": "*self_attn*weight_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}},
        {"quantizer_name": "*self_attn*input_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}},
        {"quantizer_name": "*o_proj*", "enable": False},
    ]
    return config


def uniform(family, config, stored, inputs=None):
    return family, config, body(stored), body(inputs)


MLP_NVFP4 = dict.fromkeys([GATE, UP, DOWN], "nvfp4")
FIXTURES = {
    "modelopt_fp8_side_file_only": uniform("llama", mtq.FP8_DEFAULT_CFG, "fp8_tensor", "fp8_static"),
    "modelopt_nvfp4": uniform("llama", mtq.NVFP4_DEFAULT_CFG, "nvfp4", "nvfp4"),
    "modelopt_mixed": (
        "qwen3",
        mixed_config(),
        dict.fromkeys([Q, K, V], "fp8_tensor") | MLP_NVFP4,
        dict.fromkeys([Q, K, V], "fp8_static") | MLP_NVFP4,
    ),
    "modelopt_fp8_channel_token": uniform("qwen3", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, "fp8_channel", "fp8_token"),
    "modelopt_fp8_block": uniform("llama", mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, "fp8_block"),
    "modelopt_mxfp8": uniform("llama", mtq.MXFP8_DEFAULT_CFG, "mxfp8", "mxfp8"),
}


def dequantized(tensors, scheme, shape):
    codes, scale = tensors["weight"], tensors["weight_scale"]
    if scheme == "nvfp4":
        return NVFP4QTensor(shape, torch.float32, codes).dequantize(
            scale=scale, double_scale=tensors["weight_scale_2"], block_sizes={-1: 16}
        )
    if scheme == "mxfp8":
        return MXFP8QTensor(shape, torch.float32, codes).dequantize(scale=scale)
    weight = FP8QTensor(shape, torch.float32, codes)
    if scheme == "fp8_block":
        grid = scale.reshape(-1, shape[1] // 128)
        return weight.dequantize(scale=grid, block_sizes={-1: 128, -2: 128})
    return weight.dequantize(scale=scale.reshape(-1, 1))


def make(name, folder, family, config, stored, inputs):
    common.base_model(family).save_pretrained(folder / "base")
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    shapes = {module: model.get_submodule(module).weight.shape for module in stored}
    mtq.quantize(model, config, lambda m: m(common.calibration()))
    saved = folder / "saved"
    export_hf_checkpoint(model, export_dir=saved)
    how = "Written by mtq.quantize and export_hf_checkpoint; dequantized from the file by QTensor.dequantize"
    if name.endswith("side_file_only"):
        # Older releases describe the quantization in hf_quant_config.json alone.
        plain = json.loads((saved / "config.json").read_text())
        del plain["quantization_config"]
        (saved / "config.json").write_text(json.dumps(plain))
        how += "; the script removes quantization_config from config.json"
    weights = {m: dequantized(common.layer_tensors(saved, m), s, shapes[m]) for m, s in stored.items()}
    common.finish(
        name,
        saved,
        family,
        torch.bfloat16,
        weights,
        library="nvidia-modelopt",
        how=how + ".",
        stored=stored,
        inputs=inputs,
    )


if __name__ == "__main__":
    common.main(FIXTURES, make)
