"""GPTQ checkpoints, quantized, saved and loaded again by GPTQModel."""

import os

import common
import torch
from common import DOWN, Q, V, body
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

DYNAMIC = {
    r"-:.*\.v_proj": {},
    r"+:.*\.down_proj": {"bits": 8, "group_size": 64},
    r"+:.*\.q_proj": {"group_size": -1},
}
DYNAMIC_STORED = {m: s for m, s in body("int4_g32").items() if m != V} | {DOWN: "int8_g64", Q: "int4_channel"}

FIXTURES = {
    "gptq_int4": ("llama", {"group_size": 128}, body("int4_g128")),
    "gptq_int4_zp_v1": ("qwen3", {"sym": False}, body("int4_g32_zp")),
    "gptq_int4_zp_v2": ("llama", {"sym": False, "format": "gptq_v2"}, body("int4_g32_zp")),
    "gptq_int4_act_order": ("llama", {"desc_act": True, "act_group_aware": False}, body("int4_g32")),
    "gptq_dynamic": ("qwen3", {"dynamic": DYNAMIC, "act_group_aware": False}, DYNAMIC_STORED),
    "gptq_int3_zp_v1": ("llama", {"bits": 3, "sym": False}, body("int3_g32_zp")),
}


def make(name, folder, family, options, stored):
    base, saved = folder / "base", folder / "saved"
    common.base_model(family, torch.float16).save_pretrained(base)
    common.stand_in_tokenizer().save_pretrained(base)
    options = {"bits": 4, "group_size": 32, "sym": True, "desc_act": False, **options}
    config = QuantizeConfig(device="cpu", offload_to_disk=False, **options)
    model = GPTQModel.load(str(base), config, dtype=torch.float16)
    rows = [{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in common.calibration()]
    model.quantize(rows, backend=BACKEND.TORCH)
    model.save(str(saved))

    # Loading applies the library's own correction of version 1 zero points.
    loaded = GPTQModel.load(str(saved), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    weights = {}
    for module, layer in loaded.named_modules():
        if hasattr(layer, "qweight"):
            layer.scales = layer.scales.float()  # Keeps the product exact.
            weights[module] = layer.dequantize_weight().T
            assert weights[module].dtype == torch.float32
    common.finish(
        name,
        saved,
        family,
        torch.float16,
        weights,
        library="gptqmodel",
        how="Written by GPTQModel.quantize and save; dequantized after GPTQModel.load by the torch "
        "backend's dequantize_weight with the scales widened to float32.",
        stored=stored,
    )


if __name__ == "__main__":
    # The default is half the cores, and the loader refuses to start with fewer than two.
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    common.main(FIXTURES, make)
