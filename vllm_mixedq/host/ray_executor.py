"""vLLM's Ray executor, where each rank takes one of the cluster's CPUs in place of a GPU."""

from typing import Any

import ray
from vllm.v1.executor.ray_executor_v2 import RayExecutorV2, RayWorkerProc

from vllm_mixedq.host.patches import patch_ray_worker


class HostRayWorker(RayWorkerProc):
    def get_node_and_physical_gpu_ids(self) -> tuple[str, list[int]]:
        return ray.get_runtime_context().get_node_id(), []


class HostRayExecutor(RayExecutorV2):
    def _init_executor(self) -> None:
        patch_ray_worker(HostRayWorker)
        super()._init_executor()

    @staticmethod
    def _get_actor_resource_kwargs() -> dict[str, Any]:
        # The placement group has reserved the CPU.
        return {}
