"""NVIDIA ModelOpt, from `config.json` or from the side file `hf_quant_config.json`."""

from collections.abc import Iterable

from vllm_mixedq.errors import CheckpointError
from vllm_mixedq.recipes.formats.base import IGNORE_KEYS, UNQUANTIZED, Claim, Reader, plain_storage
from vllm_mixedq.recipes.formats.floating import MXFP8_STORAGE, read_fp8_storage
from vllm_mixedq.recipes.patterns import NameSet, ancestors
from vllm_mixedq.recipes.storage import Slot, Storage
from vllm_mixedq.recipes.values import Value
from vllm_mixedq.schemes import schema

_SECOND_SCALE = Slot("global_scale", ("weight_scale_2",))
_ALGORITHMS = {
    "fp8": plain_storage(schema.FP8_TENSOR, schema.FP8_STATIC),
    "fp8_per_channel_per_token": plain_storage(schema.FP8_CHANNEL, schema.FP8_TOKEN),
    "fp8_pb_wo": plain_storage(schema.FP8_BLOCK, None),
    "mxfp8": MXFP8_STORAGE,
    "nvfp4": plain_storage(schema.NVFP4, schema.NVFP4_INPUT, _SECOND_SCALE),
    "w4a16_nvfp4": plain_storage(schema.NVFP4, None, _SECOND_SCALE),
}
_MIXED = "mixed_precision"


class ModelOptReader(Reader):
    """`quantized_layers` is the authority for a mixed checkpoint; its `config_groups` can disagree with it."""

    def __init__(self, config: Value, model_config: Value) -> None:
        settings = config["quantization"] or config
        is_mixed = settings["quant_algo"].one_of((*_ALGORITHMS, _MIXED)) == _MIXED
        self._default = None if is_mixed else _read_storage(settings)
        self._listed = {name: _read_storage(layer) for name, layer in settings["quantized_layers"].pairs()}
        if is_mixed and not self._listed:
            raise settings["quantized_layers"].error(
                "a MIXED_PRECISION checkpoint lists its layers here. Restore hf_quant_config.json."
            )
        # ModelOpt can requantize part of a block FP8 checkpoint; what it excludes then stays FP8.
        self._base = read_fp8_storage(config) if config["weight_block_size"] and is_mixed else None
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

    def storages(self) -> Iterable[Storage]:
        return filter(None, {self._default, self._base, *self._listed.values()})


def _read_storage(settings: Value) -> Storage:
    storage = _ALGORITHMS[settings["quant_algo"].one_of(_ALGORITHMS)]
    if storage.weight == schema.NVFP4 and settings["group_size"].integer(16) != 16:
        raise settings["group_size"].error("NVFP4 has groups of 16. Requantize the model with that size.")
    return storage
