"""Read rows of a weight that is laid out for a kernel, so that an embedding and its tied head share one copy."""

import torch
from torch import Tensor, nn

from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.matmul import Matmul
from vllm_mixedq.numerics import hadamard


def rows_of(matmul: Matmul, owner: nn.Module, ids: Tensor) -> Tensor:
    """Return float32 `[*ids.shape, cols]`."""
    tensors = [owner._parameters[name] for name in matmul._names[:4]]
    rows = look_up(ids.flatten(), *tensors, matmul._description)
    return hadamard.rotate(rows, matmul._hadamard_block).view(*ids.shape, rows.shape[1])


def _look_up(
    ids: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, global_scales: Tensor | None, description: str
) -> Tensor:
    job = ops.Multiplication.parse(description)
    if not len(ids):
        return _fake_look_up(ids, description)
    return ops.kernel_named(job.kernel).look_up(job.weight_from(codes, scales, zeros, global_scales), ids).contiguous()


def _fake_look_up(ids: Tensor, *arguments: object) -> Tensor:
    return ids.new_empty(ids.shape[0], ops.Multiplication.parse(str(arguments[-1])).cols, dtype=torch.float32)


_LIBRARY = torch.library.Library("mixedq", "FRAGMENT")
_LIBRARY.define(
    "look_up(Tensor ids, Tensor codes, Tensor scales, Tensor? zeros, Tensor? global_scales, str description) -> Tensor"
)
_LIBRARY.impl("look_up", _look_up, "CompositeExplicitAutograd")
torch.library.register_fake("mixedq::look_up", _fake_look_up, lib=_LIBRARY)

look_up = torch.ops.mixedq.look_up.default
