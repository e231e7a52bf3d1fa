"""Tiny copies of models that are published only quantized, each with a 16-bit twin that has the same values."""

import torch

from tests.support.mixedq import edited_copy
from tests.support.popular import write_popular


def _fp8_blocks(weight):
    """Return a matrix's or a stack's FP8 codes, its scales for blocks of 128, and its values. bf16 holds them all."""
    largest = torch.nn.functional.max_pool2d(weight.float().abs().reshape(-1, *weight.shape[-2:]), 128, ceil_mode=True)
    scales = (largest / 448).log2().ceil().exp2().reshape(*weight.shape[:-2], *largest.shape[1:])
    spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., : weight.shape[-2], : weight.shape[-1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, (codes.float() * spread).bfloat16()


def _with_twin(plain, folder, quantize, settings):
    values = {}
    source = edited_copy(
        plain, folder / "source", lambda t: values.update(quantize(t)), lambda c: c.update(quantization_config=settings)
    )
    return source, edited_copy(plain, folder / "twin", lambda tensors: tensors.update(values))


def write_fp8(folder, name, also=()):
    """Return a model whose projections, stacked or not, are block FP8, and its twin."""

    def quantize(tensors):
        for key in list(tensors):
            is_wanted = key.endswith(("_proj.weight", "_proj", "mqa.weight")) and not key.endswith("eh_proj.weight")
            if (is_wanted and "visual" not in key) or key in also:
                tensors[key], tensors[f"{key}_scale_inv"], values = _fp8_blocks(tensors[key])
                yield key, values

    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return _with_twin(write_popular(folder / "plain", name), folder, quantize, settings)


def write_gpt_oss(folder):
    """Return gpt-oss with its experts in MXFP4 blocks, and its twin as Transformers decodes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            count, cols, rows = tensors.pop(key).shape
            blocks = torch.randint(256, (count, rows, cols // 32, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            yield key, convert_moe_packed_tensors(blocks, scales).bfloat16()

    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    return _with_twin(write_popular(folder / "plain", "gpt_oss"), folder, quantize, settings)
