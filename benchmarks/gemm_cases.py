"""The layer shapes that the GPU benchmarks use, and every kernel that can run them here."""

import functools
import importlib.util
import sys
from dataclasses import replace
from pathlib import Path

import torch

# These benchmarks also run from a bare checkout, on a machine with only torch and Triton.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.gpu import bundle, cuda_library
from benchmarks.gpu.humming_baseline import Humming
from benchmarks.gpu.plan import UNQUANTIZED
from benchmarks.gpu.torch_baselines import ScaledMm, Tinygemm, Unquantized
from vllm_mixedq.kernels.activations import Activation
from vllm_mixedq.kernels.autotune.candidates import Candidate, OwnKernel
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, GroupedCase
from vllm_mixedq.kernels.autotune.trial import Bench, Trial, TrialJob
from vllm_mixedq.kernels.machine import detect_target, disabled_kernels, machine_for
from vllm_mixedq.schemes import fallback
from vllm_mixedq.schemes.kernel_support import CUDA, GemmSpec, own_kernels, why_not
from vllm_mixedq.schemes.names import automatic_input, parse_input, parse_weight
from vllm_mixedq.schemes.targets import Target

# (N, K) of qkv, o, gate_up and down, or of the like layers.
SHAPES = {
    "llama-3-8b": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "llama-3-70b": [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)],
    "qwen3-4b": [(6144, 2560), (2560, 4096), (19456, 2560), (2560, 9728)],
    "deepseek-v3": [(2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048)],
    "gb10-report": [(16384, 5120)],  # reported to fail in CUTLASS on SM121
    "smollm2-135m": [(960, 576), (576, 576), (3072, 576), (576, 1536)],
}
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
TARGET = detect_target(DEVICE.type)
OUTSIDE = {
    baseline.kernel: baseline
    for baseline in (Unquantized(UNQUANTIZED), Humming("humming"), ScaledMm("scaled_mm"), Tinygemm("tinygemm"))
}
"""The baselines that need no vLLM."""


def dtype_for(target: Target) -> torch.dtype:
    return torch.float16 if 0 < target.sm < 80 else torch.bfloat16


DTYPE = dtype_for(TARGET)


def case_for(weight_name: str, rows: int, cols: int, target: Target = TARGET, input_name: str = "auto") -> GemmCase:
    """Return the weight with that input, or with the one that `auto` gives it on the target."""
    weight = parse_weight(weight_name)
    assert weight is not None
    if input_name == "auto":
        chain = fallback.built_in_chain(weight, automatic_input(weight), target)
        input, _ = fallback.choose_input(weight, chain, target)
    else:
        input = parse_input(input_name)
    block = weight.block_shape(rows, cols)
    return GemmCase(
        weight=weight,
        input=input,
        target=target,
        dtype=dtype_for(target),
        rows=rows,
        cols=cols,
        block=block,
        num_global_scales=int(weight.global_scale),
    )


def experts_case_for(weight_name: str, shape: tuple[int, int, int, int], target: Target = TARGET) -> ExpertsCase:
    """`shape` has the experts, a token's choices, the hidden size and an expert's inner size."""
    count, top_k, hidden, inner = shape
    gate_up = GroupedCase(case_for(weight_name, 2 * inner, hidden, target), count, top_k, is_down=False)
    down = GroupedCase(case_for(weight_name, hidden, inner, target), count, top_k, is_down=True)
    return ExpertsCase(gate_up, down, Activation())


def one_weight(case: GemmCase | ExpertsCase) -> GemmCase:
    return case if isinstance(case, GemmCase) else case.down.case


def need_of(case: GemmCase | ExpertsCase) -> GemmSpec:
    one = one_weight(case)
    return GemmSpec(one.weight, one.input, one.cols, is_grouped=one is not case)


def candidates_for(case: GemmCase | ExpertsCase) -> list[Candidate]:
    """Return what the engine would autotune, stock vLLM's choice first. Our CUDA kernels are built if missing."""
    machine, need = machine_for(TARGET, None, in_engine=True), need_of(case)
    candidates: list[Candidate] = [OwnKernel(name) for name in own_kernels(TARGET) if not why_not(name, need, machine)]
    if importlib.util.find_spec("vllm") is None:
        say_left_out("vLLM's kernels", "vLLM is not installed")
    elif isinstance(case, GemmCase):
        from vllm_mixedq.engine.kernels.selector import KernelSelector

        candidates = KernelSelector(machine).candidates(case, None)
    elif TARGET.sm:
        from vllm_mixedq.engine.kernels.stock.linear import outside_a_graph
        from vllm_mixedq.engine.kernels.stock.moe import stock_expert_candidates

        with outside_a_graph(case.down.case):
            candidates = [*stock_expert_candidates(case, None)[0], *candidates]
    for name in own_kernels(TARGET):
        reason = why_not(name, need, machine)
        if reason and name == CUDA:
            once_built = replace(machine, missing=disabled_kernels())
            if not (reason := why_not(name, need, once_built) or cuda_library.why_no_compiler(TARGET.sm)):
                candidates.append(cuda_library.BuiltCuda(CUDA, sm=TARGET.sm))
        if reason:
            say_left_out(name, reason)
    return candidates


def outside_baselines(case: GemmCase | ExpertsCase, candidates: list[Candidate]) -> list[Candidate]:
    """Return the baselines that need no vLLM, but for those that it already brought among the candidates."""
    sys.path += [path for path in map(str, bundle.unpack(bundle.FOLDER).packages) if path not in sys.path]
    baselines: list[Candidate] = []
    for name in [name for name in OUTSIDE if name not in {candidate.kernel for candidate in candidates}]:
        if reason := OUTSIDE[name].why_not(case, DEVICE):
            say_left_out(name, reason)
        else:
            baselines.append(OUTSIDE[name])
    return baselines


def passed_trials(
    bench: Bench, case: GemmCase | ExpertsCase, candidates: list[Candidate], batches: tuple[int, ...]
) -> dict[Candidate, Trial]:
    """Check and time each candidate, and name those that fail."""
    trials = {}
    for candidate in candidates:
        trial = bench.run(TrialJob(case, candidate, batches))
        if trial.verdict == "passed":
            trials[candidate] = trial
        else:
            say_left_out(f"{candidate.name} on {case}", f"{trial.verdict}: {trial.detail}")
        # After a CUDA fault every call fails. Raising here stops the run, and blames no other kernel.
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
    return trials


@functools.cache
def say_left_out(name: str, reason: str) -> None:
    print(f"Left out {name}: {reason}", flush=True)
