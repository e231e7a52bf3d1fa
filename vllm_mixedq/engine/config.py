"""The `QuantizationConfig` behind `--quantization mixedq`. Importing this module registers it.

Every vLLM process imports it, so whatever only a mixedq model needs is imported where it is used.
The config is made in the front end, where the recipe is read, and is pickled to the workers.
"""

from __future__ import annotations

import copy
import re
import weakref
from typing import TYPE_CHECKING, Any, ClassVar, cast

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from vllm_mixedq import __version__
from vllm_mixedq.engine.compat.compile_key import CompileKey
from vllm_mixedq.engine.compat.releases import check_release
from vllm_mixedq.engine.compat.stock_config import (
    NO_CONFIG,
    PosesAsStock,
    StartupConfigs,
    StockConfig,
    current_startup,
    read_stock_config,
)
from vllm_mixedq.engine.methods.kv_cache import KVCacheHooks, built_cache_types
from vllm_mixedq.errors import UnsupportedError

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from vllm.model_executor.layers.quantization import QuantizationMethods
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader
    from vllm.model_executor.models.utils import WeightsMapper

    from vllm_mixedq.checkpoints.checkpoint import Checkpoint
    from vllm_mixedq.engine.methods.build import ModelBuild
    from vllm_mixedq.recipes.recipe import Recipe

NAME = "mixedq"
# vLLM's type for a method's name lists only its own.
_METHOD = cast("QuantizationMethods", NAME)


