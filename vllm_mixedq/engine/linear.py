"""The method of a linear layer that is quantized, on disk or as it runs."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase

from vllm_mixedq.engine.geometry import Geometry
from vllm_mixedq.engine.kernel_choice import Request
from vllm_mixedq.engine.lifecycle import Expected, QuantizedMethod, slot_dtypes
from vllm_mixedq.engine.loading import LayerLoader
from vllm_mixedq.engine.parts import Assembled, Part, assemble, expected_cases, install
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan

if TYPE_CHECKING:
    from vllm_mixedq.engine.build import ModelBuild


class MixedqLinearMethod(QuantizedMethod, LinearMethodBase):
    def __init__(self, build: "ModelBuild", plan: LayerPlan, geometry: Geometry) -> None:
        self._begin(build, (plan,))
        self.parts: list[Part] = []
        self._geometry = geometry

    @property
    def plan(self) -> LayerPlan:
        return self.plans[0]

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
        dtypes = slot_dtypes(self.plan, self._build.tensors, params_dtype)
        # LoRA and MLA look for a tensor called `weight`, whatever the format calls it.
        for leaf, dtype in ({"weight": torch.uint8} | dtypes).items():
            is_weight = leaf == "weight" and leaf in dtypes
            shape = (sum(output_partition_sizes), input_size_per_partition) if is_weight else (0,)
            slot = self._add_slot(leaf, shape, dtype, self._receiver(leaf))
            if is_weight:
                slot.output_dim, slot.input_dim = 0, 1

    def _receiver(self, leaf: str) -> Callable[..., None]:
        def weight_loader(param: Tensor, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
            self.receive(leaf, loaded_weight, loaded_shard_id)

        return weight_loader

    def receive(self, leaf: str, tensor: Tensor, shard_id: Any) -> None:
        self._take((leaf, shard_id), lambda: self._loader.receive(leaf, tensor, shard_id))

    def expect_tensors(self) -> None:
        self._loader = LayerLoader(self.plan, self._geometry, self._dtype, self._build.places)
        self._assembled: list[Assembled] = []

    def expected_cases(self) -> list[Expected]:
        cases = expected_cases(self.plan, self._geometry, self._dtype, self._build.machine.target)
        return [Expected(self.plan, shard, case, shard.pinned_kernel) for shard, case in cases]

    def assemble(self) -> bool:
        if not self._assembled:
            if self._build.is_dummy and not self.is_installed:
                self._loader.fill_with_dummy_weights()
            if self._loader.is_complete:
                self._assembled = assemble(self.plan, self._loader.finish(), self._dtype, self._build.machine.target)
        return bool(self._assembled)

    def refuse_missing_tensor(self) -> None:
        self._loader.finish()

    def needs(self) -> list[Request]:
        return [(part.case, part.plans[0].pinned_kernel) for part in self._assembled if part.case]

    def settle_kernels(self) -> None:
        shards: list[ShardPlan] = []
        for part in self._assembled:
            choice = part.case and self._build.kernels.choice(part.case, part.plans[0].pinned_kernel)
            shards += [replace(plan, kernel=str(choice or plan.kernel)) for plan in part.plans]
        self.plans = (replace(self.plan, shards=tuple(shards)),)

    def _install(self, owner: nn.Module) -> None:
        is_whole_layer = len(self._assembled) == 1 and not self._geometry.padding_rows
        parts: list[Part] = []
        while self._assembled:
            part = self._assembled.pop(0).on(self._build.device)
            parts.append(install(owner, part, self._build.kernels, parts, is_whole_layer))
        self.parts = self.parts or parts

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._updates.failure:
            self._updates.require_whole()
        padding = self._geometry.padding_rows
        if len(self.parts) == 1 and not padding:
            return self.parts[0].matmul(layer, x, bias)
        outputs = [matmul(layer, x, None if bias is None else bias[first:last]) for matmul, first, last in self.parts]
        return torch.cat([*outputs, x.new_zeros(*x.shape[:-1], padding)], dim=-1)

    def dequantize_weight(self, layer: nn.Module) -> Tensor:
        """Return the float32 `[N, K]` weight that this rank multiplies by."""
        weights = (part.matmul.weight_of(layer) for part in self.parts)
        return torch.cat([weight.float() if isinstance(weight, Tensor) else dequantize(weight) for weight in weights])
