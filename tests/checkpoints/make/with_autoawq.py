"""An AWQ checkpoint in the GEMM layout, quantized and saved by AutoAWQ."""

import common
import torch
from awq import AutoAWQForCausalLM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm

FIXTURES = {"awq_int4_gemm": ("llama", 32)}


class CpuQuantizer(AwqQuantizer):
    """AutoAWQ backs weights up with .cpu(), which copies nothing here, so its search would wear them down."""

    def _compute_best_scale(self, x, w_mean, x_mean, block, *args, **kwargs):
        live = block.state_dict
        block.state_dict = lambda: {key: value.clone() for key, value in live().items()}
        try:
            return super()._compute_best_scale(x, w_mean, x_mean, block, *args, **kwargs)
        finally:
            del block.state_dict


def make(name, folder, family, group):
    base, saved = folder / "base", folder / "saved"
    common.base_model(family, torch.float16).save_pretrained(base)
    model = AutoAWQForCausalLM.from_pretrained(str(base), device_map="cpu")
    model.quantize(
        common.stand_in_tokenizer(),
        quant_config={"w_bit": 4, "q_group_size": group, "zero_point": True, "version": "GEMM"},
        calib_data=common.calibration().tolist(),
        max_calib_seq_len=64,
        quantizer_cls=CpuQuantizer,
    )
    model.save_quantized(str(saved))
    weights = {}
    for module in common.BODY:
        tensors = common.layer_tensors(saved, module)
        weights[module] = dequantize_gemm(tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, group).T
    common.finish(
        name,
        saved,
        family,
        torch.float16,
        weights,
        library="autoawq",
        how="Written by AutoAWQForCausalLM.quantize and save_quantized; dequantized from the file by "
        "dequantize_gemm with float32 scales.",
        stored=common.body(f"int4_g{group}_zp"),
        column_scaled=True,
    )


if __name__ == "__main__":
    common.main(FIXTURES, make)
