"""Random models in the formats that are commonly published, large enough for every GPU kernel to take."""

import torch
from safetensors import safe_open

from tests.support.mixedq import as_fp8_checkpoint, edited_copy
from tests.support.models import write_model
from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.planner.export import run as export
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.schemes.names import parse_weight

SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
SIZES |= {"head_dim": 128, "num_hidden_layers": 2}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
ODD_WIDTHS = {
    "weight": "int5_g64",
    "dynamic": [{r"+:.*\.o_proj": {"weight": "int6_g64"}}, {r"+:.*\.layers\.1\.mlp\..*proj": {"weight": "int3_g64"}}],
}
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def write_16_bit(folder, has_experts, is_tiny):
    sizes = {} if is_tiny else SIZES | (EXPERTS if has_experts else {})
    return write_model(folder, "qwen3_moe" if has_experts else "qwen3", **sizes)


def native_fp8(source, folder):
    """As DeepSeek and Qwen publish it."""
    return as_fp8_checkpoint(source, folder, block=[128, 128], ignored=_routers(source))


def gptq(source, folder):
    def tensors_of(weight):
        # The first version of the format stores each zero point less one.
        zeros = torch.full_like(weight.scales, 7, dtype=torch.uint8)
        tensors = {"qweight": _nibbles(weight.unpacked_codes()).T, "qzeros": _nibbles(zeros.T)}
        return tensors | {"g_idx": torch.arange(weight.cols, dtype=torch.int32) // 128}

    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    return _in_4_bits(source, folder, "int4_g128", tensors_of, settings)


def awq(source, folder):
    def tensors_of(weight):
        codes, zeros = weight.unpacked_codes().T, weight.unpacked_zeros().T
        return {"qweight": _nibbles(codes, _AWQ_ORDER), "qzeros": _nibbles(zeros, _AWQ_ORDER)}

    settings = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    return _in_4_bits(source, folder, "int4_g128_zp", tensors_of, settings)


def compressed_tensors(recipe, has_input_scales=False):
    def write(source, folder):
        text = {"data": __file__, "windows": 4, "length": 128} if has_input_scales else {}
        result = export.quantize(source, recipe, folder, **text)
        assert not result.stock_refuses
        return folder

    return write


def in_transformers(folder):
    """Return the checkpoint's values as a float32 model on the CPU, which quantizes no input."""
    model = Model(str(folder), torch.float32, torch.device("cpu"))
    model.load_all()
    return model.network


def dequantized(checkpoint, source, folder):
    """Write the 16-bit source again, with the values of its quantized checkpoint."""
    model = Model(str(checkpoint), torch.float32, torch.device("cpu"))
    values = {matrix.source.tensor: model.read(matrix).bfloat16() for unit in model.units for matrix in unit.matrices}
    return edited_copy(source, folder, lambda tensors: tensors.update(values))


def _routers(source):
    """Return the modules that published checkpoints list as left in 16 bits."""
    with safe_open(source / "model.safetensors", "pt") as file:
        names = file.keys()
    return [name.removesuffix(".weight") for name in names if name.endswith(".mlp.gate.weight")]


def _nibbles(codes, order=range(8)):
    """Pack each run of eight 4-bit codes of a row into an int32."""
    octets = codes.int().unflatten(1, (-1, 8))
    return sum(octets[..., position] << (4 * place) for place, position in enumerate(order))


def _in_4_bits(source, folder, scheme, tensors_of, settings):
    """These formats are published in float16, scales included."""

    def convert(tensors):
        for name, tensor in list(tensors.items()):
            tensors[name] = tensor.half()
            if name.endswith("_proj.weight"):
                weight = quantize(tensors.pop(name), parse_weight(scheme))
                stored = tensors_of(weight) | {"scales": weight.scales.T.half()}
                tensors |= {name.removesuffix("weight") + leaf: values for leaf, values in stored.items()}

    def describe(config):
        config.update(dtype="float16", quantization_config=settings | {"modules_to_not_convert": _routers(source)})

    return edited_copy(source, folder, convert, describe)
