"""Read a matrix from its checkpoint, as it is stored or as a plan serves it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_mixedq.checkpoints.checkpoint import DAMAGED
from vllm_mixedq.checkpoints.storage import Storage
from vllm_mixedq.errors import CheckpointError, UnsupportedError, quoted
from vllm_mixedq.kernels.quantize import quantize
from vllm_mixedq.numerics.quantizer import require_finite
from vllm_mixedq.numerics.stored import StoredModule
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.planner.model.files import ModelFiles
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.recipes.plans import ShardPlan


def stored_module(files: ModelFiles, matrix: Matrix, storage: Storage, device: torch.device) -> StoredModule:
    module = matrix.source.module
    if matrix.source.expert is not None:
        raise UnsupportedError(
            f"{quoted(module)} stacks experts that are already quantized, which only the engine reads. "
            "Start from the 16-bit model."
        )
    return StoredModule(storage, module, files.read_module(module), (matrix.rows, matrix.cols), device)


def read_weight(files: ModelFiles, matrix: Matrix, storage: Storage | None, device: torch.device) -> Tensor:
    """Return `[N, K]` in the checkpoint's own type, or in float32 if it is quantized there."""
    source = matrix.source
    if storage is not None:
        return dequantize(stored_module(files, matrix, storage, device).weight())
    if source.tensor not in files.tensors:
        raise CheckpointError(f"the tensor {quoted(source.tensor)} is missing. {DAMAGED}")
    weight = files.read(source.tensor, source.expert)
    if source.is_transposed and weight.ndim == 2:
        weight = weight.T
    if source.rows is not None:
        weight = weight[slice(*source.rows)].clone()
    if weight.shape != (matrix.rows, matrix.cols):
        raise CheckpointError(
            f"{quoted(source.tensor)} has shape {list(files.tensors[source.tensor].shape)}, where the model has a "
            f"{matrix.rows} x {matrix.cols} weight. {DAMAGED}"
        )
    weight = weight.contiguous().to(device)
    require_finite(weight, quoted(source.tensor))
    return weight


def served_weight(weight: Tensor, plans: Sequence[ShardPlan]) -> Tensor:
    """Return what the engine multiplies by, given the weight as `read_weight` returns it."""
    if all(plan.weight is None or plan.is_as_stored for plan in plans):
        return weight
    parts = []
    for plan, part in zip(plans, weight.split([plan.shard.rows or 0 for plan in plans]), strict=True):
        if plan.weight is not None and not plan.is_as_stored:
            part = dequantize(quantize(part, plan.weight, plan.rounding, plan.hadamard_block))
        parts.append(part.float())
    return parts[0] if len(parts) == 1 else torch.cat(parts)
