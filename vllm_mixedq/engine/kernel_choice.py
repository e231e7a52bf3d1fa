"""Choose each layer's kernels inside vLLM: list the candidates, race them for all ranks, install the winners."""

import hashlib
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.platforms import current_platform

from vllm_mixedq.errors import RecipeError
from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.matmul import Matmul
from vllm_mixedq.kernels.race.candidates import Candidate, OwnKernel
from vllm_mixedq.kernels.race.case import Case, Problem
from vllm_mixedq.kernels.race.choice import Choice
from vllm_mixedq.kernels.race.expert_case import ExpertsCase, ExpertWeights, GroupedCase
from vllm_mixedq.kernels.race.selection import select
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.kernels import NATIVE_CPU, REFERENCE, STOCK_KERNELS, Machine, Need, own_kernels, why_not
from vllm_mixedq.schemes.targets import CPU, OTHER, Target, gpu

logger = init_logger("vllm.mixedq")

_MOST_RACE_SECONDS = 180
_REFERENCE = Choice.only(OwnKernel(REFERENCE))

Request = tuple[Problem, str | None]
"""A case, and the kernel that the recipe pins for it."""


def local_target() -> Target:
    if current_platform.is_cuda():
        return gpu(current_platform.get_device_capability().to_int())
    return CPU if current_platform.is_cpu() else OTHER


def local_torch_device() -> torch.device:
    if current_platform.is_cuda():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(current_platform.device_type)


