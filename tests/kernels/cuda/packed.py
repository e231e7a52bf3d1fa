"""Random weights of any scheme, layers that mix them, and what the kernels should give for those."""

import dataclasses
import itertools

import torch

from tests.kernels.cuda.problems import random_input
from tests.support.closeness import assert_within_rounding
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.base import MixedOperands, Part, Routing
from vllm_mixedq.kernels.cuda import layout
from vllm_mixedq.kernels.cuda.launches import LaunchConfig, Weights, unsplit_launches
from vllm_mixedq.kernels.layers.experts import prepare_stack
from vllm_mixedq.numerics.inputs import rounded_input
from vllm_mixedq.numerics.stacks import expert_of, map_tensors, stack
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.schemes.names import parse_weight
from vllm_mixedq.schemes.schema import FP8_STATIC
from vllm_mixedq.schemes.targets import CPU

# Every type of code, and among them every kind of group, with and without zero points.
SCHEMES = (
    *("int2_g32_zp", "int3_g64_zp", "int4_g128", "int5_g32_zp", "int6_g256_zp", "int7_g64_zp", "int8_g32_zp"),
    *("int2_g128", "int3_g32", "int4_g64_zp", "int5_g64", "int6_g32", "int7_g128", "int8_g64"),
    *("int8_channel", "int5_channel_zp", "int4_tensor", "mxfp4", "nvfp4"),
)
STREAMING, SIDE_BY_SIDE = LaunchConfig(8, 4), LaunchConfig(16, 4, row_warps=2)
SLABS = LaunchConfig(0, 0, slab_mib=1)
UNWRITTEN = 77.0


def tiled(sm, tokens=32):
    return LaunchConfig(tokens, 1 if sm < 80 else 2)


def random_weight(name, n, k, scale_dtype=None, seed=0):
    scheme = parse_weight(name)
    case = GemmCase(
        weight=scheme,
        input=None,
        target=CPU,
        dtype=torch.float16,
        rows=n,
        cols=k,
        block=scheme.block_shape(n, k),
        num_global_scales=next(count for count in (3, 2, 1) if n % count == 0),
        scale_dtype=scale_dtype,
    )
    weight = case.sample_weight(torch.device("cpu"))
    # The sample is the same each time, and experts must differ in every tensor.
    return dataclasses.replace(
        weight,
        codes=weight.codes.roll(seed, 0),
        scales=weight.scales.roll(seed, 0) if weight.scales.dtype == torch.uint8 else weight.scales * (1 + seed / 8),
        zeros=None if weight.zeros is None else weight.zeros ^ seed,
        global_scales=None if weight.global_scales is None else weight.global_scales * (1 + seed / 8),
    )


def dense_layer(m, k, shards, dtype=torch.float16, input=None, bias=True, scale_dtype=None):
    """`shards` has each part's scheme and rows. A scheme of None leaves a gap, and only FP8 parts get the `input`."""
    starts = [0, *itertools.accumulate(rows for _, rows in shards)]
    parts = [
        _part(random_weight(name, rows, k, scale_dtype), start, input)
        for (name, rows), start in zip(shards, starts, strict=False)
        if name
    ]
    generator = torch.Generator().manual_seed(m + k)
    bias = torch.randn(starts[-1], generator=generator).to(dtype) if bias else None
    out = torch.full((m, starts[-1]), UNWRITTEN, dtype=dtype)
    return MixedOperands(random_input(m, k, dtype, generator), tuple(parts), bias, out, CPU)


