"""vLLM's MoE kernels as candidates for a layer of experts."""

from typing import Any

from torch import nn

from vllm_mixedq.kernels.race.expert_case import ExpertsCase, ExpertWeights


def stock_expert_candidates(case: ExpertsCase, moe: Any) -> tuple[list[Any], list[str]]:
    """Return vLLM's kernels that can run the case, its own choice first, and why each other one cannot."""
    return [], ["vLLM's MoE kernels are not candidates"]


def install_stock_experts(
    layer: nn.Module, owner: nn.Module, candidate: Any, case: ExpertsCase, weights: ExpertWeights
) -> Any:
    """Return a `FusedMoEKernel` for `layer`, with every tensor that comes from the weights on `owner`."""
    raise AssertionError("there is no candidate to install")
