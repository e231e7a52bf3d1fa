"""Collect a layer's tensors as vLLM reads them, and convert each shard as soon as all of its tensors are in.

vLLM hands every rank the checkpoint's full tensors. Only the rank's own part goes to its device, and yet the
values are the same at any tensor-parallel size. No 16-bit copy of a quantized layer is kept.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.checkpoints.checkpoint import DAMAGED
from vllm_mixedq.checkpoints.storage import TensorSpec, describe, why_not_16_bit
from vllm_mixedq.engine.compat.offload import moved
from vllm_mixedq.engine.loading.geometry import Geometry, Span
from vllm_mixedq.engine.loading.scale_dtype import stored_scale_dtype
from vllm_mixedq.errors import CheckpointError
from vllm_mixedq.kernels.quantize import quantize
from vllm_mixedq.numerics import parts
from vllm_mixedq.numerics.checks import Checks
from vllm_mixedq.numerics.quantizer import require_finite
from vllm_mixedq.numerics.stored import StoredModule, info_of
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.schemes.schema import WHOLE

_16_BIT_SPECS = (TensorSpec("codes", ("weight",)),)
_DUMMY_RANGE = 1e-3


class LoadedShard(NamedTuple):
    """This rank's part of one shard, in the scheme that will be served."""

    plan: ShardPlan
    weight: QuantizedWeight | Tensor
    input_scale: Tensor | None


class LoadDevices(NamedTuple):
    """The devices that weights pass through as they load."""

    compute: torch.device
    """Where weights are converted, and will run."""
    staging: torch.device
    """Where they are kept until loading ends."""


def tensor_specs(plan: ShardPlan) -> tuple[TensorSpec, ...]:
    """Return the tensors that the checkpoint can hold for a shard."""
    return plan.storage.specs if plan.storage else _16_BIT_SPECS


