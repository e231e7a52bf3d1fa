"""Registers the plugin. Every vLLM process runs this, whatever its model, so nothing here may raise."""

import importlib
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, NoReturn

from vllm_mixedq.engine.compat.releases import lacking

NAME = "mixedq"
# Under `vllm`, so that vLLM's log handler and level apply.
logger = logging.getLogger("vllm.mixedq")


def register() -> None:
    try:
        importlib.import_module("vllm_mixedq.engine.config")
    except Exception as failure:  # an unknown release can fail in any way
        _register_refusal(failure)
    # Only a front end has imported it, and only a front end reads arguments.
    arguments = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    with suppress(AttributeError):
        _warn_of_unused_recipes(arguments)


def _register_refusal(failure: Exception) -> None:
    """Register a config that gives the cause to a model that asks for mixedq, and is invisible to the rest."""

    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise lacking(failure) from failure

    def override(*arguments: object, **options: object) -> None:
        if NAME in (*arguments, *options.values()):
            refuse()

    try:
        from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

        members = dict.fromkeys(("__new__", "from_config", "get_config_filenames"), staticmethod(refuse))
        members["override_quantization_method"] = staticmethod(override)  # type: ignore[arg-type]
        register_quantization_config(NAME)(type("RefusedConfig", (QuantizationConfig,), members))
    except Exception:
        logger.warning("--quantization mixedq is not available. %s", lacking(failure))


def _warn_of_unused_recipes(engine_args: Any) -> None:
    """Wrap `create_model_config` to warn of a recipe that is given without `--quantization mixedq`.

    vLLM calls no plugin for a model that asks for none, so nothing else of ours would see it.
    """
    create: Callable[..., Any] = engine_args.create_model_config
    if getattr(create, "warns_of_unused_recipes", False):
        return

    @wraps(create)
    def create_model_config(*arguments: Any, **options: Any) -> Any:
        config = create(*arguments, **options)
        has_recipe = getattr(getattr(config, "hf_config", None), NAME, None) is not None
        if has_recipe and getattr(config, "quantization", NAME) != NAME:
            logger.warning("The mixedq recipe has no effect without --quantization mixedq. Add that flag to use it.")
        return config

    create_model_config.warns_of_unused_recipes = True  # type: ignore[attr-defined]
    engine_args.create_model_config = create_model_config
