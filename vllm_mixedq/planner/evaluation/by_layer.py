"""Estimate the KL that each part of a quantized model causes alone, from one backward pass of its base.

Each part is given the base model's own input. Half the square of the change in its output, times the gradient of
the Fisher probe of `scoring/gradients.py`, is then its KL to second order. The change is the real one, so this holds
for a checkpoint however it was rounded.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from vllm_mixedq.errors import MixedqError, quoted
from vllm_mixedq.planner.evaluation.divergence import at_the_head
from vllm_mixedq.planner.evaluation.results import LayerDamage
from vllm_mixedq.planner.model.forward import advance_all, start_batches
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.memory import Offloader, Placement
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.scoring.gradients import GradientSweep, GradientTrace
from vllm_mixedq.schemes.kv_cache import NONE
from vllm_mixedq.utils.progress import with_progress

# A layer's traces are held for this many tokens at a time, or for one sample.
TOKENS_PER_SWEEP = 8192
CACHE, WHOLE_LAYER = "KV cache", "whole layer"
_MAX_CANCELLATION = 2
# It allows for a norm that was saved again in the other 16-bit type.
_SAME_WITHIN = 1e-2

_Part = tuple[str, int | None, str]
"""The fields of a `LayerDamage`, but for its KL."""


def require_same_layers(base: Model, model: Model) -> None:
    if (len(base.layers), base.embedding.cols) != (len(model.layers), model.embedding.cols):
        raise MixedqError(
            f"{quoted(model.files.source)} and {quoted(base.files.source)} differ in depth or width, so their layers "
            "cannot be compared. Leave out --by-layer, or give as --base the model that was quantized."
        )


def damage_by_layer(base: Model, models: Sequence[Model], tokens: Tensor) -> list[list[LayerDamage]]:
    """Return, for each model, the parts that differ from the base's, the most damaging first."""
    totals: list[Counter[_Part]] = [Counter() for _ in models]
    for part in tokens.split(max(1, TOKENS_PER_SWEEP // tokens.shape[1])):
        with Offloader(base, Placement("offload", "eval holds one layer at a time")) as offloader:
            for model_idx, name, kl in _sweep(base, models, part, offloader):
                totals[model_idx].update({name: kl})
    count = tokens[:, 1:].numel()
    found = ([LayerDamage(*part, kl / count) for part, kl in own.most_common() if kl > 0] for own in totals)
    return list(map(_parts_or_whole, found))


def _parts_or_whole(found: list[LayerDamage]) -> list[LayerDamage]:
    """Keep each decoder layer's parts, or else the whole of it: if it has none, or if their changes cancel.

    They cancel where a scale has moved from one matrix to the next, and neither is then to blame for its change.
    """
    of_parts: dict[int | None, float] = defaultdict(float)
    for one in found:
        of_parts[one.layer_idx] += 0 if one.part == WHOLE_LAYER else one.kl
    wholes = (one for one in found if one.part == WHOLE_LAYER)
    kept_whole = {one.layer_idx for one in wholes if not 0 < of_parts[one.layer_idx] <= _MAX_CANCELLATION * one.kl}
    return [one for one in found if (one.part == WHOLE_LAYER) == (one.layer_idx in kept_whole)]


@torch.no_grad()
def _sweep(
    base: Model, models: Sequence[Model], tokens: Tensor, offloader: Offloader
) -> Iterator[tuple[int, _Part, float]]:
    """Yield a model's number, one of its parts, and that part's KL summed over positions."""
    sweep = GradientSweep(base, offloader, tokens, with_input_gradients=False)
    sweep.forward(len(base.layers))
    for model_idx, model in enumerate(models):
        yield model_idx, (base.head.name, None, "head"), _of_head(base, model, tokens, sweep.last_hidden_states())
    checkpoints = {model_idx: model for model_idx, model in enumerate(models) if model.files is not base.files}
    for layer_idx in with_progress(range(len(base.layers) - 1, -1, -1), "Tracing the layers"):
        with offloader.holding(layer_idx):
            above, cached = sweep.gradient, list[tuple[Tensor, Tensor]]()
            assert above is not None
            has_cache = any(model.cache_types.get(layer_idx, NONE) != NONE for model in models)
            traces = sweep.backward(layer_idx, cached if has_cache else None)
            for model_idx, model in enumerate(models):
                with model.loaded(layer_idx):
                    if (twins := _twins(base, model, layer_idx)) is None:
                        continue
                    for unit in base.units_in(layer_idx):
                        kl = sum(_of_matrix(m, twins[m], traces[m]) for m in unit.matrices if m in traces)
                        yield model_idx, (unit.name, layer_idx, unit.split()[1]), kl
                yield model_idx, _in_layer(layer_idx, CACHE), _of_cache(model, layer_idx, cached)
            if checkpoints:
                offloader.save(layer_idx, [above])
            del traces, cached
    assert sweep.gradient is not None
    embedded = _embedded(base, tokens)
    for model_idx, model in enumerate(models):
        kl = _kl(sweep.gradient * (_embedded(model, tokens) - embedded))
        yield model_idx, (base.embedding.name, None, "embedding"), kl
    if checkpoints:
        yield from _of_whole_layers(base, checkpoints, tokens, offloader)


def _kl(products: Tensor) -> float:
    """Return the summed KL for the `[samples, tokens, ...]` products of an output's gradient and its change.

    That is half the square of each sample's sum, which is too noisy with one probe for each sample. So this keeps the
    square's terms that share a token, as an activation's error does, or a channel, as a weight's does.
    """
    products = products.flatten(2).float()
    return (products.sum(1).square().sum() + products.sum(2).square().sum() - products.square().sum()).item() / 2


def _in_layer(layer_idx: int, part: str) -> _Part:
    return f"layer {layer_idx}: {part}", layer_idx, part


def _twins(base: Model, model: Model, layer_idx: int) -> dict[Matrix, Matrix] | None:
    """Return the model's matrix for each of the base's in a loaded layer, or None if anything else in it differs.

    Scales that are folded into a norm, as AWQ's are, leave no matrix with the input that the base's has.
    """
    twins: dict[Matrix, Matrix] = {}
    ours, theirs = ([module for _, module in one.modules_of(layer_idx)] for one in (base, model))
    if len(ours) != len(theirs):
        return None
    for module, twin in zip(ours, theirs, strict=True):
        if isinstance(module, Matrix):
            if not isinstance(twin, Matrix) or (module.rows, module.cols) != (twin.rows, twin.cols):
                return None
            twins[module] = twin
            continue
        for name, values in module.named_parameters(recurse=False):
            other = getattr(twin, name, None)
            if other is None or other.shape != values.shape or not torch.allclose(other, values, _SAME_WITHIN, 1e-6):
                return None
    return twins


def _of_matrix(matrix: Matrix, twin: Matrix, trace: GradientTrace) -> float:
    total = 0.0
    for x, gradient, sample_ids in zip(trace.inputs, trace.gradients, trace.sample_ids, strict=True):
        counts = sample_ids.unique_consecutive(return_counts=True)[1].tolist()
        total += sum(_kl(own[None]) for own in (twin(x) - matrix(x)).mul_(gradient).split(counts))
    return total


def _of_cache(model: Model, layer_idx: int, cached: Sequence[tuple[Tensor, Tensor]]) -> float:
    """Return the summed KL of the model's cache type, given keys and values in turn, each with its gradient."""
    if (name := model.cache_types.get(layer_idx, NONE)) == NONE:
        return 0.0
    total = 0.0
    for number, (values, gradient) in enumerate(cached):
        change = model.rounded_cache(layer_idx, name, values, is_key=number % 2 == 0) - values
        total += _kl((change * gradient).transpose(1, 2))
    return total


def _of_head(base: Model, model: Model, tokens: Tensor, hidden: Tensor) -> float:
    """Return the summed KL of the model's head and last norm. Nothing follows them, so this one is exact."""
    if model.files is base.files and all(p.is_as_stored and not p.input for p in model.plans.get(model.head, ())):
        return 0.0
    return at_the_head(base, model, tokens=tokens, base_hidden=hidden, hidden=hidden).kl.double().sum().item()


def _embedded(model: Model, tokens: Tensor) -> Tensor:
    return torch.cat([batch.hidden for batch in start_batches(model, tokens)])


def _of_whole_layers(
    base: Model, models: Mapping[int, Model], tokens: Tensor, offloader: Offloader
) -> Iterator[tuple[int, _Part, float]]:
    """Yield each decoder layer as one part. `offloader` has the gradient at each one's output."""
    batches = start_batches(base, tokens)
    for layer_idx in with_progress(range(len(base.layers)), "Running whole layers"):
        inputs = list(batches)
        with offloader.holding(layer_idx):
            advance_all(base, layer_idx, batches)
        gradients = offloader.take(layer_idx)[0].split([len(batch.hidden) for batch in batches])
        for model_idx, model in models.items():
            with model.loaded(layer_idx):
                for before, after, gradient in zip(inputs, batches, gradients, strict=True):
                    change = model.advance(layer_idx, before).hidden - after.hidden
                    yield model_idx, _in_layer(layer_idx, WHOLE_LAYER), _kl(change * gradient.to(change.device))
