"""What vLLM knows about the KV cache, and does not pass to a quantization config."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from vllm_mixedq.engine.compat import call_stack
from vllm_mixedq.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import CacheConfig, ModelConfig


class CacheSettings(NamedTuple):
    """The cache config of the engine that is starting, and `--kv-cache-dtype` as the user gave it."""

    config: CacheConfig
    flag: str


def starting_cache_settings(model_config: ModelConfig) -> CacheSettings | None:
    """Return the settings of the engine that is being configured around this model, if one is."""
    from vllm.config import VllmConfig

    callers = call_stack.locals_of_callers(functions=("__post_init__",), having=("self",))
    configs = (variables["self"] for variables in callers if isinstance(variables["self"], VllmConfig))
    config = next((one for one in configs if one.model_config is model_config), None)
    if config is None:
        return None
    # By now vLLM has replaced `auto` with a ModelOpt checkpoint's type, or with one that the architecture needs.
    for variables in call_stack.locals_of_callers(functions=("create_engine_config",), having=("self",)):
        return CacheSettings(config.cache_config, variables["self"].kv_cache_dtype)
    return CacheSettings(config.cache_config, config.cache_config.cache_dtype)


def owner_of_cache(prefix: str) -> str | None:
    """Return the layer whose cache the attention being built reads: itself or another, or None in an encoder."""
    names = ("prefix", "attn_type", "kv_sharing_target_layer_name")
    for variables in call_stack.locals_of_callers(functions=("__init__",), having=names):
        if variables["prefix"] == prefix:
            return variables["kv_sharing_target_layer_name"] or prefix if variables["attn_type"] == "decoder" else None
    raise UnsupportedError(
        f"this release of vLLM builds {prefix} in a way that mixedq does not know, so the KV cache cannot differ by "
        "layer. Give `kv_cache` one type."
    )
