"""Repeat planned launches on other tensors of the same layout, straight through the compiled kernels' launchers.

Planning takes several times as long as a launch, and so does the JIT's search for the binary. Both are done once.
"""

import copy
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vllm_mixedq.kernels.triton.launch.runner import TritonLaunch
from vllm_mixedq.schemes.schema import ceil_div

_TEMPORARY_ALIGNMENT = 256
# A launcher takes the grid's three sizes, and then the stream.
_STREAM_POSITION = 3


class _Step(NamedTuple):
    """One compiled launch, with gaps in its arguments for the addresses."""

    launcher: Any
    arguments: list[Any]
    pointers: list[tuple[int, int]]
    """Each is a position in `arguments`, and the slot of its address."""
    descriptors: list[tuple[int, int, dict[str, Any]]]
    """The same, with a TMA descriptor's other fields."""
    kernel: Any
    """Triton unloads a kernel that nothing refers to."""


class Replay:
    """Compiled launches that can be repeated on other tensors.

    Tensors that are not `given` are temporaries, and share one allocation. Tensors are told apart by their
    addresses, since a plan may view one as another type: see `are_distinct`.
    """

    def __init__(self, launches: Sequence[TritonLaunch], given: Sequence[Tensor | None]) -> None:
        x = given[0]
        assert x is not None
        driver = triton.runtime.driver.active
        self._current_device, self._current_stream = driver.get_current_device, driver.get_current_stream
        self._device = x.get_device()
        slots = {tensor.data_ptr(): slot for slot, tensor in enumerate(given) if tensor is not None}
        self._offsets: list[int] = []
        workspace_bytes = 0

        def slot_of(tensor: Tensor) -> int:
            nonlocal workspace_bytes
            if (address := tensor.data_ptr()) not in slots:
                slots[address] = len(given) + len(self._offsets)
                self._offsets.append(workspace_bytes)
                workspace_bytes += ceil_div(tensor.nbytes, _TEMPORARY_ALIGNMENT) * _TEMPORARY_ALIGNMENT
            return slots[address]

        self._steps = []
        for function, grid, named in launches:
            with torch.cuda.device(self._device):
                kernel = function.run(grid=grid, warmup=True, **named)
                # This loads the binary, and so sets `kernel.function`.
                launcher = kernel.run
            # The three Nones turn off Triton's launch hooks.
            arguments = [*(*grid, 1, 1)[:3], None, kernel.function, kernel.packed_metadata, None, None, None]
            step = _Step(launcher, arguments, [], [], kernel)
            for name in function.arg_names:
                value = named[name]
                if type(value) is TensorDescriptor:
                    step.descriptors.append((len(arguments), slot_of(value.base), vars(value) | {"base": None}))
                    value = None
                elif isinstance(value, Tensor):
                    step.pointers.append((len(arguments), slot_of(value)))
                    value = None
                arguments.append(value)
            self._steps.append(step)
        self._workspace_length = workspace_bytes // x.itemsize

    def without(self, function: Any) -> "Replay":
        """Return the same launches but for those of one Triton function."""
        rest = copy.copy(self)
        rest._steps = [step for step in self._steps if step.kernel.src.fn is not function]
        return rest

    def __call__(self, x: Tensor, addresses: list[int]) -> None:
        """Run the launches, with `addresses` in the place of `given`. `x` is the first of their tensors."""
        if self._current_device() != self._device:
            with torch.cuda.device(self._device):
                return self(x, addresses)
        if self._offsets:
            workspace = x.new_empty(self._workspace_length)
            addresses = [*addresses, *map(workspace.data_ptr().__add__, self._offsets)]
        stream = self._current_stream(self._device)
        for launcher, template, pointers, descriptors, _ in self._steps:
            arguments = template.copy()
            arguments[_STREAM_POSITION] = stream
            for position, slot in pointers:
                arguments[position] = addresses[slot]
            for position, slot, fields in descriptors:
                # The constructor would only repeat the plan's checks, and a launcher wants only the base's address.
                arguments[position] = descriptor = object.__new__(TensorDescriptor)
                descriptor.__dict__ = {**fields, "base": SimpleNamespace(data_ptr=addresses[slot].__int__)}
            launcher(*arguments)
        return None


def are_distinct(tensors: Sequence[Tensor | None]) -> bool:
    """Return whether no two of the tensors start at one address."""
    addresses = [tensor.data_ptr() for tensor in tensors if tensor is not None]
    return len(set(addresses)) == len(addresses)
