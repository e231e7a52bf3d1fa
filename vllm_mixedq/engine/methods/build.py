"""The state of one model's construction: its layers' names, their plans, and the log of them."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from vllm_mixedq.checkpoints import roles
from vllm_mixedq.checkpoints.checkpoint import Checkpoint
from vllm_mixedq.checkpoints.experts import expert_layers
from vllm_mixedq.checkpoints.layers import Layer, Shard
from vllm_mixedq.engine.compat import model_loader, offload
from vllm_mixedq.engine.compat.compile_key import CompileKey
from vllm_mixedq.engine.compat.loader_hook import unhooked
from vllm_mixedq.engine.kernels.selector import KernelSelector, local_target, local_torch_device, reference_warnings
from vllm_mixedq.engine.loading.expert_geometry import ExpertGeometry, expert_geometry_of
from vllm_mixedq.engine.loading.geometry import Geometry, geometry_of
from vllm_mixedq.engine.loading.linear import LoadDevices
from vllm_mixedq.engine.loading.naming import CheckpointNames
from vllm_mixedq.engine.loading.summary import format_cache_types, summary_table
from vllm_mixedq.engine.methods.base import QuantizedMethod
from vllm_mixedq.engine.methods.handover import Handover
from vllm_mixedq.engine.methods.reload import ReloadTracker
from vllm_mixedq.kernels.machine import machine_for
from vllm_mixedq.recipes.plans import LayerPlan
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.schema import MXFP4

# Under `vllm`, so that vLLM's log handler and level apply.
logger = init_logger("vllm.mixedq")

_PROTECTED_CLASSES = {
    ParallelLMHead: roles.LayerKind.HEAD,
    VocabParallelEmbedding: roles.LayerKind.EMBEDDING,
    GateLinear: roles.LayerKind.ROUTER,
}


class ModelBuild:
    """Plans each layer as vLLM builds it, and chooses the kernels of all of them together."""

    def __init__(
        self,
        resolver: Resolver,
        device: torch.device,
        *,
        is_dummy: bool = False,
        tp_size: int | None = None,
        is_expert_parallel: bool = False,
    ) -> None:
        """`tp_size` plans a model that is built for one rank as rank 0 of that many.

        With `is_expert_parallel`, those ranks cut no expert, so all are planned whole.
        """
        self.resolver = resolver
        self.machine = resolver.machine
        self.tensors = resolver.checkpoint.tensors
        self.device = device
        self.is_dummy = is_dummy
        self.naming = CheckpointNames(self.tensors)
        self.fusions: dict[str, list[str]] = {}
        self.plans: dict[str, LayerPlan] = {}
        self.tied: set[str] = set()
        """The layers that hold no weight of their own."""
        self.in_one_launch: set[str] = set()
        """The layers whose parts share a launch."""
        self.cache_types: dict[int, str] = {}
        """The type of each decoder layer's KV cache, once the model is built."""
        self.notes: list[str] = []
        self.load_devices = LoadDevices(device, offload.waiting_place(device))
        self.is_draft = self.has_draft = False
        self.tp_size, self.is_expert_parallel = tp_size, is_expert_parallel
        self.compile_key = CompileKey()
        self.methods: list[QuantizedMethod] = []
        self.reloads = ReloadTracker(self.methods)
        self.kernels = KernelSelector(self.machine, resolver.recipe.autotune)
        self.awaits_loader = False
        """Whether a loader has yet to call `before_loading`."""
        self.handover = Handover(self)
        self._has_finished = False

    def plan(
        self, module: LinearBase | VocabParallelEmbedding, name: str, stored_in: str | None = None
    ) -> tuple[LayerPlan, Geometry]:
        layer, geometry = self.describe(module, name, stored_in)
        self.plans[name] = self.resolver.resolve(layer)
        return self.plans[name], geometry

    def describe(
        self, module: LinearBase | VocabParallelEmbedding, name: str, stored_in: str | None = None
    ) -> tuple[Layer, Geometry]:
        geometry = geometry_of(module, self.tp_size)
        shard_names, is_fused_on_disk = self.naming.shard_names(name, len(geometry.rows), self.fusions)
        shards = tuple(
            Shard(self.naming.names_of(shard_name), rows.total, len(rows), stored_in=stored_in)
            for shard_name, rows in zip(shard_names, geometry.rows, strict=True)
        )
        fused_names = self.naming.names_of(name) if name not in shard_names else ()
        kind = next(
            (kind for module_class, kind in _PROTECTED_CLASSES.items() if isinstance(module, module_class)), None
        )
        layer = Layer(name, shards, fused_names, is_fused_on_disk, geometry.cols.total, len(geometry.cols), kind)
        return self._with_absent_shards_as_neighbours(layer), geometry

    def _with_absent_shards_as_neighbours(self, layer: Layer) -> Layer:
        """Return the layer with each shard that the checkpoint lacks marked as stored like the one before.

        A model can fill a shard from another's tensors, as Gemma 4 does V from K.
        """
        shards = list(layer.shards)
        for number, shard in enumerate(shards[1:], 1):
            previous = shards[number - 1]
            if shard.name not in self.tensors and previous.name in self.tensors and previous.rows == shard.rows:
                shards[number] = replace(shard, filled_from=previous.name)
        return replace(layer, shards=tuple(shards))

    def plan_experts(self, module: RoutedExperts, name: str) -> tuple[tuple[LayerPlan, ...], ExpertGeometry]:
        """Return the plans of gate/up and of down. Every rank plans all the experts, so that all promote alike."""
        is_stored_as_mx = any(s.weight == MXFP4 for s in getattr(self.resolver.checkpoint.reader, "storages", tuple)())
        tp_size = 1 if self.is_expert_parallel else self.tp_size
        has_gate_apart = self.naming.names_of(f"{name}.0.gate_proj")[0] in self.tensors
        geometry = expert_geometry_of(module, tp_size, is_stored_as_mx=is_stored_as_mx, has_gate_apart=has_gate_apart)
        numbers = range(module.moe_config.num_logical_experts)
        layers = expert_layers(
            name, numbers, self.tensors, geometry.sizes, is_gated=geometry.is_gated, names_of=self.naming.names_of
        )
        plans = tuple(map(self.resolver.resolve, layers))
        self.record(plans)
        return plans, geometry

    def record(self, plans: Iterable[LayerPlan]) -> None:
        self.plans |= {plan.layer.name: plan for plan in plans}

    def warnings(self) -> list[str]:
        recipe, machine = self.resolver.recipe, self.machine
        found = [
            f"the {kernel} kernel is not available: {reason}."
            for kernel, reason in machine.missing_candidates().items()
        ]
        if recipe.target is not None and recipe.target != machine.target:
            found.append(f"the recipe's target is {recipe.target.name}, but {machine.target.label} is what runs it.")
        return found + list(dict.fromkeys(self.notes)) + self.resolver.warnings()

    def before_loading(self) -> None:
        """Autotune now, while the memory that the weights will take is free."""
        self.awaits_loader = False
        self.kernels.choose_together(
            {m.plans[0].layer.name: [one.request for one in m.expected_cases()] for m in self.methods}
        )
        for method in self.methods:
            method.set_weight_dtype(is_loading=True)

    def after_last_tensor(self) -> None:
        """Choose every layer's kernels and log them, once. Each layer calls this as it finishes loading."""
        if self._has_finished:
            return
        if self.awaits_loader:
            raise unhooked("its loader never called its own `load_weights`")
        self._has_finished = True
        loaded = [method for method in self.methods if method.assemble()]
        # The tensors can show a shape that the plan did not, as act-order's padding does.
        self.kernels.choose_together({method.plans[0].layer.name: method.kernel_requests() for method in loaded})
        for method in loaded:
            method.record_kernel_choices()
            self.record(method.plans)
        # A graph holds each layer's kernels and layout, and vLLM hashes the config just before it compiles.
        chosen = [
            (m.plans[0].layer.name, need, self.kernels.choice(*need)) for m in loaded for need in m.kernel_requests()
        ]
        handed_over = [name for name, plan in self.plans.items() if plan.why_stock]
        self.compile_key.add("draft kernels" if self.is_draft else "kernels", (chosen, handed_over))
        if get_tensor_model_parallel_rank() == 0:
            self._log()

    def _log(self) -> None:
        summary = summary_table(self.plans.values(), self.tied, self.resolver.recipe, self.machine, self.in_one_launch)
        logger.info("%s", "\n  ".join([summary, *format_cache_types(self.cache_types)]))
        if self.has_draft:
            self.resolver.usage.used(self.resolver.recipe.matcher.find(self.tensors.modules))
        # A pipeline stage or a draft builds only its own layers, so it cannot tell that a rule matches none.
        unused = self.resolver.usage.unused() if get_pp_group().world_size == 1 and not self.is_draft else []
        for warning in (*self.warnings(), *reference_warnings(self.plans.values()), *unused):
            logger.warning("%s", warning)


def start_build(
    recipe: Recipe, checkpoint: Checkpoint, compile_key: CompileKey, running: model_loader.RunningLoad | None
) -> ModelBuild:
    """Return the state of a new model on this worker. `running` is None for a model that is built with no loader."""
    is_dummy = False
    model_loader.prepare_loader(running)
    if running is not None:
        tensors = model_loader.tensors_to_be_loaded(running)
        checkpoint = checkpoint if tensors is None else replace(checkpoint, tensors=tensors)
        is_dummy = running.loader.load_config.load_format == "dummy"
    machine = machine_for(local_target(), recipe.target, in_engine=True)
    build = ModelBuild(Resolver(recipe, checkpoint, machine), local_torch_device(), is_dummy=is_dummy)
    build.compile_key = compile_key
    build.awaits_loader = running is not None
    build.has_draft, build.is_draft = model_loader.speculative_config() is not None, model_loader.is_draft(running)
    if build.is_draft:
        build.naming.search_under_other_roots()
    return build
