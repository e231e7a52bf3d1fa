"""The compressed-tensors format, which llm-compressor writes."""

from collections.abc import Iterable
from functools import partial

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
)
from vllm_mixedq.checkpoints.storage import Packing, StockOnly, Storage, TensorSpec
from vllm_mixedq.documents.patterns import NameSet, Pattern
from vllm_mixedq.documents.scheme_values import read_block
from vllm_mixedq.documents.values import Value
from vllm_mixedq.errors import CheckpointError
from vllm_mixedq.schemes.elements import E2M1, E2M3, E4M3, INTEGERS, Element, Scale
from vllm_mixedq.schemes.named import NAMED_SCHEMES
from vllm_mixedq.schemes.names import default_scale
from vllm_mixedq.schemes.schema import WHOLE, ActivationScheme, WeightScheme

_PACKINGS = {
    **dict.fromkeys(("float-quantized", "int-quantized", "naive-quantized"), Packing.BYTES),
    **{
        named.compressed_tensors_format: Packing.BYTES if named.weight.element.bits == 8 else Packing.BYTE_STREAM
        for named in NAMED_SCHEMES
        if named.compressed_tensors_format
    },
    "mxfp6-pack-quantized": Packing.BYTE_STREAM,
    "pack-quantized": Packing.WORDS,
}
_NAME = "compressed-tensors"
_ROTATED = StockOnly(_NAME, "its inputs or outputs are rotated at run time")
_ROTATED_EXPERTS = (
    "the checkpoint's transform_config rotates the inputs or outputs of experts at run time, which neither mixedq "
    "nor stock vLLM does. Use a checkpoint whose rotations are folded into its weights."
)


class _Targets:
    """Exact names and `re:` patterns. A name does not cover its children, and there are no globs."""

    def __init__(self, entries: list[Value]) -> None:
        self._exact = {entry.text() for entry in entries}
        self._classes = sorted(
            (text for text in self._exact if text.isidentifier()), key=lambda text: (len(text), text)
        )
        # The library tries patterns in alphabetical order.
        places = {entry.text(): entry.where for entry in entries if entry.text().startswith("re:")}
        self._sorted = sorted(places)
        self._patterns = NameSet()
        for number, text in enumerate(self._sorted):
            self._patterns.add_pattern(number, Pattern(text[3:], places[text], CheckpointError))

    def first(self, names: tuple[str, ...]) -> str | None:
        if exact := [name for name in names if name in self._exact]:
            return exact[0]
        found = next(filter(None, (self._patterns.find([name]) for name in names)), None)
        return self._sorted[min(found)] if found else None

    def of_class(self, names: tuple[str, ...]) -> str | None:
        """Return the target that probably names the module's class, judging by the module's name."""
        protection = roles.protection_of(*names)
        if protection and protection.kind is roles.LayerKind.EMBEDDING:
            endings: tuple[str, ...] = ("Embedding",)
        elif protection and protection.kind is roles.LayerKind.HEAD:
            endings = ("LMHead", "Linear")
        else:
            endings = ("Experts", "MoE", "Linear", "Conv1D") if is_expert(names) else ("Linear", "Conv1D")
        return next((name for ending in endings for name in self._classes if name.endswith(ending)), None)


class CompressedTensorsReader(Reader):
    """compressed-tensors' config. `ignore` wins, then an exact target, then a pattern, then the layer's class."""

    def __init__(self, config: Value, model_config: Value) -> None:
        self._online_rotations = _read_online_rotations(config["transform_config"])
        config["sparsity_config"]["format"].one_of(("dense",), "dense")
        self._by_target: dict[str, Stored] = {}
        entries: list[Value] = []
        for _, group in config["config_groups"].pairs():
            storage = or_stock(_NAME, partial(_read_storage, group, group["format"] or config["format"]))
            entries += group["targets"].items()
            self._by_target |= {target.text(): storage for target in group["targets"].items()}
        self._targets = _Targets(entries)
        self._ignored = _Targets(config["ignore"].items())
        self.may_be_an_export = "Linear" not in self._by_target and "global_compression_ratio" not in config.data
        """Whether `mixedq quantize` could have written it. That names no linear class, and lacks the library's keys."""

    def claim(self, names: tuple[str, ...]) -> Claim:
        # Stock vLLM rotates only at its linear layers, the 16-bit ones included.
        if not roles.is_head(*names):
            for targets, ignored in self._online_rotations:
                if (targets.first(names) or targets.of_class(names) == "Linear") and not ignored.first(names):
                    if is_expert(names):
                        raise CheckpointError(_ROTATED_EXPERTS)
                    return Claim(_ROTATED, is_named=not roles.is_usually_16_bit(*names))
        if self._ignored.first(names) is not None:
            return UNQUANTIZED
        target = self._targets.first(names)
        if target is None:
            by_class = self._targets.of_class(names)
            if by_class is None:
                return UNQUANTIZED
            return Claim(self._by_target[by_class], holds_without_tensors=by_class.endswith(("Embedding", "LMHead")))
        # A pattern may also match routers and norms, which the library then skips as not linear.
        is_named = not target.startswith("re:") or roles.is_head(*names) or not roles.is_usually_16_bit(*names)
        return Claim(self._by_target[target], is_named=is_named)

    def mentioned(self) -> Iterable[Stored]:
        return *self._by_target.values(), _ROTATED if self._online_rotations else None


