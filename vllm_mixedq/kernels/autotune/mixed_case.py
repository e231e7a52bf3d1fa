"""The tuning case of a split layer, which can run in one launch or part by part."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.kernels.autotune.candidates import Candidate
from vllm_mixedq.kernels.autotune.case import GemmCase, Prepared, TuningCase, scratch_copy
from vllm_mixedq.kernels.autotune.choice import DispatchTable
from vllm_mixedq.kernels.autotune.expert_case import GroupedCase, sample_routes
from vllm_mixedq.kernels.base import BoundMixed, Config, Kernel, MixedOperands, Part, Routing
from vllm_mixedq.kernels.bound_calls import BoundCalls
from vllm_mixedq.kernels.layers.experts import prepare_stack
from vllm_mixedq.kernels.layers.split_experts import ExpertStack, indices_of
from vllm_mixedq.kernels.ops import KernelRange, OpSpec
from vllm_mixedq.numerics.stacks import map_tensors
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import WHOLE

Weights = tuple[QuantizedWeight, ...]


class MixedPart(NamedTuple):
    """A quantized part of a layer: the outputs from `first_row` on, and of a stack, for the experts in `members`."""

    case: GemmCase | GroupedCase
    """What it is autotuned as when it runs alone."""
    first_row: int
    members: tuple[int, ...] = ()

    @property
    def gemm(self) -> GemmCase:
        return self.case.case if isinstance(self.case, GroupedCase) else self.case


@dataclass(frozen=True, kw_only=True)
class MixedCase(TuningCase):
    """The parts of a linear layer, or the stacks of one projection of experts, that can share an input.

    The outputs that no part gives are zeros in a trial, so a launch that writes outside its parts fails the check.
    """

    parts: tuple[MixedPart, ...]
    rows: int
    """All of the layer's outputs."""
    num_experts: int = 0
    """This rank's, or 0 for a linear layer."""
    top_k: int = 0

    def __str__(self) -> str:
        def described(part: MixedPart) -> str:
            count = f"{len(part.members)} experts of " if part.members else ""
            return f"{count}{name_of(part.gemm.weight)} {part.gemm.rows}x{part.gemm.cols}"

        inputs = "/".join(dict.fromkeys(name_of(part.gemm.input) for part in self.parts))
        return f"{' + '.join(map(described, self.parts))} with input {inputs}"

    @property
    def batch_invariant(self) -> bool:  # type: ignore[override]
        return self.parts[0].gemm.batch_invariant

    @property
    def has_fusable_input(self) -> bool:
        return any(part.case.has_fusable_input for part in self.parts)

    def signature(self) -> dict[str, Any]:
        parts = [
            part.case.signature() | {"first_row": part.first_row, "members": " ".join(map(str, part.members))}
            for part in self.parts
        ]
        experts = {"experts": [self.num_experts, self.top_k]} if self.num_experts else {}
        return {"parts": parts, "dtype": parts[0]["dtype"], "shape": [self.rows, self.parts[0].gemm.cols], **experts}

    def with_16_bit_input(self) -> "MixedCase":
        return replace(self, parts=tuple(part._replace(case=part.case.with_16_bit_input()) for part in self.parts))

    @functools.cached_property
    def _whole(self) -> GemmCase | GroupedCase:
        """A case of the whole layer's shape, whose inputs and bias serve all the parts."""

        # What the narrowest groups of activations hold exactly, wider ones do too.
        def group_width(part: MixedPart) -> int:
            input, cols = part.gemm.input, part.gemm.cols
            return cols + 1 if input is None else cols if input.group == WHOLE else input.group

        part = min(self.parts, key=group_width)
        whole = replace(part.gemm, rows=self.rows)
        if isinstance(part.case, GroupedCase):
            return GroupedCase(whole, self.num_experts, self.top_k, part.case.is_down)
        return whole

    def batch_sizes(self, device: torch.device) -> tuple[int, ...]:
        return self._whole.batch_sizes(device)

    def sample_input(self, num_tokens: int, device: torch.device) -> Tensor:
        return self._whole.sample_input(num_tokens, device)

    def sample_bias(self, device: torch.device) -> Tensor | None:
        return self._whole.sample_bias(device)

    def sample_row_numbers(self, num_tokens: int, device: torch.device) -> Tensor:
        return self.parts[0].case.sample_row_numbers(num_tokens, device)

    def sample_weight(self, device: torch.device) -> Weights:
        def sample(number: int, part: MixedPart) -> QuantizedWeight:
            case = (
                replace(part.case, num_experts=len(part.members)) if isinstance(part.case, GroupedCase) else part.case
            )
            # Parts of one case must differ, or reading the wrong one would not show.
            return map_tensors(case.sample_weight(device), lambda tensor: tensor.roll(number, int(bool(part.members))))

        return tuple(sample(number, part) for number, part in enumerate(self.parts))

    def copy_of(self, weight: Weights) -> Weights:
        return tuple(map(scratch_copy, weight))

    def bytes_of(self, weight: Weights) -> int:
        return sum(one.codes.nbytes for one in weight)

    @functools.cached_property
    def gaps(self) -> list[slice]:
        """The runs of a linear layer's outputs that no part gives."""
        starts = [0, *(part.first_row + part.gemm.rows for part in self.parts)]
        stops = [*(part.first_row for part in self.parts), self.rows]
        return [slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]

    def output_for(self, x: Tensor) -> tuple[Tensor, Routing | None, Tensor | None]:
        """Return an output for a sample input to be multiplied into, and for experts, the routing and pair scales."""
        if not isinstance(whole := self._whole, GroupedCase):
            out = x.new_empty(len(x), self.rows)
            for gap in self.gaps:
                out[:, gap].zero_()
            return out, None, None
        num_tokens = len(x) // (self.top_k if whole.is_down else 1)
        ids, weights = sample_routes(num_tokens, self.num_experts, self.top_k, x.device)
        routing = Routing(ids.flatten(), self.num_experts)
        return x.new_zeros(ids.numel(), self.rows), routing, weights.flatten() if whole.is_down else None

    def prepared(self, kernel: Kernel, name: str, weight: Weights, config: Config | None) -> Prepared:
        device, first = weight[0].codes.device, self.parts[0].gemm
        parts = tuple(
            Part(
                weight=prepare_stack(kernel, one) if part.members else kernel.prepare(one),
                first_row=part.first_row,
                input=part.gemm.input,
                input_scale=part.gemm.sample_input_scale(device),
                expert_indices=indices_of(part.members, self.num_experts, device),
            )
            for part, one in zip(self.parts, weight, strict=True)
        )

        # The op serves bound calls, so those are what is checked and timed.
        calls: BoundCalls[BoundMixed] = BoundCalls()

        def multiply(x: Tensor, bias: Tensor | None) -> Tensor:
            out, routing, pair_scales = self.output_for(x)
            operands = MixedOperands(
                x, parts, bias, out, first.target, routing, pair_scales, first.batch_invariant, config
            )
            bound, addresses = calls.find(None, operands.tensors, kernel.bind_mixed, operands)
            if bound is None:
                kernel.multiply_mixed(operands)
            else:
                bound(x, bias, out, routing, addresses)
            return out

        look_up = functools.partial(kernel.look_up, parts[0].weight) if first.is_looked_up else None
        return Prepared(multiply, name, look_up)


