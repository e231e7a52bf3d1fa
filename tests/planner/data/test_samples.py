import gzip
import json
import shutil
import sys

import pyarrow
import pytest
import torch
from pyarrow import parquet
from transformers import AutoTokenizer

from tests.support.models import load_reference, write_model
from vllm_mixedq.errors import MixedqError
from vllm_mixedq.planner.data import samples, self_generated, texts
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.data.texts import DataError, read_documents
from vllm_mixedq.planner.model.layerwise import Model

TEXTS = ["Première ligne.\nSecond line\u2028here.", "Another document, with more in it."]
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]


def samples_of(folder, data, count, length, **options):
    return load_samples(Model(folder), data, SampleSize(count, length), **options)


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "llama", num_hidden_layers=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_newlines_change_nothing(tmp_path, encoding, newline):
    for name, text, expected in [
        ("a.txt", TEXTS[0], TEXTS[:1]),
        ("a.jsonl", lines(*({"text": text} for text in TEXTS)) + "\n\n", TEXTS),
    ]:
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
        assert read_documents(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", json.dumps(TEXTS, indent=1), TEXTS),
        ("a.json", lines({"Text": TEXTS[0]}, {"text": None}, {"text": " "}, {"content": TEXTS[1]}), TEXTS),
        ("unnamed", lines(*({"text": text} for text in TEXTS)), TEXTS),
        ("a.jsonl", "".join(json.dumps({"text": text}, indent=2) for text in TEXTS), TEXTS),
        ("a.jsonl", '{"text": "half \\ud83d"}', ["half ?"]),
        ("a.txt", "[1]\nA footnote.", ["[1]\nA footnote."]),
        ("a.json", json.dumps(CHAT), [CHAT]),
        ("a.jsonl", lines({"messages": CHAT}, CHAT, {"messages": json.dumps(CHAT)}), [CHAT] * 3),
        ("a.jsonl", lines({"instruction": "Why?", "input": "", "output": "Because."}), [CHAT]),
        ("a.jsonl", lines({"conversations": [{"from": "human", "value": "Why?"}]}), [CHAT[:1]]),
        ("a.jsonl", lines([{"role": "user", "content": [{"text": "Why?"}, {"image": "x"}]}]), [CHAT[:1]]),
    ],
)
def test_the_usual_shapes_of_data(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert read_documents(tmp_path / name) == expected


def test_parquet(tmp_path, monkeypatch):
    parquet.write_table(pyarrow.table({"id": [1, 2, 3], "text": [*TEXTS, None]}), tmp_path / "a.parquet")
    parquet.write_table(pyarrow.table({"messages": [CHAT]}), tmp_path / "unnamed")
    assert read_documents(tmp_path / "a.parquet") == TEXTS
    assert read_documents(tmp_path / "unnamed") == [CHAT]
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(MixedqError, match="pip install pyarrow"):
        read_documents(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "holds no text"),
        ("a.jsonl", b'{"text": " "}\n', "holds no text"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: invalid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2: no field holds a text or a chat; it has 'body'"),
        ("a.jsonl", b'{"text": 5}', "'5' is no text or chat"),
        ("a.json", b'[\n"a",\n]', "trailing comma"),
        ("a.jsonl.gz", gzip.compress(b"{}"), "Decompress it"),
        ("a.PDF", b"%PDF-1.4", "Extract its text"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.txt", gzip.compress(b"{}", mtime=0), "Save the file as UTF-8"),
        ("a.parquet", b"PAR1 cut short", "as Parquet"),
        ("a.txt", "café".encode("cp1252"), "Save the file as UTF-8"),
        ("a.bin", b"abc\0def", "is not text"),
        ("a.txt", b"a" * 101, "larger than the limit"),
    ],
)
def test_bad_files_are_refused_by_name(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(texts, "MAX_TEXT_BYTES", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read_documents(tmp_path / name)


def test_samples_span_the_file(model, tmp_path, monkeypatch):
    decode = AutoTokenizer.from_pretrained(model).batch_decode
    (path := tmp_path / "a.txt").write_text("abcdefghijklmnopqrstuvwxyz")
    assert decode(samples_of(model, path, 3, 4)) == ["abcd", "lmno", "wxyz"]
    with pytest.raises(DataError, match=r"too short: it has 26 tokens.*--num-calibration-samples 6"):
        samples_of(model, path, 7, 4)
    with pytest.raises(DataError, match="--max-seq-length 512"):
        samples_of(model, path, 1, 513)
    with pytest.raises(DataError, match="at least 1"):
        samples_of(model, path, 0, 4)
    monkeypatch.setattr(samples, "_CHARACTERS_TO_TOKENIZE", 1)
    path.write_text("a" * 100_000 + "b" * 100_000)
    monkeypatch.setattr(samples, "_PIECE_LENGTH", 8)
    assert decode(samples_of(model, path, 2, 4)) == ["aaaa", "bbbb"]


def test_a_sample_starts_with_a_whole_chat_in_the_models_template(model, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(lines(*[{"messages": CHAT}] * 9))
    found = AutoTokenizer.from_pretrained(model).batch_decode(samples_of(model, path, 3, 30))
    assert found == ["user: Why?\nassistant: Because."] * 3


def test_own_text_is_sampled_from_the_model_and_cached_by_its_content(model, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    first = samples_of(model, None, 32, 96)
    with torch.no_grad():
        log_p = load_reference(model)(first).logits[:, -17:-1].log_softmax(-1)
    # A sample's mean log-probability is minus the entropy. Another sample's tokens are far less likely.
    sampled, shuffled = (log_p.gather(2, tokens[:, -16:, None]).mean() for tokens in (first, first.roll(1, 0)))
    assert abs(sampled - (log_p.exp() * log_p).sum(-1).mean()) < 0.3 < sampled - shuffled

    copy = shutil.copytree(model, tmp_path / "copy")
    with monkeypatch.context() as patch:
        patch.setattr(self_generated, "load_whole", pytest.fail)
        assert samples_of(copy, None, 5, 96).equal(first[:5])
    (cached,) = (tmp_path / "cache").rglob("*.json")
    cached.write_text('{"version": 1, "wind')
    assert samples_of(model, None, 32, 96).equal(first)
    assert not (samples_of(model, None, 32, 96, held_out=True) == first).all(1).any()
    write_model(copy, "llama", num_hidden_layers=1, seed=1)
    assert not samples_of(str(copy), None, 32, 96).equal(first)
