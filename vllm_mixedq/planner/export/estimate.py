"""The time and memory that `quantize` will take."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.text_cost import TextCost, run_estimate, text_cost
from vllm_mixedq.planner.model.costs.estimate import RunEstimate
from vllm_mixedq.planner.model.costs.shapes import LayerShape, ModelShape, UnitShape
from vllm_mixedq.planner.model.costs.work import Step, Work
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.model.units import MatrixPlans
from vllm_mixedq.schemes.schema import size_in_bytes


class _Rounded(NamedTuple):
    """What is done to a unit. Each count is of its groups."""

    unit: UnitShape
    by_gptq: float
    by_clip: float
    by_rtn: float
    written_bytes: int
    """Of the matrices that are not simply copied."""


def estimate_quantize(
    model: Model,
    plans: MatrixPlans,
    size: SampleSize,
    *,
    gptq_matrices: Collection[Matrix],
    is_calibrated: bool,
    has_data: bool,
    rounding: str | None = None,
) -> RunEstimate:
    """Return what `quantize` takes. `rounding` is that of the other matrices, where it overrides the recipe's."""
    shape, work = ModelShape(model), Work()
    num_tokens = size.num_samples * size.seq_length
    peak = written = 0
    for layer in (shape.outside, *shape.layers, *shape.drafts):
        rounded = list(_rounded_in(layer, plans, gptq_matrices, rounding))
        results = sum(unit.written_bytes for unit in rounded)
        held = max(2 * results, results + max(map(_rounding_bytes, rounded), default=0))
        written = max(written, results + 2 * layer.loading_bytes())
        _add_rounding(work, rounded)
        if is_calibrated and layer is shape.outside:
            work.add_loading(layer)
            held = max(held, layer.loaded_bytes(4) + layer.loading_bytes())
        elif is_calibrated and not layer.is_draft:
            _add_calibration(work, shape, layer, rounded, size, is_fitted=bool(gptq_matrices))
            calibrating = _calibrating_values(shape, layer, rounded, size, is_fitted=bool(gptq_matrices))
            held = max(held, layer.loaded_bytes(4) + (results if gptq_matrices else 0) + int(4 * calibrating))
        peak = max(peak, held)
    if is_calibrated:
        peak += 4 * num_tokens * shape.hidden_size * (2 if gptq_matrices else 1)
    copied = 2 * max(info.nbytes for info in model.files.tensors.values() if len(info.shape) < 3)
    peaks = (max(peak, copied), None) if model.device.type == "cpu" else (max(written, copied), peak)
    return run_estimate(
        model, text_cost(model, shape, size, has_data=has_data) if is_calibrated else TextCost(), work, peaks
    )


def _rounded_in(
    layer: LayerShape, plans: MatrixPlans, gptq_matrices: Collection[Matrix], rounding: str | None
) -> Iterator[_Rounded]:
    for unit in layer.units:
        counts, written = dict.fromkeys(("gptq", "clip", "rtn"), 0.0), 0
        for matrix in unit.unit.matrices:
            plan = plans[matrix][0]
            if plan.weight is not None and not plan.is_as_stored:
                plain = "rtn" if (rounding or plan.rounding) == "rtn" else "clip"
                counts["gptq" if matrix in gptq_matrices else plain] += matrix.rows / unit.rows
            if plan.weight is not None or plan.storage is not None:
                written += size_in_bytes(plan.weight, matrix.rows, matrix.cols)
        yield _Rounded(unit, counts["gptq"], counts["clip"], counts["rtn"], written)


def _rounding_bytes(rounded: _Rounded) -> int:
    """Return what rounding one group without calibration takes: its matrices as they are read, and then joined."""
    unit = rounded.unit
    if not rounded.by_clip + rounded.by_rtn:
        return 0
    return 2 * unit.rows * unit.cols * (unit.stored_bits // 8 if unit.stored_bits >= 16 else 4)


def _add_rounding(work: Work, rounded: list[_Rounded]) -> None:
    """Add the work of reading and writing a layer, and of rounding what GPTQ does not."""
    for unit, by_gptq, by_clip, by_rtn, written_bytes in rounded:
        count = unit.rows * unit.cols
        work[Step.DISK] += unit.stored_bytes + (written_bytes or unit.stored_bytes)
        work[Step.CLIP] += by_clip * count
        work[Step.RTN] += by_rtn * count
        work[Step.DEQUANTIZE] += (by_clip + by_rtn) * count if unit.stored_bits < 16 else 0
        work[Step.ELEMENTWISE] += (by_gptq + by_clip + by_rtn) * count * 3
        work[Step.CALL] += 150 * unit.num_matrices


def _add_calibration(
    work: Work, shape: ModelShape, layer: LayerShape, rounded: list[_Rounded], size: SampleSize, *, is_fitted: bool
) -> None:
    num_tokens = size.num_samples * size.seq_length
    work.add_loading(layer, from_disk=0)
    work.add_passes(shape, layer, size.seq_length, num_tokens, 1, 2 if is_fitted else 1)
    for unit, groups, *_ in rounded:
        rows, cols, tokens = unit.rows, unit.cols, num_tokens * unit.groups_per_token / unit.num_groups
        work.add_factoring(cols, tokens, times=groups)
        work[Step.GPTQ] += groups * rows * cols
        work[Step.GPTQ_COLUMN] += groups * cols
        work[Step.DEQUANTIZE] += groups * rows * cols
        work[Step.FLOAT32_MATMUL] += groups * rows * cols**2
        if unit.num_groups == 1:
            # The refit: the error's products with the input, and three triangular solves.
            work[Step.FLOAT32_MATMUL] += groups * (2 * tokens * cols * min(rows, cols) + 7 * rows * cols**2)
            work[Step.ELEMENTWISE] += groups * (2 * tokens * cols + 8 * rows * cols)
            work[Step.GATHER] += groups * 3 * rows * cols


def _calibrating_values(
    shape: ModelShape, layer: LayerShape, rounded: list[_Rounded], size: SampleSize, *, is_fitted: bool
) -> float:
    """Return the float32 values that calibrating a layer holds at its worst, beside the weights."""
    num_tokens, hidden = size.num_samples * size.seq_length, shape.hidden_size
    traced = sum(unit.cols for unit in layer.units if unit.num_groups == 1)
    widest = max((unit.rows * unit.groups_per_token / unit.num_groups for unit in layer.units), default=0)
    mixing = 3 * shape.scores_per_token(layer, size.seq_length) + 8 * layer.recurrent_width
    peak = num_tokens * (traced + 4 * hidden + max(widest, mixing))
    for unit, groups, *_ in rounded:
        if groups:
            inputs = num_tokens * unit.cols * unit.groups_per_token / unit.num_groups
            square, weights = unit.cols**2, unit.rows * unit.cols
            statistics = 2 * inputs + 3 * square + 3 * weights
            solving = inputs + max(4 * square + 3 * weights, 2 * square + 9 * weights)
            peak = max(peak, num_tokens * (traced + 6 * hidden) + max(statistics, solving))
    return peak
