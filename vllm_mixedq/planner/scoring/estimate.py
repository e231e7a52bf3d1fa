"""The time and memory that scoring will take."""

from collections.abc import Sequence

from vllm_mixedq.numerics.gptq.fisher import MAX_BAND_ROWS
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.sources import DataSource
from vllm_mixedq.planner.data.text_cost import TextCost, run_estimate, text_cost
from vllm_mixedq.planner.model import memory
from vllm_mixedq.planner.model.costs.estimate import RunEstimate
from vllm_mixedq.planner.model.costs.shapes import LayerShape, ModelShape, UnitShape
from vllm_mixedq.planner.model.costs.work import Step, Work
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.scoring.kronecker import FACTORED_EXPERTS, ROWS_PER_MATRIX
from vllm_mixedq.planner.scoring.scores import (
    CacheChange,
    Change,
    InputChange,
    ScoreRequests,
    WeightChange,
    cache_unit,
    is_for_gptq,
)
from vllm_mixedq.planner.scoring.sensitivity import SAMPLED_ROWS, SIGNED_SUMS
from vllm_mixedq.planner.scoring.vocabulary import MAX_POSITIONS
from vllm_mixedq.schemes.schema import ceil_div


def estimate_plan(
    model: Model,
    requests: ScoreRequests,
    size: SampleSize,
    *,
    mode: str,
    has_data: bool,
    data: DataSource | None = None,
) -> RunEstimate:
    """Return what `score` takes for these requests. A size with no samples stands for a strategy that reads no text."""
    shape, has_gpu = ModelShape(model), model.device.type != "cpu"
    if not requests:
        return run_estimate(model, TextCost(), Work(), (0, 0 if has_gpu else None))
    if not size.num_samples:
        return _estimate_data_free(model, shape, requests)
    needs, free = scoring_needs(model, requests, size, shape), memory.free_memory(model.device)
    placement = memory.choose_placement(mode, needs, free, model.device.type)
    work = Work(is_quick=is_for_gptq(requests))
    _add_sweep(work, shape, requests, size, placement.mode)
    # A KV cache type that is scored on the start of each sample takes a sweep of its own.
    for length in {c.length for changes in requests.values() for c in changes if isinstance(c, CacheChange)}:
        if length:
            _add_sweep(work, shape, {}, size._replace(seq_length=length), placement.mode)
    text = text_cost(model, shape, size, has_data=has_data, data=data)
    return run_estimate(model, text, work, needs.peaks(placement, has_gpu), placement.mode)


def scoring_needs(
    model: Model, requests: ScoreRequests, size: SampleSize, shape: ModelShape | None = None
) -> memory.MemoryNeeds:
    """Return the memory that scoring these requests by gradients takes."""
    shape = shape or ModelShape(model)
    predicting = {
        layer.layer_idx: max(
            (_predicting_bytes(unit, requests.get(unit.unit.name, ()), size) for unit in layer.units), default=0
        )
        for layer in shape.layers
    }
    return memory.memory_needs(
        model,
        size.num_samples * size.seq_length,
        seq_length=size.seq_length,
        with_input_gradients=_has_inputs(requests),
        predicting=predicting,
        shape=shape,
    )


def _has_inputs(requests: ScoreRequests) -> bool:
    return any(isinstance(change, InputChange) for changes in requests.values() for change in changes)


def _is_for_gptq(change: Change) -> bool:
    return isinstance(change, WeightChange) and change.rounding == "gptq"


def _is_sampled(change: Change) -> bool:
    return isinstance(change, WeightChange) and not _is_for_gptq(change)


def _rounds_whole_matrices(change: Change) -> bool:
    return isinstance(change, WeightChange) and (change.scheme.block[0] != 1 or change.scheme.global_scale)


def _predicting_bytes(unit: UnitShape, changes: Sequence[Change], size: SampleSize) -> int:
    """Return what `sensitivity.predict` takes beside the traces."""
    values, matrix = 0.0, unit.num_weights / unit.num_matrices
    if not all(map(_is_for_gptq, changes)):
        sums = min(SAMPLED_ROWS, unit.rows * unit.num_groups) * (size.num_samples + SIGNED_SUMS) * unit.cols
        is_whole = any(_is_sampled(change) and _rounds_whole_matrices(change) for change in changes)
        values = sums + max(sums, 1.25 * matrix if is_whole else 0)
    if any(map(_is_for_gptq, changes)):
        tokens = size.num_samples * size.seq_length * _busiest_share(unit)
        inputs, gradients = tokens * unit.cols, tokens * unit.rows
        factoring = gradients + 2 * inputs + 4 * unit.cols**2
        values = max(values, inputs + 3 * gradients, factoring, 2 * inputs + 2 * gradients + matrix)
    return int(4 * values)


def _busiest_share(unit: UnitShape) -> float:
    """Return the share of the tokens that the busiest expert is assumed to get."""
    return min(1.0, 3 * unit.groups_per_token / unit.num_groups)


