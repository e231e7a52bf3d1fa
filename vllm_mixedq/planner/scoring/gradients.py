"""Each matrix's inputs and output gradients, a decoder layer at a time from the last.

The gradient is that of a random probe of the logits whose covariance is the softmax's Fisher matrix. Half the
expected square of its product with a small change is then the KL that the change causes. It needs no labels.

For KL as a quadratic form in the Fisher matrix, see Martens, "New Insights and Perspectives on the Natural Gradient
Method", arXiv:1412.1193. For the probe of random signs, see Martens, Sutskever and Swersky, "Estimating the Hessian by
Back-propagating Curvature", arXiv:1206.6464.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_mixedq.planner.model.calls import SampleBatch, State
from vllm_mixedq.planner.model.forward import (
    advance_all,
    log_probabilities,
    position_slices,
    require_finite_states,
    start_batches,
)
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.memory import Offloader
from vllm_mixedq.planner.model.modules import Experts, Matrix
from vllm_mixedq.utils.progress import with_progress

# Each position reads one long run of random signs from a place of its own, which is far cheaper than drawing them all.
_SIGN_SHIFTS = 1 << 16


@dataclass
class GradientTrace:
    """One matrix's activations and gradients, as `[tokens, ...]` for each batch. An expert sees only some tokens."""

    inputs: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    input_gradients: list[Tensor] = field(default_factory=list)
    sample_ids: list[Tensor] = field(default_factory=list)
    """The calibration sample that each token is from, in rising order."""


