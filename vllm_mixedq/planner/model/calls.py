"""What a model passes to each of its decoder layers, recorded so that a layer can be run alone.

The model's own forward runs with a stand-in for each layer. That shows each layer's masks and positions, and the two
ways in which one layer hands state to later ones: a further result, or a mapping that they all get.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from vllm_mixedq.errors import MixedqError
from vllm_mixedq.utils.formatting import cause_of

Call = tuple[tuple[Any, ...], dict[str, Any]]
State = dict[str, Any]
"""What earlier layers have handed on, as nested tensors."""

_MAX_RESULTS = 4
_PROBE_SHAPE = (1, 3)


class UntraceableError(Exception):
    """The model does more between its layers than can be recorded. The message says what."""


@dataclass
class SampleBatch:
    """Calibration samples on their way through the decoder layers."""

    tokens: Tensor
    hidden: Tensor
    """`[samples, tokens, ...]`. It starts as the first layer's input."""
    calls: list[Call | None]
    """What else the model passes to each layer. It is None for a layer that text does not pass through."""
    state: State = field(default_factory=dict)

    def sharing_with(self, other: "SampleBatch") -> "SampleBatch":
        """Return the batch with the other's tensors in place of its equal ones. A mask can outweigh the stream."""
        shared: dict[tuple[int, int], Tensor] = {}

        def choose(own: Any, others: Any) -> Any:
            if not (isinstance(own, Tensor) and isinstance(others, Tensor)):
                return own
            if (pair := (id(own), id(others))) not in shared:
                shared[pair] = others if own.dtype == others.dtype and own.equal(others) else own
            return shared[pair]

        return replace(self, calls=tree_map(choose, self.calls, other.calls))

    def shares_a_mapping(self, layer_idx: int) -> bool:
        """Say whether a layer is passed a mapping that it may write to, for later layers."""
        args, kwargs = self.calls[layer_idx] or ((), {})
        return any(isinstance(value, _SharedMapping) for value in (*args, *kwargs.values()))


@dataclass(frozen=True)
class _Result:
    """Stands for one of a layer's further results."""

    name: str


@dataclass(frozen=True)
class _SharedMapping:
    """Stands for a mapping that layers write to and read from."""

    name: str
    empty: Any


class _Recorded(Exception):
    """Ends the model's forward once its last layer has been called."""


