"""AMD Quark's own export."""

from collections.abc import Iterable
from dataclasses import replace

from vllm_mixedq.checkpoints import roles
from vllm_mixedq.checkpoints.formats.base import (
    UNQUANTIZED,
    UNUSED_INPUT_ZEROS,
    Claim,
    Reader,
    Stored,
    UnrepresentableError,
    invalid_as_unrepresentable,
    is_expert,
    known_word,
    or_stock,
    plain_storage,
)
from vllm_mixedq.checkpoints.storage import Packing, StockOnly, Storage, TensorSpec
from vllm_mixedq.documents.patterns import NameSet
from vllm_mixedq.documents.scheme_values import read_block
from vllm_mixedq.documents.values import Value
from vllm_mixedq.errors import CheckpointError
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E2M1, E2M3, E3M2, E4M3, E5M2, INT4, INT8, Scale
from vllm_mixedq.schemes.names import default_scale
from vllm_mixedq.schemes.schema import WHOLE, ActivationScheme, WeightScheme

_NAME = "quark"
_ELEMENTS = {"fp8_e4m3": E4M3, "fp8_e5m2": E5M2, "fp6_e2m3": E2M3, "fp6_e3m2": E3M2, "fp4": E2M1}
_ELEMENTS |= {"int8": INT8, "int4": INT4, "uint4": INT4}
_PACKINGS = {"reorder": Packing.AWQ, "order": Packing.AWQ_IN_ORDER}


class QuarkReader(Reader):
    """Quark's config. `exclude` wins, then the first glob of `layer_quant_config`, the layer's type, the default."""

    def __init__(self, config: Value, model_config: Value) -> None:
        self._export = config["export"]
        # A "fake_quantized" export holds 16-bit weights beside scales, which stock vLLM would take for codes.
        self._export["weight_format"].one_of(("real_quantized",), "real_quantized")
        self._is_rotated = any(map(_rotates_at_run_time, config["algo_config"].items()))
        by_type = config["layer_type_quant_config"]
        self._default = self._stored(by_type["Linear"] or config["global_quant_config"], "")
        self._globs = NameSet()
        self._listed: list[Stored] = []
        for glob, settings in config["layer_quant_config"].pairs():
            self._globs.add_rooted_glob(len(self._listed), glob, settings.where, CheckpointError)
            self._listed.append(self._stored(settings, glob))
        self._excluded = NameSet()
        for entry in config["exclude"].items():
            self._excluded.add_entry(0, entry.text(), entry.where, CheckpointError)
        is_gpt_oss = model_config["model_type"].word("") == "gpt_oss"
        self._experts = StockOnly(_NAME, "gpt-oss loads Quark's experts in a way of its own") if is_gpt_oss else None

    def _stored(self, settings: Value, glob: str) -> Stored:
        return or_stock(_NAME, lambda: self._storage(settings, glob))

    def _storage(self, settings: Value, glob: str) -> Storage | None:
        stages = settings["weight"].items()
        if not stages:
            return None
        if self._is_rotated:
            raise UnrepresentableError("its inputs may be rotated at run time")
        # Quark writes the scales of the KV cache as those of the outputs of Q, K and V.
        is_cache = bool(self._export["kv_cache_group"].items()) and glob.endswith(("q_proj", "k_proj", "v_proj"))
        is_cache |= glob in [entry.text() for entry in self._export["kv_cache_group"].items()]
        if settings["bias"] or (settings["output_tensors"] and not is_cache):
            raise UnrepresentableError("its outputs or its bias are quantized")
        weight, input = _read_weight(stages), _read_input(settings["input_tensors"].items())
        if weight.element == INT4:
            storage = self._packed_storage(weight, input, is_signed=stages[0]["dtype"].word() == "int4")
        elif weight.global_scale or (input and input.global_scale):
            storage = _two_level_storage(weight, input)
        elif weight.element.is_integer:
            zeros = TensorSpec("zeros", ("weight_zero_point",), required=weight.zero_point)
            storage = plain_storage(weight, input, zeros, UNUSED_INPUT_ZEROS)
        else:
            storage = plain_storage(weight, input, UNUSED_INPUT_ZEROS)
        if input and input.element.is_integer and not settings["input_tensors"].items()[0]["symmetric"].flag(True):
            return replace(storage, input_refusal="its inputs have zero points")
        return storage

    def _packed_storage(self, weight: WeightScheme, input: ActivationScheme | None, is_signed: bool) -> Storage:
        if input is not None or weight.block[0] != 1 or weight.block[1] == WHOLE:
            raise UnrepresentableError("its 4-bit integers are not in groups, or its inputs are quantized beside them")
        packing = _PACKINGS[known_word(self._export["pack_method"], _PACKINGS, "reorder")]
        zeros = TensorSpec("zeros", ("weight_zero_point",), required=weight.zero_point)
        specs = TensorSpec("codes", ("weight",)), TensorSpec("scales", ("weight_scale",)), zeros
        return Storage(weight, None, packing, specs, signed_codes=is_signed)

    def claim(self, names: tuple[str, ...]) -> Claim:
        if self._excluded.find(names):
            return UNQUANTIZED
        if self._experts and is_expert(names):
            return Claim(self._experts)
        if found := self._globs.find(names):
            return Claim(self._listed[min(found)], holds_without_tensors=roles.is_head(*names))
        return Claim(self._default)

    def mentioned(self) -> Iterable[Stored]:
        return dict.fromkeys([self._default, self._experts, *self._listed])


