"""Bring `explain`'s kernels into line with what a start would choose: by cached timings, and for split layers."""

from collections import defaultdict
from dataclasses import replace

from vllm_mixedq.engine.kernels.expert_stacks import with_stacks_on_the_winner
from vllm_mixedq.engine.kernels.selector import KernelRequest, local_target, local_torch_device
from vllm_mixedq.engine.methods.base import ExpectedGemm
from vllm_mixedq.engine.methods.build import ModelBuild
from vllm_mixedq.engine.tools.report import LayerReport
from vllm_mixedq.kernels.autotune.candidates import Candidate, OwnKernel
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.choice import DispatchTable
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, GroupedCase
from vllm_mixedq.kernels.autotune.mixed_case import MixedCase, is_one_launch
from vllm_mixedq.kernels.autotune.mixed_selection import choose_mixes
from vllm_mixedq.kernels.autotune.selection import Policy, Selection
from vllm_mixedq.kernels.autotune.table import Measured, TimingTable
from vllm_mixedq.schemes.kernel_support import STOCK_KERNELS


def with_forecast_kernels(layers: list[LayerReport], build: ModelBuild) -> list[LayerReport]:
    """Return the reports with the kernels that would run, and the times that this machine has measured."""
    table = TimingTable(local_torch_device()) if build.machine.target == local_target() else None
    by_method = [method.expected_cases() for method in build.methods]
    expected = [one for cases in by_method for one in cases]
    choices: dict[KernelRequest, DispatchTable] = {}
    times: dict[KernelRequest, object] = {}
    selections: dict[str | None, Selection] = defaultdict(Selection)
    for case, pinned in {one.request for one in expected if not isinstance(one.case, MixedCase)}:
        # A plan names the kernel for experts that are all alike, which can be one of vLLM's. A stack runs on ours.
        is_stack = isinstance(case, GroupedCase)
        listed = build.kernels.candidates(case, pinned) if table or is_stack else []
        if is_stack and listed:
            choices[case, pinned] = DispatchTable.only(listed[0])
        if table is not None:
            selections[pinned].add(case, listed, table.rows(case), Policy(build.kernels.is_timed))
            times[case, pinned] = table.best_time(case, 1)
    for pinned, selection in selections.items():
        choices |= {(case, pinned): choice for case, choice in with_stacks_on_the_winner(selection).items()}
    together = _in_one_launch(expected, choices, build, table)
    forecasts: dict[tuple[str, str], tuple[object, object]] = {}
    for cases in by_method:
        stock = next((one for one in cases if _is_on_stock_experts(one, choices)), None)
        for one in (one for one in cases if isinstance(one.case, GemmCase | GroupedCase)):
            layer, shard = one.plan.layer, one.shard.shard
            forecast = together.get((layer.name, one.request), (choices.get(one.request), times.get(one.request)))
            if stock is not None:  # its time is that of both projections, and is given once
                forecast = choices.get(stock.request), times.get(stock.request) if one.plan is stock.plan else None
            # A report names a part of a stack by its first shard, and anything else as it is on disk.
            forecasts |= {(layer.name, name): forecast for name in (shard.name, layer.names_on_disk(shard)[0])}
    updated = []
    for report in layers:
        kernel, time = forecasts.get((report.name, report.shards[0]), (None, None))
        updated.append(replace(report, kernel=str(kernel or report.kernel), decode_time=str(time) if time else None))
    return updated


def _is_on_stock_experts(one: ExpectedGemm, choices: dict[KernelRequest, DispatchTable]) -> bool:
    if not isinstance(one.case, ExpertsCase):
        return False
    choice = choices.get(one.request)
    return choice.candidate_for(1).is_stock if choice else one.shard.kernel in STOCK_KERNELS


def _in_one_launch(
    expected: list[ExpectedGemm],
    choices: dict[KernelRequest, DispatchTable],
    build: ModelBuild,
    table: TimingTable | None,
) -> dict[tuple[str, KernelRequest], tuple[DispatchTable, str | None]]:
    """Return the kernel and the time of each part that would share a launch, by its layer's name and its request."""
    untimed = {
        one.request: DispatchTable.only(OwnKernel(one.shard.kernel))
        for one in expected
        if one.shard.kernel not in STOCK_KERNELS
    }
    known, mixes = untimed | choices, [(one, one.case) for one in expected if isinstance(one.case, MixedCase)]
    # With no timing, a layer that has a part on one of vLLM's kernels runs part by part.
    candidates: dict[MixedCase, list[Candidate]] = {
        case: listed
        for one, case in mixes
        if all((part.case, one.pinned_kernel) in known for part in case.parts)
        and (listed := build.kernels.mix_candidates(case, one.pinned_kernel, known))
    }
    rows = {case: table.rows(case) if table else {} for case in candidates}
    chosen = choose_mixes(candidates, rows.__getitem__, Policy(build.kernels.is_timed), is_forecast=True)
    found: dict[tuple[str, KernelRequest], tuple[DispatchTable, str | None]] = {}
    for one, case in mixes:
        if case in chosen and is_one_launch(chosen[case]):
            row = rows[case].get(chosen[case].candidate_for(1).name)
            timing = row.trial.timings.get(1) if row else None
            time = f"{Measured(timing.microseconds)} with the layer's other parts" if timing else None
            found |= {
                (one.plan.layer.name, (part.case, one.pinned_kernel)): (chosen[case], time) for part in case.parts
            }
    return found
