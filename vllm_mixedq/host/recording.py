"""Records the native calls and torch ops of a function, to run them again with none of the Python between them."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from vllm_mixedq.host.native_layers import ENTRY_POINTS
from vllm_mixedq.kernels.cpu.library import failure, shared_library

_ALLOCATIONS = {f"aten::{name}" for name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")}
_VARIES_BY_STEP = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


@dataclass
class Recording:
    """Calls whose operands keep their addresses. Each returns None or a native status."""

    calls: list[Callable[[], int | None]] = field(default_factory=list)
    buffers: list[Tensor] = field(default_factory=list)
    """The memory of every intermediate result, as bytes."""
    native_calls: Counter[str] = field(default_factory=Counter)
    obstacle: str | None = None
    """Why replaying it would be wrong, if that is known."""

    def replay(self) -> None:
        for call in self.calls:
            if status := call():
                raise failure(status)

    def poison(self) -> None:
        """Fill the intermediate results with NaN, which stays in any whose writer was not recorded."""
        for buffer in self.buffers:
            buffer.fill_(0xFF)


def record(function: Callable[[], Any], pool: list[Tensor], headroom: int = 1) -> tuple[Any, Recording]:
    """Run `function`, and return its result, which each replay overwrites, and the recording.

    Recordings that never run at once can share a `pool` of buffers. A buffer that is added to it is `headroom` times
    the size needed now. The caller keeps alive all other memory that native calls use.
    """
    recorder = _Recorder(pool, headroom)
    library = shared_library()
    with ExitStack() as stack:
        for owner, name in [(library, "multiply"), *((library.opened, name) for name in ENTRY_POINTS)]:
            stack.enter_context(recorder.watching(owner, name))
        with recorder:
            return function(), recorder.recording


class _Recorder(TorchDispatchMode):
    def __init__(self, pool: list[Tensor], headroom: int) -> None:
        super().__init__()
        self.recording = Recording()
        self._pool, self._headroom = pool, headroom
        self._is_inside_op = False

    @contextmanager
    def watching(self, owner: object, name: str) -> Iterator[None]:
        """Record the calls of a native function, which torch's dispatcher does not see."""
        native = getattr(owner, name)

        def record_and_call(*arguments: object) -> int:
            if not self._is_inside_op:
                self.recording.calls.append(partial(native, *arguments))
                self.recording.native_calls[name] += 1
            return native(*arguments)

        setattr(owner, name, record_and_call)
        try:
            yield
        finally:
            setattr(owner, name, native)

    def __torch_dispatch__(self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **(kwargs or {}))
        self._is_inside_op = True
        try:
            result = call()
        finally:
            self._is_inside_op = False
        if op is torch.ops.aten.promote_types.default:
            return result
        outputs, structure = tree_flatten(result)
        self.recording.obstacle = self.recording.obstacle or self._obstacle_in(op, call, outputs)
        if self.recording.obstacle:
            return result
        operands = {_memory_of(one) for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor)}
        fresh = {
            index: self._pooled(output)
            for index, output in enumerate(outputs)
            if output is not None and _memory_of(output) not in operands
        }
        is_view = op.namespace == "aten" and not fresh and not op._schema.is_mutable
        if op is torch.ops.aten.to.dtype and fresh:
            self.recording.calls.append(partial(_convert_into, args[0], fresh[0]))
        elif not is_view and op._schema.name not in _ALLOCATIONS:
            self.recording.calls.append(partial(_run_into, call, fresh))
        return tree_unflatten([fresh.get(index, output) for index, output in enumerate(outputs)], structure)

    def _obstacle_in(self, op: OpOverload, call: partial[Any], outputs: list[Any]) -> str | None:
        if _VARIES_BY_STEP.intersection(op.tags) or not all(one is None or type(one) is Tensor for one in outputs):
            return f"what follows {op} can vary from step to step"
        if not all(one is None or (one.is_cpu and one.layout == torch.strided) for one in outputs):
            return f"{op} returns a tensor that is not in plain memory"
        if op._schema.is_mutable:
            own = {_memory_of(buffer) for buffer in self.recording.buffers}
            for parameter, value in itertools.zip_longest(op._schema.arguments, call.args):
                if parameter.alias_info and parameter.alias_info.is_write:
                    written = tree_leaves(call.keywords.get(parameter.name, value))
                    if any(one is not None and _memory_of(one) not in own for one in written):
                        return f"{op} changes a tensor that outlives the step"
        return None

    def _pooled(self, tensor: Tensor) -> Tensor:
        """Return a copy of a tensor, with the same strides, in the pool's next buffer."""
        index, size = len(self.recording.buffers), tensor.untyped_storage().nbytes()
        if index == len(self._pool) or len(self._pool[index]) < size:
            self._pool[index : index + 1] = [torch.empty(size * self._headroom, dtype=torch.uint8)]
        self.recording.buffers.append(self._pool[index][:size])
        memory = self._pool[index].untyped_storage()
        return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride()).copy_(tensor)


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _run_into(call: Callable[[], Any], targets: dict[int, Tensor]) -> None:
    """Run an op, and copy its new outputs to where later calls read them."""
    result = call()
    outputs = (result,) if type(result) is Tensor else tree_leaves(result)
    for index, target in targets.items():
        target.copy_(outputs[index])


def _convert_into(source: Tensor, target: Tensor) -> None:
    target.copy_(source)
