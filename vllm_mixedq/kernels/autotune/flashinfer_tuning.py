"""Run FlashInfer's own autotuner during its trials, since vLLM runs it only after we have chosen."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator

import torch

from vllm_mixedq.kernels.autotune.candidates import Candidate


def _is_flashinfer(candidate: Candidate) -> bool:
    return candidate.kernel == "flashinfer" or "FlashInfer" in candidate.name


def _is_cute_dsl(candidate: Candidate) -> bool:
    return "cutedsl" in candidate.name.lower()


def must_be_compiled(candidate: Candidate) -> bool:
    """Return whether the candidate is a FlashInfer kernel that no installed wheel holds. Those take minutes."""
    return _is_flashinfer(candidate) and (
        _is_cute_dsl(candidate) or not importlib.util.find_spec("flashinfer_jit_cache")
    )


def skipped_ops(candidate: Candidate) -> set[str]:
    """Return the ops that vLLM would leave untuned with this kernel in the model."""
    if (listed := os.environ.get("VLLM_FLASHINFER_AUTOTUNE_SKIP_OPS")) is not None:
        return {op.strip() for op in listed.split(",")} - {""}
    return {"fp4_gemm"} if "FlashInferCuteDslNvFp4LinearKernel" in candidate.name else set()


@contextlib.contextmanager
def tuned(candidate: Candidate, device: torch.device, run_each_size: Callable[[], None]) -> Iterator[None]:
    """Run the candidate, inside this block, with the tactics that it would have in service."""
    # vLLM tunes from SM90 on.
    if not _is_flashinfer(candidate) or device.type != "cuda" or torch.cuda.get_device_capability(device) < (9, 0):
        yield
        return
    from flashinfer.autotuner import AutoTuner, autotune

    try:
        with autotune(tune_mode=True, skip_ops=skipped_ops(candidate) or None):
            run_each_size()
        yield
    finally:
        # vLLM's ranks tune together, and one that already had a result would leave the others waiting.
        AutoTuner.get().clear_cache()
