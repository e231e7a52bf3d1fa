"""Choose each layer's kernels inside vLLM: list the candidates, autotune for all ranks, install the winners."""

import hashlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed import get_ep_group, get_tp_group
from vllm.logger import init_logger
from vllm.platforms import current_platform

from vllm_mixedq.engine.kernels.expert_agreement import agreed_choices
from vllm_mixedq.engine.kernels.expert_stacks import with_stacks_on_the_winner
from vllm_mixedq.errors import MixedqError, RecipeError, UnsupportedError, printable
from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.autotune.candidates import Candidate, OwnKernel
from vllm_mixedq.kernels.autotune.case import GemmCase, TuningCase
from vllm_mixedq.kernels.autotune.choice import DispatchTable
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, ExpertWeights, GroupedCase
from vllm_mixedq.kernels.autotune.mixed_case import MixedCase, PartByPart
from vllm_mixedq.kernels.autotune.mixed_selection import candidates_for, select_mixes
from vllm_mixedq.kernels.autotune.selection import AUTOTUNE_SECONDS, Policy, Selection, select
from vllm_mixedq.kernels.base import Config
from vllm_mixedq.kernels.layers.packed_weight import LinearWeight, PackedWeight
from vllm_mixedq.kernels.machine import detect_target, missing_kernels
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.recipes.plans import LayerPlan
from vllm_mixedq.recipes.recipe import Autotune
from vllm_mixedq.schemes.kernel_support import (
    KERNEL_SPECS,
    REFERENCE,
    STOCK_KERNELS,
    GemmSpec,
    Machine,
    own_kernels,
    why_not,
)
from vllm_mixedq.schemes.schema import WHOLE, WeightScheme
from vllm_mixedq.schemes.targets import CPU, OTHER, Target

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel

logger = init_logger("vllm.mixedq")

_REFERENCE = DispatchTable.only(OwnKernel(REFERENCE))
# Split layers are raced after their parts have kernels, and the parts of a planned model could use up all the time.
_MIXES_SHARE_OF_TIME = 1 / 3

KernelRequest = tuple[TuningCase, str | None]
"""A case, and the kernel that the recipe pins for it."""


def local_target() -> Target:
    """Return the target of the device that vLLM's platform runs on."""
    if current_platform.is_cuda():
        return detect_target("cuda", current_platform.logical_device_id_to_visible_device_id(0))
    return CPU if current_platform.is_cpu() else OTHER


def local_torch_device() -> torch.device:
    if current_platform.is_cuda():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(current_platform.device_type)


def reference_warnings(plans: Iterable[LayerPlan]) -> list[str]:
    """Return a warning if any layer is on the reference kernel without the recipe's asking for it."""
    names = [
        plan.layer.name
        for plan in plans
        if any(shard.kernel == REFERENCE and shard.pinned_kernel is None for shard in plan.shards)
    ]
    if not names:
        return []
    which = printable(names[0]) + (f" and {len(names) - 1} more layers run" if names[1:] else " runs")
    return [
        f"{which} on the reference kernel, which is right but many times slower, since no other kernel both fits "
        "and passed its check. `mixedq doctor` shows which kernels work here; or choose another scheme."
    ]


def _gemm_specs(case: Any) -> list[GemmSpec]:
    """Return what a kernel must be able to run for a case: one GEMM, or both of a whole layer of experts."""
    halves = (case.gate_up, case.down) if isinstance(case, ExpertsCase) else (case,)
    is_grouped = isinstance(halves[0], GroupedCase)
    return [
        GemmSpec(
            weight=_as_cut(gemm),
            input=gemm.input,
            cols=gemm.cols,
            is_grouped=is_grouped,
            is_looked_up=gemm.is_looked_up,
        )
        for gemm in (half.case if isinstance(half, GroupedCase) else half for half in halves)
    ]


def _as_cut(gemm: GemmCase) -> WeightScheme:
    """Return the scheme with the groups that the weight really has. A shard with act-order has narrower ones."""
    height, width = gemm.weight.block
    return gemm.weight if width in (WHOLE, gemm.block[1]) else replace(gemm.weight, block=(height, gemm.block[1]))


def _require_first_candidates(candidates_by_case: Mapping[Any, Sequence[Candidate]], selection: Selection) -> None:
    """Raise unless each case got its first candidate, which is what a rank that joins later will get."""
    for case, (first, *_) in candidates_by_case.items():
        if selection.choices.get(case) != DispatchTable.only(first):
            name = first.name if first.is_stock else first.kernel
            raise UnsupportedError(
                f"{name} failed its check on {case}, and with --enable-elastic-ep every rank must run the same "
                f"kernels. Start again if the fault has passed, or add {name} to VLLM_DISABLED_KERNELS on "
                "every rank."
            )