def experts_layer(ids, n, k, schemes, dtype=torch.float16, input=None, top_k=1):
    """`schemes` has each expert's. Those of one scheme are a stack, and an expert with None is in no stack."""
    parts, generator = [], torch.Generator().manual_seed(len(ids) + k)
    for name in dict.fromkeys(filter(None, schemes)):
        members = [expert for expert, scheme in enumerate(schemes) if scheme == name]
        indices = [members.index(expert) if expert in members else -1 for expert in range(len(schemes))]
        part = _part(stack([random_weight(name, n, k, seed=expert) for expert in members]), 0, input)
        parts.append(part._replace(expert_indices=torch.tensor(indices).int()) if -1 in indices else part)
    return MixedOperands(
        x=random_input(len(ids) // top_k, k, dtype, generator),
        parts=tuple(parts),
        bias=torch.randn(len(schemes), n, generator=generator).to(dtype),
        out=torch.full((len(ids), n), UNWRITTEN, dtype=dtype),
        target=CPU,
        routing=Routing(torch.as_tensor(ids, dtype=torch.int32), len(schemes)),
        pair_scales=0.5 + torch.rand(len(ids), generator=generator),
    )


def _part(weight, first_row, input):
    input = None if layout.is_in_lane_order(weight.scheme) else input
    return Part(weight, first_row, input, torch.tensor([0.013 + first_row / 1e4]) if input == FP8_STATIC else None)


def prepared(card, operands, config=None):
    """Return the operands on the card, with their weights in its layout and an output of their own."""

    def move(tensor):
        return None if tensor is None else tensor.to(card.device)

    def prepare(part):
        weight = map_tensors(part.weight, move)
        weight = prepare_stack(card.kernel, weight) if operands.routing else card.kernel.prepare(weight)
        return Part(weight, part.first_row, part.input, move(part.input_scale), move(part.expert_indices))

    routing = operands.routing
    return operands._replace(
        x=move(operands.x),
        parts=tuple(map(prepare, operands.parts)),
        bias=move(operands.bias),
        out=move(operands.out).clone(),
        routing=routing and Routing(move(routing.expert_ids), routing.num_experts),
        pair_scales=move(operands.pair_scales),
        config=config and tuple(config),
    )


def multiply(card, operands, config=None):
    operands = prepared(card, operands, config)
    card.kernel.multiply_mixed(operands)
    return operands.out.cpu()


def as_multiplied(weight, dtype, in_slabs=False):
    """Return the float32 weight that a kernel multiplies by. A group's scale and weights are rounded to `dtype`."""
    if in_slabs:
        return dequantize(weight).to(dtype).float()
    if not weight.scheme.element.is_integer or not layout.has_groups(weight):
        return dequantize(weight)
    return dequantize(dataclasses.replace(weight, scales=weight.scales.to(dtype))).to(dtype).float()


def expected(operands, in_slabs=False):
    """Return the exact output, with NaN where nothing may be written."""
    x, routing, lines = operands.x, operands.routing, len(operands.out)
    out = torch.full(operands.out.shape, torch.nan, dtype=torch.float64)
    for part in operands.parts:
        rows = slice(part.first_row, part.first_row + part.weight.rows)
        inputs = rounded_input(x.float(), part.input, part.input_scale).double().repeat_interleave(lines // len(x), 0)
        for expert in range(routing.num_experts) if routing else [None]:
            weight, bias, chosen = part.weight, operands.bias, slice(None)
            if routing:
                index = expert if part.expert_indices is None else int(part.expert_indices[expert])
                if index < 0:
                    continue
                weight, chosen = expert_of(weight, index), routing.expert_ids == expert
                bias = None if bias is None else bias[expert]
            product = inputs[chosen] @ as_multiplied(weight, x.dtype, in_slabs).double().T
            out[chosen, rows] = product if bias is None else product + bias[rows]
    return out if operands.pair_scales is None else out * operands.pair_scales[:, None]


def check(card, operands, config=None):
    out, wanted = multiply(card, operands, config), expected(operands, bool(config and config.slab_mib))
    assert (out[wanted.isnan()] == UNWRITTEN).all()
    assert_within_rounding(out[~wanted.isnan()], wanted[~wanted.isnan()])


def check_every_scheme(card, dtype):
    """N and K are ragged, and K goes round the deepest ring."""
    for index, name in enumerate(SCHEMES):
        operands = dense_layer(3 + index, 128 * 5 + 40, [(name, 37 + index)], dtype)
        for config in (LaunchConfig(8, 4, row_warps=4), SIDE_BY_SIDE, tiled(card.sm), SLABS):
            check(card, operands, config)


def check_every_launch(card, dtype):
    shards = [("int5_g64_zp", 36), ("int3_g32", 8), ("nvfp4", 35)]
    for launch in unsplit_launches(card.sm, Weights(frozenset({3, 4, 5}))):
        steps = launch.depth // launch.row_warps + 1 if launch.is_streaming else 5
        operands = dense_layer(launch.tokens + 3, 128 * steps + 80, shards, dtype)
        check(card, operands, launch._replace(splits=1 + launch.depth % 3))
