"""The `Platform` that vLLM asks about the device.

vLLM imports this module while `current_platform` is still unresolved, so any vLLM module that reads it
has to be imported inside a method.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import psutil
from vllm.logger import init_logger
from vllm.platforms.cpu import CpuPlatform

from vllm_mixedq.host import patches, refusals
from vllm_mixedq.host.activation import check_engine_is_wanted

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

# Under `vllm`, so that vLLM's log handler and level apply.
logger = init_logger("vllm.mixedq.host")


class HostPlatform(CpuPlatform):
    """vLLM's CPU platform, less everything that needs its CPU build."""

    ray_device_key = "CPU"

    def __init__(self) -> None:
        patches.patch_process()

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's compiled ops are all for CUDA."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """The host runs none of vLLM's Triton kernels."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        patches.patch_front_end()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig

        patches.patch_config_check()
        compilation = vllm_config.compilation_config
        asked_to_compile = (
            compilation.backend != cls.get_compile_backend()
            or vllm_config.optimization_level != VllmConfig.optimization_level
        )
        # An unset mode is None in vLLM 0.35, and a sentinel after it.
        if not isinstance(compilation.mode, int) and not asked_to_compile:
            compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        if not {"all", "none"} & set(compilation.custom_ops):
            compilation.custom_ops.append("none")

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        parallel = vllm_config.parallel_config
        # A model built on the meta device is only looked at, so nothing about it needs refusing.
        will_run = vllm_config.model_config is not None and vllm_config.load_config.device != "meta"
        if will_run:
            check_engine_is_wanted(vllm_config.model_config.quantization)
            refusals.check_config(vllm_config)
        elif vllm_config.model_config is not None:
            # Building a layer can register its op for good, and an engine started later would run that.
            patches.patch_worker()
        # Copies of the config come through here again, in every process, with their worker already set.
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_mixedq.host.worker.HostWorker"
            if will_run:
                logger.warning(
                    "No accelerator was found, so vllm_mixedq runs this model on the CPU. "
                    "That suits trying a recipe, not serving traffic. MIXEDQ_HOST=off disables it."
                )

        if parallel.distributed_executor_backend == "ray":
            from vllm_mixedq.host.ray_executor import HostRayExecutor

            parallel.distributed_executor_backend = HostRayExecutor

        # The forward pass is synchronous, so there is nothing for the scheduler to overlap with.
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        # vLLM resolves `compile_sizes` only on platforms with CUDA graphs, yet its compiler needs them.
        vllm_config.compilation_config.post_init_cudagraph_sizes()
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.profiler_config.torch_profiler_dump_cuda_time_total = False
        # Binding gives each rank a NUMA node of its own, and a laptop has one.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        # For spawned workers. OpenMP's default spins for milliseconds, which made decoding seven times slower
        # beside one busy process.
        if "OMP_WAIT_POLICY" not in os.environ:
            os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        # Keep vLLM's usual block size; the CPU build's 128 tokens suit only its own kernels.
        super(CpuPlatform, cls).update_block_size_for_backend(vllm_config)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        if attn_selector_config.use_sparse and attn_selector_config.use_mla:
            return "vllm_mixedq.host.attention.latent.UnrunSparseAttentionBackend"
        if attn_selector_config.use_sparse:
            raise refusals.unsupported("sparse attention")
        if attn_selector_config.use_mla:
            return "vllm_mixedq.host.attention.latent.HostLatentAttentionBackend"
        return "vllm_mixedq.host.attention.backend.HostAttentionBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_mixedq.host.communicator.HostCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm_mixedq.host.lora.HostPunicaWrapper"

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def opaque_attention_op(cls) -> bool:
        from vllm.config import CompilationMode, get_current_vllm_config

        # The custom op hides attention from Dynamo. In eager mode it would only add a dispatch per layer.
        return get_current_vllm_config().compilation_config.mode != CompilationMode.NONE

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        refusals.check_request(processed_inputs, params)

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return psutil.Process().memory_info().rss