class KernelSelector:
    """Chooses and installs the kernels of one model, and remembers each choice."""

    def __init__(self, machine: Machine, autotune: Autotune = "time") -> None:
        self.machine = machine
        self.is_timed = autotune == "time"
        self.config: Any = None
        """The model's `VllmConfig`, which vLLM's kernels consult. `doctor` has no model."""
        self.moe: Any = None
        """The `FusedMoEConfig` of one of its layers of experts, for how they are spread over ranks."""
        # A fault in a CPU kernel is no likelier in a trial than later, and a child takes seconds to start.
        self.isolate = machine.device != CPU
        self._choices: dict[KernelRequest, DispatchTable] = {}
        self._defaults: dict[KernelRequest, DispatchTable] = {}
        self._seconds = min(AUTOTUNE_SECONDS, envs.VLLM_ENGINE_READY_TIMEOUT_S / 4)
        self._stock_kernels_in_op: set[str] = set()
        self._local_target = local_target()
        self._loadable = KERNEL_SPECS.keys() - missing_kernels(self._local_target).keys()

    def candidates(self, case: TuningCase, pinned: str | None) -> list[Candidate]:
        """Return the candidates to try, stock vLLM's choice first. There are none if only the reference is left."""
        machine, own = self.machine, self._own_candidates(case, pinned)
        stock_may_run_it = isinstance(case, ExpertsCase) or (isinstance(case, GemmCase) and not case.is_looked_up)
        if not stock_may_run_it or not machine.device.sm or pinned not in (None, *STOCK_KERNELS):
            return [] if isinstance(case, ExpertsCase) else own
        found, reasons = self._stock_candidates(case)
        stock = [one for one in found if pinned in (None, one.kernel) and one.kernel not in machine.missing]
        if pinned and not stock:
            raise RecipeError(
                f"kernel '{pinned}' cannot run {case}: {'; '.join(reasons)}. Remove `kernel`, or pin another."
            )
        if isinstance(case, ExpertsCase) and (not stock or self.moe.use_batched_activation_format):
            return stock  # ours are autotuned a GEMM at a time, and do not take tokens batched by expert
        return [*own, *stock] if case.batch_invariant else [*stock, *own]

    def _own_candidates(self, case: Any, pinned: str | None) -> list[Candidate]:
        needs, first = _gemm_specs(case), case.gate_up if isinstance(case, ExpertsCase) else case
        dtype = (first.case if isinstance(first, GroupedCase) else first).dtype
        # `explain` also plans for other machines, whose kernels may not load on this one.
        loadable = self._loadable if self.machine.device == self._local_target else set()
        own: list[Candidate] = []
        for name in own_kernels(self.machine.device):
            if pinned in (None, name) and not any(why_not(name, need, self.machine) for need in needs):
                configs = ops.kernel_named(name).startup_configs(dtype) if name in loadable else []
                configs = [config for config in configs if self._suits(name, config, needs)]
                own += [OwnKernel(name, config) for config in (None, *configs)]
        return own

    def mixing_kernel(self, part: TuningCase, pinned: str | None) -> str | None:
        """Return the kernel that could run this part of a layer in one launch with others, if there is one."""
        (need,) = _gemm_specs(part)
        names = own_kernels(self.machine.device) if pinned is None else [pinned]
        mixing = (name for name in names if name in KERNEL_SPECS and KERNEL_SPECS[name].mixes)
        return next((name for name in mixing if not why_not(name, need, self.machine)), None)

    def one_launch_candidates(self, case: MixedCase, pinned: str | None) -> list[Candidate]:
        """Return the kernel that mixes a layer's parts, and its configurations. One that has no trial gives none."""
        kernel = self.mixing_kernel(case.parts[0].case, pinned)
        first, *others = (self._own_candidates(part.case, pinned) for part in case.parts)
        return [one for one in first if one.kernel == kernel and all(one in listed for listed in others)]

    def mix_candidates(
        self, case: MixedCase, pinned: str | None, choices: Mapping[KernelRequest, DispatchTable]
    ) -> list[Candidate]:
        """Return the ways to run a split layer, the default first. `choices` has those of its parts."""
        launches = self.one_launch_candidates(case, pinned)
        return candidates_for(launches, [choices[part.case, pinned] for part in case.parts]) if launches else []

    def _suits(self, kernel: str, config: Config, needs: Sequence[GemmSpec]) -> bool:
        return all(ops.kernel_named(kernel).suits(config, need, self.machine.target) for need in needs)

    def _stock_candidates(self, case: Any) -> tuple[list[Any], list[str]]:
        from vllm_mixedq.engine.kernels.stock.linear import bare_config, stock_candidates

        if isinstance(case, ExpertsCase):
            from vllm_mixedq.engine.kernels.stock.moe import stock_expert_candidates

            with set_current_vllm_config(self.config or bare_config(case.down.case.dtype)):
                return stock_expert_candidates(case, self.moe)
        with set_current_vllm_config(self.config or bare_config(case.dtype)):
            return stock_candidates(case)

    def choose_together(self, layers: Mapping[str, Sequence[KernelRequest]]) -> None:
        """Choose for each layer's requests. All ranks call this at the same point, and rank 0 autotunes for all."""
        group = get_ep_group() if self._spans_replicas else get_tp_group()
        if group.world_size == 1:
            self._choices |= self._autotune(self._new_requests([layers]))
            return
        ranks: list[Any] = [None] * group.world_size
        torch.distributed.all_gather_object(ranks, layers, group=group.cpu_group)
        outcome: dict[KernelRequest, DispatchTable] | MixedqError | None = None
        if group.rank_in_group == 0:
            try:
                outcome = self._choices | self._autotune(self._new_requests(ranks))
                if self._spans_replicas:
                    outcome = agreed_choices(ranks, outcome, self._defaults)
            except MixedqError as refusal:
                outcome = refusal
        outcome = group.broadcast_object(outcome, src=0)
        if isinstance(outcome, MixedqError):
            raise outcome
        self._choices |= outcome or {}

    def choice(self, case: TuningCase, pinned: str | None) -> DispatchTable:
        """Return the dispatch table of a request, autotuning it now if `choose_together` did not."""
        if (case, pinned) not in self._choices:
            self._choices |= self._autotune([(case, pinned)])
        return self._choices[case, pinned]

    @property
    def _is_elastic(self) -> bool:
        """Whether elastic EP is on. A rank that joins later copies another's weights, and so must choose as it did."""
        return self.config is not None and self.config.parallel_config.enable_elastic_ep

    @property
    def _spans_replicas(self) -> bool:
        """Whether the experts exchange tokens with ranks outside the tensor-parallel group."""
        if self.moe is None or self._is_elastic:
            return False
        parallel = self.moe.moe_parallel_config
        return parallel.dp_size > 1 or parallel.pcp_size > 1

    def _new_requests(self, ranks: Iterable[Mapping[str, Sequence[KernelRequest]]]) -> list[KernelRequest]:
        wanted = dict.fromkeys(request for layers in ranks for requests in layers.values() for request in requests)
        return [request for request in wanted if request not in self._choices]

    def _policy(self) -> Policy:
        policy = Policy(is_timed=self.is_timed and not self._is_elastic)
        if self.config is None:
            return policy
        return policy._replace(captured_tokens=self.config.compilation_config.max_cudagraph_capture_size or 0)

    def _autotune(self, requests: list[KernelRequest]) -> dict[KernelRequest, DispatchTable]:
        mixes = [(case, pinned) for case, pinned in requests if isinstance(case, MixedCase)]
        alone = [request for request in requests if not isinstance(request[0], MixedCase)]
        parts = [(part.case, pinned) for case, pinned in mixes for part in case.parts]
        reserved = self._seconds * _MIXES_SHARE_OF_TIME if mixes else 0
        self._seconds -= reserved
        choices = self._autotune_alone(self._new_requests([{"alone": alone, "parts": parts}]))
        self._seconds += reserved
        return choices | self._autotune_mixes(mixes, self._choices | choices)

    def _autotune_alone(self, requests: list[KernelRequest]) -> dict[KernelRequest, DispatchTable]:
        choices: dict[KernelRequest, DispatchTable] = {}
        for pinned in dict.fromkeys(pinned for _, pinned in requests):
            listed = {case: self.candidates(case, pinned) for case, case_pin in requests if case_pin == pinned}
            selection = self._select(select, {case: found for case, found in listed.items() if found}, pinned)
            # A kernel that runs only when pinned, such as the reference, has no trial.
            untried = DispatchTable.only(OwnKernel(pinned)) if pinned else _REFERENCE
            chosen = with_stacks_on_the_winner(selection)
            choices |= {(case, pinned): chosen.get(case, untried) for case in listed}
            self._defaults |= {(case, pinned): default for case, default in selection.defaults.items()}
        return choices

    def _autotune_mixes(
        self, requests: list[tuple[MixedCase, str | None]], part_choices: Mapping[KernelRequest, DispatchTable]
    ) -> dict[KernelRequest, DispatchTable]:
        choices: dict[KernelRequest, DispatchTable] = {}
        for pinned in dict.fromkeys(pinned for _, pinned in requests):
            listed = {case: self.mix_candidates(case, pinned, part_choices) for case, pin in requests if pin == pinned}
            selection = self._select(select_mixes, {case: found for case, found in listed.items() if found}, pinned)
            for case in listed:
                # A kernel that runs only when pinned has no trial. An unpinned one is absent if it failed its check.
                part_by_part = PartByPart(choices=tuple(part_choices[part.case, pinned] for part in case.parts))
                otherwise = DispatchTable.only(OwnKernel(pinned) if pinned else part_by_part)
                choices[case, pinned] = selection.choices.get(case, otherwise)
        return choices

    def _select(
        self, run: Callable[..., Selection], candidates_by_case: Mapping[Any, Sequence[Candidate]], pinned: str | None
    ) -> Selection:
        """Run trials in the time that is left, log their faults, and raise if a kernel that must serve has failed."""
        start = time.monotonic()
        selection = run(candidates_by_case, local_torch_device(), self._seconds, self.isolate, self._policy())
        self._seconds = max(0, self._seconds - (time.monotonic() - start))
        for warning in selection.warnings:
            logger.warning("%s", warning)
        if left := selection.num_left_to_tune:
            logger.info("%d kernel trials did not fit in a start, and are left to `mixedq tune`.", left)
        if pinned and (failed := candidates_by_case.keys() - selection.choices.keys()):
            raise RecipeError(f"the pinned kernel '{pinned}' failed its check on {failed.pop()}. Remove `kernel`.")
        if self._is_elastic:
            _require_first_candidates(candidates_by_case, selection)
        return selection

    def pack(
        self,
        case: GemmCase,
        choice: DispatchTable,
        weight: QuantizedWeight,
        input_scale: Tensor | None,
        *,
        fuse_into: nn.Module | None,
    ) -> LinearWeight:
        """Return a linear layer's weight, laid out for the chosen kernels.

        `fuse_into` is the layer, if this is all of its weight, so that vLLM may fuse its activation quantization.
        """
        stock: list[Any] = [candidate for _, candidate in choice.ranges if candidate.is_stock]
        if stock and len(choice.ranges) == 1:
            from vllm_mixedq.engine.kernels.stock.linear import StockKernel, StockLinearWeight

            assert isinstance(stock[0], StockKernel)
            with set_current_vllm_config(self.config):
                return StockLinearWeight(stock[0], case, weight, input_scale, fuse_into=fuse_into)
        new_layers = self._add_stock_kernels_to_op(stock, case, weight, input_scale)
        packed = PackedWeight(weight, op_spec(case, choice, weight), input_scale)
        # vLLM compiles DeepGEMM ahead of time for the shapes that it finds among the model's modules.
        for name, layer in new_layers.items():
            packed.add_module(name.replace(".", "_"), layer)
        return packed

    def install_experts(
        self, layer: "RoutedExperts", owner: nn.Module, case: ExpertsCase, candidate: Any, weights: ExpertWeights
    ) -> "FusedMoEKernel":
        """Return one of vLLM's kernels for `layer`, with its tensors on `owner`."""
        from vllm_mixedq.engine.kernels.stock.moe import install_stock_experts

        with set_current_vllm_config(self.config):
            return install_stock_experts(layer, owner, candidate, case, weights)

    def _add_stock_kernels_to_op(
        self, candidates: Sequence[Any], case: GemmCase, weight: QuantizedWeight, input_scale: Tensor | None
    ) -> dict[str, nn.Module]:
        """Let our op dispatch to these kernels. Return the layer that vLLM built for each that is new, by its name."""
        layers = {}
        for candidate in candidates:
            if (name := _name_in_op(candidate, case)) not in self._stock_kernels_in_op:
                from vllm_mixedq.engine.kernels.stock.linear import DispatchedStockKernel

                self._stock_kernels_in_op.add(name)
                kernel = DispatchedStockKernel(candidate, case, weight, input_scale)
                ops.add_kernel(name, kernel)
                layers[name] = kernel.first_layer
        return layers


def op_spec(case: GemmCase, choice: DispatchTable, weight: QuantizedWeight) -> ops.OpSpec:
    """Return the spec with which our ops run a matrix, or a stack of experts, on the chosen kernels."""
    ranges = [ops.KernelRange(_name_in_op(one, case), one.config, max_tokens) for max_tokens, one in choice.ranges]
    return ops.OpSpec.for_weight(
        weight, ranges, input=case.input, target=case.target, batch_invariant=case.batch_invariant
    )


def _name_in_op(candidate: Candidate, case: GemmCase) -> str:
    """Return the name that our op knows a kernel by. One of vLLM's is built for one case, so its name has the case."""
    if not candidate.is_stock:
        return candidate.kernel
    return f"{candidate.name}.{hashlib.sha256(repr(case).encode()).hexdigest()[:8]}"
