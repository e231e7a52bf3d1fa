"""The native CPU kernels, in `csrc/cpu`. They read every weight scheme."""

import ctypes

import torch
from torch import Tensor

from vllm_mixedq.kernels.base import Config, GroupedOperands, Kernel, Operands
from vllm_mixedq.kernels.cpu import layout
from vllm_mixedq.kernels.cpu.library import DTYPES, OUT_OF_RANGE, PROBLEM, Library, address, describe, failure
from vllm_mixedq.kernels.cpu.library import ISAS as ISAS
from vllm_mixedq.numerics.inputs import rounded_input
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.elements import E2M1
from vllm_mixedq.schemes.schema import INT8_TOKEN, ActivationScheme, WeightScheme


def holds_integers(scheme: WeightScheme) -> bool:
    """Return whether the weight can be multiplied as integers. FP4 can, since twice its values are whole."""
    return scheme.element.is_integer or scheme.element == E2M1


def supports_input_natively(weight: WeightScheme, input: ActivationScheme | None) -> bool:
    """Return whether the library can quantize these activations itself, or they stay in 16 bits."""
    return input is None or (input == INT8_TOKEN and holds_integers(weight))


class CpuKernel(Kernel):
    """The native CPU kernel. Its arguments are those of `Library`."""

    def __init__(self, isa: str | None = None, build: ctypes.CDLL | None = None) -> None:
        self.library = Library(isa, build)
        self.isa, self.isas = self.library.isa, self.library.isas

    def prepare(self, weight: QuantizedWeight) -> QuantizedWeight:
        return layout.in_panels(self.library, weight)

    def prepare_in_place(self, weight: QuantizedWeight) -> QuantizedWeight:
        return layout.in_panels(self.library, weight, may_overwrite=True)

    def restore(self, weight: QuantizedWeight) -> QuantizedWeight:
        return layout.in_rows(self.library, weight)

    def look_up(self, weight: QuantizedWeight, row_numbers: Tensor) -> Tensor:
        return layout.look_up(self.library, weight, row_numbers)

    def variants(self) -> dict[Config, str]:
        """Return the instruction sets that this CPU has. A config is one's index in `ISAS`."""
        return {(ISAS.index(isa),): isa for isa in self.isas}

    def startup_configs(self, dtype: torch.dtype) -> list[Config]:
        # Some CPUs multiply bf16 pairs more slowly than they do float32.
        return [(ISAS.index("avx512"),)] if self.isa == "avx512_bf16" and dtype == torch.bfloat16 else []

    def configs(self, operands: Operands) -> list[Config]:
        return self.startup_configs(operands.x.dtype)

    def multiply(self, operands: Operands) -> Tensor:
        out = operands.x.new_empty(operands.x.shape[0], operands.weight.rows)
        self._run(operands, out, None, None, 1)
        return out

    def multiply_grouped(self, operands: GroupedOperands) -> None:
        x, out, ids, pair_scales = operands.x, operands.out, operands.routing.expert_ids, operands.pair_scales
        num_pairs = ids.numel()
        if not (_is_vector(ids, torch.int32, num_pairs) and len(x) and num_pairs % len(x) == 0):
            raise ValueError(f"the expert ids must be contiguous int32, as many for each of {len(x)} rows of x")
        if pair_scales is not None and not _is_vector(pair_scales, torch.float32, num_pairs):
            raise ValueError(f"the pair scales must be contiguous float32 [{num_pairs}]")
        shape = num_pairs, operands.weight.rows
        if not (out.is_cpu and out.shape == shape and out.dtype == x.dtype and (out.stride(1) == 1 or shape[1] == 1)):
            raise ValueError(f"the output must be {x.dtype} {list(shape)} with unit stride")
        self._run(operands, out, ids, pair_scales, len(operands.weight.codes))

    def _run(
        self,
        operands: Operands | GroupedOperands,
        out: Tensor,
        expert_ids: Tensor | None,
        pair_scales: Tensor | None,
        num_experts: int,
    ) -> None:
        x, weight, input = operands.x, operands.weight, operands.input
        if not supports_input_natively(weight.scheme, input):
            # A CPU that stands in for a GPU rounds the input as that GPU would.
            x, input = rounded_input(x, input, operands.input_scale), None
        x = x if x.stride(1) == 1 else x.contiguous()
        problem = PROBLEM.pack(
            x.data_ptr(),
            address(operands.bias),
            out.data_ptr(),
            address(expert_ids),
            address(pair_scales),
            out.shape[0],
            out.shape[0] // x.shape[0],  # pairs per row of x
            num_experts,
            x.stride(0),
            out.stride(0),
            DTYPES[x.dtype],
            DTYPES[out.dtype],
            input is not None,
        )
        runtime = self.library.runtime(operands.config[0] if operands.config else None)
        status = self.library.multiply(runtime, describe(weight), problem)
        if status == OUT_OF_RANGE:
            raise ValueError(f"an expert id is past the last expert, {num_experts - 1}")
        if status:
            raise failure(status)


def _is_vector(tensor: Tensor, dtype: torch.dtype, length: int) -> bool:
    return tensor.is_cpu and tensor.dtype == dtype and tensor.shape == (length,) and tensor.is_contiguous()
