"""The `QuantizationConfig` behind `--quantization mixedq`. Importing this module registers it.

Every vLLM process imports it, so whatever only a mixedq model needs is imported where it is used.
The config is made in the front end, where the recipe is read, and is pickled to the workers.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from vllm_mixedq import __version__
from vllm_mixedq.engine.compile_key import CompileKey
from vllm_mixedq.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm_mixedq.engine.build import ModelBuild
    from vllm_mixedq.recipes.checkpoint import Checkpoint
    from vllm_mixedq.recipes.recipe import Recipe

NAME = "mixedq"


@register_quantization_config(NAME)
class MixedqConfig(QuantizationConfig):
    recipe: Recipe
    checkpoint: Checkpoint
    _target: ClassVar[tuple[Recipe, CompileKey] | None] = None
    """Of the model that this process last built. Its draft is built next."""

    def __init__(self) -> None:
        super().__init__()
        self.compile_key = CompileKey()
        self.build: ModelBuild | None = None
        self._loader: weakref.ref[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"build": None, "_loader": None}

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> MixedqConfig:
        # `maybe_update_config` reads it, together with the keys around it.
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        from vllm.model_executor.models.utils import WeightsMapper

        # The default drops `g_idx`, which act-order checkpoints need.
        return WeightsMapper()

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        from vllm_mixedq.recipes.checkpoint import Checkpoint
        from vllm_mixedq.recipes.model_files import reader_for, tensors_at_hand
        from vllm_mixedq.recipes.parsing import load_recipe

        if self.online_quantization_config is not None:
            raise UnsupportedError(
                "--quantization-config would override mixedq layer by layer. Drop it, and put those choices "
                "in a recipe: --hf-overrides.mixedq recipe.yaml."
            )
        self.recipe = load_recipe(getattr(hf_config, NAME, None))
        reader = reader_for(model_name, hf_config.to_dict(), has_side_file_merged=True)
        self.checkpoint = Checkpoint(reader, tensors_at_hand(model_name, revision))
        self.recipe.matcher.find(self.checkpoint.tensors.modules)
        self.compile_key.add("recipe", (__version__, self.recipe.fingerprint()))
        self.compile_key.attach_to(hf_config)

    def has_blocked_weights(self) -> bool:
        """Turns on vLLM's CUDA op for input quantization, which its norm and SiLU fusions look for."""
        from vllm.platforms import current_platform

        settings = [self.recipe.defaults, *(rule.settings for rule in self.recipe.rules if rule.settings)]
        weights = [weight for one in settings if isinstance(one.weight, tuple) for weight in one.weight]
        if self.checkpoint.reader is not None:
            weights += [storage.weight for storage in self.checkpoint.reader.storages()]
        takes_default = self.checkpoint.reader is None and any(one.weight is None for one in settings)
        return current_platform.is_cuda() and (takes_default or any(w and min(w.block) > 1 for w in weights))

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._current_build().naming.add_mapper(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm_mixedq.engine.methods import method_for

        return method_for(self, self._current_build(), layer, prefix.lstrip("."))

    def _current_build(self) -> ModelBuild:
        from vllm_mixedq.engine import model_loader
        from vllm_mixedq.engine.build import start_build

        running = model_loader.running_loader()
        # A draft model can be built from the same config, by another loader.
        if self.build is None or (running is not None and running[0] is not (self._loader and self._loader())):
            if not model_loader.is_draft(running):
                MixedqConfig._target = self.recipe, self.compile_key
            elif MixedqConfig._target is not None:
                # vLLM does not pass the overrides on to a draft, and a worker may not have the recipe's file.
                self.recipe, self.compile_key = MixedqConfig._target
            self.build = start_build(self.recipe, self.checkpoint, self.compile_key, running)
            self._loader = weakref.ref(running[0]) if running else None
            if running:
                model_loader.before_loading(running[0], self._model_is_built)
        return self.build

    def _model_is_built(self, model: torch.nn.Module) -> None:
        from vllm_mixedq.engine.misnamed import plan_by_place

        assert self.build is not None
        plan_by_place(self.build, model)
        self.build.before_loading()
