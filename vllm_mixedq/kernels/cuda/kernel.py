"""The `Kernel` class of the CUDA kernels. Dense and grouped GEMMs are mixed ones that have a single part."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.kernels.base import (
    Bound,
    BoundGrouped,
    BoundMixed,
    Config,
    GroupedOperands,
    Kernel,
    MixedOperands,
    Operands,
    Part,
    Routing,
)
from vllm_mixedq.kernels.bound_calls import BoundCalls, setting_of
from vllm_mixedq.kernels.cuda import calls, checks, launches, layout, library
from vllm_mixedq.kernels.cuda.library import Library, TorchCuda, address
from vllm_mixedq.kernels.machine import detect_target, open_library
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.schema import FP8_BLOCK, ActivationScheme, ceil_div


class CudaKernel(Kernel):
    """The GEMMs in `csrc/cuda`. Only the emulator passes arguments: its own library, and its own `TorchCuda`."""

    binds = prepares_stacks = True

    def __init__(self, library: ctypes.CDLL | None = None, cuda: Any = None, device_type: str = "cuda") -> None:
        opened = open_library("cuda") if library is None else library
        if isinstance(opened, str):
            raise UnsupportedError(f"the cuda kernel is missing: {opened}.")
        self._library = Library(opened, cuda or TorchCuda(), device_type)
        self._dense_calls: BoundCalls[Bound] = BoundCalls()
        self._grouped_calls: BoundCalls[BoundGrouped] = BoundCalls()

    def prepare(self, weight: QuantizedWeight) -> QuantizedWeight:
        return layout.to_lane_order(weight) if layout.is_in_lane_order(weight.scheme) else weight

    def prepare_in_place(self, weight: QuantizedWeight) -> QuantizedWeight:
        return layout.to_lane_order(weight, in_place=True) if layout.is_in_lane_order(weight.scheme) else weight

    def restore(self, weight: QuantizedWeight) -> QuantizedWeight:
        return layout.from_lane_order(weight) if layout.is_in_lane_order(weight.scheme) else weight

    def startup_configs(self, dtype: torch.dtype) -> list[Config]:
        has_early = self._library.code_sm(detect_target().sm) >= launches.FIRST_EARLY_SM
        return [tuple(launches.EARLY_DEFAULT)] if has_early else []

    def configs(self, operands: Operands) -> list[Config]:
        return self._configs(self._from_dense(operands))

    def grouped_configs(self, operands: GroupedOperands) -> list[Config]:
        return self._configs(_from_grouped(operands))

    def multiply(self, operands: Operands) -> Tensor:
        bound, addresses = self._dense_calls.find(setting_of(operands), operands.tensors, self.bind, operands)
        if bound is not None:
            return bound(operands.x, operands.bias, addresses)
        mixed = self._from_dense(operands)
        self.multiply_mixed(mixed)
        return mixed.out

    def multiply_grouped(self, operands: GroupedOperands) -> None:
        bound, addresses = self._grouped_calls.find(setting_of(operands), operands.tensors, self.bind_grouped, operands)
        if bound is None:
            self.multiply_mixed(_from_grouped(operands))
        else:
            bound(operands.x, operands.routing, addresses)

    def multiply_mixed(self, operands: MixedOperands) -> None:
        self._check(operands)
        if len(operands.out):
            operands = operands._replace(x=_aligned(operands.x))
            multiply, addresses = calls.plan(self._library, operands), list(map(address, operands.tensors))
            multiply(operands.x, operands.bias, operands.out, operands.routing, addresses)

    def bind(self, operands: Operands) -> Bound | None:
        mixed = self._from_dense(operands)
        bound, shape = self.bind_mixed(mixed), tuple(mixed.out.shape)
        if bound is None:
            return None

        def multiply(x: Tensor, bias: Tensor | None, addresses: list[int]) -> Tensor:
            out = x.new_empty(shape)
            bound(x, bias, out, None, [addresses[0], addresses[6], 0, 0, out.data_ptr(), *addresses[1:6], 0])
            return out

        return multiply

    def bind_grouped(self, operands: GroupedOperands) -> BoundGrouped | None:
        bound = self.bind_mixed(_from_grouped(operands))
        if bound is None:
            return None

        def multiply(x: Tensor, routing: Routing, addresses: list[int]) -> None:
            # Only slabs need the bias and `out` as tensors, and experts have none.
            bound(x, None, x, routing, [addresses[0], *addresses[6:], *addresses[1:6], 0])

        return multiply

    def bind_mixed(self, operands: MixedOperands) -> BoundMixed | None:
        self._check(operands)
        return calls.plan(self._library, operands) if len(operands.out) and _is_aligned(operands.x) else None

    def look_up(self, weight: QuantizedWeight, row_numbers: Tensor) -> Tensor:
        """Return the rows in one launch. A row that the weight does not have is NaN."""
        device, lib = weight.codes.device, self._library
        checks.check_schemes(weight.scheme, None, weight.cols, lib.gpu_of(device).sm)
        checks.check_weight(weight, device)
        if row_numbers.ndim != 1 or row_numbers.device != device or row_numbers.is_floating_point():
            raise ValueError(f"the row numbers must be a vector of integers on {device}")
        ids, padded_cols = row_numbers.long().contiguous(), ceil_div(weight.cols, layout.STEP_COLS) * layout.STEP_COLS
        out = ids.new_empty(len(ids), padded_cols, dtype=torch.float32)
        if len(ids):
            tensors = weight.codes, weight.scales, weight.zeros, weight.global_scales, None
            part = library.FIVE_POINTERS.pack(*map(address, tensors)) + library.part_sizes(weight)
            sizes = 0, len(ids), weight.cols, library.DTYPES[out.dtype]
            tail = library.DECODING_TAIL.pack(ids.data_ptr(), out.data_ptr(), *sizes)
            lib.launch(lib.decode, part + tail, device.index or 0)
        return out[:, : weight.cols]

    def quantize_input(
        self, x: Tensor, scheme: ActivationScheme, stored_scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return e4m3 codes as uint8 `[M, K]`, and float32 scales `[M, groups]` or the stored one. One launch."""
        sm = self._library.gpu_of(x.device).sm
        checks.check_input(x, sm)
        checks.check_schemes(FP8_BLOCK, scheme, x.shape[1], sm)
        checks.check_input_scale(scheme, stored_scale, x.device)
        x, static_scale = _aligned(x), stored_scale if scheme.static else None
        codes, own_scales = calls.plan_quantization(self._library, x, scheme)(x, address(static_scale))
        scales = static_scale if own_scales is None else own_scales
        assert scales is not None
        return codes, scales

    def _check(self, operands: MixedOperands) -> launches.GpuProperties:
        gpu = self._library.gpu_of(operands.x.device)
        checks.check_operands(operands, gpu.sm)
        return gpu

    def _configs(self, operands: MixedOperands) -> list[Config]:
        gpu = self._check(operands)
        return launches.configs_for(calls.shape_of(operands, operands.parts), gpu, operands.batch_invariant)

    def _from_dense(self, operands: Operands) -> MixedOperands:
        x, weight = operands.x, operands.weight
        checks.check_input(x, self._library.gpu_of(x.device).sm)
        return MixedOperands(
            x=x,
            parts=(Part(weight, 0, operands.input, operands.input_scale),),
            bias=operands.bias,
            out=x.new_empty(len(x), weight.rows),
            target=operands.target,
            batch_invariant=operands.batch_invariant,
            config=operands.config,
        )


def _from_grouped(operands: GroupedOperands) -> MixedOperands:
    return MixedOperands(
        x=operands.x,
        parts=(Part(operands.weight, 0, operands.input, operands.input_scale),),
        bias=operands.bias,
        out=operands.out,
        target=operands.target,
        routing=operands.routing,
        pair_scales=operands.pair_scales,
        batch_invariant=operands.batch_invariant,
        config=operands.config,
    )


def _is_aligned(x: Tensor) -> bool:
    """Return whether the kernels can read `x` in whole pieces of 16 columns, from 16-byte boundaries."""
    offsets = x.data_ptr() | x.stride(0) * x.itemsize
    return x.stride(1) == 1 and not offsets % checks.ALIGNMENT and not x.shape[1] % layout.PIECE_COLS


def _aligned(x: Tensor) -> Tensor:
    """Return `x` or a copy that the kernels can read. The copy's rows are followed by zeros to the end of a piece."""
    if _is_aligned(x):
        return x
    if ragged := -x.shape[1] % layout.PIECE_COLS:
        return pad(x, (0, ragged)).contiguous()[:, :-ragged]
    return x.new_empty(x.shape).copy_(x)
