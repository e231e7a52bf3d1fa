"""Predict the KL of quantizing the embedding or the output head.

Both have a row for each token, and errors in different rows are independent, so the Fisher estimate of
`sensitivity.py` needs only the rows that the text uses or finds likely.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vllm_mixedq.planner.model.forward import position_slices
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.scoring.scores import Change, WeightChange
from vllm_mixedq.planner.scoring.sensitivity import rounding_error, sample_rows

MAX_POSITIONS = 2048
_ROWS_PER_SLICE = 128


@torch.no_grad()
def head_damage(model: Model, hidden: Tensor, changes: Sequence[Change]) -> dict[str, float]:
    """Return each change's KL, given the last decoder layer's `[samples, tokens, ...]` output. Layer None is loaded."""
    hidden = hidden[:, :-1].flatten(0, 1)
    hidden = hidden[:: -(-len(hidden) // MAX_POSITIONS)]
    slices = []
    for run in position_slices(model, len(hidden)):
        x, fisher = _head_inputs_and_fisher(model, hidden[run])
        rows, stands_for = sample_rows(x.square().sum(1) @ fisher, _ROWS_PER_SLICE)
        slices.append((x, rows.to(x.device), fisher[:, rows] * stands_for.to(x.device)))
    used, places = torch.cat([rows for _, rows, _ in slices]).unique(return_inverse=True)

    def square(error: Tensor) -> Tensor:
        errors = error[places].split([len(rows) for _, rows, _ in slices])
        pairs = zip(slices, errors, strict=True)
        return torch.stack([((x @ own.T).square_() * fisher).sum() for (x, _, fisher), own in pairs]).sum()

    return _damage(model.head.weight[used], changes, square, len(hidden))


def _head_inputs_and_fisher(model: Model, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Return the head's inputs, and the diagonal of each position's Fisher matrix for its outputs."""
    seen = []

    def note(_: object, arguments: tuple[Tensor], y: Tensor) -> Tensor:
        seen.extend([arguments[0], y.requires_grad_()])
        return y.clone()

    with model.head.register_forward_hook(note), torch.enable_grad():
        logits = model.logits(hidden)
        # The model may scale or cap each logit.
        (slopes,) = torch.autograd.grad(logits, seen[1], torch.ones_like(logits))
    p = logits.float().softmax(-1)
    return seen[0].reshape(len(p), -1).float(), p * (1 - p) * slopes.reshape(len(p), -1).float().square()


@torch.no_grad()
def embedding_damage(model: Model, tokens: Tensor, gradient: Tensor, changes: Sequence[Change]) -> dict[str, float]:
    """Return each change's KL, given the Fisher probe's gradient at the first layer's input. Layer None is loaded."""
    weight = model.embedding.weight
    tokens, gradient = tokens.to(weight.device), gradient.to(weight.device)
    at_rows = torch.cat(
        [_gradient_at_rows(model, *pair) for pair in zip(tokens.split(1), gradient.split(1), strict=True)]
    )
    used, places = tokens.unique(return_inverse=True)

    def square(error: Tensor) -> Tensor:
        products = torch.linalg.vecdot(at_rows, error[places])
        # A token's row has the same error wherever it appears in a sample.
        return products.new_zeros(len(tokens), len(used)).scatter_add_(1, places, products).square_().sum()

    return _damage(weight[used], changes, square, tokens[:, 1:].numel())


def _gradient_at_rows(model: Model, tokens: Tensor, gradient: Tensor) -> Tensor:
    """Carry a gradient back through whatever the model does between its embedding and its first layer."""
    seen: list[Tensor] = []

    def note(_: object, arguments: tuple[Tensor], y: Tensor) -> Tensor:
        if not seen and arguments[0].shape == tokens.shape:
            seen.append(y.requires_grad_())
        return y.clone()

    with model.network.get_input_embeddings().register_forward_hook(note), torch.enable_grad():
        (found,) = torch.autograd.grad(model.start(tokens).hidden, seen[0], gradient)
    # Some embeddings scale the rows that they look up.
    scale = seen[0].float().norm() / model.embedding.weight[tokens].float().norm()
    return found.float() * scale.nan_to_num(1)


def _damage(
    rows: Tensor, changes: Sequence[Change], square: Callable[[Tensor], Tensor], num_positions: int
) -> dict[str, float]:
    errors = ((c, rounding_error(rows.float(), c.scheme, c.rounding)) for c in changes if isinstance(c, WeightChange))
    return {str(change): square(error).item() / (2 * num_positions) for change, error in errors}
