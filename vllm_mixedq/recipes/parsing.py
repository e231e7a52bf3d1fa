"""Turn a file, a weight name or an inline mapping into a checked `Recipe`."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_mixedq.documents.cache_values import read_cache_choice
from vllm_mixedq.documents.files import ConfigDocument, inline_document, parse_document, paste_artifact, read_document
from vllm_mixedq.documents.patterns import NameSet, Pattern
from vllm_mixedq.documents.scheme_values import read_gptq_keys, read_input, read_weight
from vllm_mixedq.documents.values import Value
from vllm_mixedq.errors import RecipeError, printable, quoted
from vllm_mixedq.recipes.recipe import FORMAT_VERSION, InputChoice, Recipe, Rule, Settings
from vllm_mixedq.schemes.kernel_support import parse_kernel
from vllm_mixedq.schemes.names import parse_preset, parse_weight_or_preset
from vllm_mixedq.schemes.schema import ROUNDINGS, Preset, WeightScheme, data_free
from vllm_mixedq.schemes.targets import parse_target

MAX_RULES = 50_000
"""Rules and ignore entries together."""

RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | None

_IGNORE_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert")
_RULE_KEYS = ("weight", "activations", "input", "kernel", "hadamard", "rounding", "bits", "group_size", "sym")
_MODEL_KEYS = ("kv_cache", "fused", "strict", "target", "autotune", "version")
_RECIPE_KEYS = (*_RULE_KEYS, "dynamic", *_IGNORE_KEYS, *_MODEL_KEYS)
# Long names of the usual kinds: a pattern that backtracks without end times out on these, before any model is built.
_SAMPLE_NAMES = (
    "model.layers.10.self_attn.q_proj",
    "model.language_model.layers.100.block_sparse_moe.shared_experts.gate_up_proj",
)


def load_recipe(source: RecipeSource, label: str = "the inline recipe") -> Recipe:
    """Return the checked recipe. Messages call one that is not a file by `label`."""
    if source is None:
        return Recipe()
    document = open_document(source, label)
    root = Value(document, document.data)
    if not root:
        raise root.error("the recipe is empty. Write at least `weight: fp8_block`, or give no recipe.")
    fields = root.fields(_RECIPE_KEYS)
    if (version := fields["version"].integer(FORMAT_VERSION)) != FORMAT_VERSION:
        raise fields["version"].error(
            f"this release reads recipe version {FORMAT_VERSION}, not {version}. Upgrade vllm_mixedq."
        )
    defaults = _read_settings(fields, Settings())
    rules, matcher = _read_rules(fields, defaults)
    matcher.check_speed(_SAMPLE_NAMES)
    return Recipe(
        source=document.source,
        defaults=defaults,
        rules=tuple(rules),
        matcher=matcher,
        fused=fields["fused"].one_of(("promote", "split", "error"), "promote"),
        strict=fields["strict"].flag(),
        target=fields["target"].parsed(parse_target) if fields["target"] else None,
        autotune=fields["autotune"].one_of(("time", "check"), "time"),
        kv_cache=read_cache_choice(fields["kv_cache"]),
    )


def open_document(source: object, label: str) -> ConfigDocument:
    """Return the data of a recipe that is given as a path, a weight's name, inline text or a mapping."""
    if isinstance(source, Mapping):
        return inline_document(dict(source), label)
    if isinstance(source, os.PathLike):
        return read_document(Path(source).expanduser())
    if not isinstance(source, str) or not source.strip() or "\0" in source:
        raise RecipeError(f"a recipe is a file, a weight name or a mapping, not {quoted(source)}.")
    if source.lstrip().startswith("{"):
        return parse_document(source, label)
    path = os.path.expanduser(source)
    # A file that is called `fp8` or `w4a16` stays a recipe file. A folder of that name is more likely a model.
    if parse_preset(source) and os.path.isfile(path):
        return read_document(Path(path))
    try:
        if source.strip().lower() != "stored":
            parse_weight_or_preset(source)
    except RecipeError as not_a_name:
        if os.path.exists(path) or "." in source or os.sep in source:
            return read_document(Path(path))
        raise RecipeError(f"there is no recipe file {quoted(source)}, and it is an {not_a_name}") from None
    return ConfigDocument(label, {"weight": source})


def _read_settings(fields: dict[str, Value], base: Settings) -> Settings:
    settings = replace(base, hadamard=fields["hadamard"].flag(base.hadamard))
    has_gptq_keys = any(fields[key] for key in ("bits", "group_size", "sym"))
    if fields["weight"]:
        if has_gptq_keys:
            raise fields["weight"].error("give `weight`, or `bits`, `group_size` and `sym`, not both.")
        settings = _with_weight(settings, fields["weight"])
    elif has_gptq_keys:
        settings = replace(settings, weight=(_read_gptq_weight(fields, base),))
    if fields["input"] and fields["activations"]:
        raise fields["activations"].error("`activations` and `input` are two spellings of one key. Keep one of them.")
    if activations := fields["activations"] or fields["input"]:
        settings = replace(settings, input=_read_input_choice(activations))
    if fields["kernel"]:
        settings = replace(settings, kernel=fields["kernel"].parsed(parse_kernel))
    if fields["rounding"]:
        rounding = fields["rounding"].one_of(ROUNDINGS)
        settings = replace(settings, rounding=data_free(rounding), is_gptq=rounding == "gptq")
    return settings


