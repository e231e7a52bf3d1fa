"""One of vLLM's kernels as a candidate, as a layer's only kernel, or taking turns with ours inside our op."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels import linear as registry
from vllm.model_executor.layers.fusion.quant_activation import expose_input_quant_key
from vllm.platforms import current_platform

from vllm_mixedq.engine.stock.layouts import family_of
from vllm_mixedq.kernels.base import Kernel, Operands
from vllm_mixedq.kernels.race.candidates import Candidate
from vllm_mixedq.kernels.race.case import PLAIN_LAYOUT, Case, Prepared, scratch_copy
from vllm_mixedq.numerics.weights import QuantizedWeight, lay_out_input

# By a word of the class's name. The first that fits wins.
_KERNEL_NAMES = {
    "deepgemm": "deep_gemm",
    "flashinfer": "flashinfer",
    "cutlass": "cutlass",
    "marlin": "marlin",
    "machete": "machete",
    "humming": "humming",
    "torch": "scaled_mm",
}
# These rearrange the weight, and would want the bias rearranged too, so it is added after them.
_REPACKING = ("marlin", "humming")


class StockWeight:
    """A weight that one of vLLM's kernels has made ready. It quantizes the input where vLLM's fusions can see it."""

    def __init__(
        self, candidate: "StockKernel", case: Case, weight: QuantizedWeight, input_scale: Tensor | None
    ) -> None:
        family = family_of(case)
        assert family is not None
        self._takes_bias = candidate.kernel not in _REPACKING
        self.kernel = family.build(candidate.kernel_class)
        self.layer = family.layer(weight, input_scale)
        self.kernel.process_weights_after_loading(self.layer)

    def multiply(self, x: Any, bias: Tensor | None, layer: Any = None) -> Tensor:
        if isinstance(x, Tensor):
            x = x.contiguous()
        out = self.kernel.apply_weights(layer or self.layer, x, bias if self._takes_bias else None)
        return out if bias is None or self._takes_bias else out + bias

    def views_of(self, weight: QuantizedWeight, input_scale: Tensor | None) -> dict[str, str] | None:
        """Map each of the layer's tensors to the one of ours that it is a view of, if they all are."""
        ours = {"codes": weight.codes, "scales": weight.scales, "input_scale": input_scale}
        owners = {id(tensor.untyped_storage()): role for role, tensor in ours.items() if tensor is not None}
        tensors = dict(self.layer.named_parameters()) | dict(self.layer.named_buffers())
        views = {name: owners.get(id(tensor.untyped_storage()), "") for name, tensor in tensors.items()}
        return (
            views
            if all(views.values()) and isinstance(self.kernel.config, registry.FP8ScaledMMLinearLayerConfig)
            else None
        )


@dataclass(frozen=True)
class StockKernel(Candidate):
    kernel_class: Any = None

    @property
    def name(self) -> str:
        return self.kernel_class.__name__

    @property
    def is_stock(self) -> bool:
        return True

    def prepare(self, case: Case, weight: QuantizedWeight) -> Prepared:
        input_scale = case.sample_input_scale(weight.codes.device)
        before = scratch_copy(weight)
        with outside_a_graph(case):
            ready = StockWeight(self, case, weight, input_scale)
        # vLLM writes a repacked weight back into the old storage, so being a view of ours is not enough.
        is_unchanged = (before.codes == weight.codes).all() and (before.scales == weight.scales).all()
        is_plain = is_unchanged and self.kernel not in _REPACKING and ready.views_of(weight, input_scale)
        return Prepared(ready.multiply, PLAIN_LAYOUT if is_plain else self.name)


class TurnTaker(Kernel):
    """Runs one of vLLM's kernels inside our op, for any layer of one case, on views of that layer's tensors."""

    def __init__(self, candidate: StockKernel, case: Case, weight: QuantizedWeight, input_scale: Tensor | None) -> None:
        with outside_a_graph(case):
            self._ready = ready = StockWeight(candidate, case, weight, input_scale)
        views = ready.views_of(weight, input_scale)
        assert views is not None, "its trial found that it reads our layout"
        self.first_layer = ready.layer
        self._views = []
        for name, role in views.items():
            tensor = getattr(ready.layer, name)
            self._views.append((name, role, tensor.dtype, tensor.shape, tensor.stride()))
        self._attributes = {name: value for name, value in vars(ready.layer).items() if not name.startswith("_")}
        self._attributes |= dict.fromkeys(ready.layer._parameters)

    def multiply(self, operands: Operands) -> Tensor:
        ours: Any = {
            "codes": operands.weight.codes,
            "scales": operands.weight.scales,
            "input_scale": operands.input_scale,
        }
        views = {
            name: ours[role].view(dtype).as_strided(shape, strides) for name, role, dtype, shape, strides in self._views
        }
        return self._ready.multiply(operands.x, operands.bias, SimpleNamespace(**self._attributes | views))


