"""vLLM's linear kernels: as candidates for autotuning, as a layer's only kernel, or dispatched by batch size."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import CompilationConfig, CompilationMode, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels import linear as registry
from vllm.model_executor.kernels.linear import LinearKernel
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, expose_input_quant_key

from vllm_mixedq.engine.compat import differences
from vllm_mixedq.engine.compat.releases import UnsupportedReleaseError
from vllm_mixedq.engine.kernels.stock.families import LinearFamily, linear_family_of
from vllm_mixedq.kernels.autotune.candidates import Candidate
from vllm_mixedq.kernels.autotune.case import PLAIN_LAYOUT, GemmCase, Prepared, scratch_copy
from vllm_mixedq.kernels.base import Kernel, Operands
from vllm_mixedq.kernels.layers.packed_weight import LinearWeight
from vllm_mixedq.numerics.hadamard import restore_output, rotate_input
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
    """One of vLLM's kernels with a weight in its layout. It quantizes activations where vLLM's fusions can see it."""

    def __init__(
        self, candidate: "StockKernel", case: GemmCase, weight: QuantizedWeight, input_scale: Tensor | None
    ) -> None:
        if candidate.keeps_16_bit_input:
            case, input_scale = case.with_16_bit_input(), None
        family = linear_family_of(case)
        assert family is not None
        output_scales = family.output_scales(weight)
        self._has_output_scales = output_scales is not None
        self._takes_bias = candidate.kernel not in _REPACKING and not self._has_output_scales
        self.kernel = family.build(candidate.kernel_class)
        self.layer = family.layer(weight, input_scale)
        self.kernel.process_weights_after_loading(self.layer)
        if output_scales is not None:
            self.layer.register_parameter("output_scales", nn.Parameter(output_scales, requires_grad=False))

    def multiply(
        self, x: Tensor | QuantizedActivation, bias: Tensor | None, layer: SimpleNamespace | None = None
    ) -> Tensor:
        """Return the layer's output. `layer` holds another layer's tensors, to use in place of this one's."""
        if isinstance(x, Tensor):
            x = x.contiguous()
        # vLLM's annotations leave out the quantized activations that its kernels accept.
        out = self.kernel.apply_weights(
            cast(nn.Module, layer or self.layer), cast(Tensor, x), bias if self._takes_bias else None
        )
        if self._has_output_scales:
            out = (out * cast(Tensor, self.layer.output_scales)).to(out.dtype)
        return out if bias is None or self._takes_bias else out + bias

    def views_of(self, weight: QuantizedWeight, input_scale: Tensor | None) -> dict[str, str] | None:
        """Map each of the layer's tensors to the one of ours that it is a view of, if they all are."""
        ours = {"codes": weight.codes, "scales": weight.scales, "input_scale": input_scale}
        owners = {id(tensor.untyped_storage()): role for role, tensor in ours.items() if tensor is not None}
        tensors = dict(self.layer.named_parameters()) | dict(self.layer.named_buffers())
        views = {name: owners.get(id(tensor.untyped_storage()), "") for name, tensor in tensors.items()}
        return (
            views if all(views.values()) and isinstance(self.kernel.config, differences.Fp8LinearLayerConfig) else None
        )


@dataclass(frozen=True)
class StockKernel(Candidate):
    """One of vLLM's linear kernels, as a candidate."""

    kernel_class: type[LinearKernel] = field(kw_only=True)

    @property
    def name(self) -> str:
        return self.kernel_class.__name__

    @property
    def is_stock(self) -> bool:
        return True

    def prepare(self, case: GemmCase, weight: QuantizedWeight) -> Prepared:
        input_scale = case.sample_input_scale(weight.codes.device)
        before = scratch_copy(weight)
        with outside_a_graph(case):
            ready = StockWeight(self, case, weight, input_scale)
        # vLLM writes a repacked weight back into the old storage, so being a view of ours is not enough.
        is_unchanged = (before.codes == weight.codes).all() and (before.scales == weight.scales).all()
        is_plain = is_unchanged and self.kernel not in _REPACKING and ready.views_of(weight, input_scale)
        return Prepared(ready.multiply, PLAIN_LAYOUT if is_plain else self.name)


