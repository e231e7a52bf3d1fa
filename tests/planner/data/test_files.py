import bz2
import csv
import gzip
import io
import json
import lzma
import os
import shutil
import sys
import tarfile
import zipfile

import pyarrow
import pytest
from pyarrow import ipc, parquet

from vllm_mixedq.errors import MixedqError
from vllm_mixedq.planner.data import documents, sources
from vllm_mixedq.planner.data.chats import Chat
from vllm_mixedq.planner.data.sources import DataError, data_digest, data_name

TEXTS = ["Première ligne.\nSecond line\u2028here.", 'Another; with "more", in\tit.', "NA", "2024-01-02", "007"]
MESSAGES = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
CHAT = Chat(MESSAGES)


def read(data, said=None):
    return documents.read_documents(data, (said if said is not None else []).append)


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def as_csv(rows, delimiter=","):
    csv.writer(file := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return file.getvalue()


def as_table(open_writer, table):
    with open_writer(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def tarred():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return file.getvalue()


JSONL = lines(*({"text": text} for text in TEXTS))
CSV = as_csv([("id", "text"), *enumerate(TEXTS)])
TABLE = pyarrow.table({"text": TEXTS})
FORMATS = {
    "a.jsonl": JSONL.encode(),
    "a.csv": CSV.encode(),
    "a.parquet": as_table(parquet.ParquetWriter, TABLE),
    "a.arrow": as_table(ipc.new_stream, TABLE),
    "a.feather": as_table(ipc.new_file, TABLE),
}
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    ".zip": lambda data: zipped({"a": data, "__MACOSX/._a": b"\0"}),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_in_every_compression_from_a_file_or_a_pipe(tmp_path, name, suffix):
    data = COMPRESSORS[suffix](FORMATS[name])
    (path := tmp_path / (name + suffix)).write_bytes(data)
    assert read(path) == TEXTS
    source, sink = os.pipe()
    with open(sink, "wb") as file:
        file.write(data)
    with open(source):
        assert read(f"/dev/fd/{source}") == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_newlines_change_nothing(tmp_path, encoding, newline):
    for name, text, expected in [
        ("a.txt", TEXTS[0], TEXTS[:1]),
        ("a.jsonl", JSONL + "\n", TEXTS),
        ("a.csv", CSV, TEXTS),
    ]:
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
        assert read(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", json.dumps(TEXTS, indent=1), TEXTS),
        ("a.json", lines({"Text": TEXTS[0]}, {"text": None}, {"text": " "}, {"content": TEXTS[1]}), TEXTS[:2]),
        ("a.json", json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]}), TEXTS),
        ("a.jsonl", "".join(json.dumps({"text": text}, indent=2) for text in TEXTS), TEXTS),
        ("unnamed", "".join(json.dumps({"text": text}, indent=2) for text in TEXTS), TEXTS),
        ("a.jsonl", f"{JSONL}\ufeff{JSONL}", TEXTS * 2),
        ("a.jsonl", '{"text": "half \\ud83d"}', ["half ?"]),
        ("a.txt", "[1]\nA footnote.", ["[1]\nA footnote."]),
        ("a.txt", "First, text\nand then, more", ["First, text\nand then, more"]),
        ("a.json", json.dumps(MESSAGES), [CHAT]),
        ("a.jsonl", lines({"messages": MESSAGES}, MESSAGES, {"messages": json.dumps(MESSAGES)}), [CHAT] * 3),
        ("a.tsv", as_csv([("Text ", "id"), *zip(TEXTS, "12345", strict=True)], "\t"), TEXTS),
        ("a.csv", "sep=;\nMy notes;\n;\n" + as_csv([("id", "text"), *enumerate(TEXTS), ("", "")], ";"), TEXTS),
        ("a.csv", "text\nOne, two\n\nThree", ["One, two", "Three"]),
        ("a.csv", 'id, text\n1, "One, two"\nid, text\n2, Three', ["One, two", "Three"]),
        ("a.csv", as_csv([("", "messages"), (0, MESSAGES), (1, json.dumps(MESSAGES))]), [CHAT] * 2),
        ("a.csv", "text\n" + "a" * 200_000, ["a" * 200_000]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_usual_layouts(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name) == expected


BAD_FILES = [
    ("a.txt", b"", "holds no text"),
    ("a.jsonl", b'{"text": " "}\n', "holds no text"),
    ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: invalid JSON"),
    ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2: no field holds a text or a chat; it has 'body'"),
    ("a.jsonl", b'# notes\n{"text": "a"}', "line 1: invalid JSON .a comment"),
    ("a.jsonl", b'{"text": 5}', "'5' is no text or chat"),
    ("a.json", b'[\n"a",\n]', "trailing comma"),
    ("a.csv", b"id,words\n1,a", "no column of this CSV file holds text; it starts 'id,words'"),
    ("a.csv", b'id,text\n1,"a\nb"\n2,c,d', "line 4: 3 CSV cells under 2 columns"),
    ("a.csv", b'id,text\n1,"a\n2,b', "line 2: invalid CSV"),
    ("a.PDF", b"%PDF-1.4", "Extract its text"),
    ("a.xlsx", zipped({"a.xml": ""}), "Save it as CSV"),
    ("a.npy", b"\x93NUMPY", "input_ids"),
    ("a.tgz", tarred(), "Unpack it, and give the folder"),
    ("a.zip", zipped({"a.png": "", "b.png": ""}), "archive with no text"),
    ("a.gz", gzip.compress(gzip.compress(gzip.compress(b"a"))), "times over"),
    ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ("a.parquet", b"PAR1 cut short", "as Parquet"),
    ("a.parquet", b"<html>Sign in</html>", "as Parquet"),
    ("a.arrow", FORMATS["a.arrow"][:-50], "as Arrow"),
    ("a.txt", "café".encode("cp1252"), "Save the file as UTF-8"),
    ("a.bin", b"abc\0def", "is not text"),
    ("a.bin", b"\x04\x22\x4d\x18\xff", "is not text"),
    *((f"a{suffix}", pack(JSONL.encode())[:-30], "Download it again") for suffix, pack in [*COMPRESSORS.items()][1:]),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[f"{a}-{c[:20]}" for a, _, c in BAD_FILES])
def test_bad_files_are_refused_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    (path := tmp_path / "a.parquet").write_bytes(FORMATS["a.parquet"])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(MixedqError, match="pip install pyarrow"):
        read(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "jq.jsonl", "a.csv"])
