"""Every change that the host makes to vLLM's own modules. Each stands in for a missing extension point."""

import ctypes
import logging
import os
from collections.abc import Callable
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
    from vllm.utils import system_utils

    # vLLM inspects a model class in a fresh interpreter to keep CUDA uninitialised, which takes ten seconds.
    _replace(registry, "_run_in_subprocess", lambda inspect: inspect())
    # Merely asking for CUDA devices marks a forked engine, which would then spawn workers that import vLLM again.
    _replace(system_utils, "cuda_is_in_bad_fork", lambda: False)
    _release_openmp_threads_before_forks()


@cache
def patch_config_check() -> None:
    """vLLM lists what its CPU runner lacks. `speculation.py` supplies one of those."""
    from vllm.config import VllmConfig

    name = "_get_standalone_cpu_model_runner_unsupported_features"
    lacking = getattr(VllmConfig, name)
    _replace(VllmConfig, name, lambda config: [one for one in lacking(config) if one != "speculative decoding"])


@cache
def patch_worker() -> None:
    """Supply what the model runner and the layers expect of vLLM's CPU build."""
    from vllm import _cpu_ops
    from vllm.model_executor.layers import activation, utils
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.cpu import sampler

    from vllm_mixedq.host import batch_ops, delta_net, experts, native_layers, sampling_ops

    for op in (*batch_ops.OPS, *sampling_ops.OPS):
        _replace(_cpu_ops, f"{op.__name__}_cpu", op)
    # vLLM's own sorts the whole vocabulary, or calls Triton when CUDA_VISIBLE_DEVICES is empty.
    _replace(sampler, "apply_top_k_top_p", sampling_ops.apply_top_k_top_p)

    # vLLM's CPU experts know neither expert parallelism nor LoRA.
    _replace(unquantized_fused_moe_method, "select_unquantized_moe_backend", experts.select_backend)
    _replace(gdn_attention, "cpu_gdn_attention_core", delta_net.cpu_gdn_attention_core)
    _replace(_cpu_ops, "causal_conv1d_weight_pack", lambda weight: weight.unsqueeze(1))
    # On a CPU with AMX, vLLM would pack small linear layers for a kernel that this wheel lacks.
    _replace(utils, "check_cpu_sgl_kernel", lambda *args: False)

    _try_first(RMSNorm, native_layers.normalize)
    _try_first(RotaryEmbedding, native_layers.rotate)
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


def patch_ray_worker(actor_class: type) -> None:
    """vLLM's actor asks Ray which accelerator it was given, and the executor has no setting for another actor."""
    from vllm.v1.executor import ray_executor_v2

    _replace(ray_executor_v2, "RayWorkerProc", actor_class)


def _try_first(layer_class: Any, native: Callable[..., Any]) -> None:
    """Run the layer's PyTorch form only when `native` returns None."""
    in_pytorch = layer_class.forward_native

    def forward_native(*arguments: Any, **keywords: Any) -> Any:
        result = native(*arguments, **keywords)
        return in_pytorch(*arguments, **keywords) if result is None else result

    layer_class.forward_native = forward_native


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