def _read_online_rotations(transforms: Value) -> list[tuple[_Targets, _Targets]]:
    """Return the targets and the ignore list of each rotation that is not folded into a weight."""
    rotations = []
    for _, scheme in transforms["config_groups"].pairs():
        for step in scheme["apply"].items():
            # Stock vLLM cannot rotate queries and keys either.
            if step["location"].one_of(("weight_input", "weight_output", "input", "output")) in ("input", "output"):
                rotations.append((_Targets(step["targets"].items()), _Targets(step["ignore"].items())))
    return rotations


def _read_storage(group: Value, layout: Value) -> Storage | None:
    if group["output_activations"] and group["weights"]:
        raise UnrepresentableError("its outputs are quantized")
    arguments = group["weights"]
    if not arguments:
        return None
    if layout.word() in ("marlin-24", "sparse-bitmask", "sparse-24-bitmask"):
        layout.one_of(_PACKINGS)  # stock vLLM has dropped sparsity
    element = _read_element(arguments)
    # A mixed checkpoint may name one format for all its groups. These types have one packing, which stock vLLM assumes.
    has_one_packing = element in (E2M1, E2M3) and layout.word() in (*_PACKINGS, "mixed-precision")
    packing = Packing.BYTE_STREAM if has_one_packing else _PACKINGS[known_word(layout, _PACKINGS)]
    if not has_one_packing and (
        packing is Packing.BYTE_STREAM or (packing is Packing.WORDS and not element.is_integer)
    ):
        raise layout.error(f"this format does not hold {element.name} weights. The config contradicts itself.")
    block = _read_weight_block(arguments)
    scale = _read_scale(arguments, element, block[1]) or default_scale(element)
    zero_point = not arguments["symmetric"].flag(True)
    with arguments.locating_errors():
        weight = WeightScheme(element, block, scale, zero_point=zero_point, global_scale=scale is Scale.E4M3)
    specs = [
        TensorSpec("codes", ("weight" if packing is Packing.BYTES else "weight_packed",)),
        TensorSpec("scales", ("weight_scale",)),
        TensorSpec("shape", ("weight_shape",), required=False),
        TensorSpec(
            "column_groups", ("weight_g_idx",), required=arguments["actorder"].word("") in ("group", "dynamic", "true")
        ),
    ]
    if element.is_integer:
        specs.append(TensorSpec("zeros", ("weight_zero_point",), required=zero_point))
    if weight.global_scale:
        specs.append(TensorSpec("global_scale", ("weight_global_scale",)))
    input = _read_input(group["input_activations"])
    if input is not None and (input.static or input.global_scale):
        specs.append(TensorSpec("input_scale", ("input_scale" if input.static else "input_global_scale",)))
    if input is not None:
        specs.append(UNUSED_INPUT_ZEROS)
    refusal = None if group["input_activations"]["symmetric"].flag(True) else "its inputs have zero points"
    return Storage(weight, input, packing, tuple(specs), inverse_globals=True, input_refusal=refusal)


def _read_element(arguments: Value) -> Element:
    kind, bits = known_word(arguments["type"], ("int", "float"), "int"), arguments["num_bits"].integer(8)
    if element := (INTEGERS if kind == "int" else {8: E4M3, 6: E2M3, 4: E2M1}).get(bits):
        return element
    raise UnrepresentableError(f"it has a {bits}-bit {kind} type")


def _read_strategy(arguments: Value, *choices: str) -> str:
    group = arguments["group_size"].integer(0)
    return known_word(arguments["strategy"], choices, "group" if group > 0 else choices[1] if group else "tensor")


def _read_weight_block(arguments: Value) -> tuple[int, int]:
    strategy = _read_strategy(arguments, "tensor", "channel", "group", "tensor_group", "block")
    if strategy == "block":
        return read_block(arguments["block_structure"])
    if strategy in ("group", "tensor_group"):
        return 1, arguments["group_size"].integer()
    return (1 if strategy == "channel" else WHOLE), WHOLE


def _read_scale(arguments: Value, element: Element, group: int) -> Scale | None:
    if arguments["strategy"].word("") == "tensor_group":
        return Scale.E4M3
    is_microscaled = arguments["scale_dtype"].word("").endswith(("uint8", "e8m0fnu"))
    return Scale.UE8M0 if is_microscaled or (element in (E2M1, E2M3) and group == 32) else None


def _read_input(arguments: Value) -> ActivationScheme | None:
    if not arguments:
        return None
    element = _read_element(arguments)
    strategy = _read_strategy(arguments, "tensor", "token", "group", "tensor_group")
    group = arguments["group_size"].integer() if strategy.endswith("group") else WHOLE
    is_dynamic = arguments["dynamic"].word("") == "local" or arguments["dynamic"].flag()
    scale = _read_scale(arguments, element, group) or Scale.FP32
    with invalid_as_unrepresentable():
        # One dynamic scale for a whole batch would let requests change each other; each token gets its own.
        return ActivationScheme(element, group, scale, static=not is_dynamic and scale is Scale.FP32)
