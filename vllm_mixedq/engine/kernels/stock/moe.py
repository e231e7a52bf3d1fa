"""vLLM's MoE kernels as candidates for a layer of experts, and as the layer's kernel once one has won."""

import contextlib
import importlib.util
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import cast

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig, RoutingMethodType
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts, FusedMoEKernel
from vllm.v1.worker import workspace

from vllm_mixedq.engine.compat import private
from vllm_mixedq.engine.compat.releases import UnsupportedReleaseError
from vllm_mixedq.engine.kernels.stock.families import moe_family_of
from vllm_mixedq.engine.kernels.stock.families.base import PREFIXES, MoEFamily, StockMoELayer
from vllm_mixedq.engine.kernels.stock.linear import bare_config, outside_a_graph
from vllm_mixedq.engine.kernels.stock.monolithic import on_known_routes
from vllm_mixedq.engine.kernels.stock.refined import in_blocks_of
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.kernels.autotune.candidates import Candidate
from vllm_mixedq.kernels.autotune.case import Prepared
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, ExpertWeights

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
    """One of vLLM's MoE kernels, as a candidate."""

    backend: Enum = field(kw_only=True)
    experts_class: type[FusedMoEExperts] = field(kw_only=True)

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
        config = bare_config(case.down.case.dtype)
        with outside_a_graph(case.down.case):
            kernel, tensors = self.build(case, weight, moe, None)

        def modular(x: Tensor) -> Tensor:
            ids, weights = case.routes(x)
            out = kernel.apply(
                hidden_states=x,
                w1=tensors.w13_weight,
                w2=tensors.w2_weight,
                topk_weights=weights,
                topk_ids=ids,
                activation=moe.activation,
                global_num_experts=moe.num_experts,
                expert_map=None,
                apply_router_weight_on_input=False,
            )
            return cast(Tensor, out)

        with set_forward_context(None, config):
            run = on_known_routes(kernel, tensors, case, moe) if kernel.is_monolithic else modular

        def multiply(x: Tensor, bias: Tensor | None) -> Tensor:
            with set_forward_context(None, config):
                return run(x)

        return Prepared(multiply, self.name)

    def build(
        self,
        case: ExpertsCase,
        weights: ExpertWeights,
        moe: FusedMoEConfig,
        routing_tables: private.RoutingTables | None,
    ) -> tuple[FusedMoEKernel, StockMoELayer]:
        """Return the kernel, and a module with its tensors."""
        family = moe_family_of(case.with_16_bit_input() if self.keeps_16_bit_input else case)
        assert family is not None
        if weights.down.scheme.block != family.down.weight.block:
            gate_up, down = (in_blocks_of(stack, family.down.block) for stack in (weights.gate_up, weights.down))
            weights = weights._replace(gate_up=gate_up, down=down)
        tensors = family.layer(weights, moe)
        quant_config = family.convert(self.backend, self.experts_class, tensors)
        kernel = family.make_kernel(
            self.backend,
            experts_class=self.experts_class,
            quant_config=quant_config,
            moe=moe,
            routing_tables=routing_tables,
        )
        kernel.fused_experts.process_weights_after_loading(tensors)
        kernel.fused_experts.keep_constants(tensors)
        return kernel, tensors


def lone_config(case: ExpertsCase, device: torch.device) -> FusedMoEConfig:
    """Return the config of the case as a layer that no other rank shares."""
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


def stock_expert_candidates(case: ExpertsCase, moe: FusedMoEConfig | None) -> tuple[list[StockExperts], list[str]]:
    """Return vLLM's kernels that can run the case, its own choice first, and why each other one cannot.

    `moe` is the layer's `FusedMoEConfig`, with its parallelism, LoRA and `--moe-backend`, or None if there is no model.
    """
    down = case.down.case
    own = moe_family_of(case)
    weight_only = moe_family_of(case.with_16_bit_input()) if down.input and down.allows_16_bit_input else None
    if own is None and weight_only is None:
        return [], ["vLLM has no MoE kernel for these weights, inputs and shapes"]
    moe = moe or lone_config(case, torch.device("cuda"))
    found: list[StockExperts] = []
    reasons: list[str] = []
    # In each of vLLM's lists, the kernels that quantize their input come before those that do not.
    for family in filter(None, (own, weight_only)):
        takers, refusals = _candidates_in(family, moe, keeps_16_bit_input=family is not own)
        found += [one for one in takers if one.experts_class not in (other.experts_class for other in found)]
        reasons += refusals
    default = None
    with contextlib.suppress(ValueError, NotImplementedError):  # how an oracle says that it has no kernel
        default = own.default_class(moe) if own else None
    found.sort(key=lambda candidate: candidate.experts_class is not default)
    if not importlib.util.find_spec("flashinfer_jit_cache"):
        # Another class of the default's backend runs the same binaries.
        uncompiled = [one for one in found if one.kernel == "flashinfer" and one.backend != found[0].backend]
        reasons += [f"{one.name}: it is not vLLM's choice, and would have to be compiled" for one in uncompiled]
        found = [one for one in found if one not in uncompiled]
    return found, reasons


