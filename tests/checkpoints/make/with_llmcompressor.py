"""compressed-tensors checkpoints, calibrated and saved by LLM Compressor."""

import common
import torch
from common import DOWN, GATE, HEAD, O_PROJ, UP, K, Q, body
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import dequantize
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoConfig, AutoModelForCausalLM


def preset(name, *targets):
    return preset_name_to_scheme(name, list(targets or ["Linear"]))


def ints(bits, *targets, group=32, symmetric=True):
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, **strategy}
    return QuantizationScheme(targets=list(targets or ["Linear"]), weights=weights)


def uniform(family, scheme, stored, inputs=None):
    return family, [scheme], [HEAD], body(stored), body(inputs)


FIXTURES = {
    "ct_fp8_tensor_static": uniform("llama", preset("FP8"), "fp8_tensor", "fp8_static"),
    "ct_fp8_channel_token": uniform("qwen3", preset("FP8_DYNAMIC"), "fp8_channel", "fp8_token"),
    "ct_fp8_block": uniform("llama", preset("FP8_BLOCK"), "fp8_block", "fp8_g128"),
    "ct_int8_w8a8": uniform("llama", preset("W8A8"), "int8_channel", "int8_token"),
    "ct_int4_g32": uniform("llama", ints(4), "int4_g32"),
    "ct_int4_g32_zp": uniform("qwen3", ints(4, symmetric=False), "int4_g32_zp"),
    "ct_int3_g32": uniform("llama", ints(3), "int3_g32"),
    "ct_nvfp4": uniform("qwen3", preset("NVFP4"), "nvfp4", "nvfp4"),
    "ct_mxfp4": uniform("llama", preset("MXFP4"), "mxfp4", "mxfp4"),
    "ct_mxfp8": uniform("llama", preset("MXFP8"), "mxfp8", "mxfp8"),
    # The class, regex and exact-name targets overlap, so a reader has to rank them as the library does.
    "ct_mixed": (
        "qwen3",
        [
            ints(4, "Linear", group=64),
            preset("FP8_DYNAMIC", "re:.*q_proj$"),
            preset("NVFP4A16", "re:.*(gate|up)_proj$"),
            ints(4, DOWN, group=None),
            ints(8, HEAD, K, group=32),
        ],
        ["re:.*v_proj$"],
        {
            Q: "fp8_channel",
            K: "int8_g32",
            O_PROJ: "int4_g64",
            GATE: "nvfp4",
            UP: "nvfp4",
            DOWN: "int4_channel",
            HEAD: "int8_g32",
        },
        {Q: "fp8_token"},
    ),
}


def dequantized(tensors, scheme):
    # The library computes in the dtype of the scales; widening them keeps the product exact.
    tensors = {k: v.float() if v.dtype == torch.bfloat16 else v for k, v in tensors.items()}
    if "weight_global_scale" not in tensors:
        return BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"]
    # For NVFP4, decompress always rounds to bfloat16, so its two steps are called in float32.
    rows, pairs = tensors["weight_packed"].shape
    codes = unpack_fp4_from_uint8(tensors["weight_packed"], rows, 2 * pairs, dtype=torch.float32)
    scale, global_scale = tensors["weight_scale"].float(), tensors["weight_global_scale"]
    return dequantize(codes, scale, args=scheme.weights, global_scale=global_scale)


def make(name, folder, family, groups, ignore, stored, inputs):
    common.base_model(family).save_pretrained(folder / "base")
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    recipe = QuantizationModifier(config_groups={f"group_{i}": group for i, group in enumerate(groups)}, ignore=ignore)
    batches = torch.utils.data.DataLoader([{"input_ids": row} for row in common.calibration()])
    oneshot(model=model, processor=common.stand_in_tokenizer(), recipe=recipe, dataset=batches, pipeline="basic")
    saved = folder / "saved"
    model.save_pretrained(saved, save_compressed=True)

    # The saved config, not the recipe, decides how each layer is read back.
    config = QuantizationConfig.model_validate(AutoConfig.from_pretrained(saved).quantization_config)
    plain = common.base_model(family)
    apply_quantization_config(plain, config)
    weights = {}
    for module in common.LINEARS:
        scheme = getattr(plain.get_submodule(module), "quantization_scheme", None)
        if scheme is None:
            continue
        weights[module] = dequantized(common.layer_tensors(saved, module), scheme)
    common.finish(
        name,
        saved,
        family,
        torch.bfloat16,
        weights,
        library="compressed-tensors",
        how="Written by llmcompressor's oneshot and save_pretrained; dequantized from the file by the "
        "format's compressor.decompress (NVFP4: unpack_fp4_from_uint8 and dequantize) with float32 scales.",
        stored=stored,
        inputs=inputs,
    )


if __name__ == "__main__":
    common.main(FIXTURES, make)
