"""Collect a layer's tensors as vLLM reads them, and convert each shard as soon as it is whole.

vLLM hands every rank the checkpoint's full tensors. They are quantized or unpacked before they are cut,
so the values are the same at any tensor-parallel size, and no 16-bit copy of a quantized layer is kept.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.engine.geometry import Geometry, Span
from vllm_mixedq.engine.offload import moved
from vllm_mixedq.errors import CheckpointError
from vllm_mixedq.kernels.cpu_quantizer import quantize
from vllm_mixedq.numerics import sharding
from vllm_mixedq.numerics.quantizer import require_finite
from vllm_mixedq.numerics.stored import StoredModule, info_of
from vllm_mixedq.numerics.weights import QuantizedWeight, dequantize
from vllm_mixedq.recipes.checkpoint import DAMAGED
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.recipes.storage import Slot, describe, why_not_16_bit
from vllm_mixedq.schemes.schema import WHOLE, ceil_div

_PLAIN_SLOTS = (Slot("codes", ("weight",)),)
_DUMMY_RANGE = 1e-3


class LoadedShard(NamedTuple):
    plan: ShardPlan
    weight: QuantizedWeight | Tensor
    input_scale: Tensor | None


class Places(NamedTuple):
    device: torch.device
    """Where weights are converted, and will run."""
    waiting: torch.device
    """Where they wait for the end of loading."""


def slots_of(plan: ShardPlan) -> tuple[Slot, ...]:
    return plan.storage.slots if plan.storage else _PLAIN_SLOTS


class LayerLoader:
    def __init__(self, plan: LayerPlan, geometry: Geometry, dtype: torch.dtype, places: Places) -> None:
        self._plan = plan
        self._geometry = geometry
        self._dtype = dtype
        self._device, self._waiting_place = places
        self._pending: dict[tuple[int, ...], dict[str, Tensor]] = defaultdict(dict)
        self._loaded: dict[int, LoadedShard] = {}

    @torch.no_grad()
    def receive(self, leaf: str, tensor: Tensor, shard_id: Any = None) -> None:
        """Take the tensor called `leaf` of one shard, of several, or with no `shard_id`, of the whole layer."""
        ids = self._geometry.shard_ids
        wanted = ids if shard_id is None else shard_id if isinstance(shard_id, tuple) else (shard_id,)
        numbers = tuple(ids.index(one) for one in wanted)
        plan, name = self._plan.shards[numbers[0]], self._module_name(numbers)
        slot = next((slot for slot in slots_of(plan) if leaf in slot.names), None)
        if slot is None or any(self._plan.shards[number].storage != plan.storage for number in numbers):
            raise CheckpointError(f"{describe(name, leaf)} is not what the config says of that layer. {DAMAGED}")
        if not slot.required:
            return
        tensors = self._pending[numbers]
        # Loaders that read straight into GPU memory reuse their buffers.
        tensors[leaf] = tensor if tensor.is_cpu else tensor.clone()
        if not _missing(plan, tensors):
            self._convert(numbers, name, self._pending.pop(numbers))

    def fill_with_dummy_weights(self) -> None:
        generator = torch.Generator(self._device).manual_seed(0)
        for number, plan in enumerate(self._plan.shards):
            size = len(self._geometry.rows[number]), len(self._geometry.cols)
            values = torch.empty(size, dtype=self._dtype, device=self._device)
            values.uniform_(-_DUMMY_RANGE, _DUMMY_RANGE, generator=generator)
            weight = values if plan.weight is None else quantize(values, plan.weight, "rtn", plan.hadamard_block)
            input_scale = values.new_ones(1, dtype=torch.float32) if plan.uses_stored_input_scale else None
            self._loaded[number] = LoadedShard(plan, moved(weight, self._waiting_place), input_scale)

    @property
    def is_complete(self) -> bool:
        return len(self._loaded) == len(self._plan.shards)

    def finish(self) -> list[LoadedShard]:
        """Hand over the shards, or name the first tensor that never came."""
        for number, plan in enumerate(self._plan.shards):
            if number not in self._loaded:
                numbers = next((waiting for waiting in self._pending if number in waiting), (number,))
                leaf = _missing(plan, self._pending[numbers])[0]
                raise CheckpointError(f"the tensor {describe(self._module_name(numbers), leaf)} is missing. {DAMAGED}")
        return [self._loaded.pop(number) for number in range(len(self._plan.shards))]

    def _module_name(self, numbers: tuple[int, ...]) -> str:
        layer = self._plan.layer
        names = {layer.names_on_disk(layer.shards[number])[0] for number in numbers}
        return names.pop() if len(names) == 1 else layer.fused_names[0]

    def _convert(self, numbers: tuple[int, ...], name: str, tensors: dict[str, Tensor]) -> None:
        storage = self._plan.shards[numbers[0]].storage
        spans = [self._geometry.rows[number] for number in numbers]
        shape = sum(span.total for span in spans), self._geometry.cols.total
        stored = StoredModule(storage, name, tensors, shape, self._device) if storage else None
        whole = stored.weight() if stored else _checked_16_bit(name, tensors["weight"], shape)
        first = 0
        for number, span in zip(numbers, spans, strict=True):
            plan, last = self._plan.shards[number], first + span.total
            shard = whole[first:last] if isinstance(whole, Tensor) else sharding.take_rows(whole, first, last)
            input_scale = stored.input_scale() if stored and plan.uses_stored_input_scale else None
            weight = self._local_part(plan, shard, span, describe(name, "weight"))
            self._loaded[number] = LoadedShard(plan, moved(weight, self._waiting_place), input_scale)
            first = last

    def _local_part(
        self, plan: ShardPlan, shard: QuantizedWeight | Tensor, rows: Span, name: str
    ) -> QuantizedWeight | Tensor:
        cols = self._geometry.cols
        if isinstance(shard, QuantizedWeight):
            if plan.is_as_stored:
                return _cut(shard, rows.start, rows.stop, cols.start, cols.stop)
            shard = dequantize(shard, torch.float32 if plan.weight else self._dtype)
        if plan.weight is None:
            local = shard[rows.start : rows.stop, cols.start : cols.stop]
            local = local.to(self._device, self._dtype, copy=True, memory_format=torch.contiguous_format)
            require_finite(local, name)
            return local
        # Only the blocks that this rank touches are quantized, unless a scale depends on the rest.
        height, width = (WHOLE, WHOLE) if plan.weight.global_scale else plan.weight.block
        row_window, col_window = _whole_blocks(rows, height), _whole_blocks(cols, width)
        if col_window.start % plan.hadamard_block or col_window.stop % plan.hadamard_block:
            col_window = slice(0, cols.total)
        weight = quantize(
            shard[row_window, col_window], plan.weight, plan.rounding, plan.hadamard_block, self._device, name
        )
        top, left = row_window.start, col_window.start
        return _cut(weight, rows.start - top, rows.stop - top, cols.start - left, cols.stop - left)


def _missing(plan: ShardPlan, tensors: dict[str, Tensor]) -> list[str]:
    return [slot.names[0] for slot in slots_of(plan) if slot.required and tensors.keys().isdisjoint(slot.names)]


def require_16_bit(name: str, weight: Tensor) -> None:
    if problem := why_not_16_bit(name, {"weight": info_of(weight)}):
        raise CheckpointError(f"{problem}, but the config has it in 16 bits. {DAMAGED}")


def _checked_16_bit(name: str, weight: Tensor, shape: tuple[int, int]) -> Tensor:
    require_16_bit(name, weight)
    if weight.shape != shape:
        raise CheckpointError(
            f"{describe(name, 'weight')} has shape {list(weight.shape)}, where the model has {list(shape)}. {DAMAGED}"
        )
    return weight


def _whole_blocks(span: Span, side: int) -> slice:
    if side == WHOLE:
        return slice(0, span.total)
    return slice(span.start // side * side, min(ceil_div(span.stop, side) * side, span.total))


def _cut(weight: QuantizedWeight, top: int, bottom: int, left: int, right: int) -> QuantizedWeight:
    return sharding.take_columns(sharding.take_rows(weight, top, bottom), left, right)
