"""Every change that the host makes to vLLM's own modules, and every private name of its workers and executors.

Each stands in for a missing extension point.
"""

from __future__ import annotations

import ctypes
import inspect
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch

from vllm_mixedq.engine.compat.releases import lacking
from vllm_mixedq.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.utils.torch_utils import LayerNameType
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker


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
    _release_openmp_threads_before_forks()
    _keep_the_users_attention_backend()
    # Every `vllm` command comes through here, and these only save time, so a release that lacks them goes without.
    with suppress(ImportError, UnsupportedError):
        from vllm.model_executor.models import registry
        from vllm.utils import system_utils

        # vLLM inspects a model class in a fresh interpreter to keep CUDA uninitialised, which takes ten seconds.
        _replace(registry, "_run_in_subprocess", lambda function: function())
        # Merely asking for CUDA devices marks a forked engine, which would then spawn workers that import vLLM again.
        _replace(system_utils, "cuda_is_in_bad_fork", lambda: False)


@cache
def patch_config_check() -> None:
    """Take speculative decoding off vLLM's list of what its CPU runner lacks, since `speculation.py` supplies it."""
    from vllm.config import VllmConfig

    def unsupported_features(config: VllmConfig) -> list[str]:
        return [one for one in original(config) if one != "speculative decoding"]

    original = _replace(VllmConfig, "_get_standalone_cpu_model_runner_unsupported_features", unsupported_features)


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

    from vllm_mixedq.host import experts, native_layers
    from vllm_mixedq.host.attention import delta_net
    from vllm_mixedq.host.ops import batch_ops, sampling_ops

    _replace(_cpu_ops, "gather_block_table_cpu", batch_ops.gather_block_table)
    _replace(_cpu_ops, "compute_slot_mapping_cpu", batch_ops.compute_slot_mapping)
    _replace(_cpu_ops, "prepare_prefill_inputs_cpu", batch_ops.prepare_prefill_inputs)
    _replace(_cpu_ops, "prepare_pos_seq_lens_cpu", batch_ops.prepare_pos_seq_lens)
    _replace(_cpu_ops, "prepare_mrope_positions_cpu", batch_ops.prepare_mrope_positions)
    _replace(_cpu_ops, "combine_sampled_and_draft_tokens_cpu", batch_ops.combine_sampled_and_draft_tokens)
    _replace(_cpu_ops, "get_prompt_logprobs_token_ids_cpu", batch_ops.get_prompt_logprobs_token_ids)
    _replace(_cpu_ops, "post_update_cpu", batch_ops.post_update)
    _replace(_cpu_ops, "gumbel_sample_cpu", sampling_ops.gumbel_sample)
    _replace(_cpu_ops, "apply_logit_bias_cpu", sampling_ops.apply_logit_bias)
    # vLLM's own sorts the whole vocabulary, or calls Triton when CUDA_VISIBLE_DEVICES is empty.
    _replace(sampler, "apply_top_k_top_p", sampling_ops.apply_top_k_top_p)

    from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

    def init_router(router: Any, *arguments: Any, **keywords: Any) -> None:
        init(router, *arguments, **keywords)
        # vLLM's CPU router adds a softmax's correction bias, as ERNIE has, only where it picks among groups.
        has_bias = router.scoring_func == "softmax" and router.e_score_correction_bias is not None
        if has_bias and not router.use_grouped_topk:
            router.use_grouped_topk, router.num_expert_group, router.topk_group = True, 1, 1

    init = _replace(CPURouter, "__init__", init_router)

    # vLLM's CPU experts know neither expert parallelism nor LoRA.
    _replace(unquantized_fused_moe_method, "select_unquantized_moe_backend", experts.select_backend)
    _replace(gdn_attention, "cpu_gdn_attention_core", delta_net.cpu_gdn_attention_core)
    _replace(_cpu_ops, "causal_conv1d_weight_pack", lambda weight: weight.unsqueeze(1))
    # On a CPU with AMX, vLLM would pack small linear layers for a kernel that this wheel lacks.
    _replace(utils, "check_cpu_sgl_kernel", lambda *args: False)

    _try_first(RMSNorm, native_layers.normalize)
    _try_first(RotaryEmbedding, native_layers.rotate)
    _try_first(activation.SiluAndMul, native_layers.silu_and_mul)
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