def _is_word(value: Value, word: str) -> bool:
    return isinstance(value.data, str) and value.word() == word


def _chain(value: Value) -> list[Value]:
    if not value.items():
        raise value.error("the chain is empty. List at least one scheme.")
    return value.items()


def _with_weight(base: Settings, value: Value) -> Settings:
    """Return `base` with this `weight`. A preset's own activations come before the ones that it would inherit."""
    if _is_word(value, "stored"):
        return replace(base, weight="stored")
    chain = tuple(map(read_weight, _chain(value)))
    presets = [entry for entry in chain if isinstance(entry, Preset)]
    if presets and len(presets) < len(chain) and base.input is not None:
        raise value.error(
            "this chain mixes presets, which set their own activations, with weights that would inherit the "
            "defaults'. List only presets or only weights."
        )
    return replace(base, weight=chain, input=None if presets else base.input)


def _read_gptq_weight(fields: dict[str, Value], base: Settings) -> WeightScheme | Preset | None:
    """Return the weight that `bits`, `group_size` and `sym` describe. An integer preset keeps its activations."""
    inherited = next(iter(base.weight_schemes), None)
    weight = read_gptq_keys(bits=fields["bits"], group_size=fields["group_size"], sym=fields["sym"], base=inherited)
    first = base.weight[0] if isinstance(base.weight, tuple) else None
    if isinstance(first, Preset) and inherited is not None and inherited.element.is_integer:
        return replace(first, weight=weight)
    return weight


def _read_input_choice(value: Value) -> InputChoice | None:
    if _is_word(value, "auto"):
        return None
    return InputChoice(tuple(map(read_input, _chain(value))), is_written_chain=value.is_list)


def _read_rules(fields: dict[str, Value], defaults: Settings) -> tuple[list[Rule], NameSet]:
    entries = [entry for key in _IGNORE_KEYS for entry in fields[key].items() if entry]
    written = list(_written_rules(fields["dynamic"]))
    if len(entries) + len(written) > MAX_RULES:
        raise RecipeError(
            f"{fields['dynamic'].document.source}: more than the limit of {MAX_RULES:,} rules and ignore "
            "entries. Cover many layers with one pattern."
        )
    rules: list[Rule] = []
    matcher = NameSet()
    for entry in entries:
        text = entry.text().strip()
        if artifact := paste_artifact(text):
            raise entry.error(artifact)
        if text in ("", "re:"):
            raise entry.error("an empty ignore entry. Name a layer, or remove the entry.")
        matcher.add_entry(len(rules), text, entry.where)
        rules.append(Rule(printable(text), entry.where, None))
    for text, value in written:
        is_skip, source = _split_sign(text, value)
        if is_skip and value.data not in (None, {}, "", False, True):
            raise value.error("a `-:` rule leaves layers as stored and takes no settings. Write {} or use `+:`.")
        matcher.add_pattern(len(rules), Pattern(source, value.where))
        rules.append(Rule(printable(text), value.where, None if is_skip else _read_rule_settings(value, defaults)))
    return rules, matcher


def _written_rules(dynamic: Value) -> Iterator[tuple[str, Value]]:
    if not dynamic.is_list:
        yield from dynamic.pairs()
        return
    for item in dynamic.items():
        if isinstance(item.data, str) and item.data.startswith("-:"):
            yield item.data, replace(item, data=None)
        elif len(item.pairs()) == 1:
            yield from item.pairs()
        else:
            raise item.error("each item of the list is one rule: a mapping with a single key. Check the indentation.")


def _split_sign(text: str, value: Value) -> tuple[bool, str]:
    if artifact := paste_artifact(text):
        raise value.error(artifact)
    source = text[2:] if text.startswith(("+:", "-:")) else text
    if source is text and text.startswith(("+", "-")):
        raise value.error(f"the sign needs a colon after it: write {quoted(text[0] + ':' + text[1:].lstrip())}.")
    if source.startswith("re:"):
        raise value.error("a rule is always a regex. Remove `re:`.")
    if not source.strip():
        raise value.error("the rule has no pattern. Write .* to take every layer.")
    return text.startswith("-:"), source.strip()


def _read_rule_settings(value: Value, defaults: Settings) -> Settings:
    if isinstance(value.data, str) or value.is_list:
        return _with_weight(defaults, value)
    return _read_settings(value.fields(_RULE_KEYS), defaults)