def test_of_too_much_data_the_first_whole_records_are_read(tmp_path, monkeypatch, name):
    records = [{"text": f'é "{n}"\nend', "ok": True} for n in range(50)]
    content = {
        "a.jsonl": lines(*records),
        "a.json": json.dumps(records, indent=1),
        "jq.jsonl": "".join(json.dumps(record, indent=1) for record in records),
        "a.csv": as_csv([records[0], *(record.values() for record in records)]),
    }
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(content[name].encode()))
    for limit in range(300, 360):
        monkeypatch.setattr(documents, "MAX_DATA_BYTES", limit)
        found = read(path, said := [])
        assert 3 < len(found) < 25
        assert found == [record["text"] for record in records[: len(found)]]
        assert said[0].startswith(f"Only part of {name}.gz is read")


def test_a_schema_adds_nothing_to_chats_and_tools(tmp_path):
    def record(word):
        call = {"type": "function", "function": {"name": "f", "arguments": {word: "x"}}}
        tools = [{"type": "function", "function": {"name": "f", "parameters": {word: {"type": "string"}}}}]
        return {"messages": [MESSAGES[0], {"role": "assistant", "content": "", "tool_calls": [call]}], "tools": tools}

    records = [record("city"), record("unit")]
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [Chat(**record) for record in records]


def test_times_that_python_cannot_hold_do_no_harm(tmp_path):
    times = pyarrow.array([1 << 60], pyarrow.timestamp("ms"))
    turns = pyarrow.StructArray.from_arrays([["user"], ["Why?"], times], ["role", "content", "at"])
    table = pyarrow.table({"at": times, "messages": pyarrow.ListArray.from_arrays([0, 1], turns)})
    parquet.write_table(table, tmp_path / "a.parquet")
    (chat,) = read(tmp_path / "a.parquet", said := [])
    assert chat.messages[0]["content"] == "Why?"
    assert said == ["Read 1 record of a.parquet, from the fields: messages. Fields not read: at."]


