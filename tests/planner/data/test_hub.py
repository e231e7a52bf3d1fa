"""The hub's libraries read their endpoint on import, so each test reads in a process of its own."""

import gzip
import io
import json
import os
import subprocess
import sys

import pyarrow
import pytest
from pyarrow import parquet

from tests.support.dataset_hub import serve_dataset

CARD = b"""---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/train*}
  - {split: test, path: en/test*}
- config_name: chats
  data_files:
  - {split: sft, path: chats/*}
---
"""
READ = """
import json, sys
from vllm_mixedq.planner.data import sources, tables

tables.MAX_HUB_BYTES = 1 << 20
results = []
for data in sys.argv[2:]:
    try:
        result = {"digest": sources.data_digest(data), "said": []}
        result["imported"] = [name for name in ("torch", "datasets") if name in sys.modules]
        if sys.argv[1] == "read":
            from vllm_mixedq.planner.data.documents import read_documents

            documents = read_documents(data, result["said"].append)
            result["documents"] = [getattr(one, "messages", None) or one[:20] for one in documents]
    except sources.DataError as failure:
        result = str(failure)
    results.append(result)
print(json.dumps(results))
"""
CHATS = [
    [{"role": "user", "content": "Why?", "name": "ann"}, {"role": "assistant", "content": "Because."}],
    [{"role": "user", "content": "How?"}],
]


def run(hub, folder, verb, *sources):
    command = [sys.executable, "-c", READ, verb, *sources]
    done = subprocess.run(command, env=os.environ | hub.environment(folder), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def as_parquet(**columns):
    parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), row_group_size=64, compression="none")
    return file.getvalue()


def test_the_digest_follows_the_commit_and_needs_no_heavy_import(tmp_path):
    with serve_dataset("acme/set", {"train.jsonl": b'{"text": "a"}'}) as hub:
        commit = hub.commit
        first, split, unknown = run(hub, tmp_path, "digest", "acme/set", "acme/set:test", "dta/shards")
        hub.files["train.jsonl"] = b'{"text": "b"}'
        moved, pinned = run(hub, tmp_path, "digest", "acme/set", f"acme/set@{commit}")
    assert first == pinned
    assert first["imported"] == []
    assert len({first["digest"], split["digest"], moved["digest"]}) == 3
    assert unknown.startswith("there is no file or folder 'dta/shards'. Check the path.")


@pytest.mark.slow
def test_configs_and_splits_are_chosen_and_only_the_start_is_streamed(tmp_path):
    files = {
        "README.md": CARD,
        "en/train-0.parquet": as_parquet(text=[f"{n:<10000}" for n in range(4000)]),
        "en/test-0.parquet": as_parquet(text=["held out"]),
        "chats/a.parquet": as_parquet(messages=CHATS),
    }
    sources = ["acme/set:en", "hf://datasets/acme/set@main:en:test", "acme/set:chats", "acme/set", "acme/set:en:dev"]
    with serve_dataset("acme/set", files) as hub:
        train, test, chats, no_config, no_split = run(hub, tmp_path, "read", *sources)
        assert hub.bytes_sent < len(files["en/train-0.parquet"])
    assert [int(text) for text in train["documents"]] == list(range(128))
    assert train["said"][0] == f"Streaming acme/set@{hub.commit}:en:train"
    assert "Only part of acme/set:en is read" in train["said"][1]
    assert test["documents"] == ["held out"]
    assert chats["documents"] == CHATS
    assert "no default config; it has 'en, chats'. Give acme/set:CONFIG:SPLIT" in no_config
    assert "no split 'dev'. Its splits are 'train, test'" in no_split


@pytest.mark.slow
def test_compressed_json_with_no_card(tmp_path):
    lines = "".join(json.dumps({"messages": chat, "at": "2024-01-02"}) + "\n" for chat in CHATS).encode()
    files = {"train.jsonl.gz": gzip.compress(lines), "test.jsonl.gz": gzip.compress(lines.partition(b"\n")[0])}
    with serve_dataset("acme/set", files) as hub:
        train, test = run(hub, tmp_path, "read", "acme/set", "acme/set:test")
    assert train["documents"] == CHATS
    assert test["documents"] == CHATS[:1]
