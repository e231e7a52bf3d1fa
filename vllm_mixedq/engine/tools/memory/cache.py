"""The size of the KV cache and the recurrent state, from vLLM's own allocator.

The layers were built for one rank of this machine. Copies of them, with the heads, types and backends of the
deployment, go through the steps of `EngineCore._initialize_kv_caches`.
"""

import contextlib
import copy
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.platforms.interface import Platform
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.kv_cache_interface import KVCacheLayerConfig
from vllm.v1.worker.utils import customize_layer_config

from vllm_mixedq.checkpoints.kv_cache import layer_number
from vllm_mixedq.engine.tools.memory.backends import backend_for
from vllm_mixedq.engine.tools.report import Capacity
from vllm_mixedq.errors import MixedqError, UnsupportedError
from vllm_mixedq.schemes.deployment import Deployment
from vllm_mixedq.schemes.kv_cache import NONE, parse_cache_type, vllm_name
from vllm_mixedq.schemes.targets import CPU
from vllm_mixedq.utils.formatting import cause_of

# vLLM's default for a server on most cards. Every sliding window, and the activations, grow with it.
_BATCHED_TOKENS = 2048
# Such a model takes each image or clip in one step.
_BATCHED_TOKENS_WITH_WHOLE_IMAGES = 8192
_DELTA_NET_CHUNK = 64


class Pool(NamedTuple):
    """How vLLM would divide the cache into blocks."""

    block_bytes: int
    blocks_per_request: int
    state_bytes_per_request: int
    """The part of a request's blocks that holds recurrent state."""


