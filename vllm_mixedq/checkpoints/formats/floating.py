"""`fp8`, `fbgemm_fp8`, `w4afp8`, `mxfp8` and `mxfp4`: one scheme for the model, and an ignore list."""

from dataclasses import replace

from vllm_mixedq.checkpoints.formats.base import BlanketReader, Reader, known_word, or_stock, plain_storage
from vllm_mixedq.checkpoints.storage import Storage, TensorSpec
from vllm_mixedq.documents.scheme_values import read_block
from vllm_mixedq.documents.values import Value
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E4M3, E5M2, INT4, Scale
from vllm_mixedq.schemes.schema import WHOLE, ActivationScheme, WeightScheme

_ELEMENTS = {"e4m3": E4M3, "float8_e4m3fn": E4M3, "e5m2": E5M2, "float8_e5m2": E5M2}
_SCALES = {"float": Scale.FP32, "float32": Scale.FP32, "fp32": Scale.FP32, "ue8m0": Scale.UE8M0}

MXFP4_STORAGE = plain_storage(schema.MXFP4, None)
MXFP8_STORAGE = plain_storage(schema.MXFP8, schema.MXFP8_INPUT)
SECOND_SCALE = TensorSpec("global_scale", ("weight_scale_2",))
NVFP4_STORAGE = plain_storage(schema.NVFP4, schema.NVFP4_INPUT, SECOND_SCALE)


def read_fp8_storage(config: Value) -> Storage:
    """Return the storage that an `fp8` config describes: per-tensor or block scales."""
    # Stock vLLM does not read `fmt`, and would take any other type for e4m3.
    element = _ELEMENTS[config["fmt"].one_of(_ELEMENTS, "e4m3")]
    is_static = known_word(config["activation_scheme"], ("dynamic", "static"), "dynamic") == "static"
    block, scale = (WHOLE, WHOLE), Scale.FP32
    if config["weight_block_size"]:
        block = read_block(config["weight_block_size"])
        scale = _SCALES[known_word(config["scale_fmt"], _SCALES, "float")]
    with config["weight_block_size"].locating_errors():
        weight = WeightScheme(element, block, scale)
        input = schema.MXFP8_INPUT if weight == schema.MXFP8 else ActivationScheme(E4M3, block[1])
    return plain_storage(weight, schema.FP8_STATIC if is_static else input)


def read_fp8(config: Value, model_config: Value) -> Reader:
    expert_types = (model_config["expert_dtype"], config["store_dtype"], config["expert_dtype"])
    experts = None
    if any("fp4" in value.word("") for value in expert_types):
        experts = NVFP4_STORAGE if config["moe_quant_algo"].word("") == "nvfp4" else MXFP4_STORAGE
    stored = or_stock("fp8", lambda: read_fp8_storage(config))
    return BlanketReader(config, stored, experts)


def read_fbgemm_fp8(config: Value, model_config: Value) -> Reader:
    bound = TensorSpec("unused", ("input_scale_ub",), required=False)
    return BlanketReader(config, plain_storage(schema.FP8_CHANNEL, schema.FP8_TOKEN, bound))


def read_w4afp8(config: Value, model_config: Value) -> Reader:
    """Return the reader for INT4 experts beside block FP8. Stock vLLM uses none of the stored input scales."""
    block = read_block(config["weight_block_size"]) if config["weight_block_size"] else schema.FP8_BLOCK.block
    with config.locating_errors():
        dense = plain_storage(WeightScheme(E4M3, block, Scale.FP32), ActivationScheme(E4M3, block[1]))
        experts = plain_storage(
            WeightScheme(INT4, (1, config["group_size"].integer(128)), Scale.HALF), schema.FP8_TOKEN
        )
    specs = (*experts.specs[:2], TensorSpec("unused", ("input_scale",), required=False))
    reader = BlanketReader(config, dense, replace(experts, specs=specs, signed_codes=True))
    # They are called `w1` to `w3`, even where the weights are `gate_proj` and so on.
    reader.dropped_tensors = r"\.experts\.\d+\.\w+\.input_scale$"
    return reader


def read_mxfp8(config: Value, model_config: Value) -> Reader:
    return BlanketReader(config, MXFP8_STORAGE)


def read_mxfp4(config: Value, model_config: Value) -> Reader:
    return BlanketReader(config, MXFP4_STORAGE)
