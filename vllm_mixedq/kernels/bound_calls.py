"""A cache of planned kernel launches, so that a call outside a CUDA graph is neither checked nor planned again."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from torch import Tensor

from vllm_mixedq.kernels.base import GroupedOperands, Operands

BoundT = TypeVar("BoundT")

# Layers of one shape share an entry for each batch size. One takes a few kilobytes.
_MAX_CALLS = 4096
# Kernels and their plans depend on an address only through its remainder by this.
_ALIGNMENT = 16


class BoundCalls(Generic[BoundT]):
    """Bound calls, keyed by their tensors' shapes, strides, dtypes, devices and alignment. It keeps no tensor."""

    def __init__(self) -> None:
        self._calls: dict[tuple[Hashable, ...], BoundT] = {}

    def find(
        self,
        setting: Hashable,
        tensors: tuple[Tensor | None, ...],
        bind: Callable[..., BoundT | None],
        *arguments: Any,
    ) -> tuple[BoundT | None, list[int]]:
        """Return the call and the tensors' addresses. On a miss, the call is `bind(*arguments)`.

        `setting` is everything other than the tensors that the call depends on.
        """
        # A fake tensor has no address.
        if type(tensors[0]) is not Tensor:
            return None, []
        facts, addresses = [setting], []
        for tensor in tensors:
            if tensor is None:
                addresses.append(0)
                facts.append(None)
            else:
                address = tensor.data_ptr()
                addresses.append(address)
                facts += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % _ALIGNMENT
        key = tuple(facts)
        call = self._calls.get(key)
        if call is None and (call := bind(*arguments)) is not None:
            if len(self._calls) >= _MAX_CALLS:
                self._calls.pop(next(iter(self._calls)), None)
            self._calls[key] = call
        return call, addresses


def setting_of(operands: Operands | GroupedOperands) -> Hashable:
    """Return the `setting` for `BoundCalls.find`: all of the operands but their tensors."""
    weight = operands.weight
    sizes = weight.rows, weight.cols, weight.block
    num_experts = operands.routing.num_experts if isinstance(operands, GroupedOperands) else None
    return weight.scheme, sizes, num_experts, operands.input, operands.target, operands.batch_invariant, operands.config
