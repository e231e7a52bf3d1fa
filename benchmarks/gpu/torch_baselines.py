"""The baselines that come with torch. They take no bias.

A baseline's sorting of the experts' pairs is done once and is not timed, while ours is.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from vllm_mixedq.kernels.autotune.candidates import Candidate
from vllm_mixedq.kernels.autotune.case import GemmCase, Prepared
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, ExpertWeights, sample_routes
from vllm_mixedq.numerics.stacks import expert_of
from vllm_mixedq.numerics.weights import QuantizedWeight, dequantize
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import INT4, Scale
from vllm_mixedq.schemes.schema import ActivationScheme

_BY_ROWS, _BY_BLOCKS = (schema.FP8_CHANNEL, schema.FP8_TOKEN), (schema.FP8_BLOCK, schema.FP8_G128)
_TINYGEMM_GROUPS, _TINYGEMM_K_TILES = (32, 64, 128, 256), 8
Grouped = Callable[[Tensor, Tensor], Tensor]
"""Takes rows that are sorted by expert, and where each expert's rows end."""


@dataclass(frozen=True)
class Baseline(Candidate):
    """A kernel of another project's, called with no vLLM."""

    @property
    def is_stock(self) -> bool:
        return True

    @abstractmethod
    def why_not(self, case: Any, device: torch.device) -> str | None:
        """Return why it cannot run the case on the device, or None if it can."""


@dataclass(frozen=True)
class Unquantized(Baseline):
    """The same values in 16 bits, through `linear` or `_grouped_mm`."""

    keeps_16_bit_input: bool = field(default=True, kw_only=True)

    def why_not(self, case: GemmCase | ExpertsCase, device: torch.device) -> None:
        return None

    def prepare(self, case: GemmCase | ExpertsCase, weight: Any) -> Prepared:
        if isinstance(case, GemmCase):
            values = dequantize(weight, case.dtype)
            return Prepared(lambda x, bias: linear(x, values, bias), self.kernel)

        def grouped(stack: QuantizedWeight) -> Grouped:
            experts = [dequantize(expert_of(stack, number), case.down.case.dtype) for number in range(len(stack.codes))]
            columns = torch.stack(experts).mT
            return lambda x, ends: torch._grouped_mm(x, columns, ends)

        return Prepared(_layer_of_experts(case, grouped(weight.gate_up), grouped(weight.down)), self.kernel)


@dataclass(frozen=True)
class ScaledMm(Baseline):
    """`_scaled_mm` or `_scaled_grouped_mm`, after our input quantization."""

    def why_not(self, case: GemmCase | ExpertsCase, device: torch.device) -> str | None:
        one = case if isinstance(case, GemmCase) else case.down.case
        pair, sm = (one.weight, one.input), one.target.sm
        if pair not in ((_BY_ROWS, _BY_BLOCKS) if one is case else (_BY_ROWS,)):
            return "it takes only fp8_channel, and dense fp8_block, with FP8 inputs"
        if device.type != "cuda":
            return "it needs a GPU"
        if (pair == _BY_BLOCKS or one is not case) and sm != 90:
            return "torch has its block and grouped forms only for SM90"
        return None

    def prepare(self, case: GemmCase | ExpertsCase, weight: QuantizedWeight | ExpertWeights) -> Prepared:
        if isinstance(weight, ExpertWeights):
            halves = map(_scaled_grouped, (weight.gate_up, weight.down))
            return Prepared(_layer_of_experts(case, *halves), self.kernel)
        columns, scales = weight.codes.view(torch.float8_e4m3fn).T, weight.scales.T

        def by_rows(x: Tensor, bias: None) -> Tensor:
            codes, x_scales = _quantized(x, schema.FP8_TOKEN)
            return torch._scaled_mm(codes, columns, x_scales.reshape(-1, 1), scales, out_dtype=x.dtype)

        def by_blocks(x: Tensor, bias: None) -> Tensor:
            # cuBLAS wants a multiple of four tokens, and both scales column-major.
            codes, x_scales = _quantized(pad(x, (0, 0, 0, -len(x) % 4)) if len(x) % 4 else x, schema.FP8_G128)
            return torch._scaled_mm(codes, columns, x_scales.T, scales, out_dtype=x.dtype)[: len(x)]

        return Prepared(by_rows if case.input == schema.FP8_TOKEN else by_blocks, self.kernel)


