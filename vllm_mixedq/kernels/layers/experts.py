"""The grouped GEMM op, which multiplies each (token, choice) pair by its own expert's weight."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.base import BoundGrouped, GroupedOperands, Kernel, Routing
from vllm_mixedq.kernels.bound_calls import BoundCalls
from vllm_mixedq.numerics.hadamard import restore_output
from vllm_mixedq.numerics.stacks import expert_of, tensors_of
from vllm_mixedq.numerics.weights import QuantizedWeight

_BOUND_CALLS: BoundCalls[BoundGrouped] = BoundCalls()


def prepare_stack(kernel: Kernel, stacked: QuantizedWeight) -> QuantizedWeight:
    """Return a stack in the kernel's layout. No third copy of it exists at any time."""
    if kernel.prepares_stacks:
        return kernel.prepare(stacked)
    expert = expert_of(stacked, 0)
    first = kernel.prepare(expert)
    if first is expert:
        return stacked
    tensors = {name: tensor.new_empty(len(stacked.codes), *tensor.shape) for name, tensor in tensors_of(first).items()}
    for number in range(len(stacked.codes)):
        for name, tensor in tensors_of(kernel.prepare(expert_of(stacked, number))).items():
            tensors[name][number] = tensor
    return replace(first, **tensors)  # type: ignore[arg-type]


