"""Skip the parts of a decoder layer that are already rounded, by repeating what they gave for each batch."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_mixedq.planner.model.calls import SampleBatch
from vllm_mixedq.planner.model.modules import Experts, Matrix


class _Call(NamedTuple):
    result: Any
    num_states: int
    """How many of the stream's states its norms showed."""


class Replay:
    """Keeps the results of a layer's children, such as its attention, and of its experts."""

    def __init__(self, layer: nn.Module, layer_idx: int, batches: Sequence[SampleBatch]) -> None:
        # A child that writes to a mapping for later layers has to run.
        children = () if batches[0].shares_a_mapping(layer_idx) else layer.children()
        self._matrices = {child: {m for m in child.modules() if isinstance(m, Matrix)} for child in children}
        self._max_values = batches[0].hidden.numel()
        self._calls: dict[tuple[nn.Module, int], list[_Call]] = {}
        self.expert_outputs: dict[Experts, Sequence[Tensor]] = {}
        """For experts that are rounded, their output for each batch."""

    @contextlib.contextmanager
    def running(self, number: int, pending: Collection[Matrix], states: list[Tensor]) -> Iterator[None]:
        """Run a batch. The matrices `pending` are still to be rounded, and with none, this is the batch's last run."""
        forwards: dict[nn.Module, Callable[..., Any]] = {
            module: functools.partial(_copy_of, outputs[number]) for module, outputs in self.expert_outputs.items()
        }
        for child, matrices in self._matrices.items():
            if matrices and matrices.isdisjoint(pending) and child not in forwards:
                calls = self._calls.setdefault((child, number), []) if pending else self._calls.pop((child, number), [])
                forwards[child] = self._repeating(child.forward, calls, states, keeps=bool(pending))
        for module, forward in forwards.items():
            module.forward = forward
        try:
            yield
        finally:
            for module in forwards:
                del module.forward

    def _repeating(
        self, forward: Callable[..., Any], calls: list[_Call], states: list[Tensor], *, keeps: bool
    ) -> Callable[..., Any]:
        count = 0

        def repeat(*args: Any, **kwargs: Any) -> Any:
            nonlocal count
            count, before = count + 1, len(states)
            if count <= len(calls):
                states.extend(states[-1:] * calls[count - 1].num_states)
                return _copy_of(calls[count - 1].result)
            result = forward(*args, **kwargs)
            size = sum(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
            if keeps and count == len(calls) + 1 and size <= self._max_values:
                calls.append(_Call(_copy_of(result), len(states) - before))
            return result

        return repeat


def _copy_of(result: Any, /, *_: Any, **__: Any) -> Any:
    # The layer may change a result in place.
    return tree_map_only(Tensor, Tensor.clone, result)
