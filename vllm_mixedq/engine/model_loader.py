"""What a quantization method needs from the model loader, which vLLM does not pass to it."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from vllm_mixedq.recipes.headers import TensorIndex, read_headers


def running_loader() -> tuple[Any, Any] | None:
    """Return the loader that is building a model further up the stack, and that model's config."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "load_model" and isinstance(frame.f_locals.get("self"), BaseModelLoader):
            return frame.f_locals["self"], frame.f_locals["model_config"]
        frame = frame.f_back
    return None


def speculation() -> Any:
    config = get_current_vllm_config_or_none()
    return config and config.speculative_config


def is_draft(running: tuple[Any, Any] | None) -> bool:
    settings = speculation()
    return bool(running and settings and settings.target_model_config is not running[1] is settings.draft_model_config)


def require_every_tensor(loader: Any) -> None:
    """vLLM skips its check for missing tensors on any quantized model, and would serve what memory held."""
    if isinstance(loader, DefaultModelLoader) and loader.enable_weights_track is None:
        loader.enable_weights_track = True
        track = loader.track_weights_loading

        def track_by_every_name(model: nn.Module, loaded: set[str] | None, **options: Any) -> None:
            track(model, None if loaded is None else _with_other_names(model, loaded), **options)

        loader.track_weights_loading = track_by_every_name


def _with_other_names(model: nn.Module, names: set[str]) -> set[str]:
    """A module with two parents, as shared experts have, can be loaded under one name and checked under the other."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    loaded = {id(parameters[name]) for name in names & parameters.keys()}
    return names | {name for name, parameter in parameters.items() if id(parameter) in loaded}


def before_loading(loader: Any, action: Callable[[nn.Module], None]) -> None:
    """Have this one loader call `action` with its model, before it first loads it."""
    load_weights = loader.load_weights

    def act_then_load(model: nn.Module, *arguments: Any, **options: Any) -> None:
        loader.load_weights = load_weights
        action(model)
        load_weights(model, *arguments, **options)

    loader.load_weights = act_then_load


def tensors_to_be_loaded(loader: Any, model_config: Any) -> TensorIndex | None:
    """Index the very files that the loader will read. A hub model's are downloaded now rather than a moment later."""
    if not isinstance(loader, DefaultModelLoader):
        return None
    _, files, are_safetensors, _ = loader._prepare_weights(model_config.model, None, model_config.revision, True, None)
    return read_headers(map(Path, files)) if are_safetensors else None
