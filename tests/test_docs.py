"""The manual's links and source paths lead somewhere, and its table of presets is true."""

import re
from pathlib import Path

import pytest

from vllm_mixedq import explain
from vllm_mixedq.schemes.targets import KNOWN_SMS

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

FENCED_CODE = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\(([^)\s]+)\)")
SOURCE_PATH = re.compile(r"(?<![\w./-])(?:vllm_mixedq|tests|benchmarks|examples|csrc|docs)/[\w./-]*")
# The how-to pages name files that the reader is about to create.
NEW_FILE = re.compile(r"toy", re.IGNORECASE)


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", FENCED_CODE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in LINK.findall(FENCED_CODE.sub("", page.read_text())):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def missing_paths(page):
    paths = (path.rstrip(".") for path in SOURCE_PATH.findall(page.read_text()))
    return [path for path in paths if not (ROOT / path).exists() and not NEW_FILE.search(path)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_source_paths_resolve(page):
    assert broken_links(page) + missing_paths(page) == []


def test_every_page_is_linked_from_another():
    linked = {
        (page.parent / link.partition("#")[0]).resolve() for page in PAGES for link in LINK.findall(page.read_text())
    }
    assert {page.resolve() for page in ROOT.glob("docs/**/*.md")} - linked == set()


def test_a_wrong_link_anchor_or_path_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `real` heading\n\n[a](#a-real-heading) [b](#gone) [c](gone.md) [d](https://example.com/gone)\n"
        "`vllm_mixedq/errors.py` and `vllm_mixedq/gone.py`\n"
    )
    assert broken_links(page) == ["#gone", "gone.md"]
    assert missing_paths(page) == ["vllm_mixedq/gone.py"]


def preset_rows():
    text = (ROOT / "docs/schemes.md").read_text()
    _, _, *rows = text[text.index("| You want |") :].split("\n\n")[0].splitlines()
    return [[cell.strip(" `") for cell in row.strip("|").split("|")][1:] for row in rows]


@pytest.mark.parametrize(("recipe", "weight", "activations", "gpus"), preset_rows())
def test_the_table_of_presets_is_what_explain_says(tmp_path, recipe, weight, activations, gpus):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    first, last, excepted = re.fullmatch(r"sm(\d+) (?:and later|to sm(\d+))(?:, but not sm(\d+))?", gpus).groups()
    for sm in KNOWN_SMS:
        (layer,) = explain(str(tmp_path), recipe, target=f"sm{sm}", layers=["model.layers.0.mlp.down_proj"]).layers
        is_listed = int(first) <= sm <= int(last or sm) and str(sm) != excepted
        assert (layer.weight, layer.input == activations) == (weight, is_listed), sm