def in_column_order(x: Tensor, column_order: Tensor, ids: Tensor) -> Tensor:
    """Return a row of `x` for each pair, permuted by its expert's act-order, since each expert has its own."""
    rows = pad(x, (1, 0)).repeat_interleave(len(ids) // len(x), 0)
    return rows.gather(1, column_order[ids.clamp(min=0)].long() + 1)


def restore_pairs(out: Tensor, gains: Tensor, ids: Tensor, bias: Tensor | None, pair_scales: Tensor | None) -> None:
    """Apply `hadamard.restore_output` to `out` in place, skipping pairs whose expert is in another stack."""
    added = None if bias is None else bias[ids.clamp(min=0)]
    if added is not None and pair_scales is not None:
        added = added * pair_scales[:, None]
    restored = restore_output(out, gains.repeat_interleave(len(ids) // len(gains), 0), added)
    out.copy_(restored.where(ids[:, None] >= 0, out))


def multiply(
    out: Tensor,
    x: Tensor,
    routing: Routing,
    pair_scales: Tensor | None,
    codes: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    global_scales: Tensor | None,
    input_scale: Tensor | None,
    bias: Tensor | None,
    top_k: int,
    description: str,
) -> None:
    """Fill `out` without going through the dispatcher. An empty `description` means that `codes` is 16-bit."""
    x = x if x.stride()[-1] == 1 else x.contiguous()
    spec = ops.OpSpec.parse(description) if description else None
    num_pairs = out.shape[0]
    kernel_range = spec.range_for(num_pairs // top_k) if spec else None
    kernel = ops.kernel_named(kernel_range.kernel) if kernel_range else None
    tensors = x, codes, scales, zeros, global_scales, input_scale, bias, routing.expert_ids, pair_scales, out
    if num_pairs and (kernel.binds if kernel else x.is_cuda):
        setting = description, kernel, top_k, routing.num_experts
        bound, addresses = _BOUND_CALLS.find(setting, tensors, _bind, spec, kernel_range, routing, tensors)
        if bound is not None:
            bound(x, routing, addresses)
            return
    check_pairs(out, x, routing.expert_ids, pair_scales, spec.rows if spec else codes.shape[1])
    if not num_pairs:
        return
    if spec and kernel_range and kernel:
        kernel.multiply_grouped(_checked_operands(spec, kernel_range, routing, tensors))
    else:
        _multiply_plain(x, codes, bias, routing, pair_scales, out)


def _checked_operands(
    spec: ops.OpSpec, kernel_range: ops.KernelRange, routing: Routing, tensors: tuple[Any, ...]
) -> GroupedOperands:
    x, codes, scales, zeros, global_scales, input_scale, bias, _, pair_scales, out = tensors
    weight = spec.weight_from(codes, scales, zeros, global_scales)
    operands = GroupedOperands(
        x=x,
        weight=weight,
        bias=bias,
        routing=routing,
        pair_scales=pair_scales,
        out=out,
        input=spec.input,
        input_scale=input_scale,
        target=spec.target,
        batch_invariant=spec.batch_invariant,
        config=kernel_range.config,
    )
    spec.check(operands, (routing.num_experts,))
    return operands


def _bind(
    spec: ops.OpSpec | None, kernel_range: ops.KernelRange | None, routing: Routing, tensors: tuple[Any, ...]
) -> BoundGrouped | None:
    x, codes, *_, bias, ids, pair_scales, out = tensors
    check_pairs(out, x, ids, pair_scales, spec.rows if spec else codes.shape[1])
    if spec and kernel_range:
        return ops.kernel_named(kernel_range.kernel).bind_grouped(
            _checked_operands(spec, kernel_range, routing, tensors)
        )
    from vllm_mixedq.kernels.triton.launch.plain_experts import plan_plain_experts, sm_of

    plan = plan_plain_experts(x, codes, bias, routing.unsorted(), pair_scales, out, batch_invariant=True, sm=sm_of(x))
    return plan.bind(tensors)


def check_pairs(out: Tensor, x: Tensor, ids: Tensor, pair_scales: Tensor | None, rows: int) -> None:
    """Raise unless the ids, the scales and the output are those of the same pairs."""
    count = ids.numel()
    for name, tensor, dtype in (("expert ids", ids, torch.int32), ("pair scales", pair_scales, torch.float32)):
        if tensor is not None and not (
            tensor.shape == (count,) and tensor.dtype == dtype and tensor.device == x.device and tensor.is_contiguous()
        ):
            raise ValueError(
                f"the {name} must be contiguous {dtype} [{count}] on {x.device}, "
                f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )
    if count and (not len(x) or count % len(x)):
        raise ValueError(f"{count} pairs cannot share {len(x)} rows of input")
    if out.shape != (count, rows) or out.dtype != x.dtype or out.device != x.device or out.stride(1) != 1:
        raise ValueError(f"the output must be {x.dtype} [{count}, {rows}], not {out.dtype} {list(out.shape)}")


def _multiply_plain(
    x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing, pair_scales: Tensor | None, out: Tensor
) -> None:
    if x.is_cuda:
        from vllm_mixedq.kernels.triton.launch import kernel as launch

        launch.multiply_plain_experts(x, weight, bias, routing, pair_scales, out, batch_invariant=True)
        return
    ids = routing.expert_ids
    for expert in ids[ids >= 0].unique().tolist():
        pairs = (ids == expert).nonzero()[:, 0]
        product = linear(x[pairs // (len(ids) // len(x))], weight[expert], None if bias is None else bias[expert])
        out[pairs] = product if pair_scales is None else (product * pair_scales[pairs, None]).to(x.dtype)


def multiply_through_op(out: Tensor, x: Tensor, routing: Routing, *rest: Any) -> None:
    """Call `multiply` as a custom op, which a compiler can trace."""
    grouped(out, x, routing.expert_ids, *rest)


def _grouped(out: Tensor, x: Tensor, expert_ids: Tensor, pair_scales: Tensor | None, codes: Tensor, *rest: Any) -> None:
    multiply(out, x, Routing(expert_ids, len(codes)), pair_scales, codes, *rest)


_LIBRARY = torch.library.Library("mixedq", "FRAGMENT")
_LIBRARY.define(
    "grouped(Tensor(a!) out, Tensor x, Tensor expert_ids, Tensor? pair_scales, Tensor codes, Tensor? scales, "
    "Tensor? zeros, Tensor? global_scales, Tensor? input_scale, Tensor? bias, int top_k, str description) -> ()"
)
_LIBRARY.impl("grouped", _grouped, "CompositeExplicitAutograd")
torch.library.register_fake("mixedq::grouped", lambda *_: None, lib=_LIBRARY)

grouped = torch.ops.mixedq.grouped.default