def patch_ray_executor(executor_class: type, actor_class: type) -> None:
    """Have our subclass of vLLM's Ray executor start `actor_class`, and ask for no accelerator.

    vLLM's actor asks Ray which accelerator it was given, and the executor has no setting for another actor.
    """
    from vllm.v1.executor import ray_executor_v2

    def init_executor(executor: object) -> None:
        _replace(ray_executor_v2, "RayWorkerProc", actor_class)
        original(executor)

    original = _replace(executor_class, "_init_executor", init_executor)
    # The placement group has reserved the CPU.
    _replace(executor_class, "_get_actor_resource_kwargs", staticmethod(dict))


def after_dummy_run(runner_class: type, action: Callable[[Any, torch.Tensor], None]) -> None:
    """Have our subclass of vLLM's model runner call `action` with itself and each dummy run's hidden states."""

    @torch.inference_mode()
    def run_then_act(runner: object, *arguments: object, **keywords: object) -> object:
        result = original(runner, *arguments, **keywords)
        action(runner, result[0])
        return result

    original = _replace(runner_class, "_dummy_run", run_then_act)


def dummy_run(runner: StandaloneCPUModelRunner, *, num_tokens: int, num_active_loras: int | None = None) -> None:
    """Run the model on dummy tokens, with no attention."""
    runner._dummy_run(num_tokens, skip_attn=True, is_profile=True, num_active_loras=num_active_loras)


def discardable_parameters(worker: Worker, model: torch.nn.Module) -> list[torch.nn.Parameter]:
    """Return the parameters that vLLM's sleep level 2 drops."""
    addresses, parameters = worker._discardable_parameters(model), worker._get_sleep_parameters(model).values()
    return [parameter for parameter in parameters if parameter.untyped_storage().data_ptr() in addresses]


def resolve_layer_name(layer_name: LayerNameType) -> str:
    """Return the layer's name that a custom op was given, which vLLM may have wrapped for the compiler."""
    from vllm.utils.torch_utils import _resolve_layer_name

    return _resolve_layer_name(layer_name)


def _try_first(layer_class: Any, native: Callable[..., Any]) -> None:
    """Run the layer's PyTorch form only when `native` returns None."""
    in_pytorch = layer_class.forward_native

    def forward_native(*arguments: Any, **keywords: Any) -> Any:
        result = native(*arguments, **keywords)
        return in_pytorch(*arguments, **keywords) if result is None else result

    is_static = isinstance(inspect.getattr_static(layer_class, "forward_native"), staticmethod)
    layer_class.forward_native = staticmethod(forward_native) if is_static else forward_native


def _replace(owner: object, name: str, replacement: Any) -> Any:
    """Set an attribute, and return its old value. A rename in vLLM is an error, and not a patch of nothing."""
    if not hasattr(owner, name):
        raise lacking(f"{getattr(owner, '__name__', owner)}.{name} (to run with no accelerator)")
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    return original


def _keep_the_users_attention_backend() -> None:
    """Undo a model's choice among a GPU's attention backends, such as Gemma 4's for its two head sizes."""
    from vllm.config import VllmConfig

    def update_for_model(config: VllmConfig) -> None:
        asked = config.attention_config.backend
        original(config)
        config.attention_config.backend = asked

    original = _replace(VllmConfig, "try_verify_and_update_config", update_for_model)


def _release_openmp_threads_before_forks() -> None:
    """End OpenMP's threads before each fork. A child inherits the record of them, and would wait for them forever."""
    omp_pause_soft = 1
    # Looked up through torch's own library, to get the runtime that torch is linked with.
    pause = ctypes.CDLL(torch._C.__file__).omp_pause_resource_all
    os.register_at_fork(before=partial(pause, omp_pause_soft))
