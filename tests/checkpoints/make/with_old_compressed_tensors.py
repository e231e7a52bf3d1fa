"""An act-order checkpoint with `weight_g_idx`, which only older compressed-tensors releases write."""

import common
import torch
from compressed_tensors.compressors import ModelCompressor, PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams

FIXTURES = {"ct_int4_act_order": ("llama", 32)}


def make(name, folder, family, group):
    model = common.base_model(family)
    energy = {}

    def record(layer, args):
        energy[layer] = args[0].float().square().sum((0, 1))

    for module in common.BODY:
        model.get_submodule(module).register_forward_pre_hook(record)
    with torch.no_grad():
        model(common.calibration())

    scheme = QuantizationScheme(
        targets=["Linear"],
        weights={"num_bits": 4, "strategy": "group", "group_size": group, "actorder": "group"},
    )
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=[common.HEAD]))
    for module in common.BODY:
        layer = model.get_submodule(module)
        # Columns are grouped by falling input energy, as GPTQ groups them.
        order = energy[layer].argsort(descending=True)
        grouped = layer.weight.data[:, order].unflatten(1, (-1, group))
        scale, _ = calculate_qparams(grouped.amin(-1), grouped.amax(-1), scheme.weights)
        layer.weight_scale.data.copy_(scale)
        layer.weight_g_idx.data.copy_(order.argsort() // group)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    weights = {}
    for module in common.BODY:
        tensors = common.layer_tensors(folder, module)
        tensors["weight_scale"] = tensors["weight_scale"].float()  # Keeps the product exact.
        weights[module] = PackedQuantizationCompressor().decompress_weight(tensors, scheme.weights)
    common.finish(
        name,
        folder,
        family,
        torch.bfloat16,
        weights,
        library="compressed-tensors",
        how="The script ranks columns by input energy, calculate_qparams scales them and ModelCompressor "
        "packs them and writes the config; dequantized from the file by decompress_weight "
        "with float32 scales.",
        stored=common.body(f"int4_g{group}"),
    )


if __name__ == "__main__":
    common.main(FIXTURES, make)
