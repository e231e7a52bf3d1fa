"""The tasks that need no GPU: compile what the report launches, and read the machine code."""

from typing import Any

import torch

from benchmarks.gpu import cuda_library
from benchmarks.gpu.journal import PASSED, WRONG, LeftOut, Record
from benchmarks.gpu.lineup import case_of, run_from
from benchmarks.gpu.plan import Run
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.triton import offline
from vllm_mixedq.kernels.triton.launch.dequantization import plan_look_up
from vllm_mixedq.kernels.triton.launch.devices import shared_memory_limit
from vllm_mixedq.kernels.triton.launch.grouped_launch import plan_grouped
from vllm_mixedq.kernels.triton.launch.kernel import TritonLaunch, plan_launches
from vllm_mixedq.schemes.names import name_of


def compile_cuda(sm: int) -> Record:
    if reason := cuda_library.why_no_compiler(sm):
        raise LeftOut(reason)
    return {"bytes": cuda_library.build(sm).stat().st_size}


def compile_triton(runs: list[Any], sm: int) -> Record:
    """Compile each distinct binary of these runs once, and the lookup in their weights."""
    planned = (launch for run in map(run_from, runs) for launch in (*launches_of(run, sm), *_look_up_of(run, sm)))
    launches = {offline.specialize(launch, sm): launch for launch in planned}
    binaries, faults = [], []
    for launch in launches.values():
        binary = offline.compile_launch(launch, sm)
        name = launch.function.__name__ + (str(tuple(launch.arguments["TILES"])) if "TILES" in launch.arguments else "")
        sizes = {"registers": binary.registers, "stack_bytes": binary.stack_bytes, "shared_bytes": binary.shared_bytes}
        binaries.append({"kernel": name, **sizes, "instructions_in_loop": binary.main_loop.total()})
        if hazards := binary.wgmma_hazards:
            faults.append(f"{name} overwrites registers of a running wgmma {len(hazards)} times, first at {hazards[0]}")
        if binary.shared_bytes > shared_memory_limit(sm):
            faults.append(f"{name} needs {binary.shared_bytes} bytes of shared memory")
    return {"status": WRONG if faults else PASSED, "detail": "; ".join(faults), "binaries": binaries}


def launches_of(run: Run, sm: int) -> list[TritonLaunch]:
    """Return what our Triton kernel launches for the run. Its check also takes a batch of one token fewer."""
    case, launches = case_of(run.layer, sm), []
    for tokens in filter(None, (run.tokens - 1, run.tokens)):
        if isinstance(case, GemmCase):
            launches += plan_launches(_empty_operands(case, tokens))[1]
            continue
        count, top_k = run.layer.experts, run.layer.top_k
        gate_up = offline.empty_grouped_operands(_empty_operands(case.gate_up.case, tokens), count, top_k)
        down = offline.empty_grouped_operands(_empty_operands(case.down.case, tokens * top_k), count, 1)
        launches += plan_grouped(gate_up._replace(bias=None, pair_scales=None)).launches
        launches += plan_grouped(down._replace(bias=None)).launches
    return launches


def _look_up_of(run: Run, sm: int) -> list[TritonLaunch]:
    """Return the launch that would read the run's weight as an embedding. The tests check it on the card."""
    case = case_of(run.layer, sm)
    if not isinstance(case, GemmCase):
        return []
    operands = _empty_operands(case, run.tokens)
    return [plan_look_up(operands.weight, operands.x.new_empty(run.tokens, dtype=torch.int64))[1]]


def _empty_operands(case: GemmCase, tokens: int) -> Any:
    shape = tokens, case.rows, case.cols
    operands = offline.empty_operands(name_of(case.weight), name_of(case.input), case.target.sm, shape, case.dtype)
    return operands._replace(bias=None)
