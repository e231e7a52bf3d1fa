"""Each matrix's inputs and output gradients, a decoder layer at a time from the last.

The gradient is that of a random probe of the logits whose covariance is the softmax's Fisher matrix. Half the
expected square of its product with a small change is then the KL that the change causes. It needs no labels.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vllm_mixedq.planner.evaluation import log_probabilities, require_finite_states, start_batches, token_runs
from vllm_mixedq.planner.memory import Keeper
from vllm_mixedq.planner.model import Batch, Model
from vllm_mixedq.planner.modules import Experts, Matrix
from vllm_mixedq.planner.progress import with_progress

# Each position reads one long run of random signs from a place of its own, which is far cheaper than drawing them all.
_SIGN_SHIFTS = 1 << 16


@dataclass
class Trace:
    """What one matrix saw, as a `[tokens, ...]` tensor for each batch. An expert sees only some tokens."""

    inputs: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    input_gradients: list[Tensor] = field(default_factory=list)
    windows: list[Tensor] = field(default_factory=list)
    """The window that each token is from, in rising order."""


class Sweep:
    def __init__(self, model: Model, keeper: Keeper, tokens: Tensor, with_input_gradients: bool) -> None:
        self._model = model
        self._keeper = keeper
        self._tokens = tokens
        self._with_input_gradients = with_input_gradients
        self._batches: list[Batch] = []
        self.gradient: Tensor | None = None
        """At the output of the next layer to be traced. It is all the state that resuming needs."""

    @torch.no_grad()
    def forward(self, num_blocks: int) -> None:
        """Save the inputs of the first `num_blocks` layers, and probe the logits unless there is a gradient."""
        with self._keeper.holding(None):
            self._batches = start_batches(self._model, self._tokens)
        for block in with_progress(range(num_blocks), "Running the model"):
            self._keeper.save(block, [batch.hidden for batch in self._batches])
            with self._keeper.holding(block):
                for batch in self._batches:
                    batch.hidden = self._model.run(block, batch)
                    require_finite_states(self._model, batch.hidden, f"decoder layer {block}")
        if self.gradient is None:
            windows = [hidden for batch in self._batches for hidden in batch.hidden]
            with self._keeper.holding(None):
                numbers = with_progress(range(len(windows)), "Probing the logits", "window")
                self.gradient = torch.stack([self._probe(windows[number], number) for number in numbers])

    @torch.enable_grad()
    def _probe(self, hidden: Tensor, seed: int) -> Tensor:
        gradient = torch.zeros_like(hidden)
        generator = torch.Generator().manual_seed(seed)
        for run in token_runs(self._model, len(hidden) - 1):
            leaf = hidden[run].detach().requires_grad_()
            log_p = log_probabilities(self._model, leaf)
            # A sampled label has the same covariance, but says nothing at most of the confident positions.
            shifts = torch.randint(_SIGN_SHIFTS, (len(leaf),), generator=generator)
            signs = torch.randint(2, (log_p.shape[1] + _SIGN_SHIFTS,), generator=generator).float().mul_(2).sub_(1)
            probe = signs.unfold(0, log_p.shape[1], 1)[shifts].to(log_p.device).mul_(log_p.detach().mul(0.5).exp_())
            gradient[run] = torch.autograd.grad(log_p, leaf, probe)[0]
        return gradient

    @torch.enable_grad()
    def backward(self, block: int) -> dict[Matrix, Trace]:
        """Trace a layer, which must be held, and carry the gradient to its input."""
        assert self.gradient is not None
        traces: dict[Matrix, Trace] = defaultdict(Trace)
        gradients, first = [], 0
        for batch, hidden in zip(self._batches, self._keeper.take(block), strict=True):
            leaf = hidden.detach().requires_grad_()
            windows = torch.arange(first, first + len(hidden)).repeat_interleave(hidden.shape[1])
            with self._watching(block, windows) as seen:
                output = self._model.run(block, batch, leaf)
            wanted = [leaf, *(y for _, _, y, _ in seen), *(x for _, x, _, _ in seen if self._with_input_gradients)]
            above = self.gradient[first : first + len(hidden)].to(output.device)
            found = torch.autograd.grad(output, wanted, above, materialize_grads=True)
            gradients.append(found[0])
            for number, (matrix, x, _, own_windows) in enumerate(seen, 1):
                trace = traces[matrix]
                trace.inputs.append(x.detach().reshape(-1, matrix.cols))
                trace.gradients.append(found[number].reshape(-1, matrix.rows))
                trace.windows.append(own_windows)
                if self._with_input_gradients:
                    trace.input_gradients.append(found[number + len(seen)].reshape(-1, matrix.cols))
            first += len(hidden)
        self.gradient = torch.cat(gradients)
        require_finite_states(self._model, self.gradient, f"the gradient of decoder layer {block}")
        return traces

    @contextlib.contextmanager
    def _watching(self, block: int, windows: Tensor) -> Iterator[list[tuple[Matrix, Tensor, Tensor, Tensor]]]:
        seen = []
        layer = self._model.layers[block]
        owners = {m: e for e in layer.modules() if isinstance(e, Experts) for expert in e.matrices for m in expert}

        def before(matrix: Matrix, args: tuple[Tensor]) -> Tensor:
            # A view of its own keeps apart the gradients of matrices that share an input.
            return args[0].view_as(args[0]) if args[0].requires_grad else args[0].detach().requires_grad_()

        def after(matrix: Matrix, args: tuple[Tensor], y: Tensor) -> Tensor:
            routed = owners[matrix].routed if matrix in owners else None
            own = windows if routed is None else windows[routed.cpu()]
            count = y.numel() // matrix.rows
            seen.append((matrix, args[0], y, own if len(own) == count else windows[:1].expand(count)))
            # The model may change its copy in place.
            return y if matrix in owners else y.clone()

        with contextlib.ExitStack() as hooks:
            for matrix in (matrix for unit in self._model.units_in(block) for matrix in unit.matrices):
                hooks.enter_context(matrix.register_forward_pre_hook(before))
                hooks.enter_context(matrix.register_forward_hook(after))
            yield seen
