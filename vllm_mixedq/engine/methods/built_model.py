"""Review a model once it is built and before it loads, for what its layers could not tell while they were being built.

A layer under construction is known only by its `prefix`, and only if the model gives it the quantization config.
"""

from collections import defaultdict

from torch import nn
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_mixedq.checkpoints.layers import Layer
from vllm_mixedq.checkpoints.storage import why_not_16_bit
from vllm_mixedq.engine.compat import private
from vllm_mixedq.engine.loading.geometry import geometry_of
from vllm_mixedq.engine.methods import embedding
from vllm_mixedq.engine.methods.base import QuantizedMethod, custom_loader_error, is_our_loader
from vllm_mixedq.engine.methods.build import ModelBuild
from vllm_mixedq.engine.methods.dequantized import dequantize_on_load, plan_in_16_bits
from vllm_mixedq.engine.methods.direct_loading import load_directly
from vllm_mixedq.engine.methods.dispatch import UNNAMED, linear_method
from vllm_mixedq.engine.methods.handover import PlannedLayer, plans_of, take_column_groups, with_plans
from vllm_mixedq.engine.methods.linear import MixedqLinearMethod
from vllm_mixedq.engine.methods.moe_balancing import require_like_layers
from vllm_mixedq.recipes.handover import can_hand_over, handed_over
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan

ModulePaths = dict[PlannedLayer, list[str]]
"""Each of a model's layers, with every path that it has in `named_modules`."""


def review(build: ModelBuild, model: nn.Module) -> None:
    """Plan again the layers whose prefixes misled, and plan those that were given no quantization config."""
    paths: ModulePaths = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, LinearBase | RoutedExperts | VocabParallelEmbedding):
            paths[module].append(path.removesuffix(".routed_experts"))
    discarded = _forget_discarded_layers(build, paths)
    with set_current_vllm_config(build.kernels.config), build.device:
        for layer, its_paths in paths.items():
            if not isinstance(layer, VocabParallelEmbedding):
                _plan_by_path(build, layer, its_paths)
            if isinstance(layer, LinearBase):
                _keep_in_16_bits_where_the_model_does(build, layer, its_paths[0], discarded)
        _plan_embeddings_with_no_config(build, paths)
        _add_head_that_the_model_lacks(build, model, paths)
        require_like_layers([layer for layer in paths if isinstance(layer, RoutedExperts) and plans_of(layer)])
        for layer in paths:
            if _is_handed_over(layer) and build.device.type != "meta":
                take_column_groups(layer)
    load_directly(build, model)


def _is_handed_over(layer: PlannedLayer) -> bool:
    return any(plan.why_stock for plan in plans_of(layer))


def _forget_discarded_layers(build: ModelBuild, paths: ModulePaths) -> set[str]:
    """Return the names of the layers that the model built, looked at, and then dropped or built again."""
    discarded = {plan.layer.name for method in build.methods if method.layer not in paths for plan in method.plans}
    build.methods[:] = [method for method in build.methods if method.layer in paths]
    for name in discarded:
        build.plans.pop(name, None)
    for layer in paths:
        build.record(plans_of(layer))
    return discarded


def _plan_by_path(build: ModelBuild, layer: LinearBase | RoutedExperts, paths: list[str]) -> None:
    """Plan a layer again by its path in the model if its prefix differs, as Granite 4's `mixer` does from `mamba`."""
    if not plans_of(layer):
        return
    plan = plans_of(layer)[0]
    name = plan.layer.name.rpartition(".")[0] if plan.layer.is_experts else plan.layer.name
    is_on_disk = plan.layer.names_on_disk(plan.layer.shards[0])[0] in build.tensors
    # A draft's prefixes continue the target's, as the names in its checkpoint do.
    if name in paths or is_on_disk or (build.is_draft and not name.startswith(UNNAMED)):
        return
    if not isinstance(layer, LinearBase):
        build.notes.append(f"the model calls {paths[0]} '{name}', so only a rule for that name reaches it.")
        return
    build.plans.pop(name, None)
    by_path = build.plan(layer, paths[0])[0]
    if plan.why_stock and can_hand_over([by_path], build.machine):
        with_plans(layer.quant_method, (handed_over(by_path, plan.why_stock),))
        build.record(plans_of(layer))
    else:
        _rebuild(build, layer, linear_method(build, layer, paths[0]))


def _keep_in_16_bits_where_the_model_does(build: ModelBuild, layer: LinearBase, path: str, discarded: set[str]) -> None:
    """Dequantize a layer as it loads if the model computes with its weight directly."""
    method = layer.quant_method
    if isinstance(method, MixedqLinearMethod):
        method.require_own_loaders()
        if getattr(layer, "is_bmm", False):
            plan = plan_in_16_bits(build, method.plan)
            _rebuild(build, layer, UnquantizedLinearMethod())
            dequantize_on_load(build, layer, plan)
    elif type(method) is UnquantizedLinearMethod and not plans_of(layer) and "weight" in layer._parameters:
        described, _ = build.describe(layer, path)
        if path in discarded or _is_quantized_on_disk(build, described):
            dequantize_on_load(build, layer, plan_in_16_bits(build, build.resolver.resolve(described)))


