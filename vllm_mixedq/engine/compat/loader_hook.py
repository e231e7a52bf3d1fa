"""Finds the loader that is building a model, and wraps its steps. If a wrapper does not take hold, the load fails."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from vllm_mixedq.checkpoints.vllm_models import DO_NOT_REPORT_EXPERTS
from vllm_mixedq.engine.compat import call_stack
from vllm_mixedq.engine.compat.releases import TESTED, installed_version
from vllm_mixedq.errors import UnsupportedError

_LOADING_PACKAGES = ("vllm.v1.worker.", "vllm.v1.executor.", "vllm.preload.")


class RunningLoad(NamedTuple):
    """A loader that is building a model, and that model's config."""

    loader: BaseModelLoader
    model_config: ModelConfig


def running_load() -> RunningLoad | None:
    """Return the load that is building a model further up the stack."""
    loading = call_stack.locals_of_callers(functions=("create_model", "load_model"), having=("self", "model_config"))
    for variables in loading:
        if isinstance(variables["self"], BaseModelLoader):
            return RunningLoad(loader=variables["self"], model_config=variables["model_config"])
    return None


def require_no_load() -> None:
    """Refuse a model with no known loader, unless it is only being looked at."""
    for frame in call_stack.frames():
        in_loader = "self" in frame.f_code.co_varnames and isinstance(frame.f_locals.get("self"), BaseModelLoader)
        if in_loader or frame.f_globals.get("__name__", "").startswith(_LOADING_PACKAGES):
            raise unhooked("it was not built by the `load_model` of a BaseModelLoader")


def unhooked(cause: str) -> UnsupportedError:
    """Return the error for a load that has bypassed our wrappers."""
    return UnsupportedError(
        f"mixedq cannot check this model's tensors and kernels, since {cause}. "
        f"Use --load-format auto, on vLLM {' or '.join(TESTED)} (this is {installed_version()})."
    )


def before_loading(loader: BaseModelLoader, action: Callable[[nn.Module], None]) -> None:
    """Have this one loader call `action` with its model, before it first loads it."""
    load_weights = loader.load_weights

    def act_then_load(model: nn.Module, *arguments: Any, **options: Any) -> None:
        vars(loader)["load_weights"] = load_weights
        action(model)
        load_weights(model, *arguments, **options)

    vars(loader)["load_weights"] = act_then_load


def require_every_tensor(loader: BaseModelLoader) -> None:
    """Turn on vLLM's check for missing tensors. It skips that on any quantized model, and serves what memory held."""
    if not isinstance(loader, DefaultModelLoader) or loader.enable_weights_track is not None:
        return
    loader.enable_weights_track = True
    track, load_weights = loader.track_weights_loading, loader.load_weights
    has_tracked = False

    def track_by_every_name(model: nn.Module, loaded: set[str] | None, **options: Any) -> None:
        nonlocal has_tracked
        has_tracked = True
        track(model, None if loaded is None else _with_other_names(model, loaded), **options)

    def load_and_track(*arguments: Any, **options: Any) -> None:
        load_weights(*arguments, **options)
        if not has_tracked:
            raise unhooked(f"{type(loader).__name__} never called `track_weights_loading`")

    vars(loader).update(track_weights_loading=track_by_every_name, load_weights=load_and_track)


def _with_other_names(model: nn.Module, names: set[str]) -> set[str]:
    """Return the loaded parameters' names, with every other name that they have.

    A module with two parents, as shared experts have, can be loaded under one name and checked under the other.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    loaded = {id(parameters[name]) for name in names & parameters.keys()}
    # Our placeholders hold nothing, and their layers name any tensor that is missing. Some models do not report them.
    loaded |= {id(parameter) for parameter in parameters.values() if hasattr(parameter, "is_placeholder")}
    omits_experts = getattr(getattr(model, "config", None), "model_type", None) in DO_NOT_REPORT_EXPERTS
    for module in model.modules():
        # Stock's methods make parameters that a sound checkpoint can lack. Its headers have been checked instead.
        is_handed_over = any(plan.why_stock for plan in getattr(getattr(module, "quant_method", None), "plans", ()))
        own = set(map(id, module.parameters())) if is_handed_over else set()
        if not loaded.isdisjoint(own) or (omits_experts and isinstance(module, RoutedExperts)):
            loaded |= own
    return names | {name for name, parameter in parameters.items() if id(parameter) in loaded}
