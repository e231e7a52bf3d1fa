import pytest

from vllm_mixedq import RecipeError
from vllm_mixedq.documents.files import parse_document
from vllm_mixedq.recipes.parsing import load_recipe

LAYOUTS = [
    "dynamic:\n  - '{}': int4_g64\n  - .*: none\n",
    "dynamic:\n  {}: int4_g64\n  .*: none\n",
    "dynamic:\n  .*: none\n  '{}':\n    int4_g64\n",
    "{{dynamic: {{'{}': int4_g64, .*: none}}}}",
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("length", [1030, 19_000])
def test_a_long_key_reads_as_a_short_one_does(layout, length):
    key = "+:" + "a" * length
    long, short = (parse_document(layout.format(one), "a.yaml") for one in (key, "KEY"))
    assert repr(long).replace(key, "KEY") == repr(short)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("length", [30_000, 60_000])
def test_a_key_that_is_too_long_is_refused_for_its_length(tmp_path, layout, length):
    (path := tmp_path / "a.yaml").write_text(layout.format("a" * length))
    with pytest.raises(RecipeError, match=r"line \d.*limit of \d0,000 characters. Split"):
        load_recipe(path)


def test_faults_after_a_long_key_are_still_found():
    start = f"'{'a' * 2000}': 1\n"
    with pytest.raises(RecipeError, match="line 3: a tab in the indentation"):
        parse_document(start + "b:\n\tc: 1", "a.yaml")
    with pytest.raises(RecipeError, match="limit of 32 levels"):
        parse_document(start + "b: " + "[" * 100_000, "a.yaml")


def test_aliases_of_long_text_are_limited():
    with pytest.raises(RecipeError, match="16 MiB of text, with aliases expanded"):
        parse_document(f"ignore: [&a {'a' * 20_000}{', *a' * 1000}]", "a.yaml")
