"""`quant_method: fp8` block checkpoints from the conversion operations of Transformers."""

from types import SimpleNamespace

import common
import torch
from common import HEAD, K, V
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

# The operation leaves a weight alone unless whole blocks tile it, and k and v have 64 rows.
SKIPS = [K, V, HEAD]

FIXTURES = {
    "fp8_block": ("llama", {}, "fp8_block"),
    "fp8_block_ue8m0": ("qwen3", {"scale_fmt": "ue8m0"}, "fp8_block_ue8m0"),
}


def make(name, folder, family, options, scheme):
    model = common.base_model(family)
    config = FineGrainedFP8Config(modules_to_not_convert=SKIPS, **options)
    # Quantizing through from_pretrained needs a GPU; the operations themselves only read the config.
    quantizer = SimpleNamespace(quantization_config=config)
    modules = [module for module in common.LINEARS if module not in SKIPS]
    tensors = model.state_dict()
    tensors |= Fp8Quantize(quantizer).convert({f"{m}.weight": tensors[f"{m}.weight"] for m in modules})
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    model.config.architectures = [type(model).__name__]
    model.config.quantization_config = config
    model.config.save_pretrained(folder)

    weights = {}
    for module in modules:
        layer = common.layer_tensors(folder, module)
        weights[module] = Fp8Dequantize(quantizer)._dequantize_one(
            layer["weight"], layer["weight_scale_inv"], torch.float32
        )
    common.finish(
        name,
        folder,
        family,
        torch.bfloat16,
        weights,
        library="transformers",
        how="Tensors from Fp8Quantize and config from FineGrainedFP8Config, saved by the script; "
        "dequantized from the file by Fp8Dequantize in float32.",
        stored=dict.fromkeys(modules, scheme),
        inputs=dict.fromkeys(modules, "fp8_g128"),
    )


if __name__ == "__main__":
    common.main(FIXTURES, make)
