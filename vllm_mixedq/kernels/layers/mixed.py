"""The ops that run several weights of one layer, whatever their schemes, in one call of a kernel."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.base import BoundMixed, MixedOperands, Operands, Part, Routing
from vllm_mixedq.kernels.bound_calls import BoundCalls
from vllm_mixedq.kernels.layers.experts import check_pairs

_TENSORS_PER_PART = 6
_BOUND_CALLS: BoundCalls[BoundMixed] = BoundCalls()


@dataclass(frozen=True, kw_only=True)
class MixedSpec:
    """The arguments of a mixed op other than its tensors. Like an `OpSpec`, it reaches the op as text."""

    rows: int
    """All of the layer's outputs, padding included."""
    parts: tuple[tuple[int, ops.OpSpec], ...]
    """The first row and the spec of each quantized part. All have the same kernels."""
    plain_first_rows: tuple[int, ...] = ()
    """The first row of each 16-bit part."""
    padding_rows: int = 0

    def __post_init__(self) -> None:
        if len({(spec.ranges, spec.target, spec.batch_invariant, spec.cols) for _, spec in self.parts}) != 1:
            raise ValueError("parts that run in one launch need the same kernels, target and input width")
        if any(first < 0 or first + spec.rows > self.rows - self.padding_rows for first, spec in self.parts):
            raise ValueError(f"a part lies outside the layer's {self.rows - self.padding_rows} outputs")

    def __str__(self) -> str:
        layer = " ".join(map(str, (self.rows, self.padding_rows, *self.plain_first_rows)))
        return "|".join([layer, *(f"{first} {spec}" for first, spec in self.parts)])

    @staticmethod
    @functools.cache
    def parse(text: str) -> "MixedSpec":
        layer, *parts = text.split("|")
        rows, padding_rows, *plain_first_rows = map(int, layer.split())
        return MixedSpec(
            rows=rows,
            parts=tuple((int(first), ops.OpSpec.parse(spec)) for first, spec in (one.split(" ", 1) for one in parts)),
            plain_first_rows=tuple(plain_first_rows),
            padding_rows=padding_rows,
        )


def _run(description: str, num_tokens: int, routing: Routing | None, tensors: tuple[Any, ...]) -> None:
    """Fill the quantized parts' share of the output. `tensors` are in the order of `MixedOperands.tensors`."""
    spec = MixedSpec.parse(description)
    kernel_range = spec.parts[0][1].range_for(num_tokens)
    kernel = ops.kernel_named(kernel_range.kernel)
    if kernel.binds:
        setting = description, kernel, num_tokens, routing and routing.num_experts
        bound, addresses = _BOUND_CALLS.find(setting, tensors, _bind, spec, kernel_range, routing, tensors)
        if bound is not None:
            bound(tensors[0], tensors[1], tensors[4], routing, addresses)
            return
    kernel.multiply_mixed(_checked_operands(spec, kernel_range, routing, tensors))


def _bind(
    spec: MixedSpec, kernel_range: ops.KernelRange, routing: Routing | None, tensors: tuple[Any, ...]
) -> BoundMixed | None:
    return ops.kernel_named(kernel_range.kernel).bind_mixed(_checked_operands(spec, kernel_range, routing, tensors))


def _checked_operands(
    spec: MixedSpec, kernel_range: ops.KernelRange, routing: Routing | None, tensors: tuple[Any, ...]
) -> MixedOperands:
    x, bias, _, pair_scales, out, *held = tensors
    if len(held) != _TENSORS_PER_PART * len(spec.parts):
        raise ValueError(f"{len(spec.parts)} parts need {_TENSORS_PER_PART} tensors each, not {len(held)} in all")
    experts = () if routing is None else (routing.num_experts,)
    if routing is not None:
        check_pairs(out, x, routing.expert_ids, pair_scales, spec.rows)
    parts = []
    for number, (first_row, part) in enumerate(spec.parts):
        start = _TENSORS_PER_PART * number
        codes, scales, zeros, global_scales, input_scale, indices = held[start : start + _TENSORS_PER_PART]
        weight = part.weight_from(codes, scales, zeros, global_scales)
        stacked = experts if indices is None else (len(codes),)
        part.check(Operands(x, weight, None, part.input, input_scale, part.target), stacked)
        if indices is not None:
            ops.require_tensor("expert indices", indices, experts, (torch.int32,), x.device)
        parts.append(Part(weight, first_row, part.input, input_scale, indices))
    if bias is not None:
        ops.require_tensor("bias", bias, (*experts, spec.rows), (x.dtype,), x.device)
    return MixedOperands(
        x=x,
        parts=tuple(parts),
        bias=bias,
        out=out,
        target=part.target,
        routing=routing,
        pair_scales=pair_scales,
        batch_invariant=part.batch_invariant,
        config=kernel_range.config,
    )


