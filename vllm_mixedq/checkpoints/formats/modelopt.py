"""NVIDIA ModelOpt, from `config.json` or from the side file `hf_quant_config.json`."""

from collections.abc import Iterable

from vllm_mixedq.checkpoints.formats.base import (
    IGNORE_KEYS,
    UNQUANTIZED,
    Claim,
    Reader,
    Stored,
    UnrepresentableError,
    known_word,
    or_stock,
    plain_storage,
)
from vllm_mixedq.checkpoints.formats.floating import MXFP8_STORAGE, NVFP4_STORAGE, SECOND_SCALE, read_fp8_storage
from vllm_mixedq.checkpoints.storage import StockOnly, Storage
from vllm_mixedq.documents.patterns import NameSet, ancestors
from vllm_mixedq.documents.values import Value
from vllm_mixedq.errors import CheckpointError
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E4M3, INT8, Scale
from vllm_mixedq.schemes.schema import ActivationScheme, WeightScheme

_ALGORITHMS = {
    "fp8": plain_storage(schema.FP8_TENSOR, schema.FP8_STATIC),
    "fp8_per_channel_per_token": plain_storage(schema.FP8_CHANNEL, schema.FP8_TOKEN),
    "w8a16_fp8": plain_storage(schema.FP8_TENSOR, None),
    "mxfp8": MXFP8_STORAGE,
    "nvfp4": NVFP4_STORAGE,
    "w4a16_nvfp4": plain_storage(schema.NVFP4, None, SECOND_SCALE),
}
_INT8, _BLOCK_FP8, _MIXED = "int8_pb_wo", ("fp8_pb_wo", "fp8_block_scales"), "mixed_precision"
_COMPRESSED_SCALES = "its scales are compressed"
# These scale their inputs by channel first, which stock vLLM has no kernel for either.
_FOR_TENSORRT = ("w4a16_awq", "w4a8_awq", "nvfp4_awq", "w8a8_sq_per_channel")


class ModelOptReader(Reader):
    """ModelOpt's config. A mixed checkpoint follows `quantized_layers`, since its `config_groups` can disagree."""

    def __init__(self, config: Value, model_config: Value) -> None:
        settings = config["quantization"] or config
        is_mixed = settings["quant_algo"].word() == _MIXED
        self._default = None if is_mixed else _read_stored(settings)
        if config["weight_scale_encoding"] and not is_mixed:
            self._default = StockOnly("modelopt", _COMPRESSED_SCALES)
        self._listed = {name: _read_stored(layer) for name, layer in settings["quantized_layers"].pairs()}
        if is_mixed and not self._listed:
            raise settings["quantized_layers"].error(
                "a MIXED_PRECISION checkpoint lists its layers here. Restore hf_quant_config.json."
            )
        # ModelOpt can requantize part of a block FP8 checkpoint; what it excludes then stays FP8.
        has_base = is_mixed and config["weight_block_size"]
        self._base = or_stock("fp8", lambda: read_fp8_storage(config)) if has_base else None
        self._excluded = NameSet()
        for entry in (entry for key in IGNORE_KEYS for entry in settings[key].items()):
            add = self._excluded.add_rooted_glob if "*" in entry.text() else self._excluded.add_entry
            add(0, entry.text(), entry.where, CheckpointError)

    def claim(self, names: tuple[str, ...]) -> Claim:
        for name in names:
            for listed in ancestors(name):
                if listed in self._listed:
                    return Claim(self._listed[listed], is_named=True)
        if self._default is None:
            return Claim(self._base)
        return UNQUANTIZED if self._excluded.find(names) else Claim(self._default)

    def mentioned(self) -> Iterable[Stored]:
        return dict.fromkeys([self._default, self._base, *self._listed.values()])


def _read_stored(settings: Value) -> Stored:
    if settings["quant_algo"].word() in _FOR_TENSORRT:
        settings["quant_algo"].one_of(_ALGORITHMS)
    return or_stock("modelopt", lambda: _read_storage(settings))


def _read_storage(settings: Value) -> Storage:
    algorithm = known_word(settings["quant_algo"], (*_ALGORITHMS, _INT8, *_BLOCK_FP8))
    if settings["weight_scale_encoding"]:
        raise UnrepresentableError(_COMPRESSED_SCALES)
    group = settings["group_size"]
    with group.locating_errors():
        if algorithm == _INT8:
            return plain_storage(WeightScheme(INT8, (1, group.integer()), Scale.HALF), None)
        if algorithm in _BLOCK_FP8:
            # Despite the name's "weight only", stock vLLM quantizes the inputs too.
            side = group.integer(128)
            return plain_storage(WeightScheme(E4M3, (side, side), Scale.FP32), ActivationScheme(E4M3, side))
    storage = _ALGORITHMS[algorithm]
    if storage.weight == schema.NVFP4 and group.integer(16) != 16:
        raise group.error("NVFP4 has groups of 16. Requantize the model with that size.")
    return storage