class LayerCalls:
    """Records and replays the calls of one model's layers. `network` gives a result for each token."""

    def __init__(self, network: Any, layers: Sequence[nn.Module]) -> None:
        self._network, self._layers = network, layers
        self._num_results = 0
        """The length of the tuple that a layer returns, or 0 if it returns a tensor."""
        self._token_axes: tuple[int, int] | None = None
        """The axes of samples and of tokens in the hidden states."""
        self._last_readers: dict[str, int] = {}

    def start(self, tokens: Tensor) -> SampleBatch:
        """Embed `[samples, tokens]` ids, and record each layer's arguments."""
        axes = self._probe(tokens.device)
        hidden, calls, _ = self._record(tokens, stops_early=True)
        return SampleBatch(tokens, hidden.movedim(axes, (0, 1)), calls)

    def advance(self, layer_idx: int, batch: SampleBatch, device: torch.device) -> SampleBatch:
        """Return the batch after one layer, which is on `device`. `batch` is not changed."""
        call, hidden = batch.calls[layer_idx], batch.hidden.to(device)
        if call is None:
            return replace(batch, hidden=hidden)
        axes, state = self._probe(device), tree_map_only(Tensor, lambda tensor: tensor.to(device), batch.state)
        mappings: dict[str, Any] = {}

        def real(value: Any) -> Any:
            if isinstance(value, _SharedMapping):
                mappings[value.name] = copy.copy(value.empty)
                mappings[value.name].update(state.get(value.name, ()))
                return mappings[value.name]
            if isinstance(value, _Result):
                return state.get(value.name)
            return value if device == batch.tokens.device else tree_map_only(Tensor, lambda t: t.to(device), value)

        args, kwargs = _mapped(real, call)
        results = self._layers[layer_idx](hidden.movedim((0, 1), axes).contiguous(), *args, **kwargs)
        hidden, *further = [results] if isinstance(results, Tensor) else results
        state |= {_result(layer_idx, position).name: value for position, value in enumerate(further, 1)}
        state |= {name: dict(mapping) for name, mapping in mappings.items()}
        state = {name: value for name, value in state.items() if self._last_readers.get(name, 0) > layer_idx}
        return replace(batch, hidden=hidden.movedim(axes, (0, 1)), state=state)

    def finish(self, hidden: Tensor) -> Tensor:
        """Return the network's result for the last layer's `[tokens, ...]` output: its own code scales the logits."""
        tokens = hidden.new_zeros(len(hidden), 1, dtype=torch.long)
        hidden = hidden[:, None].movedim((0, 1), self._probe(hidden.device))
        with self._standing_in(lambda *_: hidden):
            return self._network(input_ids=tokens, use_cache=False)[0][:, 0]

    @torch.no_grad()
    def _probe(self, device: torch.device) -> tuple[int, int]:
        """Find, once, what the model expects its layers to return. Return the axes of samples and tokens."""
        if self._token_axes is not None:
            return self._token_axes
        failures: list[Exception] = []
        for self._num_results in (0, *range(2, _MAX_RESULTS + 1)):
            try:
                hidden, calls, output = self._record(torch.zeros(_PROBE_SHAPE, dtype=torch.long, device=device))
                axis = next((n for n in range(hidden.ndim) if hidden.shape[n : n + 2] == _PROBE_SHAPE), None)
                if axis is None or output.shape[:2] != _PROBE_SHAPE:
                    raise UntraceableError("its hidden states do not have one entry for each token")
            except (MixedqError, torch.OutOfMemoryError):  # These have nothing to do with the layers.
                raise
            except (UntraceableError, ValueError, TypeError, IndexError, AttributeError, RuntimeError) as failure:
                failures.append(failure)
                continue
            for layer_idx, call in enumerate(calls):
                for value in (*call[0], *call[1].values()) if call else ():
                    if isinstance(value, _Result | _SharedMapping):
                        self._last_readers[value.name] = layer_idx
            self._token_axes = axis, axis + 1
            return self._token_axes
        known = (failure for failure in reversed(failures) if isinstance(failure, UntraceableError))
        raise next(known, UntraceableError(f"it does not run on text alone ({cause_of(failures[0])})"))

    def _record(self, tokens: Tensor, *, stops_early: bool = False) -> tuple[Tensor, list[Call | None], Any]:
        """Return the first layer's input, each layer's call, and the network's result."""
        calls: list[Call | None] = [None] * len(self._layers)
        stream: list[Tensor] = []
        mappings: dict[int, _SharedMapping] = {}

        def placeholder(value: Any) -> Any:
            if isinstance(value, MutableMapping) and not value:
                return mappings.setdefault(id(value), _SharedMapping(f"mapping {len(mappings)}", value))
            if not stops_early and any(isinstance(t, Tensor) and t.isnan().any() for t in tree_leaves(value)):
                raise UntraceableError("it computes a layer's arguments from the outputs of earlier layers")
            return value

        def stand_in(layer_idx: int, hidden: Tensor, call: Call) -> Tensor:
            if calls[layer_idx] is not None:
                raise UntraceableError("it runs a layer more than once")
            if not stream:
                # With NaN as the layers' output, whatever is computed from it shows.
                stream.extend([hidden, torch.full_like(hidden, torch.nan)])
            elif (hidden.data_ptr(), hidden.shape) != (stream[1].data_ptr(), stream[1].shape):
                raise UntraceableError("it changes its hidden states between layers")
            calls[layer_idx] = _mapped(placeholder, call)
            if stops_early and layer_idx == len(calls) - 1:
                raise _Recorded
            return stream[1]

        output = None
        with self._standing_in(stand_in), contextlib.suppress(_Recorded):
            output = self._network(input_ids=tokens, use_cache=False)[0]
        return stream[0], calls, output

    @contextlib.contextmanager
    def _standing_in(self, stand_in: Callable[[int, Tensor, Call], Tensor]) -> Iterator[None]:
        """Have each layer return `stand_in(layer_idx, hidden, call)` until the block ends."""

        def forward_of(layer_idx: int) -> Callable[..., Any]:
            def forward(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
                result = stand_in(layer_idx, hidden_states, (args, kwargs))
                further = [_result(layer_idx, position) for position in range(1, self._num_results)]
                return (result, *further) if further else result

            return forward

        for layer_idx, layer in enumerate(self._layers):
            layer.forward = forward_of(layer_idx)
        try:
            yield
        finally:
            for layer in self._layers:
                del layer.forward


def _mapped(function: Callable[[Any], Any], call: Call) -> Call:
    return tuple(map(function, call[0])), {name: function(value) for name, value in call[1].items()}


def _result(layer_idx: int, position: int) -> _Result:
    return _Result(f"result {position} of layer {layer_idx}")
