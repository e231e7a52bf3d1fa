"""The methods of embeddings and output heads, and what tying the two means when either is quantized."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from vllm_mixedq.engine.build import ModelBuild
from vllm_mixedq.engine.geometry import Geometry, geometry_of
from vllm_mixedq.engine.lifecycle import is_left_out
from vllm_mixedq.engine.linear import MixedqLinearMethod
from vllm_mixedq.engine.unquantized import Checked
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.kernels.lookup import rows_of
from vllm_mixedq.kernels.matmul import Matmul
from vllm_mixedq.recipes.plans import LayerPlan


class _Vocabulary:
    _build: ModelBuild

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        # The head runs outside compiled and captured graphs, so this is checked at every step.
        self._build.updates.require_whole()
        return super().apply(layer, x, bias)  # type: ignore[misc]

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        _tie(self._build, layer, embed_tokens)
        return layer


class Mixedq16BitEmbeddingMethod(_Vocabulary, Checked, UnquantizedEmbeddingMethod):
    pass


class MixedqEmbeddingMethod(_Vocabulary, MixedqLinearMethod):
    is_offloaded = False

    def __init__(self, build: ModelBuild, plan: LayerPlan, geometry: Geometry) -> None:
        super().__init__(build, plan, geometry)
        self.tied_head: MixedqEmbeddingMethod | None = None
        """A head that makes a copy of its own from this layer's tensors."""

    def receive(self, leaf: str, tensor: Tensor, shard_id: Any) -> None:
        super().receive(leaf, tensor, shard_id)
        if self.tied_head is not None:
            self.tied_head.receive(leaf, tensor, shard_id)

    def embedding(self, layer: nn.Module, input_: Tensor) -> Tensor:
        matmul = self.parts[0].matmul
        if isinstance(matmul, Matmul):
            return rows_of(matmul, layer, input_).to(self._dtype)
        return nn.functional.embedding(input_, matmul.weight_of(layer))


class SharedHeadMethod(QuantizeMethodBase):
    """A head that multiplies by its embedding's own quantized weight."""

    def __init__(self, build: ModelBuild, plan: LayerPlan, embedding: Any) -> None:
        self.plans = (plan,)
        self._embedding = embedding
        self._build = build

    def create_weights(self, layer: nn.Module, *_: Any, **__: Any) -> None:
        """It has none."""

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if not is_left_out(layer):
            _ignore_own_tensors(layer, self._build.device)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._embedding.quant_method.apply(self._embedding, x, bias)


def _tie(build: ModelBuild, head: Any, embedding: Any) -> None:
    """One copy serves both if the recipe gives them one scheme. Otherwise each gets what it asks for."""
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
        source, _ = build.plan(embedding, its_name)
        plan, _ = build.plan(head, name, stored_in=source.layer.shards[0].name)
        if not (source.is_untouched_16_bit and plan.is_untouched_16_bit):
            _tie_quantized(build, head, plan, embedding, source)
            return
    head.weight = embedding.weight
    build.tied.add(name)


def _tie_quantized(build: ModelBuild, head: Any, plan: LayerPlan, embedding: Any, source: LayerPlan) -> None:
    (asked,), (held,) = plan.shards, source.shards
    first, second = ((s.weight, s.hadamard_block, s.rounding, s.pinned_kernel) for s in (asked, held))
    if first == second and held.weight is not None:
        source = replace(source, shards=(replace(held, input=asked.input),))
        plan = replace(plan, shards=(replace(asked, kernel=held.kernel),))
        build.tied.add(plan.layer.name)
        _replace_method(build, head, SharedHeadMethod(build, plan, embedding))
    else:
        _replace_method(build, head, MixedqEmbeddingMethod(build, plan, geometry_of(head, build.tp_size)))
        if held.weight is not None:
            build.notes.append(
                f"{plan.layer.name} is tied to {source.layer.name}, but the recipe gives them different schemes, "
                "so each holds a copy. Name both in one rule, and they share it."
            )
    _replace_method(build, embedding, MixedqEmbeddingMethod(build, source, geometry_of(embedding, build.tp_size)))
    if isinstance(head.quant_method, MixedqEmbeddingMethod):
        embedding.quant_method.tied_head = head.quant_method
    _ignore_own_tensors(head, torch.device("meta"))


def _replace_method(build: ModelBuild, layer: Any, method: Any) -> None:
    if layer.quant_method in build.methods:
        build.methods.remove(layer.quant_method)
    for name in layer._parameters.keys() - {"bias"}:
        delattr(layer, name)
    layer.quant_method, layer.use_fused_embedding, layer._skip_layerwise_reload = method, False, True
    build.plans[method.plans[0].layer.name] = method.plans[0]
    sizes = layer.input_size_per_partition, layer.output_partition_sizes, layer.input_size, layer.output_size
    method.create_weights(layer, *sizes, layer.params_dtype)


def _ignore_own_tensors(head: Any, device: torch.device) -> None:
    """Trainers send a tied head's weight as well as the embedding's."""
    if not hasattr(head, "weight") or head.weight.device != device:
        head.weight = nn.Parameter(torch.empty(0, dtype=torch.uint8, device=device), requires_grad=False)
    head.weight.data = head.weight.new_empty(0)
    head.weight.weight_loader = lambda *_: None