class LayerLoader:
    """Receives the tensors of one linear layer, or of one expert's projection, and converts them into shards.

    An expert's loader gets `stack_checks`, which are evaluated once for all the experts.
    """

    def __init__(
        self,
        plan: LayerPlan,
        geometry: Geometry,
        dtype: torch.dtype,
        devices: LoadDevices,
        stack_checks: Checks | None = None,
    ) -> None:
        self._checks, self._is_expert = stack_checks or Checks(), stack_checks is not None
        self._plan = plan
        self._geometry = geometry
        self._dtype = dtype
        self._device, self._staging_device = devices
        self._pending: dict[tuple[int, ...], dict[str, Tensor]] = defaultdict(dict)
        self._loaded: dict[int, LoadedShard] = {}

    @torch.no_grad()
    def receive(self, leaf: str, tensor: Tensor, shard_id: Any = None) -> None:
        """Take the tensor called `leaf` of one shard, of several, or with no `shard_id`, of the whole layer."""
        ids = self._geometry.shard_ids
        wanted = ids if shard_id is None else shard_id if isinstance(shard_id, tuple) else (shard_id,)
        numbers = tuple(ids.index(one) for one in wanted)
        plan, name = self._plan.shards[numbers[0]], self._module_name(numbers)
        spec = next((spec for spec in tensor_specs(plan) if leaf in spec.names), None)
        if spec is None or any(self._plan.shards[number].storage != plan.storage for number in numbers):
            raise CheckpointError(f"{describe(name, leaf)} is not what the config says of that layer. {DAMAGED}")
        if not spec.required:
            self._check_unexpected(numbers, spec, leaf, tensor)
            return
        tensors = self._pending[numbers]
        # Loaders that read straight into GPU memory reuse their buffers.
        tensors[leaf] = tensor if tensor.is_cpu else tensor.clone()
        if not _missing(plan, tensors):
            self._convert(numbers, name, self._pending.pop(numbers))

    def fill_with_dummy_weights(self) -> None:
        """Complete every shard with random values, for `--load-format dummy`."""
        generator = torch.Generator(self._device).manual_seed(0)
        for number, plan in enumerate(self._plan.shards):
            size = len(self._geometry.rows[number]), len(self._geometry.cols)
            values = torch.empty(size, dtype=self._dtype, device=self._device)
            values.uniform_(-_DUMMY_RANGE, _DUMMY_RANGE, generator=generator)
            weight = values if plan.weight is None else quantize(values, plan.weight, "rtn", plan.hadamard_block)
            # The same kernel then runs as on real weights, and a rank that joins later can be sent them.
            if isinstance(weight, QuantizedWeight) and (scale_dtype := stored_scale_dtype(plan)):
                weight = replace(weight, scales=weight.scales.to(scale_dtype))
            input_scale = values.new_ones(1, dtype=torch.float32) if plan.uses_stored_input_scale else None
            self._loaded[number] = LoadedShard(plan, moved(weight, self._staging_device), input_scale)

    @property
    def is_complete(self) -> bool:
        return len(self._loaded) == len(self._plan.shards)

    def finish(self) -> list[LoadedShard]:
        """Return the shards, or raise an error that names the first tensor that was not received."""
        for number, plan in enumerate(self._plan.shards):
            if number not in self._loaded:
                numbers = next((waiting for waiting in self._pending if number in waiting), (number,))
                leaf = _missing(plan, self._pending[numbers])[0]
                raise CheckpointError(f"the tensor {describe(self._module_name(numbers), leaf)} is missing. {DAMAGED}")
        if not self._is_expert:
            self._checks.raise_first()
        return [self._loaded.pop(number) for number in range(len(self._plan.shards))]

    def _module_name(self, numbers: tuple[int, ...]) -> str:
        layer = self._plan.layer
        names = {layer.names_on_disk(layer.shards[number])[0] for number in numbers}
        return names.pop() if len(names) == 1 else layer.fused_names[0]

    def _shape(self, numbers: tuple[int, ...]) -> tuple[int, int]:
        return sum(self._geometry.rows[number].total for number in numbers), self._geometry.cols.total

    def _check_unexpected(self, numbers: tuple[int, ...], spec: TensorSpec, leaf: str, tensor: Tensor) -> None:
        """Refuse an optional tensor that would change the weight, which may have been converted without it."""
        storage = self._plan.shards[numbers[0]].storage
        if storage is not None and spec.role in ("column_groups", "zeros"):
            alone, name = replace(storage, specs=(spec,)), self._module_name(numbers)
            StoredModule(alone, name, {leaf: tensor}, self._shape(numbers), self._device).require_no_effect()

    def _convert(self, numbers: tuple[int, ...], name: str, tensors: dict[str, Tensor]) -> None:
        storage, shape = self._plan.shards[numbers[0]].storage, self._shape(numbers)
        stored = StoredModule(storage, name, tensors, shape, self._device, self._checks) if storage else None
        whole = stored or _checked_16_bit(name, tensors["weight"], shape)
        first = 0
        for number in numbers:
            plan, span = self._plan.shards[number], self._geometry.rows[number]
            # An expert that no calibration token reached has a scale of zero, and takes that of the others.
            input_scale = (
                stored.input_scale(may_be_zero=self._is_expert) if stored and plan.uses_stored_input_scale else None
            )
            weight = self._local_part(plan, whole, first, span, describe(name, "weight"))
            self._loaded[number] = LoadedShard(plan, moved(weight, self._staging_device), input_scale)
            first += span.total

    def _local_part(
        self, plan: ShardPlan, whole: StoredModule | Tensor, first: int, span: Span, name: str
    ) -> QuantizedWeight | Tensor:
        """Return this rank's part of the shard that starts at row `first`."""
        rows, cols = (slice(axis.start, axis.stop) for axis in (span, self._geometry.cols))
        if isinstance(whole, StoredModule) and plan.is_as_stored:
            return whole.weight(parts.shifted(rows, first), cols)
        matrix: parts.PlainMatrix | parts.StoredMatrix
        if isinstance(whole, StoredModule):
            matrix = parts.StoredMatrix(whole, first, span.total)
        else:
            matrix = parts.PlainMatrix(whole[first : first + span.total], self._device)
        if plan.weight is None:
            local = matrix.fetch(rows, cols, self._dtype)
            is_a_view = isinstance(whole, Tensor) and local.device == whole.device
            local = local.clone(memory_format=torch.contiguous_format) if is_a_view else local.contiguous()
            require_finite(local, name, self._checks)
            return local
        if self._device.type != "cpu":
            return parts.quantize_part(
                matrix,
                rows,
                cols,
                plan.weight,
                rounding=plan.rounding,
                hadamard_block=plan.hadamard_block,
                name=name,
                checks=self._checks,
            )
        # Nothing is copied on the CPU, and its library quantizes whole blocks fastest.
        block = (WHOLE, WHOLE) if plan.weight.global_scale else plan.weight.block
        window = parts.window_of(matrix.shape, rows, cols, block, plan.hadamard_block)
        weight = quantize(matrix.fetch(*window), plan.weight, plan.rounding, plan.hadamard_block, self._device, name)
        return parts.cut(weight, window, rows, cols)


def _missing(plan: ShardPlan, tensors: dict[str, Tensor]) -> list[str]:
    return [spec.names[0] for spec in tensor_specs(plan) if spec.required and tensors.keys().isdisjoint(spec.names)]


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
