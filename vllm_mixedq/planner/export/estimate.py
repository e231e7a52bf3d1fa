"""The time and memory that `quantize` will take."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.sources import DataSource
from vllm_mixedq.planner.data.text_cost import TextCost, run_estimate, text_cost
from vllm_mixedq.planner.export.calibration.calibrator import needs_gradients
from vllm_mixedq.planner.export.calibration.estimate import CalibrationCost
from vllm_mixedq.planner.export.effort import Effort
from vllm_mixedq.planner.export.folder.resume import JOINED_BYTES, SHARD_BYTES
from vllm_mixedq.planner.model.costs.estimate import RunEstimate, gib
from vllm_mixedq.planner.model.costs.shapes import LayerShape, ModelShape, UnitShape
from vllm_mixedq.planner.model.costs.work import Step, Work
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.model.units import MatrixPlans
from vllm_mixedq.schemes.schema import size_in_bytes

_NOTED_SCRATCH_BYTES = 1 << 30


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
    effort: Effort,
    is_calibrated: bool,
    data: DataSource | None = None,
) -> RunEstimate:
    """Return what `quantize` takes, from its first layer."""
    gptq_matrices, has_data = {matrix for matrix, shards in plans.items() if shards[0].is_gptq}, data is not None
    shape, is_fitted = ModelShape(model), bool(gptq_matrices)
    work, cost = Work(is_quick=is_fitted), CalibrationCost(model, shape, size, effort if is_fitted else None)
    streams = cost.stream_bytes * is_calibrated
    if any(needs_gradients(unit, effort) for unit in model.units if not gptq_matrices.isdisjoint(unit.matrices)):
        cost.add_sweep(work)
    copied = _copied_sizes(model, plans)
    # Each step's bytes on the device as it computes, and as it writes, when the host holds some more.
    steps: list[tuple[int, int, int]] = []
    total = sum(copied)
    for layer in (shape.outside, *shape.layers, *shape.drafts):
        rounded = list(_rounded_in(layer, plans, gptq_matrices))
        results = sum(unit.written_bytes for unit in rounded)
        total += results
        _add_rounding(work, rounded)
        computing = results + max(map(_rounding_bytes, rounded), default=0)
        if is_calibrated and layer is shape.outside:
            work.add_loading(layer, from_disk=0)
            computing = max(computing, layer.loaded_bytes(4) + max(layer.loading_bytes(), streams), cost.sweep_bytes())
        elif is_calibrated and not layer.is_draft:
            fitted = {one.unit: one.by_gptq for one in rounded if one.by_gptq}
            cost.add_layer(work, layer, fitted)
            computing = streams + max(computing, results * is_fitted + cost.layer_bytes(layer, fitted))
        packing = max((3 * r.unit.num_weights // r.unit.num_matrices for r in rounded if r.written_bytes), default=0)
        pending = min(results, SHARD_BYTES) + 2 * layer.loading_bytes() * (model.device.type != "cpu")
        if layer is shape.outside:
            pending = max(pending, _copying_bytes(copied, results))
        steps.append((computing, results + packing + (0 if layer is shape.outside else streams), pending))
    work[Step.DISK] += total + sum(copied)
    work[Step.HASH] += total
    work[Step.ELEMENTWISE] += total
    joining = min(total, JOINED_BYTES)
    peaks: tuple[int, int | None]
    if model.device.type == "cpu":
        peaks = max(joining, *(max(computing, writing + pending) for computing, writing, pending in steps)), None
    else:
        peaks = max(joining, *(step[2] for step in steps)), max(max(step[:2]) for step in steps)
    text = text_cost(model, shape, size, has_data=has_data, data=data) if is_calibrated else TextCost()
    estimate = run_estimate(model, text, work, peaks)
    if is_fitted and (scratch := cost.scratch_bytes()) >= _NOTED_SCRATCH_BYTES:
        note = f"while it runs, it keeps {gib(scratch)} on disk beside the export"
        return replace(estimate, notes=(*estimate.notes, note))
    return estimate


def _copied_sizes(model: Model, plans: MatrixPlans) -> list[int]:
    """Return the bytes of each tensor that goes to the export as it is, in order."""
    rewritten = {matrix.source.module for matrix, (plan, *_) in plans.items() if plan.weight or plan.storage}
    return [
        info.nbytes
        for name, info in model.files.tensors.items()
        # A stack of experts is a tensor with no module of its own.
        if rewritten.isdisjoint((name, name.rpartition(".")[0], name.rpartition("_")[0]))
    ]


def _copying_bytes(sizes: list[int], pending: int) -> int:
    """Return the most that is held while these tensors join a shard. Each is there twice as it does."""
    peak = 0
    for size in sizes:
        peak = max(peak, pending + 2 * size)
        pending = size if pending + size > SHARD_BYTES else pending + size
    return peak


def _rounded_in(layer: LayerShape, plans: MatrixPlans, gptq_matrices: Collection[Matrix]) -> Iterator[_Rounded]:
    for unit in layer.units:
        counts, written = dict.fromkeys(("gptq", "mse", "clip", "rtn"), 0.0), 0
        for matrix in unit.unit.matrices:
            plan = plans[matrix][0]
            if plan.weight is not None and not plan.is_as_stored:
                # What is outside the decoder layers, or never runs, has no Hessian.
                has_hessian = matrix in gptq_matrices and layer.layer_idx is not None and not layer.is_draft
                counts["gptq" if has_hessian else plan.rounding] += matrix.rows / unit.rows
            if plan.weight is not None or plan.storage is not None:
                written += size_in_bytes(plan.weight, matrix.rows, matrix.cols)
        yield _Rounded(unit, counts["gptq"], counts["clip"] + counts["mse"], counts["rtn"], written)


def _rounding_bytes(rounded: _Rounded) -> int:
    """Return what rounding one group without calibration takes: its matrices as they are read, and then joined."""
    unit = rounded.unit
    if not rounded.by_clip + rounded.by_rtn:
        return 0
    return 2 * unit.rows * unit.cols * (unit.stored_bits // 8 if unit.stored_bits >= 16 else 4)


def _add_rounding(work: Work, rounded: list[_Rounded]) -> None:
    """Add the work of reading a layer's matrices, and of rounding what GPTQ does not."""
    for unit, by_gptq, by_clip, by_rtn, written_bytes in rounded:
        count = unit.rows * unit.cols
        work[Step.DISK] += unit.stored_bytes if written_bytes else 0
        work[Step.CLIP] += by_clip * count
        work[Step.RTN] += by_rtn * count
        work[Step.DEQUANTIZE] += (by_clip + by_rtn) * count if unit.stored_bits < 16 else 0
        work[Step.ELEMENTWISE] += (by_gptq + by_clip + by_rtn) * count * 3
        work[Step.CALL] += 150 * unit.num_matrices