def _candidates_in(
    family: MoEFamily, moe: FusedMoEConfig, keeps_16_bit_input: bool
) -> tuple[list[StockExperts], list[str]]:
    try:
        backends = family.backends(moe) if moe.moe_backend == "auto" else family.backends_named(moe.moe_backend)
    except ValueError:
        return [], [f"--moe-backend {moe.moe_backend} has no kernel for these weights"]
    found, reasons = [], []
    for backend in backends:
        kernel = next((short for word, short in _KERNEL_NAMES.items() if word in backend.name), None)
        if kernel is None or backend.name.startswith(_OTHER_BACKENDS):
            continue
        try:
            for experts_class in family.classes(backend):
                if reason := _why_not(family, backend, experts_class, moe):
                    reasons.append(f"{experts_class.__name__}: {reason}")
                else:
                    found.append(
                        StockExperts(
                            kernel, backend=backend, experts_class=experts_class, keeps_16_bit_input=keeps_16_bit_input
                        )
                    )
        except UnsupportedReleaseError:
            raise
        except Exception as failure:  # they import and probe their libraries, and stock vLLM never asks them all
            reasons.append(f"{backend.name} raised {type(failure).__name__}")
    return found, reasons


def _why_not(family: MoEFamily, backend: Enum, experts_class: type[FusedMoEExperts], moe: FusedMoEConfig) -> str | None:
    if experts_class.is_monolithic() and moe.num_local_experts % 4:
        return "it could not be checked on one rank's experts, since it routes only to a multiple of 4"
    if experts_class.activation_format().is_batched:
        return "it takes tokens batched by an all-to-all, so it cannot be checked"
    if "DEEPGEMM" in backend.name and not envs.VLLM_MOE_USE_DEEP_GEMM:
        return "VLLM_MOE_USE_DEEP_GEMM is 0"
    if experts_class.__name__ in envs.VLLM_DISABLED_KERNELS:
        return "VLLM_DISABLED_KERNELS lists it"
    weight_key, activation_key = family.weight_key_for(backend), family.activation_key()
    if experts_class.executed_activation_key(weight_key, activation_key) != activation_key:
        return "it would run other schemes"
    can_run, reason = experts_class.is_supported_config(
        experts_class, moe, weight_key, activation_key, moe.activation_format
    )
    return family.why_not(backend, moe) if can_run else reason


def install_stock_experts(
    layer: RoutedExperts, owner: nn.Module, candidate: StockExperts, case: ExpertsCase, weights: ExpertWeights
) -> FusedMoEKernel:
    """Return a `FusedMoEKernel` for `layer`, with every tensor that comes from the weights on `owner`."""
    candidate = _for_routing_of(layer, candidate, case)
    kernel, tensors = candidate.build(case, weights, layer.moe_config, private.expert_routing_tables(layer))
    # vLLM passes the kernel the layer's own two weights, and compiles DeepGEMM ahead of time by their scales.
    for prefix in PREFIXES:
        _put(owner, f"{prefix}_weight", getattr(tensors, f"{prefix}_weight"))
        delattr(tensors, f"{prefix}_weight")
        if candidate.kernel == "deep_gemm":
            _put(owner, f"{prefix}_weight_scale_inv", getattr(tensors, f"{prefix}_weight_scale"))
    owner.add_module("stock", tensors)
    return kernel


def _for_routing_of(layer: RoutedExperts, candidate: StockExperts, case: ExpertsCase) -> StockExperts:
    """Return the candidate, or its modular form if it is monolithic and cannot route tokens as this layer does."""
    family = moe_family_of(case)
    if family is None or not candidate.experts_class.is_monolithic():
        return candidate
    for experts_class in family.classes(candidate.backend):
        if not _why_not(family, candidate.backend, experts_class, layer.moe_config):
            return replace(candidate, experts_class=experts_class)
    raise UnsupportedError(
        f"{candidate.name} cannot route tokens as {layer.layer_name} does. Add it to VLLM_DISABLED_KERNELS."
    )


def _put(owner: nn.Module, name: str, tensor: Tensor) -> None:
    """Set a parameter's values. One that is there already stays the same object, since a reload is delivered to it."""
    if (slot := owner._parameters.get(name)) is None:
        owner.register_parameter(name, nn.Parameter(tensor.data, requires_grad=False))
    else:
        slot.data = tensor.data
