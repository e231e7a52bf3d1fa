"""The compressed-tensors format, which llm-compressor writes."""

from collections.abc import Iterable
from dataclasses import replace

from vllm_mixedq.errors import CheckpointError
from vllm_mixedq.recipes import roles
from vllm_mixedq.recipes.formats.base import UNQUANTIZED, Claim, Reader
from vllm_mixedq.recipes.patterns import NameSet, Pattern
from vllm_mixedq.recipes.scheme_values import read_bits, read_block
from vllm_mixedq.recipes.storage import Packing, Slot, Storage
from vllm_mixedq.recipes.values import Value
from vllm_mixedq.schemes.elements import E2M1, E4M3, Element, Scale
from vllm_mixedq.schemes.names import default_scale
from vllm_mixedq.schemes.schema import WHOLE, InputScheme, WeightScheme

_PACKINGS = {
    **dict.fromkeys(("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized"), Packing.BYTES),
    **dict.fromkeys(("nvfp4-pack-quantized", "mxfp4-pack-quantized"), Packing.NIBBLES),
    "pack-quantized": Packing.WORDS,
}


class _Targets:
    """Exact names and `re:` patterns. A name does not cover its children, and there are no globs."""

    def __init__(self, entries: list[Value]) -> None:
        self._exact = {entry.text() for entry in entries}
        # The library tries patterns in alphabetical order.
        places = {entry.text(): entry.where for entry in entries if entry.text().startswith("re:")}
        self._sorted = sorted(places)
        self._patterns = NameSet()
        for number, text in enumerate(self._sorted):
            self._patterns.add_pattern(number, Pattern(text[3:], places[text], CheckpointError))

    def first(self, names: tuple[str, ...]) -> str | None:
        if exact := [name for name in names if name in self._exact]:
            return exact[0]
        found = self._patterns.find(names)
        return self._sorted[min(found)] if found else None


class CompressedTensorsReader(Reader):
    def __init__(self, config: Value, model_config: Value) -> None:
        if config["transform_config"].data:
            raise config["transform_config"].error("stored transforms are not supported. Use a plain checkpoint.")
        config["sparsity_config"]["format"].one_of(("dense",), "dense")
        self._by_target: dict[str, Storage | None] = {}
        entries: list[Value] = []
        for _, group in config["config_groups"].pairs():
            storage = _read_storage(group, group["format"] or config["format"])
            entries += group["targets"].items()
            self._by_target |= {target.text(): storage for target in group["targets"].items()}
        self._targets = _Targets(entries)
        self._ignored = _Targets(config["ignore"].items())

    def claim(self, names: tuple[str, ...]) -> Claim:
        if self._ignored.first(names) is not None:
            return UNQUANTIZED
        target = self._targets.first(names)
        if target is None:
            return Claim(self._by_target.get("Linear"))
        # A pattern may also match routers and norms, which the library then skips as not linear.
        is_named = not target.startswith("re:") or roles.is_head(*names) or not roles.is_usually_16_bit(*names)
        return Claim(self._by_target[target], is_named)

    def storages(self) -> Iterable[Storage]:
        return filter(None, self._by_target.values())


def _read_storage(group: Value, layout: Value) -> Storage | None:
    if group["output_activations"] and group["weights"]:
        raise group["output_activations"].error("quantized outputs are not supported. Use a plain checkpoint.")
    arguments = group["weights"]
    if not arguments:
        return None
    packing = _PACKINGS[layout.one_of(_PACKINGS)]
    element = _read_element(arguments)
    if packing is (Packing.BYTES if element == E2M1 else Packing.NIBBLES) or (
        packing is Packing.WORDS and not element.is_integer
    ):
        raise layout.error(f"this format does not hold {element.name} weights. The config contradicts itself.")
    block = _read_weight_block(arguments)
    scale = _read_scale(arguments, element, block[1]) or default_scale(element)
    zero_point = not arguments["symmetric"].flag(True)
    with arguments.blamed():
        weight = WeightScheme(element, block, scale, zero_point, global_scale=scale is Scale.E4M3)
    slots = [
        Slot("codes", ("weight" if packing is Packing.BYTES else "weight_packed",)),
        Slot("scales", ("weight_scale",)),
        Slot("shape", ("weight_shape",), required=False),
        Slot("column_groups", ("weight_g_idx",), required=arguments["actorder"].word("") in ("group", "true")),
    ]
    if element.is_integer:
        slots.append(Slot("zeros", ("weight_zero_point",), required=zero_point))
    if weight.global_scale:
        slots.append(Slot("global_scale", ("weight_global_scale",)))
    input = _read_input(group["input_activations"])
    if input is not None and (input.static or input.global_scale):
        slots.append(Slot("input_scale", ("input_scale" if input.static else "input_global_scale",)))
    storage = Storage(weight, input, packing, tuple(slots), inverse_globals=True)
    if not group["input_activations"]["symmetric"].flag(True):
        unused = Slot("unused", ("input_zero_point",), required=False)
        return replace(storage, slots=(*slots, unused), input_refusal="its inputs have zero points")
    return storage


def _read_element(arguments: Value) -> Element:
    if arguments["type"].one_of(("int", "float"), "int") == "int":
        return read_bits(arguments["num_bits"])
    return E4M3 if arguments["num_bits"].one_of(("4", "8"), "8") == "8" else E2M1


def _read_strategy(arguments: Value, *choices: str) -> str:
    group = arguments["group_size"].integer(0)
    return arguments["strategy"].one_of(choices, "group" if group > 0 else choices[1] if group else "tensor")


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
    return Scale.UE8M0 if is_microscaled or (element == E2M1 and group == 32) else None


def _read_input(arguments: Value) -> InputScheme | None:
    if not arguments:
        return None
    element = _read_element(arguments)
    strategy = _read_strategy(arguments, "tensor", "token", "group", "tensor_group")
    group = arguments["group_size"].integer() if strategy.endswith("group") else WHOLE
    is_dynamic = arguments["dynamic"].word("") == "local" or arguments["dynamic"].flag()
    scale = _read_scale(arguments, element, group) or Scale.FP32
    with arguments.blamed():
        # One dynamic scale for a whole batch would let requests change each other; each token gets its own.
        return InputScheme(element, group, scale, static=not is_dynamic and scale is Scale.FP32)