class DispatchedStockKernel(Kernel):
    """Runs one of vLLM's kernels inside our op, for any layer of one case, on views of that layer's tensors."""

    def __init__(
        self, candidate: StockKernel, case: GemmCase, weight: QuantizedWeight, input_scale: Tensor | None
    ) -> None:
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
        ours: dict[str, Any] = {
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
    """Return an eager config with no model, under which vLLM's kernels can be built."""
    config = VllmConfig(compilation_config=CompilationConfig(mode=CompilationMode.NONE, custom_ops=["all"]))
    # The candidates were listed under the real model's config, so nothing here needs to rule one out.
    model = SimpleNamespace(dtype=dtype, hf_text_config=None, quantization=None, quantization_config=None)
    config.model_config = cast(ModelConfig, model)
    return config


@contextlib.contextmanager
def outside_a_graph(case: GemmCase) -> Iterator[None]:
    """Build kernels that quantize inputs with vLLM's CUDA ops, since no compiler will see them."""
    with set_current_vllm_config(bare_config(case.dtype)):
        yield


def stock_candidates(case: GemmCase) -> tuple[list[StockKernel], list[str]]:
    """Return vLLM's kernels that can run the case, its own choice first, and why each other one cannot."""
    own = linear_family_of(case)
    weight_only = linear_family_of(case.with_16_bit_input()) if case.input and case.allows_16_bit_input else None
    families = [family for family in (own, weight_only) if family is not None]
    if not families:
        return [], ["vLLM has no kernel for this weight, input and shape"]
    found, reasons = [], []
    for kernel_class in families[0].classes():
        name = kernel_class.__name__
        try:
            takers = (family for family in families if kernel_class in family.classes())
            family = next((one for one in takers if one.runs_our_activations(kernel_class)), None)
            reason = _why_not(kernel_class, family) if family else f"{name} would run other schemes"
        except UnsupportedReleaseError:
            raise
        except Exception as failure:  # they import and probe their libraries, and stock vLLM never asks them all
            family, reason = None, f"{name} raised {type(failure).__name__}"
        if reason:
            reasons.append(reason)
        else:
            kernel = next((short for word, short in _KERNEL_NAMES.items() if word in name.lower()), "vllm")
            found.append(StockKernel(kernel, kernel_class=kernel_class, keeps_16_bit_input=family is not own))
    return found, reasons


def _why_not(kernel_class: type[LinearKernel], family: LinearFamily) -> str | None:
    name = kernel_class.__name__
    can_run, reason = registry.is_supported_and_can_implement_kernel(
        kernel=kernel_class, config=cast(Any, family.config()), compute_capability=family.case.target.sm
    )
    if not can_run:
        return reason.strip(" .")
    if "Emulation" in name:
        return f"{name} would run other schemes"
    if envs.VLLM_BATCH_INVARIANT and not kernel_class.supports_batch_invariance():
        return f"{name} is not batch invariant"
    return None


class StockLinearWeight(LinearWeight):
    """The counterpart of `PackedWeight` for a weight that one of vLLM's kernels runs at every batch size."""

    column_order: Tensor | None

    def __init__(
        self,
        candidate: StockKernel,
        case: GemmCase,
        weight: QuantizedWeight,
        input_scale: Tensor | None,
        *,
        fuse_into: nn.Module | None = None,
    ) -> None:
        """`fuse_into` is the layer, if this is all of its weight."""
        super().__init__()
        self.case, self.rows = case, case.rows
        self._hadamard_block, self._left_pad, self._cols = weight.hadamard_block, weight.left_pad, weight.input_cols
        self._device = weight.codes.device
        order = weight.column_order
        self.register_parameter("column_order", None if order is None else nn.Parameter(order, requires_grad=False))
        self._ready = StockWeight(candidate, case, weight, input_scale)
        self.add_module("stock", self._ready.layer)
        takes_input_as_it_is = (self._hadamard_block, self._left_pad) == (1, 0) and order is None
        if fuse_into is not None and takes_input_as_it_is:
            self._offer_fusions(fuse_into)

    @property
    def vllm_kernel(self) -> LinearKernel:
        """vLLM's kernel object, which its warm-up looks for on a layer's method."""
        return self._ready.kernel

    def _offer_fusions(self, owner: nn.Module) -> None:
        """Let the layer before quantize this one's input. It reads the scales off the owner, by stock's names."""
        expose_input_quant_key(owner, self.vllm_kernel)
        if self.vllm_kernel.input_quant_key() is None or not self.case.has_input_scale:
            return
        held = self._ready.layer._parameters
        # For NVFP4, models also work out the padding from the weight's shape, and some multiply by it themselves.
        for name in held if self.case.weight.global_scale else ("input_scale",):
            if name != "bias" and (tensor := held[name]) is not None:
                # A slot of that name hands on its loader, since a reload is delivered to it.
                if (slot := owner._parameters.get(name)) is not None:
                    vars(tensor).update(vars(slot) | vars(tensor))
                owner.register_parameter(name, tensor)
        if hasattr(self._ready.layer, "weights_padding_cols"):
            owner.weights_padding_cols = self._ready.layer.weights_padding_cols

    def multiply(self, x: Tensor | QuantizedActivation, bias: Tensor | None) -> Tensor:
        if not isinstance(x, Tensor):  # the layer before has quantized it
            return self._ready.multiply(x, bias)
        flat, gains = rotate_input(x.reshape(-1, x.shape[-1]), self._hadamard_block)
        out = self._ready.multiply(lay_out_input(flat, self._left_pad, self.column_order), bias)
        return restore_output(out, gains, bias).view(*x.shape[:-1], self.rows)

    def dequantize(self) -> Tensor:
        """Return the values to 16-bit precision. These layouts have no inverse, so it multiplies by the identity."""
        return self.multiply(torch.eye(self._cols, dtype=self.case.dtype, device=self._device), None).T.float()
