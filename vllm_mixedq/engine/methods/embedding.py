"""The methods of embeddings and output heads, and the tying of the two when either is quantized."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from vllm_mixedq.engine.compat import private
from vllm_mixedq.engine.loading.geometry import Geometry, geometry_of
from vllm_mixedq.engine.methods.base import is_left_out, our_loader
from vllm_mixedq.engine.methods.build import ModelBuild
from vllm_mixedq.engine.methods.linear import MixedqLinearMethod
from vllm_mixedq.engine.methods.unquantized import add_checks
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.recipes.plans import LayerPlan


def unquantized_embedding_method(build: ModelBuild, plan: LayerPlan, geometry: Geometry) -> Any:
    """Return vLLM's 16-bit method, with our checks of its tensors and our `tie`."""
    method = add_checks(UnquantizedEmbeddingMethod(), build, plan, geometry)
    apply = method.apply

    def apply_if_whole(layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        build.reloads.require_whole()
        return apply(layer, x, bias)

    vars(method).update(apply=apply_if_whole, tie_weights=functools.partial(tie, build))
    return method


class MixedqEmbeddingMethod(MixedqLinearMethod):
    """The method of an embedding or an output head. Its one packed weight serves both lookups and GEMMs."""

    is_offloaded = False

    def __init__(self, build: ModelBuild, plan: LayerPlan, geometry: Geometry) -> None:
        super().__init__(build, plan, geometry)
        self.tied_head: MixedqEmbeddingMethod | None = None
        """The method of a tied head with another scheme, which packs its own copy of this layer's tensors."""

    def create_weights(self, layer: Any, *arguments: Any, **options: Any) -> None:
        super().create_weights(layer, *arguments, **options)
        # Gemma 3n makes its constants in the type of this weight, as it is built.
        layer.weight.data = torch.empty_like(layer.weight, dtype=self._dtype)

    def receive(self, leaf: str, tensor: Tensor, shard_id: Any) -> None:
        super().receive(leaf, tensor, shard_id)
        if self.tied_head is not None:
            self.tied_head.receive(leaf, tensor, shard_id)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        # The head runs outside compiled and captured graphs, so this is checked at every step.
        self._build.reloads.require_whole()
        return super().apply(layer, x, bias)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        return tie(self._build, layer, embed_tokens)

    def embedding(self, layer: nn.Module, input_: Tensor) -> Tensor:
        return self._parts_of(layer)[0].look_up(input_).to(self._dtype)


class SharedHeadMethod(QuantizeMethodBase):
    """The method of a tied head that multiplies by its embedding's packed weight."""

    def __init__(self, build: ModelBuild, plan: LayerPlan, embedding: Any) -> None:
        self.plans = (plan,)
        self._embedding = embedding
        self._build = build

    def create_weights(self, layer: nn.Module, *_: Any, **__: Any) -> None:
        """Create nothing, since the weight is the embedding's."""

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if not is_left_out(layer):
            _discard_head_weight(layer, self._build.device)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._embedding.quant_method.apply(self._embedding, x, bias)


def tie(build: ModelBuild, head: Any, embedding: Any) -> Any:
    """Tie a head to an embedding, and return the head. They share one copy if they have the same scheme."""
    (plan,), method = head.quant_method.plans, getattr(embedding, "quant_method", None)
    name = plan.layer.name
    if method is None and not plan.is_untouched_16_bit:
        raise UnsupportedError(
            f"{name} is tied to an embedding that is not one of vLLM's layers, so mixedq cannot quantize it. "
            "Remove the rule that names it."
        )
    # Once they are loaded, vLLM ties a head that is on disk if it equals the embedding.
    is_loaded = plan.is_untouched_16_bit and plan.layer.shards[0].name in build.tensors
    if method is not None and not (is_loaded and isinstance(method, UnquantizedEmbeddingMethod)):
        # Some models give their embedding neither the quantization config nor a name.
        its_name = embedding.prefix.lstrip(".") or name.removesuffix("lm_head") + "model.embed_tokens"
        source = own_plan(build, build.plan(embedding, its_name)[0])
        plan = own_plan(build, build.plan(head, name, stored_in=source.layer.shards[0].name)[0])
        if not (source.is_untouched_16_bit and plan.is_untouched_16_bit):
            _tie_quantized(build, head, plan, embedding, source)
            return head
    head.weight = embedding.weight
    build.tied.add(name)
    return head


def own_plan(build: ModelBuild, plan: LayerPlan) -> LayerPlan:
    """Return, and record, a plan that is not handed to stock's method, since tied layers share our layout."""
    if foreign := plan.shards[0].stock_only:
        raise UnsupportedError(
            f"{plan.layer.name} is tied, and stored as {foreign.name}, which mixedq cannot load. Give no recipe."
        )
    build.record([plan.own or plan])
    return plan.own or plan


def _tie_quantized(build: ModelBuild, head: Any, plan: LayerPlan, embedding: Any, source: LayerPlan) -> None:
    (asked,), (held,) = plan.shards, source.shards
    first, second = ((s.weight, s.hadamard_block, s.rounding, s.pinned_kernel) for s in (asked, held))
    if first == second and held.weight is not None:
        source = replace(source, shards=(replace(held, input=asked.input),))
        plan = replace(plan, shards=(replace(asked, kernel=held.kernel),))
        build.tied.add(plan.layer.name)
        replace_method(build, head, SharedHeadMethod(build, plan, embedding))
    else:
        replace_method(build, head, MixedqEmbeddingMethod(build, plan, geometry_of(head, build.tp_size)))
        if held.weight is not None:
            build.notes.append(
                f"{plan.layer.name} is tied to {source.layer.name}, but the recipe gives them different schemes, "
                "so each holds a copy. Name both in one rule, and they share it."
            )
    replace_method(build, embedding, MixedqEmbeddingMethod(build, source, geometry_of(embedding, build.tp_size)))
    if isinstance(head.quant_method, MixedqEmbeddingMethod):
        embedding.quant_method.tied_head = head.quant_method
    _discard_head_weight(head, torch.device("meta"))


def replace_method(build: ModelBuild, layer: Any, method: Any) -> None:
    """Give a built embedding or head another method, and the parameters that go with it."""
    if layer.quant_method in build.methods:
        build.methods.remove(layer.quant_method)
    for name in layer._parameters.keys() - {"bias"}:
        delattr(layer, name)
    layer.quant_method, layer.use_fused_embedding = method, False
    private.skip_layerwise_reload(layer)
    build.plans[method.plans[0].layer.name] = method.plans[0]
    method.create_weights(
        layer,
        input_size_per_partition=layer.input_size_per_partition,
        output_partition_sizes=layer.output_partition_sizes,
        input_size=layer.input_size,
        output_size=layer.output_size,
        params_dtype=layer.params_dtype,
    )


def _discard_head_weight(head: Any, device: torch.device) -> None:
    """Give a tied head an empty `weight` that discards what it is sent, since trainers send it on a reload."""
    if not hasattr(head, "weight") or head.weight.device != device:
        head.weight = nn.Parameter(torch.empty(0, dtype=torch.uint8, device=device), requires_grad=False)
    head.weight.data = head.weight.new_empty(0)
    head.weight.weight_loader = our_loader(lambda *_: None)
