"""A vLLM quantization plugin that gives every layer its own precision.

The names in `__all__` are the public Python API. Importing the package imports neither torch nor vLLM.
"""

import importlib
from typing import TYPE_CHECKING, Any

from vllm_mixedq.errors import CheckpointError, MixedqError, RecipeError, UnsupportedError

if TYPE_CHECKING:
    from vllm_mixedq.engine.tools.explain import explain
    from vllm_mixedq.kernels.layers.quantized_linear import QuantizedLinear, quantize_linear
    from vllm_mixedq.planner.evaluation import Comparison, Evaluation, compare, evaluate
    from vllm_mixedq.planner.export.run import Export, quantize
    from vllm_mixedq.planner.search.report import Plan
    from vllm_mixedq.planner.search.run import plan

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "Comparison",
    "Evaluation",
    "Export",
    "MixedqError",
    "Plan",
    "QuantizedLinear",
    "RecipeError",
    "UnsupportedError",
    "compare",
    "evaluate",
    "explain",
    "plan",
    "quantize",
    "quantize_linear",
    "register",
]

_LAZY_NAMES = {
    "explain": "engine.tools.explain",
    "Comparison": "planner.evaluation",
    "compare": "planner.evaluation",
    "Evaluation": "planner.evaluation",
    "evaluate": "planner.evaluation",
    "Export": "planner.export.run",
    "quantize": "planner.export.run",
    "Plan": "planner.search.report",
    "plan": "planner.search.run",
    "QuantizedLinear": "kernels.layers.quantized_linear",
    "quantize_linear": "kernels.layers.quantized_linear",
}


def register() -> None:
    """Make `--quantization mixedq` known to vLLM, which calls this through an entry point."""
    importlib.import_module("vllm_mixedq.engine.compat.registration").register()


def __getattr__(name: str) -> Any:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module 'vllm_mixedq' has no attribute '{name}'")
    return getattr(importlib.import_module(f"vllm_mixedq.{_LAZY_NAMES[name]}"), name)
