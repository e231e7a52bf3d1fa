"""A worker's share of the machine: threads and KV-cache memory."""

import os
from collections.abc import Collection

import psutil
import torch
from vllm.config import VllmConfig
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit
from vllm.utils.torch_utils import available_cpu_count
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from vllm_mixedq.errors import MixedqError

GIB = 1 << 30
# The default cache holds this many requests of full length, if they fit in this many bytes.
DEFAULT_CACHE_REQUESTS = 16
DEFAULT_CACHE_BYTES = GIB


def thread_count(config: VllmConfig) -> int:
    """Return one rank's threads, such that all ranks together have no more threads than there are cores."""
    if "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    cores = min(torch.get_num_threads(), available_cpu_count())
    return max(1, cores // _local_ranks(config))


def kv_cache_bytes(config: VllmConfig, layers: Collection[KVCacheLayerConfig]) -> int:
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


def _default_cache_bytes(config: VllmConfig, layers: Collection[KVCacheLayerConfig]) -> int:
    # The extra page is the null block, which vLLM keeps back.
    sizes = [layer.max_memory_usage_bytes(config) + layer.spec.page_size_bytes for layer in layers]
    one_request = sum(sizes)
    if any(layer != next(iter(layers)) for layer in layers):
        # vLLM pads layers of different kinds into groups of equal size.
        one_request = one_request * 3 // 2
    return max(one_request, min(DEFAULT_CACHE_REQUESTS * one_request, DEFAULT_CACHE_BYTES))


def _free_memory() -> int:
    free = psutil.virtual_memory().available
    limit = get_cgroup_memory_limit()
    return free if limit is None else min(free, limit - psutil.Process().memory_info().rss)
