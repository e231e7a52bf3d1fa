"""Pass a quantized module's tensors straight to its layer, where the model's own `load_weights` would spoil them.

A model may know an embedding only by its 16-bit name, reorder rows in a way that suits only some tensors, or read
experts only as stacks.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts

from vllm_mixedq.checkpoints import roles, vllm_models
from vllm_mixedq.checkpoints.layers import Layer
from vllm_mixedq.checkpoints.storage import Packing, Storage
from vllm_mixedq.engine.loading.expert_geometry import ExpertGeometry
from vllm_mixedq.engine.methods.build import ModelBuild
from vllm_mixedq.engine.methods.embedding import MixedqEmbeddingMethod
from vllm_mixedq.engine.methods.linear import MixedqLinearMethod
from vllm_mixedq.engine.methods.moe import MixedqMoEMethod
from vllm_mixedq.errors import UnsupportedError, printable
from vllm_mixedq.numerics import packing
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import WHOLE

Receivers = dict[str, Callable[[Tensor], object]]
"""What takes each tensor, by the tensor's name in the checkpoint."""


def is_misread_by_the_model(build: ModelBuild, plan: LayerPlan) -> bool:
    """Say whether the model would spoil a linear layer's tensors on their way to stock's method."""
    return any(
        shard.storage
        and _row_order(build, plan.layer, shard)
        and not vllm_models.survives_reordering(
            _config(build), shard.storage.weight, has_other_tensors=len(_leaves(build, plan.layer, shard)) > 2
        )
        for shard in plan.shards
    )


def are_misread_by_the_model(build: ModelBuild, plans: tuple[LayerPlan, ...], geometry: ExpertGeometry) -> bool:
    """Say the same of a layer's experts."""
    if geometry.interleaves_outputs:
        return True
    if plans[0].layer.is_stacked or _config(build).model_type not in vllm_models.READ_ALL_EXPERTS_ALIKE:
        return False
    return any(module.endswith(".experts") for module in build.tensors.modules)


def load_directly(build: ModelBuild, model: nn.Module) -> None:
    """Have the model's `load_weights` see none of the tensors that we pass on ourselves, at load or on a reload."""
    receivers: Receivers = {}
    for method in build.methods:
        if isinstance(method, MixedqEmbeddingMethod):
            receivers |= _table_receivers(build, method)
        elif isinstance(method, MixedqLinearMethod):
            receivers |= _reordering_receivers(build, method)
        elif isinstance(method, MixedqMoEMethod) and are_misread_by_the_model(build, method.plans, method.geometry):
            receivers |= _expert_receivers(build, method)
    if not receivers:
        return
    load_weights: Any = model.load_weights

    def load_the_rest(weights: Iterable[tuple[str, Tensor]], *arguments: Any, **options: Any) -> set[str] | None:
        filled: set[int] = set()

        def rest() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if name in receivers:
                    filled.add(id(receivers[name](tensor)))
                else:
                    yield name, tensor

        loaded = load_weights(rest(), *arguments, **options)
        return loaded and {*loaded, *(name for name, parameter in model.named_parameters() if id(parameter) in filled)}

    vars(model)["load_weights"] = load_the_rest


def _config(build: ModelBuild) -> Any:
    return build.kernels.config.model_config.hf_text_config


def _module(layer: Layer, shard: ShardPlan) -> str:
    return layer.names_on_disk(shard.shard)[0]


def _leaves(build: ModelBuild, layer: Layer, shard: ShardPlan) -> list[str]:
    return [leaf for leaf in build.tensors.modules.get(_module(layer, shard), ()) if leaf != "bias"]


def _stored_leaves(build: ModelBuild, layer: Layer, shard: ShardPlan) -> list[str]:
    """Return the tensors of a quantized shard that have, on disk, the names that its loader knows."""
    known = {name for spec in shard.storage.specs for name in spec.names} if shard.storage else set()
    return [leaf for leaf in _leaves(build, layer, shard) if leaf in known]


def _table_receivers(build: ModelBuild, method: MixedqEmbeddingMethod) -> Receivers:
    layer, (shard,) = method.plan.layer, method.plan.shards
    if shard.shard.stored_in or build.is_draft:
        return {}
    return {
        f"{_module(layer, shard)}.{leaf}": functools.partial(method.receive, leaf, shard_id=None)
        for leaf in _stored_leaves(build, layer, shard)
    }


