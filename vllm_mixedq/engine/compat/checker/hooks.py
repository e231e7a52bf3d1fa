"""The parts of vLLM that no import would miss, and without which a model would be served unchecked."""

import ast
from typing import NamedTuple

from vllm_mixedq.engine.compat.checker.signatures import why_call_fails
from vllm_mixedq.engine.compat.checker.sources import MissingNameError, Sources, instance_of

_CONFIG = "vllm.model_executor.layers.quantization.base_config.QuantizationConfig"
_BASE_LOADER = "vllm.model_executor.model_loader.base_loader.BaseModelLoader"
_DEFAULT_LOADER = "vllm.model_executor.model_loader.default_loader.DefaultModelLoader"
_PREPARE_WEIGHTS = (
    "_prepare_weights(model_name_or_path=_, subfolder=_, revision=_, fall_back_to_pt=_, allow_patterns_overrides=_)"
)
_RELOAD = "vllm.model_executor.model_loader.reload"


class Hook(NamedTuple):
    """A member of one of vLLM's classes that the plugin overrides, wraps or looks for on the stack."""

    owner: str
    call: str
    """An attribute's name, or a call with placeholders for its arguments."""
    purpose: str

    def __str__(self) -> str:
        return f"{self.owner.rpartition('.')[2]}.{self.call} (to {self.purpose})"


class WrittenName(NamedTuple):
    """An attribute that the plugin only sets, and that a module of vLLM's reads with `getattr`."""

    reader: str
    name: str
    purpose: str

    def __str__(self) -> str:
        return f"{self.name} in {self.reader} (to {self.purpose})"


HOOKS = (
    Hook(_CONFIG, "maybe_update_config(model, hf_config=_, revision=_)", "read the recipe"),
    Hook(_CONFIG, "override_quantization_method(config, name, hf_config=_)", "take over a quantized checkpoint"),
    Hook(_CONFIG, "apply_vllm_mapper(mapper)", "match rules to a checkpoint's names"),
    Hook(_CONFIG, "packed_modules_mapping", "match rules to fused layers"),
    Hook(_CONFIG, "get_checkpoint_weight_mapper()", "keep the column order of act-order checkpoints"),
    Hook(_CONFIG, "get_cache_scale_mapper()", "load KV-cache scales"),
    Hook(_CONFIG, "get_kv_cache_dtype(prefix)", "give each layer's KV cache its type"),
    Hook(
        "vllm.engine.arg_utils.EngineArgs", "create_engine_config()", "tell --kv-cache-dtype from a checkpoint's type"
    ),
    Hook("vllm.config.VllmConfig", "_get_quantization_config(model_config=_, load_config=_)", "build stock's config"),
    Hook("vllm.config.ModelConfig", "_verify_quantization()", "build stock's config"),
    Hook(_BASE_LOADER, "load_model(vllm_config=_, model_config=_)", "find the loader of a model"),
    Hook(_BASE_LOADER, "load_weights(model, model_config)", "check kernels before the weights load"),
    Hook(_DEFAULT_LOADER, _PREPARE_WEIGHTS, "read a checkpoint's headers"),
    Hook(_DEFAULT_LOADER, "enable_weights_track", "find missing tensors"),
    Hook(_DEFAULT_LOADER, "track_weights_loading(model, names)", "find missing tensors"),
)


WRITTEN_NAMES = (
    WrittenName(f"{_RELOAD}.layerwise", "_skip_layerwise_reload", "reload quantized layers itself"),
    WrittenName(f"{_RELOAD}.meta", "_skip_layerwise_reload", "keep quantized layers in place during a reload"),
)


def missing_hooks(sources: Sources) -> list[Hook | WrittenName]:
    hooks = [hook for hook in HOOKS if not _is_present(sources, hook)]
    return [*hooks, *(written for written in WRITTEN_NAMES if not _is_read(sources, written))]


def _is_read(sources: Sources, written: WrittenName) -> bool:
    tree = ast.parse(sources.text(written.reader) or "")
    return any(written.name in (getattr(node, "value", None), getattr(node, "attr", None)) for node in ast.walk(tree))


def _is_present(sources: Sources, hook: Hook) -> bool:
    try:
        owner = instance_of(sources.find(hook.owner))
        member = owner and sources.member(owner, hook.call.partition("(")[0])
    except MissingNameError:
        return False
    call = ast.parse(hook.call, mode="eval").body
    return member is None or not isinstance(call, ast.Call) or why_call_fails(sources, member, call) is None