@dataclass(frozen=True)
class Tinygemm(Baseline):
    """`_weight_int4pack_mm`, which is built for decoding."""

    def why_not(self, case: GemmCase | ExpertsCase, device: torch.device) -> str | None:
        if not isinstance(case, GemmCase):
            return "it does not run experts"
        scheme = case.weight
        if (scheme.element, scheme.scale, case.input) != (INT4, Scale.HALF, None) or case.block[0] != 1:
            return "it takes only 4-bit integers in groups, with 16-bit inputs"
        if case.block[1] not in _TINYGEMM_GROUPS or case.cols % max(case.block[1], 128) or case.rows % 16:
            return "it needs groups of 32 to 256, K a multiple of 128, and N of 16"
        return None if case.dtype == torch.bfloat16 else "it needs bfloat16"

    def prepare(self, case: GemmCase, weight: QuantizedWeight) -> Prepared:
        codes, zeros, scales = weight.unpacked_codes(), weight.unpacked_zeros(), weight.scales.float()
        # It computes (code - 8) * scale + offset.
        offsets = torch.zeros_like(scales) if zeros is None else (8 - zeros.float()) * scales
        pairs = torch.stack([scales.T, offsets.T], dim=2).to(case.dtype).contiguous()
        if codes.is_cpu:
            packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
            multiply = torch._weight_int4pack_mm_for_cpu
        else:
            packed = torch._convert_weight_to_int4pack(codes[:, ::2] * 16 + codes[:, 1::2], _TINYGEMM_K_TILES)
            multiply = torch._weight_int4pack_mm
        return Prepared(lambda x, bias: multiply(x, packed, case.block[1], pairs), self.kernel)


def weighted_sum(outputs: Tensor, weights: Tensor) -> Tensor:
    """Return each token's sum over its choices, from a row for each pair and `[tokens, top_k]` weights."""
    return torch.bmm(weights.to(outputs.dtype)[:, None], outputs.unflatten(0, weights.shape))[:, 0]


def _quantized(x: Tensor, scheme: ActivationScheme) -> tuple[Tensor, Tensor]:
    from vllm_mixedq.kernels.triton.launch import kernel as launch

    codes, scales, planned = launch.plan_input_quantization(x, scheme, None)
    launch.run(planned, x.device)
    return codes, scales


def _scaled_grouped(stack: QuantizedWeight) -> Grouped:
    columns, scales = stack.codes.view(torch.float8_e4m3fn).mT, stack.scales.flatten(1)

    def multiply(x: Tensor, ends: Tensor) -> Tensor:
        codes, x_scales = _quantized(x, schema.FP8_TOKEN)
        return torch._scaled_grouped_mm(codes, columns, x_scales.flatten(), scales, ends, out_dtype=x.dtype)

    return multiply


def _layer_of_experts(case: ExpertsCase, gate_up: Grouped, down: Grouped) -> Callable[[Tensor, Any], Tensor]:
    def multiply(x: Tensor, bias: None) -> Tensor:
        tokens, places, ends = _sorted_pairs(len(x), case.down.num_experts, case.down.top_k, x.device)
        outputs = down(case.activation(gate_up(x.index_select(0, tokens), ends)), ends)
        return weighted_sum(outputs.index_select(0, places), case.routes(x)[1])

    return multiply


@functools.cache
def _sorted_pairs(num_tokens: int, num_experts: int, top_k: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return each sorted pair's token, each pair's place among the sorted ones, and where each expert's end."""
    ids = sample_routes(num_tokens, num_experts, top_k, device)[0].flatten()
    order = ids.argsort(stable=True)
    counts = (ids == torch.arange(num_experts, device=device)[:, None]).sum(1)
    return order // top_k, order.argsort(), counts.cumsum(0).int()
