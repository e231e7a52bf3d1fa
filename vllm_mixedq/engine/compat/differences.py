"""What differs between the supported releases of vLLM, under the names of the newest."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.model_executor.kernels import linear as registry


def _either(name: str, older_name: str) -> type:
    return getattr(registry, name if hasattr(registry, name) else older_name)


if TYPE_CHECKING:
    from vllm.model_executor.kernels.linear import Fp8LinearKernel as Fp8LinearKernel
    from vllm.model_executor.kernels.linear import Fp8LinearLayerConfig as Fp8LinearLayerConfig
    from vllm.model_executor.kernels.linear import Int8LinearKernel as Int8LinearKernel
    from vllm.model_executor.kernels.linear import Int8LinearLayerConfig as Int8LinearLayerConfig
else:
    # vLLM 0.35 has the older names.
    Fp8LinearKernel = _either("Fp8LinearKernel", "FP8ScaledMMLinearKernel")
    Fp8LinearLayerConfig = _either("Fp8LinearLayerConfig", "FP8ScaledMMLinearLayerConfig")
    Int8LinearKernel = _either("Int8LinearKernel", "Int8ScaledMMLinearKernel")
    Int8LinearLayerConfig = _either("Int8LinearLayerConfig", "Int8ScaledMMLinearLayerConfig")


def accepted_keywords(function: Callable[..., object], **keywords: object) -> dict[str, Any]:
    """Return those of the keyword arguments that this release's `function` has."""
    return {name: value for name, value in keywords.items() if name in inspect.signature(function).parameters}


def sliding_window_cache_dtype(cache_config: object) -> str | None:
    """Return the KV-cache type that the engine's flags give sliding-window layers alone. vLLM 0.35 has none."""
    return getattr(cache_config, "sliding_window_cache_dtype", None)
