"""The state of one model's construction: its layers' names, their plans, and the log of them."""

from dataclasses import replace
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from vllm_mixedq.engine import model_loader, offload
from vllm_mixedq.engine.compile_key import CompileKey
from vllm_mixedq.engine.expert_geometry import ExpertGeometry, expert_geometry_of
from vllm_mixedq.engine.geometry import Geometry, geometry_of
from vllm_mixedq.engine.kernel_choice import KernelChooser, local_target, local_torch_device
from vllm_mixedq.engine.lifecycle import QuantizedMethod
from vllm_mixedq.engine.loading import Places
from vllm_mixedq.engine.naming import Naming
from vllm_mixedq.engine.summary import summary_table
from vllm_mixedq.engine.updates import Updates
from vllm_mixedq.kernels.machine import machine_for
from vllm_mixedq.recipes import roles
from vllm_mixedq.recipes.checkpoint import Checkpoint
from vllm_mixedq.recipes.experts import expert_layers
from vllm_mixedq.recipes.layers import Layer, Shard
from vllm_mixedq.recipes.plans import LayerPlan
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.schema import MXFP4

# Under `vllm`, so that vLLM's log handler and level apply.
logger = init_logger("vllm.mixedq")

_PROTECTED_CLASSES = {ParallelLMHead: roles.HEAD, VocabParallelEmbedding: roles.EMBEDDING, GateLinear: roles.ROUTER}


class ModelBuild:
    def __init__(
        self, resolver: Resolver, device: torch.device, *, is_dummy: bool = False, tp_size: int | None = None
    ) -> None:
        """`tp_size` plans a model that is built for one rank as rank 0 of that many."""
        self.resolver = resolver
        self.machine = resolver.machine
        self.tensors = resolver.checkpoint.tensors
        self.device = device
        self.is_dummy = is_dummy
        self.naming = Naming(self.tensors)
        self.fusions: dict[str, list[str]] = {}
        self.plans: dict[str, LayerPlan] = {}
        self.tied: set[str] = set()
        """The layers that hold no weight of their own."""
        self.notes: list[str] = []
        self.places = Places(device, offload.waiting_place(device))
        self.is_draft = self.has_draft = False
        self.tp_size = tp_size
        self.compile_key = CompileKey()
        self.methods: list[QuantizedMethod] = []
        self.updates = Updates(self.methods)
        self.kernels = KernelChooser(self.machine)
        self._has_finished = False

    def plan(self, module: Any, name: str, stored_in: str | None = None) -> tuple[LayerPlan, Geometry]:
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
        self.plans[name] = self.resolver.resolve(self._with_absent_shards_as_neighbours(layer))
        return self.plans[name], geometry

    def _with_absent_shards_as_neighbours(self, layer: Layer) -> Layer:
        """A model can fill a shard from another's tensors, as Gemma 4 does V from K. They are then stored alike."""
        shards = list(layer.shards)
        for number, shard in enumerate(shards[1:], 1):
            previous = shards[number - 1]
            if shard.name not in self.tensors and previous.name in self.tensors and previous.rows == shard.rows:
                shards[number] = replace(shard, filled_from=previous.name)
        return replace(layer, shards=tuple(shards))

    def plan_experts(self, module: Any, name: str) -> tuple[tuple[LayerPlan, ...], ExpertGeometry]:
        """Every rank plans all the experts, so that all promote alike."""
        is_stored_as_mx = any(s.weight == MXFP4 for s in getattr(self.resolver.checkpoint.reader, "storages", tuple)())
        geometry = expert_geometry_of(module, self.tp_size, is_stored_as_mx)
        numbers = range(module.moe_config.num_logical_experts)
        layers = expert_layers(
            name, numbers, self.tensors, geometry.sizes, is_gated=geometry.is_gated, names_of=self.naming.names_of
        )
        plans = tuple(map(self.resolver.resolve, layers))
        self.plans |= {plan.layer.name: plan for plan in plans}
        return plans, geometry

    def warnings(self) -> list[str]:
        recipe, machine = self.resolver.recipe, self.machine
        found = [f"the {kernel} kernel is not available: {reason}." for kernel, reason in machine.missing.items()]
        if recipe.target is not None and recipe.target != machine.target:
            found.append(f"the recipe's target is {recipe.target.name}, but {machine.target.label} is what runs it.")
        return found + self.notes + self.resolver.widening_warnings()

    def before_loading(self) -> None:
        """Race now, while the memory that the weights will take is free."""
        expected = (one for method in self.methods for one in method.expected_cases())
        self.kernels.choose_together([(one.case, one.pinned_kernel) for one in expected])
        for method in self.methods:
            method.mark_weight(is_loading=True)

    def after_last_tensor(self) -> None:
        """Called as each layer finishes loading. The first call settles every layer's kernels, and logs them."""
        if self._has_finished:
            return
        self._has_finished = True
        loaded = [method for method in self.methods if method.assemble()]
        # The tensors can show a shape that the plan did not, as act-order's padding does.
        self.kernels.choose_together([need for method in loaded for need in method.needs()])
        for method in loaded:
            method.settle_kernels()
            self.plans |= {plan.layer.name: plan for plan in method.plans}
        # A graph holds each layer's kernels and layout, and vLLM hashes the config just before it compiles.
        chosen = [(m.plans[0].layer.name, need, self.kernels.choice(*need)) for m in loaded for need in m.needs()]
        self.compile_key.add("draft kernels" if self.is_draft else "kernels", chosen)
        if get_tensor_model_parallel_rank() == 0:
            self._log()

    def _log(self) -> None:
        logger.info("%s", summary_table(self.plans.values(), self.tied, self.resolver.recipe, self.machine))
        if self.has_draft:
            self.resolver.usage.used(self.resolver.recipe.matcher.find(self.tensors.modules))
        # A pipeline stage or a draft builds only its own layers, so it cannot tell that a rule matches none.
        unused = self.resolver.usage.unused() if get_pp_group().world_size == 1 and not self.is_draft else []
        for warning in (*self.warnings(), *unused):
            logger.warning("%s", warning)


def start_build(
    recipe: Recipe, checkpoint: Checkpoint, compile_key: CompileKey, running: tuple[Any, Any] | None
) -> ModelBuild:
    """Begin a model on this worker. `running` is the loader that builds it, and its model config."""
    is_dummy = False
    if running is not None:
        model_loader.require_every_tensor(running[0])
        tensors = model_loader.tensors_to_be_loaded(*running)
        checkpoint = checkpoint if tensors is None else replace(checkpoint, tensors=tensors)
        is_dummy = running[0].load_config.load_format == "dummy"
    machine = machine_for(local_target(), recipe.target, in_engine=True)
    build = ModelBuild(Resolver(recipe, checkpoint, machine), local_torch_device(), is_dummy=is_dummy)
    build.compile_key = compile_key
    build.has_draft, build.is_draft = model_loader.speculation() is not None, model_loader.is_draft(running)
    if build.is_draft:
        build.naming.search_under_other_roots()
    return build
