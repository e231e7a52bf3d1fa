"""Every change that the host makes to vLLM's own modules. Each stands in for a missing extension point."""

import ctypes
import logging
import os
from functools import cache, partial
from typing import Any

import torch


@cache
def patch_process() -> None:
    """Prepare any process on this platform. It is still being resolved, so this imports nothing of vLLM."""
    # The GELU layers look these up when they are built, even on the meta device. They are never called.
    for name in ("gelu_new", "gelu_fast", "gelu_quick"):
        setattr(torch.ops._C, name, None)
    # Whenever a config is copied, vLLM would blame the user for the host's eager default.
    logging.getLogger("vllm.config.vllm").addFilter(
        lambda record: not str(record.msg).startswith("Inductor compilation was disabled by user settings")
    )


@cache
def patch_front_end() -> None:
    """Prepare the process that builds the config and starts the engine."""
    from vllm.model_executor.models import registry

    # vLLM inspects a model class in a fresh interpreter to keep CUDA uninitialised, which takes ten seconds.
    _replace(registry, "_run_in_subprocess", lambda inspect: inspect())
    _release_openmp_threads_before_forks()


@cache
def patch_worker() -> None:
    """Supply what the model runner and the layers expect of vLLM's CPU build."""
    from vllm import _cpu_ops
    from vllm.model_executor.layers import activation, utils
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.cpu import sampler

    from vllm_mixedq.host import batch_ops, experts, sampling_ops

    for op in (*batch_ops.OPS, *sampling_ops.OPS):
        _replace(_cpu_ops, f"{op.__name__}_cpu", op)
    # vLLM's own sorts the whole vocabulary, or calls Triton when CUDA_VISIBLE_DEVICES is empty.
    _replace(sampler, "apply_top_k_top_p", sampling_ops.apply_top_k_top_p)

    _replace(cpu_moe, "cpu_prepack_moe_weight", lambda weight, isa: weight.data)
    _replace(cpu_moe, "cpu_fused_moe", experts.run_experts)
    # On a CPU with AMX, vLLM would pack small linear layers for a kernel that this wheel lacks.
    _replace(utils, "check_cpu_sgl_kernel", lambda *args: False)

    # These layers have a PyTorch form, but prefer a compiled op.
    for layer in (activation.NewGELU, activation.FastGELU, activation.QuickGELU, RotaryEmbedding):
        _replace(layer, "forward_cpu", layer.forward_native)

    # A GPU worker drops to one thread once its weights are loaded. Here the threads do the arithmetic.
    _replace(gpu_worker, "set_torch_threads_for_runtime", lambda: None)


@cache
def patch_compiler() -> None:
    """Turn off the compiler pass that looks up CUDA ops by name, to rewrite calls that no graph here has."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass

    _replace(FixFunctionalizationPass, "__call__", lambda self, graph: None)


def _replace(owner: object, name: str, replacement: Any) -> None:
    # Reading it first turns a rename in vLLM into an error, where a bare assignment would do nothing.
    getattr(owner, name)
    setattr(owner, name, replacement)


def _release_openmp_threads_before_forks() -> None:
    """A child inherits OpenMP's record of its parent's threads, but not the threads, and waits forever."""
    omp_pause_soft = 1
    # Looked up through torch's own library, to get the runtime that torch is linked with.
    pause = ctypes.CDLL(torch._C.__file__).omp_pause_resource_all
    os.register_at_fork(before=partial(pause, omp_pause_soft))
