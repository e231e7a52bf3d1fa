"""Schemes as compressed-tensors spells them. `compressed_tensors.py` reads them back."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from vllm_mixedq.checkpoints.formats.compressed_tensors_targets import Names, is_expert_projection, targets_by_group
from vllm_mixedq.schemes.elements import E4M3, INT8, Element, Scale
from vllm_mixedq.schemes.named import NAMED_SCHEMES
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import WHOLE, ActivationScheme, WeightScheme

KV_CACHE_SCHEME = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "tensor", "dynamic": False}

_FORMAT_VERSION = "0.20.1"
_NAMED_FORMATS = {
    named.weight: named.compressed_tensors_format for named in NAMED_SCHEMES if named.compressed_tensors_format
}
_NAMED_ACTIVATIONS = [named.activations for named in NAMED_SCHEMES if named.compressed_tensors_format]
_SCALE_DTYPES = {Scale.UE8M0: "torch.uint8", Scale.E4M3: "torch.float8_e4m3fn"}


class ExportedModule(NamedTuple):
    """A module of the checkpoint that is being written."""

    name: str
    weight: WeightScheme | None
    input: ActivationScheme | None
    cols: int
    other_names: tuple[str, ...] = ()
    """What Transformers calls it, if not `name`."""


class _Group(NamedTuple):
    """What the modules of one config group have in common."""

    weight: WeightScheme
    input: ActivationScheme | None
    has_ragged_edge: bool
    is_experts: bool


def why_not_exportable(weight: WeightScheme | None, input: ActivationScheme | None) -> str | None:
    """Return why compressed-tensors cannot hold this pair of schemes, or None if it can."""
    if weight is None:
        return None
    if weight.hadamard:
        return "its Hadamard rotation is applied at load, and is not stored"
    if weight not in _NAMED_FORMATS:
        height, width = weight.block
        if weight.element != E4M3 and not weight.element.is_integer:
            named = " or ".join(name_of(other) for other in _NAMED_FORMATS if other.element == weight.element)
            return f"it holds {weight.element.name} weights " + (f"only as {named}" if named else "in no form")
        if weight.scale is not Scale.FP32 and not (weight.element.is_integer and weight.scale is Scale.HALF):
            return f"it has no {weight.scale.value} scales for such a weight"
        if height != 1 and (weight.zero_point or (height == WHOLE) != (width == WHOLE)):
            return "it has no blocks of that shape" + (" with zero points" if weight.zero_point else "")
    if input is not None and input not in _NAMED_ACTIVATIONS:
        is_known = input.element == E4M3 or input.element.is_integer
        if not is_known or input.scale is not Scale.FP32:
            return f"it has no {name_of(input)} inputs"
    return None


def format_of(weight: WeightScheme, input: ActivationScheme | None) -> str:
    """Return the `format` of the config group that holds this pair."""
    if weight in _NAMED_FORMATS:
        return _NAMED_FORMATS[weight]
    if not weight.element.is_integer:
        return "float-quantized"
    is_w8a8 = input is not None and input.element == weight.element == INT8 and weight.block[1] == WHOLE
    return "int-quantized" if is_w8a8 and not weight.zero_point else "pack-quantized"


def is_ragged(scheme: WeightScheme | ActivationScheme, cols: int) -> bool:
    """Say whether the scheme's last group along K is a partial one."""
    width = scheme.block[1] if isinstance(scheme, WeightScheme) else scheme.group
    return width != WHOLE and cols % width != 0


def quantization_config(entries: Iterable[ExportedModule], kv_cache_scheme: dict[str, Any] | None) -> dict[str, Any]:
    """Return the `quantization_config` of a checkpoint that has these modules."""
    modules: dict[_Group | None, list[Names]] = defaultdict(list)
    for name, weight, input, cols, other_names in entries:
        group = None
        if weight is not None:
            plain = replace(weight, scale=Scale.HALF) if weight.element.is_integer else weight
            group = _Group(plain, input, is_ragged(weight, cols), is_expert_projection(name))
        modules[group].append((name, *other_names))
    targets = targets_by_group(modules)
    config_groups = {
        f"group_{number}": {
            "targets": targets[group],
            "format": format_of(group.weight, group.input),
            "weights": _weight_arguments(group.weight, group.has_ragged_edge),
            "input_activations": _input_arguments(group.input),
            "output_activations": None,
        }
        for number, group in enumerate(filter(None, modules))
    }
    formats = {str(group["format"]) for group in config_groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "version": _FORMAT_VERSION,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": config_groups,
        "ignore": targets.get(None, []),
        "kv_cache_scheme": kv_cache_scheme,
    }


def _common_arguments(element: Element, scale: Scale) -> dict[str, Any]:
    arguments = {"type": "int" if element.is_integer else "float", "num_bits": element.bits, "symmetric": True}
    return arguments | ({"scale_dtype": _SCALE_DTYPES[scale]} if scale in _SCALE_DTYPES else {})


def _weight_arguments(weight: WeightScheme, has_ragged_edge: bool) -> dict[str, Any]:
    arguments = _common_arguments(weight.element, weight.scale) | {"symmetric": not weight.zero_point, "dynamic": False}
    height, width = weight.block
    if width == WHOLE:
        return arguments | {"strategy": "channel" if height == 1 else "tensor"}
    # The library refuses a ragged group, and takes the same thing as a block one row tall.
    if height != 1 or (has_ragged_edge and not weight.zero_point and weight not in _NAMED_FORMATS):
        return arguments | {"strategy": "block", "block_structure": [height, width]}
    return arguments | {"strategy": "tensor_group" if weight.global_scale else "group", "group_size": width}


def _input_arguments(input: ActivationScheme | None) -> dict[str, Any] | None:
    if input is None:
        return None
    arguments = _common_arguments(input.element, input.scale) | {"dynamic": not input.static}
    if input.group == WHOLE:
        return arguments | {"strategy": "tensor" if input.static else "token"}
    if input.global_scale:
        return arguments | {"strategy": "tensor_group", "group_size": input.group, "dynamic": "local"}
    return arguments | {"strategy": "group", "group_size": input.group}
