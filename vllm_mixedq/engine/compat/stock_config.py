"""The quantization config that stock vLLM would have built for a checkpoint."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_mixedq.engine.compat import call_stack
from vllm_mixedq.utils.formatting import cause_of

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig
    from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

NO_CONFIG = "it finds no quantization config in config.json"


class StartupConfigs(NamedTuple):
    """The settings of the model whose quantization config vLLM is reading."""

    model_config: ModelConfig
    load_config: LoadConfig


class StockConfig(NamedTuple):
    """Stock vLLM's config and its method's name, or else why stock refuses the checkpoint."""

    config: QuantizationConfig | None = None
    name: str | None = None
    refusal: str | None = None


class PosesAsStock:
    """Lets a config answer for stock's, when it is `posing_as` one: as an instance of its class, with its attributes.

    vLLM's models test their config's class, and read and set its fields, to learn how the checkpoint is stored. Layers
    that are handed to stock's methods are only built right if those tests come out as they do for stock.
    """

    posing_as: QuantizationConfig | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self if self.posing_as is None else self.posing_as)

    def __getattr__(self, name: str) -> Any:
        if self.posing_as is None or name.startswith("__"):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(self.posing_as, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_ours = name in vars(self)
        if self.posing_as is not None and (not is_ours or name in vars(self.posing_as)):
            setattr(self.posing_as, name, value)
        if self.posing_as is None or is_ours:
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle and copy would ask `__class__`.
        return type(self), (), self.__getstate__()


def current_startup() -> StartupConfigs | None:
    """Return the settings that vLLM holds further up the stack, and does not pass to a config."""
    for variables in call_stack.locals_of_callers(
        functions=("_get_quantization_config",), having=StartupConfigs._fields
    ):
        return StartupConfigs(model_config=variables["model_config"], load_config=variables["load_config"])
    return None


def read_stock_config(startup: StartupConfigs | None) -> StockConfig:
    """Read the checkpoint as `vllm serve` does with no `--quantization`."""
    from vllm.config import VllmConfig

    if startup is None:
        return StockConfig(
            refusal="this release of vLLM reads its quantization config in a way that mixedq does not know"
        )
    model_config = copy.copy(startup.model_config)
    model_config.quantization = None
    try:
        model_config._verify_quantization()
        config = VllmConfig._get_quantization_config(model_config=model_config, load_config=startup.load_config)
    except Exception as failure:  # each format checks its config in its own way, and some import a library
        return StockConfig(refusal=cause_of(failure, all_lines=True))
    if config is None:
        return StockConfig(refusal=NO_CONFIG)
    return StockConfig(config=config, name=model_config.quantization)
