"""`quantize_linear`: our kernels as a PyTorch module, with no engine."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from vllm_mixedq.checkpoints.checkpoint import Checkpoint
from vllm_mixedq.checkpoints.layers import Layer, Shard
from vllm_mixedq.errors import MixedqError, RecipeError
from vllm_mixedq.kernels.layers.packed_weight import PackedWeight
from vllm_mixedq.kernels.machine import detect_target, machine_for
from vllm_mixedq.kernels.ops import KernelRange, OpSpec
from vllm_mixedq.kernels.quantize import quantize
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.recipes.recipe import Settings
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.elements import INT4
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.targets import CPU, Target, gpu

SchemeSpelling = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]]

_logger = logging.getLogger("vllm_mixedq")


class _Default(str):
    """A default argument, told apart from the same text given by the caller."""


_DEFAULT_INPUT = _Default("none")


class QuantizedLinear(PackedWeight):
    """A linear layer for inference. `weight` holds packed codes; `dequantize` gives the values."""

    spec: OpSpec
    bias: Tensor | None

    def __init__(
        self, weight: QuantizedWeight, spec: OpSpec, *, bias: Tensor | None, fallbacks: tuple[str, ...]
    ) -> None:
        super().__init__(weight, spec)
        self.in_features = weight.input_cols
        self.out_features = weight.rows
        self.kernel = spec.kernel
        self.fallbacks = fallbacks
        # The bias comes first, since some callers take a model's dtype from its first parameter.
        held_bias = None if bias is None else nn.Parameter(bias.detach().clone(), requires_grad=False)
        self._parameters = {"bias": held_bias} | self._parameters

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 0 or x.shape[-1] != self.in_features or not x.is_floating_point():
            raise ValueError(
                f"the input must be floating point [..., {self.in_features}], not {x.dtype} {list(x.shape)}"
            )
        bias = self.bias
        return self.multiply(x.detach() if x.requires_grad else x, None if bias is None else bias.to(x.dtype))

    def extra_repr(self) -> str:
        spec = self.spec
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"weight={name_of(spec.weight)}, input={name_of(spec.input)}, kernel={spec.kernel}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        def keeping_dtype(tensor: Tensor) -> Tensor:
            # `model.half()` must not round the scales.
            return fn(tensor) if tensor is self.bias else tensor.to(fn(tensor[:0]).device)

        return super()._apply(keeping_dtype, recurse)


def _emulated_gpu(settings: Settings) -> Target:
    """Return a GPU that supports the activations asked for: only older ones have INT4, and SM100 has the rest."""
    asked = settings.first_input
    return gpu(89 if asked is not None and asked.element == INT4 else 100)


def quantize_linear(
    linear: nn.Linear,
    weight: SchemeSpelling = "fp8_block",
    input: SchemeSpelling = _DEFAULT_INPUT,
    kernel: str | None = None,
    *,
    activations: SchemeSpelling | None = None,
) -> QuantizedLinear:
    """Return a quantized copy of `linear`, on the same device. The arguments are spelled as in a recipe.

    `activations` is another spelling of `input`. With neither, they stay in 16 bits, unless `weight` is a preset.

    On a GPU, an input that the card lacks falls back as it would in the engine, with a warning. On a CPU it is
    applied as a GPU that has it would apply it, and `kernel="triton"` runs in Triton's interpreter.
    """
    if not isinstance(linear, nn.Linear) or linear.weight.is_meta or not linear.weight.numel():
        raise MixedqError(f"quantize_linear takes an nn.Linear that holds weights, not {type(linear).__name__}.")
    fields = {"weight": weight, "activations": activations, "kernel": kernel}
    if input is _DEFAULT_INPUT:
        recipe = load_recipe(fields, "quantize_linear")
        recipe = recipe if activations else replace(recipe, defaults=recipe.defaults.with_16_bit_input())
    else:
        recipe = load_recipe(fields | {"input": input}, "quantize_linear")
    values = linear.weight.detach()
    rows, cols = values.shape
    layer = Layer("linear", (Shard(("linear",), rows, rows),), cols=cols, local_cols=cols)
    device = detect_target(values.device.type, values.device.index or 0)
    target = _emulated_gpu(recipe.defaults) if device == CPU else device
    (plan,) = Resolver(recipe, Checkpoint(), machine_for(device, target)).resolve(layer).shards
    if plan.weight is None:
        raise RecipeError("quantize_linear needs a quantized weight, such as fp8_block. For 16 bits, keep the layer.")
    for step in plan.fallbacks:
        _logger.warning("quantize_linear fell back from %s", step)
    quantized = quantize(values, plan.weight, plan.rounding, plan.hadamard_block)
    spec = OpSpec.for_weight(quantized, [KernelRange(plan.kernel)], input=plan.input, target=target)
    return QuantizedLinear(quantized, spec, bias=linear.bias, fallbacks=tuple(map(str, plan.fallbacks)))
