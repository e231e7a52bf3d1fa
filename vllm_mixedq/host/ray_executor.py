"""vLLM's Ray executor, where each rank takes one of the cluster's CPUs in place of a GPU."""

import ray
from vllm.v1.executor.ray_executor_v2 import RayExecutorV2, RayWorkerProc

from vllm_mixedq.host.patches import patch_ray_executor


class HostRayWorker(RayWorkerProc):
    def get_node_and_physical_gpu_ids(self) -> tuple[str, list[int]]:
        return ray.get_runtime_context().get_node_id(), []


class HostRayExecutor(RayExecutorV2):
    """vLLM's executor, as a subclass so that the patch below changes only ours."""


patch_ray_executor(HostRayExecutor, actor_class=HostRayWorker)
