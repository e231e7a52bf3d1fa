"""The `fp8`, `mxfp8` and `mxfp4` formats: one scheme for the model, and an ignore list."""

from collections.abc import Iterable

from vllm_mixedq.recipes.formats.base import UNQUANTIZED, Claim, Reader, plain_storage, read_exclusions
from vllm_mixedq.recipes.scheme_values import read_block
from vllm_mixedq.recipes.storage import Storage
from vllm_mixedq.recipes.values import Value
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E4M3, E5M2, Scale
from vllm_mixedq.schemes.schema import WHOLE, InputScheme, WeightScheme

_ELEMENTS = {"e4m3": E4M3, "float8_e4m3fn": E4M3, "e5m2": E5M2, "float8_e5m2": E5M2}
_SCALES = {"float": Scale.FP32, "float32": Scale.FP32, "fp32": Scale.FP32, "ue8m0": Scale.UE8M0}

MXFP4_STORAGE = plain_storage(schema.MXFP4, None)
MXFP8_STORAGE = plain_storage(schema.MXFP8, schema.MXFP8_INPUT)


def read_fp8_storage(config: Value) -> Storage:
    element = _ELEMENTS[config["fmt"].one_of(_ELEMENTS, "e4m3")]
    is_static = config["activation_scheme"].one_of(("dynamic", "static"), "dynamic") == "static"
    block, scale = (WHOLE, WHOLE), Scale.FP32
    if config["weight_block_size"]:
        block = read_block(config["weight_block_size"])
        scale = _SCALES[config["scale_fmt"].one_of(_SCALES, "float")]
    with config["weight_block_size"].blamed():
        weight = WeightScheme(element, block, scale)
        input = schema.MXFP8_INPUT if weight == schema.MXFP8 else InputScheme(E4M3, block[1])
    return plain_storage(weight, schema.FP8_STATIC if is_static else input)


class FloatingReader(Reader):
    def __init__(self, config: Value, storage: Storage, expert_storage: Storage | None = None) -> None:
        self._storage = storage
        self._expert_storage = expert_storage or storage
        self._excluded = read_exclusions(config)

    def claim(self, names: tuple[str, ...]) -> Claim:
        if self._excluded.find(names):
            return UNQUANTIZED
        return Claim(self._expert_storage if "experts" in names[0].split(".") else self._storage)

    def storages(self) -> Iterable[Storage]:
        return self._storage, self._expert_storage


def read_fp8(config: Value, model_config: Value) -> Reader:
    has_fp4_experts = "fp4" in model_config["expert_dtype"].word("") + config["store_dtype"].word("")
    return FloatingReader(config, read_fp8_storage(config), MXFP4_STORAGE if has_fp4_experts else None)


def read_mxfp8(config: Value, model_config: Value) -> Reader:
    return FloatingReader(config, MXFP8_STORAGE)


def read_mxfp4(config: Value, model_config: Value) -> Reader:
    return FloatingReader(config, MXFP4_STORAGE)
