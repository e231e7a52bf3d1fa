"""The state of one model's construction: its layers' names, their plans, and the log of them."""

from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from vllm_mixedq.engine import model_loader
from vllm_mixedq.engine.compile_key import CompileKey
from vllm_mixedq.engine.geometry import Geometry, geometry_of
from vllm_mixedq.engine.kernel_choice import KernelChooser, local_target, local_torch_device
from vllm_mixedq.engine.linear import MixedqLinearMethod
from vllm_mixedq.engine.naming import Naming
from vllm_mixedq.engine.summary import summary_table
from vllm_mixedq.errors import UnsupportedError, printable
from vllm_mixedq.kernels.machine import machine_for
from vllm_mixedq.recipes import roles
from vllm_mixedq.recipes.checkpoint import Checkpoint
from vllm_mixedq.recipes.layers import Layer, Shard
from vllm_mixedq.recipes.plans import LayerPlan
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.recipes.resolver import Resolver

# Under `vllm`, so that vLLM's log handler and level apply.
logger = init_logger("vllm.mixedq")

_PROTECTED_CLASSES = {ParallelLMHead: roles.HEAD, VocabParallelEmbedding: roles.EMBEDDING, GateLinear: roles.ROUTER}
_EXPERT_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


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
        self.plans: dict[str, LayerPlan] = {}
        # Weak, so that a layer which the model drops, as a draft does its embedding, is freed.
        self._modules: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._tp_size = tp_size
        self.compile_key = CompileKey()
        self.methods: list[MixedqLinearMethod] = []
        self.kernels = KernelChooser(self.machine)
        self._has_raced = self._has_finished = False

    def plan(self, module: Any, name: str, fusions: dict[str, list[str]]) -> tuple[LayerPlan, Geometry]:
        geometry = geometry_of(module, self._tp_size)
        shard_names, is_fused_on_disk = self.naming.shard_names(name, len(geometry.rows), fusions)
        shards = tuple(
            Shard(self.naming.names_of(shard_name), rows.total, len(rows))
            for shard_name, rows in zip(shard_names, geometry.rows, strict=True)
        )
        fused_names = self.naming.names_of(name) if name not in shard_names else ()
        kind = next(
            (kind for module_class, kind in _PROTECTED_CLASSES.items() if isinstance(module, module_class)), None
        )
        layer = Layer(name, shards, fused_names, is_fused_on_disk, geometry.cols.total, len(geometry.cols), kind)
        self.plans[name] = self.resolver.resolve(self._with_absent_shards_as_neighbours(layer))
        self._modules[name] = module
        return self.plans[name], geometry

    def _with_absent_shards_as_neighbours(self, layer: Layer) -> Layer:
        """A model can fill a shard from another's tensors, as Gemma 4 does V from K. They are then stored alike."""
        shards = list(layer.shards)
        for number, shard in enumerate(shards[1:], 1):
            previous = shards[number - 1]
            if shard.name not in self.tensors and previous.name in self.tensors and previous.rows == shard.rows:
                shards[number] = replace(shard, filled_from=previous.name)
        return replace(layer, shards=tuple(shards))

    def require_16_bit_experts(self, name: str) -> None:
        spellings = [[f"{name}.0.{projection}" for projection in names] for names in _EXPERT_PROJECTIONS]
        on_disk = (names for names in spellings if self.naming.names_of(names[-1])[0] in self.tensors)
        for projection in next(on_disk, spellings[0]):
            shard = Shard(self.naming.names_of(projection))
            plan = self.resolver.resolve(Layer(name, (shard,), self.naming.names_of(name)))
            if not plan.is_untouched_16_bit:
                fix = "Use a 16-bit checkpoint" if plan.shards[0].storage else "Add `ignore: [experts]` to the recipe"
                raise UnsupportedError(f"mixedq does not quantize MoE experts, and {printable(name)} is one. {fix}.")

    def warnings(self) -> list[str]:
        recipe, machine = self.resolver.recipe, self.machine
        found = [f"the {kernel} kernel is not available: {reason}." for kernel, reason in machine.missing.items()]
        if recipe.target is not None and recipe.target != machine.target:
            found.append(f"the recipe's target is {recipe.target.name}, but {machine.target.label} is what runs it.")
        return found + self.resolver.widening_warnings()

    def before_first_tensor(self) -> None:
        """Race now, while the memory that the weights will take is free."""
        if not self._has_raced:
            self._has_raced = True
            needs = [(case, part.pinned_kernel) for method in self.methods for part, case in method.expected_cases()]
            self.kernels.choose_together(needs)

    def after_last_tensor(self) -> None:
        """Called as each layer finishes loading. The first call settles every layer's kernels, and logs them."""
        if self._has_finished:
            return
        self._has_finished = True
        loaded = [method for method in self.methods if method.assemble()]
        # The tensors can show a shape that the plan did not, as act-order's padding does.
        self.kernels.choose_together([need for method in loaded for need in method.needs()])
        for method in loaded:
            self.plans[method.plan.layer.name] = method.settle_kernels()
        # A graph holds each layer's kernels and layout, and vLLM hashes the config just before it compiles.
        chosen = [(m.plan.layer.name, need, self.kernels.choice(*need)) for m in loaded for need in m.needs()]
        self.compile_key.add("kernels", chosen)
        if get_tensor_model_parallel_rank() == 0:
            self._log()

    def _tied_layers(self) -> set[str]:
        """Name the layers whose weight is an earlier layer's."""
        untouched = [name for name, plan in self.plans.items() if plan.is_untouched_16_bit]
        owners = {id(self._modules[name].weight): name for name in reversed(untouched) if name in self._modules}
        return set(untouched) - set(owners.values())

    def _log(self) -> None:
        logger.info("%s", summary_table(self.plans.values(), self._tied_layers(), self.resolver.recipe, self.machine))
        # A pipeline stage builds only its own layers, so it cannot tell that a rule matches none.
        unused = self.resolver.usage.unused() if get_pp_group().world_size == 1 else []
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
    return build
