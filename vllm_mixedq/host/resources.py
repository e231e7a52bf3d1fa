"""A worker's share of the machine: threads and KV-cache memory."""

import os

import psutil
import torch
from vllm.config import VllmConfig
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit
from vllm.utils.torch_utils import available_cpu_count
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from vllm_mixedq.errors import MixedqError
from vllm_mixedq.utils.sizes import GIB

# The default cache holds this many requests of full length, if they fit in this many bytes.
DEFAULT_CACHE_REQUESTS = 16
DEFAULT_CACHE_BYTES = GIB


def thread_count(config: VllmConfig) -> int:
    """Return one rank's threads, such that all ranks together have no more threads than there are cores."""
    if "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    cores = min(torch.get_num_threads(), available_cpu_count())
    return max(1, cores // _local_ranks(config))


def kv_cache_bytes(config: VllmConfig, layers: dict[str, KVCacheLayerConfig]) -> int:
    """Return the size of one rank's KV cache: what the user asked for, or else a modest default."""
    free = _free_memory() // _local_ranks(config)
    asked = _asked_cache_bytes(config)
    if asked is None:
        # If this cannot hold one request, vLLM says so and names the longest that fits.
        return min(_default_cache_bytes(config, layers), free * 3 // 4)
    if not 0 < asked <= free:
        raise MixedqError(
            f"The settings leave {asked / GIB:.2f} GiB for the KV cache, and {free / GIB:.2f} GiB is free. "
            "Pass a --kv-cache-memory-bytes that fits."
        )
    return asked


def _local_ranks(config: VllmConfig) -> int:
    parallel = config.parallel_config
    return parallel.local_world_size * max(1, parallel.data_parallel_size_local)


def _asked_cache_bytes(config: VllmConfig) -> int | None:
    cache = config.cache_config
    if cache.kv_cache_memory_bytes is not None:
        return cache.kv_cache_memory_bytes
    if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
        return int(gibibytes) * GIB
    if cache.gpu_memory_utilization is not None:
        share = cache.gpu_memory_utilization / _local_ranks(config)
        return int(psutil.virtual_memory().total * share) - psutil.Process().memory_info().rss
    return None


def _default_cache_bytes(config: VllmConfig, layers: dict[str, KVCacheLayerConfig]) -> int:
    if not layers:
        return 0
    groups = get_global_kv_cache_groups(config, [layers])
    one_block = get_kv_cache_config_builder(config).get_kv_cache_config_from_groups(config, groups, 1)
    # The extra block is the null block, which vLLM keeps back.
    num_blocks = 1 + sum(group.max_allocated_blocks_per_request(config) for group in groups)
    one_request = num_blocks * one_block.kv_cache_tensors[0].size
    if config.parallel_config.pipeline_parallel_size > 1 and len(groups) > 1:
        # vLLM groups the layers of all stages together, which can pad this one's further.
        one_request = one_request * 3 // 2
    return max(one_request, min(DEFAULT_CACHE_REQUESTS * one_request, DEFAULT_CACHE_BYTES))


def _free_memory() -> int:
    free = psutil.virtual_memory().available
    limit = get_cgroup_memory_limit()
    return free if limit is None else min(free, limit - psutil.Process().memory_info().rss)