def _linear(
    x: Tensor, tensors: Sequence[Tensor | None], plain_weights: Sequence[Tensor], bias: Tensor | None, description: str
) -> Tensor:
    spec, num_tokens = MixedSpec.parse(description), x.shape[0]
    out = x.new_empty(num_tokens, spec.rows)
    if not num_tokens:
        return out
    x = x if x.stride()[-1] == 1 else x.contiguous()
    _run(description, num_tokens, None, (x, bias, None, None, out, *tensors))
    for first, weight in zip(spec.plain_first_rows, plain_weights, strict=True):
        rows = slice(first, first + weight.shape[0])
        if spec.parts[0][1].batch_invariant:
            # vLLM makes `linear` batch invariant, but not the forms that take `out`.
            out[:, rows] = functional.linear(x, weight, None if bias is None else bias[rows])
        elif bias is None:
            torch.mm(x, weight.T, out=out[:, rows])
        else:
            torch.addmm(bias[rows], x, weight.T, out=out[:, rows])
    if spec.padding_rows:
        out[:, -spec.padding_rows :].zero_()
    return out


def _fake_linear(x: Tensor, *arguments: object) -> Tensor:
    return x.new_empty(x.shape[0], MixedSpec.parse(str(arguments[-1])).rows)


def multiply_experts(
    out: Tensor,
    x: Tensor,
    routing: Routing,
    pair_scales: Tensor | None,
    tensors: Sequence[Tensor | None],
    bias: Tensor | None,
    top_k: int,
    description: str,
) -> None:
    """Fill the stacks' share of `out` without going through the dispatcher, so that the routing keeps its sorting."""
    if num_pairs := out.shape[0]:
        x = x if x.stride()[-1] == 1 else x.contiguous()
        _run(description, num_pairs // top_k, routing, (x, bias, routing.expert_ids, pair_scales, out, *tensors))


def multiply_experts_through_op(out: Tensor, x: Tensor, routing: Routing, *rest: Any) -> None:
    """Call `multiply_experts` as a custom op, which a compiler can trace."""
    grouped(out, x, routing.expert_ids, routing.num_experts, *rest)


def _grouped(out: Tensor, x: Tensor, expert_ids: Tensor, num_experts: int, *rest: Any) -> None:
    multiply_experts(out, x, Routing(expert_ids, num_experts), *rest)


_LIBRARY = torch.library.Library("mixedq", "FRAGMENT")
_LIBRARY.define(
    "mixed_linear(Tensor x, Tensor?[] tensors, Tensor[] plain_weights, Tensor? bias, str description) -> Tensor"
)
_LIBRARY.define(
    "mixed_grouped(Tensor(a!) out, Tensor x, Tensor expert_ids, int num_experts, Tensor? pair_scales, "
    "Tensor?[] tensors, Tensor? bias, int top_k, str description) -> ()"
)
_LIBRARY.impl("mixed_linear", _linear, "CompositeExplicitAutograd")
_LIBRARY.impl("mixed_grouped", _grouped, "CompositeExplicitAutograd")
torch.library.register_fake("mixedq::mixed_linear", _fake_linear, lib=_LIBRARY)
torch.library.register_fake("mixedq::mixed_grouped", lambda *_: None, lib=_LIBRARY)

linear = torch.ops.mixedq.mixed_linear.default
grouped = torch.ops.mixedq.mixed_grouped.default


def eager_linear(x: Tensor, *arguments: Any) -> Tensor:
    """Return what `linear` does, bypassing the dispatcher where nothing needs it."""
    return (_linear if ops.may_skip_dispatch(x) else linear)(x, *arguments)
