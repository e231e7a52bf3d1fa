"""Hand a whole model to stock vLLM, where the recipe asks nothing of it and we could not match stock layer by layer."""

from transformers import PretrainedConfig
from vllm.config import ModelConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.models import ModelRegistry

from vllm_mixedq.checkpoints.checkpoint import Checkpoint
from vllm_mixedq.checkpoints.formats.compressed_tensors import CompressedTensorsReader
from vllm_mixedq.engine.compat.model_loader import why_not_loadable
from vllm_mixedq.engine.compat.stock_config import StartupConfigs, StockConfig
from vllm_mixedq.engine.kernels.selector import local_target
from vllm_mixedq.engine.methods.cache_choice import settle_cache
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.recipes.handover import NO_KERNELS, deep_gemm_rounds_again
from vllm_mixedq.recipes.recipe import Recipe

logger = init_logger("vllm.mixedq")

# vLLM keeps its plain model definitions in `vllm.model_executor.models`.
_HAND_TUNED = "vllm.models."
_DEMAND_THEIR_OWN_CONFIG = ("vllm.models.inkling2", "vllm.models.muse_spark")


def why_model_needs_stock(model_config: ModelConfig) -> str | None:
    """Return why every layer of this architecture that is left as stored needs stock's method, if it does."""
    if model_config.model_impl != "transformers" and (name := _architecture_in(model_config.hf_config, _HAND_TUNED)):
        return f"vLLM's {name} is tuned by hand around stock's methods"
    return None


def converts_tensors(stock_config: QuantizationConfig) -> bool:
    """Say whether stock rewrites this format's tensors on their way to every layer, ours included."""
    return stock_config.get_checkpoint_weight_mapper() != QuantizationConfig.get_checkpoint_weight_mapper()


def stock_config_for_whole_model(
    startup: StartupConfigs, stock: StockConfig, recipe: Recipe, checkpoint: Checkpoint
) -> QuantizationConfig | None:
    """Return stock's config, having made the start a stock one, or None if the model stays with mixedq."""
    model_config, is_explained = startup.model_config, startup.load_config.device == "meta"
    if stock.config is None or is_explained or not recipe.leaves_as_stored or model_config.quantization_config:
        return None
    reason = _why_handed_over(startup, stock, checkpoint)
    if reason is None:
        return None
    settle_cache(model_config, recipe, checkpoint, why_stock=reason)
    logger.info(
        "mixedq: every layer's kernel is `stock`. The recipe leaves the checkpoint as stored, and %s, so stock vLLM "
        "serves it as --quantization %s.",
        reason,
        stock.name,
    )
    # vLLM also turns features on by the method's name.
    model_config.quantization = stock.name
    return weight_utils.get_quant_config(model_config, startup.load_config)


def refuse_models_that_demand_their_own_config(hf_config: PretrainedConfig) -> None:
    if name := _architecture_in(hf_config, _DEMAND_THEIR_OWN_CONFIG):
        raise UnsupportedError(
            f"vLLM builds {name} only with one of its own quantization methods, on a GPU. Drop --quantization mixedq."
        )


def _why_handed_over(startup: StartupConfigs, stock: StockConfig, checkpoint: Checkpoint) -> str | None:
    assert checkpoint.reader is not None and stock.config is not None
    storages, target = list(checkpoint.reader.storages()), local_target()
    lacks = [*(one.reason for one in checkpoint.reader.left_to_stock), *(one.input_refusal for one in storages)]
    if lack := next(filter(None, lacks), None):
        return lack
    if why_not_loadable(startup.load_config):
        return f"only stock's methods read --load-format {startup.load_config.load_format}"
    if not target.sm:
        return NO_KERNELS
    if converts_tensors(stock.config):
        return "stock converts this format's tensors as it reads them"
    # Stock may refuse some layers of an export. The others still get its methods, one by one.
    is_export = isinstance(checkpoint.reader, CompressedTensorsReader) and checkpoint.reader.may_be_an_export
    if is_export or any(deep_gemm_rounds_again(storage.weight, target) for storage in storages):
        return None
    return why_model_needs_stock(startup.model_config)


def _architecture_in(hf_config: PretrainedConfig, packages: str | tuple[str, ...]) -> str | None:
    """Return the model's architecture if vLLM defines it in one of these packages."""
    for name in getattr(hf_config, "architectures", None) or ():
        if name in ModelRegistry.models:
            return name if getattr(ModelRegistry.models[name], "module_name", "").startswith(packages) else None
    return None
