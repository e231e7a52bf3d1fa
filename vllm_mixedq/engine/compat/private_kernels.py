"""The private lists and queries by which vLLM chooses a kernel, behind public names.

Callers treat most errors from vLLM's kernels as "this kernel cannot run here". A name that vLLM has dropped must not
pass for that, so these functions raise `UnsupportedReleaseError` for it.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from compressed_tensors.quantization import QuantizationArgs
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, mxfp4, mxfp8
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey
from vllm.platforms import current_platform

from vllm_mixedq.engine.compat.releases import lacking

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _refusing_missing_names(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            return function(*arguments, **keywords)
        except AttributeError as missing:
            if missing.name in function.__code__.co_names:
                raise lacking(missing) from missing
            raise

    return call


@_refusing_missing_names
def linear_kernels(label: str) -> list[type[linear.LinearKernel]]:
    """Return a family's kernel classes in the order that vLLM tries them. `label` is its name in `--linear-backend`."""
    by_label: dict[str, dict] = {
        "fp8_w8a8": linear._POSSIBLE_FP8_KERNELS,
        "fp8_block_w8a8": linear._POSSIBLE_FP8_BLOCK_KERNELS,
        "w8a16_fp8": linear._POSSIBLE_WFP8A16_KERNELS,
        "int8_w8a8": linear._POSSIBLE_INT8_KERNELS,
        "mixed_precision": linear._POSSIBLE_KERNELS,
        "mxfp8": linear._POSSIBLE_MXFP8_KERNELS,
        "mxfp4": linear._POSSIBLE_MXFP4_KERNELS,
        "nvfp4_w4a4": linear._POSSIBLE_NVFP4_KERNELS,
        "nvfp4_w4a16": linear._POSSIBLE_NVFP4_KERNELS,
    }
    listed = by_label[label].get(current_platform._enum, [])
    return list(linear._resolve_backend_kernels(kernels=listed, layer_desc=label, quantization=label))


@_refusing_missing_names
def mxfp4_linear_supports(kernel_class: type, *, weight_key: QuantKey, activation_key: QuantKey | None) -> bool:
    assert issubclass(kernel_class, linear.MxFp4LinearKernel)
    return kernel_class._supports_quant_scheme(weight_key, activation_key)


@_refusing_missing_names
def fp8_moe_backends(
    moe: FusedMoEConfig, *, weight_key: QuantKey, activation_key: QuantKey | None
) -> list[fp8.Fp8MoeBackend]:
    return fp8._get_priority_backends(moe_config=moe, weight_key=weight_key, activation_key=activation_key)


@_refusing_missing_names
def mxfp8_moe_backends() -> list[fp8.Fp8MoeBackend]:
    return list(mxfp8._SUPPORTED_BACKENDS)


@_refusing_missing_names
def mxfp8_moe_backend_named(name: str) -> fp8.Fp8MoeBackend | None:
    return mxfp8._BACKEND_NAME_MAP.get(name)


@_refusing_missing_names
def mxfp8_moe_classes(backend: fp8.Fp8MoeBackend) -> list[type[FusedMoEExperts]]:
    return mxfp8._mxfp8_backend_to_kernel_cls(backend)


@_refusing_missing_names
def mxfp4_moe_backends() -> list[mxfp4.Mxfp4MoeBackend]:
    return mxfp4._get_priority_backends()


@_refusing_missing_names
def wna16_moe_backends() -> list[int_wna16.WNA16MoEBackend]:
    return int_wna16._get_priority_backends()


@_refusing_missing_names
def why_wna16_moe_backend_refuses(
    backend: int_wna16.WNA16MoEBackend, moe: FusedMoEConfig, weights: QuantizationArgs
) -> str | None:
    """Return why the backend cannot run experts that have these weights and no bias, or None if it can."""
    return int_wna16._backend_incompatibility_reason(
        backend=backend,
        moe_config=moe,
        quant_config=weights,
        may_have_zp=not weights.symmetric,
        may_have_bias=False,
        allow_tile_padding=True,
    )
