"""AutoRound checkpoints in its GPTQ, AWQ and own packings."""

import json

import common
import torch
from auto_round import AutoRound
from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing
from auto_round.export.export_to_awq.utils import dequantize_gemm
from common import DOWN, K, V, body

OVERRIDES = {K: {"bits": 16}, V: {"bits": 16}, DOWN: {"bits": 8, "group_size": 64}}
OVERRIDDEN = {m: s for m, s in body("int4_g32").items() if m not in (K, V)} | {DOWN: "int8_g64"}

FIXTURES = {
    "autoround_gptq_extra_config": ("qwen3", "auto_round:auto_gptq", {"layer_config": OVERRIDES}, OVERRIDDEN),
    "autoround_awq_int4_zp": ("llama", "auto_round:auto_awq", {"sym": False}, body("int4_g32_zp")),
    "autoround_int3": ("qwen3", "auto_round", {"bits": 3}, body("int3_g32")),
    "autoround_int3_zp": ("llama", "auto_round", {"bits": 3, "sym": False}, body("int3_g32_zp")),
}


def dequantized(tensors, config):
    bits, group, packing = config["bits"], config["group_size"], config["packing_format"]
    scales = tensors["scales"].float()  # Keeps the product exact.
    if "awq" in packing:
        return dequantize_gemm(tensors["qweight"], tensors["qzeros"], scales, bits, group).T
    columns, rows = len(scales) * group, scales.shape[1]
    layer_class = dynamic_import_quant_linear_for_packing(packing, bits, group, config["sym"])
    layer = layer_class(bits, group, columns, rows, False)
    layer.qweight, layer.qzeros, layer.scales = tensors["qweight"], tensors["qzeros"], scales
    # The layer has no dequantize method; multiplying by the identity shows its weight.
    return layer(torch.eye(columns)).T


def make(name, folder, family, packing, options, stored):
    base = folder / "base"
    common.base_model(family).save_pretrained(base)
    common.stand_in_tokenizer().save_pretrained(base)
    options = {"bits": 4, "group_size": 32, "sym": True, **options}
    rounder = AutoRound(str(base), iters=0, disable_opt_rtn=True, device_map="cpu", **options)
    rounder.quantize_and_save(str(folder / "saved"), format=packing)
    (saved,) = (path.parent for path in (folder / "saved").rglob("config.json"))
    config = json.loads((saved / "config.json").read_text())["quantization_config"]
    overrides = config.get("extra_config", {})
    weights = {m: dequantized(common.layer_tensors(saved, m), config | overrides.get(m, {})) for m in stored}
    common.finish(
        name,
        saved,
        family,
        torch.bfloat16,
        weights,
        library="auto-round",
        how=f"Written by AutoRound(iters=0).quantize_and_save(format={packing!r}); dequantized from the file "
        "by the packing's own torch layer (dequantize_gemm for AWQ) with float32 scales.",
        stored=stored,
    )


if __name__ == "__main__":
    common.main(FIXTURES, make)
