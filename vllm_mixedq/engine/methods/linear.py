"""The method of a linear layer that is quantized, in the checkpoint or at load."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase

from vllm_mixedq.engine.kernels.selector import KernelRequest
from vllm_mixedq.engine.loading.geometry import Geometry
from vllm_mixedq.engine.loading.linear import LayerLoader
from vllm_mixedq.engine.loading.mixes import Mix, PartChoices, PlacedPart, choose_for_parts, find_mix
from vllm_mixedq.engine.loading.parts import JoinedShards, assemble, expected_cases, takes_bias
from vllm_mixedq.engine.methods.base import (
    ExpectedGemm,
    Placeholder,
    QuantizedMethod,
    WeightPlaceholder,
    our_loader,
    placeholder_dtypes,
)
from vllm_mixedq.kernels.autotune.mixed_case import MixedPart
from vllm_mixedq.kernels.layers.packed_weight import LinearWeight, PackedWeight
from vllm_mixedq.kernels.layers.split_linear import SplitLinear
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan

if TYPE_CHECKING:
    from vllm_mixedq.engine.methods.build import ModelBuild


class MixedqLinearMethod(QuantizedMethod, LinearMethodBase):
    """Loads a linear layer into packed weights, which become its children `part0`, `part1` and so on."""

    def __init__(self, build: "ModelBuild", plan: LayerPlan, geometry: Geometry) -> None:
        self._begin(build, (plan,))
        self._part_names: list[str] = []
        self.geometry = geometry
        self.split: SplitLinear | None = None
        """What joins the parts' outputs, unless one part gives them all."""

    @property
    def plan(self) -> LayerPlan:
        return self.plans[0]

    @property
    def parts(self) -> list[LinearWeight]:
        """The layer's weights in the order of its outputs: one, unless its shards cannot be joined."""
        return [] if self.layer is None else self._parts_of(self.layer)

    def _parts_of(self, layer: nn.Module) -> list[LinearWeight]:
        # Only the layer refers to them, so that they are freed if the model drops it.
        modules: dict[str, Any] = layer._modules
        return [modules[name] for name in self._part_names]

    @property
    def kernel(self) -> Any:
        """vLLM's kernel object, if one runs the layer alone. vLLM's warm-up and some models look for it here."""
        parts = self.parts
        return getattr(parts[0], "vllm_kernel", None) if len(parts) == 1 else None

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **_: Any,
    ) -> None:
        self._dtype = params_dtype
        self._adopt(layer)
        dtypes = placeholder_dtypes(self.plan, self._build.tensors, params_dtype)
        # LoRA and MLA look for a tensor called `weight`, whatever the format calls it.
        for leaf, dtype in ({"weight": torch.uint8} | dtypes).items():
            is_weight = leaf == "weight" and leaf in dtypes
            shape = (sum(output_partition_sizes), input_size_per_partition) if is_weight else (0,)
            kind = WeightPlaceholder if leaf == "weight" else Placeholder
            placeholder = self._add_placeholder(kind, leaf, shape=shape, dtype=dtype, loader=self._receiver(leaf))
            placeholder.layer_name = self.plan.layer.name
            if is_weight:
                placeholder.output_dim, placeholder.input_dim = 0, 1

    def _receiver(self, leaf: str) -> Callable[..., None]:
        @our_loader
        def weight_loader(param: Tensor, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
            self.receive(leaf, loaded_weight, loaded_shard_id)

        return weight_loader

    def receive(self, leaf: str, tensor: Tensor, shard_id: Any) -> None:
        self._load_or_reload((leaf, shard_id), lambda: self._loader.receive(leaf, tensor, shard_id))

    def expect_tensors(self) -> None:
        self._loader = LayerLoader(self.plan, self.geometry, self._dtype, self._build.load_devices)
        self._assembled: list[JoinedShards] = []

    def expected_cases(self) -> list[ExpectedGemm]:
        cases = expected_cases(
            self.plan, self.geometry, self._dtype, self._build.machine.target, has_bias=takes_bias(self.layer)
        )
        alone = [ExpectedGemm(self.plan, shard, case, pinned_kernel=shard.pinned_kernel) for shard, case, _ in cases]
        mix = self._mix_of([PlacedPart(MixedPart(case, first_row), shard) for shard, case, first_row in cases])
        return [alone[mix.indices[0]]._replace(case=mix.case), *alone] if mix else alone

    def _mix_of(self, parts: Sequence[PlacedPart | None]) -> Mix | None:
        rows = sum(map(len, self.geometry.rows)) + self.geometry.padding_rows
        return find_mix(parts, self._build.kernels, rows=rows)

    def _loaded_mix(self) -> Mix | None:
        starts = itertools.accumulate((part.rows for part in self._assembled), initial=0)
        return self._mix_of(
            [
                PlacedPart(MixedPart(part.case, first_row), part.plans[0], part.is_reordered) if part.case else None
                for part, first_row in zip(self._assembled, starts, strict=False)
            ]
        )

    def _part_requests(self) -> list[KernelRequest | None]:
        return [(part.case, part.plans[0].pinned_kernel) if part.case else None for part in self._assembled]

    def _part_choices(self) -> PartChoices:
        return choose_for_parts(self._part_requests(), self._loaded_mix(), self._build.kernels)

    def assemble(self) -> bool:
        if not self._assembled:
            if self._build.is_dummy and not self.is_installed:
                self._loader.fill_with_dummy_weights()
            if self._loader.is_complete:
                shards, target = self._loader.finish(), self._build.machine.target
                self._assembled = assemble(self.plan, shards, self._dtype, target, has_bias=takes_bias(self.layer))
        return bool(self._assembled)

    def refuse_missing_tensor(self) -> None:
        self._loader.finish()

    def kernel_requests(self) -> list[KernelRequest]:
        mix = self._loaded_mix()
        return [request for request in (mix and mix.request, *self._part_requests()) if request]

    def record_kernel_choices(self) -> None:
        choices, together = self._part_choices()
        shards: list[ShardPlan] = []
        for part, choice in zip(self._assembled, choices, strict=True):
            shards += [replace(plan, kernel=str(choice or plan.kernel)) for plan in part.plans]
        self.plans = (replace(self.plan, shards=tuple(shards)),)
        if together:
            self._build.in_one_launch.add(self.plan.layer.name)

    def _install(self, owner: nn.Module) -> None:
        choices, together = self._part_choices()
        names = [f"part{index}" for index in range(len(choices))]
        is_whole_layer = len(names) == 1 and not self.geometry.padding_rows
        for name, choice in zip(names, choices, strict=True):
            shards = self._assembled.pop(0).on(self._build.device)
            part: LinearWeight
            if isinstance(shards.weight, Tensor):
                part = PackedWeight(shards.weight)
            else:
                assert shards.case is not None and choice is not None
                part = self._build.kernels.pack(
                    shards.case, choice, shards.weight, shards.input_scale, fuse_into=owner if is_whole_layer else None
                )
            owner.add_module(name, part)
        if not self._part_names:
            self._part_names = names
            if not is_whole_layer:
                self.split = SplitLinear(self._parts_of(owner), together, self.geometry.padding_rows)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._reloads.failure:
            self._reloads.require_whole()
        if self.split is None:
            return layer._modules["part0"].multiply(x, bias)  # type: ignore[union-attr, operator]
        return self.split.multiply(self._parts_of(layer), x, bias)

    def dequantize_weight(self, layer: nn.Module) -> Tensor:
        """Return the float32 `[N, K]` weight that this rank multiplies by."""
        return torch.cat([part.dequantize() for part in self._parts_of(layer)])
