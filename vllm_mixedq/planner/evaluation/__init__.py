"""How far quantized models' predictions are from their base model's."""

from vllm_mixedq.planner.evaluation.results import Comparison, Evaluation
from vllm_mixedq.planner.evaluation.run import compare, evaluate

__all__ = ["Comparison", "Evaluation", "compare", "evaluate"]
