"""vLLM builds its own model on the meta device, and our real methods plan each layer."""

import contextlib
import functools
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.dynamic_module_utils import resolve_trust_remote_code
from vllm.config import LoadConfig, VllmConfig, replace, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_mixedq.engine.compat import private
from vllm_mixedq.engine.compat.single_rank import single_rank
from vllm_mixedq.engine.config import NAME, MixedqConfig
from vllm_mixedq.engine.methods.build import ModelBuild
from vllm_mixedq.engine.methods.built_model import review
from vllm_mixedq.errors import MixedqError, UnsupportedError, quoted
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.utils.formatting import cause_of


class _MetaArgs(EngineArgs):
    def create_load_config(self) -> LoadConfig:
        return replace(super().create_load_config(), device="meta")


class MetaModel:
    """A model that vLLM built for one rank with no weights, and whose layers are planned as rank 0 of `tp`."""

    def __init__(
        self,
        name: str,
        resolver: Resolver,
        *,
        tp: int,
        is_expert_parallel: bool = False,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.name, self.resolver, self.revision, self.trust_remote_code = name, resolver, revision, trust_remote_code
        self.build = ModelBuild(resolver, torch.device("meta"), tp_size=tp, is_expert_parallel=is_expert_parallel)
        try:
            self.module, self.config = _build_on_meta(name, self.build, trust_remote_code, revision)
        except MixedqError:
            raise
        except Exception as failure:  # a config that vLLM or Transformers dislikes can raise anything
            raise _cannot_build(name, failure) from failure
        if is_expert_parallel and not any(isinstance(layer, RoutedExperts) for layer in self.module.modules()):
            raise MixedqError(f"--expert-parallel is for models with experts, and {quoted(name)} has none. Drop it.")

    def rebuilt(self, *, recipe: Recipe | None = None, tp: int | None = None) -> "MetaModel":
        """Return the same model under another recipe, or for another number of ranks."""
        return MetaModel(
            self.name,
            Resolver(recipe or self.resolver.recipe, self.resolver.checkpoint, self.resolver.machine),
            tp=tp or self.build.tp_size or 1,
            is_expert_parallel=self.build.is_expert_parallel,
            revision=self.revision,
            trust_remote_code=self.trust_remote_code,
        )


def _build_on_meta(
    model: str, build: ModelBuild, trust_remote_code: bool, revision: str | None
) -> tuple[torch.nn.Module, VllmConfig]:
    arguments = _MetaArgs(
        model=model,
        revision=revision,
        quantization=NAME,
        trust_remote_code=trust_remote_code,
        skip_tokenizer_init=True,
        enforce_eager=True,
    )
    config = arguments.create_engine_config()
    # A checkpoint can ask for an FP8 cache, which has no bearing on the weights and which this machine may lack.
    config.cache_config.cache_dtype = "auto"
    assert isinstance(config.quant_config, MixedqConfig) and isinstance(config.model_config.dtype, torch.dtype)
    config.quant_config.link(build)
    default_dtype = set_default_torch_dtype(config.model_config.dtype)
    with (
        set_current_vllm_config(config),
        single_rank(config),
        _own_rotary_cache(),
        default_dtype,
        torch.device("meta"),
        _ReadableConstants(),
    ):
        module = initialize_model(config)
        review(build, module)
        for layer in module.modules():
            if isinstance(layer, MambaBase):
                # It asks the process group, which is about to end.
                vars(layer)["get_state_shape"] = functools.partial(tuple, layer.get_state_shape())
        return module, config


class _ReadableConstants(TorchFunctionMode):
    """Reads meta floats as zeros. Some models read what they have just computed, such as ALiBi's slopes."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is Tensor.to and arguments[0].is_meta:
            # Some models move a tower to their device.
            named = [*arguments[1:], *(keywords or {}).values()]
            if any(isinstance(one, torch.device | str) for one in named):
                return function(arguments[0], next((one for one in named if isinstance(one, torch.dtype)), "meta"))
        if function in (Tensor.tolist, Tensor.item) and arguments[0].is_meta and arguments[0].is_floating_point():
            return function(torch.zeros_like(arguments[0], device="cpu"))
        return function(*arguments, **keywords or {})


def _cannot_build(model: str, failure: Exception) -> UnsupportedError:
    if hasattr(failure, "errors"):  # a ValidationError of pydantic's, which wraps what vLLM's configs raise
        first = failure.errors()[0]
        failure = first.get("ctx", {}).get("error") or ValueError(first["msg"])
    if _is_untrusted_code(failure):
        return UnsupportedError(
            f"{quoted(model)} needs its own code to be run. If you trust it, pass --trust-remote-code."
        )
    # vLLM follows an unknown architecture with the hundreds that it knows.
    cause = cause_of(failure, all_lines=True).partition(" Supported architectures")[0].rstrip(".")
    return UnsupportedError(f"vLLM cannot build {quoted(model)}: {cause}. To resolve names alone, use --layer.")


def _is_untrusted_code(failure: BaseException | None) -> bool:
    """Say whether the failure began in Transformers' check of `trust_remote_code`, which has no error of its own."""
    while failure is not None:
        frames = traceback.walk_tb(failure.__traceback__)
        if any(frame.f_code is resolve_trust_remote_code.__code__ for frame, _ in frames):
            return True
        failure = failure.__cause__
    return False


@contextlib.contextmanager
def _own_rotary_cache() -> Iterator[None]:
    """Restore vLLM's cache of rotary tables on exit, so that an engine started later is not handed our empty ones."""
    cache = private.rotary_embedding_cache()
    before = dict(cache)
    try:
        yield
    finally:
        cache.clear()
        cache.update(before)
