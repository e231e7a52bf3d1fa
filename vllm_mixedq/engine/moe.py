"""The method of a layer of routed experts, some or all of which are quantized."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from vllm_mixedq.engine.expert_geometry import ExpertGeometry
from vllm_mixedq.engine.expert_kernel import Group, activation_of, own_kernel
from vllm_mixedq.engine.expert_loading import ExpertLoader, Stack
from vllm_mixedq.engine.expert_slots import ExpertSlot, bias_parameter, deliveries
from vllm_mixedq.engine.kernel_choice import Request
from vllm_mixedq.engine.lifecycle import Expected, QuantizedMethod, slot_dtypes
from vllm_mixedq.errors import RecipeError
from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.experts import GroupedMatmul
from vllm_mixedq.kernels.race.case import Case
from vllm_mixedq.kernels.race.expert_case import ExpertsCase, ExpertWeights, GroupedCase
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.schemes.kernels import STOCK_KERNELS
from vllm_mixedq.schemes.schema import ceil_div

if TYPE_CHECKING:
    from vllm_mixedq.engine.build import ModelBuild

# vLLM's names for gate/up and down.
_PREFIXES = ("w13", "w2")

Piece = tuple[ShardPlan, Case | None, int]
"""A stack's first shard, one expert's case, and the number of experts."""


class MixedqMoEMethod(QuantizedMethod, FusedMoEMethodBase):
    moe_kernel: Any

    def __init__(self, build: "ModelBuild", plans: tuple[LayerPlan, ...], geometry: ExpertGeometry, moe: Any) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        self._begin(build, plans)
        self._geometry = geometry
        self.groups: list[list[Group]] = []
        """The stacks of gate/up and of down, unless one of vLLM's kernels holds the weights."""

    @property
    def supports_eplb(self) -> bool:
        """Load balancing moves experts between places, which must then be alike."""
        return all(len(plan.parts()) == 1 for plan in self.plans)

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size_per_partition: int, *rest: Any) -> Any:
        if super().maybe_roundup_sizes(hidden_size, intermediate_size_per_partition, *rest)[0] != hidden_size:
            backend = self.moe.moe_parallel_config.all2all_backend
            raise RecipeError(f"--all2all-backend {backend} cannot send rows of {hidden_size}. Use the default one.")
        return hidden_size, intermediate_size_per_partition

    def create_weights(self, layer: Any, params_dtype: torch.dtype, **_: Any) -> None:
        self._dtype = params_dtype
        self._adopt(layer)
        for half, geometry in enumerate((self._geometry.gate_up, self._geometry.down)):
            prefix, count, rows = _PREFIXES[half], len(self._geometry.experts), sum(map(len, geometry.rows))
            dtypes = slot_dtypes(self.plans[half], self._build.tensors, params_dtype)
            for leaf, dtype in ({"weight": torch.uint8} | dtypes).items():
                shape = (count, rows, len(geometry.cols)) if leaf == "weight" and leaf in dtypes else (0,)
                slot = self._add_slot(f"{prefix}_{leaf}", shape, dtype, self._receiver(half, leaf), ExpertSlot)
                # With this, vLLM turns a stack of scales the same way as its weights.
                slot.quant_method = "block"
            if self.moe.has_bias:
                layer.register_parameter(f"{prefix}_bias", bias_parameter(layer, (count, rows), params_dtype))

    def _receiver(self, half: int, leaf: str) -> Callable[..., bool]:
        def weight_loader(
            param: Tensor,
            loaded_weight: Tensor,
            weight_name: str = "",
            shard_id: str | None = None,
            expert_id: int | None = None,
            return_success: bool = False,
        ) -> bool:
            found = deliveries(self.layer, leaf, loaded_weight, shard_id, expert_id)
            for number, tensor, shard, is_cut in found:
                receive = lambda: self._loaders[half].receive(number, leaf, tensor, shard, is_cut)  # noqa: B023, E731
                self._take((half, number, leaf, shard), receive)
            return bool(found)

        weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]
        return weight_loader

    def expect_tensors(self) -> None:
        build, geometry = self._build, self._geometry
        self._loaders = [
            ExpertLoader(plan, its_geometry, geometry.experts, self._dtype, build.machine.target, build.places)
            for plan, its_geometry in zip(self.plans, (geometry.gate_up, geometry.down), strict=True)
        ]

    def assemble(self) -> bool:
        for loader in self._loaders:
            if self._build.is_dummy and not self.is_installed and not loader.stacks:
                loader.fill_with_dummy_weights()
        return all(loader.stacks for loader in self._loaders)

    def refuse_missing_tensor(self) -> None:
        for loader in self._loaders:
            loader.refuse_missing_tensor()

    def expected_cases(self) -> list[Expected]:
        pieces: list[Any] = [loader.expected_cases() for loader in self._loaders]
        is_uniform = all(len(plan.parts()) == 1 for plan in self.plans)
        whole = self._whole_request(pieces) if is_uniform else None
        expected = [
            Expected(self.plans[half], piece[0], *self._request(half, piece))
            for half in range(2)
            for piece in pieces[half]
        ]
        return expected + ([Expected(self.plans[0], pieces[0][0][0], *whole)] if whole else [])

    def needs(self) -> list[Request]:
        pieces = self._pieces()
        own = [self._request(half, piece) for half in range(2) for piece in pieces[half] if piece[1]]
        return [*own, *filter(None, [self._whole_request(pieces)])]

    def _pieces(self) -> list[list[Piece]]:
        return [list(map(_piece, loader.stacks)) for loader in self._loaders]

    def _request(self, half: int, piece: Piece) -> tuple[GroupedCase, str | None]:
        shard, case, count = piece
        assert case is not None
        # A stack sees its share of each token's choices.
        top_k = ceil_div(self.moe.experts_per_token * count, self.moe.num_experts)
        if self._build.device.type != "cuda":
            count = min(count, 2 * top_k)  # making up more would take longer than the race could win back
        pinned = None if shard.pinned_kernel in STOCK_KERNELS else shard.pinned_kernel
        return GroupedCase(case, count, top_k, is_down=bool(half)), pinned

    def _whole_request(self, pieces: Sequence[Sequence[Piece]]) -> Request | None:
        """vLLM's kernels run a whole layer, and only one whose experts are all alike."""
        pins = {shard.pinned_kernel for half in pieces for shard, _, _ in half}
        is_uniform = all(len(half) == 1 and half[0][1] for half in pieces) and len(pins) == 1
        is_plain = not self.moe.has_bias and all(plan.shards[0].hadamard_block == 1 for plan in self.plans)
        is_plain &= all(_takes_input_as_it_is(stack) for loader in self._loaders for stack in loader.stacks)
        if is_uniform and is_plain and self._build.machine.device.sm:
            gate_up, down = (self._request(half, pieces[half][0])[0] for half in range(2))
            return ExpertsCase(gate_up, down, activation_of(self.moe)), pins.pop()
        if stock := pins.intersection(STOCK_KERNELS):
            raise RecipeError(
                f"kernel '{stock.pop()}' cannot run {self.layer.layer_name}: vLLM's kernels need like experts with no "
                "bias, rotation or column order. Remove `kernel`."
            )
        return None

    def _stock_winner(self) -> tuple[Any, Any] | None:
        whole = self._whole_request(self._pieces())
        candidate = whole and self._build.kernels.choice(*whole).runner_of(1)
        return (whole[0], candidate) if whole and candidate and candidate.is_stock else None

    def settle_kernels(self) -> None:
        stock, plans = self._stock_winner(), []
        for half, (plan, loader) in enumerate(zip(self.plans, self._loaders, strict=True)):
            winners: dict[object, str] = {}
            for stack in loader.stacks:
                if stack.part.case is not None:
                    choice = self._build.kernels.choice(*self._request(half, _piece(stack)))
                    winners |= {shard.likeness: stock[1].kernel if stock else str(choice) for shard in stack.part.plans}
            shards = (replace(shard, kernel=winners.get(shard.likeness, shard.kernel)) for shard in plan.shards)
            plans.append(replace(plan, shards=tuple(shards)))
        self.plans = tuple(plans)

    def _install(self, owner: nn.Module) -> None:
        if stock := self._stock_winner():
            gate_up, down = (loader.stacks.pop().part.on(self._build.device) for loader in self._loaders)
            weights = ExpertWeights(gate_up.weight, down.weight, gate_up.input_scale, down.input_scale)  # type: ignore[arg-type]
            kernel = self._build.kernels.install_experts(self.layer, owner, *stock, weights)
        else:
            groups = [self._install_stacks(owner, half) for half in range(2)]
            self.groups = self.groups or groups
            kernel = self.moe_kernel or own_kernel(owner, *groups)
        if self.moe_kernel is None:
            self.moe_kernel, self.moe_quant_config = kernel, kernel.fused_experts.quant_config
            # Some of vLLM's code reads the number of experts off these.
            for prefix in _PREFIXES:
                if not (slot := getattr(owner, f"{prefix}_weight")).numel():
                    slot.data = slot.new_empty(len(self._geometry.experts), 0, 0)

    def _install_stacks(self, owner: nn.Module, half: int) -> list[Group]:
        groups: list[Group] = []
        count, stacks = len(self._geometry.experts), self._loaders[half].stacks
        while stacks:
            stack, suffix = stacks.pop(0), f"_part{len(groups)}"
            part, job, numbering = stack.part.on(self._build.device), None, None
            if (case := part.case) is not None:
                choice = self._build.kernels.choice(*self._request(half, _piece(stack)))
                turns = tuple(ops.Turn(candidate.kernel, candidate.config, limit) for limit, candidate in choice.turns)
                sizes = case.rows, case.cols, case.block
                job = ops.Multiplication(turns, case.weight, case.input, case.target, *sizes, case.batch_invariant)
            matmul = GroupedMatmul(part.weight, job, _PREFIXES[half], suffix)
            for name, tensor in matmul.tensors(part.weight, part.input_scale).items():
                owner.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))
            if len(stack.members) < count:
                places = torch.full((count,), -1, dtype=torch.int32, device=self._build.device)
                places[list(stack.members)] = torch.arange(len(stack.members), dtype=torch.int32, device=places.device)
                owner.register_buffer(numbering := f"{_PREFIXES[half]}_places{suffix}", places, persistent=False)
            groups.append(Group(matmul, stack.first, stack.first + part.rows, stack.members, numbering))
        return groups

    def get_fused_moe_quant_config(self, layer: nn.Module) -> Any:
        return self.moe_quant_config

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        if self._updates.failure:
            self._updates.require_whole()
        routing = topk_weights, topk_ids, layer.activation, layer.global_num_experts, layer.expert_map
        weights, shared = (layer.w13_weight, layer.w2_weight), (shared_experts, shared_experts_input)
        return self.moe_kernel.apply(x, *weights, *routing, layer.apply_router_weight_on_input, *shared)

    def dequantize_expert(self, half: int, number: int) -> Tensor:
        """Return the float32 weight of gate/up (0) or down (1), of this rank's expert `number`."""
        groups = sorted((group for group in self.groups[half] if number in group.members), key=lambda g: g.first)
        weights = (group.matmul.weight_of(self.layer, group.members.index(number)) for group in groups)
        return torch.cat([weight.float() if isinstance(weight, Tensor) else dequantize(weight) for weight in weights])


def _piece(stack: Stack) -> Piece:
    return stack.part.plans[0], stack.part.case, len(stack.members)


def _takes_input_as_it_is(stack: Stack) -> bool:
    weight = stack.part.weight
    return isinstance(weight, Tensor) or (weight.column_order is None and not weight.left_pad)
