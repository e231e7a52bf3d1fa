"""Multiply each (token, choice) pair by its own expert's weight: the grouped counterpart of `matmul` and `ops`."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.base import GroupedOperands, Kernel, Routing
from vllm_mixedq.numerics.stacks import expert_of, tensors_of
from vllm_mixedq.numerics.weights import QuantizedWeight, lay_out_input

_TENSOR_NAMES = ("weight", "weight_scale", "weight_zeros", "weight_global_scale", "input_scale", "column_order")


def prepare_stack(kernel: Kernel, stacked: QuantizedWeight) -> QuantizedWeight:
    """Lay out one expert at a time, so that no third copy of the stack exists."""
    expert = expert_of(stacked, 0)
    first = kernel.prepare(expert)
    if first is expert:
        return stacked
    tensors = {name: tensor.new_empty(len(stacked.codes), *tensor.shape) for name, tensor in tensors_of(first).items()}
    for number in range(len(stacked.codes)):
        for name, tensor in tensors_of(kernel.prepare(expert_of(stacked, number))).items():
            tensors[name][number] = tensor
    return replace(first, **tensors)  # type: ignore[arg-type]


class GroupedMatmul:
    """Multiplies by one stack of experts, whose tensors are its owner's parameters. With no `job` it is in 16 bits."""

    def __init__(self, weight: QuantizedWeight | Tensor, job: ops.Multiplication | None, prefix: str, suffix: str):
        self.job = job
        self._description = str(job or "")
        self._names = tuple(f"{prefix}_{name}{suffix}" for name in _TENSOR_NAMES)
        self._hadamard_block, self._left_pad = getattr(weight, "hadamard_block", 1), getattr(weight, "left_pad", 0)

    def tensors(self, weight: QuantizedWeight | Tensor, input_scale: Tensor | None) -> dict[str, Tensor | None]:
        """Return what the owner must hold, by name."""
        if self.job is None or isinstance(weight, Tensor):
            return dict.fromkeys(self._names) | {self._names[0]: weight}  # type: ignore[return-value]
        weight = prepare_stack(ops.kernel_named(self.job.kernel), weight)
        tensors = weight.codes, weight.scales, weight.zeros, weight.global_scales, input_scale, weight.column_order
        return dict(zip(self._names, tensors, strict=True))

    def __call__(
        self,
        owner: nn.Module,
        x: Tensor,
        routing: Routing,
        top_k: int,
        bias: Tensor | None,
        pair_scales: Tensor | None,
        out: Tensor,
    ) -> None:
        """The arguments are as in `GroupedOperands`."""
        *tensors, order = [owner._parameters[name] for name in self._names]
        ids = routing.expert_ids
        x = lay_out_input(x, self._hadamard_block, self._left_pad, None)
        if order is not None:
            # Each expert takes the columns in an order of its own, so each pair needs its own row.
            rows = pad(x, (1, 0)).repeat_interleave(len(ids) // len(x), 0)
            x = rows.gather(1, order[ids.clamp(min=0)].long() + 1)
        # On a GPU all of this runs inside vLLM's own op. Outside a compiler, the kernel's sorting can be shared.
        if torch.compiler.is_compiling():
            grouped(out, x, ids, pair_scales, *tensors, bias, top_k, self._description)
        else:
            _multiply(out, x, routing, pair_scales, *tensors, bias, top_k, self._description)  # type: ignore[arg-type, call-arg]

    def weight_of(self, owner: nn.Module, number: int) -> QuantizedWeight | Tensor:
        codes, scales, zeros, global_scales, _, order = (getattr(owner, name) for name in self._names)
        if self.job is None:
            return codes[number]
        prepared = expert_of(self.job.weight_from(codes, scales, zeros, global_scales), number)
        return replace(
            ops.kernel_named(self.job.kernel).restore(prepared),
            hadamard_block=self._hadamard_block,
            left_pad=self._left_pad,
            column_order=None if order is None else order[number],
        )


def _multiply(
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
    x = x if x.stride(-1) == 1 else x.contiguous()
    job = ops.Multiplication.parse(description) if description else None
    _check_pairs(out, x, routing.expert_ids, pair_scales, job.rows if job else codes.shape[1])
    if not len(out):
        return
    if job is None or scales is None:
        _multiply_plain(x, codes, bias, routing, pair_scales, out)
        return
    turn = job.turn_for(len(out) // top_k)
    weight = job.weight_from(codes, scales, zeros, global_scales)
    options = job.input, input_scale, job.target, job.batch_invariant, turn.config
    operands = GroupedOperands(x, weight, bias, routing, pair_scales, out, *options)
    job.check(operands, (routing.num_experts,))
    ops.kernel_named(turn.kernel).multiply_grouped(operands)


def _check_pairs(out: Tensor, x: Tensor, ids: Tensor, pair_scales: Tensor | None, rows: int) -> None:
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
        from vllm_mixedq.kernels.triton import launch

        launch.multiply_plain_experts(x, weight, bias, routing, pair_scales, out, batch_invariant=True)
        return
    ids = routing.expert_ids
    for expert in ids[ids >= 0].unique().tolist():
        pairs = (ids == expert).nonzero()[:, 0]
        product = linear(x[pairs // (len(ids) // len(x))], weight[expert], None if bias is None else bias[expert])
        out[pairs] = product if pair_scales is None else (product * pair_scales[pairs, None]).to(x.dtype)


def _grouped(
    out: Tensor, x: Tensor, expert_ids: Tensor, pair_scales: Tensor | None, codes: Tensor, *rest: object
) -> None:
    _multiply(out, x, Routing(expert_ids, len(codes)), pair_scales, codes, *rest)  # type: ignore[arg-type]


_LIBRARY = torch.library.Library("mixedq", "FRAGMENT")
_LIBRARY.define(
    "grouped(Tensor(a!) out, Tensor x, Tensor expert_ids, Tensor? pair_scales, Tensor codes, Tensor? scales, "
    "Tensor? zeros, Tensor? global_scales, Tensor? input_scale, Tensor? bias, int top_k, str description) -> ()"
)
_LIBRARY.impl("grouped", _grouped, "CompositeExplicitAutograd")
torch.library.register_fake("mixedq::grouped", lambda *_: None, lib=_LIBRARY)

grouped = torch.ops.mixedq.grouped.default