@functools.cache
def bare_config(dtype: torch.dtype) -> VllmConfig:
    config = VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["all"]))
    # The real model has already had its say on which kernels are allowed.
    config.model_config = SimpleNamespace(dtype=dtype, hf_text_config=None, quantization=None, quantization_config=None)
    return config


@contextlib.contextmanager
def outside_a_graph(case: Case) -> Iterator[None]:
    """Build kernels that quantize inputs with vLLM's CUDA ops, since no compiler will see them."""
    with set_current_vllm_config(bare_config(case.dtype)):
        yield


def stock_candidates(case: Case) -> tuple[list[StockKernel], list[str]]:
    """Return vLLM's kernels that can run the case, its own choice first, and why each other one cannot."""
    family = family_of(case)
    if family is None:
        return [], ["vLLM has no kernel for this weight, input and shape"]
    listed = family.kernels.get(current_platform._enum, [])
    found, reasons = [], []
    for kernel_class in registry._resolve_backend_kernels(listed, family.label, quantization=family.label):
        name = kernel_class.__name__
        try:
            can_run, reason = registry.is_supported_and_can_implement_kernel(
                kernel_class, family.config(), case.target.sm
            )
        except Exception as failure:  # they import and probe their libraries, and stock vLLM never asks them all
            can_run, reason = False, f"{name} raised {type(failure).__name__}"
        if not can_run:
            reasons.append(reason.strip(" ."))
        elif not family.runs_our_input(kernel_class) or "Emulation" in name:
            reasons.append(f"{name} would run other schemes")
        elif envs.VLLM_BATCH_INVARIANT and not kernel_class.supports_batch_invariance():
            reasons.append(f"{name} is not batch invariant")
        else:
            kernel = next((short for word, short in _KERNEL_NAMES.items() if word in name.lower()), "vllm")
            found.append(StockKernel(kernel, kernel_class=kernel_class))
    return found, reasons


class StockMatmul:
    """The counterpart of `Matmul` for a layer that one of vLLM's kernels runs alone."""

    def __init__(
        self,
        owner: nn.Module,
        candidate: Any,
        case: Case,
        weight: QuantizedWeight,
        input_scale: Tensor | None,
        suffix: str,
        is_whole_layer: bool,
    ) -> None:
        self.case = case
        self._suffix = suffix
        self._hadamard_block, self._left_pad, self._cols = weight.hadamard_block, weight.left_pad, weight.input_cols
        self._ready = StockWeight(candidate, case, weight, input_scale)
        owner.add_module(f"stock{self._suffix}", self._ready.layer)
        # The empty tensor tells the device.
        for name, tensor in (("weight", weight.codes.new_empty(0)), ("column_order", weight.column_order)):
            owner.register_parameter(name + self._suffix, None if tensor is None else nn.Parameter(tensor, False))
        takes_input_as_it_is = (self._hadamard_block, self._left_pad) == (1, 0) and weight.column_order is None
        if is_whole_layer and takes_input_as_it_is and not self.case.has_input_scale:
            expose_input_quant_key(owner, self._ready.kernel)

    def __call__(self, owner: nn.Module, x: Any, bias: Tensor | None) -> Tensor:
        if not isinstance(x, Tensor):
            return self._ready.multiply(x, bias)
        order = getattr(owner, f"column_order{self._suffix}")
        flat = lay_out_input(x.reshape(-1, x.shape[-1]), self._hadamard_block, self._left_pad, order)
        return self._ready.multiply(flat, bias).view(*x.shape[:-1], self.case.rows)

    def weight_of(self, owner: nn.Module) -> Tensor:
        """These layouts have no inverse, so the weight is read by multiplying, to 16-bit precision."""
        device = getattr(owner, f"weight{self._suffix}").device
        return self(owner, torch.eye(self._cols, dtype=self.case.dtype, device=device), None).T
