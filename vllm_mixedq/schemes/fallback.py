"""Which (weight, input) pairs a target runs natively, and what is tried when it does not.

All of this is a pure function of scheme and target. Shape plays no part: kernels take ragged edges.
"""

from collections.abc import Sequence

from vllm_mixedq.errors import RecipeError
from vllm_mixedq.schemes.elements import E2M1, E4M3, INT4, INT8, Scale
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import FP8_TOKEN, INT8_TOKEN, MXFP8_INPUT, InputScheme, WeightScheme
from vllm_mixedq.schemes.targets import CPU, Target

_FIRST_FP8_SM = 89
_FIRST_BLOCK_SCALED_SM = 100
_SLOW_INT8_SMS = range(103, 110)
_FIRST_SM_WITHOUT_INT4 = 90


def why_not_native(weight: WeightScheme, input: InputScheme | None, target: Target) -> str | None:
    """Return why the target does not multiply this pair natively, or None if it does."""
    if input is None:
        return None
    if lacking := _why_input_type_is_lacking(input, target):
        return lacking
    if not _multiplies_exactly(weight, input):
        return f"no kernel pairs it with {name_of(weight)} weights"
    return None


def built_in_chain(weight: WeightScheme, input: InputScheme | None, target: Target) -> list[InputScheme | None]:
    """Return the inputs to try in order, starting with the one asked for."""
    if input is None:
        return [None]
    steps: list[InputScheme]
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
    weight: WeightScheme, chain: Sequence[InputScheme | None], target: Target
) -> tuple[InputScheme | None, list[str]]:
    """Return the chain's first native input, and the reason for each step taken."""
    reasons: list[str] = []
    for input in chain:
        reason = why_not_native(weight, input, target)
        if reason is None:
            return input, reasons
        reasons.append(f"{name_of(input)}: {reason}")
    raise RecipeError(
        f"no input of the chain runs on {target.label} ({'; '.join(reasons)}). End the chain with `none`."
    )


def choose_weight(chain: Sequence[WeightScheme | None], target: Target) -> tuple[WeightScheme | None, list[str]]:
    """Return the chain's first weight whose type the target has. The last always runs, decoded to 16 bits."""
    reasons: list[str] = []
    for weight in chain[:-1]:
        reason = _why_weight_type_is_lacking(weight, target)
        if reason is None:
            return weight, reasons
        reasons.append(f"{name_of(weight)}: {reason}")
    return chain[-1], reasons


def _why_input_type_is_lacking(input: InputScheme, target: Target) -> str | None:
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


def _why_weight_type_is_lacking(weight: WeightScheme | None, target: Target) -> str | None:
    if weight is None or weight.element.is_integer:
        return None
    if weight.element.bits < 8:
        return None if target.sm >= _FIRST_BLOCK_SCALED_SM else _lacks(target, f"FP{weight.element.bits}")
    if weight.scale is Scale.UE8M0 and weight.block == (1, 32):
        return None if target.sm >= _FIRST_BLOCK_SCALED_SM else _lacks(target, "MXFP8")
    return None if target.sm >= _FIRST_FP8_SM or target == CPU else _lacks(target, "FP8")


def _multiplies_exactly(weight: WeightScheme, input: InputScheme) -> bool:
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
