"""The one place that decides what a layer runs as. The engine and `explain` both ask it."""

import functools
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from vllm_mixedq.errors import RecipeError, printable
from vllm_mixedq.recipes.checkpoint import Checkpoint
from vllm_mixedq.recipes.layers import Layer, Shard
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.recipes.recipe import InputChoice, Recipe, Rule, Settings
from vllm_mixedq.recipes.roles import EMBEDDING, HEAD, protection_of
from vllm_mixedq.recipes.rule_usage import RuleUsage
from vllm_mixedq.recipes.storage import Storage
from vllm_mixedq.schemes import fallback, schema
from vllm_mixedq.schemes.kernels import UNQUANTIZED, Machine, Need, choose_kernel
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import InputScheme, Rounding, WeightScheme

_AS_STORED = Settings(weight="stored")
_NO_INPUT = InputChoice((None,), is_written_chain=False)


class _Schemes(NamedTuple):
    """The fields of a `ShardPlan` that follow from its storage and settings, whatever its name."""

    weight: WeightScheme | None
    input: InputScheme | None = None
    kernel: str = UNQUANTIZED
    pinned_kernel: str | None = None
    rounding: Rounding = "rtn"
    hadamard_block: int = 1
    fallbacks: tuple[str, ...] = ()


class Resolver:
    def __init__(self, recipe: Recipe, checkpoint: Checkpoint, machine: Machine) -> None:
        self.recipe = recipe
        self.checkpoint = checkpoint
        self.machine = machine
        self.usage = RuleUsage(recipe.rules)
        # A model has thousands of layers, and few distinct answers.
        self._schemes = functools.cache(self._choose_schemes)
        self._widened: dict[tuple[str, str], str] = {}

    def resolve(self, layer: Layer) -> LayerPlan:
        hits = [self.recipe.matcher.find(shard.names) for shard in layer.shards]
        fused_hits = self.recipe.matcher.find(layer.fused_names).difference(*hits)
        plans = [
            self._plan(layer, shard, storage, sorted(own_hits | fused_hits))
            for shard, storage, own_hits in zip(layer.shards, self._storages(layer), hits, strict=True)
        ]
        if len(plans) > 1 and len({(plan.weight, plan.input, plan.pinned_kernel) for plan in plans}) > 1:
            plans = self._reconcile(layer, plans)
        for plan in plans:
            if plan.stored and plan.weight and plan.weight.element.bits > plan.stored.element.bits:
                self._widened.setdefault((name_of(plan.stored), name_of(plan.weight)), plan.shard.name)
        return LayerPlan(layer, tuple(plans))

    def widening_warnings(self) -> list[str]:
        return [
            f"{self.recipe.source} asks for {asked} where the checkpoint stores {stored}, as in "
            f"{printable(name)}. More bits take more memory and restore nothing; use `weight: stored`."
            for (stored, asked), name in self._widened.items()
        ]

    def _storages(self, layer: Layer) -> list[Storage | None]:
        tensors = self.checkpoint.tensors
        if layer.kind in (EMBEDDING, HEAD) and tensors and layer.names_on_disk(layer.shards[0])[0] not in tensors:
            return [None]  # it is tied to another
        rows: Counter[tuple[str, ...]] = Counter()
        for shard in layer.shards:
            rows[layer.names_on_disk(shard)] += shard.rows or 0

        def storage_of(names: tuple[str, ...]) -> Storage | None:
            # A stack's shape is checked at load, once vLLM has cut it into experts and turned it the right way.
            shape = (rows[names], layer.cols) if layer.cols and not layer.is_stacked else None
            return self.checkpoint.storage_of(names, layer.fused_names, shape)

        by_name = {shard.name: shard for shard in reversed(layer.shards)}
        sources = [layer.names_on_disk(by_name.get(s.filled_from or "", s)) for s in layer.shards]
        storages = {names: storage_of(names) for names in dict.fromkeys(sources)}
        return [storages[names] for names in sources]

    def _winning_rule(
        self, layer: Layer, shard: Shard, hits: list[int]
    ) -> tuple[Rule | None, Settings, tuple[str, ...]]:
        """Apply precedence: any skip, then the first `+:` rule, then the defaults. Also return the reasons."""
        rules = self.recipe.rules
        protection = protection_of(*shard.names, kind=layer.kind)
        skips = [number for number in hits if rules[number].settings is None]
        eligible = [n for n in hits if protection is None or protection.is_singled_out_by(rules[n].text)]
        winner = next(iter(skips or eligible), None)
        rule = None if winner is None else rules[winner]
        if rule is None:
            settings = _AS_STORED if protection else self.recipe.defaults
            reason = f"it is {protection.kind}, which stays as stored" if protection else "the defaults apply"
            reasons = [f"no rule takes it: {reason}"]
        else:
            settings = rule.settings or _AS_STORED
            verdict = "leaves it as stored, and wins over every `+:` rule" if skips else "is the first rule to match"
            reasons = [f"'{rule.text}' ({rule.where}) {verdict}"]
        if not shard.expert:  # one expert's names are enough for suggestions
            self.usage.saw(shard.name)
        self.usage.used(skips or eligible[:1])
        for number in hits:
            if number == winner or number in skips:
                continue
            if rule is not None and (skips or number in eligible):
                loss = f"it is shadowed by '{rule.text}'"
            else:
                assert protection is not None
                loss = f"it does not spell '{protection.words[0]}', and the layer is {protection.kind}"
            self.usage.lost(number, f"on {printable(shard.name)}, {loss}")
            reasons.append(f"'{rules[number].text}' matches too, but {loss}")
        return rule, settings, tuple(reasons)

    def _plan(self, layer: Layer, shard: Shard, storage: Storage | None, hits: list[int]) -> ShardPlan:
        rule, settings, reasons = self._winning_rule(layer, shard, hits)
        is_looked_up = layer.kind == EMBEDDING
        if is_looked_up:
            settings = replace(settings, input=_NO_INPUT)
        has_wide_scales = bool(storage and storage.weight.wide_scales)
        try:
            schemes = self._schemes(
                storage, has_wide_scales, settings, layer.cols, layer.local_cols, layer.is_experts, is_looked_up
            )
            if self.recipe.strict and schemes.fallbacks:
                raise RecipeError(
                    f"`strict` forbids the fallback ({schemes.fallbacks[0]}). Ask for what "
                    f"{self.machine.target.label} runs, or remove `strict`."
                )
        except RecipeError as failure:
            where = rule.where if rule else self.recipe.source
            raise RecipeError(f"{where}: for {printable(shard.name)}, {failure}") from None
        return ShardPlan(shard, storage, rule, reasons, *schemes)

    def _choose_schemes(
        self,
        storage: Storage | None,
        has_wide_scales: bool,
        settings: Settings,
        cols: int | None,
        local_cols: int | None,
        is_grouped: bool,
        is_looked_up: bool,
    ) -> _Schemes:
        """`has_wide_scales` is only for the cache, since schemes that differ in it are equal."""
        stored = storage.weight if storage else None
        weight, weight_steps = self._choose_weight(stored, settings)
        if weight is None:
            return _Schemes(None, fallbacks=tuple(weight_steps))
        as_stored = storage if weight == stored else None
        chain = self._input_chain(storage, as_stored is not None, weight, settings)
        input, input_steps = fallback.choose_input(weight, chain, self.machine.target)
        need = Need(weight, input, local_cols, is_grouped, is_looked_up)
        kernel, kernel_steps = choose_kernel(need, self.machine, settings.kernel)
        block = as_stored.hadamard_block if as_stored else schema.hadamard_block(weight, input, cols or 32)
        if local_cols and local_cols % block:
            raise RecipeError(
                f"tensor parallelism leaves {local_cols} columns a rank, which cuts the Hadamard block "
                f"of {block}. Use a smaller TP size, or remove `hadamard`."
            )
        steps = (*weight_steps, *input_steps, *kernel_steps)
        return _Schemes(weight, input, kernel, settings.kernel, settings.rounding, block, steps)

    def _choose_weight(self, stored: WeightScheme | None, settings: Settings) -> tuple[WeightScheme | None, list[str]]:
        chain = settings.weight
        if chain is None and not self.checkpoint.is_quantized and stored is None:
            chain = (schema.FP8_BLOCK,)
        if not isinstance(chain, tuple):
            is_lost = settings.hadamard and stored and not stored.hadamard
            return stored, ["hadamard: the layer is served as stored; name a weight"] if is_lost else []
        weight, steps = fallback.choose_weight(chain, self.machine.target)
        if weight is not None and settings.hadamard:
            weight = replace(weight, hadamard=True)
        return stored if weight == stored else weight, steps

    def _input_chain(
        self, storage: Storage | None, is_as_stored: bool, weight: WeightScheme, settings: Settings
    ) -> list[InputScheme | None]:
        if settings.input is not None:
            chain = list(settings.input.chain)
        elif storage is not None and is_as_stored:
            if storage.input_refusal:
                raise RecipeError(
                    f"the checkpoint's own input scheme is not supported: {storage.input_refusal}. "
                    "Set `input` in a recipe, such as `input: int8_token`."
                )
            chain = [storage.input]
        else:
            chain = [schema.automatic_input(weight)]
        for input in chain:
            is_stored = storage and storage.input == input and not storage.input_refusal and not weight.hadamard
            if input is not None and input.static and not is_stored:
                raise RecipeError(
                    f"{name_of(input)} needs calibrated input scales, and the checkpoint has none for this "
                    "weight. Use `input: auto`, or calibrate them with `mixedq quantize`."
                )
        if settings.input is not None and settings.input.is_written_chain:
            return chain
        return fallback.built_in_chain(weight, chain[0], self.machine.target)

    def _reconcile(self, layer: Layer, plans: list[ShardPlan]) -> list[ShardPlan]:
        """Settle a fused layer whose shards differ."""
        is_stored_quantized = any(plan.storage for plan in plans)
        only_the_disk_differs = len({plan.stored for plan in plans}) > 1 and all(p.is_as_stored for p in plans)
        if self.recipe.fused == "error" and not only_the_disk_differs:
            shards = "; ".join(
                f"{printable(plan.shard.name)} gets {name_of(plan.weight)} with input {name_of(plan.input)} "
                f"on kernel {plan.kernel}, from {_origin(plan)}"
                for plan in (_one_of_each(layer, plans))
            )
            raise RecipeError(
                f"{self.recipe.source}: vLLM fuses {printable(layer.name)}, but {shards}. "
                "Give them one scheme, or set `fused: promote` or `fused: split`."
            )
        if self.recipe.fused != "promote" or is_stored_quantized:
            return plans
        best = max(plans, key=lambda plan: (schema.precision(plan.weight), schema.precision(plan.input)))
        return [_promoted(plan, best) for plan in plans]


def _one_of_each(layer: Layer, plans: list[ShardPlan]) -> list[ShardPlan]:
    return [part[0] for part in LayerPlan(layer, tuple(plans)).parts()] if layer.is_experts else plans


def _origin(plan: ShardPlan) -> str:
    return f"'{plan.rule.text}'" if plan.rule else "the defaults"


def _promoted(plan: ShardPlan, best: ShardPlan) -> ShardPlan:
    for asked, given in (
        (plan.weight, best.weight),
        (plan.input, best.input),
        (plan.pinned_kernel or "auto", best.pinned_kernel or "auto"),
    ):
        if asked != given:
            old, new = (value if isinstance(value, str) else name_of(value) for value in (asked, given))
            leader = printable(best.shard.name.rpartition(".")[2])
            leader += "" if best.shard.expert is None else f" of expert {best.shard.expert}"
            note = f"{old}: promoted to {new}, to match {leader} in the same fused layer"
            steps = (note, *best.fallbacks)
            return replace(best, shard=plan.shard, rule=plan.rule, reasons=plan.reasons, fallbacks=steps)
    return plan