@register_quantization_config(NAME)
class MixedqConfig(PosesAsStock, KVCacheHooks, QuantizationConfig):
    """Reads the recipe and the checkpoint's config, and gives each layer of a model its method."""

    recipe: Recipe
    checkpoint: Checkpoint
    _target: ClassVar[tuple[Recipe, CompileKey, dict[int, str]] | None] = None
    """The recipe, compile key and cache types of the model that this process last built, for its draft."""

    def __init__(self) -> None:
        check_release()
        from vllm_mixedq.engine import metrics

        # Unpickling runs this too, so it reaches every worker.
        metrics.install()
        super().__init__()
        self.stock: QuantizationConfig | None = None
        """The config that stock vLLM would have built, if the checkpoint is quantized and stock reads it."""
        self.stock_refusal: str | None = None
        self.why_all_go_to_stock: str | None = None
        self.cache_types: dict[int, str] = {}
        self.compile_key = CompileKey()
        self.build: ModelBuild | None = None
        self._loader: weakref.ref[BaseModelLoader] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"build": None, "_loader": None}

    def __copy__(self) -> MixedqConfig:
        """Return a copy with its own copy of stock's config, whose fields some drafts go on to change."""
        twin, stock = MixedqConfig(), copy.copy(self.stock)
        twin.__dict__.update(self.__getstate__(), stock=stock, posing_as=self.posing_as and stock)
        return twin

    def get_name(self) -> QuantizationMethods:
        return _METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        """Return our config, or stock's own for a model that is handed to stock vLLM whole."""
        from vllm.platforms import current_platform

        # `maybe_update_config` reads `config`, together with the keys around it.
        ours, startup = cls(), current_startup()
        if startup is None or current_platform.is_cpu():
            return ours
        from vllm_mixedq.engine import metrics
        from vllm_mixedq.engine.whole_model import stock_config_for_whole_model

        model = startup.model_config
        stock = ours._read(model.model, model.hf_config, model.revision, startup)
        # A draft is built after its target, and takes the recipe of a target that is ours.
        follows_target = model.runner_type == "draft" and cls._target is not None
        whole = None if follows_target else stock_config_for_whole_model(startup, stock, ours.recipe, ours.checkpoint)
        metrics.label_with_recipe(whole or ours, ours.recipe)
        return whole or ours

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, *others: Any, **options: Any
    ) -> QuantizationMethods | None:
        # vLLM asks this of every quantized checkpoint, so it takes whatever a later release may pass.
        return _METHOD if user_quant == NAME else None

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:  # type: ignore[override]
        from vllm.model_executor.models.utils import WeightsMapper

        # The default drops `g_idx`, which act-order checkpoints need.
        reader = self.checkpoint.reader if "checkpoint" in vars(self) else None
        dropped = reader and reader.dropped_tensors
        return WeightsMapper(orig_to_new_regex={re.compile(dropped): None} if dropped else {})  # type: ignore[dict-item]

    def get_linear_format(self, prefix: str) -> Any:
        return None if self.posing_as is None else self.posing_as.get_linear_format(prefix)

    def maybe_update_config(
        self, model_name: str, hf_config: PretrainedConfig = None, revision: str | None = None
    ) -> None:
        from vllm.platforms import current_platform

        from vllm_mixedq.engine import metrics
        from vllm_mixedq.engine.methods.cache_choice import settle_cache
        from vllm_mixedq.engine.whole_model import refuse_models_that_demand_their_own_config

        if self.online_quantization_config is not None:
            raise UnsupportedError(
                "--quantization-config would override mixedq layer by layer. Drop it, and put those choices "
                "in a recipe: --hf-overrides.mixedq recipe.yaml."
            )
        startup = current_startup()
        if "recipe" not in vars(self):
            self._read(model_name, hf_config, revision, startup)
        self.cache_types = settle_cache(startup and startup.model_config, self.recipe, self.checkpoint, why_stock=None)
        if self.cache_types:
            self.compile_key.add("KV cache", self.cache_types)
        if self.stock is not None and not current_platform.is_cpu():
            self.packed_modules_mapping = self.stock.packed_modules_mapping
            self.posing_as = self.stock
        else:
            refuse_models_that_demand_their_own_config(hf_config)
        self.compile_key.add("recipe", (__version__, self.recipe.fingerprint()))
        self.compile_key.attach_to(hf_config)
        metrics.label_with_recipe(self, self.recipe)

    def _read(
        self, model_name: str, hf_config: PretrainedConfig, revision: str | None, startup: StartupConfigs | None
    ) -> StockConfig:
        """Read the recipe and the checkpoint's config, and return how stock vLLM reads the latter."""
        from vllm_mixedq.engine.compat.checkpoint_files import read_checkpoint
        from vllm_mixedq.engine.kernels.stock.fusions import keep_nvfp4_fusion
        from vllm_mixedq.engine.whole_model import why_model_needs_stock
        from vllm_mixedq.recipes.parsing import load_recipe

        self.recipe = load_recipe(getattr(hf_config, NAME, None))
        download_dir = startup.load_config.download_dir if startup else None
        self.checkpoint = read_checkpoint(model_name, hf_config.to_dict(), revision, download_dir)
        self.recipe.matcher.find(self.checkpoint.tensors.modules)
        stock = read_stock_config(startup) if self.checkpoint.is_quantized else StockConfig(refusal=NO_CONFIG)
        if startup is not None:
            keep_nvfp4_fusion(startup.model_config, self.checkpoint)
        self.why_all_go_to_stock = why_model_needs_stock(startup.model_config) if startup else None
        self.stock, self.stock_refusal = stock.config, stock.refusal
        return stock

    def has_blocked_weights(self) -> bool:
        """Say whether any weight has block scales.

        vLLM then quantizes activations with its CUDA op, which its norm and SiLU fusions look for.
        """
        from vllm.platforms import current_platform

        settings = [self.recipe.defaults, *(rule.settings for rule in self.recipe.rules if rule.settings)]
        weights = [weight for one in settings for weight in one.weight_schemes]
        if self.checkpoint.reader is not None:
            weights += [storage.weight for storage in self.checkpoint.reader.storages()]
        takes_default = self.checkpoint.reader is None and any(one.weight is None for one in settings)
        return current_platform.is_cuda() and (takes_default or any(w and min(w.block) > 1 for w in weights))

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        self._current_build().naming.add_mapper(hf_to_vllm_mapper)
        if self.posing_as is not None:
            self.posing_as.apply_vllm_mapper(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm_mixedq.engine.methods.dispatch import method_for

        return method_for(self, self._current_build(), layer, prefix.lstrip("."))

    def _current_build(self) -> ModelBuild:
        from vllm_mixedq.engine.compat import model_loader
        from vllm_mixedq.engine.methods.build import start_build

        running = model_loader.running_load()
        # A draft model can be built from the same config, by another loader.
        if self.build is None or (running is not None and running.loader is not (self._loader and self._loader())):
            if not model_loader.is_draft(running):
                MixedqConfig._target = self.recipe, self.compile_key, self.cache_types
            elif MixedqConfig._target is not None:
                # vLLM does not pass the overrides on to a draft, and a worker may not have the recipe's file.
                self.recipe, self.compile_key, self.cache_types = MixedqConfig._target
            self.link(start_build(self.recipe, self.checkpoint, self.compile_key, running))
            self._loader = weakref.ref(running.loader) if running else None
            if running:
                model_loader.before_loading(running.loader, self._model_is_built)
        assert self.build is not None
        return self.build

    def link(self, build: ModelBuild) -> None:
        """Make this config build its model with `build`, and let that hand layers to stock's methods."""
        from vllm_mixedq.engine import metrics
        from vllm_mixedq.engine.kernels.selector import local_target
        from vllm_mixedq.engine.methods.handover import Handover
        from vllm_mixedq.engine.whole_model import converts_tensors

        self.build = build
        if not build.is_draft:
            metrics.watch(build.plans)
        build.resolver.why_all_go_to_stock = self.why_all_go_to_stock
        if build.machine.device != local_target():
            return  # `explain` for another machine, where stock cannot be asked
        if self.stock is not None and converts_tensors(self.stock):
            build.handover = Handover(build, refusal="it loads this format only for a whole model, with no recipe")
        else:
            build.handover = Handover(build, config=self.stock, refusal=self.stock_refusal)

    def _model_is_built(self, model: torch.nn.Module) -> None:
        from vllm_mixedq.engine.methods.built_model import review

        assert self.build is not None
        review(self.build, model)
        self.build.cache_types = built_cache_types(model, {} if self.build.is_draft else self.cache_types)
        self.build.before_loading()
