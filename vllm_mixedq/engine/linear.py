"""The method of a layer that is quantized, on disk or as it runs."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase

from vllm_mixedq.engine.geometry import Geometry
from vllm_mixedq.engine.loading import LayerLoader, refuse_reload, slots_of
from vllm_mixedq.engine.parts import Assembled, Part, assemble, expected_cases, install
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.kernels.race.case import Case
from vllm_mixedq.numerics.stored import DTYPE_NAMES
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan

if TYPE_CHECKING:
    from vllm_mixedq.engine.build import ModelBuild

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class MixedqLinearMethod(LinearMethodBase):
    """Until loading ends, the layer's parameters hold nothing: they only give vLLM names to deliver to."""

    def __init__(self, build: "ModelBuild", plan: LayerPlan, geometry: Geometry) -> None:
        self.plan = plan
        self.parts: list[Part] = []
        self._assembled: list[Assembled] = []
        self._build = build
        self._geometry = geometry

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
        self._loader = LayerLoader(self.plan, self._geometry, params_dtype, self._build.device)
        self._slot_dtypes: dict[str, torch.dtype] = {}
        for shard in self.plan.shards:
            on_disk = self._build.tensors.modules.get(self.plan.layer.names_on_disk(shard.shard)[0], {})
            for leaf in (name for slot in slots_of(shard) for name in slot.names):
                # vLLM warns of every tensor whose dtype is not its parameter's.
                dtype = _DTYPES.get(on_disk[leaf].dtype) if leaf in on_disk else None
                self._slot_dtypes[leaf] = dtype or params_dtype
        for leaf, dtype in self._slot_dtypes.items():
            # An empty parameter is exempt from vLLM's check for missing tensors, which knows nothing of shards.
            shape = (sum(output_partition_sizes), input_size_per_partition) if leaf == "weight" else (0,)
            slot: Any = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
            slot.weight_loader = self._receiver(leaf)
            if leaf == "weight":
                slot.output_dim, slot.input_dim = 0, 1
            layer.register_parameter(leaf, slot)

    def _receiver(self, leaf: str) -> Callable[..., None]:
        def weight_loader(param: Tensor, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
            self._build.before_first_tensor()
            self._loader.receive(leaf, loaded_weight, loaded_shard_id)

        return weight_loader

    def expected_cases(self) -> list[tuple[ShardPlan, Case]]:
        """Return each quantized part's first shard and case, from the plan alone."""
        return expected_cases(self.plan, self._geometry, self._dtype, self._build.machine.target)

    def assemble(self) -> bool:
        """Join the shards if they have all come."""
        if not self._assembled:
            if self._build.is_dummy:
                self._loader.fill_with_dummy_weights()
            if self._loader.is_complete:
                self._assembled = assemble(self._loader.finish(), self._dtype, self._build.machine.target)
        return bool(self._assembled)

    def needs(self) -> list[tuple[Case, str | None]]:
        return [(part.case, part.plans[0].pinned_kernel) for part in self._assembled if part.case]

    def settle_kernels(self) -> LayerPlan:
        """Return the plan, with the kernels that won in place of those that were expected."""
        shards: list[ShardPlan] = []
        for part in self._assembled:
            choice = part.case and self._build.kernels.choice(part.case, part.plans[0].pinned_kernel)
            shards += [replace(plan, kernel=str(choice or plan.kernel)) for plan in part.plans]
        self.plan = replace(self.plan, shards=tuple(shards))
        return self.plan

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if self.parts:
            return
        self._build.after_last_tensor()
        if not self.assemble():
            self._refuse_another_loader(layer)
            self._loader.finish()
        for leaf in self._slot_dtypes:
            delattr(layer, leaf)
        is_whole_layer = len(self._assembled) == 1 and not self._geometry.padding_rows
        while self._assembled:
            self.parts.append(install(layer, self._assembled.pop(0), self._build.kernels, self.parts, is_whole_layer))
        for name, parameter in layer.named_parameters():
            if name != "bias":
                parameter.weight_loader = refuse_reload  # type: ignore[attr-defined]

    def _refuse_another_loader(self, layer: nn.Module) -> None:
        """Mamba replaces a parameter's loader when the TP size does not divide its groups."""
        if any(getattr(layer, leaf).weight_loader.__module__ != __name__ for leaf in self._slot_dtypes):
            leaf = self.plan.layer.name.rpartition(".")[2]
            raise UnsupportedError(
                f"the model shards {self.plan.layer.name} in a way of its own, which mixedq cannot quantize. "
                f"Use another TP size, or with a 16-bit checkpoint, add `ignore: [{leaf}]` to the recipe."
            )

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        padding = self._geometry.padding_rows
        if len(self.parts) == 1 and not padding:
            return self.parts[0].matmul(layer, x, bias)
        outputs = [matmul(layer, x, None if bias is None else bias[first:last]) for matmul, first, last in self.parts]
        return torch.cat([*outputs, x.new_zeros(*x.shape[:-1], padding)], dim=-1)

    def dequantize_weight(self, layer: nn.Module) -> Tensor:
        """Return the float32 `[N, K]` weight that this rank multiplies by."""
        weights = (part.matmul.weight_of(layer) for part in self.parts)
        return torch.cat([weight.float() if isinstance(weight, Tensor) else dequantize(weight) for weight in weights])

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        raise UnsupportedError(
            f"{self.plan.layer.name} shares its weight with the embedding, and mixedq does not quantize a tied "
            "output head. Remove the rule that names it."
        )
