"""One projection of a layer's experts, as stacks that each hold the experts of one scheme."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import Routing, renumbered
from vllm_mixedq.kernels.layers import experts, mixed
from vllm_mixedq.kernels.layers.packed_weight import PackedWeight, shared_input_layout
from vllm_mixedq.kernels.ops import OpSpec
from vllm_mixedq.numerics import hadamard
from vllm_mixedq.numerics.weights import QuantizedWeight, lay_out_input


def indices_of(members: Sequence[int], num_experts: int, device: torch.device) -> Tensor | None:
    """Return each expert's index in a stack of `members`, or -1. A stack that has them all needs none."""
    if len(members) >= num_experts:
        return None
    indices = torch.full((num_experts,), -1, dtype=torch.int32, device=device)
    indices[list(members)] = torch.arange(len(members), dtype=torch.int32, device=device)
    return indices


class ExpertStack(PackedWeight):
    """A packed weight with the outputs from `first_row` on, for the experts in `members`, by their local numbers."""

    def __init__(
        self,
        weight: QuantizedWeight | Tensor,
        spec: OpSpec | None,
        input_scale: Tensor | None,
        *,
        first_row: int,
        members: tuple[int, ...],
        num_local_experts: int,
    ) -> None:
        super().__init__(weight, spec, input_scale)
        self.first_row, self.members = first_row, members
        indices = indices_of(members, num_local_experts, self._parameters["weight"].device)
        self.register_buffer("expert_indices", indices, persistent=False)

    def project(
        self, x: Tensor, routing: Routing, *, top_k: int, bias: Tensor | None, pair_scales: Tensor | None, out: Tensor
    ) -> None:
        """Fill this stack's share of `out`. `routing`, `bias` and `out` are those of the whole projection."""
        if (indices := self._buffers["expert_indices"]) is not None:
            routing = Routing(renumbered(routing.expert_ids, indices), len(self.members))
            # Sorting puts the other stacks' -1 first.
            bias = None if bias is None else bias[indices.argsort()[-len(self.members) :]]
        rows = slice(self.first_row, self.first_row + self.rows)
        self.multiply_grouped(
            x,
            routing,
            top_k=top_k,
            bias=None if bias is None else bias[:, rows].contiguous(),
            pair_scales=pair_scales,
            out=out if self.rows == out.shape[1] else out[:, rows],
        )


class SplitExperts:
    """Runs the stacks of one projection into one output. Those at the indices `together` share a launch and a sort."""

    def __init__(self, stacks: Sequence[ExpertStack], together: Collection[int] = ()) -> None:
        self.stacks = list(stacks)
        self.rows = max(stack.first_row + stack.rows for stack in stacks)
        self.together = [stack for index, stack in enumerate(stacks) if index in together]
        self._others = [stack for index, stack in enumerate(stacks) if index not in together]
        if self.together:
            self._hadamard_block, self._left_pad = shared_input_layout(self.together)
            parts = tuple((stack.first_row, stack.spec) for stack in self.together if stack.spec is not None)
            self._description = str(mixed.MixedSpec(rows=self.rows, parts=parts))

    def project(
        self, x: Tensor, routing: Routing, *, top_k: int, bias: Tensor | None, pair_scales: Tensor | None = None
    ) -> Tensor:
        """Return the `[pairs, rows]` outputs. Pairs whose expert is on another rank, and padding tokens, get zeros."""
        ids = routing.expert_ids
        out = x.new_zeros(ids.shape[0], self.rows)
        if self.together:
            rotated, gains = hadamard.rotate_input(x, self._hadamard_block)
            laid_out = lay_out_input(rotated, self._left_pad, None)
            tensors = [tensor for stack in self.together for tensor in stack.mixed_tensors()]
            multiply = mixed.multiply_experts_through_op if torch.compiler.is_compiling() else mixed.multiply_experts
            multiply(out, laid_out, routing, pair_scales, tensors, bias, top_k, self._description)
            # This also touches the other stacks' shares, which are written after it.
            if gains is not None and len(ids):
                experts.restore_pairs(out, gains, ids, bias, pair_scales)
        for stack in self._others:
            stack.project(x, routing, top_k=top_k, bias=bias, pair_scales=pair_scales, out=out)
        return out
