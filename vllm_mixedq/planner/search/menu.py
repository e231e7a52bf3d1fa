"""The schemes that each unit can be given, as the resolver would run them on the target."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_mixedq.checkpoints.formats.compressed_tensors_writer import why_not_exportable
from vllm_mixedq.documents.patterns import NameSet
from vllm_mixedq.errors import MixedqError, RecipeError, printable
from vllm_mixedq.planner.export import portability
from vllm_mixedq.planner.model.outline import Outline, UnitOutline
from vllm_mixedq.planner.scoring.scores import Change, changes_of
from vllm_mixedq.recipes.plans import ShardPlan
from vllm_mixedq.recipes.resolver import Resolver, ShardRecipeError
from vllm_mixedq.schemes.kernel_support import REFERENCE
from vllm_mixedq.schemes.names import name_of, parse_weight
from vllm_mixedq.schemes.schema import WeightScheme, precision

MAX_MENU = 200
DEFAULT_MENU = (
    *(f"int{bits}_g{group}_zp" for bits in (3, 4, 5, 6) for group in (32, 64, 128)),
    *("int7_g64_zp", "int7_g128_zp", "int8_g64_zp", "int8_g128_zp"),
    # For the same size these lose to zero points, but more kernels and loaders take them.
    *("int3_g128", "int4_g32", "int4_g64", "int4_g128", "int8_g64", "int8_channel", "fp8_channel", "fp8_block"),
    "none",
)
# Transformers loads no packed zero points, and GPTQ's signed scales do as well without them.
EXPORT_MENU = (
    *(f"int{bits}_g{group}" for bits in (3, 4, 5, 6) for group in (32, 64, 128)),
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


def read_menu(menu: str | Sequence[str] | None, is_for_export: bool) -> list[WeightScheme | None]:
    """Return the weight schemes that --menu names, or the default ones. None is 16 bits."""
    usual = EXPORT_MENU if is_for_export else DEFAULT_MENU
    names = usual if menu is None else menu.split(",") if isinstance(menu, str) else menu
    try:
        schemes = list(dict.fromkeys(parse_weight(name) for name in names if name.strip()))
    except RecipeError as failure:
        raise RecipeError(f"--menu: {failure}") from None
    if not 0 < len(schemes) <= MAX_MENU:
        raise MixedqError(f"--menu takes 1 to {MAX_MENU} weight names, such as int4_g128_zp,int8_channel.")
    return schemes


@dataclass(kw_only=True)
class CandidateFinder:
    """Lists each unit's candidate schemes. `start` resolves the recipe that the user starts from."""

    start: Resolver
    menu: Sequence[WeightScheme | None]
    is_default_menu: bool
    is_gptq: bool
    is_portable: bool

    def __post_init__(self) -> None:
        self.left_out: dict[str, dict[str, None]] = defaultdict(dict)
        """The schemes that some unit cannot have, by the reason."""
        self.warnings: dict[str, None] = {}
        self._by_shape: dict[object, list[SchemeCandidate]] = {}

    def candidates(self, outline: Outline) -> dict[str, list[SchemeCandidate]]:
        """Return each unit's candidates. Tied units get the same schemes in the same order."""
        candidates = {unit.name: self._for_unit(unit) for unit in outline.units}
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
        """Return the units that must choose alike: for stock vLLM, both sides of a layer's experts."""
        sides = defaultdict(list)
        for unit in outline.units:
            if self.is_portable and unit.num_experts:
                sides[unit.name.rpartition(".")[0]].append(unit.name)
        return list(sides.values())

    def _for_unit(self, unit: UnitOutline) -> list[SchemeCandidate]:
        plans = self.start.resolve(unit.layer).shards
        ruled = [plan for plan in plans if plan.rule is not None]
        if unit.is_protected or len(ruled) == len(plans) or any(plan.storage for plan in plans):
            return [self._locked(unit, None, plans)]
        if ruled:
            return [self._following(unit)]
        # A model has many units, and few shapes.
        shape = unit.cols, unit.num_experts, tuple(shard.rows for shard in unit.layer.shards)
        if shape not in self._by_shape:
            self._by_shape[shape] = self._from_menu(unit)
        return self._by_shape[shape]

    def _following(self, unit: UnitOutline) -> SchemeCandidate:
        """Return the one candidate of a unit in which rules name only some shards.

        The other shards follow them, so that no default is promoted over a rule.
        """
        # Under `split`, each shard gets just what it asks for.
        unpromoted = Resolver(replace(self.start.recipe, fused="split"), self.start.checkpoint, self.start.machine)
        weight = max((plan.weight for plan in unpromoted.resolve(unit.layer).shards if plan.rule), key=precision)
        recipe = replace(self.start.recipe, defaults=replace(self.start.recipe.defaults, weight=(weight,)))
        plans = Resolver(recipe, self.start.checkpoint, self.start.machine).resolve(unit.layer).shards
        return self._locked(unit, name_of(weight), plans)

    def _locked(self, unit: UnitOutline, rule: str | None, plans: Sequence[ShardPlan]) -> SchemeCandidate:
        """Return the one candidate of a unit whose schemes the planner may not change."""
        if reason := self._why_not_written(unit, plans):
            self.warnings[f"a locked layer will not load everywhere: {reason}"] = None
        changes = changes_of(plans, self.is_gptq)
        if unit.layer_idx is None and changes:
            self.warnings[f"the predicted KL leaves out {printable(unit.name)}; `mixedq eval` measures it."] = None
        return SchemeCandidate(rule, plans, unit.bytes_of(plans), {} if unit.layer_idx is None else changes)

    def _from_menu(self, unit: UnitOutline) -> list[SchemeCandidate]:
        candidates, reason = [], None
        for weight in self.menu:
            defaults = replace(self.start.recipe.defaults, weight=(weight,))
            recipe = replace(self.start.recipe, defaults=defaults, rules=(), matcher=NameSet())
            try:
                plans = Resolver(recipe, self.start.checkpoint, self.start.machine).resolve(unit.layer).shards
                reason = self._why_not_written(unit, plans) or self._why_too_slow(plans[0])
            except RecipeError as failure:
                reason = failure.reason if isinstance(failure, ShardRecipeError) else str(failure)
            if reason:
                self.left_out[reason][name_of(weight)] = None
            else:
                candidates.append(
                    SchemeCandidate(name_of(weight), plans, unit.bytes_of(plans), changes_of(plans, self.is_gptq))
                )
        if not candidates:
            raise MixedqError(
                f"no scheme of the menu can be given to {printable(unit.name)}. For {name_of(self.menu[-1])}: "
                f"{str(reason).rstrip('.')}. Add another to --menu, such as none."
            )
        return candidates

    def _why_too_slow(self, plan: ShardPlan) -> str | None:
        if plan.kernel != REFERENCE or plan.pinned_kernel:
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
            stock = self.is_portable and portability.why_stock_refuses(
                weight, input, rows, unit.cols, bool(unit.num_experts)
            )
            if stock:
                return f"stock vLLM: {stock}"
            if self.is_default_menu and (reason := portability.why_transformers_refuses(weight, input, unit.cols)):
                return f"Transformers: {reason}"
        return None
