import dataclasses
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from tests.support.hub import COMMIT, MODEL, cache_config_and_weights, serving_hub
from vllm_mixedq import MixedqError, evaluate
from vllm_mixedq.planner.export.folder import model_card
from vllm_mixedq.planner.export.folder.companions import companion_files
from vllm_mixedq.planner.export.folder.model_card import (
    BaseModel,
    CardFacts,
    describe_base,
    record_kl,
    render,
    require_card,
)
from vllm_mixedq.planner.export.folder.replacement import replace_model
from vllm_mixedq.planner.model.source.files import ModelFiles

FACTS = CardFacts(
    base=BaseModel(name="base"),
    weights_by_scheme={"none": 250, "int4_g128": 750},
    bits=4.125,
    total_bytes=3 << 29,
    rounding="gptq",
    text="/home/me/chats.jsonl",
    samples="64 x 512 tokens",
    stock_refuses={f"model.layers.{number}.mlp.experts": "192 columns a rank" for number in range(90)},
    transformers_refuses={},
    tensor_parallel_size=8,
)


@pytest.fixture(scope="module")
def result(dense, text):
    return evaluate(dense, "int4_g32", data=text, num_calibration_samples=2, max_seq_length=8)


@pytest.fixture
def source(dense, tmp_path):
    return Path(shutil.copytree(dense, tmp_path / "source"))


def with_card(folder, text=None):
    folder.mkdir()
    (folder / "README.md").write_bytes((text or render(FACTS)).encode())
    return folder


def test_a_hub_models_card_gives_its_lineage_licence_mix_and_loaders(source, tmp_path):
    own = "license: other\r\nlicense_name: acme-1\r\nlicense_link: LICENSE\r\nbase_model: older/one\r\ntags: [fp8]"
    (source / "README.md").write_bytes(f"\ufeff---\r\n{own}\r\n---\r\n# Tiny".encode())
    with serving_hub(source, tmp_path / "hub"):
        cache_config_and_weights()
        files = ModelFiles(MODEL)
        companion_files(files)
    assert describe_base(files) == describe_base(ModelFiles(files.folder))
    card = ModelCard(render(dataclasses.replace(FACTS, base=describe_base(files), licence_files=["LICENSE"])))
    assert card.data.to_dict() == {
        "base_model": MODEL,
        "base_model_relation": "quantized",
        "license": "other",
        "license_name": "acme-1",
        "license_link": "LICENSE",
        "tags": ["quantized", "compressed-tensors", "vllm", "mixedq"],
    }
    for fact in (
        *(f"`{MODEL}`, at revision `{COMMIT}`", "`acme-1`", "See `LICENSE`", "1.5 GiB, at 4.125 bits", "`gptq`"),
        *("| `int4_g128` | 75.0% |\n| `none` | 25.0% |", "64 x 512 tokens of `chats.jsonl`", "Not measured"),
        *("plugin:** yes", "size of 8:** no\n  - 90 layers", "192 columns a rank", "Transformers:** yes"),
        "vllm serve . --quantization mixedq --tensor-parallel-size 8\n",
    ):
        assert fact in card.text


@pytest.mark.parametrize(
    ("own", "warnings"), [("# No fields", 0), ("---\nlicense: {a: 1}\n---\n", 0), ("---\n[\n---", 1)]
)
def test_a_folder_is_named_without_its_path_and_no_licence_is_made_up(source, tmp_path, own, warnings):
    (source / "README.md").write_text(own)
    base = describe_base(ModelFiles(source))
    text = render(dataclasses.replace(FACTS, base=base))
    assert len(base.warnings) == warnings and list(ModelCard(text).data.to_dict()) == ["tags"]
    assert "`source`" in text and "do not state" in text and str(tmp_path) not in text and "/home" not in text


def test_names_stay_text():
    def markup(name):
        base = BaseModel(name=name, revision=name, metadata={"license": name})
        changes = {"base": base, "text": name, "weights_by_scheme": {name: 1}, "stock_refuses": {name: name}}
        card = ModelCard(render(dataclasses.replace(FACTS, **changes)))
        assert card.data.base_model == card.data.license == name
        blocks = MarkdownIt().enable("table").parse(card.text)
        return [
            (block.type, [part.type for part in block.children or () if "text" not in part.type]) for block in blocks
        ]

    assert markup("`a`` | <b>*c*</b> [d](e): #f\n---\n# g\n<!-- to here -->\n") == markup("plain")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_kl_is_replaced_and_every_edit_is_kept(tmp_path, result, newline):
    edited = render(FACTS).replace("## The mix", "Café notes.\n\n## The mix").replace("\n", newline) + "The end."
    path = with_card(tmp_path / "out", edited) / "README.md"
    path.chmod(0o600)
    for kl in (0.987, result.kl):
        record_kl(path.parent, dataclasses.replace(result, kl=kl), base=tmp_path, text=str(tmp_path / "held\\1.txt"))
    text = path.read_bytes().decode()
    before, after = edited.partition("## Accuracy")[0], edited.partition("<!-- to here -->")[2]
    assert text.startswith(before) and text.endswith(after) and text.count("\n") == text.count(newline)
    assert f"| {result.kl:.4g} ± " in text and "`held\\1.txt`" in text and path.stat().st_mode & 0o777 == 0o600
    assert not [gone for gone in ("0.987", "Not measured", str(tmp_path)) if gone in text]


def test_a_deleted_section_is_written_again(tmp_path, result):
    lines = [line for line in render(FACTS).splitlines(True) if "here" not in line]
    text = record_kl(with_card(tmp_path / "out", "".join(lines)), result, base="org/base", text="t").read_text()
    assert text.startswith("".join(lines)) and "against `org/base`" in text


def test_a_card_that_cannot_be_updated_is_refused(tmp_path):
    for folder, message in [
        (tmp_path / "nowhere", "not a folder"),
        (with_card(tmp_path / "mine", "# Mine"), "no model card that"),
        (with_card(tmp_path / "cut", render(FACTS).replace("<!-- to here -->", "")), "once each"),
    ]:
        with pytest.raises(MixedqError, match=message):
            require_card(folder)


def test_force_replaces_our_card_and_keeps_what_the_user_wrote(tmp_path, result):
    new = render(dataclasses.replace(FACTS, bits=8))

    def replaced(folder):
        warnings = replace_model(folder, with_card(tmp_path / "new", new))
        return len(warnings), {path.name: path.read_text() for path in folder.iterdir()}

    measured = record_kl(with_card(tmp_path / "measured"), result, base="base", text="text").parent
    assert replaced(measured) == (0, {"README.md": new})
    edited = f"{render(FACTS)}My notes."
    assert replaced(with_card(tmp_path / "edited", edited)) == (1, {"README.md": new, "README.md.~1~": edited})
    mine = with_card(tmp_path / "mine", "# Mine")
    assert replaced(mine) == replaced(mine) == (1, {"README.md": "# Mine", model_card.BESIDE_A_README: new})
    assert require_card(mine).name == model_card.BESIDE_A_README
