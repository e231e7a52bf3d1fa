"""The method of a layer of routed experts, some or all of which are quantized."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from vllm_mixedq.engine.kernels.selector import KernelRequest, op_spec
from vllm_mixedq.engine.kernels.stock.monolithic import apply_monolithic
from vllm_mixedq.engine.kernels.stock.refined import refined_case
from vllm_mixedq.engine.loading.expert_geometry import ExpertGeometry
from vllm_mixedq.engine.loading.mixes import Mix, PartChoices, PlacedPart, choose_for_parts, find_mix
from vllm_mixedq.engine.loading.moe import ExpertLoader, LoadedStack, StackCase
from vllm_mixedq.engine.methods.base import ExpectedGemm, QuantizedMethod, our_loader, placeholder_dtypes
from vllm_mixedq.engine.methods.moe_balancing import keep_shared_scales_out_of_balancing
from vllm_mixedq.engine.methods.moe_kernel import activation_of, own_kernel
from vllm_mixedq.engine.methods.moe_params import ExpertPlaceholder, ExpertTensor, bias_parameter, expert_tensors
from vllm_mixedq.errors import RecipeError
from vllm_mixedq.kernels.autotune.candidates import Candidate
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, ExpertWeights, GroupedCase
from vllm_mixedq.kernels.autotune.mixed_case import MixedPart
from vllm_mixedq.kernels.layers.split_experts import ExpertStack, SplitExperts
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.schemes.kernel_support import STOCK_KERNELS
from vllm_mixedq.schemes.schema import ceil_div

if TYPE_CHECKING:
    from vllm_mixedq.engine.methods.build import ModelBuild

# vLLM's names for an expert's two projections, gate/up and down. A `projection` below is an index of these.
_PREFIXES = ("w13", "w2")


class MixedqMoEMethod(QuantizedMethod, FusedMoEMethodBase):
    """Loads routed experts into packed stacks for our kernels, or into the layout of one of vLLM's MoE kernels."""

    moe_kernel: Any

    def __init__(
        self, build: "ModelBuild", plans: tuple[LayerPlan, ...], geometry: ExpertGeometry, moe: FusedMoEConfig
    ) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        self._begin(build, plans)
        self.geometry = geometry
        self.projections: list[SplitExperts] = []
        """The stacks of gate/up and of down, unless one of vLLM's kernels holds the weights."""

    @property
    def supports_eplb(self) -> bool:
        """Whether all experts have one scheme, which load balancing needs in order to swap them."""
        return all(len(plan.parts()) == 1 for plan in self.plans)

    def maybe_roundup_sizes(
        self,
        hidden_size: int,
        intermediate_size_per_partition: int,
        act_dtype: torch.dtype,
        moe_parallel_config: FusedMoEParallelConfig,
    ) -> tuple[int, int]:
        rounded_hidden_size, _ = super().maybe_roundup_sizes(
            hidden_size, intermediate_size_per_partition, act_dtype, moe_parallel_config
        )
        if rounded_hidden_size != hidden_size:
            backend = self.moe.moe_parallel_config.all2all_backend
            raise RecipeError(f"--all2all-backend {backend} cannot send rows of {hidden_size}. Use the default one.")
        return hidden_size, intermediate_size_per_partition

    def create_weights(self, layer: RoutedExperts, params_dtype: torch.dtype, **_: Any) -> None:  # type: ignore[override]
        self._dtype = params_dtype
        self._adopt(layer)
        for projection, geometry in enumerate((self.geometry.gate_up, self.geometry.down)):
            prefix, count, rows = _PREFIXES[projection], len(self.geometry.experts), sum(map(len, geometry.rows))
            dtypes = placeholder_dtypes(self.plans[projection], self._build.tensors, params_dtype)
            for leaf, dtype in ({"weight": torch.uint8} | dtypes).items():
                shape = (count, rows, len(geometry.cols)) if leaf == "weight" and leaf in dtypes else (0,)
                placeholder = self._add_placeholder(
                    ExpertPlaceholder,
                    f"{prefix}_{leaf}",
                    shape=shape,
                    dtype=dtype,
                    loader=self._receiver(projection, leaf),
                )
                # With this, vLLM transposes a stack of scales the same way as its weights.
                placeholder.quant_method = "block"
            if self.moe.has_bias:
                layer.register_parameter(f"{prefix}_bias", bias_parameter(layer, (count, rows), params_dtype))

    def _receiver(self, projection: int, leaf: str) -> Callable[..., bool]:
        @our_loader
        def weight_loader(
            param: Tensor,
            loaded_weight: Tensor,
            weight_name: str = "",
            shard_id: str | None = None,
            expert_id: int | None = None,
            return_success: bool = False,
        ) -> bool:
            found = expert_tensors(self.layer, leaf, loaded_weight, shard_id=shard_id, expert_id=expert_id)
            if not found:
                self._loaders[projection].note_absent_expert(leaf, loaded_weight)
            for one in found:
                key = projection, one.number, leaf, one.shard_id
                self._load_or_reload(key, functools.partial(self._receive, projection, leaf, one))
            return bool(found)

        weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]
        return weight_loader

    def _receive(self, projection: int, leaf: str, one: ExpertTensor) -> None:
        self._loaders[projection].receive(one.number, leaf, one.tensor, one.shard_id, is_tp_slice=one.is_tp_slice)

    def expect_tensors(self) -> None:
        build, geometry = self._build, self.geometry
        self._loaders = [
            ExpertLoader(plan, its_geometry, geometry.experts, self._dtype, build.machine.target, build.load_devices)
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

    def expected_cases(self) -> list[ExpectedGemm]:
        cases = [loader.expected_cases() for loader in self._loaders]
        is_uniform = all(len(plan.parts()) == 1 for plan in self.plans)
        whole = self._whole_layer_request(cases) if is_uniform else None
        requests: list[tuple[LayerPlan, ShardPlan, KernelRequest]] = [
            (plan, cases[projection][mix.indices[0]].first_shard, mix.request)
            for projection, plan in enumerate(self.plans)
            if (mix := self._mix_of(projection, cases[projection]))
        ]
        requests += [
            (plan, stack.first_shard, self._stack_request(projection, stack))
            for projection, plan in enumerate(self.plans)
            for stack in cases[projection]
        ]
        if whole:
            requests.append((self.plans[0], cases[0][0].first_shard, whole))
        return [ExpectedGemm(plan, shard, case, pinned_kernel=pinned) for plan, shard, (case, pinned) in requests]

    def kernel_requests(self) -> list[KernelRequest]:
        cases = self._loaded_cases()
        own = [
            self._stack_request(projection, stack)
            for projection in range(2)
            for stack in cases[projection]
            if stack.case
        ]
        whole = self._whole_layer_request(cases)
        mixes = [mix.request for projection in range(2) if (mix := self._mix_of(projection, cases[projection]))]
        return [*mixes, *own, whole] if whole else [*mixes, *own]

    def _loaded_cases(self) -> list[list[StackCase]]:
        return [[stack.stack_case for stack in loader.stacks] for loader in self._loaders]

    def _stack_request(self, projection: int, stack: StackCase) -> tuple[GroupedCase, str | None]:
        """Return the request for one of our kernels to run a quantized stack."""
        assert stack.case is not None
        pinned = stack.first_shard.pinned_kernel
        # A planned model has stacks of every size. Rounding up to a power of two leaves few of them to be tried.
        count = min(1 << (len(stack.members) - 1).bit_length(), len(self.geometry.experts))
        # A stack sees its share of each token's choices.
        top_k = ceil_div(self.moe.experts_per_token * count, self.moe.num_experts)
        if self._build.device.type != "cuda":
            count = min(count, 2 * top_k)  # generating more test experts would take longer than autotuning saves
        case = GroupedCase(replace(stack.case, has_bias=self.moe.has_bias), count, top_k, is_down=bool(projection))
        return case, None if pinned in STOCK_KERNELS else pinned

    def _mix_of(self, projection: int, stacks: Sequence[StackCase]) -> Mix | None:
        def placed(stack: StackCase) -> PlacedPart:
            part = MixedPart(self._stack_request(projection, stack)[0], stack.first_row, stack.members)
            return PlacedPart(part, stack.first_shard, stack.is_reordered)

        count, geometry = len(self.geometry.experts), (self.geometry.gate_up, self.geometry.down)[projection]
        return find_mix(
            [placed(stack) if stack.case else None for stack in stacks],
            self._build.kernels,
            rows=sum(map(len, geometry.rows)),
            num_experts=count,
            top_k=ceil_div(self.moe.experts_per_token * count, self.moe.num_experts),
        )

    def _stack_choices(self, projection: int) -> PartChoices:
        stacks = self._loaded_cases()[projection]
        requests = [self._stack_request(projection, stack) if stack.case else None for stack in stacks]
        return choose_for_parts(requests, self._mix_of(projection, stacks), self._build.kernels)

    def _whole_layer_request(self, cases: Sequence[Sequence[StackCase]]) -> KernelRequest | None:
        """Return the request for one of vLLM's kernels, which run both projections of experts that are all alike."""
        pins = {stack.first_shard.pinned_kernel for stacks in cases for stack in stacks}
        is_uniform = all(len(stacks) == 1 and stacks[0].case for stacks in cases) and len(pins) == 1
        is_plain = not self.moe.has_bias and all(plan.shards[0].hadamard_block == 1 for plan in self.plans)
        if is_uniform and is_plain and self._build.machine.device.sm:
            gate_up, down = (self._stack_request(projection, cases[projection][0])[0] for projection in range(2))
            whole = ExpertsCase(gate_up, down, activation_of(self.moe))
            refined = refined_case(whole, len(self.geometry.inner))
            if refined or all(_has_plain_columns(stack) for loader in self._loaders for stack in loader.stacks):
                return refined or whole, pins.pop()
        if stock := pins.intersection(STOCK_KERNELS):
            raise RecipeError(
                f"kernel '{stock.pop()}' cannot run {self.layer.layer_name}: vLLM's kernels need like experts with no "
                "bias, rotation or column order. Remove `kernel`."
            )
        return None

    def _stock_choice(self) -> tuple[ExpertsCase, Candidate] | None:
        """Return the layer's case and the kernel of vLLM's that was chosen for it, or None if ours run it."""
        if (request := self._whole_layer_request(self._loaded_cases())) is None:
            return None
        case, pinned = request
        assert isinstance(case, ExpertsCase)
        candidate = self._build.kernels.choice(case, pinned).candidate_for(1)
        return (case, candidate) if candidate.is_stock else None

    def record_kernel_choices(self) -> None:
        stock, plans = self._stock_choice(), []
        for projection, (plan, loader) in enumerate(zip(self.plans, self._loaders, strict=True)):
            chosen: dict[object, str] = {}
            choices, together = self._stack_choices(projection)
            if together:
                self._build.in_one_launch.add(plan.layer.name)
            for stack, choice in zip(loader.stacks, choices, strict=True):
                if choice is not None:
                    name = stock[1].kernel if stock else str(choice)
                    chosen |= {shard.likeness: name for shard in stack.shards.plans}
            shards = (replace(shard, kernel=chosen.get(shard.likeness, shard.kernel)) for shard in plan.shards)
            plans.append(replace(plan, shards=tuple(shards)))
        self.plans = tuple(plans)

    def _install(self, owner: nn.Module) -> None:
        if stock := self._stock_choice():
            case, candidate = stock
            gate_up, down = (loader.take_stack().shards.on(self._build.device) for loader in self._loaders)
            assert not isinstance(gate_up.weight, Tensor) and not isinstance(down.weight, Tensor)
            weights = ExpertWeights(gate_up.weight, down.weight, gate_up.input_scale, down.input_scale)
            kernel = self._build.kernels.install_experts(self.layer, owner, case, candidate, weights)
        else:
            projections = [self._install_stacks(owner, projection) for projection in range(2)]
            self.projections = self.projections or projections
            kernel = self.moe_kernel or own_kernel(
                self.layer, gate_up=projections[0], down=projections[1], interleaves=self.geometry.interleaves_outputs
            )
        keep_shared_scales_out_of_balancing(owner, num_experts=len(self.geometry.experts))
        if self.moe_kernel is None:
            self.moe_kernel, self.moe_quant_config = kernel, kernel.fused_experts.quant_config
            # Some of vLLM's code reads the number of experts off these.
            for prefix in _PREFIXES:
                if not (placeholder := getattr(owner, f"{prefix}_weight")).numel():
                    placeholder.data = placeholder.new_empty(len(self.geometry.experts), 0, 0)

    def _install_stacks(self, owner: nn.Module, projection: int) -> SplitExperts:
        stacks: list[ExpertStack] = []
        loader = self._loaders[projection]
        choices, together = self._stack_choices(projection)
        for choice in choices:
            loaded = loader.take_stack()
            shards, spec = loaded.shards.on(self._build.device), None
            if not isinstance(shards.weight, Tensor):
                assert shards.case is not None and choice is not None
                spec = op_spec(shards.case, choice, shards.weight)
            stack = ExpertStack(
                shards.weight,
                spec,
                shards.input_scale,
                first_row=loaded.first_row,
                members=loaded.members,
                num_local_experts=len(self.geometry.experts),
            )
            owner.add_module(f"{_PREFIXES[projection]}_part{len(stacks)}", stack)
            stacks.append(stack)
        return SplitExperts(stacks, together)

    def get_fused_moe_quant_config(self, layer: nn.Module) -> Any:
        return self.moe_quant_config

    def apply(  # type: ignore[override]
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        if self._reloads.failure:
            self._reloads.require_whole()
        return self.moe_kernel.apply(
            hidden_states=x,
            w1=layer.w13_weight,
            w2=layer.w2_weight,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    def apply_monolithic(
        self, layer: RoutedExperts, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Any:
        if self._reloads.failure:
            self._reloads.require_whole()
        return apply_monolithic(self.moe_kernel, layer, x, router_logits)

    def dequantize_expert(self, projection: int, number: int) -> Tensor:
        """Return the float32 weight of gate/up (0) or down (1), of this rank's expert `number`."""
        stacks = sorted(
            (one for one in self.projections[projection].stacks if number in one.members), key=lambda one: one.first_row
        )
        return torch.cat([stack.dequantize(stack.members.index(number)) for stack in stacks])


def _has_plain_columns(stack: LoadedStack) -> bool:
    """Return whether the activations need neither padding nor reordering for this stack."""
    weight = stack.shards.weight
    return isinstance(weight, Tensor) or (weight.column_order is None and not weight.left_pad)
