"""The schemes that each unit can be given, as the resolver would run them on the target."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from vllm_mixedq.checkpoints.checkpoint import Checkpoint
from vllm_mixedq.checkpoints.formats.compressed_tensors_writer import why_not_exportable
from vllm_mixedq.documents.patterns import NameSet
from vllm_mixedq.errors import MixedqError, RecipeError, printable
from vllm_mixedq.planner.export import portability
from vllm_mixedq.planner.model.outline import Outline, UnitOutline, why_not_transposed
from vllm_mixedq.planner.scoring.scores import Change, changes_of
from vllm_mixedq.recipes.plans import ShardPlan
from vllm_mixedq.recipes.recipe import INPUT_16_BIT, Rule, WeightChain
from vllm_mixedq.recipes.resolver import Resolver, ShardRecipeError
from vllm_mixedq.schemes.kernel_support import REFERENCE
from vllm_mixedq.schemes.names import name_of, parse_weight
from vllm_mixedq.schemes.schema import WeightScheme, precision

STORED = "stored"
_NARROW = 8
MAX_MENU = 200
DEFAULT_MENU = (
    *(f"int{bits}_g{group}_zp" for bits in (2, 3, 4, 5, 6) for group in (32, 64, 128)),
    *("int7_g64_zp", "int7_g128_zp", "int8_g64_zp", "int8_g128_zp"),
    # For the same size these lose to zero points, but more kernels and loaders take them.
    *("int2_g32", "int2_g64", "int2_g128"),
    *("int3_g128", "int4_g32", "int4_g64", "int4_g128", "int8_g64", "int8_channel", "fp8_channel", "fp8_block"),
    "none",
)
# Transformers loads no packed zero points, and GPTQ's signed scales do as well without them.
EXPORT_MENU = (
    *(f"int{bits}_g{group}" for bits in (2, 3, 4, 5, 6) for group in (32, 64, 128)),
    *("int7_g64", "int7_g128", "int8_g64", "int8_g128", "int8_channel", "fp8_channel", "fp8_block", "none"),
)


@dataclass(frozen=True)
class SchemeCandidate:
    """One way to run a unit. `rule` is the weight that the recipe must name to get it; a locked unit has none."""

    rule: str | None
    plans: Sequence[ShardPlan]
    size: int
    changes: dict[Change, float]

    @property
    def schemes(self) -> object:
        return self.plans[0].weight, self.plans[0].input

    @property
    def label(self) -> str:
        return "+".join(dict.fromkeys(name_of(plan.weight) for plan in self.plans))


def read_menu(menu: str | Sequence[str] | None, is_for_export: bool) -> tuple[list[WeightScheme | None], bool]:
    """Return the weight schemes that --menu names, or the default ones, and whether it names `stored`.

    None is 16 bits, which is what `stored` means for a layer that is not quantized on disk.
    """
    usual = EXPORT_MENU if is_for_export else DEFAULT_MENU
    given = usual if menu is None else menu.split(",") if isinstance(menu, str) else menu
    names = [name.strip() for name in given if name.strip()]
    try:
        schemes = list(dict.fromkeys(None if name.lower() == STORED else parse_weight(name) for name in names))
    except RecipeError as failure:
        raise RecipeError(f"--menu: {failure}") from None
    if not 0 < len(schemes) <= MAX_MENU:
        raise MixedqError(f"--menu takes 1 to {MAX_MENU} weight names, such as int4_g128_zp,int8_channel.")
    return schemes, STORED in map(str.lower, names)


def is_wholly_quantized(outline: Outline, checkpoint: Checkpoint) -> bool:
    """Say whether every counted unit is quantized on disk, other than the narrow ones that tools tend to skip."""
    wide = (unit for unit in outline.counted if _NARROW * unit.rows > unit.cols)
    return all(any(checkpoint.storages_of(unit.layer, allows_stock_only=True)) for unit in wide)


@dataclass(kw_only=True)
class CandidateFinder:
    """Lists each unit's candidate schemes. `start` resolves the recipe that the user starts from."""

    start: Resolver
    menu: Sequence[WeightScheme | None]
    is_default_menu: bool
    is_portable: bool
    tp: int
    head_size: int
    requantizes: bool = False
    """Whether units that are quantized on disk may get a smaller scheme."""
    plans_vocabulary: bool = False
    """Whether the embedding and the head get a choice of schemes."""
    plans_drafts: bool = False

    def __post_init__(self) -> None:
        self.left_out: dict[str, dict[str, None]] = defaultdict(dict)
        """The schemes that some unit cannot have, by the reason."""
        self.warnings: dict[str, None] = {}
        self.is_gptq = self.start.recipe.defaults.is_gptq
        self._shares_a_table = False
        self._by_shape: dict[object, list[SchemeCandidate]] = {}

    def candidates(self, outline: Outline) -> dict[str, list[SchemeCandidate]]:
        """Return each unit's candidates. Tied units get the same schemes in the same order."""
        twins, vocabulary = outline.twins(), [unit for unit in outline.units if unit.is_vocabulary]
        candidates = {unit.name: self._for_unit(unit, has_twin=unit.name in twins) for unit in outline.units}
        free = [unit for unit in vocabulary if self.plans_vocabulary and self._is_free(unit)]
        self._shares_a_table = outline.is_tied and free == vocabulary
        if self._shares_a_table or not outline.is_tied:
            candidates |= {unit.name: self._for_vocabulary(unit) for unit in free}
        if self._shares_a_table:
            candidates[free[-1].name] = [replace(candidate, size=0) for candidate in candidates[free[-1].name]]
        for tied in self.ties(outline):
            offered = [{candidate.schemes: candidate for candidate in candidates[unit]} for unit in tied]
            shared = [schemes for schemes in offered[0] if all(schemes in own for own in offered)]
            if not shared:
                raise MixedqError(
                    f"stock vLLM needs one scheme for {printable(' and '.join(tied))}, and the menu and the rules "
                    "leave them none in common. Change those, or leave out --portable."
                )
            candidates |= {unit: [own[schemes] for schemes in shared] for unit, own in zip(tied, offered, strict=True)}
        return candidates

    def ties(self, outline: Outline) -> list[list[str]]:
        """Return the units that must choose alike: a tied embedding and head, and for stock vLLM a layer's experts."""
        sides = defaultdict(list)
        for unit in outline.units:
            if self.is_portable and unit.num_experts:
                sides[unit.name.rpartition(".")[0]].append(unit.name)
        table = [[unit.name for unit in outline.units if unit.is_vocabulary]] if self._shares_a_table else []
        return [*table, *sides.values()]

    def _is_free(self, unit: UnitOutline) -> bool:
        (plan,) = self.start.resolve(unit.layer).shards
        return plan.rule is None and (self.requantizes or plan.storage is None)

    def _for_vocabulary(self, unit: UnitOutline) -> list[SchemeCandidate]:
        """Return the candidates of the embedding or the head: as stored, or smaller, with a scale for each row."""
        candidates = [SchemeCandidate(None, plans := self.start.resolve(unit.layer).shards, unit.bytes_of(plans), {})]
        for weight in filter(None, self.menu):
            settings = replace(self.start.recipe.defaults, weight=(weight,), input=INPUT_16_BIT, is_gptq=False)
            rule, matcher = Rule(unit.name, self.start.recipe.source, settings), NameSet()
            matcher.add_entry(0, unit.name, rule.where)
            recipe = replace(self.start.recipe, rules=(rule,), matcher=matcher)
            with contextlib.suppress(RecipeError):
                plans = Resolver(recipe, self.start.checkpoint, self.start.machine).resolve(unit.layer).shards
                is_by_row = weight.block[0] == 1 and not weight.global_scale and not plans[0].fallbacks
                if is_by_row and unit.bytes_of(plans) < candidates[0].size and not self._why_not_written(unit, plans):
                    changes = changes_of(plans, is_gptq=False)
                    candidates.append(SchemeCandidate(name_of(weight), plans, unit.bytes_of(plans), changes))
        return candidates

    def _for_unit(self, unit: UnitOutline, *, has_twin: bool) -> list[SchemeCandidate]:
        plans = self.start.resolve(unit.layer).shards
        ruled = [plan for plan in plans if plan.rule is not None]
        is_stored = any(plan.storage or plan.stock_only for plan in plans)
        if unit.is_protected or len(ruled) == len(plans):
            return [self._locked(unit, None, plans)]
        is_kept = is_stored and not self.requantizes
        if unit.is_draft and (ruled or is_kept or not (self.plans_drafts and has_twin)):
            return [self._locked(unit, STORED, self._resolved_with(unit, "stored"))]
        if is_kept or (is_stored and ruled):
            return [self._locked(unit, None, plans)]
        if ruled:
            return [self._following(unit)]
        # A model has many units, and few shapes. The name tells how ranks share one.
        shards = tuple((plan.shard.rows, plan.storage) for plan in plans)
        shape = unit.cols, unit.num_experts, unit.is_transposed, unit.is_draft, unit.split()[1], shards
        if shape not in self._by_shape:
            self._by_shape[shape] = self._from_menu(unit, is_stored)
        return self._by_shape[shape]

    def _resolved_with(self, unit: UnitOutline, weight: WeightChain | Literal["stored"]) -> Sequence[ShardPlan]:
        """Return the unit's plans under the starting recipe, with another default weight."""
        recipe = replace(self.start.recipe, defaults=replace(self.start.recipe.defaults, weight=weight))
        return Resolver(recipe, self.start.checkpoint, self.start.machine).resolve(unit.layer).shards

    def _following(self, unit: UnitOutline) -> SchemeCandidate:
        """Return the one candidate of a unit in which rules name only some shards.

        The other shards follow them, so that no default is promoted over a rule.
        """
        # Under `split`, each shard gets just what it asks for.
        unpromoted = Resolver(replace(self.start.recipe, fused="split"), self.start.checkpoint, self.start.machine)
        weight = max((plan.weight for plan in unpromoted.resolve(unit.layer).shards if plan.rule), key=precision)
        return self._locked(unit, name_of(weight), self._resolved_with(unit, (weight,)))

    def _locked(self, unit: UnitOutline, rule: str | None, plans: Sequence[ShardPlan]) -> SchemeCandidate:
        """Return the one candidate of a unit whose schemes the planner may not change."""
        if reason := self._why_not_written(unit, plans):
            self.warnings[f"a locked layer will not load everywhere: {reason}"] = None
        changes = changes_of(plans, any(plan.is_gptq for plan in plans))
        if unit.layer_idx is None and changes:
            self.warnings[f"the predicted KL leaves out {printable(unit.name)}; `mixedq eval` measures it."] = None
        is_scored = unit.layer_idx is not None and not unit.is_draft
        return SchemeCandidate(rule, plans, unit.bytes_of(plans), changes if is_scored else {})

    def _from_menu(self, unit: UnitOutline, is_stored: bool) -> list[SchemeCandidate]:
        """Return the candidates of a unit that no rule names. One that is quantized on disk can also stay so."""
        candidates: list[SchemeCandidate] = []
        choices: list[WeightChain | Literal["stored"]] = [(weight,) for weight in self.menu]
        reason = None
        for choice in ["stored", *choices] if is_stored else choices:
            name = name_of(choice[0]) if isinstance(choice, tuple) else STORED
            try:
                plans = self._resolved_with(unit, choice)
                reason = self._why_not_written(unit, plans) or self._why_too_slow(plans[0])
            except RecipeError as failure:
                reason = failure.reason if isinstance(failure, ShardRecipeError) else str(failure)
            if reason:
                self.left_out[reason][name] = None
            # More bits than are stored restore nothing.
            elif not candidates or candidates[0].rule != STORED or unit.bytes_of(plans) < candidates[0].size:
                changes = changes_of(plans, self.is_gptq and not unit.is_draft)
                candidates.append(SchemeCandidate(name, plans, unit.bytes_of(plans), changes))
        if not candidates:
            raise MixedqError(
                f"no scheme of the menu can be given to {printable(unit.name)}. For {name_of(self.menu[-1])}: "
                f"{str(reason).rstrip('.')}. Add another to --menu, such as none."
            )
        return candidates

    def _why_too_slow(self, plan: ShardPlan) -> str | None:
        if plan.kernel != REFERENCE or plan.pinned_kernel or plan.is_as_stored:
            return None
        reason = f"only the slow reference kernel runs it on {self.start.machine.target.label}"
        if self.is_default_menu:
            return reason
        self.warnings[f"{name_of(plan.weight)} is on the menu, but {reason}."] = None
        return None

    def _why_not_written(self, unit: UnitOutline, plans: Sequence[ShardPlan]) -> str | None:
        """Return why `mixedq quantize` could not write the unit, or stock vLLM not load it, if the plan is for that."""
        if not (self.is_gptq or self.is_portable):
            return None
        kinds = list(dict.fromkeys((plan.weight, plan.input) for plan in plans))
        if self.is_portable and (reason := portability.why_stock_refuses_mix(kinds, bool(unit.num_experts))):
            return f"stock vLLM: {reason}"
        rows = [plan.shard.rows or 0 for plan in plans[: len(plans) // max(1, unit.num_experts)]]
        for weight, input in kinds:
            if reason := why_not_exportable(weight, input):
                return f"compressed-tensors: {reason}"
            if weight and unit.is_transposed and (reason := why_not_transposed(weight, input)):
                return f"compressed-tensors: {reason}"
            if weight and weight.block[0] > 1 and unit.name.endswith(".query_key_value"):
                return "vLLM may reorder that layer's rows across the blocks"
            stock = self.is_portable and portability.why_stock_refuses(
                weight,
                input,
                rows,
                unit.cols,
                bool(unit.num_experts),
                tp=self.tp,
                name=unit.name,
                head_size=self.head_size,
            )
            if stock:
                return f"stock vLLM: {stock}"
            is_new = self.is_default_menu and not plans[0].is_as_stored
            if is_new and (reason := portability.why_transformers_refuses(weight, input, unit.cols)):
                return f"Transformers: {reason}"
        return None
