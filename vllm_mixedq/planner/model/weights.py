"""Read a matrix from its checkpoint, as it is stored or as a plan serves it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.checkpoints.checkpoint import DAMAGED
from vllm_mixedq.checkpoints.storage import FLOAT_DTYPES, Packing, Storage
from vllm_mixedq.errors import CheckpointError, UnsupportedError, quoted
from vllm_mixedq.kernels.quantize import quantize
from vllm_mixedq.numerics.quantizer import require_finite
from vllm_mixedq.numerics.stored import StoredModule
from vllm_mixedq.numerics.weights import QuantizedWeight, dequantize
from vllm_mixedq.planner.model.modules import Matrix, TensorSource
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.recipes.plans import ShardPlan
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import WHOLE


class StoredMatrix(NamedTuple):
    """A matrix that is quantized on disk, as some rows of a stored module."""

    module: StoredModule
    rows: slice | None = None

    def weight(self) -> QuantizedWeight:
        return self.module.weight(self.rows)

    def input_scale(self) -> Tensor:
        return self.module.input_scale()


def tensor_names(files: ModelFiles, module: str) -> dict[str, str]:
    """Return the names on disk of a module's or a stack's tensors, by their names within it. A bias is left out."""
    index = files.checkpoint.tensors
    if module in index:
        return {leaf: f"{module}.{leaf}" for leaf in index.modules[module] if leaf != "bias"}
    parent = module.rpartition(".")[0]
    # A stack's tensors are its parent's, and the index gives them a module's names.
    on_disk = {id(info): f"{parent}.{leaf}" for leaf, info in index.modules.get(parent, {}).items()}
    return {leaf: on_disk[id(info)] for leaf, info in (index.tensors_of(module) or {}).items() if leaf != "bias"}


def stored_matrix(files: ModelFiles, matrix: Matrix, storage: Storage, device: torch.device) -> StoredMatrix:
    source = matrix.source
    if source.rows is None:
        shape = matrix.rows, matrix.cols
        return StoredMatrix(StoredModule(storage, source.module, files.read_module(source.module), shape, device))
    tensors = {}
    for leaf, name in tensor_names(files, source.module).items():
        is_stacked = source.expert is not None and math.prod(files.tensors[name].shape) > 1
        tensor = files.read(name, source.expert if is_stacked else None)
        if tensor.ndim == 3:  # MXFP4's codes come in blocks
            tensor = tensor.flatten(1)
        tensors[leaf] = tensor.T.contiguous() if source.is_transposed and tensor.ndim == 2 else tensor
    codes = next(tensor for leaf, tensor in tensors.items() if storage.role_of(leaf) == "codes")
    start, stop, step = source.rows
    height = max(stop, matrix.rows * round(_shape_of(storage, codes.shape)[0] / matrix.rows))
    if step == 1:
        return StoredMatrix(
            StoredModule(storage, source.module, tensors, (height, matrix.cols), device), slice(start, stop)
        )
    if storage.weight.block[0] not in (1, WHOLE) or storage.is_transposed:
        raise UnsupportedError(
            f"{quoted(source.module)} interleaves gate and up inside blocks of {name_of(storage.weight)}, which cannot "
            "be taken apart. Start from the 16-bit model."
        )
    own = {leaf: t[start:stop:step].contiguous() if t.shape[:1] == (height,) else t for leaf, t in tensors.items()}
    return StoredMatrix(StoredModule(storage, source.module, own, (matrix.rows, matrix.cols), device))


def _shape_of(storage: Storage, codes: Sequence[int]) -> tuple[int, int]:
    """Return the `(N, K)` of a weight whose codes have this shape and no padding."""
    (first, second), bits = codes[-2:], storage.weight.element.bits
    return {
        Packing.BYTES: (first, second),
        Packing.BYTE_STREAM: (first, second * 8 // bits),
        Packing.WORDS: (first, second * 32 // bits),
        Packing.GPTQ: (second, first * 32 // bits),
    }.get(storage.packing, (second * 32 // bits, first))


def shape_on_disk(files: ModelFiles, module: str) -> tuple[int, ...]:
    """Return the shape that a module's weight has in 16 bits."""
    tensors, storage = files.checkpoint.tensors.modules[module], files.checkpoint.storage_of((module,), (), None)
    if storage is None:
        return tensors["weight"].shape
    if "weight_shape" in tensors and files.has_weights:
        return tuple(files.read(f"{module}.weight_shape").tolist())
    codes = next(info.shape for leaf, info in tensors.items() if storage.role_of(leaf) == "codes")
    return (*codes[:-2], *_shape_of(storage, codes))


def matrix_on_disk(files: ModelFiles, module: str) -> Matrix:
    """Return the matrix of a module whose shape only the checkpoint gives. Raise if it is not 2-D."""
    if len(shape := shape_on_disk(files, module)) != 2:
        raise UnsupportedError(
            f"{quoted(module)} is not one matrix, so mixedq cannot read it. Start from the 16-bit model."
        )
    return Matrix(
        module, shape[0], shape[1], TensorSource(module, f"{module}.weight"), f"{module}.bias" in files.tensors
    )


def dequantized(files: ModelFiles, module: str) -> Tensor:
    """Return the float32 weight of a quantized module that is in no unit."""
    storage = files.checkpoint.storage_of((module,), (), None)
    return read_weight(files, matrix_on_disk(files, module), storage, torch.device("cpu"))


def require_shape(files: ModelFiles, matrix: Matrix) -> None:
    """Raise if a 16-bit matrix on disk is not of the shape that the config gives it."""
    source = matrix.source
    info = files.tensors.get(source.tensor)
    if info is None or info.dtype not in FLOAT_DTYPES:
        return
    shape = info.shape[source.expert is not None :][:: -1 if source.is_transposed else 1]
    if shape and source.rows:
        shape = (len(range(shape[0])[slice(*source.rows)]), *shape[1:])
    if shape != (matrix.rows, matrix.cols) or (source.expert or 0) >= info.shape[0]:
        raise CheckpointError(
            f"{quoted(source.tensor)} has shape {list(info.shape)}, where the model has a "
            f"{matrix.rows} x {matrix.cols} weight. {DAMAGED}"
        )


def read_weight(files: ModelFiles, matrix: Matrix, storage: Storage | None, device: torch.device) -> Tensor:
    """Return `[N, K]` in the checkpoint's own type, or in float32 if it is quantized there."""
    source = matrix.source
    if storage is not None:
        return dequantize(stored_matrix(files, matrix, storage, device).weight())
    if source.tensor not in files.tensors:
        raise CheckpointError(f"the tensor {quoted(source.tensor)} is missing. {DAMAGED}")
    weight = files.read(source.tensor, source.expert)
    weight = weight.T if source.is_transposed else weight
    if source.rows is not None:
        weight = weight[slice(*source.rows)].clone()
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
