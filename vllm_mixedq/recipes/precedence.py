"""Which of the rules that match a shard applies to it, and why."""

from dataclasses import dataclass

from vllm_mixedq.checkpoints.layers import Layer, Shard
from vllm_mixedq.checkpoints.roles import protection_of
from vllm_mixedq.errors import printable
from vllm_mixedq.recipes.recipe import Recipe, Rule, Settings
from vllm_mixedq.recipes.rule_usage import RuleUsage

_AS_STORED = Settings(weight="stored")


@dataclass(frozen=True, kw_only=True)
class RuleMatch:
    """The rule that applies to a shard, if one does, and the settings that the shard gets."""

    rule: Rule | None
    settings: Settings
    reasons: tuple[str, ...]
    """Why that rule won and the others lost, or why none applies."""


def match_rules(recipe: Recipe, layer: Layer, usage: RuleUsage) -> list[RuleMatch]:
    """Return each shard's match, and record in `usage` which rules won and lost."""
    hits = [recipe.matcher.find(shard.names) for shard in layer.shards]
    fused_hits = recipe.matcher.find(layer.fused_names).difference(*hits)
    return [
        _match_shard(recipe, layer, shard, sorted(own_hits | fused_hits), usage)
        for shard, own_hits in zip(layer.shards, hits, strict=True)
    ]


def _match_shard(recipe: Recipe, layer: Layer, shard: Shard, hits: list[int], usage: RuleUsage) -> RuleMatch:
    """Apply precedence to `hits`, the positions of the rules that match: any skip, the first `+:`, the defaults."""
    rules = recipe.rules
    protection = protection_of(*shard.names, kind=layer.kind)
    skips = [number for number in hits if rules[number].settings is None]
    eligible = [n for n in hits if protection is None or protection.is_singled_out_by(rules[n].text)]
    winner = next(iter(skips or eligible), None)
    rule = None if winner is None else rules[winner]
    if rule is None:
        settings = _AS_STORED if protection else recipe.defaults
        reason = f"it is {protection.kind}, which stays as stored" if protection else "the defaults apply"
        reasons = [f"no rule takes it: {reason}"]
    else:
        settings = rule.settings or _AS_STORED
        verdict = "leaves it as stored, and wins over every `+:` rule" if skips else "is the first rule to match"
        reasons = [f"'{rule.text}' ({rule.where}) {verdict}"]
    if not shard.expert:  # one expert's names are enough for suggestions
        usage.saw(shard.name)
    usage.used(skips or eligible[:1])
    for number in hits:
        if number == winner or number in skips:
            continue
        if rule is not None and (skips or number in eligible):
            loss = f"it is shadowed by '{rule.text}'"
        else:
            assert protection is not None
            loss = f"it does not spell '{protection.words[0]}', and the layer is {protection.kind}"
        usage.lost(number, f"on {printable(shard.name)}, {loss}")
        reasons.append(f"'{rules[number].text}' matches too, but {loss}")
    return RuleMatch(rule=rule, settings=settings, reasons=tuple(reasons))
