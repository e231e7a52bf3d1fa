"""What a quantization method needs from the model loader, which vLLM does not pass to it."""

from pathlib import Path

from vllm.config import LoadConfig, SpeculativeConfig, get_current_vllm_config_or_none
from vllm.model_executor.model_loader import ShardedStateLoader, TensorizerLoader, get_model_loader_cls
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.tensorizer import is_vllm_tensorized

from vllm_mixedq.checkpoints.headers import TensorIndex, read_headers
from vllm_mixedq.engine.compat.loader_hook import RunningLoad as RunningLoad
from vllm_mixedq.engine.compat.loader_hook import before_loading as before_loading
from vllm_mixedq.engine.compat.loader_hook import require_every_tensor, require_no_load
from vllm_mixedq.engine.compat.loader_hook import running_load as running_load
from vllm_mixedq.errors import UnsupportedError

_FROM_ANOTHER_PROCESS = ("ipc_cache", "model_share", "modelexpress")


def speculative_config() -> SpeculativeConfig | None:
    config = get_current_vllm_config_or_none()
    return None if config is None else config.speculative_config


def is_draft(running: RunningLoad | None) -> bool:
    """Say whether the model being built is the draft of speculative decoding."""
    speculation = speculative_config()
    if running is None or speculation is None:
        return False
    # Methods with no draft model, such as ngram, give the target's config as the draft's.
    has_own_config = speculation.draft_model_config is not speculation.target_model_config
    return has_own_config and running.model_config is speculation.draft_model_config


def why_not_loadable(load_config: LoadConfig) -> str | None:
    """Return why mixedq cannot load a model in this format, with the fix, or None if it can."""
    name = load_config.load_format
    loader_class = get_model_loader_cls(load_config)
    if issubclass(loader_class, ShardedStateLoader):
        fix = "runai_streamer" if name.startswith("runai") else "auto"
        source = "reads the tensors that a running engine saved"
    elif issubclass(loader_class, TensorizerLoader) and _is_serialized_by_vllm(load_config):
        fix, source = "auto", "was given a model that vLLM serialized after loading it"
    elif name in _FROM_ANOTHER_PROCESS:
        fix, source = "auto", "takes its tensors from another process that has loaded them"
    else:
        return None
    return (
        f"--load-format {name} {source}, and mixedq can only lay out a checkpoint's own tensors. "
        f"Serve the original checkpoint with --load-format {fix}, or drop --quantization mixedq. "
        "To skip quantizing at each start, save the model once with `mixedq quantize`."
    )


def _is_serialized_by_vllm(load_config: LoadConfig) -> bool:
    config = TensorizerLoader(load_config).tensorizer_config
    # Only vLLM writes a file for each rank, and such a path is a template that cannot be opened.
    return bool(config.vllm_tensorized or config._is_sharded or is_vllm_tensorized(config))


def prepare_loader(running: RunningLoad | None) -> None:
    """Refuse a model whose loader mixedq cannot follow, and have any other look for missing tensors."""
    if running is None:
        require_no_load()
    elif reason := why_not_loadable(running.loader.load_config):
        raise UnsupportedError(reason)
    else:
        require_every_tensor(running.loader)


def tensors_to_be_loaded(running: RunningLoad) -> TensorIndex | None:
    """Return an index of the very files that the loader will read. A hub model's are downloaded now, if need be."""
    if not isinstance(running.loader, DefaultModelLoader):
        return None
    _, files, are_safetensors, _ = running.loader._prepare_weights(
        model_name_or_path=running.model_config.model,
        subfolder=None,
        revision=running.model_config.revision,
        fall_back_to_pt=True,
        allow_patterns_overrides=None,
    )
    return read_headers(map(Path, files)) if are_safetensors else None
