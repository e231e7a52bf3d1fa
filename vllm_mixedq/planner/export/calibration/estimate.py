"""The work and the memory of calibrating on text. The counts mirror the rest of this package."""

from collections.abc import Mapping

from vllm_mixedq.numerics.gptq.fisher import MAX_BAND_ROWS, num_turns
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.export.calibration.calibrator import copies_of_a_token, num_gradient_samples, tokens_per_batch
from vllm_mixedq.planner.export.calibration.expert_fit import TOKENS_AT_ONCE
from vllm_mixedq.planner.export.effort import Effort
from vllm_mixedq.planner.model import memory
from vllm_mixedq.planner.model.costs.shapes import LayerShape, ModelShape, UnitShape
from vllm_mixedq.planner.model.costs.work import Step, Work
from vllm_mixedq.planner.model.forward import TOKENS_PER_BATCH
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.precision import fast_dtype
from vllm_mixedq.schemes.schema import ceil_div

Fitted = Mapping[UnitShape, float]
"""A layer's units that GPTQ rounds, each with the number of its groups."""

_NUM_STREAMS_NAMES = ("altup_num_inputs", "hc_mult")
# The allocator cannot reuse all that is freed.
_FRAGMENTATION = 1.15
# The passes over each weight for one candidate scale, and for one round of descent. They run in the cache, at about
# this share of the time of a pass through memory.
_CANDIDATE_PASSES, _DESCENT_PASSES, _IN_CACHE = 10, 50, 0.2


