"""The one place that decides what a layer runs as. The engine, `explain` and the planner all ask it."""

from collections.abc import Collection
from dataclasses import replace

from vllm_mixedq.checkpoints.checkpoint import Checkpoint
from vllm_mixedq.checkpoints.layers import Layer, Shard
from vllm_mixedq.checkpoints.storage import StockOnly, Storage
from vllm_mixedq.errors import RecipeError, printable
from vllm_mixedq.recipes import handover
from vllm_mixedq.recipes.fusion import reconcile_shards
from vllm_mixedq.recipes.kv_cache import resolve_cache_types
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.recipes.precedence import RuleMatch, match_rules
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.recipes.rule_usage import RuleUsage
from vllm_mixedq.recipes.scheme_choice import SchemeChooser, ShardSchemes
from vllm_mixedq.schemes.kernel_support import KERNEL_SPECS, Machine, choose_kernel, own_kernels
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.vllm_kernels import stock_choice


class ShardRecipeError(RecipeError):
    """A recipe asks of one shard what cannot be served. `reason` says what, without naming the rule or the shard."""

    def __init__(self, where: str, shard_name: str, reason: str) -> None:
        super().__init__(where, shard_name, reason)
        self.where, self.shard_name, self.reason = where, shard_name, reason

    def __str__(self) -> str:
        return f"{self.where}: for {printable(self.shard_name)}, {self.reason}"