def _is_quantized_on_disk(build: ModelBuild, layer: Layer) -> bool:
    names = {layer.names_on_disk(shard)[0] for shard in layer.shards}
    return any(why_not_16_bit(name, build.tensors.tensors_of(name) or {}) for name in names)


def _rebuild(build: ModelBuild, layer: LinearBase, new: QuantizeMethodBase) -> None:
    """Give a linear layer another method, and the parameters that go with it."""
    old, old_plans, was_handed_over = layer.quant_method, plans_of(layer), _is_handed_over(layer)
    layer.quant_method = new
    if isinstance(old, QuantizedMethod):
        build.methods.remove(old)
    elif type(old) is type(new) is UnquantizedLinearMethod:
        return
    for name in layer._parameters.keys() - {"bias"}:
        if not was_handed_over and not is_our_loader(getattr(layer, name).weight_loader):
            raise custom_loader_error(old_plans[0].layer.name)
        delattr(layer, name)
    private.skip_layerwise_reload(layer, False)
    has_v2_loader = hasattr(layer, "weight_loader_v2") and type(new).__name__ in linear.WEIGHT_LOADER_V2_SUPPORTED
    new.create_weights(
        layer,
        input_size_per_partition=getattr(layer, "input_size_per_partition", layer.input_size),
        output_partition_sizes=layer.output_partition_sizes,
        input_size=layer.input_size,
        output_size=layer.output_size,
        params_dtype=layer.params_dtype,
        weight_loader=layer.weight_loader_v2 if has_v2_loader else layer.weight_loader,
    )
    layer.update_param_tp_status()


def _plan_embeddings_with_no_config(build: ModelBuild, paths: ModulePaths) -> None:
    """Apply the recipe to embeddings and heads built with no quantization config, as Qwen3.5's and gpt-oss's are."""
    if build.is_draft and not build.resolver.checkpoint.is_quantized:
        return  # vLLM will put the target's in their place
    vocabularies = [layer for layer in paths if isinstance(layer, VocabParallelEmbedding)]
    for layer in vocabularies:
        if type(layer.quant_method) is not UnquantizedEmbeddingMethod or plans_of(layer):
            continue
        sharing = [one for one in vocabularies if getattr(one, "weight", None) is layer.weight]
        plans = [_plan_vocabulary(build, one, paths[one][0]) for one in sharing]
        heads, tables = ([one for one in sharing if isinstance(one, ParallelLMHead) == kind] for kind in (True, False))
        if len(heads) == len(tables) == 1:
            embedding.tie(build, heads[0], tables[0])
        elif not plans[sharing.index(layer)].is_untouched_16_bit:
            if len(sharing) > 1 or type(layer).weight_loader is not VocabParallelEmbedding.weight_loader:
                raise custom_loader_error(layer.prefix)
            plan, geometry = embedding.own_plan(build, plans[0]), geometry_of(layer, build.tp_size)
            embedding.replace_method(build, layer, embedding.MixedqEmbeddingMethod(build, plan, geometry))


def _add_head_that_the_model_lacks(build: ModelBuild, model: nn.Module, paths: ModulePaths) -> None:
    """Give a quantized head on disk a layer, in a model that multiplies by its embedding, as Gemma 2 does."""
    if build.is_draft:
        return
    head_name, table_name = (build.naming.names_of(name)[0] for name in ("lm_head", "model.embed_tokens"))
    is_quantized = why_not_16_bit(head_name, build.tensors.tensors_of(head_name) or {})
    generates = build.kernels.config.model_config.runner_type == "generate" and get_pp_group().is_last_rank
    if not is_quantized or not generates or any(isinstance(one, ParallelLMHead) for one in paths):
        return
    for table in paths:
        if isinstance(table, VocabParallelEmbedding) and table_name in plans_of(table)[0].layer.shards[0].names:
            head = ParallelLMHead(table.num_embeddings, table.embedding_dim, params_dtype=table.params_dtype)
            plan, geometry = build.plan(head, head_name)
            method = embedding.MixedqEmbeddingMethod(build, embedding.own_plan(build, plan), geometry)
            embedding.replace_method(build, head, method)
            model.add_module("lm_head", head)
            vars(table.quant_method)["apply"] = lambda _, x, bias=None, head=head: head.quant_method.apply(
                head, x, bias
            )


def _plan_vocabulary(build: ModelBuild, layer: VocabParallelEmbedding, path: str) -> LayerPlan:
    if not plans_of(layer):
        layer.prefix = path
        plan = build.plan(layer, path)[0]
        (shard,) = plan.shards
        # Stock loads such a layer in 16 bits, so a config's blanket claim on it says nothing.
        if not shard.rule and not _is_quantized_on_disk(build, plan.layer):
            plan = LayerPlan(
                plan.layer, (ShardPlan(shard=shard.shard, storage=None, rule=None, reasons=shard.reasons),)
            )
            build.record([plan])
        with_plans(layer.quant_method, (plan,))
    return plans_of(layer)[0]