@dataclass(frozen=True)
class PartByPart(Candidate):
    """What a split layer runs without one launch: each part on its own kernels, with a `cat` or a sort for each."""

    kernel: str = "part by part"
    choices: tuple[DispatchTable, ...] = field(kw_only=True)

    @property
    def name(self) -> str:
        """It names the parts' kernels, so that a time is never taken for that of other kernels."""
        parts = (",".join(f"{one.name}:{limit}" for limit, one in choice.ranges) for choice in self.choices)
        return f"{self.kernel}({' '.join(parts)})"

    @property
    def label(self) -> str:
        return " + ".join(map(str, self.choices))

    @property
    def is_stock(self) -> bool:
        return any(candidate.is_stock for choice in self.choices for _, candidate in choice.ranges)

    @property
    def needs_check(self) -> bool:
        return False

    def concatenates(self, case: MixedCase) -> bool:
        return not case.num_experts

    def prepare(self, case: MixedCase, weight: Weights) -> Prepared:
        return (self._prepare_stacks if case.num_experts else self._prepare_linear)(case, weight)

    def _prepare_linear(self, case: MixedCase, weights: Weights) -> Prepared:
        ready = [
            {candidate: candidate.prepare(part.case, scratch_copy(weight)) for _, candidate in choice.ranges}
            for part, choice, weight in zip(case.parts, self.choices, weights, strict=True)
        ]

        def multiply(x: Tensor, bias: Tensor | None) -> Tensor:
            outputs = {gap.start: x.new_zeros(len(x), gap.stop - gap.start) for gap in case.gaps}
            for part, choice, prepared in zip(case.parts, self.choices, ready, strict=True):
                its_bias = None if bias is None else bias[part.first_row : part.first_row + part.gemm.rows]
                outputs[part.first_row] = prepared[choice.candidate_for(len(x))].multiply(x, its_bias)
            return torch.cat([outputs[first] for first in sorted(outputs)], dim=1)

        return Prepared(multiply, self.kernel)

    def _prepare_stacks(self, case: MixedCase, weights: Weights) -> Prepared:
        stacks = []
        for part, choice, weight in zip(case.parts, self.choices, weights, strict=True):
            gemm, (_, first_row, members) = part.gemm, part
            ranges = [KernelRange(one.kernel, one.config, limit) for limit, one in choice.ranges]
            spec = OpSpec.for_weight(weight, ranges, input=gemm.input, target=gemm.target)
            scale = gemm.sample_input_scale(weight.codes.device)
            stacks.append(
                ExpertStack(
                    weight, spec, scale, first_row=first_row, members=members, num_local_experts=case.num_experts
                )
            )

        def multiply(x: Tensor, bias: Tensor | None) -> Tensor:
            out, routing, pair_scales = case.output_for(x)
            assert routing is not None
            for stack in stacks:
                stack.project(x, routing, top_k=case.top_k, bias=bias, pair_scales=pair_scales, out=out)
            return out

        return Prepared(multiply, self.kernel)


def is_one_launch(choice: DispatchTable) -> bool:
    """Return whether the choice for a `MixedCase` runs its parts together."""
    return not isinstance(choice.candidate_for(1), PartByPart)
