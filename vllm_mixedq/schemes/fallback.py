"""Which (weight, input) pairs a target runs natively, and what is tried when it does not.

All of this is a pure function of scheme and target. Shape plays no part: kernels take ragged edges.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from vllm_mixedq.errors import RecipeError
from vllm_mixedq.schemes.elements import E2M1, E4M3, INT4, INT8, Scale
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import FP8_TOKEN, INT8_TOKEN, MXFP8_INPUT, ActivationScheme, Preset, WeightScheme
from vllm_mixedq.schemes.targets import CPU, Target

_FIRST_FP8_SM = 89
_FIRST_BLOCK_SCALED_SM = 100
_SLOW_INT8_SMS = range(103, 110)
_FIRST_SM_WITHOUT_INT4 = 90


class FallbackKind(Enum):
    """What a fallback gave up."""

    WEIGHT = auto()
    INPUT = auto()
    KERNEL = auto()
    HADAMARD = auto()
    PROMOTION = auto()
    """A shard's own scheme or kernel, for that of a more precise shard in the same fused layer."""


class Fallback(NamedTuple):
    """One thing that was asked for and not given. Its `str` is what `explain` and the load summary show."""

    kind: FallbackKind
    asked: str
    reason: str

    def __str__(self) -> str:
        prefix = "kernel " if self.kind is FallbackKind.KERNEL else ""
        return f"{prefix}{self.asked}: {self.reason}"


def why_not_native(weight: WeightScheme, input: ActivationScheme | None, target: Target) -> str | None:
    """Return why the target does not multiply this pair natively, or None if it does."""
    if input is None:
        return None
    if lacking := _why_no_activation_type(input, target):
        return lacking
    if not _multiplies_exactly(weight, input):
        return f"no kernel pairs it with {name_of(weight)} weights"
    return None


def built_in_chain(
    weight: WeightScheme, input: ActivationScheme | None, target: Target
) -> list[ActivationScheme | None]:
    """Return the inputs to try in order, starting with the one asked for."""
    if input is None:
        return [None]
    steps: list[ActivationScheme]
    if input.element == INT8:
        steps = [FP8_TOKEN]
    elif input.element == INT4:
        steps = [INT8_TOKEN, FP8_TOKEN]
    elif input.element == E2M1:
        steps = [FP8_TOKEN, INT8_TOKEN]
    elif input.element != E4M3 or input == MXFP8_INPUT:
        steps = [FP8_TOKEN]
    else:
        steps = [INT8_TOKEN] if weight.element.is_integer and target != CPU else []
    return [input, *steps, None]


def choose_input(
    weight: WeightScheme, chain: Sequence[ActivationScheme | None], target: Target
) -> tuple[ActivationScheme | None, list[Fallback]]:
    """Return the chain's first native activation scheme, and the fallbacks taken to reach it."""
    steps: list[Fallback] = []
    for input in chain:
        reason = why_not_native(weight, input, target)
        if reason is None:
            return input, steps
        steps.append(Fallback(FallbackKind.INPUT, name_of(input), reason))
    raise RecipeError(
        f"no input of the chain runs on {target.label} ({'; '.join(map(str, steps))}). End the chain with `none`."
    )


def choose_weight(
    chain: Sequence[WeightScheme | Preset | None], target: Target
) -> tuple[WeightScheme | Preset | None, list[Fallback]]:
    """Return the chain's first entry whose types the target has. The last always runs, decoded to 16 bits."""
    steps: list[Fallback] = []
    for entry in chain[:-1]:
        if isinstance(entry, Preset):
            name, reason = entry.name, _why_preset_is_not_native(entry, target)
        else:
            name, reason = name_of(entry), _why_no_weight_type(entry, target)
        if reason is None:
            return entry, steps
        steps.append(Fallback(FallbackKind.WEIGHT, name, reason))
    return chain[-1], steps


def _why_preset_is_not_native(preset: Preset, target: Target) -> str | None:
    if preset.weight is None:
        return None
    return _why_no_weight_type(preset.weight, target) or why_not_native(preset.weight, preset.input, target)


def _why_no_activation_type(input: ActivationScheme, target: Target) -> str | None:
    if input.element == INT8:
        if target.sm in _SLOW_INT8_SMS:
            return f"{target.label} runs INT8 slowly"
        return None if target.sm or target == CPU else _lacks(target, "INT8")
    if input.element == INT4:
        return None if 0 < target.sm < _FIRST_SM_WITHOUT_INT4 else _lacks(target, "INT4")
    if input.element == E2M1:
        return None if target.sm >= _FIRST_BLOCK_SCALED_SM else _lacks(target, "FP4")
    if input.element != E4M3:
        return f"no kernel takes {input.element.name} inputs"
    if input == MXFP8_INPUT:
        return None if target.sm >= _FIRST_BLOCK_SCALED_SM else _lacks(target, "MXFP8")
    return None if target.sm >= _FIRST_FP8_SM else _lacks(target, "FP8")


def _why_no_weight_type(weight: WeightScheme | None, target: Target) -> str | None:
    if weight is None or weight.element.is_integer:
        return None
    if weight.element.bits < 8:
        return None if target.sm >= _FIRST_BLOCK_SCALED_SM else _lacks(target, f"FP{weight.element.bits}")
    if weight.scale is Scale.UE8M0 and weight.block == (1, 32):
        return None if target.sm >= _FIRST_BLOCK_SCALED_SM else _lacks(target, "MXFP8")
    return None if target.sm >= _FIRST_FP8_SM or target == CPU else _lacks(target, "FP8")


def _multiplies_exactly(weight: WeightScheme, input: ActivationScheme) -> bool:
    """Say whether every value of the weight is exact in the type that the tensor cores multiply."""
    element = weight.element
    if input.element == INT4:
        return element.is_integer and element.bits <= 4
    if input.element == INT8:
        return element.is_integer or element == E2M1  # twice an FP4 value is a whole number
    # e4m3 holds the whole numbers up to 16.
    return not element.is_integer or element.bits + weight.zero_point <= 5


def _lacks(target: Target, number_type: str) -> str:
    if target.sm:
        return f"{target.label} has no {number_type} tensor cores"
    return f"{target.label} has no {number_type} arithmetic"
