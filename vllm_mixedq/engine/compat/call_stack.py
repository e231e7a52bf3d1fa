"""Reads what vLLM holds further up the call stack, and does not pass to a quantization config."""

import inspect
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any


def frames() -> Iterator[FrameType]:
    """Yield the frames of the call stack, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def locals_of_callers(*, functions: Collection[str], having: Collection[str]) -> Iterator[dict[str, Any]]:
    """Yield the local variables of each running call of one of `functions` that has all the variables `having`."""
    for frame in frames():
        if frame.f_code.co_name in functions and all(name in frame.f_locals for name in having):
            yield frame.f_locals


def is_tp_disabled(layer: object) -> bool:
    """Say whether every rank holds all of a layer. A linear layer records that only once it has its method."""
    if hasattr(layer, "disable_tp"):
        return bool(layer.disable_tp)
    constructors = locals_of_callers(functions=("__init__",), having=("self", "disable_tp"))
    return any(one["disable_tp"] for one in constructors if one["self"] is layer)