class GradientSweep:
    """One forward pass over the calibration samples, then one backward pass, a decoder layer at a time."""

    def __init__(self, model: Model, offloader: Offloader, tokens: Tensor, *, with_input_gradients: bool) -> None:
        self._model = model
        self._offloader = offloader
        self._tokens = tokens
        self._with_input_gradients = with_input_gradients
        self._batches: list[SampleBatch] = []
        self.gradient: Tensor | None = None
        """At the hidden states that the next layer to be traced puts out."""
        self._states: dict[int, list[State]] = {}
        self._state_gradients: list[Sequence[Tensor]] = []

    @property
    def can_resume(self) -> bool:
        """Whether `gradient` is all that the remaining layers need. Shared keys, for one, have gradients too."""
        return not any(self._state_gradients)

    @torch.no_grad()
    def forward(self, num_layers: int) -> None:
        """Save the inputs of the first `num_layers` layers, and probe the logits unless there is a gradient."""
        with self._offloader.holding(None):
            self._batches = start_batches(self._model, self._tokens)
        for layer_idx in with_progress(range(num_layers), "Running the model"):
            self._offloader.save(layer_idx, [batch.hidden for batch in self._batches])
            self._states[layer_idx] = [batch.state for batch in self._batches]
            with self._offloader.holding(layer_idx):
                advance_all(self._model, layer_idx, self._batches)
        self._state_gradients = [() for _ in self._batches]
        if self.gradient is None:
            samples = [hidden for batch in self._batches for hidden in batch.hidden]
            with self._offloader.holding(None):
                numbers = with_progress(range(len(samples)), "Probing the logits", "sample")
                self.gradient = torch.stack([self._probe(samples[number], seed=number) for number in numbers])

    def last_hidden_states(self) -> Tensor:
        """Return the output of the last layer that `forward` ran."""
        return torch.cat([batch.hidden for batch in self._batches])

    @torch.enable_grad()
    def _probe(self, hidden: Tensor, seed: int) -> Tensor:
        """Return the gradient of one sample's Fisher probe at the last decoder layer's output."""
        gradient = torch.zeros_like(hidden)
        generator = torch.Generator().manual_seed(seed)
        for run in position_slices(self._model, len(hidden) - 1):
            leaf = hidden[run].detach().requires_grad_()
            log_p = log_probabilities(self._model, leaf)
            # A sampled label has the same covariance, but says nothing at most of the confident positions.
            shifts = torch.randint(_SIGN_SHIFTS, (len(leaf),), generator=generator)
            signs = torch.randint(2, (log_p.shape[1] + _SIGN_SHIFTS,), generator=generator).float().mul_(2).sub_(1)
            probe = signs.unfold(0, log_p.shape[1], 1)[shifts].to(log_p.device).mul_(log_p.detach().mul(0.5).exp_())
            gradient[run] = torch.autograd.grad(log_p, leaf, probe)[0]
        return gradient

    @torch.enable_grad()
    def backward(
        self,
        layer_idx: int,
        cached: list[tuple[Tensor, Tensor]] | None = None,
        *,
        consume: Callable[[Mapping[Matrix, GradientTrace], int], None] | None = None,
    ) -> dict[Matrix, GradientTrace]:
        """Return the traces of a loaded layer's matrices, and carry the gradient to its input.

        `cached` gets the keys and then the values of each batch, each with its gradient. `consume` takes each
        batch's traces and its number of samples, and then none are kept.
        """
        assert self.gradient is not None
        traces: dict[Matrix, GradientTrace] = defaultdict(GradientTrace)
        gradients, first = [], 0
        saved = zip(self._batches, self._offloader.take(layer_idx), self._states.pop(layer_idx), strict=True)
        for batch_idx, (batch, hidden, state) in enumerate(saved):
            leaf = hidden.detach().requires_grad_()
            state = tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), state)
            sample_ids = torch.arange(first, first + len(hidden)).repeat_interleave(hidden.shape[1])
            with (
                self._watching(layer_idx, sample_ids) as seen,
                self._watching_cache(layer_idx, cached is not None) as written,
            ):
                after = self._model.advance(layer_idx, replace(batch, hidden=leaf, state=state))
            wanted = [leaf, *(y for _, _, y, _ in seen), *(x for _, x, _, _ in seen if self._with_input_gradients)]
            wanted += written
            above = [self.gradient[first : first + len(hidden)], *self._state_gradients[batch_idx]]
            # The last layer that is traced has no gradient for its state.
            pairs = zip([after.hidden, *_floats(after.state)], above, strict=False)
            outputs, above_outputs = zip(*((y, g.to(y.device)) for y, g in pairs if y.requires_grad), strict=True)
            found = torch.autograd.grad(outputs, [*wanted, *_floats(state)], above_outputs, materialize_grads=True)
            self._state_gradients[batch_idx] = found[len(wanted) :]
            gradients.append(found[0])
            if cached is not None:
                cached += zip(map(Tensor.detach, written), found[len(wanted) - len(written) :], strict=False)
            for number, (matrix, x, _, own_sample_ids) in enumerate(seen, 1):
                trace = traces[matrix]
                trace.inputs.append(x.detach().reshape(-1, matrix.cols))
                trace.gradients.append(found[number].reshape(-1, matrix.rows))
                trace.sample_ids.append(own_sample_ids)
                if self._with_input_gradients:
                    trace.input_gradients.append(found[number + len(seen)].reshape(-1, matrix.cols))
            if consume is not None:
                consume(traces, len(hidden))
                traces.clear()
            first += len(hidden)
        self.gradient = torch.cat(gradients)
        require_finite_states(self._model, self.gradient, f"the gradient of decoder layer {layer_idx}")
        return traces

    @contextlib.contextmanager
    def _watching_cache(self, layer_idx: int, is_wanted: bool) -> Iterator[list[Tensor]]:
        written: list[Tensor] = []

        def note(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            # Some layers use one tensor as both.
            written.extend([keys.view_as(keys), values.view_as(values)])
            return written[-2], written[-1]

        with self._model.intercepting_cache(layer_idx, note) if is_wanted else contextlib.nullcontext():
            yield written

    @contextlib.contextmanager
    def _watching(self, layer_idx: int, sample_ids: Tensor) -> Iterator[list[tuple[Matrix, Tensor, Tensor, Tensor]]]:
        """Record each call of the layer's matrices: the matrix, its input, its output, and each token's sample."""
        seen = []
        layer = self._model.layers[layer_idx]
        owners = {m: e for e in layer.modules() if isinstance(e, Experts) for expert in e.matrices for m in expert}

        def before(matrix: Matrix, args: tuple[Tensor]) -> Tensor:
            # A view of its own keeps apart the gradients of matrices that share an input.
            return args[0].view_as(args[0]) if args[0].requires_grad else args[0].detach().requires_grad_()

        def after(matrix: Matrix, args: tuple[Tensor], y: Tensor) -> Tensor:
            if not y.requires_grad:  # The model turns gradients off here, as in a sparse attention's indexer.
                return y
            routed = owners[matrix].routed if matrix in owners else None
            own = sample_ids if routed is None else sample_ids[routed.cpu()]
            count = y.numel() // matrix.rows
            seen.append((matrix, args[0], y, own if len(own) == count else sample_ids[:1].expand(count)))
            # The model may change its copy in place.
            return y if matrix in owners else y.clone()

        with contextlib.ExitStack() as hooks:
            for matrix in (matrix for unit in self._model.units_in(layer_idx) for matrix in unit.matrices):
                hooks.enter_context(matrix.register_forward_pre_hook(before))
                hooks.enter_context(matrix.register_forward_hook(after))
            yield seen


def _floats(state: State) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
