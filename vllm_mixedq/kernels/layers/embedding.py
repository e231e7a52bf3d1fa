"""The op that reads rows of a weight in its kernel's layout, so that an embedding and its tied head share one copy."""

import torch
from torch import Tensor

from vllm_mixedq.kernels import ops


def _look_up(
    ids: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, global_scales: Tensor | None, description: str
) -> Tensor:
    spec = ops.OpSpec.parse(description)
    if not len(ids):
        return _fake_look_up(ids, description)
    return (
        ops.kernel_named(spec.kernel).look_up(spec.weight_from(codes, scales, zeros, global_scales), ids).contiguous()
    )


def _fake_look_up(ids: Tensor, *arguments: object) -> Tensor:
    return ids.new_empty(ids.shape[0], ops.OpSpec.parse(str(arguments[-1])).cols, dtype=torch.float32)


_LIBRARY = torch.library.Library("mixedq", "FRAGMENT")
_LIBRARY.define(
    "look_up(Tensor ids, Tensor codes, Tensor scales, Tensor? zeros, Tensor? global_scales, str description) -> Tensor"
)
_LIBRARY.impl("look_up", _look_up, "CompositeExplicitAutograd")
torch.library.register_fake("mixedq::look_up", _fake_look_up, lib=_LIBRARY)

look_up = torch.ops.mixedq.look_up.default
