"""`quantize_linear`: our kernels as a PyTorch module, with no engine."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vllm_mixedq.errors import MixedqError, RecipeError
from vllm_mixedq.kernels.cpu_quantizer import quantize
from vllm_mixedq.kernels.machine import machine_for
from vllm_mixedq.kernels.matmul import Matmul
from vllm_mixedq.kernels.ops import Turn
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.recipes.checkpoint import Checkpoint
from vllm_mixedq.recipes.layers import Layer, Shard
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.recipes.recipe import Settings
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.elements import INT4
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.targets import CPU, OTHER, Target, gpu

SchemeSpelling = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]]

_logger = logging.getLogger("vllm_mixedq")


class QuantizedLinear(nn.Module):
    """A linear layer for inference. `weight` holds packed codes; `dequantize` gives the values."""

    def __init__(self, matmul: Matmul, in_features: int, bias: Tensor | None, fallbacks: tuple[str, ...]) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = matmul.job.rows
        self.kernel = matmul.job.kernel
        self.fallbacks = fallbacks
        self.bias = None if bias is None else nn.Parameter(bias.detach().clone(), requires_grad=False)
        self._matmul = matmul

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 0 or x.shape[-1] != self.in_features or not x.is_floating_point():
            raise ValueError(
                f"the input must be floating point [..., {self.in_features}], not {x.dtype} {list(x.shape)}"
            )
        bias = self.bias
        return self._matmul(self, x.detach() if x.requires_grad else x, None if bias is None else bias.to(x.dtype))

    def dequantize(self) -> Tensor:
        """Return the float32 `[N, K]` weight that this layer stands for."""
        return dequantize(self._matmul.weight_of(self))

    def extra_repr(self) -> str:
        job = self._matmul.job
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"weight={name_of(job.weight)}, input={name_of(job.input)}, kernel={job.kernel}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        def keeping_dtype(tensor: Tensor) -> Tensor:
            # `model.half()` must not round the scales.
            return fn(tensor) if tensor is self.bias else tensor.to(fn(tensor[:0]).device)

        return super()._apply(keeping_dtype, recurse)


def device_target(device: torch.device) -> Target:
    if device.type == "cuda" and torch.version.hip is None:
        major, minor = torch.cuda.get_device_capability(device)
        return gpu(10 * major + minor)
    return CPU if device.type == "cpu" else OTHER


def _stand_in(settings: Settings) -> Target:
    """Return a GPU that has the input asked for: only older ones have INT4, and SM100 has all the rest."""
    asked = settings.input.chain[0] if settings.input else None
    return gpu(89 if asked is not None and asked.element == INT4 else 100)


def quantize_linear(
    linear: nn.Linear,
    weight: SchemeSpelling = "fp8_block",
    input: SchemeSpelling = "none",
    kernel: str | None = None,
) -> QuantizedLinear:
    """Return a quantized copy of `linear`, on the same device. The arguments are spelled as in a recipe.

    On a GPU, an input that the card lacks falls back as it would in the engine, with a warning. On a CPU it is
    applied as a GPU that has it would apply it, and `kernel="triton"` runs in Triton's interpreter.
    """
    if not isinstance(linear, nn.Linear) or linear.weight.is_meta or not linear.weight.numel():
        raise MixedqError(f"quantize_linear takes an nn.Linear that holds weights, not {type(linear).__name__}.")
    recipe = load_recipe({"weight": weight, "input": input, "kernel": kernel}, "quantize_linear")
    values = linear.weight.detach()
    rows, cols = values.shape
    layer = Layer("linear", (Shard(("linear",), rows, rows),), cols=cols, local_cols=cols)
    device = device_target(values.device)
    target = _stand_in(recipe.defaults) if device == CPU else device
    (plan,) = Resolver(recipe, Checkpoint(), machine_for(device, target)).resolve(layer).shards
    if plan.weight is None:
        raise RecipeError("quantize_linear needs a quantized weight, such as fp8_block. For 16 bits, keep the layer.")
    for step in plan.fallbacks:
        _logger.warning("quantize_linear fell back from %s", step)
    quantized = quantize(values, plan.weight, plan.rounding, plan.hadamard_block)
    matmul = Matmul(quantized, plan.input, (Turn(plan.kernel),), target)
    module = QuantizedLinear(matmul, cols, linear.bias, plan.fallbacks)
    matmul.install(module, quantized)
    return module
