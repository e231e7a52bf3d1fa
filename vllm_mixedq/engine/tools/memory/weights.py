"""The weights that the fullest rank holds, under tensor and expert parallelism."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_mixedq.checkpoints.roles import LayerKind, protection_of
from vllm_mixedq.engine.loading.geometry import geometry_of
from vllm_mixedq.engine.methods.build import ModelBuild
from vllm_mixedq.engine.methods.handover import plans_of
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.schemes.schema import ceil_div, size_in_bytes

LEAST_BITS = 2.25
"""The smallest schemes of the planner's default menu take a little less, with their scales."""


class Part(NamedTuple):
    """Shards of a layer that are stored and served alike."""

    module: nn.Module
    plan: LayerPlan
    shards: tuple[ShardPlan, ...]
    held: tuple[ShardPlan, ...]
    """Those on the fullest rank, which under expert parallelism has only some experts."""
    bytes: int
    is_tied: bool


class Weights:
    """The parameters of a model that was built on the meta device. Sizes are for the fullest rank."""

    def __init__(self, model: nn.Module, build: ModelBuild) -> None:
        self.model, self.tp, self.is_expert_parallel = model, build.tp_size or 1, build.is_expert_parallel
        self.parts: list[Part] = []
        self.other_bytes = 0
        """The parameters that are in no part: norms, biases and the like."""
        rank = self._fullest_rank()
        seen: set[int] = set()
        for module in model.modules():
            own = {name: p for name, p in module.named_parameters(recurse=False) if id(p) not in seen}
            seen.update(map(id, own.values()))
            has_own_weight = any(name.endswith("weight") for name in own)
            for plan in plans_of(module):
                is_tied = plan.layer.name in build.tied or (plan.is_untouched_16_bit and not has_own_weight)
                for shards in plan.parts():
                    held = self._held(module, shards, rank)
                    size = plan.bytes_of(held) or 0 if held and not is_tied else 0
                    self.parts.append(Part(module, plan, shards, held, size, is_tied))
                own = {name: parameter for name, parameter in own.items() if name.endswith("bias")}
            self.other_bytes += sum(int(p.nbytes * self._share(module, name)) for name, p in own.items())
        self.total_bytes = self.other_bytes + sum(part.bytes for part in self.parts)

    def share_of(self, name: str) -> float | None:
        """Return the part of a checkpoint module's weight that a rank holds, or None if the model has no such layer."""
        return self._shares.get(name.removesuffix(".weight"))

    def bytes_at(self, bits: float) -> int:
        """Return the total if each weight that a plan may change took `bits`, or its stored bits if those are fewer."""
        counts, fixed_bytes = self._plannable
        return fixed_bytes + int(sum(count * min(bits, most) for most, count in counts.items()) / 8)

    def bits_within(self, size: int) -> float:
        """Return the mean bits of the weights that a plan may change, in the largest plan of at most this size."""
        counts, fixed_bytes = self._plannable
        return 8 * max(0, min(size, self.bytes_at(16)) - fixed_bytes) / counts.total() if counts else 0.0

    @functools.cached_property
    def _plannable(self) -> tuple[Counter[float], int]:
        """The weights that a plan may change, counted by their stored bits, and the bytes of all the rest."""
        counts, fixed_bytes = Counter[float](), self.other_bytes
        for part in self.parts:
            if not part.bytes or not _can_be_planned(part):
                fixed_bytes += part.bytes
                continue
            cols = part.plan.layer.local_cols or 0
            for rows, count in Counter(plan.shard.local_rows for plan in part.held).items():
                if rows:
                    counts[8 * size_in_bytes(part.shards[0].stored, rows, cols) / (rows * cols)] += count * rows * cols
        return counts, fixed_bytes

    @functools.cached_property
    def _shares(self) -> dict[str, float]:
        shares = {}
        for path, module in self.model.named_modules():
            if isinstance(module, LinearBase | VocabParallelEmbedding):
                shares[path] = self._share(module, "weight")
            for plan in plans_of(module):
                shares |= dict(self._shares_in(module, plan))
        return shares

    def _shares_in(self, module: nn.Module, plan: LayerPlan) -> Iterator[tuple[str, float]]:
        layer = plan.layer
        scale = (layer.local_cols or 1) / (layer.cols or 1)
        if isinstance(module, RoutedExperts) and self.is_expert_parallel:
            scale *= self._share(module, "weight")
        whole = sum(s.local_rows or 0 for s in layer.shards) / sum(s.rows or 0 for s in layer.shards) * scale
        yield from zip((layer.name, *layer.fused_names), itertools.repeat(whole))
        for shard in layer.shards:
            yield from zip(shard.names, itertools.repeat((shard.local_rows or 0) / (shard.rows or 1) * scale))
            if layer.is_experts and shard.stored_in:
                yield shard.stored_in, whole

    def _fullest_rank(self) -> int:
        """Return the rank with the most bytes of experts, which a recipe can give different schemes."""
        if not self.is_expert_parallel:
            return 0
        layers = [module for module in self.model.modules() if isinstance(module, RoutedExperts)]
        parts = [(module, plan, shards) for module in layers for plan in plans_of(module) for shards in plan.parts()]

        def size(rank: int) -> int:
            held = ((plan, self._held(module, shards, rank)) for module, plan, shards in parts)
            return sum(plan.bytes_of(shards) or 0 for plan, shards in held if shards)

        return max(range(self.tp), key=size)

    def _held(self, module: nn.Module, shards: tuple[ShardPlan, ...], rank: int) -> tuple[ShardPlan, ...]:
        if not (self.is_expert_parallel and isinstance(module, RoutedExperts)):
            return shards
        # vLLM gives each rank a run of experts, and the first ranks one more if they do not divide.
        each, extra = divmod(module.moe_config.num_logical_experts, self.tp)
        own = range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))
        return tuple(plan for plan in shards if plan.shard.expert in own)

    def _share(self, module: nn.Module, parameter_name: str) -> float:
        """Return the part of a 16-bit parameter that one rank holds."""
        if isinstance(module, RoutedExperts):
            if self.is_expert_parallel:
                num_experts = module.moe_config.num_logical_experts
                return ceil_div(num_experts, self.tp) / num_experts
            return 1 / self.tp if parameter_name.startswith("w13") or parameter_name == "w2_weight" else 1.0
        if not isinstance(module, LinearBase | VocabParallelEmbedding):
            return 1.0
        geometry = geometry_of(module, self.tp)
        rows = (sum(map(len, geometry.rows)) + geometry.padding_rows) / module.output_size
        return rows if parameter_name == "bias" else rows * len(geometry.cols) / geometry.cols.total


def _can_be_planned(part: Part) -> bool:
    """Say whether the planner chooses the part's scheme: no rule locks it, and it is no router, tower or the like."""
    first = part.shards[0]
    protection = protection_of(*first.shard.names, kind=part.plan.layer.kind)
    if protection is not None and protection.kind not in (LayerKind.EMBEDDING, LayerKind.HEAD):
        return False
    return not first.stock_only and not any(plan.rule for plan in part.shards)