def _add_sweep(work: Work, shape: ModelShape, requests: ScoreRequests, size: SampleSize, mode: str) -> None:
    num_tokens = size.num_samples * size.seq_length
    num_batches = -(-num_tokens // memory.TOKENS_PER_BATCH)
    is_resident = mode in ("full", "multi_gpu")
    for layer in (shape.outside, *shape.layers):
        work.add_loading(layer, times=1 if is_resident else 2, from_disk=2 if mode == "offload" else 1)
    work[Step.MATMUL] += 4 * num_tokens * shape.vocab_size * shape.hidden_size
    work[Step.ELEMENTWISE] += 6 * num_tokens * shape.vocab_size
    for unit in _asked(shape.outside, requests):
        # The embedding or the head. Scoring the head takes the logits and their gradient once more.
        work.add_loading(shape.outside, times=int(not is_resident), from_disk=int(mode == "offload"))
        work[Step.MATMUL] += min(num_tokens, MAX_POSITIONS) * unit.num_weights * 2 / len(shape.outside.units)
        work[Step.ELEMENTWISE] += min(num_tokens, MAX_POSITIONS) * unit.rows * 9 / len(shape.outside.units)
    if mode == "offload":
        work[Step.DISK] += 2 * 4 * num_tokens * shape.hidden_size * len(shape.layers)
    traced = (n for n, layer in enumerate(shape.layers) if _asked(layer, requests) or cache_unit(n) in requests)
    lowest = 0 if _asked(shape.outside, requests) else next(traced, 0)
    for layer_idx, layer in enumerate(shape.layers):
        # A layer that is traced runs forward again, and then backward.
        work.add_passes(layer, size.seq_length, num_tokens, num_batches, 3.2 if layer_idx >= lowest else 1)
        for unit in _asked(layer, requests):
            _add_predicting(work, unit, requests[unit.unit.name], num_tokens, num_batches)


def _asked(layer: LayerShape, requests: ScoreRequests) -> list[UnitShape]:
    return [unit for unit in layer.units if unit.unit.name in requests]


def _add_predicting(work: Work, unit: UnitShape, changes: Sequence[Change], num_tokens: int, num_batches: int) -> None:
    """Add the work of `sensitivity.predict`."""
    routed, cols = num_tokens * unit.groups_per_token, unit.cols
    if sampled := list(filter(_is_sampled, changes)):
        work[Step.ELEMENTWISE] += routed * (unit.rows + cols * unit.group_size)
        work[Step.ELEMENTWISE] += (4 + len(sampled) / 8) * SAMPLED_ROWS * SIGNED_SUMS * cols
        work[Step.FLOAT32_MATMUL] += 4 * SAMPLED_ROWS * cols * routed / unit.num_groups
        work[Step.CALL] += num_batches * (10 * unit.num_matrices + 50 * min(unit.num_matrices, SAMPLED_ROWS))
        work[Step.CALL] += 15 * len(sampled)
        _add_rounding(work, unit, sampled)
    for change in changes:
        if isinstance(change, InputChange):
            work[Step.ELEMENTWISE] += 6 * routed * cols
            work[Step.CALL] += 30 * num_batches * unit.num_groups
    if num_schemes := sum(map(_is_for_gptq, changes)):
        _add_gptq_damage(work, unit, num_schemes, num_tokens)


def _add_gptq_damage(work: Work, unit: UnitShape, num_schemes: int, num_tokens: int) -> None:
    """Add the work of `kronecker.gptq_damage`."""
    routed, cols, has_experts = num_tokens * unit.groups_per_token, unit.cols, bool(unit.unit.num_experts)
    work[Step.ELEMENTWISE] += 3 * routed * (unit.rows + cols * unit.group_size) + 2 * unit.num_weights
    work[Step.CALL] += 30 * unit.num_matrices
    factored, tokens = min(FACTORED_EXPERTS, unit.num_matrices) if has_experts else 1, num_tokens * _busiest_share(unit)
    work.add_factoring(cols, tokens, times=factored)
    work[Step.FLOAT32_MATMUL] += factored * (cols**3 + 2 * tokens * cols**2)
    work[Step.GATHER] += factored * 2 * cols**2
    if not has_experts:
        work[Step.ELEMENTWISE] += 3 * num_tokens * unit.rows
        for matrix in unit.unit.matrices:
            num_bands = ceil_div(matrix.rows, MAX_BAND_ROWS)
            work.add_factoring(ceil_div(matrix.rows, num_bands), num_tokens, times=num_bands)
    num_rows = ROWS_PER_MATRIX * (min(3, unit.num_matrices) if has_experts else unit.num_matrices)
    # Each weight is rounded with several scales, in several passes.
    work[Step.ELEMENTWISE] += num_schemes * 40 * num_rows * cols
    work[Step.CALL] += num_schemes * 50 * (1 if has_experts else unit.num_matrices)


def _add_rounding(work: Work, unit: UnitShape, changes: Sequence[Change]) -> None:
    for change in changes:
        if isinstance(change, WeightChange):
            count = SAMPLED_ROWS * unit.cols
            if _rounds_whole_matrices(change):
                count = unit.num_weights * min(unit.num_matrices, SAMPLED_ROWS) // unit.num_matrices
            work[Step.CLIP if change.rounding in ("clip", "mse") else Step.RTN] += count
            work[Step.DEQUANTIZE] += count
            work[Step.CALL] += 40


def _estimate_data_free(model: Model, shape: ModelShape, requests: ScoreRequests) -> RunEstimate:
    work, peak, loading = Work(), 0, 0
    for layer in (shape.outside, *shape.layers):
        for unit in _asked(layer, requests):
            work[Step.ELEMENTWISE] += unit.num_weights
            _add_rounding(work, unit, requests[unit.unit.name])
        if _asked(layer, requests):
            work.add_loading(layer)
            squares = 4 * max(unit.num_weights // unit.num_matrices for unit in layer.units)
            peak = max(peak, layer.loaded_bytes(model.dtype.itemsize) + squares)
            loading = max(loading, 2 * layer.loading_bytes())
    return run_estimate(model, TextCost(), work, (peak, None) if model.device.type == "cpu" else (loading, peak))
