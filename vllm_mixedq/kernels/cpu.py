"""The native CPU kernel for FP8 weights, in `csrc/cpu`."""

import ctypes
import struct
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.kernels.base import Config, GroupedOperands, Kernel, Operands
from vllm_mixedq.kernels.machine import open_library
from vllm_mixedq.numerics.inputs import rounded_input
from vllm_mixedq.numerics.stacks import expert_of
from vllm_mixedq.numerics.weights import QuantizedWeight, decoded_rows
from vllm_mixedq.schemes.elements import Scale

# These mirror csrc/cpu/problem.h and dispatch.cpp.
FORMS = ("portable", "avx2", "avx512", "avx512_bf16")
_PANEL_ROWS = 32
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_PROBLEM = struct.Struct("5P9q")
_OUT_OF_MEMORY = 1


class CpuKernel(Kernel):
    """`form` forces an instruction set; by default it is the best that this CPU has."""

    def __init__(self, form: str | None = None) -> None:
        library = open_library("cpu")
        if isinstance(library, str):
            raise UnsupportedError(f"the cpu kernel is missing: {library}.")
        self.forms = FORMS[: library.mixedq_best_form() + 1]
        self.form = form or self.forms[-1]
        if self.form not in self.forms:
            raise UnsupportedError(f"this CPU cannot run the {form} form. It has {', '.join(self.forms)}.")
        self._form_number = FORMS.index(self.form)
        self._multiply = library.mixedq_multiply
        self._multiply.argtypes = ctypes.c_char_p, ctypes.c_int32, ctypes.c_void_p
        torch_library = next(Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"))
        self._parallel_for = ctypes.cast(ctypes.CDLL(str(torch_library)).torch_parallel_for, ctypes.c_void_p)

    def prepare(self, weight: QuantizedWeight) -> QuantizedWeight:
        codes = weight.codes
        if weight.cols % 2 or weight.rows % _PANEL_ROWS:
            codes = pad(codes, (0, weight.cols % 2, 0, -weight.rows % _PANEL_ROWS))
        pairs = codes.view(torch.int16).unflatten(0, (-1, _PANEL_ROWS)).transpose(1, 2).contiguous()
        return replace(weight, codes=pairs.flatten().view(torch.uint8).view(*pairs.shape, 2))

    def restore(self, weight: QuantizedWeight) -> QuantizedWeight:
        codes = weight.codes.transpose(1, 2).flatten(2).flatten(0, 1)
        return replace(weight, codes=codes[: weight.rows, : weight.cols])

    def configs(self, operands: Operands) -> list[Config]:
        """The older vector forms: some CPUs multiply bf16 pairs more slowly than they do float32."""
        return [(number,) for number in reversed(range(1, self._form_number))]

    def multiply(self, operands: Operands) -> Tensor:
        x, weight, bias = operands.x, operands.weight, operands.bias
        out = x.new_empty(x.shape[0], weight.rows)
        if operands.input is not None:
            # A CPU that stands in for a GPU rounds the input as that GPU would.
            x = rounded_input(x, operands.input, operands.input_scale).contiguous()
        problem = _PROBLEM.pack(
            x.data_ptr(),
            weight.codes.data_ptr(),
            weight.scales.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
            x.shape[0],
            weight.rows,
            weight.cols,
            x.stride(0),
            *weight.block,
            _DTYPES[x.dtype],
            _DTYPES[out.dtype],
            weight.scheme.scale is Scale.UE8M0,
        )
        form_number = self._form_number if operands.config is None else operands.config[0]
        if status := self._multiply(problem, form_number, self._parallel_for):
            raise (MemoryError() if status == _OUT_OF_MEMORY else RuntimeError(f"the cpu kernel failed ({status})"))
        return out

    def multiply_grouped(self, operands: GroupedOperands) -> None:
        x, ids = operands.x, operands.routing.expert_ids
        rounded = rounded_input(x, operands.input, operands.input_scale)
        for expert in ids[ids >= 0].unique().tolist():
            pairs = (ids == expert).nonzero()[:, 0]
            inputs, weight = rounded[pairs // (len(ids) // len(x))], expert_of(operands.weight, expert)
            bias = None if operands.bias is None else operands.bias[expert].float()
            product = self.multiply(Operands(inputs, weight, bias, None, None, operands.target))
            if operands.pair_scales is not None:
                product *= operands.pair_scales[pairs, None]
            operands.out[pairs] = product.to(x.dtype)

    def look_up(self, weight: QuantizedWeight, row_numbers: Tensor) -> Tensor:
        codes = weight.codes[row_numbers // _PANEL_ROWS, :, row_numbers % _PANEL_ROWS].flatten(1)[:, : weight.cols]
        scales = weight.scales[row_numbers // weight.block[0]]
        rows = replace(weight, rows=len(codes), block=(1, weight.block[1]), codes=codes, scales=scales)
        return decoded_rows(rows, torch.arange(len(codes)))