def test_a_saved_data_set(tmp_path, monkeypatch):
    import datasets

    texts = datasets.Dataset.from_dict({"text": TEXTS})
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    chats = datasets.Dataset.from_dict({"messages": [MESSAGES]}, features)
    datasets.DatasetDict(train=texts, test=chats).save_to_disk(tmp_path / "set", num_shards={"train": 2, "test": 1})
    assert read(tmp_path / "set") == TEXTS
    assert read(tmp_path / "set/test") == [CHAT]
    digest = data_digest(tmp_path / "set")
    datasets.load_from_disk(tmp_path / "set/train").filter(lambda row: row["text"] == "NA")  # leaves a cache file
    assert (read(tmp_path / "set"), data_digest(tmp_path / "set")) == (TEXTS, digest)
    with monkeypatch.context() as patch:
        patch.setattr(documents, "MAX_DATA_BYTES", 70)
        assert read(tmp_path / "set") == TEXTS[::2]
    next((tmp_path / "set/train").glob("data-00001*")).unlink()
    with pytest.raises(DataError, match=r"as a saved data set.*data-00001"):
        read(tmp_path / "set")
    (tmp_path / "set/train").rename(tmp_path / "set/sft")
    with pytest.raises(DataError, match="no `train` split; it has 'sft, test'"):
        read(tmp_path / "set")


SHARDS = {
    "README.md": b"About",
    "data/train-0.jsonl.gz": gzip.compress(lines({"text": "first"}).encode()),
    "data/train-1.parquet": FORMATS["a.parquet"],
    "data/test-0.txt": b"held out",
    "plot.png": b"\0",
    ".cache/train.txt": b"hidden",
}


@pytest.fixture
def folder(tmp_path):
    for name, data in SHARDS.items():
        (path := tmp_path / "shards" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    (tmp_path / "shards/data/loop").symlink_to("..")
    return tmp_path / "shards"


def test_a_folder_a_zip_or_a_pattern_of_shards(folder, tmp_path):
    (tmp_path / "shards.zip").write_bytes(zipped(SHARDS))
    for source in folder, tmp_path / "shards.zip":
        assert read(source, said := []) == ["first", *TEXTS]
        assert said[0] == "Left out 2 files of other splits or types: data/test-0.txt, plot.png."
    assert read(f"{folder}/data/test-*") == ["held out"]


def test_too_many_shards_are_read_evenly(tmp_path, monkeypatch):
    for number in range(64):
        (tmp_path / f"{number:02}.txt").write_text(f"{number:02}" * 50)
    monkeypatch.setattr(documents, "MAX_DATA_BYTES", 64)
    assert read(tmp_path) == [f"{number:02}" * 2 for number in range(0, 64, 4)]


def test_a_files_digest_is_the_start_of_its_sha256(tmp_path):
    (tmp_path / "a.txt").write_text("abc")
    assert data_digest(tmp_path / "a.txt") == "ba7816bf8f01cfea414140de"


def test_a_folders_digest_follows_what_is_read(folder, tmp_path, monkeypatch):
    digests = [data_digest(folder)]
    (folder / "data/test-0.txt").write_text("changed")
    assert data_digest(shutil.copytree(folder, tmp_path / "copy", symlinks=True)) == digests[0]
    (added := folder / "data/train-2.txt").write_text("a")
    digests.append(data_digest(folder))
    added.write_text("b")
    digests.append(data_digest(folder))
    added = added.rename(folder / "data/a-train.txt")
    digests.append(data_digest(folder))
    monkeypatch.setattr(sources, "MAX_DATA_BYTES", 0)
    digests.append(data_digest(folder))
    os.utime(added, (1, 1))
    digests.append(data_digest(folder))
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("shard", "does not exist. Check the path. Did you mean 'shards'"),
        ("shards/dta", "does not exist. Check the path. Did you mean 'data'"),
        ("dta/calibration.jsonl", "does not exist"),
        ("./dta/shards", "does not exist"),
        ("/dta/shards", "does not exist"),
        ("a/b/c", "does not exist"),
        ("shards/*.csv", "does not exist"),
        ("wikitext", "owner/name"),
        ("https://example.invalid/a.txt", "is a URL"),
        ("", "Give a file"),
        ("a" * 300, "too long"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistyped_path_is_not_taken_for_a_hub_id(folder, monkeypatch, data, message):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(DataError, match=message):
        sources.locate(data)


def test_names(folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = map(data_name, [".", "data/", "data/test-0.txt", "acme/set:en", "hf://datasets/data/set.jsonl"])
    assert list(names) == ["shards", "data", "test-0.txt", "acme/set:en", "data/set.jsonl"]
