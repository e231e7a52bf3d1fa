"""Recipes as people save them, and the mistakes that they make."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import quick
from vllm_mixedq import RecipeError
from vllm_mixedq.recipes.parsing import MAX_RULES, load_recipe
from vllm_mixedq.schemes.names import name_of

CLEAN = r"""
weight: fp8_block
input: [fp8_token, none]
strict: true
ignore: [model.layers.29]
dynamic:
  '-:model\.layers\.0\.': {}
  '+:.*\.down_proj': {weight: int4_g64}
"""
DATA = yaml.safe_load(CLEAN)


def from_file(tmp_path, content, name="recipe.yaml"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_recipe(str(path))


def meaning(recipe):
    return recipe.fingerprint(), recipe.strict


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        f"---{CLEAN}...\n",
        CLEAN.replace("weight: fp8_block", "Weight: FP8_BLOCK").replace("true", "'Yes'"),
        CLEAN.replace("[model.layers.29]", "model.layers.29"),
        CLEAN.replace("ignore:", "ignored_layers: null\nmodules_to_not_convert:"),
        CLEAN.replace(": {}", ":") + "version: '1'\nfused:\ntarget: ~",
        CLEAN.replace("  '", "  - '"),
        CLEAN.replace("{weight: int4_g64}", "int4_g64"),
        CLEAN.replace("{weight: int4_g64}", "{bits: '4', group_size: 64.0, sym: True}"),
        CLEAN.replace("int4_g64", "{dtype: int4, block: [1, '64']}"),
        CLEAN.replace("{weight: int4_g64}", "{<<: &shared {weight: int4_g64}, kernel: auto}"),
        json.dumps(DATA, indent="\t"),
    ],
)
def test_every_spelling_reads_like_the_clean_one(tmp_path, content):
    assert meaning(from_file(tmp_path, content)) == meaning(load_recipe(DATA))


def test_every_source_reads_alike(tmp_path):
    as_json = from_file(tmp_path, json.dumps(DATA).encode("utf-16"), "recipe.JSON")
    assert meaning(as_json) == meaning(load_recipe(json.dumps(DATA))) == meaning(load_recipe(DATA))
    assert meaning(load_recipe("INT4_g64")) == meaning(load_recipe("{weight: int4_g64}"))


def test_gptqmodel_rules_are_merged_over_its_defaults():
    rules = {r".*\.q_proj": {"bits": 8}, r"+:.*\.k_proj": {"group_size": -1, "sym": True}, "+:.*v_proj": {"bits": 16}}
    recipe = load_recipe({"bits": 4, "group_size": 32, "sym": False, "dynamic": rules})
    weights = [name_of(settings.weight[0]) for settings in (recipe.defaults, *(rule.settings for rule in recipe.rules))]
    assert weights == ["int4_g32_zp", "int8_g32_zp", "int4_channel", "none"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the recipe is empty"),
        ("- fp8_block", "expected a mapping"),
        ("weight: fp8_block\nwieght: 1", "line 2, at wieght: unknown key 'wieght'. Did you mean 'weight'"),
        ("dynamic:\n  '+:a':\n    weight: fp8_blok", r"line 3, at dynamic > \+:a > weight: unknown weight scheme"),
        ("dynamic:\n\t'+:a': {}", "line 2: a tab in the indentation"),
        ("weight: none\nweight: fp8_block", "line 2: duplicate key 'weight'"),
        ("weight: none\nWeight: fp8_block", "duplicate key 'Weight'"),
        ('dynamic: {"+:a\\.b": {}}', "line 1: an unescaped backslash"),
        ("weight: [fp8_block", "line 2: invalid YAML"),
        ("weight: none\n---\nweight: none", "a second YAML document"),
        ("weight: !!python/name:os.system ''", "is not allowed"),
        ("ignore: [*proj]", "If it is a glob, put it in quotes"),
        ("ignore: ['']", "an empty ignore entry"),
        ("dynamic: {'+:*.q_proj': {}}", r"invalid regex.*Write \.\* where a glob has"),
        ("dynamic: {'+model.*': {}}", r"write '\+:model\.\*'"),
        ("dynamic: {'-:a': {weight: mxfp4}}", "takes no settings"),
        ("dynamic: [{'+:a': {}, '+:b': {}}]", "a mapping with a single key"),
        ("dynamic: {'+:a': {strict: true}}", "unknown key 'strict'"),
        ("```yaml\nweight: none\n```", "line 1: a Markdown code fence"),
        ("weight:\xa0none\nstrict: true", "line 1: a no-break space"),
        ("dynamic:\n  \u2018+:.*\u2019: mxfp4", "line 2.*curly quotes"),
        ("version: 2", "Upgrade vllm_mixedq"),
        ("fused: promot", "Did you mean 'promote'"),
        ("kernel: trition", "Did you mean 'triton'"),
        ("strict: maybe", "expected true or false"),
        ("weight: []", "the chain is empty"),
        ("weight: fp8_block\nbits: 4", "not both"),
        ("group_size: 64", "needs `bits`"),
        ("bits: 1", "the widths are 2 to 8"),
        ("weight: {dtype: e3m4}", "Humming's e3m4"),
        ("weight: {dtype: e4m3, block: [128]}", "a block is two numbers"),
        ("weight: fp8_block # caf\xe9".encode("latin-1"), "Save the file as UTF-8"),
    ],
)
def test_a_mistake_names_the_file_the_place_and_the_fix(tmp_path, content, message):
    with pytest.raises(RecipeError, match=f"recipe.yaml.*{message}"):
        from_file(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (r'{"dynamic": {"+:a\.b": {}}}', "line 1, column 18: an unescaped backslash"),
        ('{"weight": "none", "weight": "mxfp4"}', "duplicate key 'weight'"),
        ('{"weight": "none",\n}', "a trailing comma"),
        (r'{"dynamic": {"+:.*\bq_proj": {}}}', "unescaped backslash"),
        ('// mine\n{"weight": "none"}', "a comment, which JSON does not allow"),
        ("", "the file is empty"),
        ("[" * 100_000, "nested deeper"),
    ],
    ids=lambda value: value[:20],
)
def test_json_mistakes(tmp_path, content, message):
    with pytest.raises(RecipeError, match=message):
        from_file(tmp_path, content, "recipe.json")


def alias_bomb():
    return "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * (9 << 20), "limit of 8 MiB"),
        ("ignore: " + "[" * 100_000, "limit of 32 levels"),
        (alias_bomb(), "with aliases expanded"),
        (json.dumps({"ignore": ["a"] * (MAX_RULES + 1)}), "limit of 50,000 rules"),
        (f"ignore: ['re:{'a' * 30_000}']", "limit of 20,000 characters"),
        ("ignore: ['re:((a{999}){999}){999}']", "repeats more than"),
        (r"ignore: ['re:(.|..|.)+\d{9}(?<!.)']", "ran past its time limit"),
    ],
    ids=["size", "depth", "aliases", "rules", "length", "repeats", "time"],
)
def test_limits(tmp_path, content, message):
    with pytest.raises(RecipeError, match=message):
        from_file(tmp_path, content)


def test_what_is_not_a_recipe(tmp_path):
    for source, message in [(str(tmp_path), "is a folder"), ("/dev/zero", "limit of 8 MiB"), (7, "a file, a weight")]:
        with pytest.raises(RecipeError, match=message):
            load_recipe(source)


def test_control_characters_from_a_file_stay_text():
    with pytest.raises(RecipeError) as failure:
        load_recipe({"\x1b[31mred\n": 1})
    assert r"\x1b[31mred\n" in str(failure.value) and str(failure.value).isprintable()


KEYS = ["weight", "input", "dynamic", "ignore", "bits", "sym", "group_size", "dtype", "block", "scale", "target"]
VALUES = ["fp8_block", "int4", "none", "stored", "auto", "e4m3", "+:.*", "-:a", "re:(", "[", "4", "-1"]
WORDS = st.sampled_from([*KEYS, "kernel", "static", "hadamard", "fused", *VALUES])
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS | st.integers(), inner, max_size=3),
)


@quick
@given(st.dictionaries(WORDS, ANYTHING, max_size=3))
def test_any_mapping_is_read_or_refused_with_a_message(data):
    try:
        assert load_recipe(data).fingerprint() == load_recipe(data).fingerprint()
    except RecipeError as failure:
        assert str(failure).startswith("the inline recipe")