class Resolver:
    """Resolves one recipe for one checkpoint on one machine, a layer at a time.

    With `for_export`, pinned kernels are ignored, since a checkpoint names none, and static activations need no
    stored scales, since they are about to be calibrated.
    """

    def __init__(self, recipe: Recipe, checkpoint: Checkpoint, machine: Machine, *, for_export: bool = False) -> None:
        self.recipe = recipe
        self.checkpoint = checkpoint
        self.machine = machine
        self.usage = RuleUsage(recipe.rules)
        self.why_all_go_to_stock: str | None = None
        """Set for a model in which every layer that is left as stored is handed to stock vLLM's method."""
        self._chooser = SchemeChooser(checkpoint, machine, for_export=for_export)
        self._for_export = for_export
        self._widened: dict[tuple[str, str], str] = {}
        self._asks_for_gptq = False

    def resolve(self, layer: Layer) -> LayerPlan:
        """Return the layer's plan: each shard's rule, schemes and kernel, and whether stock vLLM's method runs it."""
        storages = self.checkpoint.storages_of(layer, allows_stock_only=handover.has_stock_methods(self.machine))
        matches = match_rules(self.recipe, layer, self.usage)
        plans = [
            self._plan_shard(layer, shard, storage, match)
            for shard, storage, match in zip(layer.shards, storages, matches, strict=True)
        ]
        plans = reconcile_shards(self.recipe, layer, plans)
        for plan in plans:
            if plan.stored and plan.weight and plan.weight.element.bits > plan.stored.element.bits:
                self._widened.setdefault((name_of(plan.stored), name_of(plan.weight)), plan.shard.name)
            self._asks_for_gptq |= plan.is_gptq
        own = LayerPlan(layer, tuple(plans))
        reason = handover.why_handed_over(own, self.machine, self.why_all_go_to_stock)
        return handover.handed_over(own, reason) if reason else self._with_own_kernels_for_stacks(own)

    def cache_types(self, num_layers: int, cached_layers: Collection[int] | None = None) -> list[str]:
        """Return each decoder layer's KV-cache type: the recipe's, else the checkpoint's own, else `none`.

        With `cached_layers`, those that have a cache of their own, an entry that names none of them is an error.
        """
        return resolve_cache_types(self.recipe.kv_cache, self.checkpoint.cache, num_layers, cached_layers)

    def warnings(self) -> list[str]:
        """Return what the layers resolved so far ask for in vain: more bits than are stored, or GPTQ at load."""
        found = [
            f"{self.recipe.source} asks for {asked} where the checkpoint stores {stored}, as in "
            f"{printable(name)}. More bits take more memory and restore nothing; use `weight: stored`."
            for (stored, asked), name in self._widened.items()
        ]
        if self._asks_for_gptq and not self._for_export:
            found.append(
                f"{self.recipe.source} asks for `rounding: gptq`, which needs calibration, so its layers are rounded "
                "with `clip`, which is much less accurate. Run `mixedq quantize` with the recipe, and use the export."
            )
        return found + self.checkpoint.cache.warnings(self.recipe.kv_cache)

    def _with_own_kernels_for_stacks(self, plan: LayerPlan) -> LayerPlan:
        """Return the plan with our kernels for experts that differ, since vLLM's take only experts that are alike."""
        parts = [part[0] for part in plan.parts()] if plan.layer.is_experts else []
        if len({(part.weight, part.input) for part in parts}) < 2:
            return plan
        # The kernel that can run the stacks in one launch is their default.
        candidates = sorted(own_kernels(self.machine.device), key=lambda name: not KERNEL_SPECS[name].mixes)
        kernels = {
            part.likeness: choose_kernel(part.gemm, self.machine, candidates=candidates)[0]
            for part in parts
            if part.gemm and not part.pinned_kernel
        }
        shards = (replace(shard, kernel=kernels.get(shard.likeness, shard.kernel)) for shard in plan.shards)
        return replace(plan, shards=tuple(shards))

    def _plan_shard(
        self, layer: Layer, shard: Shard, storage: Storage | StockOnly | None, match: RuleMatch
    ) -> ShardPlan:
        where = match.rule.where if match.rule else self.recipe.source
        is_left_as_stored = storage is not None and match.settings.leaves_as_stored
        if isinstance(storage, Storage) and storage.input_refusal and is_left_as_stored:
            stock_only = StockOnly(name_of(storage.weight), storage.input_refusal)
            storage = stock_only if handover.has_stock_methods(self.machine) else storage
        if isinstance(storage, StockOnly):
            if not is_left_as_stored:
                raise RecipeError(
                    f"{where}: {printable(shard.name)} is stored as {storage.name}, which only stock vLLM's own "
                    f"method can load, since {storage.reason}. Add the layer to `ignore`, or start from the 16-bit "
                    "model."
                )
            return ShardPlan(
                shard=shard,
                storage=None,
                rule=match.rule,
                reasons=match.reasons,
                stock_only=storage,
                stock_bytes=self.checkpoint.bytes_per_rank(layer, shard),
            )
        try:
            schemes = self._chooser.choose(layer, shard, storage, match.settings)
        except RecipeError as failure:
            raise ShardRecipeError(where, shard.name, str(failure)) from None
        if self.recipe.strict and schemes.fallbacks:
            reason = (
                f"`strict` forbids the fallback ({schemes.fallbacks[0]}). Ask for what "
                f"{self.machine.target.label} runs, or remove `strict`."
            )
            raise ShardRecipeError(where, shard.name, reason)
        plan = ShardPlan(
            shard=shard,
            storage=storage,
            rule=match.rule,
            reasons=(*match.reasons, *self._activation_notes(schemes)),
            is_left_as_stored=is_left_as_stored,
            **vars(schemes),
        )
        return self._without_stored_input_scale(plan) if shard.name.endswith(".kv_b_proj") else plan

    def _activation_notes(self, schemes: ShardSchemes) -> list[str]:
        """Return a note if the expected kernel does not quantize the activations that the plan names."""
        choice = schemes.gemm and schemes.input and stock_choice(schemes.gemm, self.machine.device)
        if not choice or not choice.keeps_16_bit_input or choice.kernel != schemes.kernel or schemes.pinned_kernel:
            return []
        return [
            f"{choice.kernel}, stock vLLM's default here, keeps the activations in 16 bits; {name_of(schemes.input)} "
            "applies where a kernel that quantizes them measures faster"
        ]

    def _without_stored_input_scale(self, plan: ShardPlan) -> ShardPlan:
        """Return kv_b_proj's plan with dynamic or 16-bit activations.

        MLA reads that weight by multiplying an identity matrix, which a stored input scale would distort.
        """
        if plan.gemm is None or plan.input is None or not (plan.input.static or plan.input.global_scale):
            return plan
        input = replace(plan.input, static=False) if plan.input.static else None
        gemm = plan.gemm._replace(input=input)
        kernel, _ = choose_kernel(gemm, self.machine, plan.pinned_kernel)
        reason = f"its input is {name_of(input)}, since {name_of(plan.input)} would distort MLA's absorbed weights"
        reasons = (*plan.reasons, reason)
        return replace(plan, input=input, gemm=gemm, kernel=kernel, reasons=reasons, is_left_as_stored=False)