class CacheModel:
    """The cache of one model in one deployment. Layers that a mapping of types leaves out have 16 bits."""

    def __init__(self, config: VllmConfig, deployment: Deployment) -> None:
        self.deployment = deployment
        self.batched_tokens = _batched_tokens(config, deployment)
        self._built = config
        self._layers: dict[str, Any] = {
            name: layer
            for name, layer in config.compilation_config.static_forward_context.items()
            if isinstance(layer, AttentionLayerBase)
        }
        self._numbers = {name: layer_number(name) or 0 for name, layer in self._layers.items() if _has_own_type(layer)}
        self.layers = sorted(set(self._numbers.values()))
        self.lacks_hook = any(getattr(self._layers[name], "quant_config", True) is None for name in self._numbers)
        """Whether the model builds attention with no quantization config, which is what gives a layer its own type."""
        self._pools: dict[tuple[str, ...], Pool] = {}
        self._layer_bytes: dict[str, dict[int, int]] = {}

    def types_in_order(self, types: Mapping[int, str]) -> tuple[str, ...]:
        """Return the type of each of `layers`."""
        return tuple(parse_cache_type(types.get(layer, NONE)) for layer in self.layers)

    def least_bytes(self, types: Mapping[int, str]) -> int:
        pool = self.pool(types)
        # vLLM keeps one block back, as the null block.
        return pool.block_bytes * (self.deployment.users * pool.blocks_per_request + 1)

    def capacity(self, types: Mapping[int, str], cache_bytes: int) -> Capacity:
        pool = self.pool(types)
        if not pool.block_bytes:
            return Capacity(None, None)
        blocks = max(0, cache_bytes // pool.block_bytes - 1)
        return Capacity(blocks // pool.blocks_per_request, blocks * self.deployment.context // pool.blocks_per_request)

    def layer_bytes(self, layer_idx: int, cache_type: str) -> int:
        cache_type = parse_cache_type(cache_type)
        if cache_type not in self._layer_bytes:
            sizes = dict.fromkeys(self.layers, 0)
            with self._as_deployed((cache_type,) * len(self.layers)) as (config, layers):
                for name, number in self._numbers.items():
                    unpadded = replace(layers[name], spec=replace(layers[name].spec, page_size_padded=None))
                    sizes[number] += self.deployment.users * unpadded.max_memory_usage_bytes(config)
            self._layer_bytes[cache_type] = sizes
        return self._layer_bytes[cache_type][layer_idx]

    def pool(self, types: Mapping[int, str]) -> Pool:
        in_order = self.types_in_order(types)
        if in_order not in self._pools:
            with self._as_deployed(in_order) as (config, layers):
                self._pools[in_order] = _pool(config, layers) if layers else Pool(0, 0, 0)
        return self._pools[in_order]

    @contextlib.contextmanager
    def _as_deployed(self, types: tuple[str, ...]) -> Iterator[tuple[VllmConfig, dict[str, KVCacheLayerConfig]]]:
        """Yield the engine's config, and what each layer asks of the cache."""
        try:
            config = self._config_for(types)
            with set_current_vllm_config(config), _quiet_allocator():
                # The base class has the rule of CUDA and of the CPU host alike.
                Platform.update_block_size_for_backend(config)
                yield config, _layer_configs(config)
        except MixedqError:
            raise
        except (
            Exception
        ) as failure:  # the allocator refuses with assertions too, and a model's own layers with anything
            raise UnsupportedError(
                f"vLLM cannot size this model's KV cache in {', '.join(dict.fromkeys(types)) or NONE} for "
                f"{self.deployment.target.label}: {cause_of(failure)}."
            ) from failure

    def _config_for(self, types: tuple[str, ...]) -> VllmConfig:
        deployment, config = self.deployment, copy.copy(self._built)
        for part in ("model", "cache", "scheduler", "parallel", "compilation"):
            setattr(config, f"{part}_config", copy.copy(getattr(config, f"{part}_config")))
        config.model_config.max_model_len = deployment.context
        config.parallel_config.tensor_parallel_size = deployment.tp
        config.scheduler_config.max_num_seqs = deployment.users
        config.scheduler_config.max_num_batched_tokens = self.batched_tokens
        config.scheduler_config.async_scheduling = deployment.target != CPU
        cache = config.cache_config
        if types:
            cache.cache_dtype = vllm_name(types[0] if len(set(types)) == 1 else NONE)
        if cache.mamba_block_size is not None and not cache.enable_prefix_caching:
            cache.mamba_block_size = deployment.context
        by_layer = dict(zip(self.layers, types, strict=True))
        config.compilation_config.static_forward_context = {
            name: self._deployed_layer(layer, by_layer.get(self._numbers.get(name, -1)), config)
            for name, layer in self._layers.items()
            if not layer.kv_sharing_target_layer_name
        }
        return config

    def _deployed_layer(self, built: Any, cache_type: str | None, config: VllmConfig) -> nn.Module:
        target, layer = self.deployment.target, copy.copy(built)
        if hasattr(layer, "cache_config"):
            layer.cache_config = config.cache_config
        if isinstance(layer, Attention):
            layer.num_kv_heads = max(1, layer.num_kv_heads // self.deployment.tp)
        if isinstance(layer, Attention | MLAAttention):
            is_mla = isinstance(layer, MLAAttention)
            is_sparse = is_mla and layer.topk_buffer_width is not None
            layer.attn_backend = backend_for(target, cache_type or NONE, is_mla=is_mla, is_sparse=is_sparse)
            layer.kv_cache_dtype = vllm_name(cache_type or NONE)
            dtype = kv_cache_dtype_str_to_dtype(layer.kv_cache_dtype, config.model_config)
            vars(layer)["kv_cache_torch_dtype"] = dtype
        if isinstance(layer, MambaBase):
            whole = tuple(layer.get_state_shape())
            shapes = self._state_shapes_on_one_rank(config).get(whole, whole)
            vars(layer)["get_state_shape"] = lambda: shapes
        if target != CPU and isinstance(layer, QwenGatedDeltaNetAttention | ShortConv):
            # On a GPU these save a state during prefill, which takes a block. On a CPU they may not.
            alignment = 1 if isinstance(layer, ShortConv) else _DELTA_NET_CHUNK
            vars(layer)["get_cache_checkpoint_alignment"] = lambda: alignment
        return layer

    def _state_shapes_on_one_rank(self, config: VllmConfig) -> dict[tuple, tuple]:
        """Return the shapes of each kind of recurrent state on one rank, by its shapes in the whole model."""
        if self.deployment.tp == 1:
            return {}
        model = config.model_config
        model_class: Any = model.registry.resolve_model_cls(model.architecture, model_config=model)[0]

        def shapes(config: VllmConfig) -> list[tuple]:
            if hasattr(model_class, "get_mamba_specs_from_config"):
                return [tuple(spec.shapes) for spec in model_class.get_mamba_specs_from_config(config)]
            return [tuple(model_class.get_mamba_state_shape_from_config(config))]

        return dict(zip(shapes(self._built), shapes(config), strict=True))


def _layer_configs(config: VllmConfig) -> dict[str, KVCacheLayerConfig]:
    return {
        name: customize_layer_config(layer.get_attn_backend(), asked, name)
        for name, layer in config.compilation_config.static_forward_context.items()
        if (asked := layer.get_kv_cache_config(config))
    }


def _pool(config: VllmConfig, layers: dict[str, KVCacheLayerConfig]) -> Pool:
    backends = {layer.get_attn_backend() for layer in config.compilation_config.static_forward_context.values()}
    layouts = [layout.name for layout in get_supported_kv_cache_layouts(backends)]
    resolve_kv_cache_layout(config, [layouts], layers.values())
    groups = get_global_kv_cache_groups(config, [layers])
    one_block = get_kv_cache_config_builder(config).get_kv_cache_config_from_groups(config, groups, 1)
    block_bytes = one_block.kv_cache_tensors[0].size
    blocks = [group.max_allocated_blocks_per_request(config) for group in groups]
    state_blocks = sum(count for count, group in zip(blocks, groups, strict=True) if is_mamba_group(group))
    return Pool(block_bytes, sum(blocks), block_bytes * state_blocks)


def _batched_tokens(config: VllmConfig, deployment: Deployment) -> int:
    if config.model_config.is_mm_prefix_lm:
        usual = _BATCHED_TOKENS_WITH_WHOLE_IMAGES
    else:
        usual = min(_BATCHED_TOKENS, deployment.users * deployment.context)
    return max(usual, deployment.users, 0 if config.scheduler_config.enable_chunked_prefill else deployment.context)


def _has_own_type(layer: Any) -> bool:
    is_decoder = isinstance(layer, Attention) and layer.attn_type == AttentionType.DECODER
    return (is_decoder or isinstance(layer, MLAAttention)) and not layer.kv_sharing_target_layer_name


@contextlib.contextmanager
def _quiet_allocator() -> Iterator[None]:
    """Drop what the allocator logs about an engine that is not starting."""
    logger = logging.getLogger("vllm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
