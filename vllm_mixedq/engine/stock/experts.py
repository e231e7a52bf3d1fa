"""vLLM's MoE kernels as candidates for a layer of experts, and as the layer's kernel once one has won."""

import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig, RoutingMethodType
from vllm.v1.worker import workspace

from vllm_mixedq.engine.stock.adapter import bare_config, outside_a_graph
from vllm_mixedq.engine.stock.expert_family import PREFIXES, ExpertFamily
from vllm_mixedq.engine.stock.expert_layouts import family_of
from vllm_mixedq.kernels.race.candidates import Candidate
from vllm_mixedq.kernels.race.case import Prepared
from vllm_mixedq.kernels.race.expert_case import ExpertsCase, ExpertWeights

# By a word of the backend's name. The first that fits wins. The rest are for other devices, or emulate.
_KERNEL_NAMES = {
    "DEEPGEMM": "deep_gemm",
    "FLASHINFER": "flashinfer",
    "CUTLASS": "cutlass",
    "MARLIN": "marlin",
    "HUMMING": "humming",
    "TRITON": "vllm",
}
_OTHER_BACKENDS = ("AITER", "TRITON_MXFP8")


@dataclass(frozen=True)
class StockExperts(Candidate):
    backend: Any = None
    experts_class: Any = None

    @property
    def name(self) -> str:
        return self.experts_class.__name__

    @property
    def is_stock(self) -> bool:
        return True

    def prepare(self, case: ExpertsCase, weight: ExpertWeights) -> Prepared:
        device = weight.down.codes.device
        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(device)
        moe = lone_config(case, device)
        with outside_a_graph(case.down.case):
            kernel, tensors = self.build(case, weight, moe, None)

        def multiply(x: Tensor, bias: Tensor | None) -> Tensor:
            ids, weights = case.routes(x)
            with set_forward_context(None, bare_config(x.dtype)):
                return kernel.apply(
                    x, tensors.w13_weight, tensors.w2_weight, weights, ids, moe.activation, moe.num_experts, None, False
                )

        return Prepared(multiply, self.name)

    def build(self, case: ExpertsCase, weights: ExpertWeights, moe: Any, routing_tables: Any) -> tuple[Any, nn.Module]:
        """Return a `FusedMoEKernel`, and a module with its tensors."""
        family = family_of(case)
        assert family is not None
        tensors = family.layer(weights, moe)
        quant_config = family.convert(self.backend, self.experts_class, tensors)
        kernel = family.make_kernel(self.backend, self.experts_class, quant_config, moe, routing_tables)
        kernel.fused_experts.process_weights_after_loading(tensors)
        kernel.fused_experts.keep_constants(tensors)
        return kernel, tensors


def lone_config(case: ExpertsCase, device: torch.device) -> Any:
    """Describe the case as a layer that no other rank shares."""
    count, down, activation = case.down.num_experts, case.down.case, case.activation
    return FusedMoEConfig(
        num_experts=count,
        num_local_experts=count,
        num_logical_experts=count,
        experts_per_token=case.down.top_k,
        hidden_dim=down.rows,
        intermediate_size=down.cols,
        activation=MoEActivation(activation.name),
        device=device,
        routing_method=RoutingMethodType.Renormalize,
        moe_parallel_config=FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=down.dtype,
        swiglu_limit=activation.limit,
        swiglu_alpha=None if activation.alpha == 1 else activation.alpha,
        swiglu_beta=activation.beta or None,
        activation_situ_beta=activation.gate_cap,
        activation_situ_linear_beta=activation.up_cap,
    )


def stock_expert_candidates(case: ExpertsCase, moe: Any) -> tuple[list[StockExperts], list[str]]:
    """Return vLLM's kernels that can run the case, its own choice first, and why each other one cannot.

    `moe` is the layer's `FusedMoEConfig`, with its parallelism, LoRA and `--moe-backend`, or None if there is no model.
    """
    family = family_of(case)
    if family is None:
        return [], ["vLLM has no MoE kernel for these weights, inputs and shapes"]
    moe = moe or lone_config(case, torch.device("cuda"))
    try:
        backends = family.backends(moe) if moe.moe_backend == "auto" else family.backends_named(moe.moe_backend)
    except ValueError:
        return [], [f"--moe-backend {moe.moe_backend} has no kernel for these weights"]
    found: list[StockExperts] = []
    reasons = []
    for backend in backends:
        kernel = next((short for word, short in _KERNEL_NAMES.items() if word in backend.name), None)
        if kernel is None or backend.name.startswith(_OTHER_BACKENDS):
            continue
        try:
            for experts_class in family.classes(backend):
                if reason := _why_not(family, backend, experts_class, moe):
                    reasons.append(f"{experts_class.__name__}: {reason}")
                elif found and kernel == "flashinfer" and not importlib.util.find_spec("flashinfer_jit_cache"):
                    reasons.append(f"{experts_class.__name__}: it is not vLLM's choice, and would have to be compiled")
                else:
                    found.append(StockExperts(kernel, backend=backend, experts_class=experts_class))
        except Exception as failure:  # they import and probe their libraries, and stock vLLM never asks them all
            reasons.append(f"{backend.name} raised {type(failure).__name__}")
    return found, reasons


def _why_not(family: ExpertFamily, backend: Any, experts_class: Any, moe: Any) -> str | None:
    if experts_class.is_monolithic():
        return "it does its own routing, so it cannot be checked"
    if experts_class.activation_format().is_batched:
        return "it takes tokens batched by an all-to-all, so it cannot be checked"
    if "DEEPGEMM" in backend.name and not envs.VLLM_MOE_USE_DEEP_GEMM:
        return "VLLM_MOE_USE_DEEP_GEMM is 0"
    if experts_class.__name__ in envs.VLLM_DISABLED_KERNELS:
        return "VLLM_DISABLED_KERNELS lists it"
    keys = family.weight_key(), family.input_key()
    if experts_class.executed_activation_key(*keys) != keys[1]:
        return "it would run other schemes"
    can_run, reason = experts_class.is_supported_config(experts_class, moe, *keys, moe.activation_format)
    return family.why_not(backend, moe) if can_run else reason


def install_stock_experts(
    layer: Any, owner: nn.Module, candidate: StockExperts, case: ExpertsCase, weights: ExpertWeights
) -> Any:
    """Return a `FusedMoEKernel` for `layer`, with every tensor that comes from the weights on `owner`."""
    kernel, tensors = candidate.build(case, weights, layer.moe_config, layer._expert_routing_tables())
    # vLLM passes the kernel the layer's own two weights, and compiles DeepGEMM ahead of time by their scales.
    for prefix in PREFIXES:
        _put(owner, f"{prefix}_weight", tensors._parameters.pop(f"{prefix}_weight"))
        if candidate.kernel == "deep_gemm":
            _put(owner, f"{prefix}_weight_scale_inv", getattr(tensors, f"{prefix}_weight_scale"))
    owner.add_module("stock", tensors)
    return kernel


def _put(owner: nn.Module, name: str, tensor: Any) -> None:
    """A parameter that is there already stays, since a reload is delivered to it."""
    if (slot := owner._parameters.get(name)) is None:
        owner.register_parameter(name, nn.Parameter(tensor.data, requires_grad=False))
    else:
        slot.data = tensor.data
