"""Humming, called with no vLLM. It is the only baseline for 3-, 5-, 6- and 7-bit weights. It takes no bias here."""

import functools
import importlib.util
import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.torch_baselines import Baseline, weighted_sum
from vllm_mixedq.kernels.autotune.case import GemmCase, Prepared
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, sample_routes
from vllm_mixedq.numerics.packing import pack_stream
from vllm_mixedq.numerics.stacks import expert_of
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import Scale
from vllm_mixedq.schemes.schema import WHOLE

_FP8_PAIRS = {(schema.FP8_BLOCK, schema.FP8_G128), (schema.FP8_CHANNEL, schema.FP8_TOKEN)}
_FP8_PAIRS |= {(weight, None) for weight, _ in _FP8_PAIRS}
_NUM_LOCKS = 2048


@dataclass(frozen=True)
class Humming(Baseline):
    def why_not(self, case: GemmCase | ExpertsCase, device: torch.device) -> str | None:
        one = case if isinstance(case, GemmCase) else case.down.case
        weight = one.weight
        is_integer = weight.element.is_integer and weight.scale is Scale.HALF and weight.block[0] == 1
        if not (is_integer and one.input is None) and (weight, one.input) not in _FP8_PAIRS:
            return "it is given only integers with 16-bit inputs, fp8_block and fp8_channel"
        if one.rows % 128 or one.cols % 128:
            return "it is given only sizes that are multiples of 128"
        if importlib.util.find_spec("humming") is None:
            return "it is not installed; run `gpu_report.py --pack` where pip works, or install humming-kernels"
        return None if device.type == "cuda" else "it needs a GPU"

    def prepare(self, case: GemmCase | ExpertsCase, weight: Any) -> Prepared:
        if isinstance(case, GemmCase):
            dense = Layer(case, checkpoint_tensors(case, weight))
            return Prepared(lambda x, bias: dense.multiply(x), self.kernel)
        count, top_k = case.down.num_experts, case.down.top_k
        gate_up = Layer(case.gate_up.case, _stacked(case.gate_up.case, weight.gate_up), count)
        down = Layer(case.down.case, _stacked(case.down.case, weight.down), count)

        def multiply(x: Tensor, bias: None) -> Tensor:
            hidden = case.activation(gate_up.multiply_routed(x, len(x), top_k))
            return weighted_sum(down.multiply_routed(hidden, len(x), top_k), case.routes(x)[1])

        return Prepared(multiply, self.kernel)


class Layer:
    """A weight, or a stack of them, in Humming's own layout."""

    def __init__(self, case: GemmCase, tensors: dict[str, Tensor], num_experts: int = 0) -> None:
        from humming.transform import prepare_layer_config, transform_humming_tensors

        weight_schema, input_schema = schemas(case)
        device = tensors["weight"].device
        self._config = prepare_layer_config(
            shape_n=case.rows,
            shape_k=case.cols,
            weight_schema=weight_schema,
            input_schema=input_schema,
            num_experts=num_experts,
            torch_dtype=case.dtype,
            device=device,
            tensors=tensors,
        )
        self._tensors = transform_humming_tensors(self._config, tensors)
        self._locks = torch.zeros(_NUM_LOCKS, dtype=torch.int32, device=device)

    def multiply(self, x: Tensor) -> Tensor:
        return self._forward(x, "dense", self._tuning("dense", len(x)))

    def multiply_routed(self, x: Tensor, num_tokens: int, top_k: int) -> Tensor:
        """`x` has a row for each token, or for each pair. The result has one for each pair."""
        tuning = self._tuning("indexed", num_tokens, top_k)
        routing = _padded_pairs(num_tokens, self._config.num_experts, top_k, tuning["block_shape"][0], x.device)
        return self._forward(x, "indexed", tuning, top_k=num_tokens * top_k // len(x), **routing)

    def _tuning(self, kind: str, num_tokens: int, top_k: int = 1) -> dict[str, Any]:
        """Return Humming's own choice for the next power of two. Given no size, it compiles some thirty kernels."""
        from humming.tune import get_heuristics_config

        rows = top_k << (num_tokens - 1).bit_length()
        return get_heuristics_config(self._config, shape_m=rows, gemm_type=kind, device=self._locks.device)

    def _forward(self, x: Tensor, kind: str, tuning: dict[str, Any], **routing: Any) -> Tensor:
        from humming.forward import humming_forward

        configs = {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(tuning)}
        return humming_forward(self._config, inputs=x, locks=self._locks, **self._tensors, **configs, **routing)


def schemas(case: GemmCase) -> tuple[Any, Any]:
    """Return Humming's descriptions of the weight and of the input."""
    from humming.schema import HummingInputSchema, HummingWeightSchema

    (height, width), element = case.weight.block, case.weight.element
    weight = HummingWeightSchema(
        b_dtype=f"uint{element.bits}" if element.is_integer else "float8e4m3",
        weight_scale_group_size=0 if width == WHOLE else width,
        weight_scale_group_size_n=0 if height == 1 else height,
        has_zero_point=case.weight.zero_point,
    )
    if case.input is None:
        return weight, None
    group = 0 if case.input.group == WHOLE else case.input.group
    return weight, HummingInputSchema(a_dtype="float8e4m3", input_scale_group_size=group)


def checkpoint_tensors(case: GemmCase, weight: QuantizedWeight) -> dict[str, Tensor]:
    """Return the weight as Humming's checkpoints hold it. Only the scales of blocks stay in float32."""
    bits = weight.scheme.element.bits
    scales = weight.scales.to(case.dtype) if weight.block[0] == 1 else weight.scales
    tensors = {"weight": _bit_stream(weight.unpacked_codes(), bits), "weight_scale": scales}
    if (zeros := weight.unpacked_zeros()) is not None:
        tensors["zero_point"] = _bit_stream(zeros.T, bits).T.contiguous()
    return tensors


def _stacked(case: GemmCase, stack: QuantizedWeight) -> dict[str, Tensor]:
    experts = [checkpoint_tensors(case, expert_of(stack, number)) for number in range(len(stack.codes))]
    return {name: torch.stack([expert[name] for expert in experts]) for name in experts[0]}


def _bit_stream(codes: Tensor, bits: int) -> Tensor:
    """Return each row of uint8 codes as one little-endian stream of bits, in int32 words."""
    return pack_stream(codes, bits).contiguous().view(torch.int32)


@functools.cache
def _padded_pairs(num_tokens: int, num_experts: int, top_k: int, block: int, device: torch.device) -> dict[str, Tensor]:
    """Return the pairs in blocks of one expert each, as vLLM's `moe_align_block_size` would."""
    from humming.testing.data import generate_moe_tensors

    ids = sample_routes(num_tokens, num_experts, top_k, torch.device("cpu"))[0]
    _, _, pairs, experts, count = generate_moe_tensors(ids, num_experts, "indexed", block)
    return {"sorted_ids": pairs.to(device), "expert_ids": experts.to(device), "num_tokens_padded": count.to(device)}
