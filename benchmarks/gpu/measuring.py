"""The tasks that run kernels: on the GPU, or in a rehearsal on the CPU."""

import functools
import platform
from typing import Any

import torch
import triton

from benchmarks import common
from benchmarks.gpu.journal import WRONG, Record
from benchmarks.gpu.lineup import Case, candidate_for, case_of, run_from
from benchmarks.gpu.plan import UNQUANTIZED, Run
from vllm_mixedq.kernels.autotune.candidates import OwnKernel
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, sample_routes
from vllm_mixedq.kernels.autotune.timing import Stopwatch, cache_bytes, method_for
from vllm_mixedq.kernels.autotune.trial import Bench, TrialJob, why_wrong
from vllm_mixedq.schemes.kernel_support import REFERENCE
from vllm_mixedq.schemes.schema import size_in_bytes

_PACKAGES = ("torch", "triton", "transformers", "humming-kernels", "vllm")
_bench_on = functools.cache(Bench)


def describe_machine(device: str) -> Record:
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    versions |= {package: common.version_of(package) for package in _PACKAGES}
    versions["ptxas"] = triton.knobs.nvidia.ptxas.version
    facts = {"versions": versions, "cpu": common.processor(), "method": method_for(torch.device(device))}
    if device == "cpu" or not (torch.version.cuda and torch.cuda.is_available()):
        return facts | {"gpu": None}
    card = torch.cuda.get_device_properties(0)
    return facts | {"gpu": card.name, "sm": 10 * card.major + card.minor, "memory_gib": card.total_memory / 2**30}


def warm_up(runs: list[Any], sm: int, device: str) -> Record:
    """Call a kernel once at each size, so that it compiles now, beside the others, and not while one is timed."""
    (layer, kernel, _), on = run_from(runs[0]), torch.device(device)
    case = case_of(layer, sm)
    multiply = candidate_for(kernel, case, on).prepare(case, case.sample_weight(on)).multiply
    for run in map(run_from, runs):
        multiply(case.sample_input(run.tokens, on), None)
    del multiply
    torch.cuda.empty_cache()
    return {}


@torch.no_grad()
def stress(run: list[Any], launches: int, sm: int, device: str) -> Record:
    """Launch a kernel many times, back to back. A race shows as results that differ."""
    (layer, kernel, tokens), on = run_from(run), torch.device(device)
    case = case_of(layer, sm)
    weight, x = case.sample_weight(on), case.sample_input(tokens, on)
    multiply = candidate_for(kernel, case, on).prepare(case, case.copy_of(weight)).multiply
    first, num_different = multiply(x, None), torch.zeros((), dtype=torch.int64, device=on)
    for _ in range(launches - 1):
        result = multiply(x, None)
        num_different += (result.view(torch.int16) != first.view(torch.int16)).any()
        # The next launch gets this memory, and must not pass by leaving it as it is.
        result.fill_(torch.nan)
        del result
    facts = {"launches": launches, "ptxas": triton.knobs.nvidia.ptxas.version}
    if count := int(num_different):
        return facts | {"status": WRONG, "detail": f"{count} of {launches} launches differ from the first"}
    problem = why_wrong(first, OwnKernel(REFERENCE).prepare(case, weight).multiply(x, None), case.tolerance)
    return facts | ({"status": WRONG, "detail": problem} if problem else {})


def roofs(sm: int, device: str) -> Record:
    return ceilings(torch.device(device), sm)


def ceilings(device: torch.device, sm: int) -> dict[str, float]:
    """Return the measured copy bandwidth, and the rates of 16-bit and, where there is one, FP8 multiplication."""
    stopwatch, is_gpu = Stopwatch(device), device.type == "cuda"
    source = torch.ones(max(4 * cache_bytes(device), is_gpu << 30), dtype=torch.uint8, device=device)
    target, side = source.clone(), 8192 if is_gpu else 512
    matrix = torch.randn(side, side, dtype=torch.float16 if 0 < sm < 80 else torch.bfloat16, device=device)
    calls = {"16_bit_tflops": lambda: matrix @ matrix.T}
    if sm >= 89:
        codes, one = matrix.to(torch.float8_e4m3fn), torch.ones((), device=device)
        calls["fp8_tflops"] = lambda: torch._scaled_mm(codes, codes.T, one, one, out_dtype=matrix.dtype)
    rates = {"copy_gb_per_s": 2 * source.nbytes / stopwatch.time([lambda: target.copy_(source)]).microseconds / 1e3}
    for name, call in calls.items():
        call()
        rates[name] = 2 * side**3 / stopwatch.time([call]).microseconds / 1e6
    return rates


def time_run(run: list[Any], sm: int, device: str) -> Record:
    """Check a kernel against the reference, and then time it on cold weights."""
    planned, on = run_from(run), torch.device(device)
    case = case_of(planned.layer, sm)
    candidate = candidate_for(planned.kernel, case, on)
    trial = _bench_on(on).run(TrialJob(case, candidate, (planned.tokens,)))
    result = {"status": trial.verdict, "detail": trial.detail, "ran": candidate.kernel, "ran_as": candidate.name}
    if timing := trial.timings.get(planned.tokens):
        result |= {"microseconds": timing.microseconds, "noise": timing.noise, "host_microseconds": timing.host}
        result |= _least_work(case, planned, candidate.keeps_16_bit_input)
    return result


def _least_work(case: Case, run: Run, keeps_16_bit_input: bool) -> Record:
    """Return the bytes that any kernel must move, and the operations that it must do."""
    if not isinstance(case, ExpertsCase):
        matrices = [case] if isinstance(case, GemmCase) else [part.gemm for part in case.parts]
        pairs, weights_read, activations = run.tokens, 1, run.layer.rows + run.layer.cols
    else:
        ids, _ = sample_routes(run.tokens, run.layer.experts, run.layer.top_k, torch.device("cpu"))
        matrices, pairs, weights_read = [case.gate_up.case, case.down.case], ids.numel(), len(ids.unique())
        activations = 2 * run.layer.rows
    values = sum(one.rows * one.cols for one in matrices)
    stored = sum(size_in_bytes(one.weight, one.rows, one.cols) for one in matrices)
    return {
        "bytes": weights_read * (2 * values if run.kernel == UNQUANTIZED else stored) + 2 * run.tokens * activations,
        "flops": 2 * pairs * values,
        "is_fp8": matrices[0].input is not None and not keeps_16_bit_input,
    }