def _rotates_at_run_time(algorithm: Value) -> bool:
    is_rotation = algorithm["name"].word("") in ("rotation", "quarot")
    return is_rotation and any(algorithm[key].flag() for key in ("online_r1_rotation", "r3", "r4", "online_had"))


def _read_scale(stages: list[Value]) -> Scale | None:
    """Return the scale type, or None for the usual one. A second stage quantizes the scales, as in NVFP4."""
    if len(stages) == 1:
        words = stages[0]["scale_format"].word("") + stages[0]["scale_type"].word("")
        if "e5m3" in words or "e4m3" in words:
            raise UnrepresentableError("its scales are 8-bit floats with no global scale above them")
        return Scale.UE8M0 if "e8m0" in words else None
    second = stages[1]["dtype"].word(), stages[1]["qscheme"].word(), stages[1]["is_scale_quant"].flag(True)
    if len(stages) > 2 or second != ("fp8_e4m3", "per_tensor", True) or stages[0]["dtype"].word() != "fp4":
        raise UnrepresentableError("it is quantized in several stages")
    return Scale.E4M3


def _read_weight(stages: list[Value]) -> WeightScheme:
    first, scale = stages[0], _read_scale(stages)
    element = _ELEMENTS[known_word(first["dtype"], _ELEMENTS)]
    strategy = known_word(first["qscheme"], ("per_tensor", "per_channel", "per_group", "per_block"))
    axes = {"per_channel": (0,), "per_group": (-1, 1)}.get(strategy)
    if first["is_dynamic"].flag() or (axes and first["ch_axis"].integer(axes[0]) not in axes):
        raise UnrepresentableError("its weights' scales are dynamic, or lie along the other axis")
    if strategy == "per_block":
        block = read_block(first["block_size"])
    elif strategy == "per_group":
        block = 1, first["group_size"].integer()
    else:
        block = (1 if strategy == "per_channel" else WHOLE), WHOLE
    scale = scale or default_scale(element)
    zero_point = element.is_integer and not first["symmetric"].flag(True)
    with first.locating_errors():
        return WeightScheme(element, block, scale, zero_point=zero_point, global_scale=scale is Scale.E4M3)


def _read_input(stages: list[Value]) -> ActivationScheme | None:
    if not stages:
        return None
    first, scale = stages[0], _read_scale(stages) or Scale.FP32
    strategy = known_word(first["qscheme"], ("per_tensor", "per_channel", "per_group"))
    is_static = not first["is_dynamic"].flag()
    if is_static and strategy != "per_tensor":
        raise UnrepresentableError("its inputs have several stored scales")
    group = first["group_size"].integer() if strategy == "per_group" else WHOLE
    with invalid_as_unrepresentable():
        return ActivationScheme(_ELEMENTS[known_word(first["dtype"], _ELEMENTS)], group, scale, static=is_static)


def _two_level_storage(weight: WeightScheme, input: ActivationScheme | None) -> Storage:
    if not weight.global_scale or input not in (None, schema.NVFP4_INPUT):
        raise UnrepresentableError("it pairs NVFP4 with another type")
    specs = (
        TensorSpec("codes", ("weight",)),
        TensorSpec("scales", ("weight_scale",)),
        TensorSpec("global_scale", ("weight_scale_2",)),
        TensorSpec("input_scale", ("input_scale_2",), required=input is not None),
    )
    return Storage(weight, input, Packing.BYTE_STREAM, specs)