class CalibrationCost:
    """Counts for one run. `effort` is None if it only finds static scales."""

    def __init__(self, model: Model, shape: ModelShape, size: SampleSize, effort: Effort | None) -> None:
        self._model, self._shape, self._length, self._effort = model, shape, size.seq_length, effort
        self._num_tokens = size.num_samples * size.seq_length
        self._batch_tokens = min(size.num_samples, max(1, tokens_per_batch(model) // size.seq_length)) * size.seq_length
        self._copies = copies_of_a_token(model)
        self._gradient_tokens = num_gradient_samples(effort, *size) * size.seq_length if effort else 0
        self._narrow = fast_dtype(model.device).itemsize if effort else 4
        # Some models carry several streams, and some look up an input for each layer before the first one runs.
        self._width = shape.hidden_size * max(getattr(model.config, name, None) or 1 for name in _NUM_STREAMS_NAMES)
        per_layer = len(shape.layers) * (getattr(model.config, "hidden_size_per_layer_input", None) or 0)
        self.stream_bytes = 4 * self._num_tokens * (self._width * (2 if effort else 1) + per_layer)
        """The hidden states of the unquantized model and of the quantized one, which are always held."""

    def add_sweep(self, work: Work) -> None:
        """Add the backward sweep, but for its Fisher matrices."""
        shape, tokens = self._shape, self._gradient_tokens
        if self._effort is None:
            return
        work.add_loading(shape.outside, times=2, from_disk=0)
        work[Step.FLOAT32_MATMUL] += 4 * tokens * shape.vocab_size * shape.hidden_size
        work[Step.ELEMENTWISE] += 6 * tokens * shape.vocab_size
        for layer in shape.layers:
            work.add_loading(layer, times=2, from_disk=2)
            work.add_passes(layer, self._length, tokens, ceil_div(tokens, TOKENS_PER_BATCH), 3.2)
            work[Step.DISK] += 2 * 4 * tokens * shape.hidden_size

    def sweep_bytes(self) -> int:
        if self._effort is None:
            return 0
        shape, batch = self._shape, min(self._gradient_tokens, max(1, TOKENS_PER_BATCH // self._length) * self._length)
        needs = memory.memory_needs(self._model, batch, seq_length=self._length, shape=shape)
        grams = max(sum(map(self._fisher_values, layer.units)) for layer in shape.layers)
        spared = min(layer.loaded_bytes(4) - self._loaded_bytes(layer) for layer in shape.layers)
        streams = self.stream_bytes // 2 + 4 * 4 * (self._gradient_tokens - batch) * self._width
        streams += 4 * 5 * batch * (self._copies - 1) * shape.hidden_size
        return streams + max(needs.one_layer - spared + 6 * grams, needs.outside)

    def scratch_bytes(self) -> int:
        """Return the most that the run keeps on disk beside the export."""
        layers = self._shape.layers
        fisher = 2 * sum(self._fisher_values(unit) for layer in layers for unit in layer.units)
        inputs = 4 * self._gradient_tokens * self._width * len(layers)
        return fisher + max(inputs, 2 * self.stream_bytes)

    def add_layer(self, work: Work, layer: LayerShape, fitted: Fitted) -> None:
        # A linear layer runs to fit the next one of its block, and once more when they all are. Experts run once.
        experts = sum(unit.rows * unit.cols * unit.groups_per_token for unit in layer.units if unit.num_groups > 1)
        passes = 1 + (2 - experts / max(1, layer.active_weights) if fitted else bool(self._effort))
        work.add_loading(layer, from_disk=0)
        work.add_passes(layer, self._length, self._num_tokens, ceil_div(self._num_tokens, self._batch_tokens), passes)
        work[Step.DISK] += self.stream_bytes
        for unit, groups in fitted.items():
            self._add_rounding(work, unit, groups)

    def _add_rounding(self, work: Work, unit: UnitShape, groups: float) -> None:
        effort, rows, cols = self._effort, unit.rows, unit.cols
        assert effort is not None
        tokens, weights = self._num_tokens * unit.groups_per_token / unit.num_groups, groups * rows * cols
        work.add_factoring(cols, tokens, times=groups)
        work.add_factoring(cols, 0, times=groups * bool(effort.num_candidates))
        # The refit: products of the error and the input, and three triangular solves. Experts share gate and up's.
        refits = (1, self._num_tokens) if unit.num_groups > 1 and not _is_down(unit) else (groups, tokens)
        work[Step.FLOAT32_MATMUL] += refits[0] * min(rows, cols) * cols * (2 * refits[1] + 5 * cols)
        work[Step.FLOAT32_MATMUL] += weights * cols * (3 + 4 * (effort.descent_rounds + bool(effort.descent_rounds)))
        work[Step.GPTQ] += weights
        passes = _CANDIDATE_PASSES * effort.num_candidates + _DESCENT_PASSES * effort.descent_rounds
        work[Step.ELEMENTWISE] += weights * _IN_CACHE * passes
        work[Step.DEQUANTIZE] += weights
        turns = max((num_turns(n, self._gradient_tokens, effort.num_row_blocks) for n in self._bands(unit)), default=1)
        work[Step.GPTQ_COLUMN] += groups * cols * turns
        work[Step.CALL] += groups * turns * cols / 64 * (30 * bool(effort.num_candidates) + 20 * effort.descent_rounds)
        for band in self._bands(unit):
            work.add_factoring(band, self._gradient_tokens, times=1)
            work[Step.FLOAT32_MATMUL] += groups * band**2 * cols

    def layer_bytes(self, layer: LayerShape, fitted: Fitted) -> int:
        """Return the most that calibrating a layer holds, beside the streams and the results."""
        targets = self._narrow * self._num_tokens * sum(self._target_width(unit) for unit in fitted)
        replayed = 4 * self._num_tokens * self._shape.hidden_size * bool(fitted)
        fisher = 2 * sum(map(self._fisher_values, fitted))
        dense = [unit for unit in layer.units if unit.num_groups == 1]
        widest = max((unit.rows * unit.groups_per_token / unit.num_groups for unit in layer.units), default=0)
        traced = sum(unit.cols for unit in dense) + 8 * self._width + 3 * (self._copies - 1) * self._shape.hidden_size
        running = 4 * self._batch_tokens * (traced + max(1.5 * widest, layer.mixer.working_values(self._length)))
        working = max([running, *(self._fitting_bytes(unit, layer, running) for unit in fitted)])
        return self._loaded_bytes(layer) + targets + replayed + fisher + int(_FRAGMENTATION * working)

    def _fitting_bytes(self, unit: UnitShape, layer: LayerShape, running: float) -> float:
        square, weights = 4 * unit.cols**2, 4 * unit.rows * unit.cols
        summing = running / 2 + 2.25 * square + 2 * min(weights, square)
        rounding = max(4 * square + 6 * min(weights, square), 6 * square + 2 * weights, 4 * square + 6 * weights)
        if unit.num_groups == 1:
            return max(summing, rounding + 6 * self._fisher_values(unit))
        inner = min(other.cols for other in layer.units if other.num_groups > 1 and _is_down(other))
        held = self._shape.hidden_size * (self._narrow + 8) + self._narrow * unit.groups_per_token * inner
        return (
            self._num_tokens * held + min(self._num_tokens, TOKENS_AT_ONCE) * 4 * 3 * (unit.rows + unit.cols) + rounding
        )

    def _target_width(self, unit: UnitShape) -> int:
        if unit.num_groups > 1:
            return self._shape.hidden_size
        return min(unit.rows, unit.cols) if unit.group_size == 1 else unit.cols

    def _loaded_bytes(self, layer: LayerShape) -> int:
        experts = sum(unit.num_weights for unit in layer.units if unit.num_groups > 1)
        return layer.loaded_bytes(4) - experts * (4 - self._narrow)

    def _bands(self, unit: UnitShape) -> list[int]:
        """Return the rows of each of a unit's Fisher matrices."""
        if self._effort is None or self._effort.num_row_blocks == 1 or unit.is_protected:
            return []
        if unit.num_groups > 1 and not _is_down(unit):
            return []
        counts = ((m.rows, ceil_div(m.rows, MAX_BAND_ROWS)) for m in unit.unit.matrices[: unit.group_size])
        return [ceil_div(rows, count) for rows, count in counts for _ in range(count)]

    def _fisher_values(self, unit: UnitShape) -> int:
        return sum(band**2 for band in self._bands(unit))


def _is_down(unit: UnitShape) -> bool:
    return unit.unit.name.endswith("down_proj")