def _row_order(build: ModelBuild, layer: Layer, shard: ShardPlan) -> list[int] | None:
    module = _module(layer, shard)
    if shard.storage is None or shard.storage.is_transposed or module not in build.tensors:
        return None
    if roles.protection_of(module):  # A vision tower has projections of the same names.
        return None
    rows = sum(one.rows or 0 for one in layer.shards if layer.names_on_disk(one)[0] == module)
    return vllm_models.row_order(_config(build), module, rows)


def _reordering_receivers(build: ModelBuild, method: MixedqLinearMethod) -> Receivers:
    layer, receivers = method.plan.layer, {}

    def receive(tensor: Tensor, *, shard: ShardPlan, shard_id: Any, leaf: str, order: list[int]) -> None:
        assert shard.storage is not None
        method.receive(leaf, _reordered(shard.storage, _module(layer, shard), leaf, tensor, order), shard_id)

    for shard, shard_id in zip(method.plan.shards, method.geometry.shard_ids, strict=True):
        if order := _row_order(build, layer, shard):
            is_whole = len({_module(layer, one) for one in method.plan.shards}) == 1
            for leaf in _stored_leaves(build, layer, shard):
                receivers[f"{_module(layer, shard)}.{leaf}"] = functools.partial(
                    receive, shard=shard, shard_id=None if is_whole else shard_id, leaf=leaf, order=order
                )
    return dict(receivers)


def _reordered(storage: Storage, module: str, leaf: str, tensor: Tensor, order: list[int]) -> Tensor:
    """Return one of a module's tensors as it would be if the weight's rows had been in this order."""
    role, height, rows = storage.role_of(leaf), storage.weight.block[0], torch.tensor(order, device=tensor.device)
    if role == "codes" or (role in ("scales", "zeros") and height == 1):
        if role != "zeros" or storage.packing is Packing.BYTES:
            return tensor[rows]
        bits = storage.weight.element.bits
        zeros = packing.unpack_stream(tensor.T, bits, len(order))[:, rows]
        stream = packing.pack_stream(torch.nn.functional.pad(zeros, (0, -len(order) % 32)), bits)
        return stream.contiguous().view(torch.int32)[:, : len(tensor)].T
    if role == "scales" and height != WHOLE:
        if vllm_models.tears_blocks(order, storage.weight):
            raise UnsupportedError(
                f"vLLM reorders the rows of {printable(module)} across the blocks of {name_of(storage.weight)}. "
                "Quantize the 16-bit model again, with a scale for each row of that layer, as in fp8_channel."
            )
        return tensor[rows[::height] // height]
    return tensor


def _expert_receivers(build: ModelBuild, method: MixedqMoEMethod) -> Receivers:
    receivers: Receivers = {}
    for prefix, plan in zip(("w13", "w2"), method.plans, strict=True):
        shard_ids = ("w1", "w3") if prefix == "w13" else ("w2",)
        for place, shard in enumerate(plan.shards):
            for leaf in _leaves(build, plan.layer, shard):
                receivers[f"{_module(plan.layer, shard)}.{leaf}"] = functools.partial(
                    _load_expert,
                    method.layer,
                    f"{prefix}_{leaf}",
                    shard_ids[place % len(shard_ids)],
                    shard.shard.expert,
                )
    if method.geometry.interleaves_outputs:
        experts = method.plans[0].shards[0].shard.name.rsplit(".", 2)[0]
        receivers[f"{experts}.gate_up_proj_bias"] = functools.partial(_load_interleaved_bias, method)
    return receivers


def _load_expert(layer: RoutedExperts, name: str, shard_id: str, expert: int | None, tensor: Tensor) -> None:
    placeholder = getattr(layer, name)
    placeholder.weight_loader(placeholder, tensor, shard_id=shard_id, expert_id=expert)


def _load_interleaved_bias(method: MixedqMoEMethod, tensor: Tensor) -> Tensor:
    """Fill the bias of gate and up, in that order, from one in which they alternate. Return the parameter."""
    inner, bias = method.geometry.inner, method.layer.w13_bias
    pairs = tensor[list(method.geometry.experts)].unflatten(1, (-1, 2))[:, inner.start : inner.stop]
    bias.data.copy_(pairs.mT.flatten(1))
    return bias
