"""Turn a run of the plan into a case and a kernel, or into the reason why it cannot run here."""

import importlib.util
from dataclasses import replace
from typing import Any

import torch

from benchmarks import gemm_cases
from benchmarks.gpu import cuda_library
from benchmarks.gpu.journal import LeftOut
from benchmarks.gpu.plan import CUDA_EARLY, OURS, Layer, Run
from vllm_mixedq.kernels.autotune.candidates import Candidate, OwnKernel
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.choice import DispatchTable
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase
from vllm_mixedq.kernels.autotune.mixed_case import MixedCase, MixedPart, PartByPart
from vllm_mixedq.kernels.cuda.launches import EARLY_DEFAULT, FIRST_EARLY_SM
from vllm_mixedq.schemes.kernel_support import CUDA, Machine, why_not
from vllm_mixedq.schemes.targets import gpu

Case = GemmCase | ExpertsCase | MixedCase


def run_from(fields: list[Any]) -> Run:
    """Return the run that JSON turned into lists."""
    layer, kernel, tokens = fields
    return Run(Layer(*layer), kernel, tokens)


def case_of(layer: Layer, sm: int) -> Case:
    if "+" in layer.weight:
        # As in Llama-3-8B, Q has four times the rows of K or V.
        unit = layer.rows // 6
        shards = zip(layer.weight.split("+"), (4, 1, 1), (0, 4, 5), strict=True)
        parts = (
            MixedPart(gemm_cases.case_for(name, share * unit, layer.cols, gpu(sm)), first * unit)
            for name, share, first in shards
        )
        return MixedCase(parts=tuple(parts), rows=layer.rows)
    if layer.experts:
        return gemm_cases.experts_case_for(layer.weight, (layer.experts, layer.top_k, layer.rows, layer.cols), gpu(sm))
    return gemm_cases.case_for(layer.weight, layer.rows, layer.cols, gpu(sm), input_name=layer.input)


def candidate_for(kernel: str, case: Case, device: torch.device) -> Candidate:
    """Return the kernel, or raise `LeftOut`. Only ours runs a mixed layer in one launch."""
    if isinstance(case, MixedCase):
        each = [candidate_for(kernel, part.gemm, device) for part in case.parts]
        return each[0] if kernel == CUDA else PartByPart(choices=tuple(map(DispatchTable.only, each)))
    if kernel == CUDA_EARLY:
        if gemm_cases.one_weight(case).target.sm < FIRST_EARLY_SM:
            raise LeftOut(f"it needs SM{FIRST_EARLY_SM} or later")
        return replace(candidate_for(CUDA, case, device), config=tuple(EARLY_DEFAULT))
    if kernel == "stock":
        return _stock_choice(case, device)
    if kernel not in OURS:
        if reason := gemm_cases.OUTSIDE[kernel].why_not(case, device):
            raise LeftOut(reason)
        return gemm_cases.OUTSIDE[kernel]
    target = gemm_cases.one_weight(case).target
    if reason := why_not(kernel, gemm_cases.need_of(case), Machine(target, target)):
        raise LeftOut(reason)
    if kernel != CUDA:
        return OwnKernel(kernel)
    if device.type != "cuda":
        raise LeftOut("it needs a GPU")
    if reason := cuda_library.why_no_compiler(target.sm):
        raise LeftOut(reason)
    return cuda_library.BuiltCuda(kernel, sm=target.sm)


def _stock_choice(case: GemmCase | ExpertsCase, device: torch.device) -> Candidate:
    if importlib.util.find_spec("vllm") is None:
        raise LeftOut("vLLM is not installed, and so neither are Marlin, Machete, CUTLASS or DeepGEMM")
    if device.type != "cuda":
        raise LeftOut("it needs a GPU")
    choice = next((candidate for candidate in gemm_cases.candidates_for(case) if candidate.is_stock), None)
    if choice is None:
        raise LeftOut("vLLM has no kernel for some of the weights")
    if choice.kernel == "humming":
        raise LeftOut("where vLLM chooses Humming, see Humming's own row")
    return choice
