import fnmatch
import itertools
import random

import pytest
import regex

from vllm_mixedq import RecipeError
from vllm_mixedq.documents.patterns import NameSet, Pattern
from vllm_mixedq.recipes.parsing import load_recipe

ATOMS = ["a", "b", "ab", "1", r"\.", r"\.", ".", ".*", ".*"]
ATOMS += [r"\d", r"\w", "[ab]", "[^a]", "[.|(]", "^", "$", r"\b", "|"]
ODD_ATOMS = ["(?i)", "(?x) ", "(?#a)", r"\x61", r"\1", "[]a]", "[^]a[b]"]
ODD_ATOMS += ["[[:alpha:]]", r"\p{L}", r"\K", "{e<=1}", "{", "(*F)", "#"]
GROUPS = ["(", "(", "(?:", "(?:", "(?s:", "(?>", "(?=", "(?!", "(?<=", "(?<!", "(?i:", "(?P<n>", "(?|"]
REPEATS = [*[""] * 16, "*", "+", "?", "*?", "?+", "{0}", "{2}", "{1,}", "{,2}", "{0,1}"]
NAMES = ["".join(name) for length in range(5) for name in itertools.product("ab1.", repeat=length)] + ["A", "aB.b"]


def random_regex(generator, depth=0):
    source = ""
    for _ in range(generator.randrange(5)):
        if depth < 2 and generator.random() < 0.25:
            branches = (random_regex(generator, depth + 1) for _ in range(generator.randint(1, 3)))
            source += f"{generator.choice(GROUPS)}{'|'.join(branches)})"
        else:
            source += generator.choice(ODD_ATOMS if generator.random() < 0.04 else ATOMS)
        source += generator.choice(REPEATS)
    return source


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 12))])
def test_the_index_changes_no_match(seed):
    generator, matcher, plain = random.Random(seed), NameSet(), {}
    for number in range(600):
        try:
            matcher.add_pattern(number, Pattern(source := random_regex(generator), "here"))
        except RecipeError:
            continue
        plain[number] = regex.compile(source, cache_pattern=False)
    assert len(plain) > 400
    for name in NAMES:
        expected = {number for number, pattern in plain.items() if pattern.match(name)}
        assert [plain[number].pattern for number in matcher.find([name]) ^ expected] == [], name


def test_the_index_changes_no_match_of_a_glob():
    generator, matcher = random.Random(0), NameSet()
    globs = ["".join(generator.choices(["a", "b", ".", "*", "?", "[ab]", "[!a]"], k=4)) for _ in range(200)]
    for number, glob in enumerate(globs):
        matcher.add_rooted_glob(number, glob, "here", RecipeError)
    for name in NAMES:
        starts = [name[:end] for end in range(len(name) + 1) if name[end : end + 1] in ("", ".")]
        assert matcher.find([name]) == {number for number, glob in enumerate(globs) if fnmatch.filter(starts, glob)}


@pytest.mark.parametrize(
    ("entry", "most"),
    [
        (r"re:.*layers\.{}\..*experts\.{}\.", 1),
        (r"re:^model\.layers\.{}\.mlp\.experts\.{}\.(gate|down)_proj$", 1),
        (r"re:(?:.*\.)?layers\.({}|99)\.\w+\.experts\.(?:{}|999)\.", 1),
        ("*.{}.*.experts.{}", 2),
        (r"re:.*layers.{}.mlp.experts.{}.down", 1),
    ],
)
def test_a_name_meets_few_of_the_rules_for_each_expert(monkeypatch, entry, most):
    matcher, experts = NameSet(), list(itertools.product(range(16), range(32)))
    for number, expert in enumerate(experts):
        matcher.add_entry(number, entry.format(*expert), "here")
    tried, matches = [], Pattern.matches
    monkeypatch.setattr(Pattern, "matches", lambda self, name: tried.append(self) or matches(self, name))
    assert matcher.find(["model.layers.13.mlp.experts.30.down_proj"]) == {experts.index((13, 30))}
    assert len(tried) <= most


def test_a_pattern_that_backtracks_is_found_on_names_that_it_cannot_match():
    (matcher := NameSet()).add_pattern(0, Pattern(r"(.|..|.)+\d{9}(?<!x.)y?(?:elsewhere|nowhere)", "here"))
    assert matcher.find(["a" * 80]) == set()
    with pytest.raises(RecipeError, match="ran past its time limit"):
        matcher.check_speed(["a" * 80])


@pytest.mark.parametrize(
    "patterns",
    [
        [f"x{number}a{{100000}}" for number in range(200)],
        ["(ab){100000}" * 200],
        [f"({'a' * 10_000}){{1000}}"],
        ["(?x)(ab) {10 0000}" * 200],
        ["(" * 30 + "ab" + ")+" * 30],
        ["(()()){100000}"],
    ],
    ids=["many", "in a row", "long group", "verbose", "nested", "empty groups"],
)
def test_repeats_are_limited_in_all(patterns):
    with pytest.raises(RecipeError, match="unroll to more than the limit of 1,000,000"):
        load_recipe({"dynamic": dict.fromkeys(patterns, "int8_channel")})


def test_patterns_are_limited_in_all():
    matcher, pattern = NameSet(), Pattern("(?i)" + "a" * 19_996, "here")
    for number in range(250):
        matcher.add_pattern(number, pattern)
    with pytest.raises(RecipeError, match="5,000,000 characters in all"):
        matcher.add_pattern(250, pattern)
