"""The worker that runs vLLM's Triton-free CPU model runner."""

# First, since it replaces torch's streams and events before the rest of vLLM binds them.
import vllm.v1.worker.cpu.shm  # noqa: F401

# isort: split
import gc
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm.config import CompilationMode, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_mixedq.host import patches, resources, sleep
from vllm_mixedq.host.attention.backend import HostAttention
from vllm_mixedq.host.refusals import unsupported
from vllm_mixedq.host.replay import Replayer, can_replay

WARM_UP_TOKENS = 8


class HostWorker(Worker):
    """Stands in for vLLM's CPU worker, which needs the CPU build's NUMA ops and preloaded libraries."""

    model_runner: StandaloneCPUModelRunner  # type: ignore[assignment]
    replayer: Replayer | None = None

    def init_device(self) -> None:
        patches.patch_worker()
        if self.compilation_config.mode == CompilationMode.VLLM_COMPILE:
            patches.patch_compiler()
        torch.set_num_threads(resources.thread_count(self.vllm_config))
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = self._runner_class()(self.vllm_config, self.device)
        # Loading runs three full collections, a second each over all of vLLM. `shutdown` unfreezes.
        gc.freeze()

    def determine_available_memory(self) -> int:
        return resources.kv_cache_bytes(self.vllm_config, self.model_runner.get_kv_cache_layer_configs())

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        super().initialize_from_config(kv_cache_config)
        layers = get_layers_from_vllm_config(self.vllm_config, Attention).values()
        for layer in layers:
            if isinstance(layer.impl, HostAttention) and layer.kv_cache.numel():
                layer.impl.note_pages(layer.kv_cache)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        # One short pass compiles the model if that was asked for. It also makes a layer that cannot run here
        # fail at start, rather than end the engine on the first request.
        num_tokens = min(WARM_UP_TOKENS, self.scheduler_config.max_num_batched_tokens)
        with self._compiler_stance():
            patches.dummy_run(self.model_runner, num_tokens=num_tokens)
        if can_replay(self.vllm_config):
            model = self.model_runner.model
            model.forward = self.replayer = Replayer(model, self.vllm_config)
        set_random_seed(self.model_config.seed)
        return CompilationTimes(
            language_model=self.compilation_config.compilation_time,
            encoder=self.compilation_config.encoder_compilation_time,
        )

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        with self._compiler_stance():
            return super().execute_model(*args, **kwargs)

    def execute_dummy_batch(self) -> None:
        """Run a step with no attention, since an idle data-parallel rank still serves its experts to the others."""
        with self._compiler_stance():
            patches.dummy_run(self.model_runner, num_tokens=1, num_active_loras=0)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        with torch.compiler.set_stance("force_eager"):
            return super().sample_tokens(*args, **kwargs)

    def get_model(self) -> torch.nn.Module:
        """Return the model, to a caller such as `apply_model` that may change it."""
        self._discard_recordings()
        return super().get_model()

    def reload_weights(self, *args: Any, **kwargs: Any) -> Any:
        self._discard_recordings()
        return super().reload_weights(*args, **kwargs)

    def shutdown(self) -> None:
        if self.replayer:
            # The model and its replayer refer to each other.
            del self.model_runner.model.forward, self.replayer
        super().shutdown()

    def sleep(self, level: int = 1) -> None:
        """Release the KV cache, and at level 2 the weights. Level 1 would move those to the CPU, where they are."""
        sleep.release(self.model_runner.kv_caches)
        if level == 2:
            sleep.release(patches.discardable_parameters(self, self.model_runner.model))

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Do nothing, since released memory comes back as it is written."""

    def discard(self, tags: tuple[str, ...]) -> None:
        if set(tags) - {"kv_cache"}:
            raise unsupported(f"discarding {', '.join(tags)}", "Sleep at level 2 instead")
        sleep.release(self.model_runner.kv_caches)

    def _discard_recordings(self) -> None:
        if self.replayer:
            self.replayer.reset()

    def _runner_class(self) -> type[StandaloneCPUModelRunner]:
        if self.speculative_config is None:
            return StandaloneCPUModelRunner
        from vllm_mixedq.host.speculation import SpeculatingRunner

        return SpeculatingRunner

    def _compiler_stance(self) -> AbstractContextManager[object]:
        # vLLM wraps small helpers in torch.compile whatever the mode. Each would stall the first request that
        # uses it for many seconds, and need a C++ compiler.
        eager = self.compilation_config.mode == CompilationMode.NONE
        return torch.compiler.set_stance("force_eager") if eager else nullcontext()