class KernelChooser:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.config: Any = None
        """The model's `VllmConfig`, which vLLM's kernels consult. `doctor` has no model."""
        self.moe: Any = None
        """The `FusedMoEConfig` of one of its layers of experts, for how they are spread over ranks."""
        # A fault in a CPU kernel is no likelier in a trial than later, and a child takes seconds to start.
        self.isolate = machine.device != CPU
        self._choices: dict[Request, Choice] = {}
        self._seconds = min(_MOST_RACE_SECONDS, envs.VLLM_ENGINE_READY_TIMEOUT_S / 4)
        self._turn_takers: set[str] = set()

    def candidates(self, case: Problem, pinned: str | None) -> list[Candidate]:
        """Return the candidates to try, stock vLLM's choice first. There are none if only the reference is left."""
        machine, own = self.machine, self._own_candidates(case, pinned)
        has_rivals = isinstance(case, ExpertsCase) or (isinstance(case, Case) and not case.is_looked_up)
        if not has_rivals or not machine.device.sm or pinned not in (None, *STOCK_KERNELS):
            return [] if isinstance(case, ExpertsCase) else own
        found, reasons = self._stock_candidates(case)
        stock = [one for one in found if pinned in (None, one.kernel) and one.kernel not in machine.missing]
        if pinned and not stock:
            raise RecipeError(
                f"kernel '{pinned}' cannot run {case}: {'; '.join(reasons)}. Remove `kernel`, or pin another."
            )
        if isinstance(case, ExpertsCase) and (not stock or self.moe.use_batched_activation_format):
            return stock  # ours are raced a multiplication at a time, and do not take tokens batched by expert
        return [*own, *stock] if case.batch_invariant else [*stock, *own]

    def _own_candidates(self, case: Any, pinned: str | None) -> list[Candidate]:
        halves = (case.gate_up, case.down) if isinstance(case, ExpertsCase) else (case,)
        cases = [(half.case, True) if isinstance(half, GroupedCase) else (half, False) for half in halves]
        needs = [Need(one.weight, one.input, one.cols, is_grouped) for one, is_grouped in cases]
        names = [name for name in own_kernels(self.machine.device) if pinned in (None, name)]
        names = [name for name in names if not any(why_not(name, need, self.machine) for need in needs)]
        own: list[Candidate] = [OwnKernel(name) for name in names]
        if names[:1] == [NATIVE_CPU]:
            one: Any = cases[0][0]
            operands = one.operands(torch.empty(0, dtype=one.dtype), None, None)
            own += [OwnKernel(NATIVE_CPU, config) for config in ops.kernel_named(NATIVE_CPU).configs(operands)[:1]]
        return own

    def _stock_candidates(self, case: Any) -> tuple[list[Any], list[str]]:
        from vllm_mixedq.engine.stock.adapter import bare_config, stock_candidates

        if isinstance(case, ExpertsCase):
            from vllm_mixedq.engine.stock.experts import stock_expert_candidates

            with set_current_vllm_config(self.config or bare_config(case.down.case.dtype)):
                return stock_expert_candidates(case, self.moe)
        with set_current_vllm_config(self.config or bare_config(case.dtype)):
            return stock_candidates(case)

    def choose_together(self, requests: Iterable[Request]) -> None:
        """Every tensor-parallel rank calls this at the same point. The first races for all, so that they agree."""
        new = [request for request in dict.fromkeys(requests) if request not in self._choices]
        group = get_tp_group()
        if group.world_size == 1:
            self._choices |= self._race(new)
            return
        gathered: list[Any] = [None] * group.world_size
        torch.distributed.all_gather_object(gathered, new, group=group.cpu_group)
        outcome: dict[Request, Choice] | RecipeError | None = None
        if group.rank_in_group == 0:
            try:
                outcome = self._race(list(dict.fromkeys(request for theirs in gathered for request in theirs)))
            except RecipeError as refusal:
                outcome = refusal
        outcome = group.broadcast_object(outcome, src=0)
        if isinstance(outcome, RecipeError):
            raise outcome
        self._choices |= outcome or {}

    def choice(self, case: Problem, pinned: str | None) -> Choice:
        if (case, pinned) not in self._choices:
            self._choices |= self._race([(case, pinned)])
        return self._choices[case, pinned]

    def _race(self, requests: list[Request]) -> dict[Request, Choice]:
        choices: dict[Request, Choice] = {}
        for pinned in dict.fromkeys(pinned for _, pinned in requests):
            listed = {case: self.candidates(case, pinned) for case, its_pin in requests if its_pin == pinned}
            racing = {case: candidates for case, candidates in listed.items() if candidates}
            start = time.monotonic()
            selection = select(racing, local_torch_device(), self._seconds, self.isolate)
            self._seconds = max(0, self._seconds - (time.monotonic() - start))
            for warning in selection.warnings:
                logger.warning("%s", warning)
            if pinned and (failed := racing.keys() - selection.choices.keys()):
                raise RecipeError(f"the pinned kernel '{pinned}' failed its check on {failed.pop()}. Remove `kernel`.")
            # The reference and Triton's interpreter have no rivals, and are not tried.
            unraced = Choice.only(OwnKernel(pinned)) if pinned else _REFERENCE
            choices |= {(case, pinned): selection.choices.get(case, unraced) for case in listed}
        return choices

    def install(
        self,
        layer: nn.Module,
        case: Case,
        choice: Choice,
        weight: QuantizedWeight,
        input_scale: Tensor | None,
        suffix: str,
        is_whole_layer: bool,
    ) -> Any:
        """Return the layer's multiplication, with its tensors on the layer."""
        (_, first), *others = choice.turns
        if first.is_stock and not others:
            from vllm_mixedq.engine.stock.adapter import StockMatmul

            with set_current_vllm_config(self.config):
                return StockMatmul(layer, first, case, weight, input_scale, suffix, is_whole_layer)
        turns = []
        for limit, candidate in choice.turns:
            name = (
                self._turn_taker(layer, candidate, case, weight, input_scale)
                if candidate.is_stock
                else candidate.kernel
            )
            turns.append(ops.Turn(name, candidate.config, limit))
        matmul = Matmul(weight, case.input, tuple(turns), case.target, suffix, case.batch_invariant)
        matmul.install(layer, weight, input_scale)
        return matmul

    def install_experts(
        self, layer: nn.Module, owner: nn.Module, case: ExpertsCase, candidate: Any, weights: ExpertWeights
    ) -> Any:
        """Return one of vLLM's kernels for `layer`, with its tensors on `owner`."""
        from vllm_mixedq.engine.stock.experts import install_stock_experts

        with set_current_vllm_config(self.config):
            return install_stock_experts(layer, owner, candidate, case, weights)

    def _turn_taker(
        self, layer: nn.Module, candidate: Any, case: Case, weight: QuantizedWeight, scale: Tensor | None
    ) -> str:
        from vllm_mixedq.engine.stock.adapter import TurnTaker

        name = f"{candidate.name}.{hashlib.sha256(repr(case).encode()).hexdigest()[:8]}"
        if name not in self._turn_takers:
            self._turn_takers.add(name)
            taker = TurnTaker(candidate, case, weight, scale)
            ops.add_kernel(name, taker)
            # vLLM compiles DeepGEMM ahead of time for the shapes that it finds among the model's modules.
            layer.add_module(name.replace(".", "_"), taker.first_layer)
        return name
